"""When the ranks that wait are asked for their flight recorders' entries.

A dump holds the GIL for as long as a second, so a job that is working is never asked.
"""

from collections.abc import Sequence

from rankscope._diagnosis.absence import unusual_pause_s
from rankscope._diagnosis.wait_graph import WaitGraph
from rankscope._model.evidence import Evidence, Rank

_ALL_WAITING_S = 4.0
# gloo's counters can show a finished collective as pending. A thread this busy is not waiting.
_COMPUTING_CPU_SHARE = 0.25


class DumpPolicy:
    def __init__(self) -> None:
        self._all_waiting_s = 0.0
        self._longest_passed_s = 0.0
        """The longest that all ranks have waited and then gone on, as in a slow collective."""

    def is_due(self, evidence: Evidence) -> bool:
        live = [rank for rank in evidence.ranks if rank.condition != "exited"]
        if not (evidence.hang_timeout and any(rank.idle_s >= _ALL_WAITING_S / 4 for rank in live)):
            self._note_all_waiting(0.0)
            return False
        graph = evidence.derive(WaitGraph)
        waits = [rank.idle_s for rank in live if _is_waiting(rank, graph)]
        others = [rank for rank in live if not _is_waiting(rank, graph)]
        self._note_all_waiting(0.0 if others or evidence.unheard else min(waits))
        if self._all_waiting_s >= max(_ALL_WAITING_S, 2 * self._longest_passed_s):
            return True
        patience = min(unusual_pause_s(evidence), evidence.hang_timeout)
        return max(waits, default=0.0) >= patience and not _work_alone(others, patience)

    def _note_all_waiting(self, for_s: float) -> None:
        if for_s < self._all_waiting_s:
            self._longest_passed_s = max(self._longest_passed_s, self._all_waiting_s)
        self._all_waiting_s = for_s


def _is_waiting(rank: Rank, graph: WaitGraph) -> bool:
    if (wait := graph.waits.get(rank.rank)) is None:
        return False
    if wait.awaited is not None or rank.stack.waits_in == "call":
        return True
    recorded = rank.collectives
    is_computing = (rank.stack.cpu_share or 0.0) > _COMPUTING_CPU_SHARE
    return recorded.pending and (recorded.on_device or not is_computing)


def _work_alone(ranks: Sequence[Rank], patience: float) -> bool:
    """Whether they are all busy outside training, as when some evaluate and the rest wait."""
    return bool(ranks) and all(
        rank.idle_s < patience and rank.untrained_s >= patience / 2 for rank in ranks
    )
