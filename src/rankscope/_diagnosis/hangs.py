"""Which rank a stalled job is waiting for."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rankscope._base.text import plural, rank_list, seconds
from rankscope._diagnosis.verdict import Culprit, Verdict

_MAX_GROUPS = 16
_WAITING_FRAMES = ("torch/distributed/", "torch/autograd/", "torch/nn/parallel/")
_SKIPPED = "seems to have skipped a collective and entered a later one"
_CONDITIONS = {
    "stopped": "is stopped by a signal",
    "unresponsive": "holds the GIL or is frozen",
    "exited": "has exited",
    "silent": "is on a node that has gone silent",
}


class RankState(NamedTuple):
    rank: int
    host: str
    condition: str = "running"
    """`running`, or a key of `_CONDITIONS`."""
    steps: int = 0
    waiting: bool | None = None
    """Whether it is inside a collective. None if there is no flight recorder to say."""
    reached: dict[str, int] | None = None
    """By process group, the number of the last collective that it reached."""
    collective: str = ""
    usual: bool | None = None
    """Whether this collective has followed the same predecessors before."""
    stack: Sequence[str] = ()
    location: str = ""


class Diagnosis(NamedTuple):
    verdict: Verdict
    suspects: list[int]
    groups: list[dict[str, Any]]
    """Ranks with equal stacks, suspects first."""


def looks_waiting(stack: Sequence[str]) -> bool:
    return any(part in frame for frame in stack[-4:] for part in _WAITING_FRAMES)


def _behind(states: Sequence[RankState]) -> list[RankState]:
    furthest: dict[str, int] = {}
    for state in states:
        for group, number in (state.reached or {}).items():
            furthest[group] = max(furthest.get(group, number), number)
    return [
        state
        for state in states
        if any(number < furthest[group] for group, number in (state.reached or {}).items())
    ]


def _classes(states: Sequence[RankState], key: Callable[[RankState], Any]) -> list[list[RankState]]:
    """States that have the same key, smallest class first."""
    classes: dict[Any, list[RankState]] = {}
    for state in states:
        classes.setdefault(key(state), []).append(state)
    return sorted(classes.values(), key=len)


def _minority(states: Sequence[RankState], key: Callable[[RankState], Any]) -> list[RankState]:
    classes = _classes(states, key)
    return classes[0] if len(classes) > 1 and len(classes[0]) < len(classes[1]) else []


def _find_suspects(states: Sequence[RankState]) -> tuple[list[RankState], str, bool]:
    """The suspects, what they did, and whether the flight recorder or the kernel vouches for it."""

    def some(test: Callable[[RankState], object]) -> list[RankState]:
        chosen = [state for state in states if test(state)]
        return chosen if len(chosen) < len(states) else []

    if len(states) == 1:
        return list(states), "is stuck", True
    if frozen := some(lambda state: state.condition in ("stopped", "silent")):
        return frozen, "did not arrive", True
    if not any(state.waiting and state.condition == "running" for state in states):
        if remaining := some(lambda state: state.condition != "exited"):
            return remaining, "is still running after the others have exited", True
        by_stack = (
            some(lambda state: state.condition == "unresponsive")
            or some(lambda state: not looks_waiting(state.stack))
            or _minority(states, lambda state: tuple(state.stack))
        )
        return by_stack, "seems to hold up the others", False
    behind = _behind(states)
    if absent := some(lambda state: state.condition != "running" or state.waiting is False):
        return [state for state in absent if state in behind] or absent, "did not arrive", True
    if any(group.startswith("nccl") for state in states for group in state.reached or ()):
        # Hosts run ahead of their devices, each until it next needs a result. So when all are
        # waiting, how far a host has come says nothing. Only the collectives' kinds can.
        return _minority(states, lambda state: state.collective), _SKIPPED, False
    if behind:
        return behind, "did not arrive", True
    furthest = max(state.steps for state in states)
    astray = (
        _minority(states, lambda state: state.collective)
        or some(lambda state: state.usual is False)
        or some(lambda state: state.steps == furthest)
        or _minority(states, lambda state: tuple(state.stack))
    )
    return astray, _SKIPPED, True


def _group(members: list[RankState]) -> dict[str, Any]:
    first = members[0]
    return {
        "ranks": rank_list([state.rank for state in members], most=64),
        "condition": first.condition,
        "waiting": first.waiting,
        "last_collective": first.collective,
        "stack": "\n".join(first.stack),
    }


def diagnose(states: Sequence[RankState], idle_s: float, world_size: int = 0) -> Diagnosis:
    states = sorted(states, key=lambda state: state.rank)
    suspects, act, recorded = _find_suspects(states)
    if unheard := max(world_size - len(states), 0):  # Any of them may be the one awaited.
        suspects, recorded = [state for state in suspects if state.waiting is False], False
    ranks = [state.rank for state in suspects]
    accused = set(ranks)
    classes = _classes(states, lambda s: (s.condition, s.waiting, s.collective, tuple(s.stack)))
    classes.sort(key=lambda members: (members[0].rank not in accused, -len(members)))
    groups = [_group(members) for members in classes[:_MAX_GROUPS]]
    stalled = f"no progress for {seconds(idle_s)}"
    stalled += f" (with no word from {plural(unheard, 'rank')})" if unheard else ""
    if not suspects:
        where = f" (rank {states[0].rank} is at {states[0].location})" if states[0].location else ""
        summary = f"{stalled}, and the evidence does not single out a rank{where}"
        return Diagnosis(Verdict("failed", summary), [], groups)
    first = suspects[0]
    parts = [f"rank {first.rank} on host {first.host} {act}"]
    if first.condition in _CONDITIONS:
        parts.append(f"it {_CONDITIONS[first.condition]}")
    if first.location:
        parts.append(f"it is at {first.location}")
    if waiters := [s for s in states if s.waiting and s.rank not in accused]:
        inside = waiters[0].collective or "a collective"
        verb = "waits" if len(waiters) == 1 else "wait"
        parts.append(f"{rank_list([state.rank for state in waiters])} {verb} in {inside}")
    if len(suspects) > 1:
        parts.append(f"{rank_list(ranks[1:])} may equally be the cause")
    if not recorded:
        parts.append("this verdict is weaker, as the flight recorder does not back it")
    detail = "; ".join(parts)
    culprit = Culprit(first.rank, first.host, "hang", detail, recorded and len(suspects) == 1)
    return Diagnosis(Verdict("failed", f"{stalled}: {detail}", culprit), ranks, groups)
