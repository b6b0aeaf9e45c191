"""Aggregation, tracing and batching, between the instruments and the destinations."""
