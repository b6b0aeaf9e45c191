"""A callback for every `transformers.Trainer`."""

import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rankscope._base import names
from rankscope._base.errors import Guard
from rankscope._base.interpreter import patching
from rankscope._probes.frameworks.recording import record_span, record_values
from rankscope._probes.training import numbers

_GUARD = Guard("recording what the Trainer logs")


class RankscopeCallback:
    def __init__(self) -> None:
        self._last_event_ns = time.time_ns()

    def __getattr__(self, name: str) -> Callable[..., None]:
        if not name.startswith("on_"):
            raise AttributeError(name)
        return self._note_event

    def _note_event(self, *args: Any, **kwargs: Any) -> None:
        self._last_event_ns = time.time_ns()

    def on_train_begin(self, args: Any, state: Any, control: Any, **rest: Any) -> None:
        with _GUARD:
            numbers.note_trainer_start(state.global_step)
        self._note_event()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **rest: Any) -> None:
        with _GUARD:
            record_values({"global_step": state.global_step, **(logs or {})})
        self._note_event()

    def on_evaluate(self, args: Any, state: Any, control: Any, **rest: Any) -> None:
        with _GUARD:
            metrics = rest.get("metrics") or {}
            took = next((value for key, value in metrics.items() if key.endswith("_runtime")), 0)
            record_span(names.TRAINER_EVALUATE, time.time_ns() - int(took * 1e9), state.global_step)
        self._note_event()

    def on_save(self, args: Any, state: Any, control: Any, **rest: Any) -> None:
        with _GUARD:
            record_span(names.TRAINER_CHECKPOINT, self._last_event_ns, state.global_step)
        self._note_event()


def _add_callback(result: None, trainer: Any, *args: Any, **kwargs: Any) -> None:
    # A trainer may be given another's callbacks, and warns of one that it gets twice.
    if not any(isinstance(each, RankscopeCallback) for each in trainer.callback_handler.callbacks):
        trainer.add_callback(RankscopeCallback())


def observe(module: ModuleType) -> None:
    patching.observe(module.Trainer, "__init__", after=_add_callback)
