"""Answering `rankscope stacks`, on a thread that sleeps until someone asks. It needs no disk."""

import hashlib
import os
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress

from rankscope._base.errors import Guard
from rankscope._base.system.helpers import peer_of
from rankscope._base.system.threads import start_thread
from rankscope._model import codec, messages
from rankscope._model.messages import NodeStacks, RankStack
from rankscope._supervisor.workers.worker import WatchedWorker

# Long enough to see that a worker is unresponsive, and then to get its stack with a signal.
PATIENCE_S = 8 * messages.INTERVAL_S
_POLL_S = 0.2


def address(journal: str, attempt: int) -> str:
    """It comes from the folder's name, which is unique, and the same wherever it is mounted."""
    name = hashlib.blake2b(os.fsencode(os.path.basename(journal)), digest_size=8).hexdigest()
    return f"\0rankscope/stacks/{name}/{attempt}"


class StackServer:
    """Whoever connects gets the workers' stacks, as `NodeStacks`."""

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
                with line, Guard("asking the workers for their stacks"):
                    if peer_of(line)[1] in (os.geteuid(), 0):
                        self._answer(line)

    def _answer(self, line: socket.socket) -> None:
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
        reply = self._mask(NodeStacks(os.getpid(), list(found.values())))
        with suppress(OSError):  # Whoever asked has left, or does not read.
            line.settimeout(PATIENCE_S)
            line.sendall(codec.to_json(reply).encode(), socket.MSG_NOSIGNAL)

    def close(self) -> None:
        self._closed = True
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # Closing would not wake the thread.
