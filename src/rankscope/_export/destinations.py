"""Finding and opening destinations by name. Each one's module is imported on first use."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from rankscope._base.errors import Guard
from rankscope._base.records import SIGNALS
from rankscope._base.settings import unknown_name

if TYPE_CHECKING:
    from opentelemetry.sdk.logs.export import LogRecordExporter
    from opentelemetry.sdk.metrics.export import MetricExporter
    from opentelemetry.sdk.trace.export import SpanExporter

    from rankscope._base.job.identity import Identity
    from rankscope._base.records import Signal
    from rankscope._base.settings import Settings
    from rankscope._export.destination import Destination

_BUILT_IN = ("null", "console", "otlp", "global")
# The exporter factories that were given to `register_destination`, by name and signal.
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


def _make_installed(entry_point: Any) -> Any:
    import random

    exporter = entry_point.load()()
    if not hasattr(exporter, "export"):
        raise TypeError(f"{entry_point.value} is not an exporter that telemetry is pushed to")
    # The SDK's exporters draw their jitter from `random`, which would change a seeded job.
    for name, module in list(sys.modules.items()):
        if name.startswith("opentelemetry.exporter.") and vars(module).get("random") is random:
            vars(module)["random"] = random.Random()
    return exporter


def _installed() -> dict[str, dict[Signal, Callable[[], Any]]]:
    """Return factories for the exporters that are installed under OpenTelemetry's entry points."""
    from importlib.metadata import entry_points

    found: dict[str, dict[Signal, Callable[[], Any]]] = {}
    everything = entry_points()
    for signal in SIGNALS:
        for entry in everything.select(group=f"opentelemetry_{signal}_exporter"):
            found.setdefault(entry.name, {})[signal] = functools.partial(_make_installed, entry)
    return found


class KnownDestinations:
    """The names of all destinations. The slow search of installed packages comes last."""

    def __contains__(self, name: object) -> bool:
        if not isinstance(name, str):
            return False
        return name in _BUILT_IN or name in _registered or name in _installed()

    def __iter__(self) -> Iterator[str]:
        return iter({*_BUILT_IN, *_registered, *_installed()})

    def __len__(self) -> int:
        return sum(1 for _ in self)


KNOWN = KnownDestinations()


def check_destination(name: object) -> None:
    if name not in KNOWN:
        raise ValueError(unknown_name(name, KNOWN))


def open_destination(name: str, settings: Settings, identity: Identity) -> Destination:
    signals = settings.signals.get(name, SIGNALS)
    if name == "console":
        from rankscope._export.console import Console

        # The specification gives `OTEL_*_EXPORTER=console` standard output.
        return Console(identity, signals, "stdout" if name in settings.signals else "stderr")
    if name == "otlp":
        from rankscope._export.otlp.destination import Otlp

        return Otlp(settings, identity)
    if name == "global":
        from rankscope._export.providers import GlobalProviders

        return GlobalProviders(identity)
    from rankscope._export.exporters import Exporters

    factories = _registered.get(name) or _installed()[name]
    return Exporters(name, {s: f for s, f in factories.items() if s in signals}, identity)


def open_destinations(settings: Settings, identity: Identity) -> dict[str, Destination]:
    """Open the configured destinations. A journal also takes the place of `otlp`."""
    opened: dict[str, Destination] = {}
    if settings.directory:
        from rankscope._export.journal.destination import Journal

        opened["otlp" if "otlp" in settings.destinations else "journal"] = Journal(
            settings, identity
        )
    for name in settings.destinations:
        if name not in opened:
            with Guard(f"opening destination {name!r}"):
                opened[name] = open_destination(name, settings, identity)
    return opened
