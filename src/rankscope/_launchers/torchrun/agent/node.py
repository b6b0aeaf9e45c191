"""One launch on one node, from its first rendezvous to its last word."""

import math
import shlex
import time
from collections.abc import Callable
from typing import Any

from rankscope._base import names
from rankscope._base.errors import Guard, describe, is_stop_request
from rankscope._base.records import ERROR, INFO, WARN, Attributes, SpanEvent, SpanRef
from rankscope._base.state import process
from rankscope._base.streams import say
from rankscope._base.threads import Deadline
from rankscope._diagnosis.verdict import Verdict
from rankscope._launchers.torchrun import bridge
from rankscope._launchers.torchrun.agent.agreement import Agreement
from rankscope._launchers.torchrun.agent.attempt import Attempt
from rankscope._launchers.torchrun.agent.timeline import MAX_TRACED_NODES, Shape, Timeline

# How long the job's end waits for the other nodes' accounts.
_LAST_SETTLE_S = 2.0
_SUMMARY_ATTEMPTS = 5


class Node:
    def __init__(
        self, agent: Any, timeline: Timeline, shared_env: dict[str, str], journal: str | None
    ) -> None:
        self._journal = journal
        self._agent = agent
        self._spec = agent.get_worker_group().spec
        self._timeline = timeline
        self._shared_env = shared_env
        self._agreement = Agreement(self._spec.rdzv_handler)
        self._started_ns = time.time_ns()
        self._command = shlex.join([self._spec.get_entrypoint_name(), *map(str, self._spec.args)])
        self._rendezvous: tuple[int, int] | None = None
        self._attempts: list[Attempt] = []
        self._status: str | None = None
        self._error = ""
        process.torch_event_sink = self._place_torch_event
        process.on_exit.append(self._on_exit)
        self._agreement.before_rendezvous()
        self._start_job()

    @property
    def _job(self) -> SpanRef:
        return self._timeline.ref("job")

    def _start_job(self) -> None:
        timeline, key = self._timeline, self._agreement.key
        if key is None or timeline.key is not None:
            return
        timeline.key = key
        timeline.pipeline.identity.update({names.JOB_ID: key.job_id})
        timeline.pipeline.tracer.outer = self._job
        facts = {names.COMMAND: self._command}
        body = f"job {key.job_id} starts: {self._command}"
        event = timeline.event(names.JOB_START, body, facts, self._job, INFO, self._started_ns)
        if key == self._agreement.proposal:
            outer = SpanRef(key.trace_id, key.outer_span_id)
            timeline.span(
                "job", outer, facts, ref=self._job, until_ns=event.time_ns, events=(event,)
            )

    def _set_state(self, state: str) -> None:
        if key := self._timeline.key:
            trace = {names.TRACE_ID: f"{key.trace_id:032x}"}
            self._timeline.gauge(names.JOB_STATE, names.JOB_STATES[state], trace)

    # The hooks

    def around_rendezvous(self, next_rendezvous: Callable[[], Any]) -> Any:
        began = time.time_ns()
        with Guard("announcing the rendezvous"):
            self._set_state("rendezvous")
            traced = self._timeline.key and self._agreement.most_nodes <= MAX_TRACED_NODES
            send = self._timeline.alarm if traced else self._timeline.event
            send(names.RENDEZVOUS_START, "waiting for the other nodes", {}, self._job, INFO)
        info = next_rendezvous()
        self._rendezvous = (began, time.time_ns())
        return info

    def around_reify(self, reify: Callable[..., Any], envs: dict[int, dict[str, str]]) -> Any:
        destinations = reify(envs)
        with Guard("preparing the workers"):
            self._begin_attempt(envs).prepare(envs, destinations)
        return destinations

    def _begin_attempt(self, envs: dict[int, dict[str, str]]) -> Attempt:
        group, timeline = self._agent.get_worker_group(), self._timeline
        number, is_first = self._agreement.after_rendezvous(group.store, group.group_rank)
        self._start_job()
        shape = Shape(number, group.group_rank, group.group_world_size, int(envs[0]["WORLD_SIZE"]))
        attempt = Attempt(shape, timeline, group.store, self._shared_env)
        self._attempts.append(attempt)
        attempt.announce_start([int(env["RANK"]) for env in envs.values()], is_first)
        if self._rendezvous and shape.traces_node:
            began, ended = self._rendezvous
            timeline.span(
                "rendezvous",
                attempt.node_ref,
                shape.attributes(),
                since_ns=began,
                until_ns=ended,
                events=timeline.take_loose_events(),
            )
        self._set_state("running")
        return attempt

    def watch_workers(self, context: Any) -> None:
        if self._attempts:
            self._attempts[-1].watch(context)

    def _place_torch_event(self, event: bridge.TorchEvent) -> None:
        """Log it with what we know better, and keep it for a span of ours."""
        attempt = self._attempts[-1] if self._attempts else None
        extra: Attributes = {names.STATUS: self._status} if self._status else {}
        state = event.state
        if attempt and event.body is None:
            extra[names.ATTEMPT] = attempt.shape.attempt
            if ending := attempt.endings.get(event.fields.get(names.RANK, -1)):
                extra[names.ENDING] = ending
                state = "TERMINATED" if ending == "stopped" else None
        event = event._replace(fields=event.fields | extra, state=state)
        event.emit(attempt.node_ref if attempt else self._job)
        clean = self._timeline.pipeline.cleaner
        facts = event.metadata | event.fields | ({"message": event.body} if event.body else {})
        self._timeline.loose_events.append(
            SpanEvent(time.time_ns(), clean.name(event.name), clean.attributes(facts))
        )

    # The end

    def finish(self, result: Any, error: BaseException | None) -> None:
        if is_stop_request(error):
            self._end("cancelled", "")
        elif error is not None:
            self._end("failed", describe(error))
        elif result is None:
            self._end("cancelled", "the rendezvous was closed before this node could join")
        else:
            self._end("failed" if result.is_failed() else "succeeded", "")

    def _end(self, status: str, error: str) -> None:
        if self._status:
            return
        self._status, self._error = status, error
        fallback = Verdict(status, error or f"the launcher reports that it {status}")
        settled = [a.conclude(fallback, _LAST_SETTLE_S) for a in self._attempts if not a.verdict]
        Deadline(_LAST_SETTLE_S + 3).wait(*settled)
        # Like torchrun's own `--tee`, wait for a console that is slow to read.
        patience = _LAST_SETTLE_S if status == "cancelled" else math.inf
        Deadline(patience).wait(*(attempt.output_shown for attempt in self._attempts))
        last = self._attempts[-1] if self._attempts else None
        if last and last.verdict and status == "succeeded" and last.verdict.status == "failed":
            self._status = status = "failed"  # On another node.
        self._agreement.key = self._agreement.key or self._agreement.proposal
        self._start_job()
        self._set_state(status)
        facts = {names.STATUS: status} | ({names.EXCEPTION_MESSAGE: error} if error else {})
        body = f"job {status}{': ' if error else ''}{error}"
        severity = {"failed": ERROR, "cancelled": WARN}.get(status, INFO)
        event = self._timeline.event(names.JOB_END, body, facts, self._job, severity)
        if last is None or last.shape.node_rank == 0:
            failure = body if status == "failed" else None
            self._timeline.span(
                f"job {status}",
                self._job,
                facts,
                since_ns=self._started_ns,
                error=failure,
                events=(event,),
            )

    def _on_exit(self, fatal_signal: int | None) -> None:
        # torch has no handler for SIGTERM until it has started its first workers.
        self._end("cancelled", "")
        last = self._attempts[-1] if self._attempts else None
        events = self._timeline.take_loose_events()
        if events and (last is None or last.shape.traces_node):
            parent = last.node_ref if last else self._job
            self._timeline.span("agent", parent, {}, since_ns=events[0].time_ns, events=events)
        clean = self._timeline.pipeline.cleaner
        for line in self._summary():
            say(clean.text(line))

    def _summary(self) -> list[str]:
        key = self._timeline.key
        error = f": {self._error}" if self._error else ""
        lines = [f"job {key.job_id if key else ''} {self._status}{error}"]
        for attempt in self._attempts[-_SUMMARY_ATTEMPTS:]:
            if verdict := attempt.verdict:
                lines.append(f"attempt {attempt.shape.attempt}: {verdict.summary}")
                lines += [verdict.hint] if verdict.hint else []
            lines += attempt.alarms[-_SUMMARY_ATTEMPTS:]
        if self._journal:
            lines.append(f"for more: rankscope report {shlex.quote(self._journal)}")
        return lines
