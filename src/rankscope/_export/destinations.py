"""Where telemetry goes. Each destination's module, and all it imports, loads on first use."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rankscope._base.errors import Guard
from rankscope._base.settings import unknown_destination

if TYPE_CHECKING:
    from opentelemetry.sdk.logs.export import LogRecordExporter
    from opentelemetry.sdk.metrics.export import MetricExporter
    from opentelemetry.sdk.trace.export import SpanExporter

    from rankscope._base.identity import Identity
    from rankscope._base.records import Signal
    from rankscope._base.settings import Settings
    from rankscope._export.destination import Destination

_BUILT_IN = ("null", "console", "otlp", "global")
_registered: dict[str, dict[Signal, Callable[[], Any]]] = {}


def register_destination(
    name: str,
    *,
    logs: Callable[[], LogRecordExporter] | None = None,
    metrics: Callable[[], MetricExporter] | None = None,
    spans: Callable[[], SpanExporter] | None = None,
) -> None:
    """Make SDK exporters available as the destination `name`.

    Each argument is a factory and not an exporter, because a forked child needs its own.
    """
    if not isinstance(name, str) or not name or "," in name or name in _BUILT_IN:
        raise ValueError(
            f"cannot name a destination {name!r}: it needs a name with no comma, "
            f"other than {', '.join(_BUILT_IN)}"
        )
    given: dict[Signal, Any] = {"logs": logs, "metrics": metrics, "traces": spans}
    factories = {signal: factory for signal, factory in given.items() if factory is not None}
    if not factories:
        raise ValueError("register_destination needs at least one of logs, metrics and spans")
    for factory in factories.values():
        if not callable(factory):
            raise TypeError(
                f"expected a factory of exporters, such as `lambda: {type(factory).__name__}()`, "
                f"not {factory!r}"
            )
    _registered[name] = factories


def known_destinations() -> tuple[str, ...]:
    return (*_BUILT_IN, *_registered)


def check_destination(name: object) -> None:
    if name not in known_destinations():
        raise ValueError(unknown_destination(name, known_destinations()))


def open_destination(name: str, settings: Settings, identity: Identity) -> Destination:
    if name == "console":
        from rankscope._export.console import Console

        return Console(identity)
    if name == "otlp":
        from rankscope._export.otlp.destination import Otlp

        return Otlp(settings, identity)
    if name == "global":
        from rankscope._export.providers import GlobalProviders

        return GlobalProviders(identity)
    from rankscope._export.exporters import Exporters

    return Exporters(name, _registered[name], identity)


def open_destinations(settings: Settings, identity: Identity) -> dict[str, Destination]:
    opened: dict[str, Destination] = {}
    if settings.directory:
        from rankscope._export.journal.destination import open_journal

        if journal := open_journal(settings, identity):
            opened["otlp" if "otlp" in settings.destinations else "journal"] = journal
    for name in settings.destinations:
        if name not in opened:
            with Guard(f"opening destination {name!r}"):
                opened[name] = open_destination(name, settings, identity)
    return opened
