"""An attempt's true status and culprit, from how each of its workers ended."""

import signal
from collections.abc import Sequence
from typing import NamedTuple

from rankscope._base import names
from rankscope._base.records import Attributes
from rankscope._base.text import rank_list
from rankscope._diagnosis.exits import Exit

SHARED_STORE_HINT = (
    "This looks like torch's shared-store restart bug. "
    "Set TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 and use the c10d rendezvous."
)
# Failures closer together than this may have happened in either order.
_SAME_HOST_MARGIN_S = 0.02
_OTHER_HOST_MARGIN_S = 10.0
# A death by signal is dated by the last look that found the worker alive.
_POLL_MARGIN_S = 0.6


class Culprit(NamedTuple):
    rank: int | None
    host: str
    cause: str
    detail: str
    certain: bool = True

    def attributes(self) -> Attributes:
        return {key: value for key, value in zip(_KEYS, self, strict=True) if value is not None}

    @staticmethod
    def from_attributes(found: Attributes) -> "Culprit | None":
        if names.CULPRIT_CAUSE not in found:
            return None
        return Culprit(found.get(names.CULPRIT_RANK), *(found[key] for key in _KEYS[1:]))


_KEYS = (
    names.CULPRIT_RANK,
    names.CULPRIT_HOST,
    names.CULPRIT_CAUSE,
    names.CULPRIT_DETAIL,
    names.CULPRIT_CERTAIN,
)


class Verdict(NamedTuple):
    status: str
    summary: str
    culprit: Culprit | None = None
    hint: str | None = None


class LostNode(NamedTuple):
    node_rank: int | None
    host: str
    ranks: Sequence[int]


class Evidence(NamedTuple):
    attempt: int
    exits: Sequence[Exit]
    reasons: frozenset[str] = frozenset()
    """Why launchers stopped their workers: `cancelled`, `rescaled` or `error`."""
    hang: Verdict | None = None
    lost: Sequence[LostNode] = ()


def _slack(each: Exit) -> float:
    return _POLL_MARGIN_S if each.cause == "signal" else 0.0


def _likeliest_time(each: Exit) -> float:
    """A kill tends to be a cause, and an abort an effect."""
    return each.time + (_slack(each) if each.code == -signal.SIGABRT else 0.0)


def decide(evidence: Evidence) -> Verdict:
    verdict = _decide(evidence)
    if evidence.attempt and any("connectFullMesh" in each.message for each in evidence.exits):
        return verdict._replace(hint=SHARED_STORE_HINT)
    return verdict


def _decide(evidence: Evidence) -> Verdict:
    def ended(*endings: str) -> list[Exit]:
        matching = (each for each in evidence.exits if each.ending in endings)
        return sorted(matching, key=lambda each: (_likeliest_time(each), each.rank))

    hang, victims = evidence.hang, ended("lost_peer", "timed_out")
    failed, hung = ended("failed"), hang.culprit if hang else None
    # Whatever a rank does after waiting in vain, the one that it waited for is the cause.
    if hang and hung and hung.certain and failed and all(each.rank != hung.rank for each in failed):
        return hang
    if failed:
        return _blame_first(failed, evidence)
    if "cancelled" in evidence.reasons:
        while_hung = f" while hung: {hang.summary}" if hang else ""
        culprit = hang.culprit if hang else None
        return Verdict("cancelled", f"the launcher was told to stop{while_hung}", culprit)
    if hang and victims and ((hung and hung.certain) or not evidence.lost):
        return hang
    if evidence.lost:
        return _blame_node(evidence.lost, heard_of_failure=bool(victims or evidence.reasons))
    if "rescaled" in evidence.reasons and not ended("timed_out"):
        # One launcher is always first to stop its workers, and the others' then lose their peers.
        return Verdict("rescaled", "the workers were stopped for a new rendezvous")
    if victims:
        return _blame_absentee(victims, ended("finished"))
    if "error" in evidence.reasons:
        return Verdict("failed", "the launcher itself failed, and stopped its workers")
    if ended("stopped"):
        return Verdict("rescaled", "the workers were stopped for a new rendezvous")
    return Verdict("succeeded", "every worker finished")


def _blame_first(failed: list[Exit], evidence: Evidence) -> Verdict:
    first, *others = failed
    summary = f"rank {first.rank} on host {first.host} {first.act}"
    rivals = [
        other.rank
        for other in others
        if other.time - first.time - _slack(first)
        < (_SAME_HOST_MARGIN_S if other.host == first.host else _OTHER_HOST_MARGIN_S)
    ]
    alike = [other.rank for other in others if other.act == first.act]
    if alike:
        everyone = len(alike) + 1 == len(evidence.exits)
        summary += f" (so did {'every other rank' if everyone else rank_list(alike)}, "
        summary += "so the evidence does not single out one rank)"
    elif rivals:
        summary += f" (but {rank_list(rivals)} failed too, and the order is not certain)"
    culprit = Culprit(first.rank, first.host, first.cause, first.detail, not (alike or rivals))
    return Verdict("failed", summary, culprit)


def _blame_node(lost: Sequence[LostNode], heard_of_failure: bool) -> Verdict:
    node = lost[0]
    ranks = f" ({rank_list(list(node.ranks))})" if node.ranks else ""
    name = f"host {node.host}" if node.host else f"node {node.node_rank}"
    more = f", as did {len(lost) - 1} more" if len(lost) > 1 else ""
    detail = f"the launcher on {name}{ranks} went silent without a last word{more}"
    culprit = Culprit(min(node.ranks, default=None), node.host, "node_lost", detail, len(lost) == 1)
    return Verdict("failed" if heard_of_failure else "lost", detail, culprit)


def _blame_absentee(victims: list[Exit], finished: list[Exit]) -> Verdict:
    first = victims[0]
    if finished:
        leaver = finished[0]
        summary = (
            f"rank {leaver.rank} on host {leaver.host} {leaver.act} "
            f"while {rank_list([each.rank for each in victims])} still waited for it"
        )
        culprit = Culprit(leaver.rank, leaver.host, "exit", leaver.act, len(finished) == 1)
        return Verdict("failed", summary, culprit)
    trouble = "timed out waiting for" if first.ending == "timed_out" else "lost contact with"
    return Verdict(
        "failed",
        f"the evidence does not settle the culprit: rank {first.rank} on host {first.host} "
        f"{trouble} a peer, and no worker is known to have failed on its own "
        f"({first.detail[:300]})",
    )


def part_played(ending: Exit, verdict: Verdict) -> str:
    """`culprit`, `victim`, `suspect` if the evidence leaves it open, or `none`."""
    culprit = verdict.culprit
    if culprit and culprit.rank == ending.rank:
        return "culprit" if culprit.certain else "suspect"
    if ending.ending == "failed":
        return "victim" if culprit and culprit.certain else "suspect"
    return "victim" if verdict.status == "failed" and ending.ending != "finished" else "none"
