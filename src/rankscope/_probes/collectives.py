"""Where a worker stands in its collectives, from torch's flight recorder.

The recorder's counters take microseconds to read. Its entries can take a second, with the GIL held,
so they are read only in a stall that the supervisor finds abnormal, or as the worker fails.
"""

import os
import pickle
import re
import sys
import time
import weakref
from types import ModuleType
from typing import Any

from rankscope._base.errors import Guard
from rankscope._base.interpreter import patching, stacks
from rankscope._instruments import accelerator
from rankscope._model.codec import replace
from rankscope._model.parts.collectives import Collectives
from rankscope._probes.flight_recorder import Entry, RecorderCounters, read_counters, read_entries
from rankscope._probes.nccl_dump import NcclDump
from rankscope._probes.probe import Moment, Probe
from rankscope._probes.stack import may_wait

_BUFFER_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_RECORDED_BACKENDS = {"gloo", "nccl", "nccl-legacy", "fake", "undefined"}
_CUDA_PATIENCE_S = 0.3


def turn_recorder_on(torch: ModuleType) -> None:
    """It is on by default from torch 2.11, and its variable got its name in 2.8."""
    version = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
    if version < (2, 11) and not any(name in os.environ for name in _BUFFER_VARIABLES):
        os.environ[_BUFFER_VARIABLES[version < (2, 8)]] = "2000"


def _c10d() -> Any:
    """torch's module, once there is a process group. An earlier read would set the recorder up."""
    module = sys.modules.get("torch.distributed.distributed_c10d")
    return module if getattr(module, "is_initialized", bool)() else None


def _backends(c10d: Any, group: Any) -> set[str]:
    """Those that really carry a group's collectives. Two of torch's switches replace `nccl`."""
    if getattr(c10d, "_use_torchcomms_enabled", bool)():
        return {"torchcomms"}
    found = {each.rpartition(":")[2] for each in str(c10d._world.pg_map[group][0]).split(",")}
    if os.environ.get("TORCH_DIST_USE_NCCL2") == "1" and hasattr(c10d, "_nccl2_options"):
        return {"nccl2" if each == "nccl" else each for each in found}
    return found


class KnownGroups:
    """The process groups that there have been. One may be destroyed before it is asked about."""

    def __init__(self) -> None:
        self.ranks: dict[str, list[int]] = {}
        self.backends: set[str] = set()
        self.reused_after_ns: dict[str, int] = {}
        """For a name that a later group has taken, the last time that it was not yet taken."""
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()
        self._looked_ns = 0

    def update(self, c10d: Any) -> None:
        world, now = c10d._world, time.time_ns()
        for group, ranks in list(world.pg_group_ranks.items()):
            if group not in self._known and group in world.pg_map and group in world.pg_names:
                if (name := world.pg_names[group]) in self.ranks:
                    self.reused_after_ns[name] = self._looked_ns
                self.ranks[name] = list(ranks)
                self.backends |= _backends(c10d, group)
                self._known.add(group)
        self._looked_ns = now

    def without_destroyed(self, entries: list[Entry]) -> list[Entry]:
        """Leaves out the entries of a group whose name now means another."""
        gone = {
            entry["pg_id"]
            for entry in entries
            if entry["time_created_ns"] < self.reused_after_ns.get(entry["process_group"][0], 0)
        }
        return [entry for entry in entries if entry["pg_id"] not in gone]


class CollectivesProbe(Probe):
    name, counts = "collectives", "training"

    def __init__(self) -> None:
        self._native: Any = None
        self._groups = KnownGroups()
        self._moves = self._enqueued = 0
        self._counters: dict[str, tuple[bytes, RecorderCounters]] = {}
        self._detail: tuple[int, Collectives | None] | None = None
        """The latest dump, and the count of moves at which it was taken."""
        self._nccl_dump: tuple[int, NcclDump] | None = None

    def turn_on(self) -> None:
        patching.when_imported("torch", turn_recorder_on)

    @property
    def on_device(self) -> bool:
        """Whether the device waits for peers while the host goes on, as under NCCL."""
        named = any("ccl" in backend for backend in self._groups.backends)
        return named or "nccl" in self._counters

    def is_waiting(self) -> bool:
        """After two of gloo's collectives end out of order, its counters show one as pending."""
        if not any(counters.pending for _, counters in self._counters.values()):
            return False
        if "nccl" in self._counters:
            return True
        stack = stacks.training_stack()
        return may_wait(next((f for f in stack if not stacks.is_ours(f.f_code.co_filename)), None))

    def progress(self) -> int:
        if not ((c10d := _c10d()) or self._native):
            return 0
        torch = sys.modules["torch"]
        self._native = torch._C._distributed_c10d
        if c10d:
            self._groups.update(c10d)
        # gloo has no recorder before torch 2.8, and NCCL's is only in CUDA builds.
        if dump := getattr(self._native, "_dump_fr_trace", None):
            self._update("gloo", dump(False, False, False))
        if getattr(torch.version, "hip", None):
            # On ROCm every read of the recorder has RCCL dump and log its communicators.
            before, self._enqueued = self._enqueued, self._count_enqueued(c10d)
            self._moves += self._enqueued != before
            return self._moves
        is_stuck = self._nccl_dump and not self._nccl_dump[1].done
        if (dump := getattr(self._native, "_dump_nccl_trace", None)) and not is_stuck:
            self._update("nccl", dump(False, False, False))
        return self._moves

    def _count_enqueued(self, c10d: Any) -> int:
        groups = list(c10d._world.pg_map) if c10d else ()
        on_nccl = (group for group in groups if _backends(c10d, group) == {"nccl"})
        return sum(group._get_sequence_number_for_group() for group in on_nccl)

    def _update(self, backend: str, raw: bytes) -> None:
        last = self._counters.get(backend)
        if last is None or last[0] != raw:
            statuses = pickle.loads(raw).get("pg_status", {})  # Made by this very process.
            counters = read_counters(backend, statuses)
            if counters.pending is not None:
                self._moves += last is None or last[1].total != counters.total
                self._counters[backend] = (raw, counters)

    def read(self, moment: Moment) -> Collectives | None:
        if self._detail and self._detail[0] != self._moves:
            self._detail = None
        if self._native and not self._detail and (moment.requested or moment.failing):
            self._read_detail(moment)
        unrecorded = min(self._groups.backends - _RECORDED_BACKENDS, default="")
        if not (part := self._detail and self._detail[1]):
            if not (self._counters or self.on_device or unrecorded):
                return None
            part = Collectives(pending=self.is_waiting())
        return replace(part, on_device=self.on_device, unrecorded=unrecorded)

    def _read_detail(self, moment: Moment) -> None:
        dumps: dict[str, bytes] = {}
        # To add stack frames, torch imports its compiler. That takes seconds, unless the job has.
        with_frames = "_inductor" in vars(sys.modules["torch"])
        if self.on_device and hasattr(self._native, "_dump_nccl_trace"):
            # torch's server prints warnings as it starts, so an ordinary error does not start it.
            is_wanted = moment.requested or (moment.ending and self.is_waiting())
            if not is_wanted or (raw := self._read_nccl(with_frames)) is None:
                return
            dumps["nccl"] = raw
        if dump := getattr(self._native, "_dump_fr_trace", None):
            dumps["gloo"] = dump(True, with_frames, False)
        parts = [self._interpret(backend, raw) for backend, raw in dumps.items() if raw]
        parts = sorted((p for p in parts if p.groups or p.pending), key=lambda p: p.pending)
        groups = {key: group for part in parts for key, group in part.groups.items()}
        self._detail = (self._moves, replace(parts[-1], groups=groups) if parts else None)

    def _interpret(self, backend: str, raw: bytes) -> Collectives:
        dump = pickle.loads(raw)
        dump["entries"] = self._groups.without_destroyed(dump.get("entries", []))
        return read_entries(backend, dump, self._groups.ranks, accelerator.usage.has_captured)

    def _read_nccl(self, with_frames: bool) -> bytes | None:
        """None while it cannot be had, and empty if it never will.

        Always through the server. Even if the counters show nothing pending, a dump asks CUDA
        about any entry that has not retired.
        """
        if accelerator.usage.captures:  # A query from any thread would break the capture.
            return None
        if self._nccl_dump is None or (
            self._nccl_dump[1].done and self._nccl_dump[0] != self._moves
        ):
            self._nccl_dump = (self._moves, NcclDump(self._native, with_frames))
        with Guard("reading NCCL's flight recorder"):
            raw = self._nccl_dump[1].result(_CUDA_PATIENCE_S)
            return raw if self._nccl_dump[0] == self._moves else None
        return b""
