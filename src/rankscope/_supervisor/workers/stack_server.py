"""Answering `rankscope stacks` and `profile`, on a thread that sleeps until someone asks."""

import hashlib
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial

from rankscope._base.errors import Guard
from rankscope._base.system.helpers import peer_of
from rankscope._base.system.threads import start_thread
from rankscope._model import codec, messages
from rankscope._model.messages import NodeStacks, ProfileCall, RankProfile, RankStack
from rankscope._supervisor.workers.profiling import ProfileRun
from rankscope._supervisor.workers.worker import WatchedWorker

# Long enough to see that a worker is unresponsive, and then to get its stack with a signal.
PATIENCE_S = 8 * messages.INTERVAL_S
_POLL_S = 0.2


def address(journal: str, attempt: int) -> str:
    """It comes from the folder's name, which is unique, and the same wherever it is mounted."""
    name = hashlib.blake2b(os.fsencode(os.path.basename(journal)), digest_size=8).hexdigest()
    return f"\0rankscope/stacks/{name}/{attempt}"


class StackServer:
    """Whoever connects sends a `Call` as one line, and gets the answer."""

    def __init__(
        self,
        address: str,
        workers: Callable[[], Sequence[WatchedWorker]],
        looking: AbstractContextManager[object],
        clock: Callable[[], float],
        hear_workers: Callable[[], None],
        mask: Callable[[NodeStacks], NodeStacks],
    ) -> None:
        self._workers, self._looking, self._clock = workers, looking, clock
        self._hear_workers, self._mask = hear_workers, mask
        self._closed = False
        self._asking, self._profiling = threading.Lock(), threading.Lock()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.settimeout(None)  # The job may have set a default.
        self._listener.bind(address)
        self._listener.listen(16)
        start_thread("stacks", self._serve)

    def _serve(self) -> None:
        with self._listener:
            while not self._closed:
                try:
                    line, _ = self._listener.accept()
                except OSError:  # Closed, or out of descriptors for now.
                    time.sleep(0 if self._closed else 1)
                    continue
                with Guard("taking a call"):
                    if peer_of(line)[1] in (os.geteuid(), 0):
                        start_thread("call", partial(self._answer, line))
                    else:
                        line.close()

    def _answer(self, line: socket.socket) -> None:
        # An `OSError` means that whoever asked has left, or does not read.
        with line, Guard("answering a call"), suppress(OSError):
            line.settimeout(PATIENCE_S)
            with line.makefile("rb") as file:
                text = file.readline(messages.MAX_BYTES)
            try:
                call = messages.read_call(text)
            except (ValueError, codec.Invalid):  # It comes from another version of rankscope.
                return
            if isinstance(call, ProfileCall):
                reply: object = self._profile(call, line)
            else:
                with self._asking:
                    reply = self._stacks()
            line.sendall(codec.to_json(reply).encode(), socket.MSG_NOSIGNAL)

    def _profile(self, call: ProfileCall, line: socket.socket) -> list[RankProfile]:
        if not self._profiling.acquire(blocking=False):
            return [
                RankProfile(rank, "another `rankscope profile` is running") for rank in call.ranks
            ]
        try:
            with self._looking:
                run = ProfileRun(call, self._workers(), self._clock(), time.time())
            hangs_up = select.poll()
            hangs_up.register(line, select.POLLIN)
            while not hangs_up.poll(1000 * _POLL_S):
                self._hear_workers()
                with self._looking:
                    if run.advance(self._clock()):
                        return run.outcomes
            run.cancel()
            return []
        finally:
            self._profiling.release()

    def _stacks(self) -> NodeStacks:
        with self._looking:
            workers = self._workers()
            for worker in workers:
                worker.ask_for_stack()
        found: dict[int, RankStack] = {}
        give_up_at = self._clock() + PATIENCE_S
        while len(found) < len(workers):
            time.sleep(_POLL_S)
            self._hear_workers()
            with self._looking:
                now = self._clock()
                for index, worker in enumerate(workers):
                    if index not in found and (told := worker.stack(now, now >= give_up_at)):
                        found[index] = told
        return self._mask(NodeStacks(os.getpid(), list(found.values())))

    def close(self) -> None:
        self._closed = True
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # Closing would not wake the thread.
