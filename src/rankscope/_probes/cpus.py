"""The cores that a rank may use, and the threads that it runs on them."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from rankscope._base.text import rank_ranges
from rankscope._model.parts.wastes import Cpus
from rankscope._probes.probe import Moment, Probe
from rankscope._probes.timing.iterations import IterationProbe

_FIRST_GAP_S, _LONGEST_GAP_S = 1.0, 60.0
_BUSY_SHARE = 0.3
_CGROUP = "/sys/fs/cgroup"


def _first_text(*files: str) -> str:
    for file in files:
        with suppress(OSError):
            return Path(_CGROUP, file).read_text()
    return ""


def _own_group() -> str:
    """Slurm gives a task its cores in a cgroup of its own."""
    with suppress(OSError):
        return Path("/proc/self/cpuset").read_text().strip().lstrip("/")
    return ""


def _available() -> int:
    group = _own_group() or "."
    listed = _first_text(
        f"{group}/cpuset.cpus.effective",
        f"cpuset/{group}/cpuset.cpus",
        "cpuset.cpus.effective",
        "cpuset/cpuset.cpus",
    )
    runs = [part.split("-") for part in listed.strip().split(",") if part]
    return sum(int(run[-1]) - int(run[0]) + 1 for run in runs) or os.cpu_count() or 1


def _quota() -> float | None:
    old = _first_text("cpu/cpu.cfs_quota_us") + _first_text("cpu/cpu.cfs_period_us")
    limit, _, period = " ".join((_first_text("cpu.max") or old).split()).partition(" ")
    return int(limit) / int(period) if limit.isdigit() and period.isdigit() else None


class CpuProbe(Probe):
    name = "cpus"

    def __init__(self, iterations: IterationProbe) -> None:
        self._iterations = iterations
        self._gap_s, self._due = _FIRST_GAP_S, 0.0
        self._used_s: tuple[float, float] | None = None
        self._seen: tuple[int, set[int], bool] | None = None
        self._part: Cpus | None = None

    def _look(self) -> None:
        """The number of threads and the affinity belong to a thread, so this runs on the job's."""
        before, self._used_s = self._used_s, (time.process_time(), time.thread_time())
        if before:
            all_s, own_s = self._used_s[0] - before[0], self._used_s[1] - before[1]
            is_busy = all_s - own_s >= _BUSY_SHARE * own_s
            self._seen = sys.modules["torch"].get_num_threads(), os.sched_getaffinity(0), is_busy
        self._due, self._gap_s = (
            time.monotonic() + self._gap_s,
            min(2 * self._gap_s, _LONGEST_GAP_S),
        )

    def read(self, moment: Moment) -> Cpus | None:
        if time.monotonic() >= self._due and hasattr(os, "sched_getaffinity"):
            self._due = float("inf")
            self._iterations.call_at_next(self._look)
        if seen := self._seen:
            (threads, cores, is_busy), self._seen = seen, None
            limits = (self._part.available, self._part.quota) if self._part else None
            available, quota = limits or (_available(), _quota())
            self._part = Cpus(threads, rank_ranges(list(cores)), available, quota, is_busy)
        return self._part
