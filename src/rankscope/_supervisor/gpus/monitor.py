"""The state of the GPUs that the workers say they use, as telemetry and as evidence."""

import socket
import subprocess
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from rankscope._base import names
from rankscope._base.errors import Guard
from rankscope._base.records import NO_SPAN, WARN, Attributes, Kind
from rankscope._base.system.helpers import start_helper
from rankscope._base.system.threads import Deadline, start_thread
from rankscope._diagnosis.xids import describe_xid
from rankscope._model import codec
from rankscope._model.codec import replace
from rankscope._model.evidence import Rank
from rankscope._model.parts.gpu import Gpu, GpuReading, XidReport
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

# Bits of NVML's clock event reasons. The rest say that it is idle, or was set so on purpose.
_THROTTLES = {"thermal": 0x20 | 0x40, "power cap": 0x4, "power brake": 0x80, "hardware": 0x8}


def _throttles(bits: int) -> list[str]:
    if bits & (0x40 | 0x80):  # These say why the hardware slowed down.
        bits &= ~0x8
    return [reason for reason, mask in _THROTTLES.items() if bits & mask]


def _reap(process: "subprocess.Popen[bytes]") -> None:
    """On a thread of its own, since a process that is stuck in the driver never ends."""
    process.wait()


class GpuHistory:
    """One GPU during one attempt."""

    def __init__(self, uuid: str, attempt: int, clock: Clock) -> None:
        self.ranks: set[int] = set()
        self.readings = 0
        self.is_unknown = False
        self._id, self._attempt, self._clock = f"GPU-{uuid}", attempt, clock
        self._heard_at = clock.monotonic()
        self._facts = Gpu(uuid)
        self._throttled: deque[tuple[float, list[str]]] = deque()
        self._error_totals: dict[str, int] = {}
        self._xids: dict[int, float] = {}
        self._xids_told: dict[int, float] = {}

    def hear(self, reading: GpuReading, in_use: bool) -> None:
        if reading.xid is not None:
            self._note_xid(reading.xid)
            return
        self.readings += 1
        self.is_unknown, self._heard_at = reading.is_unknown, self._clock.monotonic()
        self._id = reading.id or self._id
        self._facts.lost |= reading.lost
        if reading.index is not None:
            self._facts.index = reading.index
        if reading.corrected_errors is not None:
            self._note_errors("corrected", reading.corrected_errors)
        if reading.uncorrected_errors is not None:
            self._note_errors("uncorrected", reading.uncorrected_errors)
        if in_use:  # Once the workers have gone, the levels are not the job's.
            self._note_levels(reading)

    def part(self) -> Gpu:
        now = self._clock.monotonic()
        recent = [reasons for at, reasons in self._throttled if now - at <= _WINDOW_S]
        held = [r for r in _THROTTLES if sum(r in each for each in recent) > len(recent) / 2]
        return replace(
            self._facts,
            throttled=held if len(recent) >= _MIN_READINGS else [],
            xids=[XidReport(*each) for each in self._xids.items()],
            unresponsive=now - self._heard_at > _UNRESPONSIVE_S and not self.is_unknown,
        )

    def _note_levels(self, reading: GpuReading) -> None:
        for name, value, factor, unit in (
            (names.GPU_UTILIZATION, reading.busy_percent, 0.01, "1"),
            (names.GPU_MEMORY, reading.memory_used, 1, "By"),
            (names.GPU_MEMORY_LIMIT, reading.memory_total, 1, "By"),
            (names.GPU_POWER, reading.milliwatts, 0.001, "W"),
            (names.GPU_TEMPERATURE, reading.celsius, 1, "Cel"),
            (names.GPU_CLOCK, reading.megahertz, 10**6, "Hz"),
        ):
            if value is not None:
                self._record(name, "gauge", round(value * factor, 3), unit)
        if reading.memory_total and reading.memory_used is not None:
            share = reading.memory_used / reading.memory_total
            self._record(names.GPU_MEMORY_UTILIZATION, "gauge", share, "1")
        if reading.megahertz is not None:
            self._facts.clock_hz = reading.megahertz * 10**6
        if reading.clock_events is not None:
            reasons = _throttles(reading.clock_events)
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
            self._facts.ecc_errors += new
            self._facts.ecc_error_at = self._clock.time()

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


class GpuMonitor:
    """It starts a process only once a worker has named a GPU, and no failure here goes further."""

    def __init__(self, attempt: int, clock: Clock) -> None:
        self._attempt, self._clock = attempt, clock
        self._gpus: dict[str, GpuHistory] = {}
        self._link: socket.socket | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed = False

    def complete(self, rank: Rank) -> Rank:
        """The rank, with what is known of its GPU."""
        if not (part := rank.part(Gpu)):
            return rank
        uuid = part.uuid
        if uuid not in self._gpus:
            self._gpus[uuid] = GpuHistory(uuid, self._attempt, self._clock)
            self._request(uuid)
        for each, gpu in self._gpus.items():
            gpu.ranks.add(rank.rank) if each == uuid else gpu.ranks.discard(rank.rank)
        return replace(rank, parts=rank.parts.updated(self._gpus[uuid].part()))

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
            if not data:  # The NVML process has died, which says nothing about the GPUs.
                self._give_up()
                return
            with Guard("reading a GPU's state"):
                reading = codec.from_json(GpuReading, data)
                self._gpus[reading.uuid].hear(reading, in_use)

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
        with suppress(OSError):  # `listen` notices a closed link.
            self._link.send(uuid.encode(), socket.MSG_NOSIGNAL)

    def _start(self) -> None:
        link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            arguments = [nvml_process.__file__, str(theirs.fileno())]
            self._process = start_helper(arguments, [theirs.fileno()])
        link.setblocking(False)
        self._link = link
