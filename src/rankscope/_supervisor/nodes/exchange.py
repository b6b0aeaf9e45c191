"""How the supervisors of one attempt hear of each other, and what they say."""

import json
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import asdict
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol

from rankscope._base.errors import describe, warn_once
from rankscope._base.system.threads import Condition, start_thread
from rankscope._diagnosis.evidence import Rank
from rankscope._diagnosis.finding import Finding
from rankscope._diagnosis.goodput import Training
from rankscope._diagnosis.verdict import Culprit, Verdict

VERSION = 3
_PATIENCE_S, _RECONNECT_AFTER_S = 5.0, 15.0


class Exchange(Protocol):
    """A place to leave JSON under a key. No call waits for more than a few seconds, or raises."""

    @property
    def connected(self) -> bool: ...

    def post(self, key: str, message: Any) -> None: ...

    def read(self, keys: Sequence[str]) -> dict[str, Any]:
        """The messages that exist."""

    def close(self) -> None: ...


class NoExchange:
    """For a job of one node, or one whose nodes cannot reach each other."""

    connected = False

    def post(self, key: str, message: Any) -> None:
        pass

    def read(self, keys: Sequence[str]) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        pass


class Table(Protocol):
    """Text by key. Its calls may block, or raise."""

    def set(self, key: str, text: str) -> None: ...

    def get(self, keys: Sequence[str]) -> dict[str, str]: ...


class TableExchange:
    """The table's calls run on a thread of their own.

    If its host drops off the network, they block for as long as TCP or NFS keeps trying.
    """

    def __init__(
        self, connect: Callable[[], Table], prefix: str, is_ready: Condition = lambda: True
    ) -> None:
        self._connect, self._prefix, self._is_ready = connect, prefix, is_ready
        self._calls: SimpleQueue[tuple[Callable[[Table], Any], Future[Any]] | None] = SimpleQueue()
        self._last: Future[Any] | None = None
        self._failed_at: float | None = None

    @property
    def connected(self) -> bool:
        is_free = self._last is None or self._last.done()
        return self._failed_at is None and is_free and self._is_ready()

    def post(self, key: str, message: Any) -> None:
        self._ask(lambda table: table.set(self._prefix + key, json.dumps(message)))

    def read(self, keys: Sequence[str]) -> dict[str, Any]:
        def fetch(table: Table) -> dict[str, Any]:
            found = table.get([self._prefix + key for key in keys])
            return {key.removeprefix(self._prefix): json.loads(text) for key, text in found.items()}

        return self._ask(fetch) or {}

    def close(self) -> None:
        self._calls.put(None)

    def _ask(self, call: Callable[[Table], Any]) -> Any:
        """The call's result, or None if there is none in time."""
        if not self._is_ready():
            return None
        if self._last is None:
            start_thread("exchange", self._run)
        elif not self._last.done():
            return None
        if self._failed_at is not None and time.monotonic() - self._failed_at < _RECONNECT_AFTER_S:
            return None
        result = self._last = Future()
        self._calls.put((call, result))
        return result.result() if wait([result], _PATIENCE_S).done else None

    def _run(self) -> None:
        table = None
        while task := self._calls.get():
            call, result = task
            try:
                table = self._connect() if table is None else table
                value, self._failed_at = call(table), None
            except Exception as error:
                is_network = isinstance(error, RuntimeError | OSError)
                if table is None and not is_network:
                    warn_once(f"cannot hear the other nodes ({describe(error)})", key="exchange")
                table, value, self._failed_at = None, None, time.monotonic()
            result.set_result(value)


class NodeStatus(NamedTuple):
    """What each node posts. Its size depends on the node's own ranks and on nothing else."""

    serial: int
    ranks: Sequence[Rank]
    stop_reason: str | None = None
    ended: bool = False

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"version": VERSION, "ranks": [r.to_json() for r in self.ranks]}

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "NodeStatus":
        ranks = [Rank.from_json(each) for each in fields["ranks"]]
        return NodeStatus(fields["serial"], ranks, fields["stop_reason"], fields["ended"])


class JobStatus(NamedTuple):
    """What the leader posts."""

    serial: int = 0
    usual_own_s: float | None = None
    stragglers: Sequence[int] = ()
    hung: Sequence[int] | None = None
    """The suspects, while the job is stalled."""
    verdict: Verdict | None = None
    wants_detail: bool = False
    """A stall is abnormal, and ranks that wait on a device should say for what."""
    failing: bool = False
    """On some node, a worker has failed."""
    nodes_heard: int = 0
    training: Training = Training()
    stalls: Sequence[tuple[float, float | None]] = ()
    findings: Sequence[tuple[str, str]] = ()
    """The kind and severity of each that is open."""

    def to_json(self) -> dict[str, Any]:
        verdict: Any = self.verdict and self.verdict._asdict() | {
            "findings": [asdict(each) | {"evidence": {}} for each in self.verdict.findings]
        }
        return self._asdict() | {"version": VERSION, "verdict": verdict}

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "JobStatus":
        found = JobStatus(*(fields[name] for name in JobStatus._fields))
        found = found._replace(training=Training(*found.training))
        if (given := fields["verdict"]) is None:
            return found
        culprit = given["culprit"] and Culprit(*given["culprit"])
        findings = [Finding(**each) for each in given["findings"]]
        return found._replace(verdict=Verdict(**given | {"culprit": culprit, "findings": findings}))
