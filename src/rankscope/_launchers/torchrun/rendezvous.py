"""Saying who has joined a rendezvous, while it keeps the job waiting."""

import threading
import time
from typing import Any

from rankscope._base import names
from rankscope._base.errors import Guard, warn
from rankscope._base.records import WARN
from rankscope._base.system.threads import start_thread
from rankscope._base.text import plural, seconds
from rankscope._model.finding import Failure, Finding
from rankscope._supervisor.job import Job

_FIRST_WORD_S = 10.0
_MAX_HOSTS = 8
_ADVICE = (
    "Check that every node was started, with the same --rdzv-id, endpoint and --nnodes, and that "
    "they can reach that port."
)


class RendezvousWait:
    """It reads only what torch's handler has already fetched, and never asks the store."""

    def __init__(self, handler: Any, job: Job) -> None:
        self._handler, self._job = handler, job
        self._began_at, self._over = time.time(), threading.Event()
        self._latest, self._timed_out = "", False
        job.why_waiting = self._finding
        start_thread("rendezvous", self._run)

    def _run(self) -> None:
        pause_s = _FIRST_WORD_S
        while not self._over.wait(pause_s):
            with Guard("reading the rendezvous's state"):
                self._latest = self._state()
                said = f"waiting for {seconds(time.time() - self._began_at)}: {self._latest}"
                self._job.timeline.event(names.RENDEZVOUS_WAIT, said, {}, self._job.ref, WARN)
                warn(said)
            pause_s *= 2

    def _state(self) -> str:
        handler = self._handler
        if handler.get_backend() == "static":
            where = f"{handler.master_addr}:{handler.master_port}"
            return f"not all of {handler.world_size} nodes have joined the rendezvous at {where}"
        which = f"rendezvous {handler.get_run_id()!r}"
        if not (state := getattr(getattr(handler, "_state_holder", None), "state", None)):
            return f"{which} has not completed"
        if host := getattr(store := getattr(handler, "_store", None), "host", None):
            which += f" at {host}:{getattr(store, 'port', '')}"
        hosts = sorted(node.addr for node in list(state.participants))
        listed = ", ".join(hosts[:_MAX_HOSTS]) + ", ..." * (len(hosts) > _MAX_HOSTS)
        if state.complete:
            return f"{which} is already running with {plural(len(hosts), 'node')} ({listed})"
        needed = plural(handler.settings.min_nodes, "node")
        return f"{len(hosts)} of {needed} joined {which}{f' ({listed})' if hosts else ''}"

    def end(self, error: BaseException | None) -> None:
        self._over.set()
        self._timed_out = "Timeout" in type(error).__name__ or "clients joined" in str(error)
        if error is None:
            self._job.why_waiting = None

    def _finding(self) -> Finding | None:
        """A node that gives up leaves the list, so the state from before that is used if known."""
        if not (self._latest or self._timed_out):
            return None
        now, state = time.time(), self._latest or self._state()
        summary = f"the job could not form in {seconds(now - self._began_at)}: {state}"
        found = Finding("setup", "error", summary, _ADVICE, certain=True, details=Failure("setup"))
        found.detector, found.began_at, found.noticed_at = "rendezvous", self._began_at, now
        return found
