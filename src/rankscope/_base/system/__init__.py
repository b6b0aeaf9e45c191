"""Threads, descriptors and helper processes that are safe to use inside the user's program."""
