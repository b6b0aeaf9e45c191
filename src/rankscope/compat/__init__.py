"""The event APIs of torchelastic 0.2.1 and of tensorplay."""
