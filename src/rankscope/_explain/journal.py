"""Writing what the logs say as a journal, so that an old job becomes OpenTelemetry data."""

import os
import time

from rankscope._base import names
from rankscope._base.job.identity import Identity
from rankscope._base.masking.masker import Masker
from rankscope._base.records import ERROR, INFO, Attributes, Lines, Log
from rankscope._base.values import Cleaner
from rankscope._diagnosis import exits
from rankscope._diagnosis.verdict import blame_of
from rankscope._explain.explanation import ExplainedAttempt, Explanation
from rankscope._explain.prefixes import Speaker
from rankscope._explain.reader import ReadLine
from rankscope._export.journal.layout import Category, unique_label
from rankscope._export.journal.writer import Writer
from rankscope._export.otlp.encoding import Encoder
from rankscope._instruments.tail.grouping import severity_of
from rankscope._instruments.tail.masking import StreamMasker
from rankscope._model import events
from rankscope._model.evidence import UNNAMED
from rankscope._model.nodes import Placement

_BATCH_LINES = 2000


class JournalWriter:
    """It writes as one supervisor would that had all the ranks."""

    def __init__(self, root: str, masker: Masker) -> None:
        self.job_id = f"explained-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
        self.directory = os.path.join(root, unique_label())
        resource = {names.SERVICE_NAME: "rankscope-explain", names.SERVICE_INSTANCE: self.job_id}
        resource |= {names.JOB_ID: self.job_id, names.PROCESS_KIND: "agent"}
        self._encoder, self._cleaner = Encoder(Identity(resource)), Cleaner(masker)
        self._writer: Writer | None = None
        self._lines: list[ReadLine] = []
        self._maskers: dict[str, StreamMasker] = {}

    def add_line(self, line: ReadLine) -> None:
        if self._lines and (
            len(self._lines) >= _BATCH_LINES or line.citation.file != self._lines[0].citation.file
        ):
            self._write_lines()
        self._lines.append(line)

    def _write(self, category: Category, batch: list[Log] | list[Lines], time_ns: int) -> None:
        self._writer = self._writer or Writer(self.directory, 2**50).open()
        for payload, count in self._encoder.encode("logs", batch):
            self._writer.append(category, payload, count, time_ns)

    def _write_lines(self) -> None:
        """A line gets the latest time stated before it. Its number is added, to keep the order."""
        lines, self._lines = self._lines, []
        file = lines[0].citation.file
        written_at = time.time() if file == "-" else os.path.getmtime(file)
        first_time = next((each.time for each in lines if each.time), written_at)
        masker = self._maskers.setdefault(file, StreamMasker())
        texts = masker.mask([each.text for each in lines], self._cleaner.masker)
        # Readers expect all the lines of a frame to have the same attributes.
        frames: dict[tuple[Speaker, int], list[tuple[ReadLine, str]]] = {}
        for line, text in zip(lines, texts, strict=True):
            frames.setdefault((line.speaker, line.attempt), []).append((line, text))
        for (speaker, attempt), own in frames.items():
            known = {names.RANK: speaker.rank, names.LOCAL_RANK: speaker.local_rank}
            known |= {names.ATTEMPT: attempt}
            labels: Attributes = {key: value for key, value in known.items() if value is not None}
            labels |= {names.FILE_PATH: file} | (
                {names.HOST: h} if (h := speaker.node.host) else {}
            )
            times = [int(each.time or first_time) * 10**9 + each.citation.line for each, _ in own]
            # The pass above skips the user's patterns once one of them has proved slow.
            bodies = [
                self._cleaner.masker.mask_now(text) if self._cleaner.masker.patterns else text
                for _, text in own
            ]
            severities = list(map(severity_of, bodies))
            frame = Lines(times, severities, bodies, self._cleaner.attributes(labels))
            self._write(Category.LINES, [frame], times[-1])

    def _event(self, name: str, at: float, body: str, facts: Attributes, level: int = INFO) -> None:
        attributes = self._cleaner.attributes(facts | {names.EVENT_NAME: name})
        record = Log(int(at * 1e9), level, self._cleaner.text(body), attributes, name)
        self._write(Category.LIFECYCLE, [record], record.time_ns)

    def finish(self, found: Explanation, command: str) -> None:
        if self._lines:
            self._write_lines()
        first, last = found.attempts[0], found.attempts[-1]
        self._event(names.JOB_START, _start_of(first), "job starts", {names.COMMAND: command})
        for attempt in found.attempts:
            self._write_attempt(attempt)
        body = f"job {found.status}"
        self._event(names.JOB_END, last.evidence.at + 1, body, {names.STATUS: found.status})
        if self._writer:
            self._writer.close()

    def _write_attempt(self, attempt: ExplainedAttempt) -> None:
        evidence, verdict = attempt.evidence, attempt.verdict
        place = Placement(attempt.number, 0, 1, evidence.world_size).attributes()
        size = {names.NODES: 1, names.RANKS: list(range(evidence.world_size))}
        self._event(names.ATTEMPT_START, _start_of(attempt), "attempt starts", place | size)
        ended_at = evidence.at + 1  # The lines of its last second come first.
        for finding in verdict.findings:
            facts = events.of_finding(finding) | {names.FINDING_FINAL: True}
            facts |= {names.RANK: finding.ranks[0]} if finding.ranks else {}
            self._event(
                names.FINDING, ended_at, finding.summary, facts, events.SEVERITIES[finding.severity]
            )
        for rank in evidence.ranks:
            if rank.exit and rank.rank > UNNAMED:
                facts = place | events.of_exit(rank.exit) | {names.HOST: rank.host}
                facts[names.VERDICT] = blame_of(rank.exit, verdict)
                facts |= {names.STACKTRACE: rank.errors[0].traceback} if rank.errors else {}
                body = f"{rank.name} {exits.describe(rank.exit)}"
                self._event(names.WORKER_EXIT, ended_at, body, facts)
        facts = place | events.of_culprit(verdict.culprit) | {names.IS_FROM_LOGS: True}
        facts |= {names.STATUS: verdict.status, names.SUMMARY: verdict.summary}
        body = f"attempt {attempt.number}: {verdict.summary}"
        self._event(names.ATTEMPT_END, ended_at, body, facts, ERROR if verdict.cause else INFO)


def _start_of(attempt: ExplainedAttempt) -> float:
    return min(attempt.log.started_at or attempt.evidence.at, attempt.evidence.at)
