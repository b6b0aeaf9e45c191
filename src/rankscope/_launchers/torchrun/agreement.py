"""How a job's nodes come to agree on its id and attempt numbers, through the rendezvous store."""

import json
from datetime import timedelta
from typing import Any

from rankscope._base.errors import Guard
from rankscope._base.interpreter import patching
from rankscope._base.state import process
from rankscope._base.system.threads import Deadline
from rankscope._supervisor.reporting.timeline import JobKey

_WAIT_FOR_FIRST_NODE_S = 2.0
_ROUND = "rankscope/round"


class Agreement:
    """The first node to propose a value wins, and nobody has to wait for a peer."""

    def __init__(self, handler: Any) -> None:
        self._handler = handler
        self._static = handler.get_backend() == "static"
        # etcd's stores have no `compare_set`, and their keys outlive the launch.
        self._plain = handler.get_backend() not in ("static", "c10d")
        self._prefix = f"rankscope/{handler.get_run_id()}"
        self.proposal, process.proposed_job_id = JobKey.new(process.proposed_job_id), None
        self.key: JobKey | None = None
        self._attempts = 0

    @property
    def most_nodes(self) -> int:
        settings = getattr(self._handler, "settings", None)
        return int(getattr(settings, "max_nodes", getattr(self._handler, "world_size", 1)))

    def before_rendezvous(self) -> None:
        """Settle the job's key early if that can be done, so that a stuck node is in its trace."""
        if self._plain:
            return
        with Guard("agreeing on the job's id"):
            if self._static:
                if self._handler.rank == 0:  # It hosts the store, so it speaks first.
                    self.key = self.proposal
            elif store := patching.find(self._handler, "_store", "job id before the rendezvous"):
                self._agree(store)

    def _agree(self, store: Any) -> None:
        agreed = store.compare_set(f"{self._prefix}/job", "", json.dumps(self.proposal))
        self.key = self.key or JobKey(*json.loads(agreed))

    def after_rendezvous(self, round_store: Any, node_rank: int) -> tuple[int, bool]:
        """The number of the attempt that starts, and whether this node is the first in it."""
        attempt, is_first = self._attempts, node_rank == 0
        with Guard("agreeing on the job's id and attempt"):
            if self._plain:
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
        if self._static:  # It has no rounds: each node restarts by itself.
            attempt = store.add(f"{counter}/{node_rank}", 1) - 1
        else:  # Restart counts differ between nodes, and a scale-up does not raise them.
            proposed = max(self._attempts, int(store.compare_set(counter, "", "0")))
            attempt = int(round_store.compare_set("rankscope/attempt", "", str(proposed)))
            store.set(counter, str(attempt + 1))
        return attempt, store.add(f"{self._prefix}/entered/{attempt}", 1) == 1

    def _follow_node_zero(self, round_store: Any, node_rank: int) -> int:
        """With only the calls that torch itself needs of every store."""
        key, attempt = self.key or self.proposal, self._attempts
        if node_rank == 0:
            round_store.set(_ROUND, json.dumps([key, attempt]))
        else:
            round_store.wait([_ROUND], timedelta(seconds=_WAIT_FOR_FIRST_NODE_S))
            key, attempt = json.loads(round_store.get(_ROUND))
        self.key = self.key or JobKey(*key)
        return max(attempt, self._attempts)
