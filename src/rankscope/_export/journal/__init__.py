"""The journal keeps OTLP requests in local files, so that they outlive a crash or an outage."""
