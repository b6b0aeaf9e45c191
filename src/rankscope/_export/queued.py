"""Queues and threads that keep a slow destination from blocking the job."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rankscope._base.errors import contain, count_dropped
from rankscope._base.records import (
    SIGNALS,
    Attributes,
    Encoded,
    Lines,
    Log,
    Signal,
    Snapshot,
    Span,
    count_items,
)
from rankscope._base.system.threads import Completion, Condition, Pacer, Wakeup, start_thread
from rankscope._export.destination import Destination

Item = Log | Lines | Span | Snapshot | Encoded

QUEUE_BYTES: dict[Signal, int] = {"logs": 32 * 2**20, "traces": 32 * 2**20, "metrics": 4 * 2**20}
_BATCH_BYTES = 768 * 2**10
_LINGER_S = 0.2


def _size(value: Any) -> int:
    if isinstance(value, str):
        return len(value) + 50
    if isinstance(value, dict):
        return sum(len(key) + _size(item) for key, item in value.items())
    return sum(map(_size, value)) if isinstance(value, list) else 30


def _estimate_bytes(item: Item) -> int:
    """Estimate the bytes that an item takes, in memory or on the wire."""
    if isinstance(item, Log):
        return 150 + len(item.body) + _size(item.attributes)
    if isinstance(item, Lines):
        return sum(map(len, item.bodies)) + 100 * len(item.bodies)
    if isinstance(item, Encoded):
        return len(item.payload)
    if isinstance(item, Snapshot):
        return 500 * len(item.points)
    groups: list[Attributes] = [item.attributes, *(event.attributes for event in item.events)]
    return 200 + _size(groups)


class ExportQueue:
    """A bounded queue with a thread that empties it.

    When it is full, the oldest items are dropped.
    """

    def __init__(
        self,
        name: str,
        signal: Signal,
        deliver: Callable[[list[Any]], None],
        end: Callable[[], None],
    ) -> None:
        self.progress = 0
        self.pace = Pacer()
        self._name, self._signal, self._deliver, self._end = name, signal, deliver, end
        self._items: deque[tuple[Item, int]] = deque()
        self._requests: deque[tuple[Completion, int]] = deque()
        self._in_flight: list[Item] = []
        self._bytes = self._put = self._taken = 0
        self._arrival, self._hurry = Wakeup(), Wakeup()
        self._closed = False
        start_thread(f"{name}-{signal}", self._run)

    def put(self, item: Item) -> None:
        weight = _estimate_bytes(item)
        self._items.append((item, weight))
        self._put += 1
        self._bytes += weight
        if self._bytes > _BATCH_BYTES:
            self.pace.hurried = True
            self._hurry.set()
            while self._bytes > QUEUE_BYTES[self._signal] and len(self._items) > 1:
                for oldest in self._take(1):
                    count_dropped(self._signal, "queue_full", count_items(oldest))
        self._arrival.set()

    def congested(self) -> bool:
        return self._bytes > QUEUE_BYTES[self._signal] // 8

    def drain(self) -> Condition:
        request = Completion()
        self._requests.append((request, self._put))
        self.pace.hurried = True
        self._hurry.set()
        self._arrival.set()
        return request

    def abandon(self) -> None:
        stranded, self._in_flight = self._in_flight, []
        while self._items:
            stranded = stranded + self._take(_BATCH_BYTES)
        count_dropped(self._signal, "shutdown", sum(map(count_items, stranded)))

    def close(self) -> None:
        self._closed = True
        self.drain()

    def _take(self, limit: int) -> list[Item]:
        batch, weight = [], 0
        try:
            while weight < limit:
                item, size = self._items.popleft()
                self._taken += 1
                self._bytes -= size
                weight += size
                batch.append(item)
        except IndexError:
            pass
        return batch

    def _run(self) -> None:
        while not self._closed:
            self._arrival.wait()
            self._hurry.wait(_LINGER_S)
            while self._items or self._requests:
                # Metrics go one snapshot at a time, so that a backend that refuses an old snapshot
                # still gets the new ones.
                batch = self._in_flight = self._take(
                    1 if self._signal == "metrics" else _BATCH_BYTES
                )
                if batch:
                    self._hand_over(batch)
                self._in_flight = []
                while self._requests and (self._requests[0][1] <= self._taken or not self._items):
                    self._requests.popleft()[0].done = True
            self.pace.hurried = False
        try:
            self._end()
        except Exception as error:
            contain(f"closing destination {self._name!r}", error)

    def _hand_over(self, batch: list[Item]) -> None:
        try:
            self._deliver(batch)
            self.progress += 1
        except Exception as error:
            contain(f"exporting {self._signal} to {self._name!r}", error)
            count_dropped(self._signal, "export_failed", sum(map(count_items, self._in_flight)))


class Queued(Destination):
    """A destination that may block. Each signal has its own queue, so none delays another."""

    def __init__(self, name: str, signals: Iterable[Signal] = SIGNALS) -> None:
        self.queues = {signal: self._queue(name, signal) for signal in signals}

    def _queue(self, name: str, signal: Signal) -> ExportQueue:
        return ExportQueue(
            name, signal, lambda batch: self.deliver(signal, batch), lambda: self.end(signal)
        )

    def deliver(self, signal: Signal, batch: list[Any]) -> None:
        """Deliver a batch, on the signal's thread. If this raises, the batch counts as dropped."""
        raise NotImplementedError

    def end(self, signal: Signal) -> None:
        """Clean up after the last batch, on the signal's thread."""

    @property
    def progress(self) -> int:
        return sum(queue.progress for queue in self.queues.values())

    def send_log(self, item: Log | Lines) -> None:
        if queue := self.queues.get("logs"):
            queue.put(item)

    def send_spans(self, spans: Sequence[Span]) -> None:
        if queue := self.queues.get("traces"):
            for span in spans:
                queue.put(span)

    def send_metrics(self, snapshot: Snapshot, interim: bool, pace: Callable[[], None]) -> None:
        if not interim and (queue := self.queues.get("metrics")):
            queue.put(snapshot)

    def congested(self) -> bool:
        return "logs" in self.queues and self.queues["logs"].congested()

    def drain(self) -> Condition:
        requests = [queue.drain() for queue in self.queues.values()]
        return lambda: all(done() for done in requests)

    def abandon(self) -> None:
        for queue in self.queues.values():
            queue.abandon()

    def close(self) -> None:
        for queue in self.queues.values():
            queue.close()
