"""A callback for every Lightning `Trainer`."""

import time
from importlib import import_module
from types import ModuleType
from typing import Any

from rankscope._base import names
from rankscope._base.errors import Guard
from rankscope._base.interpreter import patching
from rankscope._probes.frameworks.recording import record_span, record_values
from rankscope._probes.training import numbers

_GUARD = Guard("recording what the Trainer logs")


class _Hooks:
    package = ""
    recorded_step = evaluating_since = saving_since = 0

    def __reduce__(self) -> Any:  # `ddp_spawn` pickles the trainer.
        return _make_callback, (self.package,)

    def _record(self, trainer: Any) -> None:
        self.recorded_step = trainer.global_step
        rates = [group["lr"] for each in trainer.optimizers for group in each.param_groups][:1]
        own = dict(zip(["learning_rate"], rates, strict=False), global_step=trainer.global_step)
        record_values(own | trainer.callback_metrics)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        with _GUARD:  # `global_step` counts each optimizer's update.
            numbers.note_trainer_start(trainer.global_step // max(len(trainer.optimizers), 1))

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        with _GUARD:  # Values are read only at the steps at which Lightning logs them itself.
            step, every = trainer.global_step, trainer.log_every_n_steps
            if every and step != self.recorded_step and (step % every == 0 or step == 1):
                self._record(trainer)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        with _GUARD:
            self._record(trainer)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self.evaluating_since = time.time_ns()

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        with _GUARD:
            if not trainer.sanity_checking:
                record_span(names.TRAINER_EVALUATE, self.evaluating_since, trainer.global_step)
                self._record(trainer)

    on_test_start, on_test_end = on_validation_start, on_validation_end

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: Any) -> None:
        self.saving_since = time.time_ns()


def _make_callback(package: str) -> Any:
    base = import_module(f"{package}.callbacks").Callback  # The job has imported it.
    return type("RankscopeCallback", (_Hooks, base), {"package": package})()


def _own_callback(trainer: Any) -> _Hooks | None:
    return next((each for each in trainer.callbacks if isinstance(each, _Hooks)), None)


def _after_saving(result: None, trainer: Any, *args: Any, **kwargs: Any) -> None:
    """End the checkpoint's span here, because no callback runs once the file is written."""
    if (hooks := _own_callback(trainer)) and hooks.saving_since:
        record_span(names.TRAINER_CHECKPOINT, hooks.saving_since, trainer.global_step)
        hooks.saving_since = 0


def observe(module: ModuleType) -> None:
    def add_callback(result: None, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if _own_callback(trainer) is None and not getattr(trainer, "barebones", False):
            # Ours goes before the callbacks that save checkpoints, which Lightning keeps last.
            saving = import_module(f"{package}.callbacks").Checkpoint
            at = sum(not isinstance(each, saving) for each in trainer.callbacks)
            trainer.callbacks.insert(at, _make_callback(package))

    package = module.__name__.removesuffix(".trainer.trainer")
    patching.observe(module.Trainer, "__init__", after=add_callback)
    patching.observe(module.Trainer, "save_checkpoint", after=_after_saving)
