"""A stand-in for NVIDIA's management library, under the real `pynvml`. It proves nothing of a GPU.

`FakeNvml(folder)` keeps the GPUs' state in a file. A process with that folder on its path gets
the real bindings, so their checks and exceptions are real, over `Library` in place of the C one.
"""

import ctypes
import json
import time
from functools import partial
from pathlib import Path

import pynvml

HEALTHY = {"UtilizationRates": 87, "PowerUsage": 312_500, "Temperature": 64, "ClockInfo": 1980}
HEALTHY |= {"MemoryInfo": [2**34, 2**36], "ClocksReasons": 0, "EccErrors": [5, 2], "xids": []}
_SHIM = """\
import runpy
exec(compile(open({real!r}).read(), {real!r}, "exec"))
nvmlLib = runpy.run_path({own!r})["Library"]({state!r})
"""


class FakeNvml:
    def __init__(self, folder, uuids=None):
        """Without `uuids`, it takes up a folder that another process has prepared."""
        self.folder, self._file = Path(folder), Path(folder, "gpus.json")
        if uuids is not None:
            self.folder.mkdir(exist_ok=True)
            shim = _SHIM.format(real=pynvml.__file__, own=__file__, state=str(self._file))
            (self.folder / "pynvml.py").write_text(shim)
            self._file.write_text(json.dumps([HEALTHY | {"uuid": each} for each in uuids]))

    def set(self, index, **state):
        """A reading can also be `hang`, or an error's name. `all` stands for every reading."""
        gpus = json.loads(self._file.read_text())
        gpus[index] |= state
        (new := self._file.with_suffix(".new")).write_text(json.dumps(gpus))
        new.replace(self._file)

    def is_listening(self, index):
        return (self.folder / f"listening{index}").exists()


class Refusal(Exception):
    pass


class Library:
    """An older driver's: it lacks `TemperatureV` and `CurrentClocksEventReasons`."""

    def __init__(self, state):
        self._file, self._is_open, self._sets = Path(state), False, []

    def __getattr__(self, name):
        method = object.__getattribute__(self, name.replace("nvmlDeviceGet", "get_") + "_")
        return partial(self._call, method)

    def _call(self, method, *arguments):
        if not self._is_open and method != self.nvmlInitWithFlags_:
            return pynvml.NVML_ERROR_UNINITIALIZED
        try:
            method(*(getattr(each, "_obj", each) for each in arguments))
        except Refusal as refusal:
            return getattr(pynvml, f"NVML_ERROR_{refusal}")
        return pynvml.NVML_SUCCESS

    def _gpus(self):
        return json.loads(self._file.read_text())

    def _get(self, handle, name):
        gpu = self._gpus()[_number(handle)]
        value = gpu.get("all") or gpu[name]
        if value == "hang":
            time.sleep(3600)
        if isinstance(value, str):
            raise Refusal(value)
        return value

    def nvmlInitWithFlags_(self, flags):
        self._is_open = True

    def get_HandleByUUID_(self, uuid, handle):
        uuids = [gpu["uuid"].encode() for gpu in self._gpus()]
        if uuid.value not in uuids:
            raise Refusal("NOT_FOUND")
        _point(handle, uuids.index(uuid.value))

    def get_Index_(self, handle, index):
        index.value = _number(handle)

    def get_UtilizationRates_(self, handle, rates):
        rates.gpu = self._get(handle, "UtilizationRates")

    def get_MemoryInfo_(self, handle, memory):
        memory.used, memory.total = self._get(handle, "MemoryInfo")

    def get_PowerUsage_(self, handle, power):
        power.value = self._get(handle, "PowerUsage")

    def get_Temperature_(self, handle, sensor, degrees):
        degrees.value = self._get(handle, "Temperature")

    def get_ClockInfo_(self, handle, clock, megahertz):
        megahertz.value = self._get(handle, "ClockInfo") * (clock.value == pynvml.NVML_CLOCK_SM)

    def get_CurrentClocksThrottleReasons_(self, handle, bits):
        bits.value = self._get(handle, "ClocksReasons")

    def get_TotalEccErrors_(self, handle, kind, counter, count):
        count.value = self._get(handle, "EccErrors")[kind.value]

    def nvmlEventSetCreate_(self, events):
        self._sets.append(own := {})
        _point(events, next(n for n, each in enumerate(self._sets) if each is own))

    def nvmlDeviceRegisterEvents_(self, handle, types, events):
        assert types.value == pynvml.nvmlEventTypeXidCriticalError
        seen = len(self._get(handle, "xids"))
        self._sets[_number(events)] |= {"gpu": _number(handle), "seen": seen}
        self._file.with_name(f"listening{_number(handle)}").touch()

    def nvmlEventSetWait_v2_(self, events, data, timeout_ms):
        own, end = self._sets[_number(events)], time.monotonic() + timeout_ms.value / 1000
        while not (new := self._gpus()[own["gpu"]]["xids"][own["seen"] :]):
            if time.monotonic() > end:
                raise Refusal("TIMEOUT")
            time.sleep(0.02)
        own["seen"] += 1
        data.eventType, data.eventData = pynvml.nvmlEventTypeXidCriticalError, new[0]


def _point(pointer, number):
    ctypes.c_void_p.from_buffer(pointer).value = number + 1


def _number(pointer):
    return ctypes.cast(pointer, ctypes.c_void_p).value - 1
