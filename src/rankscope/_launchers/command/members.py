"""The processes that have spoken up: what they claim, their output, and how each ended."""

import time
from typing import Any

from rankscope._base import names
from rankscope._base.job.launch import Place
from rankscope._launchers.command.exit_status import StatusFile
from rankscope._launchers.command.roster import KINDS, Claim
from rankscope._supervisor.workers.processes import Processes
from rankscope._supervisor.workers.status_server import Inbox, StatusServer

# How long its parent is given to say how a process ended.
_PARENTS_WORD_S = 0.3
_EXITING_S = 5.0


class Members:
    def __init__(self, server: StatusServer) -> None:
        self.claims: dict[int, Claim] = {}
        self.processes: dict[int, Processes] = {}
        self._server = server
        self._gone_at: dict[int, float] = {}
        self._status_files: dict[int, StatusFile] = {}

    def inbox(self, claim: Claim) -> Inbox:
        return self._server.inbox(claim.key)

    def claim(self, key: int, pid: int, message: dict[str, Any], in_use: set[int]) -> Claim:
        """`in_use` are the ranks of the attempt that is running."""
        kind, place = message["kind"], Place(*message["place"])
        for other in list(self.claims.values()):
            if other.has_ended and other.key not in in_use and other.kind == "first":
                self.forget(other)
        ended = [c for c in self.claims.values() if c.has_ended and c.key not in in_use]
        if any(other.place[:2] == place[:2] or other.key == key for other in ended):
            # As when a script spawns its ranks a second time.
            for other in ended:
                self.forget(other)
        claim = self.claims.setdefault(key, Claim(key))
        self.processes.setdefault(key, Processes(pid))
        if address := message.get("status_file"):
            self._status_files[key] = StatusFile(pid, address)
        if KINDS.index(kind) >= KINDS.index(claim.kind):
            claim.kind, claim.place, claim.at = kind, place, time.monotonic()
        claim.is_left_over = False
        claim.spawned = message.get("spawned") or claim.spawned
        claim.master = message.get("master") or claim.master
        if key not in in_use:
            rank = place.local_rank if place.rank is None and claim.spawned else place.rank
            known = {names.RANK: rank, names.LOCAL_RANK: place.local_rank}
            self.inbox(claim).output.attributes = {k: v for k, v in known.items() if v is not None}
        return claim

    def forget(self, claim: Claim) -> None:
        self.claims.pop(claim.key, None)
        self.processes.pop(claim.key, None)
        self._gone_at.pop(claim.key, None)
        self._status_files.pop(claim.key, None)
        self._server.forget(claim.key)

    def note_exit(self, key: int, code: int | None) -> None:
        if (claim := self.claims.get(key)) and not claim.has_ended:
            claim.has_ended, claim.code = True, self.processes[key].true_exit_code(code)

    def look(self, now: float) -> bool:
        """Find those that have ended. True while some process's exit status is still awaited."""
        awaited = False
        for key, claim in self.claims.items():
            inbox, processes = self.inbox(claim), self.processes[key]
            processes.end_if_sigterm_waits(inbox.pid, inbox.latest)
            if claim.has_ended or inbox.pid is not None:
                continue
            if processes.is_running():  # It is on its way out, unless it has run another program.
                awaited |= inbox.latest is not None and now - inbox.closed_at < _EXITING_S
            elif (code := self._exit_code(key)) is not None:
                self.note_exit(key, code)
            elif now - self._gone_at.setdefault(key, now) >= _PARENTS_WORD_S:
                self.note_exit(key, inbox.latest.exit_status if inbox.latest else None)
            else:
                awaited = True
        return awaited

    def _exit_code(self, key: int) -> int | None:
        code = self.processes[key].exit_code()
        return (
            self._status_files[key].read() if code is None and key in self._status_files else code
        )
