"""What NCCL's watchdog prints when a collective times out, as each rank's collectives."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from rankscope._explain.attempt_log import AttemptLog, Position, Watchdog
from rankscope._explain.prefixes import Speaker
from rankscope._model.evidence import UNNAMED
from rankscope._model.parts.collectives import Collective, CollectiveId, Collectives, Group

KEYWORDS = ("Watchdog caught", "ast enqueued", "entire process down")
# `[Rank 3]` counts within the group. Newer releases also say which group that is.
_WHO = re.compile(r"\[(?:PG (?:ID \d+ PG GUID )?(\w{1,64})(?: ?\((\w{0,80})\))? )?Rank (\d{1,6})\]")
_TIMEOUT = re.compile(
    r"timeout: WorkNCCL\((?:SeqNum=(\d{1,12}), )?OpType=(\w{1,60})(?:, NumelIn=(\d{1,15}))?"
    r"[^)]{0,200}?Timeout\(ms\)=(\d{1,12})"
)
_COUNTERS = re.compile(
    r"ast enqueued (?:NCCL )?work: (-?\d{1,12}), last completed (?:NCCL )?work: (-?\d{1,12})"
)
# Sends and receives have numbers of their own, which differ from rank to rank.
_POINT_TO_POINT = ("send", "recv", "coalesced")


def read(log: AttemptLog, speaker: Speaker, text: str, place: Position) -> bool:
    """Whether it is such a line. Only a rank's first report counts: later ones follow an abort."""
    if "entire process down" in text:
        log.abort = log.abort or place
    timeout, counters = _TIMEOUT.search(text), _COUNTERS.search(text)
    if not ((timeout or counters) and (who := _WHO.search(text))):
        return False
    group = None if who[1] is None else "" if who[1] == "0" or who[2] == "default_pg" else who[1]
    reports = log.watchdogs.setdefault(speaker, [])
    same = (
        each
        for each in reports[-256:]
        if each.group_rank == int(who[3]) and (None in (group, each.group) or group == each.group)
    )
    if (report := next(same, None)) is None:
        reports.append(report := Watchdog(place, int(who[3])))
    report.group = report.group if group is None else group
    was_idle = report.enqueued is not None and report.enqueued <= (report.completed or 0)
    if timeout and not (report.op or was_idle):
        report.op, report.timeout_s = timeout[2].lower().strip("_"), int(timeout[4]) / 1000
        if report.enqueued is None:
            report.seq, report.place = int(timeout[1]) if timeout[1] else None, place
            report.elements = int(timeout[3]) if timeout[3] else None
    if counters and report.enqueued is None:
        report.enqueued, report.completed = max(int(counters[1]), 0), max(int(counters[2]), 0)
    return True


def collectives(
    reports: Mapping[int, Sequence[Watchdog]],
    silent: Collection[int],
    size: int,
    abort: Position | None,
) -> dict[int, Collectives]:
    """By rank, for the groups in which a collective timed out. `silent` ranks reported nothing."""
    by_group: dict[str, dict[int, Watchdog]] = {}
    for rank, own in reports.items():
        for report in own:
            is_default = report.group == "" or (report.group is None and report.group_rank == rank)
            if is_default or report.group:
                by_group.setdefault(report.group or "", {}).setdefault(rank, report)
    found: dict[int, Collectives] = {}
    for name, members in by_group.items():
        timed_out = [each for each in members.values() if each.seq is not None]
        is_one_group = len({each.group_rank for each in members.values()}) == len(members)
        if not timed_out or not is_one_group or any(t.op in _POINT_TO_POINT for t in timed_out):
            continue
        # A subgroup's members are not printed, so a rank that we cannot name may be missing too.
        ranks = [*members, *silent, UNNAMED] if name else list(range(size))
        first = min(each.seq or 0 for each in timed_out)
        for rank, report in members.items():
            # An abort releases the peers' collectives, and they then time out in the next one.
            seq = first if report.place.is_after(abort) and report.seq else report.seq
            recent = _recent(report, seq, timed_out)
            part = found.setdefault(rank, Collectives(on_device=True, is_dumped=True))
            key = f"nccl:{name}"
            part.groups[key] = Group(name or "default_pg", "nccl", ranks, recent)
            if recent[0].pending and part.oldest is None:
                part.pending, part.oldest = True, CollectiveId(key, recent[0].seq)
    return found


def _recent(report: Watchdog, seq: int | None, timed_out: Sequence[Watchdog]) -> list[Collective]:
    if seq is not None and seq == report.seq:
        return [_collective(seq, report.op, report.elements)]
    if seq is None and (report.enqueued or 0) <= (report.completed or 0):
        return [Collective(report.completed or 0, "collective")]
    seq = (report.completed or 0) + 1 if seq is None else seq
    # It has not said what it waits in, so take it to be what most of its peers called.
    calls = Counter((each.op, each.elements) for each in timed_out if each.seq == seq)
    return [_collective(seq, *(calls.most_common(1)[0][0] if calls else ("collective", None)))]


def _collective(seq: int, op: str, elements: int | None) -> Collective:
    return Collective(seq, op, [] if elements is None else [[elements]], pending=True)
