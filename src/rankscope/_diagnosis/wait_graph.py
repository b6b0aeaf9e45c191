"""Who waits for whom. Ranks in one operation share a node, so the graph grows only linearly."""

import re
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from rankscope._diagnosis import errors, signatures
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.parts.collectives import (
    Collective,
    CollectiveId,
    Group,
    PendingTransfer,
    Transfers,
)
from rankscope._model.parts.stack import Stack

# No member can complete one of these before every other has taken its part.
_NEEDS_ALL = re.compile(r"all_?(reduce|gather)|reduce_scatter|barrier")
# Keeps the graph from growing with the square of the job's size.
_MAX_ALSO_AWAITED = 64


class Wait(NamedTuple):
    operation: str
    """As `gloo:all_reduce #21 of group dp`. Empty if all that is known is that it waits."""
    awaited: Sequence[int] | None = None
    """The ranks that have not come. None if they are not known."""
    proven: bool = False
    """Records show that it cannot go on until they come."""
    backend: str = ""
    collective: CollectiveId | None = None


def group_name(group: Group) -> str:
    return "" if group.label == "default_pg" else f" of group {group.label}"


def operation_name(group: Group, collective: Collective) -> str:
    return f"{group.backend}:{collective.op} #{collective.seq}{group_name(group)}"


def _transfer_name(kind: str, peer: int) -> str:
    return f"recv from rank {peer}" if kind == "recv" else f"send to rank {peer}"


def gave_up(rank: Rank) -> bool:
    """Whether its wait has ended in an error that points at a peer."""
    if rank.ending in ("lost_peer", "timed_out"):
        return True
    error = errors.fatal_error(rank)
    return error is not None and signatures.is_victim(errors.signature_of(error))


class WaitGraph:
    def __init__(self, evidence: Evidence) -> None:
        self._ranks = evidence.by_rank
        self._absent: dict[CollectiveId, Wait] = {}
        self._posted: dict[int, dict[tuple[str, int], tuple[int, int]]] = {}
        self._completed_by: dict[CollectiveId, tuple[int, int]] = {}
        self.left_behind = {
            number: operation
            for number, rank in self._ranks.items()
            if (operation := self._completed_without(rank))
        }
        """Ranks whose devices are stuck in an operation that their peers have completed."""
        self.waits = {
            number: wait for number, rank in self._ranks.items() if (wait := self._wait_of(rank))
        }

    def _completed_without(self, rank: Rank) -> str | None:
        """The operation that is pending on this rank's device, and complete on its peers'."""
        oldest = rank.collectives.oldest or ()
        for key, group in sorted(
            rank.collectives.groups.items(), key=lambda each: each[0] not in oldest
        ):
            own = next((each for each in group.recent if each.pending), None)
            if own is None or group.backend != "nccl":
                continue
            if (place := CollectiveId(key, own.seq)) not in self._completed_by:
                everyone = group.members
                done = sum(self._has_completed(each, place) for each in everyone)
                self._completed_by[place] = (done, len(everyone))
            done, size = self._completed_by[place]
            if done and (_NEEDS_ALL.search(own.op) or (place == oldest and done == size - 1)):
                return operation_name(group, own)
        return None

    def _has_completed(self, number: int, which: CollectiveId) -> bool:
        """A collective that has failed or timed out is retired too, and does not count."""
        rank = self._ranks.get(number)
        if rank is None or which.group not in rank.collectives.groups:
            return False
        if own := rank.collectives.find(which):
            return not (own.pending or gave_up(rank))
        return rank.collectives.groups[which.group].recent[0].seq > which.seq

    def _wait_of(self, rank: Rank) -> Wait | None:
        failed = gave_up(rank)
        if rank.rank in self.left_behind:
            return None
        if rank.ending == "failed" or (rank.condition != "running" and not failed):
            return None
        recorded, waits_in = rank.collectives, rank.stack.waits_in
        is_blocked = bool(waits_in) or failed
        if recorded.transfers:
            return self._device_transfer_wait(rank)
        if recorded.transfer_pending:
            return self._transfer_wait(rank) or Wait("")
        oldest = recorded.oldest
        # Under NCCL the device waits while the host runs on, so the host can be on any line.
        if oldest and (is_blocked or oldest.group.startswith("nccl")):
            return self._collective_wait(rank, oldest)
        if is_blocked and (wait := self._transfer_wait(rank)):
            return wait
        if failed and recorded.last and not rank.part(Transfers):
            wait = self._collective_wait(rank, recorded.last)
            # An abort leaves no time for a dump, so its last known collective may be long over.
            if wait is None or wait.awaited or errors.fatal_error(rank):
                return wait
        # If a dump shows nothing pending, being somewhere in torch is no sign of waiting.
        unrecorded = not recorded.is_dumped and (waits_in or recorded.pending)
        return Wait("") if failed or waits_in == "call" or unrecorded else None

    def _collective_wait(self, rank: Rank, which: CollectiveId) -> Wait | None:
        own = rank.collectives.find(which)
        if own is None:
            return Wait("")
        if own.started is False:  # Its device is still busy, so the others wait for it.
            return None
        group = rank.collectives.groups[which.group]
        if which not in self._absent:
            everyone = group.members or list(self._ranks)
            absent = [each for each in everyone if not self._has_arrived(each, which)]
            self._absent[which] = Wait("", absent, True, group.backend, which)
        return self._absent[which]._replace(operation=operation_name(group, own))

    def _device_transfer_wait(self, rank: Rank) -> Wait:
        """A send or a receive can be asynchronous, so the collective after it may be the wait."""
        recorded = rank.collectives
        unanswered = [
            (kind, peer)
            for kind, peer, _ in recorded.transfers
            if not self._is_ready_for(peer, "recv" if kind == "send" else "send", rank.rank)
        ]
        awaited = [peer for _, peer in unanswered]
        if recorded.oldest and (behind := self._collective_wait(rank, recorded.oldest)):
            absent = (behind.awaited or ())[:_MAX_ALSO_AWAITED]
            awaited += [each for each in absent if self._is_elsewhere(each, recorded.oldest)]
        kind, peer = (unanswered or recorded.transfers)[0][:2]
        return Wait(_transfer_name(kind, peer), list(dict.fromkeys(awaited)), True, "nccl")

    def _is_ready_for(self, number: int, kind: str, peer: int) -> bool:
        """Whether this send or receive is the first thing that the rank's device has to do."""
        if number not in self._ranks or number in self.left_behind:
            return False
        return PendingTransfer(kind, peer, True) in self._ranks[number].collectives.transfers

    def _is_elsewhere(self, number: int, which: CollectiveId) -> bool:
        rank = self._ranks.get(number)
        return rank is None or number in self.left_behind or not rank.collectives.find(which)

    def _has_arrived(self, number: int, which: CollectiveId) -> bool:
        rank = self._ranks.get(number)
        group = rank.collectives.groups.get(which.group) if rank else None
        if rank is None or group is None or group.recent[-1].seq < which.seq:
            return False
        if group.backend != "nccl":
            return True
        if number in self.left_behind:
            return False
        # Its host has queued it. Its device comes to it only after what was queued before.
        recorded, own = rank.collectives, rank.collectives.find(which)
        if own is None or not own.pending:
            return own is not None or group.recent[0].seq > which.seq
        is_first = not recorded.transfer_pending and bool(
            recorded.oldest and recorded.oldest.group == which.group
        )
        return own.started if own.started is not None else is_first

    def posted(self, number: int) -> dict[tuple[str, int], tuple[int, int]] | None:
        """A rank's sends and receives, by group and peer. None if they are not known."""
        rank = self._ranks.get(number)
        if rank is None or not (rank.part(Transfers) or rank.part(Stack)):
            return None
        if number not in self._posted:
            counts = part.counts if (part := rank.part(Transfers)) else ()
            self._posted[number] = {(group, peer): (s, r) for group, peer, s, r in counts}
        return self._posted[number]

    def _transfer_wait(self, rank: Rank) -> Wait | None:
        transfers = rank.part(Transfers)
        if not transfers:
            return None
        lately = {each.peer: each.kind for each in transfers.last}
        unmatched: dict[int, str] = {}
        proven = True
        for group, peer, sent, received in transfers.counts:
            theirs = self.posted(peer)
            if theirs is None:
                if peer >= 0 and peer == transfers.last[-1].peer:
                    unmatched[peer], proven = lately[peer], False
                continue
            their_sent, their_received = theirs.get((group, rank.rank), (0, 0))
            if received > their_sent:
                unmatched[peer] = "recv"
            elif sent > their_received and (group, -1) not in theirs:
                unmatched[peer] = "send"
        if not unmatched:
            return None
        peer = next((p for p in reversed(list(lately)) if p in unmatched), next(iter(unmatched)))
        operation = _transfer_name(unmatched[peer], peer)
        on_device = rank.collectives.transfer_pending
        return Wait(operation, list(unmatched), proven, "nccl" if on_device else "gloo")

    def _node(self, number: int) -> Hashable:
        return self.waits[number].collective or number

    def _is_traceable(self, number: int) -> bool:
        return number in self.waits and self.waits[number].awaited is not None

    def roots(self, waiters: Iterable[int]) -> list[int]:
        """The ranks that these wait for, directly or not, and that wait for no known rank."""
        found, seen, queue = set(), set(), [each for each in waiters if self._is_traceable(each)]
        while queue:
            number = queue.pop()
            if not self._is_traceable(number):
                found.add(number)
            elif (node := self._node(number)) not in seen:
                seen.add(node)
                queue += self.waits[number].awaited or ()
        return sorted(found)

    def behind(self, roots: Iterable[int]) -> set[int]:
        """The ranks that wait for these, directly or not."""
        inside: dict[Hashable, list[int]] = {}
        for number in filter(self._is_traceable, self.waits):
            inside.setdefault(self._node(number), []).append(number)
        awaiting: dict[int, list[Hashable]] = {}
        for node, numbers in inside.items():
            for awaited in self.waits[numbers[0]].awaited or ():
                awaiting.setdefault(awaited, []).append(node)
        found, queue = set(), list(roots)
        while queue:
            for node in awaiting.pop(queue.pop(), ()):
                waiters = inside.pop(node, [])
                found.update(waiters)
                queue += waiters
        return found

    def cycle(self) -> list[int]:
        """Ranks that wait for one another, without those that merely wait for them."""
        traceable = set(filter(self._is_traceable, self.waits))
        complete = [number for number in traceable if not self.waits[number].awaited]
        stuck = traceable - self.behind([*self.roots(traceable), *complete]) - set(complete)
        while True:
            nodes = {self._node(number): self.waits[number] for number in stuck}
            awaited = stuck & {each for wait in nodes.values() for each in wait.awaited or ()}
            if awaited == stuck:
                return sorted(stuck)
            stuck = awaited


def describe_tensors(collective: Collective) -> str:
    shapes = ", ".join(map(str, collective.sizes))
    return f"{shapes} {'/'.join(dict.fromkeys(collective.dtypes))}".strip()
