"""The process that asks NVIDIA's driver about GPUs. It is run as a script.

A sick driver can hang a query beyond the reach of SIGKILL, so the supervisor makes none itself.
It sends a GPU's uuid, to have it read at once and from then on, and gets a `GpuReading` for each
reading and each Xid. If there is no driver, this process exits silently.
"""

import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rankscope._model import codec
from rankscope._model.codec import replace
from rankscope._model.parts.gpu import GpuReading

INTERVAL_S = 2.0
MESSAGE_BYTES = 4096
_XID_WAIT_MS = 1000


class GpuReader:
    """Each GPU has threads of its own, so that one that hangs need not hold up the others."""

    def __init__(self, nvml: Any, uuid: str, link: socket.socket) -> None:
        self._nvml, self._uuid, self._link = nvml, uuid, link
        self._is_lost = False
        self.wanted = threading.Event()
        threading.Thread(target=self._sample, daemon=True).start()

    def _send(self, reading: GpuReading) -> None:
        self._link.send(codec.to_json(reading).encode())

    def _ask(self, call: Callable[..., Any] | None, *arguments: Any) -> Any:
        """None if this GPU, driver or version of the bindings has no answer."""
        try:
            return call(*arguments) if call else None
        except self._nvml.NVMLError as error:
            self._is_lost |= error.value == self._nvml.NVML_ERROR_GPU_IS_LOST
            return None

    def _sample(self) -> None:
        nvml = self._nvml
        # torch gives the uuid without the prefix that tells a whole GPU from a part of one.
        for name in (f"GPU-{self._uuid}", f"MIG-{self._uuid}"):
            if handle := self._ask(nvml.nvmlDeviceGetHandleByUUID, name):
                break
        else:  # If the lookup met a lost GPU, that need not be this one.
            self._send(GpuReading(self._uuid, is_unknown=True))
            return
        events = self._ask(nvml.nvmlEventSetCreate)
        with suppress(nvml.NVMLError):
            if events:
                nvml.nvmlDeviceRegisterEvents(handle, nvml.nvmlEventTypeXidCriticalError, events)
                threading.Thread(target=self._listen, args=(events,), daemon=True).start()
        while True:
            self.wanted.clear()
            self._is_lost = False
            self._send(replace(self._read(handle), id=name, lost=self._is_lost))
            self.wanted.wait(INTERVAL_S)

    def _read(self, handle: Any) -> GpuReading:
        nvml = self._nvml

        def get(names: str, *arguments: Any) -> Any:
            """From the first of these queries that answers. Older drivers lack the newer names."""
            calls = (getattr(nvml, f"nvmlDeviceGet{name}", None) for name in names.split())
            answers = (self._ask(call, handle, *arguments) for call in calls)
            return next((each for each in answers if each is not None), None)

        def ecc_errors(kind: int) -> Any:
            return get("TotalEccErrors", kind, nvml.NVML_VOLATILE_ECC)

        memory = get("MemoryInfo")
        return GpuReading(
            self._uuid,
            index=get("Index"),
            busy_percent=getattr(get("UtilizationRates"), "gpu", None),
            memory_used=getattr(memory, "used", None),
            memory_total=getattr(memory, "total", None),
            milliwatts=get("PowerUsage"),
            celsius=get("TemperatureV Temperature", nvml.NVML_TEMPERATURE_GPU),
            megahertz=get("ClockInfo", nvml.NVML_CLOCK_SM),
            clock_events=get("CurrentClocksEventReasons CurrentClocksThrottleReasons"),
            corrected_errors=ecc_errors(nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
            uncorrected_errors=ecc_errors(nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
        )

    def _listen(self, events: Any) -> None:
        nvml = self._nvml
        while True:
            try:
                event = nvml.nvmlEventSetWait(events, _XID_WAIT_MS)
                self._send(GpuReading(self._uuid, xid=event.eventData))
            except nvml.NVMLError as error:
                if error.value != nvml.NVML_ERROR_TIMEOUT:
                    time.sleep(INTERVAL_S)


def main(link: socket.socket) -> None:
    """Once started, this thread stays out of the driver, and so sees the supervisor leave."""
    import pynvml

    pynvml.nvmlInit()
    devices: dict[str, GpuReader] = {}
    while uuid := link.recv(MESSAGE_BYTES).decode():
        if uuid in devices:
            devices[uuid].wanted.set()
        else:
            devices[uuid] = GpuReader(pynvml, uuid, link)


if __name__ == "__main__":
    try:
        main(socket.socket(fileno=int(sys.argv[1])))
    finally:
        os._exit(0)
