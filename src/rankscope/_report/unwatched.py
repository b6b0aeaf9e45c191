"""The findings for processes that used the library with no supervisor."""

from collections.abc import Sequence

from rankscope._base import names
from rankscope._diagnosis.errors import gist
from rankscope._diagnosis.exits import ObservedEnd, classify
from rankscope._diagnosis.verdict import diagnose
from rankscope._export.journal import reader
from rankscope._export.journal.layout import Category
from rankscope._model.codec import replace
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.finding import Finding
from rankscope._model.parts import Parts
from rankscope._model.parts.errors import Error, Errors
from rankscope._report.reading import decoding
from rankscope._report.reading.processes import Process

_MAX_LISTED = 5
_STATUS_ERROR = 2


def _fatal_error(process: Process) -> Error | None:
    for record in process.lifecycle():
        if record.name == names.WORKER_EXCEPTION:
            facts = record.attributes
            kind, message = facts[names.EXCEPTION_TYPE], facts[names.EXCEPTION_MESSAGE]
            return Error("uncaught", kind, message, record.time, facts[names.LOCATION])
    return None


def findings(processes: Sequence[Process]) -> list[Finding]:
    """Diagnose the exceptions that ended ranks. A killed or hung rank leaves no record."""
    attempts: dict[int, dict[int, Rank]] = {}
    for process in processes:
        if process.rank is not None and (error := _fatal_error(process)):
            host, parts = process.resource.host, Parts([Errors([error])])
            rank = Rank(process.rank, host, "unobserved", parts=parts)
            seen = ObservedEnd(1, error.time, cancelled=error.type == "KeyboardInterrupt")
            ranks = attempts.setdefault(process.resource.attempt, {})
            ranks[rank.rank] = replace(rank, exit=classify(rank, seen))
    size = max(process.resource.world_size or 1 for process in processes)
    found = []
    for attempt, ranks in sorted(attempts.items()):
        at = min(rank.exit.time for rank in ranks.values() if rank.exit)
        evidence = Evidence(list(ranks.values()), max(size, len(ranks)), attempt, at, final=True)
        found += diagnose(evidence)
    return found


def failed_calls(processes: Sequence[Process], ranks: set[int | None]) -> list[str]:
    """Describe each rank's last `@prof` call that raised. The error may have been caught."""
    found = []
    for process in (each for each in processes if each.rank in ranks):
        failed = [
            (span.end_time_unix_nano, span.name, span.status.message)
            for segment in process.segments(Category.SPANS)[-2:]
            for frame in reader.read_frames(segment)
            for span in decoding.spans(frame)
            if span.status.code == _STATUS_ERROR and not span.events
        ]
        if failed:
            when, function, error = max(failed)
            who = "a process" if process.rank is None else f"rank {process.rank}"
            found.append((when, f"{who}: {function} raised {gist(error)}"))
    return [line for _, line in sorted(found)[:_MAX_LISTED]]
