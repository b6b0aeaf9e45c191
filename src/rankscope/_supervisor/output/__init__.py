"""Carrying the workers' output to the console, and a copy of it to the exporters."""
