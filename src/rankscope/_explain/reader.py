"""Reading one log, line by line, into an account of each attempt in it."""

import re
import time
from collections.abc import Callable
from typing import NamedTuple

from rankscope._diagnosis import signatures
from rankscope._explain import launchers, progress, tracebacks, watchdog
from rankscope._explain.attempt_log import AttemptLog, BadLoss, Counts, Position
from rankscope._explain.inputs import FileOrigin
from rankscope._explain.prefixes import Prefixes, Speaker
from rankscope._explain.scanner import Line
from rankscope._model.finding import Citation

_STARTS = (
    "Setting OMP_NUM_THREADS",
    "Starting elastic_operator",
    "Restarting worker group",
    "Rendezvous'ing worker group",
    "] cmd = ",
)
_COMPLAINT = re.compile(
    r"\berror: |\bERROR\b|\w(Error|Exception): |can't open file|No module named"
)
# After torchrun has stopped its workers, so many steps can only be those of new workers.
_STEPS_OF_A_RESTART = 4
# Memory stays bounded: a job may catch and print an error in every step.
_MAX_RAISED, _MAX_SPEAKERS, _MAX_EXITS, _MAX_ATTEMPTS = 8_000, 100_000, 200_000, 100


def keywords() -> list[str]:
    """A line that has none of these matters only as a part of a traceback, or as progress."""
    lists = (tracebacks.KEYWORDS, launchers.KEYWORDS, watchdog.KEYWORDS, progress.KEYWORDS)
    return [*_STARTS, *signatures.keywords(), *(word for words in lists for word in words)]


class ReadLine(NamedTuple):
    speaker: Speaker
    text: str
    citation: Citation
    time: float | None
    """The latest that the file has stated."""
    attempt: int


class LogReader:
    def __init__(
        self,
        name: str,
        origin: FileOrigin,
        written_at: float,
        on_line: Callable[[ReadLine], None] | None,
    ) -> None:
        self.attempts: list[AttemptLog] = []
        self._name, self._prefixes, self._on_line = name, Prefixes(origin), on_line
        self._year = time.localtime(written_at).tm_year
        self._time: float | None = None
        self._first = origin.attempt
        self._begin_attempt()

    def _begin_attempt(self) -> None:
        self._log, self._counts = AttemptLog(), Counts()
        if self.attempts:  # A restart has the same launcher.
            before = self.attempts[-1]
            self._log.launchers = set() if before.has_summary else set(before.launchers)
        self.attempts[:] = [*self.attempts[1 - _MAX_ATTEMPTS :], self._log]
        self._tracebacks = tracebacks.Tracebacks(self._log.raised)
        self._launchers = launchers.LauncherLines(self._log)

    def read(self, line: Line) -> None:
        speaker, text, by_torch = self._prefixes.split(line.text)
        if self._is_new_attempt(speaker, text, by_torch):
            self._begin_attempt()
        log, counts = self._log, self._counts
        citation = Citation(self._name, line.number, line.text)
        place = Position(citation, text.strip(), line.number, counts, counts.steps, counts.lines)
        if len(log.speakers) < _MAX_SPEAKERS:
            log.speakers.add(speaker)
        if stated := progress.time_in(line.text, self._year):
            log.started_at, log.ended_at, self._time = log.started_at or stated, stated, stated
        if self._on_line:
            self._on_line(
                ReadLine(speaker, text, citation, self._time, self._first + len(self.attempts) - 1)
            )
        is_known = (
            line.has_keyword
            and len(log.exits) < _MAX_EXITS
            and (
                watchdog.read(log, speaker, text, place)
                or self._launchers.read(speaker.node, text, place)
            )
        )
        # In its summary, torchrun repeats the traceback of a worker that uses `@record`.
        if (
            speaker.rank is None
            and (rank := self._launchers.rank_in_summary(speaker.node)) is not None
            and text.startswith(" ")
        ):
            speaker, by_torch = speaker._replace(rank=rank), True
        in_traceback = self._tracebacks.read(speaker, text, by_torch, place)
        if line.has_keyword and not in_traceback and (known := signatures.match(text, True)):
            log.printed[speaker, known.name] = place
        elif not (in_traceback or is_known) and text:
            self._read_ordinary(speaker, text, place)
        if len(log.raised) > _MAX_RAISED:
            fatal = [each for each in log.raised[:-1000] if each.fate == "fatal"]
            log.raised[:-1000] = fatal[: _MAX_RAISED // 2]

    def _is_new_attempt(self, speaker: Speaker, text: str, by_torch: bool) -> bool:
        log = self._log
        if not (log.exits or log.stops or log.success):
            return False
        if any(start in text for start in _STARTS):
            return True
        if "torchrun" not in log.launchers or not log.exits or text.startswith(" "):
            return False
        last = log.exits[-1]
        if last.place.steps_after >= _STEPS_OF_A_RESTART:
            return True
        # A process fails only once, so a second failure under the same label is a new one's.
        if by_torch and text.startswith("Traceback"):
            ended = (
                each for each in log.raised if each.speaker == speaker and each.fate == "fatal"
            )
            return any(
                last.place.is_after(each.place) for each in ended
            ) and not self._tracebacks.is_chaining(speaker)
        return False

    def _read_ordinary(self, speaker: Speaker, text: str, place: Position) -> None:
        log, head = self._log, text[:1000]
        self._counts.lines += 1
        if _COMPLAINT.search(head):
            if len(log.complaints) < _MAX_SPEAKERS:
                log.complaints[speaker] = place
            return
        step, loss = progress.step_in(head), progress.loss_in(head)
        self._counts.steps += step is not None or loss is not None or progress.has_bar(head)
        log.last_step = step if step is not None and loss else log.last_step
        if loss and loss[-1].isalpha():
            log.bad_loss = log.bad_loss or BadLoss(loss, step, place)
        elif loss and log.bad_loss and (step is None or step > (log.bad_loss.step or -1) + 1):
            log.bad_loss = None
