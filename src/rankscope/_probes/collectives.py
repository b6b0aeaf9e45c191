"""Where a worker stands in its collectives, from torch's flight recorder.

The recorder's counters take microseconds to read. Its entries take tens of milliseconds, so they
are read once for each stall.
"""

import os
import pickle
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rankscope._base import frames, patching, stacks
from rankscope._base.errors import Guard
from rankscope._base.status import Collectives
from rankscope._probes.flight_recorder import Counters, read_counters, read_entries
from rankscope._probes.nccl_dump import NcclDump
from rankscope._probes.probe import Moment, Probe
from rankscope._probes.stack import may_wait

_BUFFER_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_DUMPS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
_CUDA_PATIENCE_S = 0.3


def turn_recorder_on(torch: ModuleType) -> None:
    """It is on by default from torch 2.11, and its variable got its name in 2.8."""
    version = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
    if version < (2, 11) and not any(name in os.environ for name in _BUFFER_VARIABLES):
        os.environ[_BUFFER_VARIABLES[version < (2, 8)]] = "2000"


def _c10d() -> Any:
    """torch's module, once there is a process group. Before, the recorder must not be woken."""
    module = sys.modules.get("torch.distributed.distributed_c10d")
    return module if getattr(module, "is_initialized", bool)() else None


class FlightRecorder(Probe):
    name, counts = "collectives", "training"

    def __init__(self, is_capturing: Callable[[], bool]) -> None:
        self._is_capturing = is_capturing
        self._native: Any = None
        self._world: Any = None
        self._moves = 0
        self._counters: dict[str, tuple[bytes, Counters]] = {}
        self._detail: tuple[int, Collectives] | None = None
        self._nccl_dump: tuple[int, NcclDump] | None = None
        self._ranks: dict[str, list[int]] = {}
        self._groups_seen: object = None

    def turn_on(self) -> None:
        patching.when_imported("torch", turn_recorder_on)

    @property
    def on_device(self) -> bool:
        """Whether NCCL is in use, under which the device waits while the host goes on."""
        return "nccl" in self._counters

    def is_waiting(self) -> bool:
        """After two of gloo's collectives end out of order, its counters show one as pending."""
        if not any(counters.pending for _, counters in self._counters.values()):
            return False
        if self.on_device:
            return True
        stack = frames.outward(stacks.main_frame())
        return may_wait(next((f for f in stack if not stacks.is_ours(f.f_code.co_filename)), None))

    def progress(self) -> int:
        if module := _c10d():
            self._native = self._native or sys.modules["torch"]._C._distributed_c10d
            self._world = module._world
            self._note_groups(self._world)
        for backend, name in _DUMPS.items() if self._native else ():
            # gloo has no recorder before torch 2.8, and NCCL's is only in CUDA builds.
            stuck = backend == "nccl" and self._nccl_dump and not self._nccl_dump[1].done
            if (dump := getattr(self._native, name, None)) and not stuck:
                self._update(backend, dump(False, False, False))
        return self._moves

    def _update(self, backend: str, raw: bytes) -> None:
        last = self._counters.get(backend)
        if last is None or last[0] != raw:
            statuses = pickle.loads(raw).get("pg_status", {})  # Made by this very process.
            counters = read_counters(backend, statuses)
            if counters.pending is not None:
                self._moves += last is None or last[1].total != counters.total
                self._counters[backend] = (raw, counters)

    def _note_groups(self, world: Any) -> None:
        """Members are kept, since a group may be destroyed by the time that they are needed."""
        seen = (id(world.default_pg), len(world.pg_group_ranks))
        if seen != self._groups_seen:
            for group, ranks in list(world.pg_group_ranks.items()):
                if (name := world.pg_names.get(group)) is not None:
                    self._ranks[name] = list(ranks)
            self._groups_seen = seen

    def read(self, moment: Moment) -> Collectives | None:
        if moment.in_detail and self._native and not (self._detail and self._is_current()):
            self._read_detail(moment.requested)
        if self._detail and self._is_current() and self._detail[1]:
            return self._detail[1]
        return {"pending": self.is_waiting()} if self._counters else None

    def _is_current(self) -> bool:
        return self._detail is not None and self._detail[0] == self._moves

    def _read_detail(self, requested: bool) -> None:
        dumps: dict[str, bytes] = {}
        # To name the frames, torch imports its compiler. That takes seconds, and is not ours to do.
        with_frames = "_inductor" in vars(sys.modules["torch"])
        if hasattr(self._native, _DUMPS["nccl"]):
            if (raw := self._read_nccl(with_frames, requested)) is None:
                return
            dumps["nccl"] = raw
        if dump := getattr(self._native, _DUMPS["gloo"], None):
            dumps["gloo"] = dump(True, with_frames, False)
        parts = [read_entries(b, pickle.loads(raw), self._ranks) for b, raw in dumps.items() if raw]
        parts = sorted(
            (p for p in parts if p["groups"] or p["pending"]), key=lambda p: p["pending"]
        )
        groups = {key: group for part in parts for key, group in part["groups"].items()}
        self._detail = (self._moves, parts[-1] | {"groups": groups} if parts else {})

    def _read_nccl(self, with_frames: bool, requested: bool) -> bytes | None:
        """None while it cannot be had, and empty if it never will."""
        if self._is_capturing():  # A query from any thread would break the capture.
            return None
        is_outstanding = self._nccl_dump is not None and not self._nccl_dump[1].done
        if not is_outstanding and not (self.on_device and self._counters["nccl"][1].pending):
            # CUDA is asked only about what is pending.
            return bytes(getattr(self._native, _DUMPS["nccl"])(True, with_frames, False))
        if not requested:
            return None
        if self._nccl_dump is None or (
            self._nccl_dump[1].done and self._nccl_dump[0] != self._moves
        ):
            self._nccl_dump = (self._moves, NcclDump(self._native, with_frames))
        with Guard("reading NCCL's flight recorder"):
            raw = self._nccl_dump[1].result(_CUDA_PATIENCE_S)
            return raw if self._nccl_dump[0] == self._moves else None
        return b""
