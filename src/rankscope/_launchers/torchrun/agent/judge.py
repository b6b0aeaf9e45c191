"""Weighing all nodes' notes, live. Node 0 does it for the job, and any node that is cut off."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rankscope._base import names
from rankscope._base.records import ERROR, INFO, WARN, Attributes
from rankscope._base.text import seconds
from rankscope._diagnosis.exits import Exit
from rankscope._diagnosis.hangs import Diagnosis, RankState, diagnose
from rankscope._diagnosis.stragglers import Pace, Straggler, find_stragglers, usual_share
from rankscope._diagnosis.verdict import Culprit, Evidence, LostNode, Verdict, decide
from rankscope._launchers.torchrun.agent.timeline import Shape

# How much longer than the timeout a hang waits for the stack of a rank that holds the GIL.
_STACK_GRACE_S = 2.5
# Workers also stir as they die of a timeout. A recovery is what outlasts that.
_RECOVERY_S = 4.0
_MAX_STRAGGLERS = 8

Alarm = Callable[[str, str, Attributes, int], None]


class Note(NamedTuple):
    """What a node posts. Its size depends on the node's own ranks and on nothing else."""

    serial: int
    host: str
    ranks: Sequence[int]
    idle_s: float = 0.0
    has_begun: bool = False
    paces: Sequence[Pace] = ()
    states: Sequence[RankState] = ()
    """Only while the node is stalled."""
    exits: Sequence[Exit] | None = None
    """Only in its last note."""
    reason: str | None = None

    @staticmethod
    def load(fields: Sequence[Any]) -> "Note":
        note = Note(*fields)
        return note._replace(
            paces=[Pace(*each) for each in note.paces],
            states=[RankState(*each) for each in note.states],
            exits=None if note.exits is None else [Exit(*each) for each in note.exits],
        )


class Ruling(NamedTuple):
    """What the judge posts."""

    serial: int = 0
    usual_share: float | None = None
    stragglers: Sequence[int] = ()
    suspects: Sequence[int] | None = None
    """None unless the job is hung."""
    verdict: Verdict | None = None

    @staticmethod
    def load(fields: Sequence[Any]) -> "Ruling":
        ruling = Ruling(*fields)
        if ruling.verdict is None:
            return ruling
        verdict = Verdict(*ruling.verdict)
        return ruling._replace(
            verdict=verdict._replace(culprit=verdict.culprit and Culprit(*verdict.culprit))
        )


class Judge:
    def __init__(
        self, shape: Shape, hang_timeout: float, silent_after: float, alarm: Alarm
    ) -> None:
        self._nodes, self._world_size = shape.nodes, shape.world_size
        self._hang_timeout = hang_timeout
        self._silent_after = silent_after
        self._alarm = alarm
        self.notes: dict[int, Note] = {}
        self._heard_at: dict[int, float] = {}
        self._serial = 0
        self._hang: Diagnosis | None = None
        self._hung_since = 0.0
        self._stirred_at: float | None = None
        self._stragglers: dict[int, Straggler] = {}

    def hear(self, notes: Mapping[int, Note]) -> None:
        for node, note in notes.items():
            if node not in self.notes or note.serial != self.notes[node].serial:
                self.notes[node], self._heard_at[node] = note, time.monotonic()

    @property
    def heard_all_ends(self) -> bool:
        return sum(note.exits is not None for note in self.notes.values()) == self._nodes

    def _age(self, node: int) -> float:
        return time.monotonic() - self._heard_at[node]

    def _is_silent(self, node: int) -> bool:
        return self.notes[node].exits is None and self._age(node) > self._silent_after

    def rule(self) -> Ruling:
        paces = [pace for note in self.notes.values() for pace in note.paces]
        if not any(note.reason for note in self.notes.values()):  # Nobody is tearing down.
            self._watch_for_hang()
            self._watch_for_stragglers(paces)
        self._serial += 1
        suspects = self._hang.suspects[:64] if self._hang else None
        return Ruling(self._serial, usual_share(paces), list(self._stragglers), suspects)

    def _states(self) -> list[RankState]:
        states: list[RankState] = []
        for node, note in self.notes.items():
            if self._is_silent(node) or not (note.states or note.exits is None):
                condition = "silent" if self._is_silent(node) else "exited"
                states += [RankState(rank, note.host, condition) for rank in note.ranks]
            else:
                states += note.states
        return states

    def _idle(self) -> float:
        """A node that has gone silent or finished has been idle ever since."""
        return min(
            note.idle_s + (self._age(node) if note.exits or self._is_silent(node) else 0)
            for node, note in self.notes.items()
        )

    def _watch_for_hang(self) -> None:
        idle = self._idle()
        if self._hang:
            moved_at = time.monotonic() - idle
            if idle < self._hang_timeout:
                self._stirred_at = self._stirred_at or moved_at
            elif idle > self._hang_timeout + _RECOVERY_S:
                self._stirred_at = None
            if self._stirred_at and moved_at - self._stirred_at >= _RECOVERY_S:
                self._end_hang()
        elif 0 < self._hang_timeout <= idle and any(n.has_begun for n in self.notes.values()):
            states = self._states()
            awaited = any(
                s.condition in ("running", "unresponsive") and not s.stack for s in states
            )
            if states and (not awaited or idle >= self._hang_timeout + _STACK_GRACE_S):
                self._declare_hang(states, idle)

    def _end_hang(self) -> None:
        pause = (self._stirred_at or time.monotonic()) - self._hung_since
        self._hang = self._stirred_at = None
        body = f"progress resumed after {seconds(pause)}"
        self._alarm(names.HANG_END, body, {names.HANG_IDLE: pause}, INFO)

    def _declare_hang(self, states: Sequence[RankState], idle: float) -> None:
        self._hang, self._hung_since = (
            diagnose(states, idle, self._world_size),
            time.monotonic() - idle,
        )
        verdict, suspects, groups = self._hang
        attributes = {
            names.HANG_IDLE: idle,
            names.HANG_SUSPECTS: suspects,
            names.HANG_GROUPS: groups,
            **(verdict.culprit.attributes() if verdict.culprit else {}),
        }
        if verdict.culprit:
            attributes[names.RANK] = verdict.culprit.rank
        self._alarm(names.HANG, verdict.summary, attributes, ERROR)

    def _watch_for_stragglers(self, paces: Sequence[Pace]) -> None:
        found = find_stragglers(paces, list(self._stragglers))[:_MAX_STRAGGLERS]
        late = {straggler.rank: straggler for straggler in found}
        for rank in self._stragglers.keys() - late.keys():
            if len(paces) > 1 and any(pace.rank == rank for pace in paces):
                body = f"rank {rank} keeps up again"
                self._alarm(names.STRAGGLER_END, body, {names.RANK: rank}, INFO)
        for rank, straggler in late.items():
            if rank not in self._stragglers:
                attributes: Attributes = {
                    names.RANK: rank,
                    names.CULPRIT_HOST: straggler.host,
                    names.LAG: straggler.lag_s,
                    names.LAG_SHARE: straggler.share,
                    **({names.FUNCTION: straggler.function} if straggler.function else {}),
                }
                self._alarm(names.STRAGGLER, straggler.summary, attributes, WARN)
        self._stragglers = late

    def conclude(self, attempt: int, hears_others: bool) -> Ruling:
        notes = self.notes
        exits = [each for note in notes.values() for each in note.exits or ()]
        timed_out = any(each.ending == "timed_out" for each in exits)
        if timed_out and not self._hang and hears_others and (states := self._states()):
            # The collective gave up before our own timeout did.
            self._declare_hang(states, max(note.idle_s for note in notes.values()))
        if self._hang and exits and all(each.ending == "finished" for each in exits):
            self._end_hang()
        lost = [
            LostNode(node, note.host, note.ranks)
            for node, note in notes.items()
            if hears_others and self._is_silent(node)
        ]
        reasons = frozenset(note.reason for note in notes.values() if note.reason) - {"failed"}
        hang = self._hang.verdict if self._hang else None
        return Ruling(
            self._serial + 1, verdict=decide(Evidence(attempt, exits, reasons, hang, lost))
        )
