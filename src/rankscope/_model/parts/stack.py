"""Where a rank's training thread is. It is sent while the rank makes no progress."""

from typing import Literal

from rankscope._model.parts import Part

WaitsIn = Literal["call", "library", ""]


class Stack(Part):
    name = "stack"

    frames: list[str] = []
    """Outermost first, each as `train.py:41 in load`."""
    place: str = ""
    """The innermost line of the user's own code."""
    waits_in: WaitsIn = ""
    """`call` in a function that waits for other ranks, `library` in torch code that may do so."""
    cpu_share: float | None = None
    """How much of a core the thread has used since it stopped making progress."""
