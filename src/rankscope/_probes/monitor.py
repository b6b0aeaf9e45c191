"""The worker's own thread: it runs the probes, and keeps the supervisor informed."""

import math
import os
import random
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from rankscope._base.errors import Guard, contain
from rankscope._base.interpreter import exceptions
from rankscope._base.system.threads import start_thread
from rankscope._model import messages
from rankscope._model.messages import SigtermPipe, Status
from rankscope._model.parts import Parts
from rankscope._probes.probe import Moment, Probe
from rankscope._telemetry import termination

T = TypeVar("T")


class Monitor:
    def __init__(
        self,
        probes: Sequence[Probe],
        send: Callable[[Status], None],
        is_waiting: Callable[[], bool] = bool,
        sample_interval: Callable[[], float] = lambda: math.inf,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.moves = 0
        """How many times training has been seen to advance."""
        self._probes, self._send = probes, send
        self._is_waiting, self._interval, self._clock = is_waiting, sample_interval, clock
        self._seen = {probe.name: 0 for probe in probes}
        self._progress = 0
        self._moved_at = clock()
        self._has_begun = self._failing = self._requested = self._stopped = False
        self._ended_at: float | None = None
        self._failed: dict[str, str] = {}

    def start(self) -> None:
        self.report()
        start_thread("monitor", self._run)

    def stop(self) -> None:
        self._stopped = True

    def request_dump(self) -> None:
        """The request is ignored if the worker has moved since the supervisor sent it."""
        self._requested = self._clock() - self._moved_at >= messages.INTERVAL_S

    def _run(self) -> None:
        jitter = random.Random()  # A fixed interval could fall into step with the training loop.
        samplers = [probe for probe in self._probes if type(probe).sample is not Probe.sample]
        next_report = self._clock() + messages.INTERVAL_S / 5
        while not self._stopped:
            nap = self._interval() * jitter.uniform(0.5, 1.5)
            time.sleep(min(nap, max(next_report - self._clock(), 0)))
            with Guard("watching this worker's progress"):
                for probe in samplers:
                    self._ask(probe, probe.sample)
                if (now := self._clock()) >= next_report:
                    next_report = now + messages.INTERVAL_S * jitter.uniform(0.9, 1.1)
                    self.report()

    def _ask(self, probe: Probe, method: Callable[..., T], *arguments: Moment) -> T | None:
        try:
            return method(*arguments)
        except Exception as error:
            contain(f"the {probe.name} probe, which will be retried,", error)
            self._failed[probe.name] = f"{type(error).__name__}: {exceptions.message(error, 200)}"
            return None

    def _note_progress(self) -> tuple[bool, bool]:
        """Whether the worker has moved, and whether a probe that could tell has failed."""
        moved, blind = set(), False
        for probe in self._probes:
            seen = self._ask(probe, probe.progress)
            blind |= seen is None
            if seen is not None and seen != self._seen[probe.name]:
                self._seen[probe.name] = seen
                moved.add(probe.counts)
        self.moves += "training" in moved
        self._has_begun |= bool(moved - {"work"})
        # A thread of the job may stay busy while the main one waits in vain.
        return "training" in moved or (bool(moved) and not self._is_waiting()), blind

    def report(self, ending: bool = False, failing: bool = False) -> None:
        """`ending` if the worker's code is done, and `failing` if an error or a signal ends it."""
        moved, blind = self._note_progress()
        now = self._clock()
        if moved:
            self._progress, self._moved_at, self._requested = self._progress + 1, now, False
        if ending and self._ended_at is None:
            self._ended_at = time.time()
        self._failing |= failing
        is_ending = self._ended_at is not None
        moment = Moment(now - self._moved_at, self._requested, self._failing, is_ending)
        parts = [self._ask(probe, probe.read, moment) for probe in self._probes]
        failed, self._failed = self._failed, {}
        self._send(
            Status(
                pid=os.getpid(),
                progress=self._progress,
                moves=self.moves,
                has_begun=self._has_begun,
                blind=blind,
                failed_probes=failed,
                sigterm_pipe=SigtermPipe(*pipe) if (pipe := termination.sigterm_pipe()) else None,
                ended_at=self._ended_at,
                parts=Parts(parts),
            )
        )
