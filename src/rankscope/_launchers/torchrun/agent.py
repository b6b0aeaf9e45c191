"""Telling the supervisor what one torchrun agent does: rendezvous, workers, and their ends."""

import json
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

from rankscope._base import names
from rankscope._base.errors import Guard, describe, is_stop_request, warn_once
from rankscope._base.interpreter import patching
from rankscope._base.records import INFO, Attributes, SpanEvent
from rankscope._launchers import boot_variables
from rankscope._launchers.torchrun.agreement import Agreement
from rankscope._launchers.torchrun.bridge import TorchEvent
from rankscope._launchers.torchrun.entry import PIPES_VARIABLE
from rankscope._launchers.torchrun.rendezvous import RendezvousWait
from rankscope._launchers.torchrun.store import TorchStore, can_share
from rankscope._model.nodes import Placement
from rankscope._supervisor.attempt import Attempt
from rankscope._supervisor.job import Job
from rankscope._supervisor.nodes.exchange import Exchange, NoExchange, StoreExchange
from rankscope._supervisor.reporting.timeline import MAX_TRACED_NODES, traces_node
from rankscope._supervisor.workers.processes import Processes

# How long torch waits, unless told otherwise, before it kills a worker that will not stop.
_TORCH_GRACE_S = 30


class ObservedAgent:
    def __init__(self, agent: Any, job: Job) -> None:
        self._agent, self._job = agent, job
        self._agreement = Agreement(agent.get_worker_group().spec.rdzv_handler)
        self._rendezvous: tuple[int, int] | None = None
        self._prepared: Attempt | None = None
        self._agreement.before_rendezvous()
        self._start_job()

    def _start_job(self) -> None:
        if key := self._agreement.key:
            self._job.start(key, is_first=key == self._agreement.proposal)

    def around_rendezvous(self, next_rendezvous: Callable[[], Any]) -> Any:
        began, job, wait = time.time_ns(), self._job, None
        with Guard("announcing the rendezvous"):
            job.set_state("rendezvous")
            traced = job.timeline.key and self._agreement.most_nodes <= MAX_TRACED_NODES
            send = job.timeline.alarm if traced else job.timeline.event
            send(names.RENDEZVOUS_START, "waiting for the other nodes", {}, job.ref, INFO)
            if self._agreement.most_nodes > 1:
                wait = RendezvousWait(self._agent.get_worker_group().spec.rdzv_handler, job)
        try:
            info = next_rendezvous()
        except BaseException as error:
            if wait:
                wait.end(error)
            raise
        if wait:
            wait.end(None)
        self._rendezvous = (began, time.time_ns())
        return info

    def around_reify(self, reify: Callable[..., Any], envs: dict[int, dict[str, str]]) -> Any:
        destinations, self._prepared = reify(envs), None
        with Guard("preparing the workers"):
            attempt = self._prepared = self._begin_attempt(envs)
            for local_rank, env in envs.items():
                env.update(attempt.variables(local_rank) | boot_variables(os.environ | env))
            paths = {"stdout": destinations.stdouts, "stderr": destinations.stderrs}
            wanted = {(local, name): paths[name][local] for local in envs for name in paths}
            pipes = attempt.capture(wanted)
            for local_rank, env in envs.items():
                own = {name: path for (local, name), path in pipes.items() if local == local_rank}
                if callable(self._agent.get_worker_group().spec.entrypoint):
                    env[PIPES_VARIABLE] = json.dumps(own)
                else:
                    for name, path in own.items():
                        paths[name][local_rank] = path
        return destinations

    def _begin_attempt(self, envs: dict[int, dict[str, str]]) -> Attempt:
        group, timeline = self._agent.get_worker_group(), self._job.timeline
        number, is_first = self._agreement.after_rendezvous(group.store, group.group_rank)
        self._start_job()
        size = int(envs[0]["WORLD_SIZE"])
        place = Placement(number, group.group_rank, group.group_world_size, size)
        ranks = {local_rank: int(env["RANK"]) for local_rank, env in envs.items()}
        exchange = self._exchange(group.store, place)
        attempt = self._job.begin_attempt(place, list(ranks.values()), exchange, is_first)
        for local_rank, rank in ranks.items():
            attempt.add_worker(local_rank, rank, local_rank)
        if self._rendezvous and traces_node(place):
            timeline.span(
                "rendezvous",
                attempt.reporter.node_ref,
                place.attributes(),
                since_ns=self._rendezvous[0],
                until_ns=self._rendezvous[1],
                events=timeline.take_loose_events(),
            )
        return attempt

    def _exchange(self, store: Any, place: Placement) -> Exchange:
        if place.nodes == 1:
            return NoExchange()
        # etcd's store is too slow to poll, because each read fetches all of its keys.
        if not (can_share(store) and self._agreement.key):
            warn_once(
                "this rendezvous store cannot carry statuses, so a node sees only its own ranks; "
                "`rankscope report` joins their accounts"
            )
            return NoExchange()
        prefix = f"rankscope/{self._agreement.key.job_id}/{place.attempt}/"
        return StoreExchange(lambda: TorchStore(store), prefix)

    def around_start(self, start_workers: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        pids = start_workers(*args, **kwargs)
        with Guard("watching the workers"):
            context = patching.find(self._agent, "_pcontext", "verdicts or hang detection")
            if context and self._prepared:
                self._prepared.watch({key: Processes(pid) for key, pid in context.pids().items()})
                patching.wrap(context, "close", "verdicts", _CloseHook(self._prepared).around_close)
        return pids

    def place_event(self, event: TorchEvent) -> None:
        """Log one of torch's events with our attempt and ending, and keep it for our span."""
        job, attempt = self._job, self._job.attempt
        extra: Attributes = {names.STATUS: job.status} if job.status else {}
        state = event.state
        if attempt and event.body is None:
            extra[names.ATTEMPT] = attempt.place.attempt
            if ending := attempt.endings.get(event.fields.get(names.RANK, -1)):
                extra[names.ENDING] = ending
                state = "TERMINATED" if ending == "stopped" else None
        event = event._replace(fields=event.fields | extra, state=state)
        event.emit(attempt.reporter.node_ref if attempt else job.ref)
        clean = job.timeline.cleaner
        facts = event.metadata | event.fields | ({"message": event.body} if event.body else {})
        job.timeline.loose_events.append(
            SpanEvent(time.time_ns(), clean.name(event.name), clean.attributes(facts))
        )

    def finish(self, result: Any, error: BaseException | None) -> None:
        if is_stop_request(error):
            self._job.end("cancelled")
        elif error is not None:
            self._job.end("failed", describe(error))
        elif result is None:
            self._job.end("cancelled", "the rendezvous was closed before this node could join")
        else:
            self._job.end("failed" if result.is_failed() else "succeeded")


def _exit_codes(context: Any) -> dict[int, int | None]:
    """Return the exit codes by local rank, with None for a worker that still runs."""
    if not callable(context.entrypoint):
        handlers = patching.find(context, "subprocess_handlers", "verdicts") or {}
        return {rank: handler.proc.poll() for rank, handler in handlers.items()}
    group = patching.find(context, "_pc", "verdicts")
    return dict(enumerate(process.exitcode for process in group.processes)) if group else {}


class _CloseHook:
    """Ends the attempt when torch closes its process context, which it does on every path."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt: Attempt | None = attempt

    def around_close(self, close: Any, *args: Any, **kwargs: Any) -> None:
        attempt, self._attempt = self._attempt, None
        if attempt is None:
            close(*args, **kwargs)
            return
        given = dict(zip(("death_sig", "timeout"), args, strict=False)) | kwargs
        context, trigger, began, reason = close.__self__, sys.exc_info()[1], time.monotonic(), None
        with Guard("noting which workers are alive"):
            codes = _exit_codes(context)
            attempt.begin_teardown(given.get("death_sig") or signal.SIGTERM, _alive(codes, trigger))
            reason = _reason(codes, trigger)
        try:
            close(*args, **kwargs)
        except Exception as interruption:  # After a signal to the agent, torch will close again.
            self._attempt = attempt if is_stop_request(interruption) else None
            raise
        with Guard("collecting the workers' exits"):
            del context.close  # A cycle through this wrapper would keep torch's descriptors open.
            overran = time.monotonic() - began >= given.get("timeout", _TORCH_GRACE_S)
            attempt.end(_exit_codes(context), reason, overran)


def _alive(codes: dict[int, int | None], trigger: object) -> list[int]:
    # With a function entry point, torch has already stopped all but the first to fail.
    first_failure = getattr(trigger, "error_index", None)
    return [
        local_rank
        for local_rank, code in codes.items()
        if code is None or (first_failure not in (None, local_rank) and code == -signal.SIGTERM)
    ]


def _reason(codes: dict[int, int | None], trigger: object) -> str | None:
    if is_stop_request(trigger):
        return "cancelled"
    if hasattr(trigger, "error_index") or any(codes.values()):
        return "failed"
    if None not in codes.values():
        return None
    return "error" if trigger else "rescaled"
