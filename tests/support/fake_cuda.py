"""A strict stand-in for CUDA, put behind `accelerator`. It proves nothing about a GPU.

    with FakeCuda() as gpu:  # In a job's script: gpu = FakeCuda(real_time=True).install()
        gpu.start()          # As the job's first use of CUDA would
        gpu.launch(0.02)     # A kernel of 20 ms
        loss = gpu.tensor(1.5)
        gpu.advance(0.02)    # Or gpu.drain(), which is the job's own synchronize

Each device has one stream. Whatever would wait for a device, start CUDA, make a context, disturb
a capture or call the driver from one of rankscope's threads raises `Violation`. That is no
`Exception`, so no guard hides it, and it is also kept in `violations` and printed.
"""

import os
import sys
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from rankscope._instruments import accelerator

TOTAL_MEMORY = 16 * 2**30
_gpu = None
_pinned = {}  # By address. Like events, it outlasts one stand-in.
_copy, _empty = torch.Tensor.copy_, torch.empty


class Violation(BaseException):
    pass


def _forbidden(what):
    return lambda *args, **kwargs: _gpu.violate(f"{what} waits for the device")


def _index(device):
    if device is None:
        return _gpu.current_device()
    return device if isinstance(device, int) else torch.device(device).index or 0


class DeviceTensor(torch.Tensor):
    """What is computed from one is one too. Methods, since `backward` turns torch functions off."""

    is_cuda, is_cpu = True, False
    item, tolist, cpu, numpy = map(_forbidden, ("item()", "tolist()", "cpu()", "numpy()"))
    __float__, __int__, __bool__ = map(_forbidden, ("float()", "int()", "bool()"))

    @property
    def device(self):
        # torch's own Python code would go on to make tensors there.
        inside_torch = sys._getframe(1).f_globals["__name__"].startswith("torch.")
        return torch.device("cpu") if inside_torch else torch.device("cuda", self.get_device())

    def get_device(self):
        return _gpu.home

    def detach(self):
        return super().detach().as_subclass(DeviceTensor)

    def __repr__(self):
        return f"DeviceTensor of shape {tuple(self.shape)}"


class Stream(SimpleNamespace):
    synchronize = _forbidden("Stream.synchronize()")


class Event:
    synchronize = _forbidden("Event.synchronize()")

    def __init__(self, enable_timing=False):
        self.enable_timing, self.device, self.at = enable_timing, None, None
        _gpu.events_made += 1

    def record(self, stream=None):
        device = (stream or _gpu.current_stream()).device
        _gpu.call("Event.record()", device.index)
        if self.device not in (None, device):
            raise RuntimeError(f"Event device {self.device} does not match recording stream's")
        self.device, self.at = device, _gpu.launch(0, device.index)

    def query(self):
        if self.at is None:
            return True
        _gpu.call("Event.query()", self.device.index)
        return self.at <= _gpu.settle()

    def elapsed_time(self, end):
        if not (self.enable_timing and end.enable_timing):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self.at is None or end.at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if not (self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        if self.device != end.device:
            raise RuntimeError("CUDA error: invalid resource handle")
        return (end.at - self.at) * 1000


class CUDAGraph:
    def capture_begin(self):
        _gpu.capturing_thread = threading.get_ident()

    def capture_end(self):
        _gpu.capturing_thread = None

    def replay(self):
        pass


class FakeCuda:
    def __init__(self, devices=1, real_time=False):
        """The clock moves only by `advance` and `drain`, unless it is `real_time`."""
        self.uuids = [uuid.UUID(int=0xABC0 + index) for index in range(devices)]
        self.violations, self.contexts = [], set()
        self.events_made = self.home = 0
        self.allocated = self.retries = self._peak = 0
        """The allocator's counters on the home device, which a test or a job sets."""
        self.capturing_thread = self.fault = self._started_in = None
        self._real_time, self._now = real_time, 0.0
        self._busy_until = [0.0] * devices
        self._copies = []
        self._thread, self._patches = threading.local(), ExitStack()

    # What a test or a job does

    def install(self):
        global _gpu
        _gpu = self
        self.backend = SimpleNamespace(
            is_initialized=self.is_initialized,
            device_count=lambda: len(self.uuids),
            current_device=self.current_device,
            current_stream=self.current_stream,
            get_device_properties=self._properties,
            is_current_stream_capturing=lambda: self.capturing_thread == threading.get_ident(),
            synchronize=_forbidden("synchronize()"),
            memory_stats_as_nested_dict=self._memory_stats,
            Event=Event,
            CUDAGraph=CUDAGraph,
        )
        native = {"_cuda_hasPrimaryContext": self._has_context, "_cuda_setDevice": self.start}
        for patch in (
            mock.patch.object(accelerator, "_backend", lambda: self.backend),
            mock.patch.multiple(torch._C, create=True, **native),
            mock.patch.object(torch, "empty", self._empty),
            mock.patch.object(torch.Tensor, "copy_", lambda *a, **k: self._copy(*a, **k)),
            mock.patch.object(accelerator.usage, "device", None),
        ):
            self._patches.enter_context(patch)
        return self

    __enter__ = install

    def __exit__(self, *exc_info):
        self.drain()
        self._patches.close()
        assert not self.violations, self.violations

    def start(self, device=0, select=True):
        """Use a device, where tensors then live. `torch.cuda.set_device` comes here too."""
        self._started_in, self.home = os.getpid(), device
        self.contexts.add(device)
        if select:
            self._thread.device = device

    def tensor(self, value, **options):
        """`value` on the device. A tensor keeps its graph, so `backward` works on the result."""
        self._require_start()
        plain = value if isinstance(value, torch.Tensor) else torch.tensor(value, **options)
        return plain.as_subclass(DeviceTensor)

    def launch(self, seconds, device=None):
        """Queue a kernel, and return when it will end."""
        device = self.home if device is None else device
        self._busy_until[device] = max(self._busy_until[device], self.now()) + seconds
        return self._busy_until[device]

    def now(self):
        return time.perf_counter() if self._real_time else self._now

    def advance(self, seconds):
        if self._real_time:
            time.sleep(seconds)
        self._now += seconds
        self.settle()

    def drain(self):
        while (left := max(self._busy_until) - self.now()) > 0:
            self.advance(max(left, 1e-9))
        self.settle()

    @contextmanager
    def capture(self):
        graph = CUDAGraph()
        graph.capture_begin()
        try:
            yield graph
        finally:
            graph.capture_end()

    def fail(self, message="device-side assert triggered"):
        """From now on every call raises, as after a fault in a kernel."""
        self.fault = f"CUDA error: {message}"

    # What torch would do

    def violate(self, what):
        self.violations.append(what)
        print(f"CUDA VIOLATION: {what}", file=sys.stderr, flush=True)
        raise Violation(what)

    def call(self, what, device):
        """The checks on any call that reaches the driver."""
        self._require_start()
        self._require_job_thread(what)
        if self.capturing_thread is not None:
            self.violate(f"{what} during a capture")
        if device not in self.contexts:
            self.violate(f"{what} makes a context on device {device}")
        if self.fault:
            raise RuntimeError(self.fault)

    def settle(self):
        """Carry out the copies that the device has reached, and return the time."""
        now = self.now()
        for copy in [each for each in self._copies if each[0] <= now]:
            _copy(*copy[1:])
        self._copies = [each for each in self._copies if each[0] > now]
        return now

    def is_initialized(self):
        return self._started_in == os.getpid()

    def current_device(self):
        self._require_start()
        return getattr(self._thread, "device", 0)

    def current_stream(self, device=None):
        self._require_start()
        return Stream(device=torch.device("cuda", _index(device)))

    def _require_start(self):
        if not self.is_initialized():
            self.violate("CUDA is initialised lazily" + " in a fork" * bool(self._started_in))

    def _require_job_thread(self, what):
        if threading.current_thread().name.startswith("rankscope-"):
            self.violate(f"{what} on {threading.current_thread().name}")

    def _has_context(self, device):
        self._require_job_thread("asking for a context")
        return device in self.contexts

    def _properties(self, device=None):
        self._require_start()
        return SimpleNamespace(
            uuid=self.uuids[_index(device)], name="Stand-in", total_memory=TOTAL_MEMORY
        )

    def _memory_stats(self, device):
        self._require_start()
        self._require_job_thread("taking the allocator's lock")
        if self.capturing_thread is not None:
            self.violate("reading the allocator during a capture")
        self._peak = max(self._peak, self.allocated)
        used, peak = (self.allocated, self._peak) if device == self.home else (0, 0)
        return {
            "allocated_bytes": {"all": {"current": used, "peak": peak}},
            "reserved_bytes": {"all": {"current": peak, "peak": peak}},
            "num_alloc_retries": self.retries,
            "num_ooms": 0,
        }

    def _empty(self, *args, pin_memory=False, **options):
        tensor = _empty(*args, **options)
        if pin_memory:
            self.call("pinning memory", self.home)
            _pinned[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    def _copy(self, target, source, non_blocking=False):
        if not isinstance(source, DeviceTensor) or isinstance(target, DeviceTensor):
            return _copy(target, source, non_blocking)
        self.call("a copy to the host", self.home)
        pinned = target.untyped_storage().data_ptr() in _pinned
        if not (non_blocking and pinned):
            self.violate("a copy that blocks, or goes to pageable memory, waits for the device")
        if source.requires_grad and torch.is_grad_enabled():
            self.violate("a copy keeps the graph alive")
        value = source.as_subclass(torch.Tensor).detach().clone()
        _copy(target.clone(), value)  # Raises now, if the shapes do not fit.
        self._copies.append((self.launch(0), target, value))
        return target
