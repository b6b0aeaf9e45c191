"""One attempt on one node: its workers' variables and output, and how each of them ended."""

import json
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from rankscope._base import names, patching
from rankscope._base.errors import Guard, is_stop_request, warn, warn_once
from rankscope._base.identity import ASSIGNMENT_VARIABLE, Assignment
from rankscope._base.records import ERROR, INFO, WARN, Attributes, SpanRef
from rankscope._base.settings import collector_id
from rankscope._base.text import plural
from rankscope._base.threads import Condition, Deadline
from rankscope._diagnosis.exits import Exit
from rankscope._diagnosis.verdict import Verdict, part_played
from rankscope._instruments.tail.tailer import Tailer
from rankscope._launchers.torchrun.agent.board import Board
from rankscope._launchers.torchrun.agent.memory import oom_kills
from rankscope._launchers.torchrun.agent.output import WorkerStream
from rankscope._launchers.torchrun.agent.timeline import Shape, Timeline
from rankscope._launchers.torchrun.agent.watcher import Watcher
from rankscope._launchers.torchrun.agent.workers import Teardown, WorkerView
from rankscope._launchers.torchrun.worker import BOOT_DIRECTORY

_TAIL_INTERVAL_S, _IDLE_TAIL_INTERVAL_S = 0.1, 0.4
# How long torch waits, unless told otherwise, before it kills a worker that will not stop.
_TORCH_GRACE_S = 30
# With less room than this, a worker's `print` could fail because of us.
_MIN_FREE_BYTES = 64 * 2**20


def _exit_codes(context: Any) -> dict[int, int | None] | None:
    """By local rank, and None for a worker that still runs."""
    if not callable(context.entrypoint):
        handlers = patching.find(context, "subprocess_handlers", "verdicts")
        return handlers and {rank: handler.proc.poll() for rank, handler in handlers.items()}
    group = patching.find(context, "_pc", "verdicts")
    return group and dict(enumerate(process.exitcode for process in group.processes))


class Attempt:
    def __init__(
        self, shape: Shape, timeline: Timeline, store: Any, shared_env: dict[str, str]
    ) -> None:
        self.shape = shape
        self.verdict: Verdict | None = None
        self.alarms: list[str] = []
        self.endings: dict[int, str] = {}
        self.ref = timeline.ref("attempt", shape.attempt)
        self.node_ref = timeline.ref("node", *shape[:2]) if shape.traces_node else self.ref
        self._timeline = timeline
        self._host: str = timeline.pipeline.identity.attributes[names.HOST]
        self._board = Board(store if shape.nodes > 1 else None, shape.attempt)
        self._shared_env = shared_env
        self._started_ns = self._ended_ns = time.time_ns()
        self._oom_kills = oom_kills()
        self._scratch: str | None = None
        self._workers: list[WorkerView] = []
        self._tailer: Tailer | None = None
        self._watcher: Watcher | None = None
        self._unreported: list[tuple[WorkerView, Exit, Attributes]] = []
        self._closed = False
        self._stop_signal: int = signal.SIGTERM
        self._reason: str | None = None

    def announce_start(self, ranks: list[int], is_first: bool) -> None:
        shape, timeline, place = self.shape, self._timeline, self.shape.attributes()
        body = f"attempt {shape.attempt} starts {plural(shape.world_size, 'rank')}"
        facts = place | {names.NODES: shape.nodes, names.RANKS: ranks}
        event = timeline.event(names.ATTEMPT_START, body, facts, self.node_ref)
        if is_first:
            name, job = f"attempt {shape.attempt}", timeline.ref("job")
            timeline.span(name, job, {names.ATTEMPT: shape.attempt}, ref=self.ref)
        if shape.traces_node:
            name = f"node {shape.node_rank} ({self._host})"
            timeline.span(name, self.ref, place, ref=self.node_ref, events=(event,))
        timeline.gauge(names.JOB_ATTEMPT, shape.attempt, {})

    def prepare(self, envs: dict[int, dict[str, str]], destinations: Any) -> None:
        """Change the workers' variables, and where their output goes, before they start."""
        scratch = self._scratch = tempfile.mkdtemp(prefix="rankscope-")
        streams: list[WorkerStream] = []
        has_room = shutil.disk_usage(scratch).free >= _MIN_FREE_BYTES
        if not has_room:
            warn_once(f"{tempfile.gettempdir()} is nearly full, so console output is not captured")
        for local_rank, env in envs.items():
            worker = self._add_worker(int(env["RANK"]), local_rank, f"{scratch}/{local_rank}")
            env.update(self._variables(worker, env))
            place = self.shape.attributes() | {
                names.RANK: worker.rank,
                names.LOCAL_RANK: local_rank,
            }
            for name, paths in (("stdout", destinations.stdouts), ("stderr", destinations.stderrs)):
                wanted, own = paths[local_rank], f"{worker.path}.{name}"
                if has_room or wanted not in ("", os.devnull):
                    streams.append(
                        WorkerStream(wanted, own, name, place, worker.span, worker.last_words)
                    )
        self._tailer = Tailer(streams, _TAIL_INTERVAL_S, _IDLE_TAIL_INTERVAL_S)
        self._tailer.start("workers")
        # Last, so that if anything above fails, the output goes where it would have gone.
        for stream in streams:
            getattr(destinations, f"{stream.name}s")[stream.local_rank] = stream.path

    def _add_worker(self, rank: int, local_rank: int, path: str) -> WorkerView:
        span = self.node_ref
        if self.shape.traces_workers:
            place = self.shape.attributes() | {names.RANK: rank}
            span = self._timeline.span(f"rank {rank}", self.node_ref, place)
        self._workers.append(WorkerView(rank, local_rank, self._host, path, span))
        return self._workers[-1]

    def _variables(self, worker: WorkerView, env: dict[str, str]) -> dict[str, str]:
        pipeline = self._timeline.pipeline
        resource = pipeline.identity.attributes
        assignment = Assignment(
            resource[names.JOB_ID],
            self.shape.attempt,
            resource[names.SERVICE_NAME],
            pipeline.settings.directory or "",
            collector_id(pipeline.settings),
            self.shape.span_quota,
            worker.path,
        )
        inherited = os.environ | env
        variables = self._shared_env | {
            ASSIGNMENT_VARIABLE: json.dumps(assignment),
            "TRACEPARENT": f"00-{worker.span.trace_id:032x}-{worker.span.span_id:016x}-01",
            "PYTHONPATH": os.pathsep.join(
                filter(None, (BOOT_DIRECTORY, inherited.get("PYTHONPATH")))
            ),
        }
        # Output now goes to a file. It should still come at once, and bars should still fit.
        defaults = {"PYTHONUNBUFFERED": "1"}
        if os.isatty(2) and (size := os.get_terminal_size(2)).columns:
            defaults |= {"COLUMNS": str(size.columns), "LINES": str(size.lines)}
        return variables | {name: v for name, v in defaults.items() if name not in inherited}

    def watch(self, context: Any) -> None:
        """Follow the workers that have just been started in torch's process context."""
        if not self._workers:
            return
        pids = context.pids()
        for worker in self._workers:
            worker.attach(pids[worker.local_rank])
        self._watcher = Watcher(
            self.shape, self._workers, self._board, self._timeline, self._alarm, self._announce
        )
        self._watcher.start()

        def around_close(close: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            given = dict(zip(("death_sig", "timeout"), args, strict=False)) | kwargs
            self._stop_signal = given.get("death_sig") or signal.SIGTERM
            grace = given.get("timeout", _TORCH_GRACE_S)
            self._close(context, lambda: close(*args, **kwargs), grace)

        patching.wrap(context, "close", "verdicts", around_close)

    def _alarm(self, name: str, body: str, attributes: Attributes, severity: int) -> None:
        place = {names.ATTEMPT: self.shape.attempt}
        self._timeline.alarm(name, body, place | attributes, self.ref, severity)
        warn(self._timeline.pipeline.cleaner.text(body))
        if name == names.STRAGGLER:
            self.alarms.append(f"straggler: {body}")

    def _close(self, context: Any, close: Callable[[], None], grace: float) -> None:
        """torch closes the context however the attempt ends, and from inside any exception."""
        if self._closed or self._watcher is None:
            return close()
        self._closed = True
        trigger, began, reason = sys.exc_info()[1], time.time(), None
        with Guard("noting which workers are alive"):
            self._watcher.begin_teardown(self._stop_signal)
            reason = self._mark_survivors(_exit_codes(context) or {}, trigger)
        try:
            close()
        except Exception as interruption:  # A signal to the agent. torch will close again.
            self._closed = not is_stop_request(interruption)
            raise
        with Guard("collecting the workers' exits"):
            self._collect(_exit_codes(context) or {}, reason, began, grace)
        return None

    def _mark_survivors(self, codes: dict[int, int | None], trigger: object) -> str | None:
        # With a function entry point, torch has already stopped all but the first to fail.
        first_failure = getattr(trigger, "error_index", None)
        for worker in self._workers:
            code = codes.get(worker.local_rank)
            stopped = first_failure not in (None, worker.local_rank) and code == -signal.SIGTERM
            worker.alive_at_teardown |= code is None or stopped
        if is_stop_request(trigger):
            return "cancelled"
        if first_failure is not None or any(codes.values()):
            return "failed"
        if None not in codes.values():
            return None
        return "error" if trigger else "rescaled"

    def _collect(
        self, codes: dict[int, int | None], reason: str | None, began: float, grace: float
    ) -> None:
        self._ended_ns, self._reason = time.time_ns(), reason
        overran = time.time() - began >= grace
        if self._tailer:
            tailer = self._tailer
            tailer.finish()
            Deadline(2.0, lambda: tailer.progress).wait(tailer.all_read)
        starved = (oom_kills() or 0) > (self._oom_kills or 0) and self._oom_kills is not None
        teardown = Teardown(began, reason == "cancelled", overran, starved, self._stop_signal)
        self._unreported = [
            (worker, *worker.exit(codes.get(worker.local_rank), teardown))
            for worker in self._workers
        ]
        exits = [ending for _, ending, _ in self._unreported]
        self.endings = {ending.rank: ending.ending for ending in exits}
        if reason is None:  # No need to wait for the other nodes, which may run for long yet.
            self._report_exits(Verdict("succeeded", ""))
        assert self._watcher
        self._watcher.end(exits, reason)
        if reason is None:  # The last note must be out before the store's host may leave.
            Deadline(1.0).wait(self._watcher.posted)

    def _report_exits(self, verdict: Verdict) -> None:
        unreported, self._unreported = self._unreported, []
        for worker, ending, evidence in unreported:
            part = part_played(ending, verdict)
            facts = self.shape.attributes() | ending.attributes() | {names.VERDICT: part}
            at_fault = part in ("culprit", "suspect")
            severity = ERROR if at_fault else WARN if part == "victim" else INFO
            body = f"rank {ending.rank} on host {ending.host} {ending.act}"
            event = self._timeline.event(
                names.WORKER_EXIT, body, facts | evidence, worker.span, severity, self._ended_ns
            )
            if self.shape.traces_workers or part == "culprit":
                name = f"rank {ending.rank} {ending.ending.replace('_', ' ')}"
                error = body if at_fault else None
                self._finish_span(name, worker.span, facts, error, (event,))

    def _finish_span(
        self, name: str, parent: SpanRef, facts: Attributes, error: str | None, events: Any
    ) -> None:
        since, until = self._started_ns, self._ended_ns
        self._timeline.span(
            name, parent, facts, since_ns=since, until_ns=until, error=error, events=events
        )

    def _announce(self, verdict: Verdict) -> None:
        self.verdict = verdict
        self._report_exits(verdict)
        shape, failed = self.shape, verdict.status == "failed"
        facts = shape.attributes() | {names.STATUS: verdict.status}
        facts |= {names.STOP_REASON: self._reason} if self._reason else {}
        facts |= verdict.culprit.attributes() if verdict.culprit else {}
        body = f"attempt {shape.attempt}: {verdict.summary}"
        severity = ERROR if failed else INFO
        event = self._timeline.event(
            names.ATTEMPT_END, body, facts, self.node_ref, severity, self._ended_ns
        )
        if shape.node_rank == 0:
            name = f"attempt {shape.attempt} {verdict.status}"
            self._finish_span(name, self.ref, facts, body if failed else None, (event,))
        self._remove_scratch()

    def conclude(self, fallback: Verdict, patience: float) -> Condition:
        """The job is ending. `fallback` serves if the workers' end was never seen."""
        if self._watcher and self.endings:
            self._watcher.hurry(patience)
            return self._watcher.done
        self._ended_ns = time.time_ns()
        if self._tailer:
            self._tailer.finish()
        self._announce(fallback)
        if self._watcher:
            self._watcher.abandon()
        return lambda: True

    def output_shown(self) -> bool:
        return self._tailer is None or self._tailer.all_read()

    def _remove_scratch(self) -> None:
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)
