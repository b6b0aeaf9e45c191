"""Which of a rank's errors explains what became of it. One that it survived explains nothing."""

from rankscope._diagnosis import signatures
from rankscope._diagnosis.signatures import Signature
from rankscope._model.evidence import Rank
from rankscope._model.finding import FaultCategory
from rankscope._model.parts.errors import Error

# A rank that cleans up after an error may still make a few collectives.
_CLEAN_UP_MOVES = 2
# A queue that a dead thread was filling lasts a few more steps.
_QUEUED_STEPS = 64
_BLOCKED_ON_THREAD = ("/queue.py:", "/threading.py:", "/concurrent/futures/", "/multiprocessing/")


def signature_of(error: Error) -> Signature | None:
    """The errors that led to it are searched too."""
    chain = [*error.context, (error.type, error.message, "")]
    return signatures.match("\n".join(f"{kind}: {message}" for kind, message, _ in chain))


def fatal_error(rank: Rank) -> Error | None:
    """The error that the rank ended on, is still handling, or has not got past."""
    errors: dict[str, Error] = {error.how: error for error in rank.errors}
    for how in ("uncaught", "in_flight", "printed"):
        if how in errors:
            return errors[how]
    handled = errors.get("handled")
    if handled and not handled.steps_since and handled.moves_since <= _CLEAN_UP_MOVES:
        return handled
    return None


def own_error(rank: Rank) -> Error | None:
    """The first error that was not another rank's doing, even if a later one hides it."""
    fatal = fatal_error(rank)
    if fatal and signatures.is_victim(signature_of(fatal)):
        for kind, message, location in fatal.context[:1]:
            first = Error("in_flight", kind, message, fatal.time, location, interrupted=True)
            if not signatures.is_victim(signature_of(first)):
                return first
        return None
    return fatal


def thread_error(rank: Rank) -> Error | None:
    """The death of a thread that the main one now seems to be waiting for."""
    frames = rank.stack.frames[-3:]
    blocked = any(part in frame for frame in frames for part in _BLOCKED_ON_THREAD)
    for error in rank.errors:
        if error.how == "thread" and error.steps_since <= (_QUEUED_STEPS if blocked else 1):
            return error
    return None


def gist(message: str) -> str:
    """One line of a message. A loader's worker puts its own error last, after a traceback."""
    lines = [line.strip() for line in message.strip().split("\n")]
    is_relayed = "Original Traceback" in message
    line = " ".join(lines[: 1 + lines[0].endswith(":")])
    line = f"{lines[0]} {lines[-1]}" if is_relayed else line
    return line if len(line) <= 300 else f"{line[:300].rpartition(' ')[0] or line[:300]} ..."


def describe(error: Error) -> str:
    where = f" at {error.location}" if error.location else ""
    said = gist(error.message)
    return f"{error.type}{where}{': ' if said else ''}{said}"


def detail(error: Error) -> str:
    return f"{error.type}: {error.message}" if error.message else error.type


def meaning(error: Error) -> tuple[FaultCategory, str]:
    """The error's category, and the advice for it."""
    if (signature := signature_of(error)) and not signatures.is_victim(signature):
        meant = f"Most likely {signature.meaning}. " if signature.meaning else ""
        return signature.category, meant + signature.advice
    where = f" at {error.location}" if error.location else ""
    return "code", f"Start with the error{where}."
