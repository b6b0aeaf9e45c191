"""Where telemetry goes: the destinations, OTLP and the journal."""
