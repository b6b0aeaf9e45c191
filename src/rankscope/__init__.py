"""Which rank failed, hung or lagged, and why: torchelastic's instrumentation on OpenTelemetry."""

from importlib import import_module

from rankscope._base.system import forks as _forks

__version__ = "0.1.0"

TYPE_CHECKING = False  # Importing `typing` for this would be most of our import time.
if TYPE_CHECKING:
    from rankscope import compat, events, metrics, tail_log, testing
    from rankscope._export.destinations import register_destination
    from rankscope._instruments.prof import prof, span
    from rankscope._launchers.command.watch import watch
    from rankscope._launchers.torchrun.bridge import instrument_torch
    from rankscope._telemetry.configuration import configure
    from rankscope._telemetry.runtime import flush, shutdown
    from rankscope.events import Event, EventSource, record
    from rankscope.metrics import put_metric
    from rankscope.runs import read_run
    from rankscope.tail_log import TailLog

__all__ = [
    "Event",
    "EventSource",
    "TailLog",
    "compat",
    "configure",
    "events",
    "flush",
    "instrument_torch",
    "metrics",
    "prof",
    "put_metric",
    "read_run",
    "record",
    "register_destination",
    "shutdown",
    "span",
    "tail_log",
    "testing",
    "watch",
]

_HOMES = {
    "Event": "events",
    "EventSource": "events",
    "TailLog": "tail_log",
    "configure": "_telemetry.configuration",
    "flush": "_telemetry.runtime",
    "instrument_torch": "_launchers.torchrun.bridge",
    "prof": "_instruments.prof",
    "put_metric": "metrics",
    "read_run": "runs",
    "record": "events",
    "register_destination": "_export.destinations",
    "shutdown": "_telemetry.runtime",
    "span": "_instruments.prof",
    "watch": "_launchers.command.watch",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'rankscope' has no attribute {name!r}")
        with _forks.importing:
            module = import_module(f"rankscope.{_HOMES.get(name, name)}")
        value = globals()[name] = getattr(module, name) if name in _HOMES else module
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
