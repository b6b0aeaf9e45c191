"""Launchers: they start, stop and name the workers, and tell the supervisor."""
