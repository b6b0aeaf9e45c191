"""OpenTelemetry's log modules, under the names that the installed release gives them."""

from importlib import import_module
from importlib.util import find_spec

_PREFIX = "" if find_spec("opentelemetry.logs") else "_"

api = import_module(f"opentelemetry.{_PREFIX}logs")
sdk = import_module(f"opentelemetry.sdk.{_PREFIX}logs")
export = import_module(f"opentelemetry.sdk.{_PREFIX}logs.export")
encoder = import_module(f"opentelemetry.exporter.otlp.proto.common.{_PREFIX}log_encoder")
over_http = import_module(f"opentelemetry.exporter.otlp.proto.http.{_PREFIX}log_exporter")
