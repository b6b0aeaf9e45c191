"""How busy each of a job's roles is, and how long the others wait for it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class RankLoad(NamedTuple):
    rank: int
    role: str
    has_optimizer: bool
    timed_s: float
    waiting_s: float


@dataclass
class RoleTime:
    role: str
    """As the job names it. Otherwise `trainers` step an optimizer, and `others` do not."""
    ranks: list[int]
    busy_share: float | None
    """The share of its time for which its busiest rank does not wait. None if it was not timed."""
    waiting_s: float
    """How long even that rank has waited, which cannot have been for a peer of its own role."""
    waited_for_s: float = 0.0
    """The part of the trainers' waiting that is charged to this role."""


def role_times(worlds: Sequence[Sequence[RankLoad]]) -> list[RoleTime]:
    groups: dict[str, list[RankLoad]] = {}
    for load in (load for world in worlds for load in world):
        name = load.role or ("trainers" if load.has_optimizer else "others")
        if load.role or load.timed_s:  # A rank that died before its first step has no other role.
            groups.setdefault(name, []).append(load)
    found, busy_s = [], {}
    for name, loads in groups.items():
        busiest = max(loads, key=lambda each: each.timed_s - each.waiting_s)
        busy_s[name] = busiest.timed_s - busiest.waiting_s
        share = busy_s[name] / busiest.timed_s if busiest.timed_s else None
        busy_s[name] = busy_s[name] if busiest.timed_s or len(groups) > 2 else math.inf
        found.append(
            RoleTime(name, sorted({each.rank for each in loads}), share, busiest.waiting_s)
        )
    trainers = [each for each in found if any(load.has_optimizer for load in groups[each.role])]
    others = [each for each in found if each not in trainers] or found
    for waiter in trainers:
        candidates = [each for each in others if each is not waiter]
        if slowest := max(candidates, key=lambda each: busy_s[each.role], default=None):
            # Some of a wait is the transfer itself, so no role is charged more than it has worked.
            slowest.waited_for_s = max(
                slowest.waited_for_s, min(waiter.waiting_s, busy_s[slowest.role])
            )
    return found if len(found) > 1 else []
