"""The differences between the supported releases of OpenTelemetry. No other module knows them."""

import json
from typing import TYPE_CHECKING

from opentelemetry.sdk.version import __version__

from rankscope._base.records import Attributes

RELEASE = tuple(int(part) for part in __version__.split(".")[:2])

# Release 1.46 renamed the log modules, and importing the old names gives a warning there.
if TYPE_CHECKING or RELEASE >= (1, 46):
    from opentelemetry.logs import LogRecord, SeverityNumber, get_logger
    from opentelemetry.sdk.logs import ReadableLogRecord
else:
    from opentelemetry._logs import LogRecord, SeverityNumber, get_logger
    from opentelemetry.sdk._logs import ReadableLogRecord

__all__ = ["LogRecord", "ReadableLogRecord", "SeverityNumber", "get_logger", "span_attributes"]

_SCALARS = (str, bool, int, float)


def span_attributes(attributes: Attributes) -> Attributes:
    """Return attributes that the SDK accepts on a span or a span event.

    Before 1.45 it drops None, dictionaries and mixed lists with a warning, so those become JSON.
    """
    if RELEASE >= (1, 45):
        return attributes
    return {
        key: value if _is_simple(value) else json.dumps(value) for key, value in attributes.items()
    }


def _is_simple(value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    return any(all(type(item) is kind for item in items) for kind in _SCALARS)
