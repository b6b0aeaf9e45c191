"""Probes for a job that runs without an error, and yet trains wrongly."""
