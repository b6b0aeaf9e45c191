"""Making sense of a dump of torch's flight recorder. Nothing here calls torch."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rankscope._base.interpreter import stacks
from rankscope._base.state import process
from rankscope._model.parts.collectives import (
    Collective,
    CollectiveId,
    Collectives,
    Group,
    PendingTransfer,
    RankRange,
)

_RECENT = 12
_MAX_GROUPS = 12
_MAX_TENSORS = 4
_MAX_LISTED_RANKS = 512
_MAX_TRANSFERS = 32
# As `nccl:send 0->3`, with ranks in the group.
_TRANSFER = re.compile(r":(send|recv) \d+(?:->|<-)(\d+)")

Entry = dict[str, Any]
"""One operation, as torch dumps it."""


class RecorderCounters(NamedTuple):
    pending: bool | None = None
    """None if the recorder has nothing to say."""
    total: int = 0


def _is_busy(backend: str, status: Mapping[str, Any]) -> bool:
    enqueued, started, completed = (
        int(status[f"last_{stage}_collective"]) for stage in ("enqueued", "started", "completed")
    )
    if backend == "gloo":
        return enqueued > completed
    # Sends and receives write their own, unrelated numbers here, so only equality means anything.
    # What the device has started is known only with TORCH_NCCL_ENABLE_TIMING.
    return (started if started >= 0 else enqueued) != completed


def read_counters(backend: str, statuses: Mapping[str, Any]) -> RecorderCounters:
    # With TORCH_NCCL_BLOCKING_WAIT there is no watchdog, and the counters never move.
    live = {key: s for key, s in statuses.items() if int(s["last_enqueued_collective"]) >= 0}
    if not live:
        return RecorderCounters()
    pending = any(_is_busy(backend, status) for status in live.values())
    numbers = [int(number) for status in live.values() for number in status.values()]
    return RecorderCounters(pending, hash(tuple(numbers)))


def _compact(ranks: Sequence[int]) -> list[int] | RankRange:
    ranks = sorted(ranks)
    if len(ranks) > 2:
        spread = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0])
        if list(spread) == ranks:
            return RankRange(spread.start, spread.stop, spread.step)
    return ranks if len(ranks) <= _MAX_LISTED_RANKS else []


def _frames(entry: Entry) -> list[stacks.StackFrame]:
    return [(f["filename"], f["line"], f["name"]) for f in reversed(entry.get("frames") or ())]


def _batch_ends(entries: Sequence[Entry]) -> dict[int, int]:
    """For the position of each send or receive, the position of the entry that has its state.

    That is its own entry, or for a batch the `coalesced` entry that follows it.
    """
    ends: dict[int, int] = {}
    open_batches: dict[str, list[int]] = {}
    for at, entry in enumerate(entries):
        batch = open_batches.setdefault(entry["process_group"][0], [])
        if batch and entries[batch[0]]["p2p_seq_id"] != entry["p2p_seq_id"]:
            batch.clear()
        if entry["profiling_name"].endswith(":coalesced") and (batch or entry["is_p2p"]):
            ends |= dict.fromkeys([*batch, at], at)
            batch.clear()
        elif entry["is_p2p"]:
            ends[at] = at
            batch.append(at)
        else:
            batch.clear()
    return ends


def _pending_on_device(
    dump: Mapping[str, Any], transfers: Mapping[int, int], has_captured: bool
) -> set[int]:
    """The positions of NCCL's entries that are really still to finish.

    A group's collectives end in order, so one that never retires, as inside a batch, is over if a
    later one is. Sends and receives end in any order, and have numbers of their own.
    """
    entries, pending = dump.get("entries", []), set()
    finished: set[tuple[int, bool]] = set()
    for at, entry in reversed(list(enumerate(entries))):
        status = dump.get("pg_status", {}).get(str(entry["pg_id"]))
        stream = (entry["pg_id"], at in transfers)
        if transfers.get(at, at) != at:
            is_pending = transfers[at] in pending
        elif entry["retired"] or entry["state"] == "completed":
            finished.add(stream)
            is_pending = False
        elif not status or int(status["last_enqueued_collective"]) < 0:
            # With TORCH_NCCL_BLOCKING_WAIT nothing retires, and the host waits for each in turn.
            is_pending = at == len(entries) - 1
        elif at in transfers and has_captured:  # One that went into a CUDA graph never retires.
            is_last = int(status["last_enqueued_collective"]) == entry["p2p_seq_id"]
            is_busy = status["last_enqueued_collective"] != status["last_completed_collective"]
            is_pending = is_busy and is_last
        else:
            is_pending = at in transfers or stream not in finished
        if is_pending:
            pending.add(at)
    return pending


def _pending_transfers(
    entries: Sequence[Entry],
    leading: Mapping[int, int],
    ranks_by_name: Mapping[str, Sequence[int]],
) -> list[PendingTransfer]:
    first = min(leading.values(), default=None)
    found: list[PendingTransfer] = []
    for at, end in leading.items():
        named = _TRANSFER.search(entries[at]["profiling_name"])
        ranks = ranks_by_name.get(entries[at]["process_group"][0], ())
        if named and int(named[2]) < len(ranks):
            found.append(PendingTransfer(named[1], ranks[int(named[2])], end == first))
    return found[:_MAX_TRANSFERS]


def read_entries(
    backend: str,
    dump: Mapping[str, Any],
    ranks_by_name: Mapping[str, Sequence[int]],
    has_captured: bool = False,
) -> Collectives:
    """`has_captured` says that the process has captured a CUDA graph."""
    entries: list[Entry] = dump.get("entries", [])
    transfers = _batch_ends(entries)
    if backend == "gloo":
        pending = {at for at, entry in enumerate(entries) if not entry["retired"]}
    else:
        pending = _pending_on_device(dump, transfers, has_captured)
    timed = any(e["state"] == "started" or "duration_ms" in e for e in entries)
    groups: dict[str, Group] = {}
    leading: dict[int, int] = {}
    by_group: dict[str, list[tuple[int, bool | None]]] = {}
    seen: set[tuple[int, int]] = set()
    first_at: dict[int, int] = {}
    previous, oldest, last = 0, None, None
    for at, entry in enumerate(entries):
        if at in transfers:
            if at in pending and oldest is None:
                leading[at] = transfers[at]
            continue
        name = entry["process_group"][0]
        site = tuple(_frames(entry)) or str(entry["input_sizes"])
        call = hash((name, entry["profiling_name"], site))
        history = by_group.setdefault(name, [])
        if history and entry["pg_id"] != entries[history[-1][0]]["pg_id"]:
            history.clear()  # The group was destroyed, and its name used again.
        history.append((at, (previous, call) in seen if len(seen) > 1 else None))
        seen.add((previous, call))
        first_at.setdefault(call, at)
        previous, last = call, at
        oldest = at if oldest is None and at in pending else oldest

    firsts = set(first_at.values())

    def key_of(name: str) -> str:
        # Groups that were split from one parent can share a name.
        return f"{backend}:{name}:{min(ranks_by_name.get(name) or [0])}"

    def urgency(name: str) -> tuple[bool, int]:
        return any(at in pending for at, _ in by_group[name]), by_group[name][-1][0]

    for name in sorted(by_group, key=urgency)[-_MAX_GROUPS:]:
        history = by_group[name]
        first = next((n for n, (at, _) in enumerate(history) if at in pending), len(history) - 1)
        # A host that runs ahead of its device may have queued hundreds. The last shows how far.
        shown = dict([*history[max(first - _RECENT + 1, 0) : first + 4], history[-1]])
        description = entries[history[-1][0]]["process_group"][1]
        groups[key_of(name)] = Group(
            label=name if description in ("", "undefined") else description,
            backend=backend,
            ranks=_compact(ranks_by_name.get(name, ())),
            recent=[
                _summary(entries[at], usual, at in firsts, at in pending, timed)
                for at, usual in shown.items()
            ],
        )

    def reference(at: int | None) -> CollectiveId | None:
        if at is None:
            return None
        return CollectiveId(
            key_of(entries[at]["process_group"][0]), entries[at]["collective_seq_id"]
        )

    return Collectives(
        pending=bool(pending),
        is_dumped=True,
        groups=groups,
        oldest=reference(oldest),
        last=reference(last),
        transfer_pending=bool(leading),
        transfers=_pending_transfers(entries, leading, ranks_by_name),
    )


def _summary(
    entry: Entry, usual: bool | None, first_time: bool, pending: bool, timed: bool
) -> Collective:
    return Collective(
        seq=entry["collective_seq_id"],
        op=entry["profiling_name"].partition(":")[2] or entry["profiling_name"],
        sizes=entry["input_sizes"][:_MAX_TENSORS],
        dtypes=entry.get("input_dtypes", [])[:_MAX_TENSORS],
        place=stacks.describe_place(_frames(entry)),
        usual=usual,
        first_time=first_time,
        in_thread=process.training_thread is None
        and any(file.endswith("/threading.py") for file, _, _ in _frames(entry)[:1]),
        pending=pending,
        started=entry["state"] != "scheduled" if timed else None,
    )
