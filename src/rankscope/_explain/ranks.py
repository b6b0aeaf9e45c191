"""From what the logs and dumps say of an attempt, to the evidence that detectors take."""

import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

from rankscope._diagnosis import errors, signatures
from rankscope._diagnosis.exits import ObservedEnd, classify
from rankscope._explain import failures, watchdog
from rankscope._explain.attempt_log import AttemptLog, Exited, Place, Raised, Watchdog
from rankscope._explain.dumps import RankDump
from rankscope._explain.numbering import Numbering
from rankscope._explain.prefixes import Speaker
from rankscope._model.codec import replace
from rankscope._model.evidence import UNNAMED, Evidence, Exit, LostNode, Rank, Stop
from rankscope._model.finding import Citation
from rankscope._model.parts import Parts
from rankscope._model.parts.errors import Errors
from rankscope._model.parts.loss import Episode, Loss
from rankscope._model.parts.membership import Membership

# The order of lines says little of the order of failures. So they are dated this far apart, which
# sorts them, and is too little for a detector to be sure of it.
_TICK_S = 1e-6
_MAX_COPIES = 4096


@dataclass
class Account:
    """What is known of one process."""

    raised: Raised | None = None
    exited: Exited | None = None
    printed: dict[str, Place] = field(default_factory=dict)
    watchdogs: list[Watchdog] = field(default_factory=list)
    last_words: Place | None = None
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

    def places(self) -> list[Place]:
        """Where its trouble shows, the most telling first."""
        known = signatures.strongest(list(self.printed)) or next(
            (signatures.named(name) for name in self.printed), None
        )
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


class Reconstruction:
    """One attempt. A process whose rank the files do not give has a negative number."""

    def __init__(self, log: AttemptLog, dumps: Sequence[RankDump]) -> None:
        self.log, self.numbering = log, Numbering(log)
        self.accounts: dict[int, Account] = {}
        self._unnamed = count(UNNAMED, -1)
        self.stop, self.stop_place = self._outside_stop(raised := failures.fatal_errors(log))
        for dump in dumps:
            self._account(dump.rank).dump = dump
        self._add_watchdogs()
        unplaced = self._add_exits()
        self._add_errors([each for each in raised if not self._follows_stop(each.place)])
        self._add_printed(unplaced)
        least = max(
            [
                len(self.accounts),
                *(each.world_size for each in dumps),
                max(self.accounts, default=0) + 1,
            ]
        )
        self.world_size = self.numbering.world_size(least)
        self._add_unplaced(unplaced)

    def _account(self, rank: int | None) -> Account:
        return self.accounts.setdefault(next(self._unnamed) if rank is None else rank, Account())

    def _follows_stop(self, place: Place) -> bool:
        return self.stop is not None and not (self.stop_place and self.stop_place.is_after(place))

    def _outside_stop(self, raised: Sequence[Raised]) -> tuple[Stop | None, Place | None]:
        """A scheduler also stops what is left of a job that has failed. That is no cause."""
        if not (stops := failures.stops(self.log)):
            return None, None
        timeouts = [w.place for each in self.log.watchdogs.values() for w in each if w.op]
        own = [each.place for each in raised if errors.ending_of(each.error) != "lost_peer"]
        killed = [
            e.place
            for e in self.log.exits
            if e.code not in (-signal.SIGTERM, -signal.SIGINT) and not e.was_stopped
        ]
        reason = next(
            (stop.reason for stop, _ in stops if stop.reason not in (None, "cancelled")), None
        )
        earlier = [
            *timeouts,
            *own,
            *([] if reason else killed),
            *filter(None, [self.log.out_of_memory]),
        ]
        if self.log.lost_hosts or any(
            not any(each.is_after(at) for _, at in stops) for each in earlier
        ):
            return None, None
        number = next((stop.signal for stop, _ in stops if stop.signal), None)
        told = next((each for each in stops if each[0].reason == reason), stops[0])
        return Stop(number, reason or next((s.reason for s, _ in stops if s.reason), None)), told[1]

    def _add_watchdogs(self) -> None:
        has_labels = any(self.numbering.of_speaker(s) is not None for s in self.log.watchdogs)
        for speaker, reports in self.log.watchdogs.items():
            for report in reports:
                rank = self.numbering.of_speaker(speaker)
                if rank is None and has_labels:  # C++ repeats the report as it aborts.
                    continue
                if rank is None and not report.group:  # With no group named, assume the default.
                    rank = report.group_rank
                if report.place.steps_after <= 20 and not self._follows_stop(report.place):
                    self._account(rank).watchdogs.append(report)

    def _add_exits(self) -> list[Exited]:
        """Returns those that name no rank."""
        unplaced = []
        for exited in [] if self.stop else self.log.exits:
            if (rank := self.numbering.of_exit(exited)) is not None:
                account = self._account(rank)
                account.exited = account.exited or exited
            elif not (exited.was_stopped or (exited.task is not None and self.log.has_summary)):
                unplaced.append(exited)
        return unplaced

    def _add_errors(self, raised: Sequence[Raised]) -> None:
        unlabelled = []
        for each in raised:
            if (rank := self.numbering.of_speaker(each.speaker)) is None or each.is_launchers:
                unlabelled.append(each)
            elif not (account := self._account(rank)).raised:
                account.raised = each
        # The launcher says which ranks failed. If they all said the same, each of them said that.
        exited = [
            a for a in self.accounts.values() if a.exited and a.exited.code > 0 and not a.raised
        ]
        copies = [each for each in unlabelled for _ in range(each.copies)][:_MAX_COPIES]
        if (
            len({each.error.type for each in unlabelled}) == 1
            and len({failures.is_victim(each) for each in unlabelled}) == 1
        ):
            if len(copies) >= len(exited) or len(copies) > 1:
                best = max(unlabelled, key=lambda each: (each.copies == 1, len(each.error.message)))
                copies = [best] * max(len(copies), len(exited))
                for account in exited:
                    account.raised = copies.pop()
        seen: set[Speaker] = set()
        for each in copies:
            speaker = each.speaker
            if speaker not in seen or not (speaker.actor or speaker.local_rank is not None):
                seen.add(speaker)
                account = self._account(None)
                account.raised, account.host = each, speaker.node.host
                account.label = "the launcher" if each.is_launchers else speaker.actor

    def _add_printed(self, unplaced: Sequence[Exited]) -> None:
        """A line with no label is given to the ranks that may have printed it."""
        loose: dict[str, Place] = {}
        for (speaker, name), place in self.log.printed.items():
            rank = self.numbering.of_speaker(speaker)
            if not failures.is_recent(place) or self._follows_stop(place):
                continue
            if rank is None:
                loose[name] = place
            elif rank in self.accounts or self.accounts or unplaced:
                self._account(rank).printed[name] = place
        self._loose = loose
        for account in self.accounts.values():
            is_aborted = account.exited and account.exited.code == -signal.SIGABRT
            if account.raised or (is_aborted and not account.timeout):
                account.printed = loose | account.printed
        for rank, account in self.accounts.items():
            if account.exited and account.exited.code > 0 and not account.raised:
                account.last_words = self._complaint(rank)

    def _complaint(self, rank: int | None) -> Place | None:
        said = [
            place
            for speaker, place in self.log.complaints.items()
            if self.numbering.of_speaker(speaker) in (rank, None)
            and failures.is_recent(place)
            and not place.is_after(self.log.teardown)
        ]
        return max(said, key=lambda place: place.order, default=None)

    def _add_unplaced(self, unplaced: Sequence[Exited]) -> None:
        """A process has ended badly, and its launcher does not say which."""
        killed = [each for each in unplaced if each.code < 0 and each.code != -signal.SIGTERM]
        has_timeouts = any(each.timeout for each in self.accounts.values())
        killed = [each for each in killed if not (each.code == -signal.SIGABRT and has_timeouts)]
        is_explained = any(rank.ending == "failed" for rank in self._ranks())
        if is_explained or not (
            killed or (unplaced and not self.accounts) or self.log.out_of_memory
        ):
            return
        if not (exited := next(iter([*killed, *unplaced]), None)):
            assert self.log.out_of_memory
            exited = Exited(
                next(iter(self.log.speakers)).node, -signal.SIGKILL, self.log.out_of_memory
            )
        silent = self._silent()
        account = self._account(silent[0] if len(silent) == 1 < self.world_size else None)
        account.exited, account.host = exited, exited.host
        if exited.code in (-signal.SIGABRT, *range(1, 256)):
            account.printed = self._loose
            account.last_words = self._complaint(None) if exited.code > 0 else None

    def _silent(self) -> list[int]:
        """The ranks that have said nothing of any trouble."""
        spoke = {
            rank
            for rank, each in self.accounts.items()
            if each.raised
            or each.watchdogs
            or each.dump
            or each.printed
            or _has_failed(each.exited)
        }
        return [rank for rank in range(self.world_size) if rank not in spoke]

    def _ranks(self) -> Iterator[Rank]:
        at = self.log.ended_at or 0.0
        has_error = any(
            each.raised and not failures.is_victim(each.raised) for each in self.accounts.values()
        )
        has_victims = any(
            each.timeout or (each.raised and each.is_victim) for each in self.accounts.values()
        )
        has_unnamed = min(self.accounts, default=0) < 0
        order = sorted(self.accounts, key=lambda number: self.accounts[number].first_order)
        for position, number in enumerate(order):
            account = self.accounts[number]
            host = account.host or self.numbering.host(number)
            # An error at start-up might have struck the other ranks too, had they got that far.
            has_begun = has_victims or any(each.steps_before for each in account.places())
            rank = Rank(number, host, has_begun=has_begun, label=account.label)
            # An exit code adds nothing where the error behind it is probably one of the unnamed.
            is_spoken_for = has_error or (has_unnamed and number >= 0)
            yield _ended(rank, account, at + position * _TICK_S, is_spoken_for, self.log)

    def evidence(self, attempt: int) -> Evidence:
        log, ranks = self.log, {rank.rank: rank for rank in self._ranks()}
        silent = self._silent()
        is_stalled = any(each.ending == "timed_out" for each in ranks.values())
        has_dumps = any(each.dump for each in self.accounts.values())
        # Often the launcher kills most ranks before they can report. Then silence means nothing.
        is_telling = len(silent) <= max(self.world_size // 4, 1) and min(ranks, default=0) >= 0
        telling = silent if is_telling and (is_stalled or has_dumps) else []
        idle_s = max((t.timeout_s for a in self.accounts.values() if (t := a.timeout)), default=0.0)
        for number in silent:
            ranks.pop(number, None)
        for number in telling:
            ended = Exit(number, self.numbering.host(number), "stopped", None, log.ended_at or 0.0)
            ranks[number] = Rank(number, ended.host, "unreported", exit=ended)
        reports = {n: a.watchdogs for n, a in self.accounts.items() if a.watchdogs and n >= 0}
        parts = watchdog.collectives(reports, telling, self.world_size, log.abort)
        parts |= {n: a.dump.collectives for n, a in self.accounts.items() if a.dump}
        for number, rank in ranks.items():
            rank.parts, rank.idle_s = rank.parts.updated(parts.get(number)), idle_s
        ranks |= self._finished(silent) if not is_stalled else {}
        self._add_loss(ranks)
        reasons = {"cancelled"} if self.stop else set()
        if has_dumps and any(part.pending for part in parts.values()):
            reasons.add("stall")
        hosts = [host for host in log.lost_hosts if host] or list(log.lost_hosts)
        return Evidence(
            list(ranks.values()),
            self.world_size,
            attempt,
            log.ended_at or 0.0,
            final=True,
            stop_reasons=frozenset(reasons),
            lost=[LostNode(None, host, [], is_reported=True) for host in hosts],
            stop=self.stop,
        )

    def _finished(self, silent: Sequence[int]) -> dict[int, Rank]:
        """torchrun mentions every worker that failed or still ran. Any other had exited with 0."""
        unmentioned = self.world_size - self.numbering.workers_seen
        is_one_node = silent and self.numbering.is_one_node(self.world_size)
        if not (self.log.has_summary and is_one_node and unmentioned == len(silent)):
            return {}
        hosts, at = {number: self.numbering.host(number) for number in silent}, self.log.ended_at
        return {
            number: Rank(number, host, "exited", exit=Exit(number, host, "finished", 0, at or 0.0))
            for number, host in hosts.items()
        }

    def _add_loss(self, ranks: dict[int, Rank]) -> None:
        if not (bad := self.log.bad_loss) or (not ranks and bad.place.steps_after < 3):
            return
        episode = Episode(None, bad.value, bad.step, 0.0, None, "serious", is_ranks_own=False)
        holder = ranks.setdefault(next(iter(ranks), UNNAMED), Rank(UNNAMED, "", "unobserved"))
        holder.parts = holder.parts.updated(Loss(bad.step, 0, [episode]))


def _has_failed(exited: Exited | None) -> bool:
    return exited is not None and not exited.was_stopped and exited.code != -signal.SIGTERM


def _ended(rank: Rank, account: Account, at: float, is_spoken_for: bool, log: AttemptLog) -> Rank:
    raised, exited, timeout = account.raised, account.exited, account.timeout
    rank.printed = {name: place.text for name, place in account.printed.items()}
    if timeout and not (raised and timeout.place.is_after(raised.place)):
        # Whatever it raised afterwards came of the collective that never completed.
        said = timeout.place.text
        return replace(rank, exit=Exit(rank.rank, rank.host, "timed_out", None, at, message=said))
    if account.watchdogs and not raised:  # It only passed on another rank's timeout.
        return replace(rank, printed={}, exit=Exit(rank.rank, rank.host, "stopped", None, at))
    code = exited.code if exited else None
    if code is not None and code - 128 in (signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT):
        code = 128 - code  # A shell stood between the launcher and the process.
    if raised:
        error = replace(raised.error, how="uncaught", time=at, message=raised.error.message.strip())
        rank.parts = Parts([Errors([error]), Membership() if raised.is_joining else None])
        code = 1 if code is None or code < 0 else code
    elif not _has_failed(exited) or (is_spoken_for and (code or 0) > 0 and not rank.printed):
        victim = signatures.victim_ending(signatures.strongest(list(rank.printed)))
        said = next(iter(rank.printed.values()), "") if victim else ""
        return replace(
            rank, exit=Exit(rank.rank, rank.host, victim or "stopped", code, at, message=said)
        )
    ended = classify(rank, ObservedEnd(code, at, out_of_memory=log.out_of_memory is not None))
    ended.last_words = account.last_words.text[:300] if account.last_words else ""
    return replace(rank, exit=ended)
