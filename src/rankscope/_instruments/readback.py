"""Reading a GPU tensor's value without waiting: it is copied to pinned memory, and read later."""

import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from rankscope._base.errors import count_dropped, on_own_thread, reraise_signal
from rankscope._base.state import process
from rankscope._base.system.threads import Condition, Deadline
from rankscope._instruments import accelerator
from rankscope._instruments.device_events import DeviceEvent, EventPool
from rankscope._telemetry.state import running

# CUDA queues about a thousand launches before it makes the host wait, and each copy is one.
SLOTS = 2048
_SLOT_BYTES = 8
_LAST_WAIT_S = 1.0


def local_value(tensor: Any) -> Any:
    """A DTensor's shard on this rank, since asking for its whole value could start a collective."""
    return getattr(tensor, "_local_tensor", tensor)


class _Pending(NamedTuple):
    deliver: Callable[[Any], None]
    value: Any
    event: DeviceEvent | None = None
    slot: int = 0


class Readback:
    """Delivers values in order, on the job's threads. A flush drains it as one of its sources."""

    def __init__(self) -> None:
        self.progress = 0
        self.pending: deque[_Pending] = deque()
        self._events = EventPool(SLOTS)
        self._free = list(range(SLOTS))
        self._buffer: Any = None
        self._views: dict[tuple[int, Any], Any] = {}
        self._collecting = threading.Lock()

    def read_later(self, tensor: Any, deliver: Callable[[Any], None]) -> str | None:
        """Start the copy. Returns None, or the reason why the value has to be dropped."""
        if not accelerator.is_initialized():  # A fork has inherited the tensor.
            return "device_unavailable"
        if accelerator.is_capturing():
            return "graph_capture"
        self.collect()
        try:
            slot = self._free.pop()
        except IndexError:
            return "device_behind"
        event = None
        try:
            view = self._view(slot, tensor.dtype)
            value = tensor.detach()
            view.copy_(value.reshape(()) if value.ndim else value, non_blocking=True)
            event = self._events.record(tensor.get_device())
        except RuntimeError as error:  # The job must find a fault on the device for itself.
            reraise_signal(error)
        if event is None:  # The slot is not used again, as a copy may yet arrive in it.
            return "device_unavailable"
        self.pending.append(_Pending(deliver, view, event, slot))
        if self not in process.sources:
            process.sources.append(self)
        return None

    def deliver_in_turn(self, value: Any, deliver: Callable[[Any], None]) -> None:
        """Deliver a value from the host, after the device's values that came before it."""
        self.collect()
        if not self.pending:
            deliver(value)
        elif len(self.pending) < 2 * SLOTS:
            self.pending.append(_Pending(deliver, value))
        else:
            count_dropped("metrics", "device_behind")

    def collect(self) -> bool:
        """Deliver what has arrived. True if nothing is left that this thread could wait for."""
        if not self.pending or on_own_thread() or not accelerator.is_initialized():
            return True
        if not self._collecting.acquire(blocking=False):
            return False
        try:
            while self.pending:
                deliver, value, event, slot = self.pending[0]
                if event and not self._events.is_done(event):
                    return self._events.has_failed
                self.pending.popleft()
                self.progress += 1
                if event:
                    value = value.item()
                    self._events.release(event)
                    self._free.append(slot)
                deliver(value)
            return True
        finally:
            self._collecting.release()

    def _view(self, slot: int, dtype: Any) -> Any:
        """A view of the slot with the tensor's dtype, so that the copy needs no kernel."""
        if (slot, dtype) not in self._views:
            torch = sys.modules["torch"]
            with torch.inference_mode(False):  # Inference tensors are read-only outside that mode.
                if self._buffer is None:
                    self._buffer = accelerator.pinned_bytes((SLOTS, _SLOT_BYTES))
                self._views[slot, dtype] = self._buffer[slot].view(dtype)[0]
        return self._views[slot, dtype]

    def drain(self) -> Condition:
        """A flush has collected the metrics already, so flush again once the values arrive."""
        is_owed = bool(self.pending) and not on_own_thread()

        def is_drained() -> bool:
            nonlocal is_owed
            if is_owed and self.collect():
                is_owed = False
                if (pipeline := running.pipeline) and not self.pending:
                    pipeline.flush(Deadline(_LAST_WAIT_S))
            return not is_owed

        return is_drained

    def finish(self) -> None:
        """Wait briefly for the last values at exit. A stuck device must not hold the process up."""
        Deadline(_LAST_WAIT_S).wait(self.collect)
        self.abandon()

    def abandon(self) -> None:
        reason = "device_unavailable" if self._events.has_failed else "device_behind"
        count_dropped("metrics", reason, len(self.pending))
        self.pending.clear()
        if self in process.sources:
            process.sources.remove(self)


readback = Readback()
