"""Sorting what the logs and dumps say of an attempt by the process that it is about."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from rankscope._diagnosis import signatures
from rankscope._explain import failures
from rankscope._explain.attempt_log import AttemptLog, Exited, Position, Raised, Watchdog
from rankscope._explain.dumps import RankDump
from rankscope._explain.numbering import Numbering
from rankscope._explain.prefixes import Node, Speaker
from rankscope._model.evidence import UNNAMED
from rankscope._model.finding import Citation

_MAX_COPIES = 4096
# With NCCL's error handling turned off, a job can outlive a timeout.
_STEPS_AFTER_TIMEOUT = 20


@dataclass
class Account:
    """What is known of one process."""

    raised: Raised | None = None
    exited: Exited | None = None
    printed: dict[str, Position] = field(default_factory=dict)
    watchdogs: list[Watchdog] = field(default_factory=list)
    last_words: Position | None = None
    dump: RankDump | None = None
    label: str = ""
    host: str = ""

    @property
    def timeout(self) -> Watchdog | None:
        return next((each for each in self.watchdogs if each.op), None)

    @property
    def is_waiting(self) -> bool:
        return bool(self.timeout or (self.dump and self.dump.collectives.pending))

    @property
    def is_victim(self) -> bool:
        return self.raised is None or failures.is_victim(self.raised)

    @property
    def first_order(self) -> int:
        return min((each.order for each in self.places()), default=0)

    @property
    def has_failed(self) -> bool:
        """By its launcher's word."""
        exited = self.exited
        return exited is not None and not exited.was_stopped and exited.code != -signal.SIGTERM

    @property
    def has_bare_exit_code(self) -> bool:
        return self.exited is not None and self.exited.code > 0 and not self.raised

    @property
    def has_spoken(self) -> bool:
        return bool(self.raised or self.watchdogs or self.dump or self.printed or self.has_failed)

    def places(self) -> list[Position]:
        """Where its trouble shows, the most telling first."""
        known = next((row for row in signatures.rows() if row.name in self.printed), None)
        found = [
            *(each.place for each in self.watchdogs[:1]),
            self.raised.place if self.raised else None,
            None if self.watchdogs or not known else self.printed[known.name],
            self.last_words,
            self.exited.place if self.exited else None,
        ]
        return [each for each in found if each]

    def citations(self) -> list[Citation]:
        frame = self.raised and self.raised.frame
        found = [self.dump and self.dump.citation, *(each.citation for each in self.places())]
        return [each for each in (*found[:2], frame, *found[2:]) if each]


class Accounts:
    """Of one attempt. A process whose rank the files do not give has a negative number."""

    def __init__(self, log: AttemptLog, dumps: Sequence[RankDump]) -> None:
        log.exits = [e for e in log.exits if not (e.must_be_last and e.place.lines_after)]
        self.log, self.numbering = log, Numbering(log)
        self.by_rank: dict[int, Account] = {}
        self._unnamed = count(UNNAMED, -1)
        raised = failures.fatal_errors(log)
        stopped = failures.outside_stop(log, raised)
        self.stop = stopped[0] if stopped else None
        self.stop_place = stopped[1] if stopped else None
        for dump in dumps:
            self._account(dump.rank).dump = dump
        self._add_watchdogs()
        unplaced = self._add_exits()
        self._add_errors([each for each in raised if not self._follows_stop(each.place)])
        unlabelled = self._add_printed(has_failed=bool(self.by_rank or unplaced))
        sizes = (len(self.by_rank), max(self.by_rank, default=0) + 1)
        self.world_size = self.numbering.world_size(max(*sizes, *(d.world_size for d in dumps)))
        if exited := self._unexplained(unplaced):
            self._add_unplaced(exited, unlabelled)

    @property
    def has_unnamed(self) -> bool:
        return min(self.by_rank, default=0) <= UNNAMED

    @property
    def has_own_error(self) -> bool:
        return not all(each.is_victim for each in self.by_rank.values())

    def silent(self) -> list[int]:
        """The ranks that have shown no trouble of any kind."""
        spoke = {rank for rank, each in self.by_rank.items() if each.has_spoken}
        return [rank for rank in range(self.world_size) if rank not in spoke]

    def _account(self, rank: int | None) -> Account:
        return self.by_rank.setdefault(next(self._unnamed) if rank is None else rank, Account())

    def _follows_stop(self, place: Position) -> bool:
        return self.stop_place is not None and not self.stop_place.is_after(place)

    def _add_watchdogs(self) -> None:
        ranks = {speaker: self.numbering.of_speaker(speaker) for speaker in self.log.watchdogs}
        has_labels = any(rank is not None for rank in ranks.values())
        for speaker, reports in self.log.watchdogs.items():
            if ranks[speaker] is None and has_labels:  # C++ repeats a report as it aborts.
                continue
            for report in reports:
                rank = ranks[speaker]
                if rank is None and not report.group:  # With no group named, assume the default.
                    rank = report.group_rank
                is_survived = report.place.steps_after > _STEPS_AFTER_TIMEOUT
                if not (is_survived or self._follows_stop(report.place)):
                    self._account(rank).watchdogs.append(report)

    def _add_exits(self) -> list[Exited]:
        """Returns those that name no rank."""
        unplaced = []
        for exited in [] if self.stop else self.log.exits:
            is_launchers_own = exited.task is not None and self.log.has_summary
            if (rank := self.numbering.of_exit(exited)) is not None:
                account = self._account(rank)
                account.exited = account.exited or exited
            elif not (exited.was_stopped or is_launchers_own):
                unplaced.append(exited)
        return unplaced

    def _add_errors(self, raised: Sequence[Raised]) -> None:
        unlabelled = []
        for each in raised:
            if (rank := self.numbering.of_speaker(each.speaker)) is None or each.is_launchers:
                unlabelled.append(each)
            elif not (account := self._account(rank)).raised:
                account.raised = each
        seen: set[Speaker] = set()
        for each in self._share_out(unlabelled):
            speaker = each.speaker
            is_one_process = speaker.actor or speaker.local_rank is not None
            if not (is_one_process and speaker in seen):
                seen.add(speaker)
                account = self._account(None)
                account.raised, account.host = each, speaker.node.host
                account.label = "the launcher" if each.is_launchers else speaker.actor

    def _share_out(self, unlabelled: Sequence[Raised]) -> list[Raised]:
        """If all unlabelled errors are alike, each rank that failed had one. Returns the rest."""
        copies = [each for each in unlabelled for _ in range(each.copies)][:_MAX_COPIES]
        failed = [each for each in self.by_rank.values() if each.has_bare_exit_code]
        kinds = {(each.error.type, failures.is_victim(each)) for each in unlabelled}
        if len(kinds) != 1 or len(copies) == 1 < len(failed):
            return copies
        # The copy that was printed last, and is longest, is the least likely to be spliced.
        best = max(unlabelled, key=lambda each: (each.copies == 1, len(each.error.message)))
        for account in failed:
            account.raised = best
        return [best] * (len(copies) - len(failed))

    def _add_printed(self, has_failed: bool) -> dict[str, Position]:
        """Returns the unlabelled lines. Those also go to each rank that may have printed them."""
        unlabelled: dict[str, Position] = {}
        clues: dict[str, Position] = {}
        for (speaker, name), place in self.log.printed.items() if has_failed else ():
            if failures.is_recent(place) and not self._follows_stop(place):
                rank = self.numbering.of_speaker(speaker)
                if rank is None and signatures.named(name).role == "clue":
                    clues[name] = place
                else:
                    (unlabelled if rank is None else self._account(rank).printed)[name] = place
        for rank, account in self.by_rank.items():
            is_aborted = account.exited and account.exited.code == -signal.SIGABRT
            if account.raised or (is_aborted and not account.timeout):
                account.printed = unlabelled | account.printed
            elif account.has_bare_exit_code:
                account.last_words = self._last_words(rank)
        if clues and not self.has_own_error:  # Any rank may have printed these.
            self._account(None).printed = clues
        return unlabelled

    def _last_words(self, rank: int | None) -> Position | None:
        said = [
            place
            for speaker, place in self.log.complaints.items()
            if self.numbering.of_speaker(speaker) in (rank, None)
            and failures.is_recent(place)
            and not place.is_after(self.log.teardown)
        ]
        return max(said, key=lambda place: place.order, default=None)

    def _unexplained(self, unplaced: Sequence[Exited]) -> Exited | None:
        """An exit that names no rank, unless the known ranks' failures account for it."""
        accounts = self.by_rank.values()
        if self.has_own_error or any(
            a.has_failed and not (a.raised or a.timeout) for a in accounts
        ):
            return None
        has_timeouts = any(each.timeout for each in accounts)  # The watchdog ends in an abort.
        explained = (-signal.SIGTERM, *[-signal.SIGABRT] * has_timeouts)
        if killed := [each for each in unplaced if each.code < 0 and each.code not in explained]:
            return killed[0]
        if self.log.out_of_memory:
            return Exited(Node(""), -signal.SIGKILL, self.log.out_of_memory)
        return unplaced[0] if unplaced and not accounts else None

    def _add_unplaced(self, exited: Exited, unlabelled: dict[str, Position]) -> None:
        """If all the other ranks have lost a peer, it is the exit of the remaining one."""
        silent = self.silent()
        account = self._account(silent[0] if len(silent) == 1 < self.world_size else None)
        account.exited, account.host = exited, exited.host
        if exited.code > 0 or exited.code == -signal.SIGABRT:
            account.printed = unlabelled
            account.last_words = self._last_words(None) if exited.code > 0 else None
