"""One attempt on one node, as a launcher deals with it: prepare, watch, and end."""

import json
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from rankscope._base import names, shortages
from rankscope._base.errors import Guard, describe, warn_once
from rankscope._base.identity import ASSIGNMENT_VARIABLE, Assignment, Identity
from rankscope._base.masking import Masker
from rankscope._base.records import Attributes, SpanRef
from rankscope._base.settings import Options, Settings, collector_id
from rankscope._base.state import process
from rankscope._base.threads import Condition, Deadline, Wakeup, start_thread
from rankscope._diagnosis.evidence import Rank
from rankscope._diagnosis.verdict import Verdict
from rankscope._instruments.tail.tailer import Tailer
from rankscope._supervisor import memory, takeover
from rankscope._supervisor.capture import Capture, Pipe
from rankscope._supervisor.exchange import Exchange
from rankscope._supervisor.output import WorkerFile, WorkerLines
from rankscope._supervisor.processes import Processes
from rankscope._supervisor.reporter import AttemptReporter
from rankscope._supervisor.status_server import StatusServer
from rankscope._supervisor.supervisor import Policy, Supervisor
from rankscope._supervisor.worker import Teardown, WatchedWorker

_TAIL_INTERVAL_S, _IDLE_TAIL_INTERVAL_S = 0.1, 0.4
_CONSOLES = {"stdout": 1, "stderr": 2}

Stream = tuple[int, str]
"""A local rank, and `stdout` or `stderr`."""


class Node(NamedTuple):
    """What all of a job's attempts on this node share."""

    identity: Identity
    settings: Settings
    masker: Masker
    policy: Policy
    is_congested: Callable[[], bool]
    journal: str
    """Where the workers write theirs. Empty if it cannot be made."""


class Attempt:
    def __init__(
        self, node: Node, reporter: AttemptReporter, ranks: Mapping[int, int], exchange: Exchange
    ) -> None:
        """`ranks` gives each local rank's rank."""
        self.reporter, self.place = reporter, reporter.place
        self.endings: dict[int, str] = {}
        self._node, self._exchange = node, exchange
        self._server = StatusServer(node.masker.add_patterns)
        host = node.identity.attributes[names.HOST]
        self._workers = {
            local: WatchedWorker(
                rank, local, host, reporter.worker_started(rank), self._server.inbox(local)
            )
            for local, rank in ranks.items()
        }
        self._oom_kills = memory.oom_kills()
        self._capture: Capture | None = None
        self._tailer: Tailer | None = None
        self._supervisor: Supervisor | None = None
        self._wakeup = Wakeup()
        self._output_done: list[Condition] = []
        self._piped: list[tuple[Attributes, SpanRef]] = []
        self._takeover: tuple[object, bytes] = (None, b"")
        self._stop_signal, self._teardown_began = 0, 0.0
        self._released = False

    def variables(self, local_rank: int) -> dict[str, str]:
        """What a worker needs in its environment."""
        node, span = self._node, self._workers[local_rank].span
        assignment = Assignment(
            node.identity.attributes[names.JOB_ID],
            self.place.attempt,
            node.identity.attributes[names.SERVICE_NAME],
            node.journal,
            collector_id(node.settings),
            self.place.span_quota,
            self._server.address,
            local_rank,
        )
        return {
            ASSIGNMENT_VARIABLE: json.dumps(assignment),
            "RANKSCOPE_DIR": node.journal,
            "TRACEPARENT": f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.sampled:02x}",
        }

    def capture(self, wanted: Mapping[Stream, str]) -> dict[Stream, str]:
        """Given where each stream is to go ("" is the console), say where to send it instead."""
        files, streams = [], []
        pipes: dict[Stream, Pipe] = {}
        try:
            for (local_rank, name), path in wanted.items():
                worker = self._workers[local_rank]
                facts = self.place.attributes() | {names.RANK: worker.rank}
                facts |= {names.LOCAL_RANK: local_rank, names.IOSTREAM: name}
                rest = (worker.span, worker.output, self._server.poll)
                if path not in ("", os.devnull):
                    files.append(
                        WorkerFile(path, facts | {names.FILE_PATH: os.path.abspath(path)}, *rest)
                    )
                elif path or getattr(sys, f"__{name}__"):  # A stream that is closed stays closed.
                    pipes[local_rank, name] = Pipe(None if path else _CONSOLES[name])
                    streams.append(WorkerLines(facts, *rest))
                    self._piped.append((facts, worker.span))
            if pipes:
                parts = (self._server.listener, self._takeover_state, self._node.is_congested)
                self._capture = Capture(list(pipes.values()), streams, *parts)
        except OSError as error:
            warn_once(f"cannot capture the workers' output ({describe(error)}); it is only shown")
            while pipes:
                pipes.popitem()[1].close()
        if files:
            self._tailer = Tailer(files, _TAIL_INTERVAL_S, _IDLE_TAIL_INTERVAL_S)
            self._tailer.start("workers")
        return {stream: pipe.path for stream, pipe in pipes.items()}

    def _takeover_state(self) -> bytes:
        """The same object, for as long as nothing in it changes."""
        node, known = self._node, (process.secrets, self._node.masker.patterns)
        if known != self._takeover[0]:
            settings = node.settings
            options = Options(
                settings.destinations,
                directory=settings.directory,
                endpoint=settings.endpoint,
                protocol=settings.protocol,
                mask_secrets=settings.mask_secrets,
                secret_patterns=known[1],
            )
            state = takeover.State(options, node.identity.attributes, list(known[0]), self._piped)
            self._takeover = (known, pickle.dumps(state))
        return self._takeover[1]

    def watch(self, pids: Mapping[int, int]) -> None:
        for local_rank, worker in self._workers.items():
            worker.attach(Processes(pids[local_rank]), time.monotonic())
        supervisor = Supervisor(
            self.place,
            list(self._workers.values()),
            self._exchange,
            self.reporter,
            self._node.policy,
            time,
            self._server.poll,
            memory.memory_limit,
        )
        start_thread("supervisor", lambda: self._supervise(supervisor))
        self._supervisor = supervisor

    def _supervise(self, supervisor: Supervisor) -> None:
        while not self._released:
            pause = supervisor.step()
            if supervisor.done:
                break
            self._wakeup.wait(pause)
        self._exchange.close()
        if supervisor.done:
            Deadline(float("inf")).wait(self.output_shown)  # It may still need to learn a secret.
            self._server.close()

    def begin_teardown(self, stop_signal: int, alive: Collection[int]) -> None:
        self._stop_signal, self._teardown_began = stop_signal, time.time()
        for local_rank in alive:
            self._workers[local_rank].alive_at_teardown = True
        if self._supervisor:
            self._supervisor.begin_teardown(stop_signal)

    def end(self, codes: Mapping[int, int | None], reason: str | None, overran: bool) -> None:
        """The workers are gone. `reason` says why the launcher stopped them, if it did."""
        supervisor = self._supervisor
        assert supervisor
        reason = "hang" if supervisor.ended_a_hang and reason == "failed" else reason
        self._finish_output(workers_live_on=False)
        readers = [each for each in (self._capture, self._tailer) if each]
        Deadline(2.0, lambda: sum(each.progress for each in readers)).wait(self.output_shown)
        starved = self._oom_kills is not None and (memory.oom_kills() or 0) > self._oom_kills
        short = _full_disks() if reason == "failed" else ()
        teardown = Teardown(
            self._teardown_began, reason == "cancelled", overran, starved, self._stop_signal, short
        )
        ended = []
        with supervisor.looking:
            self._server.poll()
            for local_rank, worker in self._workers.items():
                rank, texts = worker.conclude(codes.get(local_rank), teardown, time.monotonic())
                ended.append(
                    (Rank.from_json(self.reporter.mask(rank.to_json())), worker.span, texts)
                )
        self.endings = {rank.rank: rank.ending or "" for rank, _, _ in ended}
        self.reporter.workers_ended(ended, reason)
        supervisor.end([rank for rank, _, _ in ended], reason)
        self._wakeup.set()
        if reason is None:  # The last status must be out before the store's host may leave.
            Deadline(1.0).wait(lambda: supervisor.posted_end)

    def _finish_output(self, workers_live_on: bool) -> None:
        if self._output_done:
            return
        if self._capture:
            self._output_done.append(self._capture.finish(workers_live_on))
        if self._tailer:
            self._tailer.finish()
            self._output_done.append(self._tailer.all_read)

    def output_shown(self) -> bool:
        return all(done() for done in self._output_done)

    @property
    def is_over(self) -> bool:
        return bool(self._supervisor and self._supervisor.done) and self.output_shown()

    def conclude(self, fallback: Verdict, patience: float) -> Condition:
        """The job is ending. `fallback` serves if the workers' end was never seen."""
        if (supervisor := self._supervisor) and self.endings:
            supervisor.hurry(patience)
            return lambda: supervisor.done
        self._finish_output(workers_live_on=supervisor is not None)
        self._released = True
        self._wakeup.set()
        with Guard("recording the end of the attempt"):
            self.reporter.attempt_ended(fallback)
        return lambda: True


def _full_disks() -> tuple[str, ...]:
    """Asked on a thread, since a network file system may never answer."""
    found: list[list[str]] = []
    folders = ["/dev/shm", os.environ.get("TMPDIR") or tempfile.tempdir or "/tmp", "."]
    start_thread("disks", lambda: found.append(shortages.full_disks(folders)))
    return tuple(found[0]) if Deadline(0.5).wait(lambda: bool(found)) else ()
