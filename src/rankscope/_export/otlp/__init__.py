"""OTLP: filling its generated messages, and sending them over HTTP or gRPC."""
