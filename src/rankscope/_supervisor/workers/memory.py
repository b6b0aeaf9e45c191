"""The memory that the workers use, and what the kernel says of its limit."""

import math
import re
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from rankscope._diagnosis.growth import growths
from rankscope._diagnosis.leaks import leak_of
from rankscope._model.codec import replace
from rankscope._model.evidence import Rank
from rankscope._model.messages import CensusRequest
from rankscope._model.parts.memory import Census, Memory, MemorySample, MemoryTrend, Resident

_RECENT_SAMPLES = 12
_FIRST_CENSUS_S, _LONGEST_CENSUS_S, _STEPS_IN_CENSUS = 1.0, 512.0, 6
_LEAST_GAP_S, _AWAITED_S = 5.0, 5.0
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
        self._recent: deque[tuple[int, int]] = deque(maxlen=_RECENT_SAMPLES)
        self._trend = MemoryTrend()
        self._latest = Memory()
        self._resident: Resident | None = None
        self._steps: tuple[int, float] | None = None
        """The rank's steps, and when they last changed."""
        self.censuses = CensusSchedule()

    def add(self, now: float, own: int, children: int, is_training: bool) -> None:
        self.total, self.children = own + children, children
        self._recent.append((self.total, children))
        if is_training:
            between_steps = min(own, self._resident.bytes) if self._resident else own
            self._trend.add(MemorySample(round(now, 1), between_steps + children, children))

    def note(self, steps: int, resident: Resident | None, now: float) -> None:
        self._resident = resident
        if steps and (not self._steps or steps != self._steps[0]):
            self._steps = steps, round(now, 1)

    @property
    def peak(self) -> int:
        """Of its last few seconds, since a child that is killed takes its share along."""
        return max(self._recent, default=(0, 0))[0]

    def growing(self, room: Callable[[], tuple[int, int, bool]]) -> Memory | None:
        """None unless it has grown lately. `room` gives the fields `limit`, `free` and `shared`."""
        if not (windows := self._trend.windows()):
            return None
        self._latest = Memory(self.total, self.children, 0, windows, *room())
        return self._latest

    def at_the_end(self) -> Memory:
        """A worker that fails frees its memory first, so this goes by its recent peak."""
        peak, children = max(self._recent, default=(0, 0))
        last_step_at = self._steps[1] if self._steps else None
        ended = replace(self._latest, total=0, children=children, peak=peak)
        return replace(ended, windows=self._trend.windows(), last_step_at=last_step_at)


class CensusSchedule:
    """When to ask a worker what grows. That is only while its memory grows steadily."""

    def __init__(self) -> None:
        self._serial = self._tries = 0
        self._asked_at = self._grew_at = self._next_at = -math.inf

    @property
    def has_begun(self) -> bool:
        return self._serial > 0

    def request(self, rank: Rank, now: float) -> CensusRequest | None:
        if not (found := growths(rank)):
            return None
        growth = min(found, key=lambda each: each.left_s)
        if now - growth.seconds > self._grew_at:  # It began after the last growth had ended.
            self._tries, self._next_at = 0, min(self._next_at, self._asked_at + _LEAST_GAP_S)
        self._grew_at, census = now, rank.part(Census)
        is_answered = self._tries and census and census.serial == self._serial
        if now < self._next_at or (is_answered and leak_of(rank, growth)):
            return None
        # A leak may come only once in an epoch, so each further census spans more time.
        seconds = min(_FIRST_CENSUS_S * 8**self._tries, _LONGEST_CENSUS_S)
        self._serial, self._tries = self._serial + 1, min(self._tries + 1, 8)
        steps_s = _STEPS_IN_CENSUS * rank.longest_pause_s
        self._asked_at, self._next_at = now, now + 3 * seconds + steps_s + _LEAST_GAP_S
        return CensusRequest(self._serial, seconds, growth.in_children)

    def stand_in(self, rank: Rank, now: float) -> Census | None:
        """What takes the place of an earlier census, until the latest has a result."""
        census = rank.part(Census)
        if not self._serial or (census and census.serial == self._serial):
            return None
        return Census(self._serial, self._tries == 1 and now - self._asked_at < _AWAITED_S)
