"""Telling the errors that ended a job from harmless ones, and from those that merely followed."""

import re
import signal
from collections.abc import Sequence

from rankscope._diagnosis import errors, signatures
from rankscope._explain.attempt_log import AttemptLog, Position, Raised
from rankscope._model.evidence import Stop

# Other ranks may print a step or two after one has died.
_STEPS_AFTER_DEATH, _LINES_AFTER_DEATH = 2, 300
_LINES_AFTER_THE_END = 4
# These only pass on that some other process has failed.
_RELAYS = re.compile(
    r"ChildFailedError|ProcessRaisedException|ProcessExitedException|CalledProcessError"
    r"|RayTaskError|ActorDiedError|RayActorError|EngineDeadError|SystemExit|See root cause above"
    r"|is killed by signal: Terminated|TrainingFailedError|WorkerGroupError"
)
_TRANSIENT = re.compile(r"Connection|Timeout|HTTP|URL|SSL")
_SIGNALLED = re.compile(r"got signal: (\d{1,2})")


def is_recent(place: Position) -> bool:
    """Whether the job has not trained on, or printed much, since."""
    return place.steps_after <= _STEPS_AFTER_DEATH and place.lines_after <= _LINES_AFTER_DEATH


def is_victim(raised: Raised) -> bool:
    return signatures.is_victim(errors.signature_of(raised.error))


def _is_relay(raised: Raised) -> bool:
    return bool(_RELAYS.search(f"{raised.error.type}: {raised.error.message[:300]}"))


def _stop_in(raised: Raised) -> Stop | None:
    if raised.error.type == "KeyboardInterrupt":
        return Stop(2)
    signalled = _SIGNALLED.search(raised.error.message)
    return Stop(int(signalled[1])) if signalled and raised.error.type == "SignalException" else None


def outside_stop(log: AttemptLog, fatal: Sequence[Raised]) -> tuple[Stop, Position] | None:
    """None if a failure came first, as a scheduler also stops what is left of a failed job."""
    raised = [(stop, each.place) for each in log.raised if (stop := _stop_in(each))]
    stops = sorted([*log.stops, *raised], key=lambda each: each[1].order)
    if not stops or log.lost_hosts:
        return None
    # A time limit says more than a cancel, and that says more than a bare signal.
    stop, place = min(stops, key=lambda s: (s[0].reason in (None, "cancelled"), not s[0].reason))
    failed = [each.place for reports in log.watchdogs.values() for each in reports if each.op]
    failed += [each.place for each in fatal if errors.ending_of(each.error) != "lost_peer"]
    failed += [log.out_of_memory] if log.out_of_memory else []
    if stop.reason in (None, "cancelled"):
        obeyed = (-signal.SIGTERM, -signal.SIGINT)
        failed += [
            each.place for each in log.exits if not (each.code in obeyed or each.was_stopped)
        ]
    if not all(any(each.is_after(at) for _, at in stops) for each in failed):
        return None
    return Stop(next((each.signal for each, _ in stops if each.signal), None), stop.reason), place


def fatal_errors(log: AttemptLog) -> list[Raised]:
    """The exceptions that ended processes, in the order of their printing."""
    usable = [
        each for each in log.raised if each.fate not in ("ignored", "thread") and not _stop_in(each)
    ]
    relays = [each for each in usable if _is_relay(each) and is_recent(each.place)]
    own = [each for each in usable if not _is_relay(each)]
    workers = [each for each in own if not each.is_launchers]
    found = [each for each in workers if each.fate == "fatal"]
    if not all(map(is_victim, found)):
        return found  # Unlabelled tracebacks beside these are copies, as wandb prints them.
    unsure = [each for each in workers if each.fate == "unsure" and is_recent(each.place)]
    if any(each.code > 0 for each in log.exits) or (relays and not log.exits):
        found += unsure
        if not log.exits:  # Ray catches a worker's error, prints it, and fails later.
            found += [each for each in workers if each.fate == "caught" and is_recent(each.place)]
        if all(map(is_victim, found)):
            found += _logged_last([each for each in workers if each not in found], bool(found))
    elif log.exits:  # Only signals ended the processes.
        found += filter(is_victim, unsure)
    elif found or _ends_on(unsure, log):
        found += unsure
    if not (found or log.exits):
        found = [each for each in own if each.is_launchers] or relays[:1]
    return sorted(found, key=lambda each: each.place.order)


def _ends_on(raised: Sequence[Raised], log: AttemptLog) -> bool:
    """With no launcher to say so, only a traceback at the very end shows that the job failed."""
    last = raised[-1] if raised else None
    if not last or last.place.lines_after > _LINES_AFTER_THE_END or log.launchers or log.success:
        return False
    is_retried = len(raised) > 1 and _TRANSIENT.search(last.error.type)
    is_childs = last.error.location.startswith("<string>")  # It is from `python -c`.
    return not (is_retried or is_childs)


def _logged_last(raised: Sequence[Raised], has_victims: bool) -> list[Raised]:
    """A program may log its error and then exit. Returns those like the last, and the victims'."""
    likely = [each for each in raised if is_recent(each.place)]
    if not (likely or has_victims):  # Steps that were waiting in a buffer can follow a traceback.
        likely = [
            e for e in raised if e.fate == "unsure" and e.place.lines_after <= _LINES_AFTER_DEATH
        ]
    own = [each for each in likely if not is_victim(each)]
    return [each for each in likely if is_victim(each) or each.error.type == own[-1].error.type]
