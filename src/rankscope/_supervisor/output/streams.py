"""All the output that one supervisor exports: pipes, files, and Python's log records."""

import os
import pickle
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from rankscope._base import names
from rankscope._base.job.identity import Identity
from rankscope._base.masking.masker import Masker
from rankscope._base.settings import Options, Settings
from rankscope._base.state import process
from rankscope._base.system.threads import Condition, Deadline
from rankscope._instruments.tail.tailer import Tailer
from rankscope._supervisor.output import takeover
from rankscope._supervisor.output.capture import Capture
from rankscope._supervisor.output.lines import TracedFile, WorkerFile, WorkerLines
from rankscope._supervisor.output.pipes import Pipe
from rankscope._supervisor.workers.printed import OutputSource
from rankscope._supervisor.workers.status_server import StatusServer

_TAIL_INTERVAL_S, _IDLE_TAIL_INTERVAL_S = 0.1, 0.4
_SYNC_S = 2.0

Stream = tuple[OutputSource, str]
"""The process that writes the stream, and `stdout` or `stderr`."""


class Exporter(NamedTuple):
    """The parts of the pipeline that the output needs, and that `takeover` would rebuild."""

    identity: Identity
    settings: Settings
    masker: Masker
    is_congested: Callable[[], bool]


class Streams:
    def __init__(self, server: StatusServer, exporter: Exporter | None) -> None:
        self.exporter = exporter
        """While this is None, lines wait in the relay."""
        self._server = server
        if server.records:
            server.records.must_wait = self._must_wait
        self._capture: Capture | None = None
        self._tailer: Tailer | None = None
        self._traced: dict[OutputSource, list[TracedFile]] = {}
        self._done: list[Condition] = []
        self._takeover: tuple[object, bytes] = (None, b"")

    def _lines(self, stream: Stream) -> WorkerLines:
        source, name = stream
        return WorkerLines(source, {names.IOSTREAM: name}, partial(self._catch_up, source))

    def _catch_up(self, source: OutputSource, with_pipes: bool = False) -> None:
        """Learn the secrets that a process has sent, or printed under `set -x`, so far."""
        if with_pipes:
            Deadline(_SYNC_S, lambda: self.progress).wait(self.sync())
        self._server.catch_up()
        for file in self._traced.get(source, ()):
            file.learn_secrets()

    def relay(self, pipes: Mapping[Stream, Pipe]) -> None:
        piped = [(pipe, self._lines(stream)) for stream, pipe in pipes.items()]
        self._capture = Capture(piped, self._server.listener, self._takeover_state, self._must_wait)

    def add_beside(self, inode: tuple[int, ...], source: OutputSource) -> Pipe | None:
        """Open a new pipe to the same console as the pipe with this inode, if that is ours."""
        if not (self._capture and (found := self._capture.find(inode))):
            return None
        pipe, name = Pipe(found[0].console), found[1].own[names.IOSTREAM]
        if self._capture.add(pipe, self._lines((source, name))):
            return pipe
        pipe.close()
        return None

    def console_behind(self, inode: tuple[int, ...]) -> int | None:
        found = self._capture and self._capture.find(inode)
        return found[0].console if found else None

    def tail(self, paths: Mapping[Stream, str]) -> None:
        for (source, _), path in paths.items():
            self._traced.setdefault(source, []).append(TracedFile(path))
        files = [
            WorkerFile(
                path,
                source,
                {names.IOSTREAM: name, names.FILE_PATH: os.path.abspath(path)},
                partial(self._catch_up, source, with_pipes=(source, "stderr") not in paths),
            )
            for (source, name), path in paths.items()
        ]
        self._tailer = Tailer(files, _TAIL_INTERVAL_S, _IDLE_TAIL_INTERVAL_S)
        self._tailer.start("workers")

    def _must_wait(self) -> bool:
        return self.exporter is None or self.exporter.is_congested()

    def _takeover_state(self, lines: Mapping[int, WorkerLines]) -> bytes:
        """Return the pickled `takeover.State`. It is the same object until the state changes."""
        if (exporter := self.exporter) is None:
            return self._takeover[1]
        labels = {
            n: (each.source.attributes, each.own, each.source.span) for n, each in lines.items()
        }
        known = (process.secrets, exporter.masker.patterns, exporter.identity.attributes, labels)
        if known != self._takeover[0]:
            settings = exporter.settings
            options = Options(
                settings.destinations,
                directory=settings.directory,
                endpoint=settings.endpoint,
                protocol=settings.protocol,
                mask_secrets=settings.mask_secrets,
                secret_patterns=known[1],
            )
            state = takeover.State(options, known[2], list(known[0]), labels)
            self._takeover = (known, pickle.dumps(state))
        return self._takeover[1]

    @property
    def progress(self) -> int:
        return sum(each.progress for each in (self._capture, self._tailer) if each)

    def sync(self) -> Condition:
        """The returned condition holds once all that was piped so far is shown and recorded."""
        return self._capture.sync() if self._capture else lambda: True

    def finish(self, workers_live_on: bool = False) -> Condition:
        if not self._done:
            if self._capture:
                self._done.append(self._capture.finish(workers_live_on))
            if self._tailer:
                self._tailer.finish()
                self._done.append(self._tailer.all_read)
        return self.all_shown

    def all_shown(self) -> bool:
        return all(done() for done in self._done)
