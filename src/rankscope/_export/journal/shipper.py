"""Sending a journal directory to a collector, and remembering what was acknowledged."""

import contextlib
import functools
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence

from rankscope._base.errors import Guard, count_dropped, warn_once
from rankscope._base.records import Signal
from rankscope._base.system.threads import Completion, Condition, Wakeup, start_thread
from rankscope._export.journal import frames, layout, reader, retention
from rankscope._export.journal.frames import Frame, NewerFormat
from rankscope._export.journal.layout import Category, Cursor, Segment
from rankscope._export.otlp.encoding import MAX_REQUEST_BYTES
from rankscope._export.otlp.sender import PendingRequest, Sender
from rankscope._export.otlp.targets import Target

_POLL_S = 1.0
# Prometheus drops a whole request if one sample is too old, so a request spans at most this.
_METRICS_WINDOW_NS = 60 * 10**9
# A full segment counts as finished only after this long, since a thread that was writing as it
# filled up may still add one frame.
_SETTLE_S = 30.0
_REQUESTS_PER_TURN = 8
_ORDER = {category: position for position, category in enumerate(Category)}


def _is_live(frame: Frame) -> bool:
    return time.time_ns() - frame.time_ns < _METRICS_WINDOW_NS


def _fits(batch: Sequence[Frame], frame: Frame, signal: Signal) -> bool:
    """Return whether a frame can go into the same request as the frames before it."""
    first = batch[0]
    if frame.end - first.start > MAX_REQUEST_BYTES:
        return False
    near = abs(frame.time_ns - first.time_ns) < _METRICS_WINDOW_NS
    return signal != "metrics" or (near and _is_live(frame) == _is_live(first))


class Shipper:
    def __init__(
        self,
        directory: str,
        targets: Mapping[Signal, Target],
        on_sent: Callable[[int, int], None] | None = None,
        serves: Callable[[str], bool] = lambda writer: True,
        streams: Callable[[], dict[layout.Stream, list[Segment]]] | None = None,
    ) -> None:
        """`on_sent` is called with the bytes and items of each finished request.

        Only writers for which `serves` is true are shipped. `streams` replaces listing the
        directory.
        """
        self.directory = directory
        self.senders = {signal: Sender(target) for signal, target in targets.items()}
        self.sent = 0
        self.acknowledged: dict[str, int] = {}
        self._on_sent = on_sent
        self._serves = serves
        self._streams = streams
        self._finished: set[Segment] = set()
        self._finished_writers: set[str] = set()
        self._pending: dict[Signal, tuple[str, int, PendingRequest]] = {}
        self._cursor_file: int | None = None

    def ship(self) -> set[Signal]:
        """Send some of every stream. Return the signals that still have something unsent."""
        try:
            found = self._list()
        except (FileNotFoundError, NotADirectoryError):
            return set()
        behind: set[Signal] = set()
        serves = functools.cache(self._serves)
        for (writer, category), segments in sorted(found.items(), key=lambda it: _ORDER[it[0][1]]):
            if category.signal not in self.senders or segments[-1] in self._finished:
                continue
            if not serves(writer):
                continue
            if category is Category.INTERIM:
                done = "metrics" in behind or self._ship_final_snapshot(found, writer)
            else:
                done = all(self._ship_segment(s, s is segments[-1]) for s in segments)
            if not done:
                behind.add(category.signal)
        self._forget_finished(found)
        return behind

    def _list(self) -> dict[layout.Stream, list[Segment]]:
        skipped = self._finished_writers
        found = self._streams() if self._streams else layout.streams(self.directory, None, skipped)
        return layout.without_values(found)

    def pause(self, behind: set[Signal]) -> float:
        """Return the seconds until it is worth calling `ship` again."""
        return min(self.senders[signal].pause() for signal in behind)

    def locked_out(self, behind: set[Signal]) -> bool:
        return all(self.senders[signal].locked_out for signal in behind)

    def _forget_finished(self, found: dict[layout.Stream, list[Segment]]) -> None:
        """Forget all but the name of a dead writer that is fully sent, to bound memory."""
        unfinished = {
            writer
            for (writer, category), segments in found.items()
            if category.signal in self.senders and not self._finished.issuperset(segments)
        }
        for writer in {writer for writer, _ in found} - unfinished:
            if not layout.writer_alive(self.directory, writer):
                self._finished_writers.add(writer)
        present = {segment for segments in found.values() for segment in segments}
        if len(self.acknowledged) > len(present) + 100:
            paths = {segment.path for segment in present}
            self.acknowledged = {p: at for p, at in self.acknowledged.items() if p in paths}
            self._finished &= present

    def _ship_final_snapshot(self, found: dict[layout.Stream, list[Segment]], writer: str) -> bool:
        """Send a dead writer's last interim snapshot, which has totals that it never exported."""
        if layout.writer_alive(self.directory, writer):
            return True
        try:
            final = reader.final_interim(found, writer)
        except NewerFormat:
            final = []
        starts = {segment: frame.start for segment, frame in reversed(final)}
        if not all(self._ship_segment(segment, True, starts[segment]) for segment in starts):
            return False
        self._finished.update(found[writer, Category.INTERIM])
        return True

    def _ship_segment(self, segment: Segment, is_newest: bool, start: int = 0) -> bool:
        """Send from one segment. Return False if some of it is still unsent."""
        if segment in self._finished:
            return True
        path = segment.path
        try:
            status = os.stat(path)
        except FileNotFoundError:
            return True
        if status.st_size <= self.acknowledged.get(path, len(frames.FILE_HEADER)):
            quiet = abs(time.time() - status.st_mtime) > _SETTLE_S
            if quiet and not (is_newest and layout.writer_alive(self.directory, segment.writer)):
                self._finished.add(segment)
            return True
        try:
            source = reader.open_segment(segment)
        except NewerFormat as error:
            warn_once(str(error), key="newer format")
            source = None
        if source is None:
            self._finished.add(segment)
            return True
        try:
            # On a full or read-only disk there is no cursor file, and progress is kept in memory.
            with contextlib.suppress(OSError):
                flags = os.O_RDWR | os.O_CREAT
                self._cursor_file = os.open(path + layout.CURSOR_SUFFIX, flags, 0o600)
            if self._cursor_file is not None and not layout.try_lock(self._cursor_file):
                return False
            if os.fstat(source).st_nlink == 0 and os.path.exists(path + layout.CURSOR_SUFFIX):
                retention.remove(segment)  # The size cap just deleted it, and counted it as lost.
                return True
            return self._send_from(segment, source, start)
        finally:
            os.close(source)
            if self._cursor_file is not None:
                layout.unlock(self._cursor_file)
            self.close_cursor()

    def _send_from(self, segment: Segment, source: int, start: int) -> bool:
        signal, sender = segment.category.signal, self.senders[segment.category.signal]
        cursor, known = layout.read_cursor(segment), self.acknowledged.get(segment.path, 0)
        cursor = cursor._replace(acknowledged=max(cursor.acknowledged, start, known))
        self.acknowledged[segment.path] = cursor.acknowledged
        if sender.pause():
            return cursor.acknowledged >= os.fstat(source).st_size
        for turn, (batch, end) in enumerate(self._batches(segment, source, cursor)):
            if turn == _REQUESTS_PER_TURN:
                return False
            done_to = self.acknowledged[segment.path]
            if batch:
                self._save(Cursor(done_to, end))
                request = self._request(segment, batch)
                if not sender.deliver(request):
                    return False
                del self._pending[signal]
                self.sent += 1
                if self._on_sent:
                    self._on_sent(end - done_to, sum(frame.items for frame in batch))
            self._save(Cursor(end, end))
            self.acknowledged[segment.path] = end
        return True

    def _save(self, cursor: Cursor) -> None:
        try:
            os.pwrite(-1 if self._cursor_file is None else self._cursor_file, cursor.pack(), 0)
        except OSError:
            warn_once(
                f"cannot note in {self.directory} what was sent, so a replay would send it again"
            )

    def _request(self, segment: Segment, batch: Sequence[Frame]) -> PendingRequest:
        """Build a request. A retry reuses the last one, which knows which pieces arrived."""
        signal, place = segment.category.signal, (segment.path, batch[0].start)
        if signal not in self._pending or self._pending[signal][:2] != place:
            # In protobuf, concatenated messages parse as one message with all their contents.
            payload = b"".join(frame.payload for frame in batch)
            request = PendingRequest(payload, sum(frame.items for frame in batch))
            self._pending[signal] = (*place, request)
        return self._pending[signal][2]

    def _batches(
        self, segment: Segment, source: int, cursor: Cursor
    ) -> Iterator[tuple[list[Frame], int]]:
        """Yield the frames of each request and their end offset. Damage yields no frames."""
        signal = segment.category.signal
        writing = layout.writer_alive(self.directory, segment.writer)
        batch: list[Frame] = []
        for entry in frames.scan(source, cursor.acknowledged):
            if batch:
                repeating = batch[0].start < cursor.offered
                if not isinstance(entry, Frame) or not (
                    entry.end <= cursor.offered if repeating else _fits(batch, entry, signal)
                ):
                    yield batch, batch[-1].end
                    batch = []
            if isinstance(entry, Frame):
                batch.append(entry)
            elif not (entry.torn and writing):
                reader.report_damage(segment, entry)
                count_dropped(signal, "journal_damaged", entry.items)
                yield [], entry.end
        if batch:
            yield batch, batch[-1].end

    def close_cursor(self) -> None:
        """Close the cursor file. A forked child must too, or its lock could outlive the parent."""
        descriptor, self._cursor_file = self._cursor_file, None
        if descriptor is not None:
            os.close(descriptor)

    def close(self) -> None:
        for sender in self.senders.values():
            sender.close()


class ShipperThread:
    """Runs a `Shipper` in the background."""

    def __init__(self, shipper: Shipper) -> None:
        self.shipper = shipper
        self.stuck = False
        self._requests: deque[Completion] = deque()
        self._wakeup = Wakeup()
        self._closed = False
        start_thread("shipper", self._run)

    @property
    def behind(self) -> bool:
        """Whether the last `drain` left something unsent."""
        return self.stuck or bool(self._requests)

    def drain(self) -> Condition:
        request = Completion()
        self._requests.append(request)
        for sender in self.shipper.senders.values():
            sender.hurry()
        self._wakeup.set()
        return request

    def _run(self) -> None:
        pause = _POLL_S / 5
        while not self._closed:
            self._wakeup.wait(pause)
            asked, sent_before = len(self._requests), self.shipper.sent
            pause, finished, stuck = _POLL_S, True, True
            with Guard("shipping the journal"):
                behind = self.shipper.ship()
                stuck = bool(behind)
                if behind:
                    finished = self.shipper.locked_out(behind)
                    # Without progress, wait a little anyway: another shipper may hold the segment.
                    floor = 0.0 if self.shipper.sent > sent_before else 0.05
                    pause = min(max(self.shipper.pause(behind), floor), _POLL_S)
            if finished:
                self.stuck = stuck
                for _ in range(asked):
                    self._requests.popleft().done = True
        self.shipper.close()

    def close(self) -> None:
        self._closed = True
        self._wakeup.set()
