"""Working out the global rank behind each label: a local rank, a task, or a rank in a group."""

from rankscope._explain.attempt_log import AttemptLog, Exited
from rankscope._explain.prefixes import Node, Speaker


class Numbering:
    def __init__(self, log: AttemptLog) -> None:
        self._log = log
        self._first_ranks: dict[Node, int] = {}
        """The global rank of each node's local rank 0."""
        self._hosts = dict(log.hosts)
        labelled: list[Speaker | Exited] = [
            *log.speakers,
            *log.exits,
            *(each.speaker for each in log.raised),
        ]
        pairs = [(each.node, each.rank, each.local_rank) for each in labelled]
        for node, rank, local_rank in pairs:
            if rank is not None and local_rank is not None:
                self._first_ranks[node] = rank - local_rank
        named = {rank for _, rank, _ in pairs if rank is not None}
        local = {local_rank for _, _, local_rank in pairs if local_rank is not None}
        nodes = {node for node, _, local_rank in pairs if local_rank is not None}
        # torchrun mentions each worker once: it failed, or it was sent a signal.
        pids = {(each.node, each.pid) for each in log.exits if each.pid} | log.closed_pids
        self.workers_seen = len(pids)
        per_node = max(len(pids), max(local, default=0) + 1)
        launchers = sum(each.rank is None and each.pid is not None for each in log.exits)
        is_one_node = max(*named, 0, (log.world_size or 0) - 1) < per_node and launchers <= 1
        if len(nodes) == 1 and is_one_node:
            self._first_ranks.setdefault(nodes.pop(), 0)
        both = [(s.node.task, s.rank) for s in log.speakers if None not in (s.node.task, s.rank)]
        self._tasks_are_ranks = not (log.launchers or local) and all(a == b for a, b in both)
        for speaker in log.speakers:
            if speaker.node.host and (rank := self.of_speaker(speaker)) is not None:
                self._hosts[rank] = speaker.node.host
        for exited in log.exits:
            if exited.host and (rank := self.of_exit(exited)) is not None:
                self._hosts[rank] = exited.host
        summed_up = {each.host for each in log.exits if each.host and each.pid}
        self._only_host = summed_up.pop() if len(summed_up) == 1 and is_one_node else ""

    def of_speaker(self, speaker: Speaker) -> int | None:
        return self._rank(speaker.node, speaker.rank, speaker.local_rank, speaker.node.task)

    def of_exit(self, exited: Exited) -> int | None:
        task = exited.node.task if exited.task is None else exited.task
        return self._rank(exited.node, exited.rank, exited.local_rank, task)

    def _rank(
        self, node: Node, rank: int | None, local_rank: int | None, task: int | None
    ) -> int | None:
        if rank is not None:
            return rank
        if local_rank is not None:
            return self._first_ranks[node] + local_rank if node in self._first_ranks else None
        return task if self._tasks_are_ranks else None

    def is_one_node(self, world_size: int) -> bool:
        """Whether one torchrun is known to have started all the ranks."""
        hosts = {each.host for each in self._log.exits if each.pid}
        local = [each.local_rank for each in self._log.exits if each.local_rank is not None]
        is_first = set(self._first_ranks.values()) == {0}
        return len(hosts) == 1 and is_first and max(0, *local, self.workers_seen) + 1 >= world_size

    def host(self, rank: int) -> str:
        return self._hosts.get(rank, self._only_host)

    def world_size(self, seen: int) -> int:
        """The stated size, or else the least that fits. `seen` is the least by other evidence."""
        ranks = [*map(self.of_speaker, self._log.speakers), *map(self.of_exit, self._log.exits)]
        # Any line that begins with a number and a colon looks like a task's, so those do not count.
        labelled = [each.rank for each in self._log.speakers if each.rank is not None]
        ranks = [*labelled, *map(self.of_exit, self._log.exits)] if self._tasks_are_ranks else ranks
        highest = max((rank for rank in ranks if rank is not None), default=0)
        return max(self._log.world_size or 0, highest + 1, self.workers_seen, seen)
