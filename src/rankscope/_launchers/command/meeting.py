"""How separate tasks find each other, and agree on the job's id. Task 0 leads.

They meet in a shared folder if there is one. If not, the leader listens on a port, and its rank
leaves the number in the job's own store. The store itself would not do, as it dies with rank 0.
"""

import hashlib
import itertools
import json
import os
import socket
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from rankscope._base.job import launch
from rankscope._base.job.identity import outer_span
from rankscope._base.system.threads import start_thread
from rankscope._export.journal.directories import is_our_gitignore
from rankscope._export.journal.layout import TASKS
from rankscope._supervisor.nodes.exchange import Exchange, Store, StoreExchange
from rankscope._supervisor.nodes.stores import FolderStore, RemoteStore, ServedStore
from rankscope._supervisor.reporting.timeline import JobKey

_LEADER, _BEGUN = "leader", "begun"
_EAGER_S, _EAGER_PAUSE_S, _PAUSE_S = 30.0, 0.1, 1.0
_ABANDONED_S = 3600.0


def _digest(*parts: object) -> bytes:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()


def _prefix(job_id: str) -> str:
    return f"{job_id}.".replace("/", "_")


def _is_of(path: Path, job_ids: Collection[str]) -> bool:
    if path.name == _LEADER:
        return json.loads(path.read_text())[0][0] in job_ids
    return path.name.startswith(tuple(map(_prefix, job_ids)))


def remove_meetings(root: Path, removed: Collection[str], kept: Collection[str]) -> None:
    """Remove the files of these jobs' tasks, and those whose run has long gone."""
    for folder in (root / TASKS).glob("*/"):
        for path in folder.glob("*"):
            with suppress(OSError, ValueError, LookupError):
                is_abandoned = time.time() - path.stat().st_mtime > _ABANDONED_S
                if not _is_of(path, kept) and (is_abandoned or _is_of(path, removed)):
                    path.unlink()
        with suppress(OSError):
            folder.rmdir()
    with suppress(OSError):
        left = list((root / TASKS).iterdir())
        for path in left if all(map(is_our_gitignore, left)) else ():
            path.unlink()
        (root / TASKS).rmdir()


class _Both:
    """The leader does not know which way each task has come."""

    def __init__(self, folder: FolderStore | None, served: ServedStore) -> None:
        self._folder, self._served = folder, served

    def set(self, key: str, text: str) -> None:
        self._served.set(key, text)
        with suppress(OSError):
            if self._folder:
                self._folder.set(key, text)

    def get(self, keys: Sequence[str]) -> dict[str, str]:
        found = self._served.get(keys)
        with suppress(OSError):
            if self._folder and (rest := [key for key in keys if key not in found]):
                found |= self._folder.get(rest)
        return found


class Meeting:
    def __init__(self, leads: bool, root: str, master: str, own: JobKey, named: str | None) -> None:
        """`named` is the scheduler's id for the job, and `own` the key to fall back on."""
        self.leads, self._own = leads, own
        self.key: JobKey | None = None
        self.table: Store | None = None
        self.ranks_are_tasks = False
        """Some task has found that each task is one rank."""
        self._prefix = ""
        self._announce_ranks = False
        self._served = ServedStore()
        restarts = launch.number("SLURM_RESTART_COUNT")
        self._named = None
        if named:
            job_id, outer = f"{named}.r{restarts}" if restarts else named, outer_span()
            trace_id = int.from_bytes(
                _digest(job_id, os.environ.get("SLURM_JOB_START_TIME")), "big"
            )
            self._named = JobKey(job_id, *(outer[:2] if outer else (trace_id, 0)))
        host = socket.gethostname() if launch.is_loopback(master.rpartition(":")[0]) else ""
        name = _digest(self._named[0] if self._named else (master, host)).hex()
        self._folder = FolderStore(os.path.join(root, TASKS, name)) if named or master else None
        start_thread("meeting", self._lead if leads else self._follow)

    def settle(self) -> JobKey:
        """The key, with no more waiting for the leader."""
        self.key = self.key or self._named or self._own
        return self.key

    def exchange(self, attempt: int) -> Exchange:
        def connect() -> Store:
            assert self.table
            return _Prefixed(self.table, self._prefix)

        return StoreExchange(connect, f"{attempt}.", lambda: self.table is not None)

    def announce_ranks_are_tasks(self) -> None:
        self._announce_ranks = True

    def _read_leader(self) -> str | None:
        with suppress(OSError):
            return self._folder.get([_LEADER]).get(_LEADER) if self._folder else None
        return None

    def _met(self, key: JobKey, table: Store) -> None:
        self.key, self._prefix = self.key or key, _prefix(key.job_id)
        self.table = table

    def _pauses(self) -> Iterator[int]:
        began = time.monotonic()
        for count in itertools.count():
            yield count
            time.sleep(_EAGER_PAUSE_S if time.monotonic() - began < _EAGER_S else _PAUSE_S)

    def _lead(self) -> None:
        key = self._named or self._own
        if self._named and self._read_leader():  # A second command in one step of the scheduler's.
            key = JobKey.new(f"{key.job_id}-{os.urandom(3).hex()}")
        table = _Both(self._folder, self._served)
        self._met(self.key or key, table)
        for beat in self._pauses():
            table.set(_LEADER, json.dumps([self.key, beat]))
            self._share_news()

    def _follow(self) -> None:
        first = self._read_leader()
        if first is None and self._named:
            self.key = self.key or self._named
        for _ in self._pauses():
            # An earlier run may have left the same file. Only one that changes has a leader.
            if (
                not self.table
                and self._folder
                and (text := self._read_leader()) not in (None, first)
            ):
                with suppress(ValueError):
                    self._met(JobKey(*json.loads(text or "")[0]), self._folder)
            if self.table:
                self._share_news()
                if self.ranks_are_tasks:
                    return

    def _share_news(self) -> None:
        if self.table and not self.ranks_are_tasks:
            with suppress(OSError):
                if self._announce_ranks:
                    self.table.set(self._prefix + _BEGUN, "")
                self.ranks_are_tasks = bool(self.table.get([self._prefix + _BEGUN]))

    def invitation(self, store_host: str) -> str:
        """For the leader's rank to leave in the job's store. The leader is on the store's host."""
        if not self._served.port:
            self._served.listen(store_host if launch.is_loopback(store_host) else "")
        return json.dumps([self.settle(), self._served.port, self._served.token])

    def accept(self, invitation: str, store_host: str) -> None:
        key, port, token = json.loads(invitation)
        if not self.table:
            self._met(JobKey(*key), RemoteStore(store_host, port, token))


class _Prefixed:
    def __init__(self, table: Store, prefix: str) -> None:
        self._table, self._prefix = table, prefix

    def set(self, key: str, text: str) -> None:
        self._table.set(self._prefix + key, text)

    def get(self, keys: Sequence[str]) -> dict[str, str]:
        found = self._table.get([self._prefix + key for key in keys])
        return {key.removeprefix(self._prefix): text for key, text in found.items()}
