"""A worker's memory, its children's included, grows steadily toward the limit while it trains."""

from itertools import pairwise
from typing import NamedTuple

from rankscope._base.text import seconds, size
from rankscope._diagnosis import errors
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.finding import Finding
from rankscope._model.parts.memory import Memory, MemoryGrowth, MemorySample

_HORIZON_S = 1800.0
# Less growth than this, or than a tenth of the limit, is a cache that is filling.
_MIN_GROWTH = 512 * 2**20
_MIN_SAMPLES = 4
_MAX_RANKS = 4
FIND_THE_LEAK = "Look for a list or a cache that keeps every batch, output or loss."


class _Growth(NamedTuple):
    total: float
    per_second: float


def _rate(memory: Memory) -> _Growth | None:
    rates = (_steady_rate(window, memory.limit) for window in memory.windows)
    return next(filter(None, rates), None)


def _steady_rate(samples: list[MemorySample], limit: int) -> _Growth | None:
    """None if the growth has stopped, is small, or came in one leap."""
    if len(samples) < _MIN_SAMPLES:
        return None
    rises = [after.used - before.used for before, after in pairwise(samples)]
    # From the first sample that growth has followed ever since, allowing for small dips.
    start = next((n + 1 for n in reversed(range(len(rises))) if rises[n] <= 0), 0)
    if sum(rise > 0 for rise in rises) >= 0.75 * len(rises) and rises[-1] > 0:
        start = 0
    growth, rises = samples[-1].used - samples[start].used, rises[start:]
    enough = growth >= min(_MIN_GROWTH, limit / 10)
    if len(rises) < _MIN_SAMPLES - 1 or not enough or max(rises) > 0.6 * growth:
        return None
    return _Growth(growth, growth / (samples[-1].time - samples[start].time))


def detect(evidence: Evidence) -> list[Finding]:
    known = {finding.key: finding for finding in evidence.open("memory_growth")}
    if evidence.final:
        return list(known.values())
    growing = [
        (rank, part, rate) for rank, part in evidence.having(Memory) if (rate := _rate(part))
    ]
    by_host: dict[str, float] = {}
    for rank, _, (_, per_second) in growing:
        by_host[rank.host] = by_host.get(rank.host, 0.0) + per_second
    found = []
    for rank, memory, (growth, per_second) in sorted(growing, key=lambda each: -each[2].per_second):
        left_s = memory.free / (by_host[rank.host] if memory.shared else per_second)
        if left_s < _HORIZON_S * (2 if str(rank.rank) in known else 1):
            new = _finding(rank, memory, growth, per_second, left_s, evidence.at)
            found.append(known.get(str(rank.rank)) or new)
    keys = {finding.key for finding in found}
    found += [each for key, each in known.items() if key not in keys and _lasts(each, evidence)]
    return sorted(found, key=lambda finding: finding.key not in known)[:_MAX_RANKS]


def _lasts(finding: Finding, evidence: Evidence) -> bool:
    """Keep a warning when growth slows near the limit, or the rank fails and frees its memory."""
    for rank in evidence.pick(finding.ranks):
        if rank.condition != "running" or errors.fatal_error(rank):
            return True
        if (memory := rank.part(Memory)) and (known := finding.details_as(MemoryGrowth)):
            return memory.free / known.bytes_per_s < 2 * _HORIZON_S
    return False


def leak_on_host(evidence: Evidence, failed: Rank) -> str | None:
    """The growth that came before a rank ran out of memory: its own, or else a neighbour's."""
    warned = {
        each.ranks[0]: known.bytes_per_s
        for each in evidence.open("memory_growth")
        if (known := each.details_as(MemoryGrowth))
    }
    for rank in (failed, *(each for each in evidence.ranks if each.host == failed.host)):
        windows = (rank.part(Memory) or Memory()).windows
        rates = filter(None, map(_rate_up_to_peak, windows))
        if per_second := next(rates, warned.get(rank.rank)):
            return f"the memory of {rank.name} grew by {size(60 * per_second)} a minute"
    return None


def _rate_up_to_peak(samples: list[MemorySample]) -> float | None:
    sizes = [used for _, used in samples]
    found = _steady_rate(samples[: sizes.index(max(sizes)) + 1], max(sizes))
    return found.per_second if found else None


def _finding(
    rank: Rank, memory: Memory, growth: float, per_second: float, left_s: float, now: float
) -> Finding:
    used = memory.total
    share = f", {size(memory.children)} of it in its child processes" if memory.children else ""
    return Finding(
        "memory_growth",
        "warning",
        f"the memory of {rank.name} has grown by {size(growth)} to {size(used)}{share}; at this "
        f"rate it reaches the limit of {size(memory.limit)} in {seconds(left_s)}",
        f"Save a checkpoint now. {FIND_THE_LEAK}",
        "resource",
        [rank.rank],
        details=MemoryGrowth(used, per_second, memory.limit),
        key=str(rank.rank),
        began_at=now - growth / per_second,
    )
