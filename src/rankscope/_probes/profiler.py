"""Running torch's profiler for a few steps, when `rankscope profile` asks for it."""

import json
import os
import sys
import threading
import time
import weakref
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import Any

from rankscope._base import names
from rankscope._base.errors import describe
from rankscope._base.interpreter import patching
from rankscope._base.job import identity
from rankscope._base.state import process
from rankscope._base.text import plural, seconds
from rankscope._instruments import accelerator, eventlog
from rankscope._model import codec
from rankscope._model.messages import ProfileRequest
from rankscope._model.parts.profiling import TRACE_KEY, Profiling, TraceFacts, trace_name
from rankscope._probes.probe import Moment, Probe
from rankscope._probes.timing.probe import PhaseProbe
from rankscope._probes.timing.steps import StepProbe
from rankscope._telemetry import runtime

# The methods with which each of torch's profilers takes hold. Only one can run at a time.
_OTHER_PROFILERS = {
    "torch.autograd.profiler": (
        "profile._prepare_trace",
        "emit_nvtx.__enter__",
        "emit_itt.__enter__",
    ),
    "torch.autograd.profiler_legacy": ("profile._start_trace",),
}
_OWN_PROFILER = "the job is profiling already, with a profiler of its own"
_LOG_LEVEL, _SILENT = "KINETO_LOG_LEVEL", "6"


class _Session:
    """One request. It prepares at a step's end, warms up for one step, and then records."""

    def __init__(self, request: ProfileRequest) -> None:
        self.request, self.part = request, Profiling(request.request_id)
        self.profiler: Any = None
        self.thread, self.first_step, self.is_cancelled = 0, 0, False
        self.edges: list[float] = []
        assigned, pipeline = identity.assignment(), runtime.started()
        folder = assigned.directory if assigned else pipeline and pipeline.settings.directory
        self.path = Path(folder or ".", trace_name(request.request_id, request.rank))

    def prepare(self) -> None:
        torch = sys.modules["torch"]
        profiler = torch.profiler.profile(
            activities=accelerator.profiler_activities(), record_shapes=True
        )
        # Kineto would write to the job's standard error. It reads the variable as it is prepared.
        if is_ours := _LOG_LEVEL not in os.environ:
            os.environ[_LOG_LEVEL] = _SILENT
        try:
            profiler.prepare_trace()
        finally:
            if is_ours:
                del os.environ[_LOG_LEVEL]
        self.profiler, self.thread, self.part.state = profiler, threading.get_ident(), "running"

    def stop(self) -> None:
        """Stop the profiler, and write its trace if that holds a whole step."""
        profiler, self.profiler, began = self.profiler, None, time.perf_counter()
        if not self.edges:  # One that has been prepared can only be stopped by starting it.
            profiler.start_trace()
        durations = [after - before for before, after in pairwise(self.edges)]
        facts = TraceFacts(self.first_step, durations, self.edges[-1] if self.edges else 0.0)
        profiler.add_metadata_json(TRACE_KEY, codec.to_json(facts))
        with accelerator.selecting_jobs_device():
            profiler.stop_trace()
        if self.is_cancelled or not facts.step_s:
            self.part.state = "refused"
            return
        self._write(profiler)
        self.part.state, paused_s = "done", time.perf_counter() - began
        body = f"profiled {plural(len(facts.step_s), 'step')}, and paused for {seconds(paused_s)}"
        eventlog.emit(names.WORKER_PROFILE, {names.STEP_NUMBER: self.first_step}, body=body)

    def _write(self, profiler: Any) -> None:
        unfinished = self.path.with_suffix(".part")
        try:
            unfinished.touch(0o600)  # torch would only log that it cannot write.
            profiler.export_chrome_trace(str(unfinished))
            unfinished.chmod(0o600)
            labels = {event.name() for event in profiler.profiler.kineto_results.events()}
            for label in labels if process.masker else ():  # The job may name its own ranges.
                if process.masker and (masked := process.masker.mask_now(label)) != label:
                    text = unfinished.read_text(errors="replace")
                    for spelling in (label, json.dumps(label)[1:-1]):
                        text = text.replace(spelling, json.dumps(masked)[1:-1])
                    unfinished.write_text(text)
            unfinished.rename(self.path)
        finally:
            unfinished.unlink(missing_ok=True)


class ProfilerProbe(Probe):
    name = "profile"

    def __init__(self, steps: StepProbe, phases: PhaseProbe) -> None:
        self._steps, self._phases = steps, phases
        self._session: _Session | None = None
        """The latest request's."""
        self._running: _Session | None = None
        self._jobs_profilers: weakref.WeakSet[Any] = weakref.WeakSet()
        patching.when_imported("torch.profiler.profiler", self._follow_schedules)
        os.register_at_fork(after_in_child=self._in_child)

    def _follow_schedules(self, module: ModuleType) -> None:
        """A profiler with a schedule is off for most steps, and cannot be seen then."""

        def on_start(profiler: Any) -> None:
            self._give_way()
            self._jobs_profilers.add(profiler)

        patching.observe(module.profile, "start", before=on_start)
        patching.observe(module.profile, "stop", before=self._jobs_profilers.discard)

    def request(self, request: ProfileRequest) -> None:
        """Runs on the monitor's thread. A request for no steps cancels the one before."""
        if earlier := self._session:
            earlier.is_cancelled = True
            if earlier.request.request_id == request.request_id:
                earlier.path.unlink(missing_ok=True)
        self._session = _Session(request) if request.steps else None
        if session := self._session:
            self._schedule(session)

    def _schedule(self, session: _Session) -> None:
        self._phases.iterations.call_at_next(lambda: self._at_edge(session))

    def _at_edge(self, session: _Session) -> None:
        if session.part.state in ("done", "refused"):
            return
        session.part.edges += 1
        try:
            self._advance(session)
        except Exception as error:
            self._end(session, f"torch's profiler failed: {describe(error)}")
        if session.part.state in ("waiting", "running"):
            self._schedule(session)

    def _advance(self, session: _Session) -> None:
        if session.is_cancelled:
            self._end(session, "")
        elif not session.profiler:
            self._begin(session)
        elif not session.edges:
            session.first_step = self._steps.numbering.number(self._phases.steps_done())
            session.profiler.start_trace()
            session.edges.append(time.time())
        else:
            session.edges.append(time.time())
            if len(session.edges) > session.request.steps:
                self._end(session, "")

    def _begin(self, session: _Session) -> None:
        if time.time() < session.request.begin_at or self._running:
            return
        if self._jobs_profilers or sys.modules["torch"].autograd._profiler_enabled():
            self._end(session, _OWN_PROFILER)
            return
        for module, paths in _OTHER_PROFILERS.items():
            for owner, _, method in (path.partition(".") for path in paths):
                if found := getattr(sys.modules.get(module), owner, None):
                    patching.observe(found, method, before=self._give_way)
        session.prepare()
        self._running = session

    def _give_way(self, *args: Any, **kwargs: Any) -> None:
        if (session := self._running) and session.thread == threading.get_ident():
            self._end(session, "the job started a profiler of its own")

    def _end(self, session: _Session, reason: str) -> None:
        session.part.reason = reason
        if self._running is session:
            self._running = None
        try:
            if session.profiler:
                session.stop()
        except Exception as error:
            session.part.reason = reason or f"the trace was not written: {describe(error)}"
        if session.part.state != "done":
            session.part.state = "refused"

    def read(self, moment: Moment) -> Profiling | None:
        running = self._running
        if moment.ending and running and running.thread == threading.get_ident():
            self._end(running, "the job ended")
        return self._session.part if self._session else None

    def _in_child(self) -> None:
        """A loader's worker would record for as long as it lives."""
        if self._running:
            with suppress(AttributeError):
                sys.modules["torch"].autograd._enable_record_function(False)
        self._session = self._running = None
