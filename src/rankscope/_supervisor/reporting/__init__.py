"""Telling of a job: its events, spans, console messages and webhook posts."""
