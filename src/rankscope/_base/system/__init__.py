"""Threads, descriptors and helper processes that are safe inside someone else's program."""
