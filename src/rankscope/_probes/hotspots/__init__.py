"""Sampling the training thread and the loaders' workers, to find the lines that take the time."""
