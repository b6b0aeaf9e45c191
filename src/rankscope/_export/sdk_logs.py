"""OpenTelemetry's log classes, whose modules were named `_logs` before release 1.46.

This is the only code that depends on the release.
"""

from typing import TYPE_CHECKING

from opentelemetry.sdk.version import __version__

# From 1.46 on, importing the old names gives a deprecation warning.
if TYPE_CHECKING or [int(part) for part in __version__.split(".")[:2]] >= [1, 46]:
    from opentelemetry.logs import LogRecord, SeverityNumber, get_logger
    from opentelemetry.sdk.logs import ReadableLogRecord
else:
    from opentelemetry._logs import LogRecord, SeverityNumber, get_logger
    from opentelemetry.sdk._logs import ReadableLogRecord

__all__ = ["LogRecord", "ReadableLogRecord", "SeverityNumber", "get_logger"]
