"""Whether a rank's memory grows steadily, on the host or on its device, and how fast."""

from itertools import pairwise
from typing import NamedTuple

from rankscope._model.evidence import Rank
from rankscope._model.parts.memory import DeviceMemory, Memory, MemorySample, Windows

HORIZON_S = 6 * 3600.0
"""Growth that needs longer than this to reach the limit is left alone, until it has lasted."""
# Less growth is left alone, unless it is a tenth of the limit, or more than what is still free.
_MIN_GROWTH, _MIN_NEAR_LIMIT = 512 * 2**20, 64 * 2**20
_MIN_SAMPLES = 4
_RECENT_S = 2.5
# A leak is told from a cache by lasting until it has taken a fifth of the room that there was.
_PATIENCE, _URGENT_S = 4, 60.0


class Growth(NamedTuple):
    on_device: bool
    used: int
    children: int
    limit: int
    free: int
    total: float
    seconds: float
    in_children: bool
    """Most of the growth is in child processes."""

    @property
    def per_second(self) -> float:
        return self.total / self.seconds

    @property
    def left_s(self) -> float:
        return self.free / self.per_second

    def threatens(self, left_s: float) -> bool:
        return left_s < max(_PATIENCE * self.seconds, _URGENT_S)


def _steady_part(samples: list[MemorySample], least: float) -> list[MemorySample]:
    """The samples that growth has followed. Empty if it is small, or came in one leap."""
    rises = [after.used - before.used for before, after in pairwise(samples)]
    if len(samples) < _MIN_SAMPLES or rises[-1] <= 0:
        return []
    start = next((n + 1 for n in reversed(range(len(rises))) if rises[n] <= 0), 0)
    whole = samples[-1].used - samples[0].used
    if sum(rise > 0 for rise in rises) >= 0.75 * len(rises) and -min(rises) < whole / 2:
        start = 0  # Small dips do not end it.
    growth, rises = samples[-1].used - samples[start].used, rises[start:]
    if len(rises) < _MIN_SAMPLES - 1 or growth < least or max(rises) > 0.6 * growth:
        return []
    return samples[start:] if samples[-1].time > samples[start].time else []


def _goes_on(steady: list[MemorySample], windows: Windows) -> bool:
    """Whether the latest samples still rise, at a third of the rate or more."""
    first, last = steady[0], steady[-1]
    latest, seconds = max(window[-1] for window in windows), last.time - first.time
    until = latest.time - max(_RECENT_S, seconds / 8)
    earlier = max((s for window in windows for s in window if s.time <= until), default=first)
    expected = (last.used - first.used) / seconds * (latest.time - earlier.time)
    return latest.used - earlier.used >= expected / 3


def _is_new(steady: list[MemorySample], windows: Windows) -> bool:
    """Memory that has been about as high before is given back, as at the end of each epoch."""
    first, last = steady[0], steady[-1]
    before = (s.used for window in windows for s in window if s.time < first.time)
    return max(before, default=0) < first.used + (last.used - first.used) / 4


def _growth(part: Memory | DeviceMemory, windows: Windows, limit: int) -> Growth | None:
    """The longest growth that goes on."""
    free = max(part.limit - part.peak, 0) if isinstance(part, DeviceMemory) else part.free
    least = min(_MIN_GROWTH, limit / 10, max(free, _MIN_NEAR_LIMIT) if part.limit else limit)
    for window in reversed(windows):
        # A long interval's latest sample may be old, so the lower of the newest two is added.
        newest = min(windows[0][-2:], key=lambda sample: sample.used)
        is_ahead = newest.time > window[-1].time and newest.used > window[-1].used
        steady = _steady_part([*window, newest] if is_ahead else window, least)
        if steady and _goes_on(steady, windows) and _is_new(steady, windows):
            first, last, latest = steady[0], steady[-1], max(each[-1] for each in windows)
            total, on_device = last.used - first.used, isinstance(part, DeviceMemory)
            return Growth(
                on_device,
                latest.used,
                latest.children,
                part.limit,
                free,
                total,
                last.time - first.time,
                last.children - first.children > total / 2,
            )
    return None


def _until(windows: Windows, time: float) -> Windows:
    return [kept for window in windows if (kept := [s for s in window if s.time <= time])]


def growths(rank: Rank) -> list[Growth]:
    """Of a rank that has ended, the growth that lasted until its last step."""
    found = []
    for part in (rank.part(Memory), rank.part(DeviceMemory)):
        if not (part and part.windows and part.limit):
            continue
        windows = part.windows
        if isinstance(part, Memory) and part.last_step_at is not None:
            # That sample may already show the job giving back its memory.
            last_two = sorted({s for w in _until(windows, part.last_step_at) for s in w})[-2:]
            windows = _until(windows, max(last_two, key=lambda s: s.used).time) if last_two else []
        found.append(_growth(part, windows, part.limit))
    return [g for g in found if g and (g.left_s < HORIZON_S or g.threatens(g.left_s))]


def up_to_peak(part: Memory | DeviceMemory | None) -> Growth | None:
    """The growth that came before a failure, which frees the memory."""
    if not (part and part.windows):
        return None
    peak = max((sample for window in part.windows for sample in window), key=lambda s: s.used)
    return _growth(part, _until(part.windows, peak.time), part.limit or peak.used)
