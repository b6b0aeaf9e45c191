"""How one worker ended, and whether that was its own doing."""

import signal
from typing import NamedTuple

from rankscope._diagnosis import errors, signatures
from rankscope._model.codec import replace
from rankscope._model.evidence import Exit, Rank

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def signal_name(code: int | None) -> str | None:
    if code is None or code >= 0:
        return None
    try:
        return signal.Signals(-code).name
    except ValueError:
        return f"signal {-code}"


def detail(ended: Exit) -> str:
    """The error, signal or exit code that ended a worker."""
    if ended.error_type:
        return f"{ended.error_type}: {ended.message}" if ended.message else ended.error_type
    if ended.cause == "exit":
        return f"exit code {ended.code}"
    name = signal_name(ended.code) or "an unknown signal"
    return f"{name}{' (out of memory)' if ended.out_of_memory else ''}"


def describe(ended: Exit) -> str:
    """What the worker did, in words that follow `rank 1 on host a`."""
    where = f" at {ended.location}" if ended.location else ""
    said = f": {errors.gist(ended.message)}" if ended.message else ""
    if ended.ending == "stopped":
        return "had not exited yet" if ended.code is None else "was stopped by the launcher"
    if ended.error_type:
        left = f", and then exited with code {ended.code}" if ended.handled else ""
        return f"raised {ended.error_type}{where}{said}{left}"
    if ended.cause == "signal":
        return f"was killed by {detail(ended)}{where}{said}"
    if ended.code is None or ended.code < 0:
        return "exited"
    if ended.last_words and not said:
        said = f" after printing {ended.last_words!r}"
    return f"exited with code {ended.code}{said}"


def signature_of(ended: Exit) -> signatures.Signature | None:
    return signatures.match(f"{ended.error_type}: {ended.message}")


class ObservedEnd(NamedTuple):
    """What the supervisor saw of a worker's end."""

    code: int | None
    last_seen: float
    ended_at: float | None = None
    """When its code returned or raised, unless that was only its answer to being stopped."""
    alive_at_teardown: bool = False
    stop_signal: int = signal.SIGTERM
    cancelled: bool = False
    killed: bool = False
    """The launcher, or the supervisor, resorted to SIGKILL."""
    out_of_memory: bool = False
    crash_location: str = ""


def classify(rank: Rank, seen: ObservedEnd) -> Exit:
    code = seen.code
    found = Exit(rank.rank, rank.host, "failed", code, seen.ended_at or seen.last_seen)
    exited = code is not None and code >= 0
    forced = code == -signal.SIGKILL and seen.killed
    obeyed = code is None or forced or -code in (seen.stop_signal, *_STOP_SIGNALS)
    was_stopped = seen.alive_at_teardown and (obeyed or exited)
    if was_stopped and seen.ended_at is None:
        return replace(found, ending="stopped")
    if code == 0:  # Any error that it raised was caught.
        return replace(found, ending="finished")
    error = errors.fatal_error(rank)
    signature = errors.signature_of(error) if error else None
    victim_of = signatures.victim_ending(signature)
    if error and error.how != "uncaught" and not exited and not (was_stopped and victim_of):
        error = None  # A signal ended it, and need have nothing to do with that error.
    if error and not (seen.cancelled and error.type == "KeyboardInterrupt"):
        return replace(
            found,
            ending=victim_of or "failed",
            time=error.time,
            error_type=error.type,
            message=error.message,
            location=error.location,
            handled=error.how == "handled" and exited,
        )
    if was_stopped and obeyed and not error:
        return replace(found, ending="finished")
    if seen.cancelled and (obeyed or exited):  # A scheduler signals the workers directly.
        return replace(found, ending="stopped")
    starved = seen.out_of_memory and code in (-signal.SIGKILL, None)
    found = replace(found, location=seen.crash_location, out_of_memory=starved)
    printed = rank.printed
    if not (signature := signatures.strongest(list(printed))):
        return found
    if not (victim_of := signatures.victim_ending(signature)):
        return replace(found, message=printed[signature.name])
    if exited or code == -signal.SIGABRT:  # NCCL's watchdog and gloo's threads abort.
        return replace(found, ending=victim_of, message=printed[signature.name])
    return found
