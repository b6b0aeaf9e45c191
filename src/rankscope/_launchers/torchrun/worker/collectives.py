"""Where a worker stands in its collectives, read from torch's flight recorder.

The recorder's counters take microseconds to read. Its entries take tens of milliseconds with the
GIL held, so they are read only once the worker has stalled.
"""

import pickle
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from rankscope._base import patching
from rankscope._base.errors import contain

_FEATURE = "straggler detection, and hang verdicts will rest on stacks alone"


class Standing(NamedTuple):
    waiting: bool | None = None
    reached: dict[str, int] | None = None
    total: int = 0
    collective: str = ""
    usual: bool | None = None


def read_counters(backend: str, counters: dict[str, Any], settled: int = 0) -> Standing:
    """Interpret one recorder's `pg_status`. Collectives up to `settled` are known to be done."""
    waiting, reached, total = False, {}, 0
    for group, status in counters.items():
        enqueued = int(status["last_enqueued_collective"])
        started = int(status["last_started_collective"])
        completed = int(status["last_completed_collective"])
        # NCCL's host runs ahead of its device, which is where the waiting is done. What the
        # device has started is known only with TORCH_NCCL_ENABLE_TIMING, and is -1 otherwise.
        arrived = started if started >= 0 else enqueued
        is_default = group == "0"
        waiting |= arrived > max(completed, settled if is_default else 0)
        total += max(enqueued, 0) + max(completed, 0)
        if is_default:  # Other groups are numbered differently on each rank.
            reached[f"{backend}:0"] = arrived
    return Standing(waiting, reached, total) if counters else Standing()


def read_entries(backend: str, entries: list[dict[str, Any]], counted: Standing) -> Standing:
    """Add what the recorder's entries know: names, groups, and whether the order is the usual."""
    if not entries:
        return counted
    pending = [index for index, entry in enumerate(entries) if not entry["retired"]]
    at = pending[0] if pending else len(entries) - 1
    reached = {
        f"{backend}:{entry['process_group'][0]}": entry["collective_seq_id"]
        for entry in entries
        if not entry["is_p2p"]
    }
    timed = any(entry["state"] == "started" or "duration_ms" in entry for entry in entries)
    kinds = [(entry["profiling_name"], entry["input_sizes"]) for entry in entries[: at + 1]]
    usual = any(kinds[end - 2 : end] == kinds[-2:] for end in range(2, len(kinds)))
    return counted._replace(
        waiting=counted.waiting if timed else bool(pending),
        reached=counted.reached if timed else reached,
        collective=f"{entries[at]['profiling_name']} #{entries[at]['collective_seq_id']}",
        usual=usual if len(kinds) > 2 else None,
    )


class Collectives:
    def __init__(self) -> None:
        self._dumps: dict[str, Callable[..., bytes]] | None = None
        self._settled = 0
        self._last: dict[str, tuple[bytes, int, Standing]] = {}

    @property
    def on_device(self) -> bool:
        """Whether NCCL is in use, under which the device waits while the host goes on."""
        return "nccl" in self._last

    def _distributed(self) -> Any:
        """torch's module, once there is a process group. Before, the recorder must not be woken."""
        module = sys.modules.get("torch.distributed")
        return module if getattr(module, "is_initialized", bool)() else None

    def note_step(self) -> None:
        """gloo's counter goes back if collectives end out of order. After a step, all are done."""
        if self._dumps and "gloo" in self._last and (module := self._distributed()):
            try:
                self._settled = module.group.WORLD._get_sequence_number_for_group()
            except (AttributeError, RuntimeError):
                self._settled = 0

    def _recorders(self) -> dict[str, Callable[..., bytes]]:
        if self._dumps is None and self._distributed():
            native = sys.modules["torch"]._C._distributed_c10d
            found = {
                "gloo": patching.find(native, "_dump_fr_trace", _FEATURE),
                "nccl": getattr(native, "_dump_nccl_trace", None),  # Only in CUDA builds.
            }
            self._dumps = {backend: dump for backend, dump in found.items() if dump}
        return self._dumps or {}

    def standing(self, in_detail: bool = False) -> Standing:
        try:
            parts = [self._read(*each, in_detail) for each in self._recorders().items()]
        except Exception as error:
            self._dumps = {}
            contain(f"reading the flight recorder (there will be no {_FEATURE})", error)
            return Standing()
        parts = [part for part in parts if part.waiting is not None]
        if len(parts) < 2:
            return parts[0] if parts else Standing()
        reached = {group: at for part in parts for group, at in (part.reached or {}).items()}
        busiest = max(parts, key=lambda part: (part.waiting, part.total))
        return busiest._replace(reached=reached, total=sum(part.total for part in parts))

    def _read(self, backend: str, dump: Callable[..., bytes], in_detail: bool) -> Standing:
        raw, settled = dump(in_detail, False, False), self._settled if backend == "gloo" else 0
        last = self._last.get(backend)
        if last and last[:2] == (raw, settled):
            return last[2]
        record = pickle.loads(raw)  # Made by this very process.
        standing = read_counters(backend, record["pg_status"], settled)
        if in_detail:
            return read_entries(backend, record.get("entries", []), standing)
        if standing.waiting is not None:
            self._last[backend] = (raw, settled, standing)
        return standing
