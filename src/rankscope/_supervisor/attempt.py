"""One attempt on one node, as a launcher deals with it: prepare, watch, and end."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Collection, Mapping
from typing import NamedTuple

from rankscope._base import names
from rankscope._base.errors import Guard, describe, warn_once
from rankscope._base.job.identity import ASSIGNMENT_VARIABLE, Assignment
from rankscope._base.system import shortages
from rankscope._base.system.threads import Condition, Deadline, Wakeup, start_thread
from rankscope._export.otlp.targets import collector_id
from rankscope._model.verdict import Verdict
from rankscope._supervisor.nodes.exchange import Exchange
from rankscope._supervisor.output.pipes import CONSOLES, Pipe
from rankscope._supervisor.output.streams import Exporter, Streams
from rankscope._supervisor.reporting.reporter import AttemptReporter
from rankscope._supervisor.reporting.timeline import span_quota
from rankscope._supervisor.supervisor import Policy, Supervisor
from rankscope._supervisor.workers import memory
from rankscope._supervisor.workers.processes import Processes
from rankscope._supervisor.workers.stack_server import StackServer, address
from rankscope._supervisor.workers.status_server import StatusServer
from rankscope._supervisor.workers.worker import Teardown, WatchedWorker

Stream = tuple[int, str]
"""A local rank, and `stdout` or `stderr`."""


class NodeSetup(NamedTuple):
    """What all of a job's attempts on this node share."""

    exporter: Exporter
    policy: Policy
    journal: str
    """The folder for the workers' journals. Empty if it cannot be made."""


class Attempt:
    def __init__(
        self,
        node: NodeSetup,
        reporter: AttemptReporter,
        exchange: Exchange,
        shared: tuple[StatusServer, Streams] | None,
    ) -> None:
        """`shared` comes from a launcher whose processes and output outlast an attempt."""
        self.reporter, self.place = reporter, reporter.place
        self.endings: dict[int, str] = {}
        self.workers: dict[int, WatchedWorker] = {}
        self.supervisor: Supervisor | None = None
        self._node, self._exchange, self._is_shared = node, exchange, shared is not None
        self._server = shared[0] if shared else StatusServer(node.exporter.masker.add_patterns)
        self._streams = shared[1] if shared else Streams(self._server, node.exporter)
        self._oom_kills = memory.oom_kills()
        self._wakeup = Wakeup()
        self._stop_signal, self._teardown_began = 0, 0.0
        self._released = False

    def add_worker(self, key: int, rank: int, local_rank: int) -> None:
        """`key` is the number that it connects under."""
        inbox, span = self._server.inbox(key), self.reporter.worker_started(rank)
        own = {names.RANK: rank, names.LOCAL_RANK: local_rank}
        inbox.output.attributes, inbox.output.span = self.place.attributes() | own, span
        host = self._node.exporter.identity.attributes[names.HOST]
        self.workers[key] = WatchedWorker(rank, local_rank, host, span, inbox)

    def remove_worker(self, key: int) -> None:
        """For a process that turned out not to be the rank itself."""
        worker = self.workers.pop(key)
        if self.supervisor:
            self.supervisor.remove(worker)

    def assignment(self, key: int) -> Assignment:
        node, worker, place = self._node, self.workers[key], self.place
        resource = node.exporter.identity.attributes
        numbers = (worker.rank, worker.local_rank, place.node_rank, place.world_size)
        return Assignment(
            resource[names.JOB_ID],
            place.attempt,
            resource[names.SERVICE_NAME],
            node.journal,
            collector_id(node.exporter.settings),
            span_quota(place),
            self._server.address,
            None if self._is_shared else key,
            numbers if self._is_shared else (),
        )

    def traceparent(self, key: int) -> str:
        span = self.workers[key].span
        return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.sampled:02x}"

    def variables(self, key: int) -> dict[str, str]:
        """What a worker needs in its environment."""
        return {
            ASSIGNMENT_VARIABLE: json.dumps(self.assignment(key)),
            "RANKSCOPE_DIR": self._node.journal,
            "TRACEPARENT": self.traceparent(key),
        }

    def capture(self, wanted: Mapping[Stream, str]) -> dict[Stream, str]:
        """Given where each stream is to go ("" is the console), say where to send it instead."""
        sources = {key: self._server.inbox(key).output for key in self.workers}
        files = {stream: path for stream, path in wanted.items() if path not in ("", os.devnull)}
        pipes: dict[Stream, Pipe] = {}
        try:
            for (key, name), path in wanted.items():
                # A stream that is closed stays closed.
                if (key, name) not in files and (path or getattr(sys, f"__{name}__")):
                    pipes[key, name] = Pipe(None if path else CONSOLES[name])
            if pipes:
                self._streams.relay({(sources[k], name): pipe for (k, name), pipe in pipes.items()})
        except OSError as error:
            warn_once(f"cannot capture the workers' output ({describe(error)}); it is only shown")
            while pipes:
                pipes.popitem()[1].close()
        if files:
            self._streams.tail({(sources[key], name): path for (key, name), path in files.items()})
        return {stream: pipe.path for stream, pipe in pipes.items()}

    def watch(self, processes: Mapping[int, Processes]) -> None:
        """It can be called again, for workers that were added since."""
        supervisor = self.supervisor or Supervisor(
            self.place,
            [],
            self._exchange,
            self.reporter,
            self._node.policy,
            time,
            self._server.poll,
            memory.memory_limit,
        )
        for key, each in processes.items():
            self.workers[key].attach(each, supervisor.idle_clock.monotonic())
        supervisor.add([self.workers[key] for key in processes])
        if self.supervisor is None:
            start_thread("supervisor", lambda: self._supervise(supervisor))
            self.supervisor = supervisor

    def _serve_stacks(self, supervisor: Supervisor) -> StackServer | None:
        with Guard("listening for `rankscope stacks`"):
            if self._node.journal:
                return StackServer(
                    address(self._node.journal, self.place.attempt),
                    lambda: list(self.workers.values()),
                    supervisor.looking,
                    supervisor.idle_clock.monotonic,
                    self._server.poll,
                    self.reporter.mask,
                )
        return None

    def _supervise(self, supervisor: Supervisor) -> None:
        stacks = self._serve_stacks(supervisor)
        while not self._released:
            pause = supervisor.step()
            if supervisor.done:
                break
            self._wakeup.wait(pause)
        if stacks:
            stacks.close()
        self._exchange.close()
        supervisor.gpus.close()
        if supervisor.done and not self._is_shared:
            Deadline(float("inf")).wait(self.output_shown)  # Until then, a secret may still arrive.
            self._server.close()

    def begin_teardown(
        self, stop_signal: int, alive: Collection[int], reason: str | None = "failed"
    ) -> None:
        """`stop_signal` is 0 if it is not known that one was sent. Other nodes hear `reason`."""
        self._stop_signal = stop_signal or self._stop_signal
        self._teardown_began = time.time()
        for key in alive:
            self.workers[key].alive_at_teardown = True
        if self.supervisor:
            self.supervisor.begin_teardown(reason)

    def end(self, codes: Mapping[int, int | None], reason: str | None, overran: bool) -> None:
        """The workers are gone. `reason` says why the launcher stopped them, if it did."""
        supervisor = self.supervisor
        assert supervisor
        reason = "hang" if supervisor.ended_a_hang and reason == "failed" else reason
        streams = self._streams
        is_read = streams.sync() if self._is_shared else streams.finish()
        Deadline(2.0, lambda: streams.progress).wait(is_read)
        self._server.catch_up()
        starved = self._oom_kills is not None and (memory.oom_kills() or 0) > self._oom_kills
        short = _full_disks() if reason == "failed" else ()
        teardown = Teardown(
            self._teardown_began, reason == "cancelled", overran, starved, self._stop_signal, short
        )
        ended = []
        with supervisor.looking:
            self._server.poll()
            supervisor.gpus.finish(has_failed=reason in ("failed", "hang"))
            for key, worker in self.workers.items():
                rank, texts = worker.conclude(
                    codes.get(key), teardown, supervisor.idle_clock.monotonic()
                )
                rank = supervisor.gpus.complete(rank)
                ended.append((self.reporter.mask(rank), worker.span, texts))
        self.endings = {rank.rank: rank.ending or "" for rank, _, _ in ended}
        self.reporter.workers_ended(ended, reason)
        supervisor.end([rank for rank, _, _ in ended], reason)
        self._wakeup.set()
        if reason is None:  # The last status must be out before the store's host may leave.
            Deadline(1.0).wait(lambda: supervisor.posted_end)

    def output_shown(self) -> bool:
        return self._streams.all_shown()

    @property
    def is_over(self) -> bool:
        return bool(self.supervisor and self.supervisor.done) and self.output_shown()

    def conclude(self, fallback: Verdict, patience: float) -> Condition:
        """The job is ending. `fallback` serves if the workers' end was never seen."""
        if (supervisor := self.supervisor) and self.endings:
            supervisor.hurry(patience)
            return lambda: supervisor.done
        self._streams.finish(workers_live_on=supervisor is not None)
        self._released = True
        self._wakeup.set()
        with Guard("recording the end of the attempt"):
            for finding in fallback.findings:
                self.reporter.finding_began(finding, final=True)
            self.reporter.attempt_ended(fallback)
        return lambda: True


def _full_disks() -> tuple[str, ...]:
    """It looks on a thread, since a network file system may never answer."""
    found: list[list[str]] = []
    folders = ["/dev/shm", os.environ.get("TMPDIR") or tempfile.tempdir or "/tmp", "."]
    start_thread("disks", lambda: found.append(shortages.full_disks(folders)))
    return tuple(found[0]) if Deadline(0.5).wait(lambda: bool(found)) else ()
