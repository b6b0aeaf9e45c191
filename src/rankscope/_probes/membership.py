"""What the worker passes to `init_process_group`, to be checked against what was launched."""

import os
from types import ModuleType
from typing import Any

from rankscope._base.interpreter import patching
from rankscope._model.codec import replace
from rankscope._model.parts.membership import Membership
from rankscope._probes.probe import Moment, Probe

_PARAMETERS = ("backend", "init_method", "timeout", "world_size", "rank", "store")


def _address() -> str:
    return f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"


def _number(given: object, variable: str) -> int | None:
    if isinstance(given, int) and given >= 0:
        return int(given)
    return int(text) if (text := os.environ.get(variable, "")).isdecimal() else None


class MembershipProbe(Probe):
    name = "membership"

    def __init__(self) -> None:
        self._part: Membership | None = None
        has_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        self._launchers_store = _address() if has_store else None
        patching.when_imported("torch.distributed.distributed_c10d", self._hook)

    def _hook(self, c10d: ModuleType) -> None:
        patching.observe(c10d, "init_process_group", self._before, self._after)

    def _before(self, *args: Any, **kwargs: Any) -> None:
        given = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
        method = str(given.get("init_method") or "env://")
        if given.get("store") is not None or "?" in method:  # Then the numbers may come with it.
            self._part = None
            return
        address = _address() if method == "env://" else method.removeprefix("tcp://")
        rank, size = (
            _number(given.get("rank"), "RANK"),
            _number(given.get("world_size"), "WORLD_SIZE"),
        )
        self._part = Membership(rank, size, address, address == self._launchers_store)

    def _after(self, *args: Any, **kwargs: Any) -> None:
        self._part = self._part and replace(self._part, has_joined=True)

    def read(self, moment: Moment) -> Membership | None:
        return self._part if moment.idle_s or moment.ending else None
