"""The memory that the workers use, and what the kernel says of its limit."""

import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import psutil

from rankscope._model.parts.memory import Memory, MemorySample

_SAMPLES = 12
# Sampling intervals: the short one shows fast growth, and the long one a slow leak.
_INTERVALS_S = (1.0, 30.0)
_WORTH_SAYING = 32 * 2**20
# For each version of cgroups: the files of the limit and the use, the counter of reclaimable
# memory, and the file that counts kills.
_FILES = {
    2: ("memory.max", "memory.current", "inactive_file", "memory.events"),
    1: (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
        "memory.oom_control",
    ),
}


def _control_groups(root: Path) -> Iterator[tuple[Path, int]]:
    """This process's memory control group and those above it, each with its version."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if controllers == "" or "memory" in controllers.split(","):
            mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
            # In a container, the group may be mounted as the root under the name it has outside.
            for folder in (Path(group), *Path(group).parents):
                yield mount / folder.relative_to("/"), 1 if controllers else 2


def _number(path: Path, label: str = "") -> int | None:
    try:
        match = re.search(rf"^{label} ?(\d+)$", path.read_text(), re.MULTILINE)
    except OSError:
        return None
    return int(match[1]) if match else None


def oom_kills(root: Path = Path("/")) -> int | None:
    """How many of the control group's processes the kernel has killed for memory."""
    counts = (_number(f / _FILES[version][3], "oom_kill") for f, version in _control_groups(root))
    return next((count for count in counts if count is not None), None)


def memory_limit(root: Path = Path("/")) -> tuple[int, int]:
    """Of the host's limit and the control groups', the nearest, and how much of it is free."""
    host = psutil.virtual_memory()
    found = [(host.available, host.total)]
    for folder, version in _control_groups(root):
        limit_file, usage_file, reclaimable, _ = _FILES[version]
        limit = _number(folder / limit_file)
        if limit and limit < host.total and (used := _number(folder / usage_file)) is not None:
            found.append(
                (limit - used + (_number(folder / "memory.stat", reclaimable) or 0), limit)
            )
    free, limit = min(found)
    return limit, max(free, 0)


class MemoryHistory:
    """One worker's memory, its children's included."""

    def __init__(self) -> None:
        self.total = self.children = 0
        self._recent: deque[tuple[int, int]] = deque(maxlen=_SAMPLES)
        self._windows: list[deque[MemorySample]] = [deque(maxlen=_SAMPLES) for _ in _INTERVALS_S]

    def add(self, now: float, own: int, children: int, is_training: bool) -> None:
        self.total, self.children = own + children, children
        self._recent.append((self.total, children))
        for window, interval in zip(self._windows, _INTERVALS_S, strict=True):
            if is_training and (not window or now - window[-1].time >= 0.9 * interval):
                window.append(MemorySample(round(now, 1), self.total))

    @property
    def peak(self) -> int:
        """Of its last few seconds, since a child that is killed takes its share along."""
        return max(self._recent, default=(0, 0))[0]

    def growing(self) -> Memory | None:
        """None unless it has grown lately."""
        windows = [list(w) for w in self._windows if w and w[-1].used - w[0].used > _WORTH_SAYING]
        return Memory(self.total, self.children, windows=windows) if windows else None

    def at_the_end(self) -> Memory:
        """A worker that fails frees its memory first, so this goes by its recent peak."""
        peak, children = max(self._recent, default=(0, 0))
        windows = [list(w) for w in self._windows if w and peak - w[0].used > _WORTH_SAYING]
        return Memory(children=children, peak=peak, windows=windows)
