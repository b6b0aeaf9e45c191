"""A node's launcher vanished."""

from rankscope._base.text import rank_list
from rankscope._model.evidence import Evidence
from rankscope._model.finding import Failure, Finding


def detect(evidence: Evidence) -> list[Finding]:
    if not (evidence.final and evidence.lost) or "cancelled" in evidence.stop_reasons:
        return []
    node, *others = evidence.lost
    ranks = f" ({rank_list(list(node.ranks))})" if node.ranks else ""
    name = f"host {node.host}" if node.host else f"node {node.node_rank}"
    more = f", as did {len(others)} more" if others else ""
    summary = f"the launcher on {name}{ranks} went silent without a last word{more}"
    return [
        Finding(
            "node_lost",
            "error",
            summary,
            "Ask the scheduler what became of that host: a reboot, preemption, a kill for memory.",
            ranks=sorted(node.ranks),
            certain=not others,
            details=Failure("node_lost", summary),
        )
    ]
