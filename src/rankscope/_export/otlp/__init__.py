"""Encoding telemetry as OTLP, and sending it over HTTP or gRPC."""
