"""The journal: OTLP requests in local files, so that they outlive a process or an outage."""
