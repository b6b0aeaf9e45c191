"""From a list of paths to a verdict on each attempt, with the lines that it rests on."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from rankscope._base.masking.masker import Masker
from rankscope._base.text import plural, without_colour
from rankscope._diagnosis import signatures
from rankscope._diagnosis.verdict import decide
from rankscope._explain import Unreadable, dumps, inputs, reader
from rankscope._explain.accounts import Accounts
from rankscope._explain.attempt_log import AttemptLog
from rankscope._explain.ranks import evidence_of
from rankscope._explain.scanner import Scanner
from rankscope._model import codec
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.finding import Citation, Finding, Waits
from rankscope._model.parts.loss import NonFinite
from rankscope._model.verdict import Verdict

_MAX_CITATIONS, _MAX_CITED_CHARACTERS = 6, 400
_RERUN = "Next time, start the job with `rankscope run` or `rankscope exec`"
_KINDS = {
    "empty": "is empty",
    "binary": "is binary, and neither a log nor a flight-recorder dump",
    "UTF-16": "is in UTF-16; save it as UTF-8, or pipe it through `iconv -f utf-16`",
}


@dataclass
class ExplainedAttempt:
    number: int
    log: AttemptLog
    evidence: Evidence
    verdict: Verdict


@dataclass
class Explanation:
    attempts: list[ExplainedAttempt] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What the files cannot tell, and what could not be read."""

    @property
    def status(self) -> str:
        return self.attempts[-1].verdict.status

    @property
    def findings(self) -> list[Finding]:
        return [finding for each in self.attempts for finding in each.verdict.findings]

    @property
    def headlines(self) -> list[str]:
        found = []
        for each in self.attempts:
            label, verdict = f"attempt {each.number}: " * (len(self.attempts) > 1), each.verdict
            others = [finding for finding in verdict.findings if not verdict.tells_of(finding)]
            found += [label + text for text in (verdict.summary, *(f.summary for f in others))]
        return found + self.notes


class Explainer:
    def __init__(
        self,
        masker: Masker,
        on_progress: Callable[[int, int], None],
        on_line: Callable[[reader.ReadLine], None] | None = None,
        reads_all: bool = False,
    ) -> None:
        """`on_progress` gets the bytes read and their total, and `on_line` each line read."""
        self._masker, self._on_progress = masker, on_progress
        self._on_line, self._reads_all = on_line, reads_all
        masker.spared = signatures.phrases()
        self._logs: dict[int, list[tuple[int, list[AttemptLog]]]] = {}
        """By the scheduler's job id: each file's first attempt, and its attempts."""
        self._dumps: dict[int, dumps.RankDump] = {}
        self._notes: list[str] = []
        self._written_at = 0.0

    def explain(self, paths: Sequence[str]) -> Explanation:
        found = inputs.find(paths)
        self._origins = inputs.origins([each.name for each in found])
        scanner = Scanner(reader.keywords(), 4000 if len(found) <= 8 else 200, self._reads_all)
        done, total = 0, sum(each.size for each in found)
        problems = []
        for each in found:
            try:
                self._read(each, scanner, lambda at, done=done: self._on_progress(done + at, total))  # type: ignore[misc]
            except Unreadable as problem:
                problems.append((each.is_named, str(problem)))
            done += each.size
        if not (self._logs or self._dumps):
            said = "; ".join(text for _, text in problems[:3])
            raise Unreadable(said or f"there is no log and no dump in {', '.join(paths)}")
        self._notes += [f"left out: {text}" for is_named, text in problems if is_named][:5]
        if skipped := sum(not is_named for is_named, _ in problems):
            self._notes.append(f"left out {plural(skipped, 'file')}: empty, binary or unreadable")
        logs = self._attempt_logs()
        attempts = [self._judge(n, log, log is logs[-1]) for n, log in enumerate(logs)]
        return Explanation(attempts, self._notes)

    def _read(
        self, given: inputs.Input, scanner: Scanner, on_progress: Callable[[int], None]
    ) -> None:
        name, log_reader = given.name, None
        try:
            with inputs.opened(name) as (content, file):
                if (kind := inputs.kind_of(content.peek(4096)[:4096])) == "dump":
                    dump = dumps.read(name, content)
                    self._dumps[dump.rank] = dump
                    return
                if kind != "log":
                    raise Unreadable(f"{'the input' if name == '-' else name} {_KINDS[kind]}")
                origin = self._origins[name]
                written_at = time.time() if name == "-" else os.path.getmtime(name)
                self._written_at = max(self._written_at, written_at)
                log_reader = reader.LogReader(name, origin, written_at, self._on_line)
                self._logs.setdefault(origin.job, []).append((origin.attempt, log_reader.attempts))
                tell = (lambda: on_progress(file.tell())) if file.seekable() else bool
                for line in scanner.lines(content, tell):
                    log_reader.read(line)
        except inputs.READ_ERRORS as error:
            if log_reader is None:
                raise Unreadable(f"{name} cannot be read ({error})") from None
            for line in scanner.last_skipped(200):
                log_reader.read(line)
            self._notes.append(f"the end of {name} is missing ({error})")

    def _attempt_logs(self) -> list[AttemptLog]:
        """Files of one job are lined up by their last attempts, as one may have been cut."""
        found: list[AttemptLog] = []
        unnumbered = self._logs.pop(0, []) if len(self._logs) > 1 else []
        for job, files in sorted(self._logs.items()):
            files += unnumbered if job == max(self._logs) else []
            joined = [AttemptLog() for _ in range(max(first + len(own) for first, own in files))]
            is_numbered = any(first for first, _ in files)
            for first, own in files:
                start = first if is_numbered and len(own) == 1 else len(joined) - len(own)
                for log, part in zip(joined[start:], own, strict=False):
                    log.add(part)
            found += joined
        return found or [AttemptLog()]

    def _judge(self, number: int, log: AttemptLog, is_last: bool) -> ExplainedAttempt:
        known = Accounts(log, list(self._dumps.values()) if is_last else [])
        evidence = evidence_of(known, number, log.ended_at or self._written_at or time.time())
        # Masking comes first, since a summary may cut a secret in half.
        plain = self._masker.mask_data(codec.to_plain(evidence.ranks))
        evidence.ranks = codec.from_plain(list[Rank], plain)
        verdict = decide(evidence)
        for finding in verdict.findings:
            finding.citations = [self._masked(each) for each in _citations(finding, known)]
        if verdict.cause is None and verdict.status != "cancelled":
            verdict.status, verdict.summary = _without_cause(known)
        elif verdict.status == "lost":
            verdict.status = "failed"
        if is_last and (missing := _what_is_missing(verdict, known)):
            self._notes.append(self._masker.mask_now(missing))
        return ExplainedAttempt(number, log, evidence, verdict)

    def _masked(self, citation: Citation) -> Citation:
        shown = without_colour(citation.text).replace("\0", "").rstrip().rpartition("\r")[2]
        text = self._masker.mask_now(shown.strip())
        text = text if len(text) <= _MAX_CITED_CHARACTERS else f"{text[:_MAX_CITED_CHARACTERS]} ..."
        return Citation(citation.file, citation.line, text)


def _citations(finding: Finding, known: Accounts) -> list[Citation]:
    """The blamed ranks' lines, and then those of the first ranks that suffered."""
    log = known.log
    loss = [log.bad_loss.place.citation] if log.bad_loss else []
    if finding.details_as(NonFinite):
        return loss
    places = [known.stop_place, log.out_of_memory, *log.lost_hosts.values()]
    found = [each.citation for each in places if each] + (loss if finding.includes else [])
    blamed = [known.by_rank[rank] for rank in finding.ranks[:2] if rank in known.by_rank]
    if finding.details_as(Waits) or not blamed:
        others = [
            each for each in known.by_rank.values() if each not in blamed and each.citations()
        ]
        others.sort(key=lambda each: (not each.is_waiting, each.is_victim, each.first_order))
        found += [cited for each in blamed for cited in each.citations()[:1]]
        found += [
            c
            for n, each in enumerate(others[:3])
            for c in each.citations()[: 1 if n or each.is_waiting else 3]
        ]
    else:
        found += [cited for each in blamed for cited in each.citations()]
    unique = {(each.file, each.line): each for each in found}
    return sorted(list(unique.values())[:_MAX_CITATIONS], key=lambda each: (each.file, each.line))


def _without_cause(known: Accounts) -> tuple[str, str]:
    log = known.log
    if log.exits:
        return "failed", "a process failed, and the files do not say why"
    if log.success:
        return "succeeded", "the job finished, and nothing in its output shows a failure"
    if not (log.speakers or known.by_rank):
        return "unknown", "the files say nothing of this attempt"
    is_job = log.launchers or log.raised or log.last_step is not None or log.world_size
    if not (is_job or known.by_rank or any(each.rank is not None for each in log.speakers)):
        return "unknown", "nothing here is recognized as the output of a PyTorch job"
    reached = "" if log.last_step is None else f"; the last step that it shows is {log.last_step:,}"
    return "unknown", f"the files show no failure, and do not say how the job ended{reached}"


def _what_is_missing(verdict: Verdict, known: Accounts) -> str:
    cause, log = verdict.cause, known.log
    if cause is None:
        last = next((each for each in reversed(log.raised) if each.fate != "ignored"), None)
        if verdict.status == "unknown" and last and not last.place.steps_after:
            where = f"{last.place.citation.file}:{last.place.citation.line}"
            return (
                f"the last traceback is a {last.error.type}, at {where}, but the log does not show "
                "that it ended the job; the log's end may be missing"
            )
        if verdict.status == "succeeded":
            return ""
        return f"A job that hangs, or is killed, may print nothing. {_RERUN}."
    if cause.is_stall and not cause.certain and not any(a.dump for a in known.by_rank.values()):
        return (
            f"A log does not show where each rank was. {_RERUN}, or have NCCL write dumps with "
            "TORCH_NCCL_DUMP_ON_TIMEOUT=1 and TORCH_NCCL_TRACE_BUFFER_SIZE=2000."
        )
    if cause.kind == "peer_lost":
        return f"The first failure is not in these files. Add the other nodes' logs. {_RERUN}."
    if not cause.ranks and known.has_unnamed and cause.kind != "common_failure":
        return "These lines do not name their rank. `torchrun --tee 3` and `srun --label` add it."
    return ""
