"""How far a worker has got with what `rankscope profile` asked of it."""

from typing import Literal

from rankscope._model.codec import Struct
from rankscope._model.parts import Part

TRACE_KEY = "rankscope"
"""The key, in a trace's JSON, of its `TraceFacts`."""


def trace_name(request_id: str, rank: int) -> str:
    """A worker leaves its trace under this name in the journal's folder, until it is fetched."""
    return f".profile-{request_id}-{rank}.json"


class Profiling(Part):
    name = "profiling"

    request_id: str
    state: Literal["waiting", "running", "done", "refused"] = "waiting"
    edges: int = 0
    """How many steps have ended since the request."""
    reason: str = ""
    """Why it refused, or stopped early."""


class TraceFacts(Struct):
    first_step: int
    step_s: list[float]
    """The duration of each step in the trace."""
    ended_at: float
    """When the last of them ended. A range that was still open runs on beyond this."""
