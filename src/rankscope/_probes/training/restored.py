"""The step at which a job resumes, from the state that it loads into an optimizer or scheduler."""

import weakref
from collections.abc import Callable
from functools import partial
from numbers import Real
from types import ModuleType
from typing import Any

from rankscope._base.interpreter import patching
from rankscope._instruments import accelerator
from rankscope._instruments.readback import local_value, readback
from rankscope._model.parts.progress import Source

# A scheduler is watched over this many steps, since it may count epochs.
_WATCHED_STEPS = 2


def _saved_step(optimizer: Any) -> Any:
    """torch's optimizers keep it for each parameter, and Apex's for each group."""
    states = (*optimizer.param_groups[:1], next(iter(optimizer.state.values()), None))
    return next((s["step"] for s in states if isinstance(s, dict) and "step" in s), None)


class RestoredStates:
    def __init__(
        self,
        count: Callable[[], int],
        call_at: Callable[[int, Callable[[], None]], None],
        resume: Callable[[int, int, Source], None],
    ) -> None:
        self.waiting: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """The optimizers that have loaded a state and not stepped since, each with its scheduler.

        A job also loads states to evaluate them, so nothing is believed before the next update.
        """
        self.waiting_ids: set[int] = set()
        """Quicker to ask at every update. It may also hold those of optimizers that are gone."""
        self._count, self._call_at, self._resume = count, call_at, resume

    def hook(self) -> None:
        patching.when_imported("torch.optim.optimizer", self._hook_optimizers)
        patching.when_imported("torch.optim.lr_scheduler", self._hook_schedulers)

    def _hook_optimizers(self, module: ModuleType) -> None:
        patching.observe(module.Optimizer, "load_state_dict", after=self._on_optimizer)

    def _hook_schedulers(self, module: ModuleType) -> None:
        for kind in vars(module).values():
            is_scheduler = isinstance(kind, type) and issubclass(kind, module.LRScheduler)
            if is_scheduler and "load_state_dict" in vars(kind):
                patching.observe(kind, "load_state_dict", after=self._on_scheduler)

    def _on_optimizer(self, result: None, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        if _saved_step(optimizer) is not None:
            self.waiting.setdefault(optimizer, None)
            self.waiting_ids.add(id(optimizer))
            if not self._count():  # A compiled update is never seen, so do not wait for it.
                self._read_optimizer(optimizer, 0)

    def _on_scheduler(self, result: None, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        optimizer: Any = getattr(scheduler, "optimizer", None)
        while hasattr(optimizer, "optimizer"):  # accelerate wraps it.
            optimizer = optimizer.optimizer
        if optimizer is not None and type(getattr(scheduler, "last_epoch", None)) is int:
            self.waiting[optimizer] = weakref.ref(scheduler)
            self.waiting_ids.add(id(optimizer))

    def take(self, optimizer: Any, is_believed: bool) -> None:
        """Called before the first update by one of `waiting`."""
        scheduler, count = self.waiting.pop(optimizer), self._count()
        if not is_believed:
            return
        self._read_optimizer(optimizer, count)
        if scheduler and (alive := scheduler()):
            # It steps after the optimizer, so it lags by one step when a step has just ended.
            check = partial(self._read_scheduler, scheduler, alive.last_epoch, count)
            self._call_at(count + _WATCHED_STEPS + 1, check)

    def _read_optimizer(self, optimizer: Any, count: int) -> None:
        def deliver(step: Any) -> None:
            if step > 0:
                self._resume(count, int(step), "optimizer")

        step = local_value(_saved_step(optimizer))
        if isinstance(step, Real):
            deliver(step)
        elif getattr(step, "is_cpu", False):
            deliver(step.item())
        elif step is not None and accelerator.holds(step):  # As in a fused optimizer.
            readback.read_later(step, deliver)

    def _read_scheduler(self, scheduler: Callable[[], Any], first: int, count: int) -> None:
        """accelerate steps a scheduler once for each process."""
        rate, rest = divmod(getattr(scheduler(), "last_epoch", first) - first, _WATCHED_STEPS)
        if rate > 0 and first > 0 and not rest and not first % rate:
            self._resume(count, first // rate, "scheduler")
