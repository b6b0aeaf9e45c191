"""How a job's nodes come to agree on its id and attempt numbers, through the rendezvous store."""

from datetime import timedelta
from typing import Any

from rankscope._base.errors import Guard
from rankscope._base.interpreter import patching
from rankscope._base.state import process
from rankscope._base.system.threads import Deadline
from rankscope._model import codec
from rankscope._model.job_key import JobKey, RoundStart

_WAIT_FOR_FIRST_NODE_S = 2.0
_ROUND = "rankscope/round"


class Agreement:
    """The first node to propose a value wins, and nobody has to wait for a peer."""

    def __init__(self, handler: Any) -> None:
        self._handler = handler
        self._static = handler.get_backend() == "static"
        # etcd's stores have no `compare_set`, and their keys outlive the launch.
        self._is_basic_store = handler.get_backend() not in ("static", "c10d")
        self._prefix = f"rankscope/{handler.get_run_id()}"
        self.proposal, process.proposed_job_id = JobKey.new(process.proposed_job_id), None
        self.key: JobKey | None = None
        self._attempts = 0

    @property
    def most_nodes(self) -> int:
        settings = getattr(self._handler, "settings", None)
        return int(getattr(settings, "max_nodes", getattr(self._handler, "world_size", 1)))

    def before_rendezvous(self) -> None:
        """Agree on the key early if possible, so that a node that gets stuck is in the trace."""
        if self._is_basic_store:
            return
        with Guard("agreeing on the job's id"):
            if self._static:
                if self._handler.rank == 0:  # Node 0 hosts the store, so its proposal wins.
                    self.key = self.proposal
            elif store := patching.find(self._handler, "_store", "job id before the rendezvous"):
                self._agree(store)

    def _agree(self, store: Any) -> None:
        agreed = store.compare_set(f"{self._prefix}/job", "", codec.to_json(self.proposal))
        self.key = self.key or codec.from_json(JobKey, agreed)

    def after_rendezvous(self, round_store: Any, node_rank: int) -> tuple[int, bool]:
        """Return the number of the new attempt, and whether this node entered it first."""
        attempt, is_first = self._attempts, node_rank == 0
        with Guard("agreeing on the job's id and attempt"):
            if self._is_basic_store:
                attempt = self._follow_node_zero(round_store, node_rank)
            else:
                attempt, is_first = self._race(round_store, node_rank)
        self.key = self.key or self.proposal
        self._attempts = attempt + 1
        return attempt, is_first

    def _race(self, round_store: Any, node_rank: int) -> tuple[int, bool]:
        store = getattr(round_store, "underlying_store", round_store)
        if self._static and self.key is None:
            Deadline(_WAIT_FOR_FIRST_NODE_S).wait(lambda: store.check([f"{self._prefix}/job"]))
        self._agree(store)
        counter = f"{self._prefix}/attempts"
        if self._static:  # A static rendezvous has no rounds. Each node restarts by itself.
            attempt = store.add(f"{counter}/{node_rank}", 1) - 1
        else:  # Restart counts differ between nodes, and a scale-up does not raise them.
            proposed = max(self._attempts, int(store.compare_set(counter, "", "0")))
            attempt = int(round_store.compare_set("rankscope/attempt", "", str(proposed)))
            store.set(counter, str(attempt + 1))
        return attempt, store.add(f"{self._prefix}/entered/{attempt}", 1) == 1

    def _follow_node_zero(self, round_store: Any, node_rank: int) -> int:
        """Agree with only `set`, `wait` and `get`, which every store has."""
        key, attempt = self.key or self.proposal, self._attempts
        if node_rank == 0:
            round_store.set(_ROUND, codec.to_json(RoundStart(key, attempt)))
        else:
            round_store.wait([_ROUND], timedelta(seconds=_WAIT_FOR_FIRST_NODE_S))
            key, attempt = codec.from_json(RoundStart, round_store.get(_ROUND))
        self.key = self.key or key
        return max(attempt, self._attempts)
