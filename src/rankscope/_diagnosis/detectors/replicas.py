"""Parameters that should be equal across ranks, and are not."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rankscope._base.text import plural, rank_list
from rankscope._diagnosis import resuming
from rankscope._diagnosis.peers import odd_ones, ranks_of, row_of, split_by
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.finding import Finding
from rankscope._model.parts.replicas import (
    DIGITS,
    Cause,
    Check,
    Divergence,
    ReplicaRow,
    Replicas,
    ReplicaSet,
)

# Local SGD looks like a job that never reduces, until it first averages. It gets this long.
_UNSYNCED_S, _UNSYNCED_STEPS = 10.0, 16
_MAX_FINDINGS, _MAX_ROWS = 4, 8
_CAUSES = {
    "bypass": (
        "the forward pass went around the DDP wrapper",
        "Call the wrapper, and not its `.module` or the model inside it: only then does DDP "
        "average the gradients.",
    ),
    "no_sync": (
        "a step's last forward pass ran under `no_sync()`",
        "Run the last forward and backward pass of each step outside `no_sync()`.",
    ),
    "unfrozen": (
        "it was frozen when DDP wrapped the model, so DDP does not average its gradient",
        "Wrap the model again after unfreezing parameters.",
    ),
    "outside": (
        "an optimizer trains it, but no DDP wrapper covers it",
        "Make it a part of the model before DDP wraps that, or wrap it too. If it is meant to be "
        "each rank's own, ignore this.",
    ),
    "learning_rate": (
        "the learning rates differ",
        "Give every rank the same learning rate. Step the scheduler on all ranks, with a value "
        "that is reduced across them.",
    ),
    "one": (
        "",
        "If no code changes this parameter on some ranks alone, suspect silent data corruption: "
        "take the host out, and test its GPU and memory.",
    ),
    "unknown": (
        "",
        "Look for what some ranks do alone: skipping a step, loading or changing weights, or "
        "changing gradients after they are reduced. Unequal loss scales, and an optimizer "
        "whose arithmetic is not deterministic, do it too.",
    ),
}


class Replica(NamedTuple):
    rank: Rank
    found: ReplicaSet
    check: Check


def detect(evidence: Evidence) -> list[Finding]:
    """A finding stays as it was first told, unless the job turns out to average its replicas."""
    known = {finding.key: finding for finding in evidence.open("replicas")}
    for members in _groups(evidence):
        rank, first = members[0]
        key = f"{rank.role} {first.model} {first.coverage}".strip()
        if len(known) >= _MAX_FINDINGS and key not in known:
            continue
        if key in known:
            details = known[key].details_as(Divergence)
            is_unsynced = details and details.cause in ("bypass", "no_sync")
            if is_unsynced and any(found.is_rewritten for _, found in members):
                del known[key]
        elif (replicas := _first_difference(members, evidence)) and (
            finding := _finding(evidence, replicas, key)
        ):
            known[key] = finding
    return list(known.values())


def _groups(evidence: Evidence) -> Iterator[list[tuple[Rank, ReplicaSet]]]:
    """The ranks that hold each set. More than its group has would be two worlds side by side."""
    groups: dict[object, list[tuple[Rank, ReplicaSet]]] = {}
    for rank, part in evidence.having(Replicas):
        for each in part.sets:
            key = rank.role, each.model, each.coverage, each.group
            groups.setdefault(key, []).append((rank, each))
    return (members for members in groups.values() if 2 <= len(members) <= members[0][1].group.size)


def _first_difference(
    members: Sequence[tuple[Rank, ReplicaSet]], evidence: Evidence
) -> list[Replica] | None:
    """The earliest check in which they differ, of a share that has not been equal since."""
    sums: dict[tuple[int, int, int], list[str]] = {}
    for _, found in members:
        for check in found.checks:
            sums.setdefault(check[:3], []).append(check.sums)
    # Waiting for a check that all have reported makes the odd one known from the start.
    needed = 2 if evidence.final else len(members)
    if not evidence.final and len(members) < members[0][1].group.size and not evidence.lost:
        return None
    differs_since: dict[int, tuple[int, int, int]] = {}
    has_begun_equal = members[0][1].coverage != "outside"
    for key in sorted(key for key, each in sums.items() if len(each) >= needed):
        if len(set(sums[key])) == 1:
            differs_since.pop(key[2], None)
            has_begun_equal = True
        elif has_begun_equal:
            differs_since.setdefault(key[2], key)
    if not differs_since:
        return None
    first = min(differs_since.values())
    checks = ((rank, found, check) for rank, found in members for check in found.checks)
    return [Replica(*each) for each in checks if each[2][:3] == first]


def _differing(replicas: Sequence[Replica]) -> list[int]:
    """The places of the checksums that differ."""
    texts = {each.check.sums for each in replicas}
    places = range(max(map(len, texts)) // DIGITS)
    return [at for at in places if len({text[at * DIGITS :][:DIGITS] for text in texts}) > 1]


def _finding(evidence: Evidence, replicas: Sequence[Replica], key: str) -> Finding | None:
    rank, found, check = replicas[0]
    names = next(filter(None, (each.found.names.get(check.share) for each in replicas)), [])
    places = _differing(replicas)
    named = list(dict.fromkeys(names[at] for at in places if at < len(names)))
    is_widespread = 2 * len(places) > len(check.sums) // DIGITS
    earlier = {(each.check.steps_before, each.check.sums_before) for each in replicas}
    has_agreed = len(earlier) == 1 and check.steps_before >= 0
    since = check.steps_before if has_agreed else None
    unsynced = [
        each.found
        for each in replicas
        if each.found.unsynced_by and (since or 0) <= each.found.unsynced_at < each.check.steps
    ]
    cause = _cause(replicas, unsynced if is_widespread else [], max(len(named), not names))
    if is_widespread and any(each.found.is_rewritten for each in replicas):
        return None
    began_at = next((each.time for each in found.checks if each.steps == since), check.time)
    if cause in ("bypass", "no_sync"):
        began_at = evidence.at - max(each.unsynced_s for each in unsynced)
        since = min(each.unsynced_at for each in unsynced)
        is_young = unsynced[0].unsynced_s < _UNSYNCED_S or rank.steps < since + _UNSYNCED_STEPS
        if is_young and not evidence.final:
            return None
    subsets = split_by(replicas, lambda each: each.check.sums)
    odd = ranks_of(odd_ones(subsets)) if len(replicas) == found.group.size else []
    subject = named[0] if named else "a parameter"
    subject += f" and {len(named) - 1} more of those checked" if len(named) > 1 else ""
    step, last = rank.step_number(since or 0), rank.step_number(check.steps)
    exact = cause in ("bypass", "no_sync") or since == check.steps - 1
    when = f"since step {step}" if exact else f"since a step from {step} to {last - 1}"
    when = when if since is not None else f"after {plural(last, 'step')}"
    when = when if check.steps else "from the start"
    if odd:
        who = evidence.by_rank[odd[0]].name if len(odd) == 1 else rank_list(odd)
        summary = f"{who} {'differs' if len(odd) == 1 else 'differ'} from the other replicas"
    else:
        summary = f"the replicas on {rank_list(ranks_of(replicas))} differ"
    reason, advice = _CAUSES[cause]
    if cause == "learning_rate":
        reason += f" ({' and '.join(dict.fromkeys(_rate(each[0]) for each in subsets[:2]))})"
    if cause in ("bypass", "no_sync"):
        advice += " If you average the weights yourself, as in local SGD, ignore this."
    elif cause in ("one", "unknown") and since:
        advice += f" {resuming.advice(evidence, rank, since + 1)}"
    rows = [
        ReplicaRow(
            *row_of(subset), subset[0].check.sums[places[0] * DIGITS :][:DIGITS], _rate(subset[0])
        )
        for subset in subsets[:_MAX_ROWS]
    ]
    is_corruption = cause == "one" and len(odd) == 1
    return Finding(
        "replica_divergence",
        "warning",
        f"{summary} in {subject}, {when}{': ' * bool(reason)}{reason}",
        advice,
        "hardware" if is_corruption else "unknown" if cause in ("one", "unknown") else "code",
        odd,
        len(odd) == 1 and cause != "outside",
        Divergence(cause, ", ".join(named), None if since is None else step, last, rows),
        key,
        began_at=began_at,
        step=step if since is not None else None,
        trial=rank.trial_of(check.steps),
    )


def _cause(replicas: Sequence[Replica], unsynced: Sequence[ReplicaSet], parameters: int) -> Cause:
    coverage = replicas[0].found.coverage
    if coverage in ("unfrozen", "outside"):
        return coverage
    if unsynced and unsynced[0].unsynced_by:
        return unsynced[0].unsynced_by
    if len({each.check.rates for each in replicas}) > 1:
        return "learning_rate"
    return "one" if parameters == 1 else "unknown"


def _rate(replica: Replica) -> str:
    return "/".join(f"{rate:g}" for rate in dict.fromkeys(replica.check.rates))
