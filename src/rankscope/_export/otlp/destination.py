"""The `otlp` destination of a process that has no journal. It sends from memory."""

from typing import Any

from rankscope._base.errors import count_dropped
from rankscope._base.job.identity import Identity
from rankscope._base.records import Encoded, Signal
from rankscope._base.settings import Settings
from rankscope._base.system.threads import Condition, Wakeup
from rankscope._export.otlp.encoding import Encoder
from rankscope._export.otlp.sender import PendingRequest, Sender
from rankscope._export.otlp.targets import otlp_targets
from rankscope._export.queued import Queued


class Otlp(Queued):
    def __init__(self, settings: Settings, identity: Identity) -> None:
        self._encoder = Encoder(identity)
        self._senders = {
            signal: Sender(target) for signal, target in otlp_targets(settings).items()
        }
        self._wakeups = {signal: Wakeup() for signal in self._senders}
        self._closed = False
        super().__init__("otlp", self._senders)

    def send_encoded(self, signal: Signal, request: Encoded) -> None:
        if signal in self.queues:
            self.queues[signal].put(request)

    def deliver(self, signal: Signal, batch: list[Any]) -> None:
        sender, queue = self._senders[signal], self.queues[signal]
        requests = [item for item in batch if isinstance(item, Encoded)]
        plain = [item for item in batch if not isinstance(item, Encoded)]
        for payload, count in requests + self._encoder.encode(signal, plain, queue.pace):
            request = PendingRequest(payload, count)
            while not self._closed:
                if wait := sender.pause():
                    self._wakeups[signal].wait(wait)
                elif sender.deliver(request):
                    break
                # Without a journal, the data cannot be kept until the user fixes the settings.
                elif sender.locked_out:
                    count_dropped(signal, "refused", request.remaining)
                    sender.hurry()
                    break

    def drain(self) -> Condition:
        for signal, sender in self._senders.items():
            sender.hurry()
            self._wakeups[signal].set()
        return super().drain()

    def end(self, signal: Signal) -> None:
        self._senders[signal].close()

    def close(self) -> None:
        self._closed = True
        self.drain()
        super().close()
