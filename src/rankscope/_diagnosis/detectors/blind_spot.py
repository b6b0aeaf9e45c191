"""A probe is down, so what it would have shown is not known."""

from rankscope._base.text import rank_list
from rankscope._model.evidence import Evidence
from rankscope._model.finding import Finding


def detect(evidence: Evidence) -> list[Finding]:
    if evidence.final:
        return evidence.open("blind_spot")
    down: dict[str, tuple[str, list[int]]] = {}
    for rank in evidence.ranks:
        for probe, error in rank.failed_probes.items():
            down.setdefault(probe, (error, []))[1].append(rank.rank)
    known = {finding.key: finding for finding in evidence.open("blind_spot")}
    return [
        known.get(probe)
        or Finding(
            "not_observed",
            "info",
            f"rankscope's {probe} probe is failing on {rank_list(ranks)} ({error})",
            "The job is not affected. Until the probe recovers, a fault there may go unnamed.",
            certain=True,
            key=probe,
        )
        for probe, (error, ranks) in down.items()
    ]
