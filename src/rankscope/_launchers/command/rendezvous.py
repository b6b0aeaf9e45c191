"""How the supervisors of separate tasks find a common store, and agree on the job's id.

Task 0 is the leader. The store is a shared folder if there is one. Otherwise the leader listens on
a port, and its rank publishes the address in the process group's store. We do not use that store
itself, because it dies with rank 0.
"""

import hashlib
import os
import socket
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from rankscope._base.job import launch
from rankscope._base.job.identity import outer_span
from rankscope._base.system.threads import start_thread
from rankscope._export.journal.directories import is_our_gitignore
from rankscope._export.journal.layout import TASKS
from rankscope._model import codec
from rankscope._model.command import LeaderAddress, LeaderHeartbeat
from rankscope._model.job_key import JobKey
from rankscope._supervisor.nodes.exchange import Exchange, Store, StoreExchange
from rankscope._supervisor.nodes.stores import FolderStore, RemoteStore, ServedStore

_LEADER, _BEGUN = "leader", "begun"
# Steps are frequent at first, while the tasks are starting.
_STARTING_S, _STARTING_PAUSE_S, _PAUSE_S = 30.0, 0.1, 1.0
_ABANDONED_S = 3600.0


class TaskRendezvous:
    def __init__(
        self, leads: bool, root: str, master: str, own_key: JobKey, scheduler_id: str | None
    ) -> None:
        """`own_key` is used if the scheduler has no id for the job, and no leader is found."""
        self.leads, self._own_key = leads, own_key
        self.key: JobKey | None = None
        self.store: Store | None = None
        self.ranks_are_tasks = False
        """Some task has begun an attempt in which each task is exactly one rank."""
        self.announces_ranks_are_tasks = False
        self._prefix, self._steps = "", 0
        self._first_heartbeat: str | None = None
        self._served = ServedStore()
        self._scheduler_key = _key_for(scheduler_id) if scheduler_id else None
        host = socket.gethostname() if launch.is_loopback(master.rpartition(":")[0]) else ""
        name = _digest(self._scheduler_key.job_id if self._scheduler_key else (master, host)).hex()
        has_name = scheduler_id or master
        self._folder = FolderStore(os.path.join(root, TASKS, name)) if has_name else None

    def start(self) -> None:
        """Take the steps on a thread, because a network file system can block for long."""
        start_thread("rendezvous", self._run)

    def _run(self) -> None:
        began = time.monotonic()
        while self.leads or not self.ranks_are_tasks:
            self.step()
            time.sleep(_STARTING_PAUSE_S if time.monotonic() - began < _STARTING_S else _PAUSE_S)

    def step(self) -> None:
        if self.leads:
            self._write_heartbeat()
        elif not self.store:
            self._look_for_leader()
        self._steps += 1
        if self.store and not self.ranks_are_tasks:
            with suppress(OSError):
                if self.announces_ranks_are_tasks:
                    self.store.set(self._prefix + _BEGUN, "")
                self.ranks_are_tasks = bool(self.store.get([self._prefix + _BEGUN]))

    def _write_heartbeat(self) -> None:
        if not self.store:
            key = self._scheduler_key or self._own_key
            if self._scheduler_key and self._read_heartbeat():
                # An earlier command in the same scheduler step has used this id.
                key = JobKey.new(f"{key.job_id}-{os.urandom(3).hex()}")
            self._use(self.key or key, _LeaderStore(self._folder, self._served))
        assert self.store and self.key
        self.store.set(_LEADER, codec.to_json(LeaderHeartbeat(self.key, self._steps)))

    def _look_for_leader(self) -> None:
        """An earlier run may have left a heartbeat, so only one that changes shows a leader."""
        text = self._read_heartbeat()
        if self._steps == 0:
            self._first_heartbeat = text
            if text is None:
                self.key = self.key or self._scheduler_key
        elif self._folder and text is not None and text != self._first_heartbeat:
            with suppress(ValueError, codec.Invalid):
                self._use(codec.from_json(LeaderHeartbeat, text).key, self._folder)

    def _read_heartbeat(self) -> str | None:
        with suppress(OSError):
            return self._folder.get([_LEADER]).get(_LEADER) if self._folder else None
        return None

    def _use(self, key: JobKey, store: Store) -> None:
        self.key, self._prefix = self.key or key, _prefix(key.job_id)
        self.store = store

    def final_key(self) -> JobKey:
        """Fix the job's key, whether or not the leader has been found."""
        self.key = self.key or self._scheduler_key or self._own_key
        return self.key

    def exchange(self, attempt: int) -> Exchange:
        def connect() -> Store:
            assert self.store
            return _PrefixedStore(self.store, self._prefix)

        return StoreExchange(connect, f"{attempt}.", lambda: self.store is not None)

    def listen(self, store_host: str) -> LeaderAddress:
        """Serve the leader's store over TCP, on loopback only if the group's store is there."""
        if not self._served.port:
            self._served.listen(store_host if launch.is_loopback(store_host) else "")
        return LeaderAddress(self.final_key(), self._served.port, self._served.token)

    def connect(self, leader: LeaderAddress, store_host: str) -> None:
        if not self.store:
            self._use(leader.key, RemoteStore(store_host, leader.port, leader.token))


def _digest(*parts: object) -> bytes:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()


def _prefix(job_id: str) -> str:
    return f"{job_id}.".replace("/", "_")


def _key_for(scheduler_id: str) -> JobKey:
    """Every task computes the same key from the scheduler's variables, without the leader."""
    restarts, outer = launch.number("SLURM_RESTART_COUNT"), outer_span()
    job_id = f"{scheduler_id}.r{restarts}" if restarts else scheduler_id
    if outer:
        return JobKey(job_id, outer.trace_id, outer.span_id)
    trace_id = _digest(job_id, os.environ.get("SLURM_JOB_START_TIME"))
    return JobKey(job_id, int.from_bytes(trace_id, "big"), 0)


class _LeaderStore:
    """The folder and the TCP store as one, since each task may be using either."""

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


class _PrefixedStore:
    def __init__(self, store: Store, prefix: str) -> None:
        self._store, self._prefix = store, prefix

    def set(self, key: str, text: str) -> None:
        self._store.set(self._prefix + key, text)

    def get(self, keys: Sequence[str]) -> dict[str, str]:
        found = self._store.get([self._prefix + key for key in keys])
        return {key.removeprefix(self._prefix): text for key, text in found.items()}


def _belongs_to(path: Path, job_ids: Collection[str]) -> bool:
    if path.name == _LEADER:
        return codec.from_json(LeaderHeartbeat, path.read_text()).key.job_id in job_ids
    return path.name.startswith(tuple(map(_prefix, job_ids)))


def remove_task_files(root: Path, removed: Collection[str], kept: Collection[str]) -> None:
    """Remove the rendezvous files of the `removed` jobs, and old ones of no `kept` job."""
    for folder in (root / TASKS).glob("*/"):
        for path in folder.glob("*"):
            with suppress(OSError, ValueError, codec.Invalid):
                is_abandoned = time.time() - path.stat().st_mtime > _ABANDONED_S
                if not _belongs_to(path, kept) and (is_abandoned or _belongs_to(path, removed)):
                    path.unlink()
        with suppress(OSError):
            folder.rmdir()
    with suppress(OSError):
        left = list((root / TASKS).iterdir())
        for path in left if all(map(is_our_gitignore, left)) else ():
            path.unlink()
        (root / TASKS).rmdir()
