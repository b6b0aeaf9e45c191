"""A rank's memory grows steadily toward the limit while it trains, on the host or on its device.

A cache that is filling looks the same for a while. So the warning waits until the growth threatens
the job, and growth that never did is reported only if it lasted until the last step.
"""

from collections import Counter
from typing import NamedTuple

from rankscope._base.text import seconds, size
from rankscope._diagnosis import errors
from rankscope._diagnosis.growth import Growth, growths
from rankscope._diagnosis.leaks import FIND_THE_LEAK, Leak, leak_of, shape_text
from rankscope._model.codec import replace
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.finding import Finding
from rankscope._model.parts.memory import Census, DeviceMemory, Memory, MemoryGrowth

_MAX_RANKS = 4
_NEAR_S = 3600.0
_CANNOT_WAIT_S = 15.0


class _Growing(NamedTuple):
    rank: Rank
    growth: Growth
    leak: Leak | None
    left_s: float

    @property
    def key(self) -> str:
        return f"{self.rank.rank}{' device' * self.growth.on_device}"

    @property
    def will_level_off(self) -> bool:
        holder = self.leak.holder if self.leak and self.leak.is_explained else None
        if holder is None or holder.room_bytes is None:
            return False
        # The other ranks and workers have such a cache too, and take their share of the room.
        filling_s = holder.room_bytes * self.leak.census.seconds / holder.bytes if self.leak else 0
        return filling_s < self.left_s

    @property
    def has_run_out(self) -> bool:
        """The verdict on its failure then tells of the growth."""
        return self.rank.ending == "failed" and self.left_s < _CANNOT_WAIT_S

    @property
    def is_due(self) -> bool:
        if self.leak and self.leak.kind == "graphs" and self.left_s < _NEAR_S:
            return True  # No cache holds those.
        is_awaited = (census := self.rank.part(Census)) and census.is_awaited
        return self.growth.threatens(self.left_s) and (
            not is_awaited or self.left_s < _CANNOT_WAIT_S
        )


def _growing(evidence: Evidence) -> list[_Growing]:
    found = [(rank, growth) for rank in evidence.by_rank.values() for growth in growths(rank)]
    by_host: Counter[str] = Counter()
    for rank, growth in found:
        by_host[rank.host] += 0 if growth.on_device else int(growth.per_second)

    def left_s(rank: Rank, growth: Growth) -> float:
        is_shared = not growth.on_device and (rank.part(Memory) or Memory()).shared
        return growth.free / max(by_host[rank.host], 1) if is_shared else growth.left_s

    found.sort(key=lambda each: -each[1].per_second)
    return [_Growing(*each, leak_of(*each), left_s(*each)) for each in found]


def detect(evidence: Evidence) -> list[Finding]:
    known = {finding.key: finding for finding in evidence.open("memory_growth")}
    found = {}
    for each in _growing(evidence):
        if each.will_level_off:
            continue
        if before := known.get(each.key):
            is_better = each.leak and each.leak.kind != "native" and not before.certain
            found[each.key] = _finding(each, evidence, before.began_at) if is_better else before
        elif not each.has_run_out if evidence.final else each.is_due:
            found[each.key] = _finding(each, evidence)
    for key, finding in known.items():
        if key not in found and (evidence.final or _lasts(finding, evidence)):
            found[key] = finding
    return sorted(found.values(), key=lambda finding: finding.key not in known)[:_MAX_RANKS]


def _lasts(finding: Finding, evidence: Evidence) -> bool:
    """Keep a warning when growth slows near the limit, or the rank fails and frees its memory."""
    known = finding.details_as(MemoryGrowth)
    for rank in evidence.pick(finding.ranks) if known else ():
        if rank.condition != "running" or errors.fatal_error(rank):
            return True
        if known and known.memory == "device":
            device = rank.part(DeviceMemory)
            return bool(device and device.windows and device.allocated >= known.bytes)
        if known and (memory := rank.part(Memory)):
            return memory.total >= known.bytes and memory.free / known.bytes_per_s < _NEAR_S
    return False


def _details(growth: Growth, leak: Leak | None) -> MemoryGrowth:
    details = MemoryGrowth(
        growth.used, growth.per_second, growth.limit, "device" if growth.on_device else "host"
    )
    if leak:
        details = replace(details, grows=leak.kind, in_loader=leak.census.in_loader)
    if leak and (holder := leak.holder) and leak.kind != "native":
        details.type, details.shape = holder.type, shape_text(holder.shape)
        details.holder, details.location = holder.name, holder.location
        details.per_step_bytes = holder.bytes // leak.census.steps
    return details


def _finding(growing: _Growing, evidence: Evidence, began_at: float = 0.0) -> Finding:
    rank, growth, leak, left_s = growing
    share = f", {size(growth.children)} of it in its child processes" * growth.in_children
    grown = f"by {size(growth.total)} to {size(growth.used)}{share}"
    limit = f"the limit of {size(growth.limit)} in {seconds(left_s)}"
    if evidence.final:
        course = f"grew {grown}, and never levelled off; at that rate it would reach {limit}"
    else:
        course = f"has grown {grown}; at this rate it reaches {limit}"
    summary = f"the {'GPU ' * growth.on_device}memory of {rank.name} {course}"
    return Finding(
        "memory_growth",
        "warning",
        f"{summary}; {leak.words}" if leak else summary,
        "Save a checkpoint now. " * (not evidence.final) + (leak.advice if leak else FIND_THE_LEAK),
        "resource",
        [rank.rank],
        certain=bool(leak and leak.kind != "native"),
        details=_details(growth, leak),
        key=growing.key,
        began_at=began_at or evidence.at - growth.seconds,
    )
