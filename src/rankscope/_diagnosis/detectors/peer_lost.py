"""Ranks lost a peer, though no rank has failed or left."""

from collections.abc import Sequence

from rankscope._base.text import rank_list
from rankscope._diagnosis import errors, exits, signatures, stalls
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.finding import Failure, Finding

SHARED_STORE_HINT = (
    "This looks like torch's shared-store restart bug. "
    "Set TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 and use the c10d rendezvous."
)


def has_restart_bug(evidence: Evidence) -> bool:
    messages = (rank.exit.message for rank in evidence.ranks if rank.exit)
    return evidence.attempt > 0 and any("connectFullMesh" in message for message in messages)


def _port_down(evidence: Evidence, victims: Sequence[Rank]) -> Finding | None:
    """Ranks ran out of InfiniBand retries, and one host had warned that its port was down."""
    clue = signatures.BY_NAME["infiniband_port"]
    warned = [rank for rank in evidence.by_rank.values() if clue.name in rank.printed]
    cut_off = [rank.rank for rank in victims if "infiniband_retries" in rank.printed]
    if not cut_off or len({rank.host for rank in warned}) != 1:
        return None
    words = f"printed {warned[0].printed[clue.name]!r}"
    summary = f"{warned[0].name} {words}, and then {rank_list(cut_off)} could not reach a peer"
    ranks, details = stalls.numbers(warned), Failure("hang", words)
    return Finding("hang", "error", summary, clue.advice, clue.category, ranks, False, details)


def detect(evidence: Evidence) -> list[Finding]:
    victims = evidence.ended("lost_peer", "timed_out")
    if not (evidence.final and victims) or evidence.was_told_to_stop():
        return []
    for rank in evidence.ended("stopped"):
        if blocked := stalls.blocking_error(rank):  # It was still alive, and had its own trouble.
            kind, words, category, advice = blocked
            lost = rank_list(stalls.numbers(victims))
            summary = f"{rank.name} {words}, and then {lost} lost contact with a peer"
            details = Failure(kind, words)
            return [Finding(kind, "error", summary, advice, category, [rank.rank], False, details)]
    if dropped := _port_down(evidence, victims):
        return [dropped]
    first = min(victims, key=lambda rank: rank.exit.time if rank.exit else 0)
    assert first.exit
    trouble = "timed out waiting for" if first.ending == "timed_out" else "lost contact with"
    said = errors.gist(exits.detail(first.exit) if first.exit.error_type else first.exit.message)
    signature = exits.signature_of(first.exit)
    advice = signature.advice if signature else "Look at the other hosts, and at the network."
    return [
        Finding(
            "peer_lost",
            "error",
            f"the evidence does not settle the culprit: {first.name} {trouble} a peer, and no "
            f"worker is known to have failed on its own ({said})",
            SHARED_STORE_HINT if has_restart_bug(evidence) else advice,
            signature.category if signature else "unknown",
        )
    ]
