"""How one worker ended, and whether that was its own doing."""

import re
import signal
from typing import Literal, NamedTuple

from rankscope._base import names
from rankscope._base.records import Attributes

Ending = Literal["finished", "failed", "lost_peer", "timed_out", "stopped"]

_COMMUNICATION = re.compile(r"gloo|nccl|TCPStore|Dist(Network|Store|Backend)Error", re.IGNORECASE)
_TIMEOUT = re.compile(
    r"Timed out waiting|Timed out after|wait timeout after|collective operation timeout"
    r"|failed to pass monitoredBarrier|ran for \d+ milliseconds before timing out"
)
_LOST_PEER = re.compile(
    r"Connection (closed|reset|refused|was likely closed)|Broken pipe|pair closure|connectFullMesh"
    r"|Socket (unexpectedly )?closed|remote process exited|RemoteError|communicator was aborted"
    r"|Failed to recv|timeout from another rank|dump signal due to a collective timeout",
    re.IGNORECASE,
)


def communication_ending(text: str) -> Ending | None:
    """What an error says about the other ranks, if it comes from the communication library."""
    if not _COMMUNICATION.search(text):
        return None
    if _TIMEOUT.search(text):
        return "timed_out"
    return "lost_peer" if _LOST_PEER.search(text) else None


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

    @property
    def cause(self) -> str:
        if self.error_type:
            return "exception"
        return "signal" if self.code and self.code < 0 and self.ending != "finished" else "exit"

    @property
    def detail(self) -> str:
        if self.error_type:
            return f"{self.error_type}: {self.message}" if self.message else self.error_type
        if self.cause == "exit":
            return f"exit code {self.code}"
        return f"{signal_name(self.code)}{' (out of memory)' if self.out_of_memory else ''}"

    @property
    def act(self) -> str:
        """What it did, to follow the words `rank 1 on host a`."""
        where = f" at {self.location}" if self.location else ""
        if self.ending == "stopped":
            return "was stopped by the launcher"
        if self.error_type:
            first_line = self.message.partition("\n")[0][:300]
            return f"raised {self.error_type}{where}{': ' if first_line else ''}{first_line}"
        if self.cause == "signal":
            return f"was killed by {self.detail}{where}"
        return "exited" if self.code is None or self.code < 0 else f"exited with code {self.code}"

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
