"""The thread that watches one attempt's workers and confers with the other nodes."""

import signal
import time
from collections.abc import Callable, Sequence

from rankscope._base import names
from rankscope._base.errors import Guard
from rankscope._base.settings import hang_timeout
from rankscope._base.threads import Request, Wakeup, start_thread
from rankscope._diagnosis.exits import Exit
from rankscope._diagnosis.stragglers import lag_of
from rankscope._diagnosis.verdict import Verdict
from rankscope._launchers.torchrun import exchange
from rankscope._launchers.torchrun.agent.board import Board
from rankscope._launchers.torchrun.agent.judge import Alarm, Judge, Note, Ruling
from rankscope._launchers.torchrun.agent.timeline import Shape, Timeline
from rankscope._launchers.torchrun.agent.workers import WorkerView

# The store sees at most about this many notes a second, whatever the job's size.
_NOTES_PER_SECOND = 100
_SETTLE_S = 12.0
_SETTLE_POLL_S = 0.05
_STALL_S = 2 * exchange.PULSE_S
_MOVES_THAT_END_A_STALL = 8
_RULING = "ruling"


class Watcher:
    def __init__(
        self,
        shape: Shape,
        workers: Sequence[WorkerView],
        board: Board,
        timeline: Timeline,
        alarm: Alarm,
        announce: Callable[[Verdict], None],
    ) -> None:
        self._shape, self._workers, self._board = shape, workers, board
        self._timeline, self._announce = timeline, announce
        self._period = max(exchange.PULSE_S, shape.nodes / _NOTES_PER_SECOND)
        self._silent_after = max(5.0, 4 * self._period)
        self._hang_timeout = hang_timeout()
        self._judge = Judge(shape, self._hang_timeout, self._silent_after, alarm)
        self._note = Note(0, workers[0].host, [worker.rank for worker in workers])
        self._stall, self._moves_since_stall = self._note, 0
        self._ruling, self._ruled_at = Ruling(), time.monotonic()
        self._wakeup = Wakeup()
        self._sigterm_sent = False
        self._teardown_at: float | None = None
        self._ending: tuple[Sequence[Exit], str | None] | None = None
        self._give_up_at = float("inf")
        self.posted, self.done = Request(), Request()

    def start(self) -> None:
        start_thread("watcher", self._run)

    def begin_teardown(self, stop_signal: int) -> None:
        self._sigterm_sent = stop_signal == signal.SIGTERM
        self._teardown_at = time.monotonic()

    def end(self, exits: Sequence[Exit], reason: str | None) -> None:
        """The workers are gone. The verdict follows on our thread, so no restart waits for it."""
        self._ending = (exits, reason)
        self._wakeup.set()

    def abandon(self) -> None:
        self.done.done = True
        self._wakeup.set()

    def hurry(self, patience: float) -> None:
        self._give_up_at = min(self._give_up_at, time.monotonic() + patience)

    def _run(self) -> None:
        next_round = 0.0
        while self._ending is None and not self.done():
            with Guard("watching the workers"):
                self._look()
                if time.monotonic() >= next_round:
                    next_round = time.monotonic() + self._period - 0.05
                    self._confer()
                self._show()
            self._wakeup.wait(exchange.PULSE_S)
        with Guard("settling the attempt's verdict"):
            self._ruling = Ruling(self._ruling.serial)
            self._show()
            if self._ending:
                self._announce(self._settle(*self._ending))
        self._board.close()
        self.posted.done = self.done.done = True

    def _look(self) -> None:
        for worker in self._workers:
            worker.look()
        now, note = time.monotonic(), self._note
        if self._teardown_at is not None:
            patience = self._timeline.pipeline.settings.shutdown_timeout + 1
            if self._sigterm_sent and now - self._teardown_at > patience:
                for worker in self._workers:
                    worker.end_overdue_flush()
            self._note = note._replace(serial=note.serial + 1, reason="failed")
            return
        idle = now - max(worker.moved_at for worker in self._workers)
        may_signal = 0 < self._hang_timeout / 2 <= idle
        self._note = note._replace(
            serial=note.serial + 1,
            idle_s=idle,
            has_begun=note.has_begun or any(worker.has_begun for worker in self._workers),
            paces=[pace for worker in self._workers if (pace := worker.pace())],
            states=[w.state(may_signal) for w in self._workers] if idle >= _STALL_S else (),
        )
        self._remember_stall(moved=idle < note.idle_s + exchange.PULSE_S / 2)

    def _remember_stall(self, moved: bool) -> None:
        """A collective that times out stirs its worker, so keep how things stood before that."""
        self._moves_since_stall += moved
        steps = sum(worker.pulse.steps for worker in self._workers if worker.pulse)
        trained_on = steps > sum(state.steps + 1 for state in self._stall.states)
        outdated = trained_on or self._moves_since_stall > _MOVES_THAT_END_A_STALL
        if outdated or self._note.idle_s >= self._stall.idle_s:
            self._stall, self._moves_since_stall = self._note, 0

    @property
    def _is_judge(self) -> bool:
        unanswered = time.monotonic() - self._ruled_at > 2 * self._silent_after
        return self._shape.node_rank == 0 or not self._board.shared or unanswered

    def _confer(self, post: bool = True) -> None:
        me, board = self._shape.node_rank, self._board
        if post:
            board.post(str(me), self._note)
        self._judge.hear({me: self._note})
        if me == 0:
            notes = board.read([str(node) for node in range(1, self._shape.nodes)])
            self._judge.hear({int(node): Note.load(fields) for node, fields in notes.items()})
            self._ruling = self._judge.rule()
            if not self._judge.heard_all_ends:
                board.post(_RULING, self._ruling)
            return
        fields = board.read([_RULING]).get(_RULING)
        if fields and fields[0] != self._ruling.serial:
            self._ruling, self._ruled_at = Ruling.load(fields), time.monotonic()
        elif self._is_judge:
            self._ruling = self._judge.rule()._replace(serial=self._ruling.serial)

    def _show(self) -> None:
        gauge, ruling, now = self._timeline.gauge, self._ruling, time.monotonic()
        gauge(names.JOB_HUNG, int(ruling.suspects is not None), {})
        for worker in self._workers:
            rank, pace = {names.RANK: worker.rank}, worker.pace()
            silence = now - worker.heard_at if worker.running and worker.pulse else 0.0
            gauge(names.WORKER_UP, int(worker.running), rank)
            gauge(names.WORKER_SILENCE, int(silence), rank, "s")
            gauge(names.WORKER_HUNG, int(worker.rank in (ruling.suspects or ())), rank)
            gauge(names.WORKER_STRAGGLING, int(worker.rank in ruling.stragglers), rank)
            if pace and ruling.usual_share is not None:
                gauge(names.COLLECTIVE_LAG, lag_of(pace, ruling.usual_share), rank, "s")

    def _settle(self, exits: Sequence[Exit], reason: str | None) -> Verdict:
        clean = self._timeline.pipeline.cleaner
        brief = [each._replace(message=clean.text(each.message, 1024)) for each in exits]
        note = self._note
        self._note = note._replace(
            serial=note.serial + 1,
            paces=(),
            idle_s=self._stall.idle_s if reason else 0.0,
            states=self._stall.states if reason else (),
            exits=brief,
            reason=reason,
        )
        is_first, board = self._shape.node_rank == 0, self._board
        board.post(str(self._shape.node_rank), self._note)
        self._judge.hear({self._shape.node_rank: self._note})
        self.posted.done = True
        if reason:
            self.hurry(max(_SETTLE_S, 3 * self._period) * (1 if is_first else 1.25))
        began = time.monotonic()
        # A node whose workers finished has nothing to learn, unless it is the judge.
        while board.shared and (reason or is_first) and time.monotonic() < self._give_up_at:
            self._confer(post=False)
            if self._ruling.verdict or (is_first and self._judge.heard_all_ends):
                break
            lingering = time.monotonic() - began > 2
            self._wakeup.wait(self._period if lingering else _SETTLE_POLL_S * self._period * 2)
        if self._ruling.verdict:
            return self._ruling.verdict
        hears_others = is_first and (board.shared or self._shape.nodes == 1)
        ruling = self._judge.conclude(self._shape.attempt, hears_others)
        if is_first and board.shared:
            board.post(_RULING, ruling)
            if reason:
                time.sleep(4 * _SETTLE_POLL_S)  # The store may end with this process.
        assert ruling.verdict
        return ruling.verdict
