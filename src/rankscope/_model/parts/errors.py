"""The exceptions that a rank has raised, whether or not they ended it."""

from typing import Literal, NamedTuple

from rankscope._model.codec import Struct
from rankscope._model.parts import Part

How = Literal["uncaught", "thread", "handled", "in_flight", "printed"]
"""`in_flight` is still being handled. `printed` is known only from the rank's output."""


class EarlierError(NamedTuple):
    type: str
    message: str
    location: str


class Error(Struct):
    how: How
    type: str
    message: str
    time: float
    location: str = ""
    """As `train.py:41`."""
    traceback: str = ""
    thread: str = ""
    """The name of the thread that it ended, if that was not the main one."""
    context: list[EarlierError] = []
    """The errors that led to this one, oldest first."""
    steps_since: int = 0
    moves_since: int = 0
    """How many statuses since then have shown a step, a collective, a send or a receive."""
    interrupted: bool = False
    """It threw the program out of its training loop."""
    went_on: bool = False
    """Before the first step, the program left the handler and logged something ordinary."""
    expected: bool = False
    """The program caught it by its own class, did not report it, and exited with 0."""
    shortages: list[str] = []
    """What the host had run out of at the time."""


class Errors(Part):
    name = "errors"

    errors: list[Error]
    """The latest for each value of `how`, oldest first."""
