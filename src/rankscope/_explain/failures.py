"""Telling the errors that ended a job from harmless ones, and from those that merely followed."""

import re

from rankscope._diagnosis import errors, signatures
from rankscope._explain.attempt_log import AttemptLog, Place, Raised
from rankscope._model.evidence import Stop

# Other ranks may print a step or two after one has died.
_STEPS_AFTER_DEATH, _LINES_AFTER_DEATH = 2, 300
_LINES_AFTER_THE_END = 4
# These only pass on that some other process has failed.
_RELAYS = re.compile(
    r"ChildFailedError|ProcessRaisedException|ProcessExitedException|CalledProcessError"
    r"|ActorDiedError|RayActorError|EngineDeadError|SystemExit|See root cause above"
    r"|is killed by signal: Terminated|TrainingFailedError|WorkerGroupError"
)
_SIGNALLED = re.compile(r"got signal: (\d{1,2})")


def is_recent(place: Place) -> bool:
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


def stops(log: AttemptLog) -> list[tuple[Stop, Place]]:
    raised = [(stop, each.place) for each in log.raised if (stop := _stop_in(each))]
    return sorted([*log.stops, *raised], key=lambda each: each[1].order)


def fatal_errors(log: AttemptLog) -> list[Raised]:
    """The exceptions that ended processes, in the order of their printing."""
    usable = [each for each in log.raised if each.fate != "ignored" and not _stop_in(each)]
    workers = [each for each in usable if not each.is_launchers and not _is_relay(each)]
    relayed = [each for each in usable if _is_relay(each) and each.fate != "thread"]
    has_exit_code = any(each.code > 0 for each in log.exits)
    has_failed = bool(log.exits or any(is_recent(each.place) for each in relayed))

    fatal = [each for each in workers if each.fate == "fatal"]
    unsure = [each for each in workers if each.fate == "unsure" and is_recent(each.place)]
    if not (has_failed or fatal):
        # With no word from a launcher, only a traceback at the very end shows a failure. A launcher
        # that is known to be there would have spoken.
        is_last = any(each.place.lines_after <= _LINES_AFTER_THE_END for each in unsure)
        unsure = unsure if is_last and not (log.launchers or log.success) else []
    elif log.exits and not has_exit_code:  # Only signals ended them.
        unsure = [each for each in unsure if is_victim(each)]
    if not all(map(is_victim, fatal)):
        return fatal  # Unlabelled tracebacks beside these are copies, as wandb prints them.
    found = [*fatal, *unsure]
    if (has_exit_code or (has_failed and not log.exits)) and all(map(is_victim, found)):
        # A program may log its error and then exit. Output that was buffered can follow it.
        caught = [
            each for each in workers if each.fate in ("caught", "unsure") and each not in found
        ]
        recent = [each for each in caught if is_recent(each.place)]
        found += _latest_kind(
            recent
            or [
                each
                for each in caught
                if each.fate == "unsure"
                and not found
                and each.place.lines_after <= _LINES_AFTER_DEATH
            ]
        )
    launchers = [each for each in usable if each.is_launchers and not _is_relay(each)]
    if not (found or log.exits):
        found = launchers or [each for each in relayed if is_recent(each.place)][:1]
    return sorted(found, key=lambda each: each.place.order)


def _latest_kind(caught: list[Raised]) -> list[Raised]:
    """Of errors that were caught, those like the last that is no peer's doing."""
    own = [each for each in caught if not is_victim(each)]
    kind = (own or caught)[-1].error.type if caught else None
    return [each for each in caught if each.error.type == kind or is_victim(each)]
