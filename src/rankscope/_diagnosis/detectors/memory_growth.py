"""A worker's memory, its children's included, grows steadily toward the limit while it trains."""

from itertools import pairwise

from rankscope._base.text import seconds, size
from rankscope._diagnosis import errors
from rankscope._diagnosis.evidence import Evidence, Rank
from rankscope._diagnosis.finding import Finding

_HORIZON_S = 1800.0
# Less growth than this, or than a tenth of the limit, is a cache that is filling.
_MIN_GROWTH = 512 * 2**20
_MIN_SAMPLES = 4
_MAX_RANKS = 4
FIND_THE_LEAK = "Look for a list or a cache that keeps every batch, output or loss."


def _rate(rank: Rank) -> tuple[float, float] | None:
    memory = rank.parts.get("memory") or {}
    rates = (_steady_rate(window, memory["limit"]) for window in memory.get("windows", ()))
    return next(filter(None, rates), None)


def _steady_rate(samples: list[tuple[float, int]], limit: int) -> tuple[float, float] | None:
    """The growth, and that for each second, unless it has stopped or came in one leap."""
    if len(samples) < _MIN_SAMPLES:
        return None
    rises = [after[1] - before[1] for before, after in pairwise(samples)]
    # From the first sample that growth has followed ever since, allowing for small dips.
    start = next((n + 1 for n in reversed(range(len(rises))) if rises[n] <= 0), 0)
    if sum(rise > 0 for rise in rises) >= 0.75 * len(rises) and rises[-1] > 0:
        start = 0
    growth, rises = samples[-1][1] - samples[start][1], rises[start:]
    enough = growth >= min(_MIN_GROWTH, limit / 10)
    if len(rises) < _MIN_SAMPLES - 1 or not enough or max(rises) > 0.6 * growth:
        return None
    return growth, growth / (samples[-1][0] - samples[start][0])


def detect(evidence: Evidence) -> list[Finding]:
    known = {finding.key: finding for finding in evidence.open("memory_growth")}
    if evidence.final:
        return list(known.values())
    growing = [(rank, rate) for rank in evidence.ranks if (rate := _rate(rank))]
    by_host: dict[str, float] = {}
    for rank, (_, per_second) in growing:
        by_host[rank.host] = by_host.get(rank.host, 0.0) + per_second
    found = []
    for rank, (growth, per_second) in sorted(growing, key=lambda each: -each[1][1]):
        memory = rank.parts["memory"]
        left_s = memory["free"] / (by_host[rank.host] if memory["shared"] else per_second)
        if left_s < _HORIZON_S * (2 if str(rank.rank) in known else 1):
            new = _finding(rank, growth, per_second, left_s, evidence.at)
            found.append(known.get(str(rank.rank)) or new)
    keys = {finding.key for finding in found}
    found += [each for key, each in known.items() if key not in keys and _lasts(each, evidence)]
    return sorted(found, key=lambda finding: finding.key not in known)[:_MAX_RANKS]


def _lasts(finding: Finding, evidence: Evidence) -> bool:
    """Growth falters near the limit, and a rank that fails frees its memory. Neither is a cure."""
    for rank in evidence.pick(finding.ranks):
        if rank.condition != "running" or errors.fatal_error(rank.parts):
            return True
        if memory := rank.parts.get("memory"):
            return bool(memory["free"] / finding.evidence["bytes_per_s"] < 2 * _HORIZON_S)
    return False


def leak_on_host(evidence: Evidence, failed: Rank) -> str | None:
    """The growth that came before a rank ran out of memory: its own, or else a neighbour's."""
    warned = {
        each.ranks[0]: each.evidence["bytes_per_s"] for each in evidence.open("memory_growth")
    }
    for rank in (failed, *(each for each in evidence.ranks if each.host == failed.host)):
        windows = (rank.parts.get("memory") or {}).get("windows", ())
        rates = filter(None, map(_rate_up_to_peak, windows))
        if per_second := next(rates, warned.get(rank.rank)):
            return f"the memory of {rank.name} grew by {size(60 * per_second)} a minute"
    return None


def _rate_up_to_peak(samples: list[tuple[float, int]]) -> float | None:
    sizes = [used for _, used in samples]
    found = _steady_rate(samples[: sizes.index(max(sizes)) + 1], max(sizes))
    return found[1] if found else None


def _finding(rank: Rank, growth: float, per_second: float, left_s: float, now: float) -> Finding:
    memory = rank.parts["memory"]
    used = memory["total"]
    share = (
        f", {size(memory['children'])} of it in its child processes" if memory["children"] else ""
    )
    return Finding(
        "memory_growth",
        "warning",
        f"the memory of {rank.name} has grown by {size(growth)} to {size(used)}{share}; at this "
        f"rate it reaches the limit of {size(memory['limit'])} in {seconds(left_s)}",
        f"Save a checkpoint now. {FIND_THE_LEAK}",
        "resource",
        [rank.rank],
        evidence={"bytes": used, "bytes_per_s": per_second, "limit_bytes": memory["limit"]},
        key=str(rank.rank),
        began_at=now - growth / per_second,
    )
