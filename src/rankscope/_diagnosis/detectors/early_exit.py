"""Ranks lost a peer because it had finished."""

from rankscope._diagnosis import departures
from rankscope._diagnosis.wait_graph import WaitGraph
from rankscope._model.evidence import Evidence
from rankscope._model.finding import Finding


def detect(evidence: Evidence) -> list[Finding]:
    victims, finished = evidence.ended("lost_peer", "timed_out"), evidence.ended("finished")
    if not (evidence.final and victims and finished) or evidence.was_told_to_stop():
        return []
    graph = evidence.derive(WaitGraph)
    # Blame only the ranks that were awaited. Those of other groups may have finished properly.
    awaited = set(graph.roots(rank.rank for rank in victims))
    leavers = [rank for rank in finished if rank.rank in awaited] or finished
    waiters = victims + [rank for rank in evidence.ended("stopped") if rank.rank in graph.waits]
    return [departures.blame(evidence, leavers, waiters, None)]
