"""torchelastic's log tailer. Each line goes to `dst`, and out as an OpenTelemetry log record."""

import logging
import math
import os
from collections.abc import Callable, Mapping
from threading import Event
from typing import TextIO

from rankscope._base import console
from rankscope._base import names as _names
from rankscope._base.errors import describe, warn_once
from rankscope._base.records import Attributes
from rankscope._base.state import process
from rankscope._base.system.threads import Deadline
from rankscope._instruments.tail.tailer import TailedFile, Tailer
from rankscope._telemetry import runtime as _runtime

__all__ = ["TailLog", "tail_logfile"]

logger = logging.getLogger(__name__)

_Path = str | os.PathLike[str]
_Filter = Callable[[str], bool]


class _Output:
    """Writes to `dst`. A failure to write is reported once, and the export carries on."""

    def __init__(self, dst: TextIO | None) -> None:
        self._dst = dst

    def write(self, text: str) -> None:
        if self._dst is None:
            return
        try:
            try:
                console.write(self._dst, text)
            except UnicodeEncodeError as error:
                warn_once(f"TailLog's dst is {error.encoding}; other characters are escaped")
                encoding = getattr(self._dst, "encoding", None) or "ascii"
                console.write(self._dst, text.encode(encoding, "backslashreplace").decode(encoding))
        except Exception as error:
            warn_once(f"TailLog cannot write to its dst ({describe(error)}); export carries on")


class _HeadedFile(TailedFile):
    def __init__(
        self, path: _Path, header: str, output: _Output, accept: _Filter | None, known: Attributes
    ) -> None:
        path = os.path.abspath(path)
        attributes = known | {_names.FILE_PATH: path}
        for stream in ("stdout", "stderr"):
            if stream in os.path.basename(path):
                attributes[_names.IOSTREAM] = stream
        pipeline = _runtime.current()
        span = pipeline.tracer.current() if pipeline else None
        super().__init__(path, attributes, span if span and span.span_id else None, accept)
        self._header, self._output = header, output

    def show_lines(self, lines: list[str]) -> None:
        self._output.write(self._header + f"\n{self._header}".join(lines) + "\n")

    def report(self, error: Exception) -> None:
        logger.exception("stopped tailing %s: %s", self.follower.path, describe(error))


def tail_logfile(
    header: str,
    file: _Path,
    dst: TextIO | None,
    finished: Event,
    interval_sec: float,
    log_line_filter: _Filter | None = None,
) -> None:
    """Follow one file until `finished` is set and all of the file has been read."""
    tailer = Tailer([_HeadedFile(file, header, _Output(dst), log_line_filter, {})], interval_sec)
    tailer.start("file")
    try:
        finished.wait()
    finally:
        tailer.finish()
    Deadline(math.inf).wait(tailer.all_read)


class TailLog:
    """Follows log files, which may appear late or never, on one background thread.

    Args:
        name: each line in `dst` gets the prefix `[<name><index>]:`.
        log_files: paths by index, which is exported as `job.local_rank`.
        dst: where the text goes. With None, the lines are only exported.
        log_line_prefixes: headers by index, in place of the default.
        interval_sec: the pause between reads of the files.
        log_line_filter: is given each whole line once. Lines it refuses go nowhere.
    """

    def __init__(
        self,
        name: str,
        log_files: Mapping[int, _Path],
        dst: TextIO | None,
        log_line_prefixes: Mapping[int, str] | None = None,
        interval_sec: float = 0.1,
        log_line_filter: _Filter | None = None,
    ) -> None:
        self._name = name
        self._log_files = dict(log_files)
        self._output = _Output(dst)
        self._prefixes = log_line_prefixes or {}
        self._interval_sec = interval_sec
        self._filter = log_line_filter
        self._tailer: Tailer | None = None
        self._stopped = False

    def start(self) -> "TailLog":
        if self._tailer is None and self._log_files:
            files = [self._open(index, path) for index, path in self._log_files.items()]
            self._tailer = Tailer(files, self._interval_sec)
            self._tailer.start(self._name)
        return self

    def _open(self, index: int, path: _Path) -> _HeadedFile:
        header = self._prefixes.get(index, f"[{self._name}{index}]:")
        return _HeadedFile(path, header, self._output, self._filter, {_names.LOCAL_RANK: index})

    def stop(self) -> None:
        """Return once all of the files' text has reached `dst`. It waits for no collector."""
        if self._tailer is not None and self._tailer in process.sources:  # A fork has no tailer.
            self._tailer.finish()
            Deadline(math.inf).wait(self._tailer.all_read)
        self._stopped = True

    def stopped(self) -> bool:
        return self._stopped

    def __enter__(self) -> "TailLog":
        return self.start()

    def __exit__(self, *exc_info: object) -> None:
        self.stop()
