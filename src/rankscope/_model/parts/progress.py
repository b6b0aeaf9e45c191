"""How far a rank has got, and what it is busy with when it takes no steps."""

from typing import Literal

from rankscope._model.parts import Part


class StepCount(Part):
    name = "steps"

    count: int
    """The optimizer steps that this process has finished."""


class LongTask(Part):
    """Sent while no probe sees progress. The supervisor checks from outside that it advances."""

    name = "work"

    task: Literal["compiling", "saving"]
