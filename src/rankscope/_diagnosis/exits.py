"""How one worker ended, and whether that was its own doing."""

import signal
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from rankscope._base import names
from rankscope._base.records import Attributes
from rankscope._diagnosis import errors, signatures

Ending = Literal["finished", "failed", "lost_peer", "timed_out", "stopped"]

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def signal_name(code: int | None) -> str | None:
    if code is None or code >= 0:
        return None
    try:
        return signal.Signals(-code).name
    except ValueError:
        return f"signal {-code}"


class Exit(NamedTuple):
    rank: int
    host: str
    ending: Ending
    code: int | None
    time: float
    """When its trouble began, as nearly as is known, by its own host's clock."""
    error_type: str = ""
    message: str = ""
    location: str = ""
    out_of_memory: bool = False
    handled: bool = False
    """It caught the error, and then left."""
    last_words: str = ""
    """If it left with no error, the line that it had just written to standard error."""

    @property
    def cause(self) -> str:
        if self.error_type:
            return "exception"
        killed = self.ending == "failed" if self.code is None else self.code < 0
        return "signal" if killed and self.ending != "finished" else "exit"

    @property
    def detail(self) -> str:
        if self.error_type:
            return f"{self.error_type}: {self.message}" if self.message else self.error_type
        if self.cause == "exit":
            return f"exit code {self.code}"
        name = signal_name(self.code) or "an unknown signal"
        return f"{name}{' (out of memory)' if self.out_of_memory else ''}"

    @property
    def act(self) -> str:
        """What it did, to follow the words `rank 1 on host a`."""
        where = f" at {self.location}" if self.location else ""
        said = f": {errors.gist(self.message)}" if self.message else ""
        if self.ending == "stopped":
            return "had not exited yet" if self.code is None else "was stopped by the launcher"
        if self.error_type:
            left = f", and then exited with code {self.code}" if self.handled else ""
            return f"raised {self.error_type}{where}{said}{left}"
        if self.cause == "signal":
            return f"was killed by {self.detail}{where}{said}"
        if self.code is None or self.code < 0:
            return "exited"
        if self.last_words and not said:
            said = f" after printing {self.last_words!r}"
        return f"exited with code {self.code}{said}"

    def attributes(self) -> Attributes:
        found = {
            names.RANK: self.rank,
            names.HOST: self.host,
            names.ENDING: self.ending,
            names.EXIT_CODE: self.code,
            names.EXIT_SIGNAL: signal_name(self.code),
            names.EXIT_TIME: self.time,
            names.EXCEPTION_TYPE: self.error_type,
            names.EXCEPTION_MESSAGE: self.message,
            names.LOCATION: self.location,
            names.OUT_OF_MEMORY: self.out_of_memory or None,
        }
        return {key: value for key, value in found.items() if value not in (None, "")}

    @staticmethod
    def from_attributes(found: Attributes) -> "Exit":
        return Exit(
            found[names.RANK],
            found[names.HOST],
            found[names.ENDING],
            found.get(names.EXIT_CODE),
            found[names.EXIT_TIME],
            found.get(names.EXCEPTION_TYPE, ""),
            found.get(names.EXCEPTION_MESSAGE, ""),
            found.get(names.LOCATION, ""),
            found.get(names.OUT_OF_MEMORY, False),
        )


class Departure(NamedTuple):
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


def classify(rank: int, host: str, seen: Departure, parts: Mapping[str, Any]) -> Exit:
    code = seen.code
    found = Exit(rank, host, "failed", code, seen.ended_at or seen.last_seen)
    exited = code is not None and code >= 0
    forced = code == -signal.SIGKILL and seen.killed
    obeyed = code is None or forced or -code in (seen.stop_signal, *_STOP_SIGNALS)
    was_stopped = seen.alive_at_teardown and (obeyed or exited)
    if was_stopped and seen.ended_at is None:
        return found._replace(ending="stopped")
    if code == 0:  # Whatever was raised, something dealt with it.
        return found._replace(ending="finished")
    error = errors.fatal_error(parts)
    signature = errors.signature_of(error) if error else None
    victim_of = signature.role if signature and signatures.is_victim(signature) else None
    if error and error["how"] != "uncaught" and not exited and not (was_stopped and victim_of):
        error = None  # A signal ended it, and need have nothing to do with that error.
    if error and not (seen.cancelled and error["type"] == "KeyboardInterrupt"):
        return found._replace(
            ending=victim_of or "failed",  # type: ignore[arg-type]
            time=error["time"],
            error_type=error["type"],
            message=error["message"],
            location=error.get("location", ""),
            handled=error["how"] == "handled" and exited,
        )
    if was_stopped and obeyed and not error:
        return found._replace(ending="finished")
    if seen.cancelled and (obeyed or exited):  # A scheduler signals everyone.
        return found._replace(ending="stopped")
    starved = seen.out_of_memory and code in (-signal.SIGKILL, None)
    found = found._replace(location=seen.crash_location, out_of_memory=starved)
    printed = parts.get("printed") or {}
    if not (signature := signatures.strongest(list(printed))):
        return found
    if not signatures.is_victim(signature):
        return found._replace(message=printed[signature.name])
    if exited or code == -signal.SIGABRT:  # How NCCL's watchdog, and gloo's threads, give up.
        return found._replace(ending=signature.role, message=printed[signature.name])  # type: ignore[arg-type]
    return found
