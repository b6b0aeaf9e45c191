"""torchelastic's metrics. They become OpenTelemetry counters, gauges and histograms."""

import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal, SupportsFloat, SupportsIndex

from rankscope._base.names import DEFAULT_GROUP
from rankscope._instruments import handlers as _handlers
from rankscope._instruments.handlers import MetricData, MetricHandler
from rankscope._instruments.meter import KINDS, record_value, took_shortcut
from rankscope._instruments.prof import F, instrument, prof

__all__ = [
    "ConsoleMetricHandler",
    "MetricData",
    "MetricHandler",
    "MetricStream",
    "MetricsConfig",
    "NullMetricHandler",
    "configure",
    "getStream",
    "get_elapsed_time_ms",
    "initialize_metrics",
    "prof",
    "profile",
    "publish_metric",
    "put_metric",
]

_Kind = Literal["counter", "gauge", "histogram"]


class ConsoleMetricHandler(MetricHandler):
    def emit(self, metric_data: MetricData) -> None:
        timestamp, group, name, value = metric_data
        print(f"[{timestamp}][{group}]: {name}={value}")


class NullMetricHandler(MetricHandler):
    def emit(self, metric_data: MetricData) -> None:
        """Discard the value."""


class _OpenTelemetryHandler(MetricHandler):
    def emit(self, metric_data: MetricData) -> None:
        record_value(metric_data.name, metric_data.value, metric_data.group_name)


_DEFAULT_HANDLER = _OpenTelemetryHandler()


class MetricsConfig:
    __slots__ = ("params",)

    def __init__(self, params: dict[str, str] | None = None) -> None:
        self.params = {} if params is None else params


def initialize_metrics(cfg: MetricsConfig | None = None) -> None:
    """Does nothing, like torch's own function of this name."""


class MetricStream:
    def __init__(self, group_name: str, handler: MetricHandler) -> None:
        self.group_name = group_name
        self.handler = handler

    def add_value(
        self,
        metric_name: str,
        metric_value: SupportsFloat,
        *,
        kind: _Kind | None = None,
        unit: str = "",
        attributes: Mapping[str, object] | None = None,
        step: SupportsIndex | None = None,
    ) -> None:
        """Like `put_metric`, with this stream's group and handler."""
        if kind is not None and kind not in KINDS:
            raise ValueError(f"unknown metric kind {kind!r}; choose from {', '.join(KINDS)}")
        if self.handler is _DEFAULT_HANDLER:
            record_value(metric_name, metric_value, self.group_name, kind, unit, attributes, step)
        else:
            _handlers.emit(self.handler, self.group_name, metric_name, metric_value)


def configure(handler: MetricHandler | None, group: str | None = None) -> None:
    """Give a group's values, or every group's, to `handler` in place of OpenTelemetry.

    None takes the handler away again.
    """
    if handler is not None and not callable(getattr(handler, "emit", None)):
        raise TypeError(
            f"expected a MetricHandler, not {handler!r}; "
            "destinations are chosen with rankscope.configure"
        )
    _handlers.set_handler(group, None if handler is _DEFAULT_HANDLER else handler)


def getStream(group: str) -> MetricStream:
    handler = _handlers.handler_for(group)
    return MetricStream(group, _DEFAULT_HANDLER if handler is None else handler)


def put_metric(
    metric_name: str,
    metric_value: SupportsFloat,
    metric_group: str = DEFAULT_GROUP,
    *,
    kind: _Kind | None = None,
    unit: str = "",
    attributes: Mapping[str, object] | None = None,
    step: SupportsIndex | None = None,
) -> None:
    """Record a number, or a tensor of one element. A CUDA tensor is read later, with no wait.

    Without `kind`, a name that ends in `.success`, `.failure`, `.count` or `_total` is a counter,
    one that ends in `.ms` is a histogram, and any other is a gauge with a histogram beside it.

    The journal keeps each value of a gauge with its `step`. Under a launcher, that defaults to the
    current one.

    Raises:
        ValueError: if `kind` is not one of the three.
    """
    plain = kind is None and attributes is None
    if plain and took_shortcut(metric_group, metric_name, metric_value, step):
        return
    stream = getStream(metric_group)
    stream.add_value(
        metric_name, metric_value, kind=kind, unit=unit, attributes=attributes, step=step
    )


def get_elapsed_time_ms(start_time_in_seconds: float) -> int:
    return int((time.time() - start_time_in_seconds) * 1000)


def profile(group: str | None = None) -> Callable[[F], F]:
    """Deprecated: `prof`, under the function's bare name."""
    warnings.warn("`profile` is deprecated; use `@prof`", FutureWarning, stacklevel=2)

    def decorate(fn: Any) -> Any:
        return instrument(fn, lambda function: function.__name__, group)

    return decorate


def publish_metric(metric_group: str, metric_name: str, metric_value: SupportsFloat) -> None:
    """Deprecated: `put_metric`, with the group first."""
    warnings.warn("`publish_metric` is deprecated; use `put_metric`", FutureWarning, stacklevel=2)
    put_metric(metric_name, metric_value, metric_group)
