"""The state of the GPUs that the workers say they use, as telemetry and as evidence."""

import json
import socket
import subprocess
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from rankscope._base import names, status
from rankscope._base.errors import Guard
from rankscope._base.records import NO_SPAN, WARN, Attributes, Kind
from rankscope._base.system.helpers import start_helper
from rankscope._base.system.threads import Deadline, start_thread
from rankscope._diagnosis.evidence import Rank
from rankscope._diagnosis.xids import describe_xid
from rankscope._supervisor.clock import Clock
from rankscope._supervisor.gpus import nvml_process
from rankscope._telemetry import runtime

_WINDOW_S = 30.0
_MIN_READINGS = 3
_UNRESPONSIVE_S = 30.0
_LAST_READING_S = 0.5
# A broken GPU can repeat an Xid thousands of times a second.
_XID_REPEAT_S = 60.0
_MAX_MESSAGES = 1024

_GAUGES = {
    "busy_percent": (names.GPU_UTILIZATION, 0.01, "1"),
    "memory_used": (names.GPU_MEMORY, 1, "By"),
    "memory_total": (names.GPU_MEMORY_LIMIT, 1, "By"),
    "milliwatts": (names.GPU_POWER, 0.001, "W"),
    "celsius": (names.GPU_TEMPERATURE, 1, "Cel"),
    "megahertz": (names.GPU_CLOCK, 10**6, "Hz"),
}
# Bits of NVML's clock event reasons. The rest say that it is idle, or was set so on purpose.
_THROTTLES = {"thermal": 0x20 | 0x40, "power cap": 0x4, "power brake": 0x80, "hardware": 0x8}


def _throttles(bits: int) -> list[str]:
    if bits & (0x40 | 0x80):  # These say why the hardware slowed down.
        bits &= ~0x8
    return [reason for reason, mask in _THROTTLES.items() if bits & mask]


def _reap(process: "subprocess.Popen[bytes]") -> None:
    """On a thread of its own, since a process that is stuck in the driver never ends."""
    process.wait()


class Gpu:
    """One GPU during one attempt."""

    def __init__(self, uuid: str, attempt: int, clock: Clock) -> None:
        self.ranks: set[int] = set()
        self.readings = 0
        self.is_unknown = False
        self._id, self._attempt, self._clock = f"GPU-{uuid}", attempt, clock
        self._heard_at = clock.monotonic()
        self._facts: status.Gpu = {}
        self._throttled: deque[tuple[float, list[str]]] = deque()
        self._error_totals: dict[str, int] = {}
        self._xids: dict[int, float] = {}
        self._xids_told: dict[int, float] = {}

    def hear(self, message: dict[str, Any], in_use: bool) -> None:
        if "xid" in message:
            self._note_xid(message["xid"])
            return
        self.readings += 1
        self.is_unknown, self._heard_at = "unknown" in message, self._clock.monotonic()
        self._id = message.get("id", self._id)
        if message.get("lost"):
            self._facts["lost"] = True
        if "index" in message:
            self._facts["index"] = message["index"]
        for kind in ("corrected", "uncorrected"):
            if kind in message:
                self._note_errors(kind, message[kind])
        if in_use:  # What it reads once the workers have gone is not the job's.
            self._note_levels(message)

    def part(self) -> status.Gpu:
        now, part = self._clock.monotonic(), self._facts.copy()
        recent = [reasons for at, reasons in self._throttled if now - at <= _WINDOW_S]
        if len(recent) >= _MIN_READINGS:
            held = [r for r in _THROTTLES if sum(r in each for each in recent) > len(recent) / 2]
            part["throttled"] = held
        if self._xids:
            part["xids"] = list(self._xids.items())
        if now - self._heard_at > _UNRESPONSIVE_S and not self.is_unknown:
            part["unresponsive"] = True
        return part

    def _note_levels(self, reading: dict[str, Any]) -> None:
        for field, (name, factor, unit) in _GAUGES.items():
            if field in reading:
                self._record(name, "gauge", round(reading[field] * factor, 3), unit)
        if reading.get("memory_total"):
            share = reading["memory_used"] / reading["memory_total"]
            self._record(names.GPU_MEMORY_UTILIZATION, "gauge", share, "1")
        if "megahertz" in reading:
            self._facts["clock_hz"] = reading["megahertz"] * 10**6
        if "clock_events" in reading:
            reasons = _throttles(reading["clock_events"])
            self._throttled.append((self._heard_at, reasons))
            while self._heard_at - self._throttled[0][0] > _WINDOW_S:
                self._throttled.popleft()
            for reason in _THROTTLES:
                is_on = int(reason in reasons)
                self._record(names.GPU_THROTTLED, "gauge", is_on, "", {names.REASON: reason})

    def _note_errors(self, kind: str, total: int) -> None:
        """The driver counts from when it was loaded, and earlier errors are not this job's."""
        new = max(total - self._error_totals.get(kind, total), 0)
        self._error_totals[kind] = total
        self._record(names.GPU_ERRORS, "counter", new, "{error}", {names.ERROR_TYPE: kind})
        if new and kind == "uncorrected":
            self._facts["ecc_errors"] = self._facts.get("ecc_errors", 0) + new
            self._facts["ecc_error_at"] = self._clock.time()

    def _note_xid(self, xid: int) -> None:
        now = self._xids[xid] = self._clock.time()
        is_repeat = xid in self._xids_told and now - self._xids_told[xid] < _XID_REPEAT_S
        if is_repeat or not (pipeline := runtime.started()):
            return
        self._xids_told[xid] = now
        for labels in self._labels():
            body = f"the GPU of rank {labels[names.RANK]} reported {describe_xid(xid)}"
            facts = labels | {names.ATTEMPT: self._attempt, names.ERROR_TYPE: f"xid_{xid}"}
            span = pipeline.tracer.outer or NO_SPAN
            pipeline.send_event(names.GPU_XID, int(now * 1e9), WARN, body, facts, span)

    def _labels(self) -> Iterator[Attributes]:
        own = {names.HARDWARE_ID: self._id, names.HARDWARE_TYPE: "gpu"}
        return (own | {names.RANK: rank} for rank in sorted(self.ranks))

    def _record(
        self, name: str, kind: Kind, value: float, unit: str, more: Attributes | None = None
    ) -> None:
        if pipeline := runtime.started():
            for labels in self._labels():
                pipeline.registry.record(name, kind, value, labels | (more or {}), unit)


class Gpus:
    """It starts a process only once a worker has named a GPU, and no failure here goes further."""

    def __init__(self, attempt: int, clock: Clock) -> None:
        self._attempt, self._clock = attempt, clock
        self._gpus: dict[str, Gpu] = {}
        self._link: socket.socket | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed = False

    def complete(self, rank: Rank) -> Rank:
        """The rank, with what is known of its GPU."""
        if not (uuid := (rank.parts.get("gpu") or {}).get("uuid")):
            return rank
        if uuid not in self._gpus:
            self._gpus[uuid] = Gpu(uuid, self._attempt, self._clock)
            self._request(uuid)
        for each, gpu in self._gpus.items():
            gpu.ranks.add(rank.rank) if each == uuid else gpu.ranks.discard(rank.rank)
        return rank._replace(parts=rank.parts | {"gpu": {"uuid": uuid} | self._gpus[uuid].part()})

    def listen(self, in_use: bool = True) -> None:
        for _ in range(_MAX_MESSAGES):
            try:
                data = self._link.recv(nvml_process.MESSAGE_BYTES) if self._link else None
            except BlockingIOError:
                data = None
            except OSError:
                data = b""
            if data is None:
                return
            if not data:  # Its end says nothing about the GPUs.
                self._give_up()
                return
            with Guard("reading a GPU's state"):
                message = json.loads(data)
                self._gpus[message["uuid"]].hear(message, in_use)

    def finish(self, has_failed: bool) -> None:
        """The error that ended a worker may be newer than the last reading."""
        self.listen(in_use=False)
        awaited = [(gpu, gpu.readings) for gpu in self._gpus.values()] if has_failed else []
        for uuid in self._gpus if has_failed else ():
            self._request(uuid)

        def all_read() -> bool:
            self.listen(in_use=False)
            return all(gpu.is_unknown or gpu.readings > before for gpu, before in awaited)

        Deadline(_LAST_READING_S).wait(all_read)
        self.close()

    def close(self) -> None:
        link, process = self._link, self._process
        self._link, self._process, self._is_closed = None, None, True
        if link:
            link.close()
        if process:
            process.kill()
            start_thread("nvml", partial(_reap, process))

    def _give_up(self) -> None:
        self.close()
        for gpu in self._gpus.values():
            gpu.is_unknown = True

    def _request(self, uuid: str) -> None:
        if not (self._link or self._is_closed):
            with Guard("starting to watch the GPUs"):
                self._start()
        if not self._link:
            self._give_up()
            return
        with suppress(OSError):  # `listen` finds out.
            self._link.send(uuid.encode(), socket.MSG_NOSIGNAL)

    def _start(self) -> None:
        link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            arguments = [nvml_process.__file__, str(theirs.fileno())]
            self._process = start_helper(arguments, [theirs.fileno()])
        link.setblocking(False)
        self._link = link
