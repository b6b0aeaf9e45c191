"""From the accounts of an attempt's processes, to the evidence that detectors take."""

import signal
from collections.abc import Sequence

from rankscope._base.interpreter import stacks
from rankscope._diagnosis import signatures
from rankscope._diagnosis.exits import ObservedEnd, classify
from rankscope._explain import watchdog
from rankscope._explain.accounts import Account, Accounts
from rankscope._model.codec import replace
from rankscope._model.evidence import UNNAMED, Evidence, Exit, LostNode, Rank
from rankscope._model.parts import Parts
from rankscope._model.parts.errors import Errors
from rankscope._model.parts.loss import Episode, Loss
from rankscope._model.parts.membership import Membership
from rankscope._model.parts.stack import Stack

# The order of lines says little of the order of failures. So they are dated this far apart, which
# sorts them, and is too little for a detector to be sure of the order.
_TICK_S = 1e-6
# If more of the ranks than this are silent, the launcher killed them before they could report.
_MAX_SILENT_SHARE = 0.25
_MIN_BAD_LOSSES = 3
_HEADER = "Traceback (most recent call last)"


def evidence_of(known: Accounts, attempt: int, at: float) -> Evidence:
    log, silent, accounts = known.log, known.silent(), known.by_rank.values()
    ranks = _those_that_spoke(known, at)
    has_timed_out = any(each.ending == "timed_out" for each in ranks.values())
    are_few = len(silent) <= max(known.world_size * _MAX_SILENT_SHARE, 1) and not known.has_unnamed
    unreported = silent if are_few and (has_timed_out or any(a.dump for a in accounts)) else []
    for number in unreported or _finished(known, silent):
        host = known.numbering.host(number)
        ended = Exit(number, host, "stopped" if unreported else "finished", None, at)
        ranks[number] = Rank(number, host, "unreported" if unreported else "exited", exit=ended)

    reports = {n: a.watchdogs for n, a in known.by_rank.items() if a.watchdogs and n > UNNAMED}
    collectives = watchdog.collectives(reports, unreported, known.world_size, log.abort)
    collectives |= {n: a.dump.collectives for n, a in known.by_rank.items() if a.dump}
    idle_s = max((each.timeout.timeout_s for each in accounts if each.timeout), default=0.0)
    for number, rank in ranks.items():
        rank.parts, rank.idle_s = rank.parts.updated(collectives.get(number)), idle_s

    if (bad := log.bad_loss) and (ranks or bad.place.steps_after >= _MIN_BAD_LOSSES):
        episode = Episode(None, bad.value, bad.step, 0.0, None, "serious", is_ranks_own=False)
        holder = ranks.setdefault(next(iter(ranks), UNNAMED), Rank(UNNAMED, "", "unobserved"))
        holder.parts = holder.parts.updated(Loss(bad.step, 0, [episode]))

    is_stalled = any(each.dump and each.dump.collectives.pending for each in accounts)
    hosts = [host for host in log.lost_hosts if host] or list(log.lost_hosts)
    # Whoever waited for a peer, or lost one, had one, even if the files show no other rank.
    had_peer = any(each.ending in ("timed_out", "lost_peer") for each in ranks.values())
    return Evidence(
        list(ranks.values()),
        max(known.world_size, 1 + had_peer),
        attempt,
        at,
        final=True,
        stop_reasons=frozenset(["cancelled"] * bool(known.stop) + ["stall"] * is_stalled),
        lost=[LostNode(None, host, [], is_reported=True) for host in hosts],
        stop=known.stop,
    )


def _finished(known: Accounts, silent: Sequence[int]) -> Sequence[int]:
    """torchrun mentions every worker that failed or still ran. Any other had exited with 0."""
    unmentioned = known.world_size - known.numbering.workers_seen
    is_complete = known.log.has_summary and known.numbering.is_one_node(known.world_size)
    return silent if is_complete and unmentioned == len(silent) else ()


def _those_that_spoke(known: Accounts, at: float) -> dict[int, Rank]:
    spoke = {number: each for number, each in known.by_rank.items() if each.has_spoken}
    has_victims = any(each.timeout or (each.raised and each.is_victim) for each in spoke.values())
    has_own_error, has_unnamed, found = known.has_own_error, known.has_unnamed, {}
    for position, number in enumerate(sorted(spoke, key=lambda n: spoke[n].first_order)):
        account, time = spoke[number], at + position * _TICK_S
        rank = Rank(number, account.host or known.numbering.host(number), label=account.label)
        # An error at start-up might have struck the other ranks too, had they got that far.
        rank.has_begun = has_victims or any(each.steps_before for each in account.places())
        rank.printed = {
            name: signatures.error_in(place.text) for name, place in account.printed.items()
        }
        # An exit code adds nothing if the error behind it is probably among those known.
        is_redundant = account.has_bare_exit_code and not account.printed
        is_redundant &= has_own_error or (has_unnamed and number > UNNAMED)
        seen = ObservedEnd(_code(account), time, out_of_memory=bool(known.log.out_of_memory))
        found[number] = _ended(rank, account, seen, account.has_failed and not is_redundant)
    return found


def _code(account: Account) -> int | None:
    code = account.exited.code if account.exited else None
    if account.raised:
        return code if code and code > 0 else 1
    if code is not None and code - 128 in (signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT):
        return 128 - code  # A shell stood between the launcher and the process.
    return code


def _ended(rank: Rank, account: Account, seen: ObservedEnd, has_failed: bool) -> Rank:
    raised, timeout = account.raised, account.timeout
    stopped = Exit(rank.rank, rank.host, "stopped", None, seen.last_seen)
    if timeout and not (raised and timeout.place.is_after(raised.place)):
        # Whatever it raised afterwards came of the collective that never completed.
        return replace(
            rank,
            exit=replace(
                stopped, ending="timed_out", message=signatures.error_in(timeout.place.text)
            ),
        )
    if raised:
        said = raised.error.message.strip()
        error = replace(raised.error, how="uncaught", time=seen.last_seen, message=said)
        rank.parts = Parts([Errors([error]), Membership() if raised.is_joining else None])
        if account.is_victim and (
            frames := stacks.frames_in(error.traceback.rpartition(_HEADER)[2])
        ):
            waits_at = Stack(stacks.render(frames), stacks.describe_place(frames), "call")
            rank.parts = rank.parts.updated(waits_at)
    elif account.watchdogs:  # It only passed on another rank's timeout.
        return replace(rank, printed={}, exit=stopped)
    elif not has_failed:
        known = signatures.strongest(list(rank.printed))
        if known and (ending := signatures.victim_ending(known)):
            stopped = replace(stopped, ending=ending, message=rank.printed[known.name])
        return replace(rank, exit=stopped)
    last_words = account.last_words.text[:300] if account.last_words else ""
    return replace(rank, exit=replace(classify(rank, seen), last_words=last_words))
