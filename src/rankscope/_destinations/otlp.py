"""OTLP straight from memory, for a process with no journal."""

from typing import Any

from rankscope._core.faults import count_dropped
from rankscope._core.identity import Identity
from rankscope._core.records import Encoded, Signal
from rankscope._core.settings import Settings, otlp_targets
from rankscope._core.waiting import Bell, Condition
from rankscope._destinations.base import Queued
from rankscope._otlp.courier import Courier, Parcel
from rankscope._otlp.encoding import Encoder


class Otlp(Queued):
    def __init__(self, settings: Settings, identity: Identity) -> None:
        self._encoder = Encoder(identity)
        self._couriers = {
            signal: Courier(target) for signal, target in otlp_targets(settings).items()
        }
        self._bells = {signal: Bell() for signal in self._couriers}
        self._closed = False
        super().__init__("otlp", self._couriers)

    def send_encoded(self, signal: Signal, request: Encoded) -> None:
        if signal in self.outboxes:
            self.outboxes[signal].put(request)

    def deliver(self, signal: Signal, batch: list[Any]) -> None:
        courier, outbox = self._couriers[signal], self.outboxes[signal]
        requests = [item for item in batch if isinstance(item, Encoded)]
        plain = [item for item in batch if not isinstance(item, Encoded)]
        for payload, count in requests + self._encoder.encode(signal, plain, outbox.pace):
            parcel = Parcel(payload, count)
            while not self._closed:
                if wait := courier.pause():
                    self._bells[signal].wait(wait)
                elif courier.deliver(parcel):
                    break
                elif courier.locked_out:  # With no journal to keep it in, waiting gains nothing.
                    count_dropped(signal, "refused", parcel.remaining)
                    courier.hurry()
                    break

    def drain(self) -> Condition:
        for signal, courier in self._couriers.items():
            courier.hurry()
            self._bells[signal].ring()
        return super().drain()

    def end(self, signal: Signal) -> None:
        self._couriers[signal].close()

    def close(self) -> None:
        self._closed = True
        self.drain()
        super().close()
