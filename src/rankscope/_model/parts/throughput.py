"""How much data a rank's steps take in."""

from rankscope._model.parts import Part


class BatchSize(Part):
    """The means for one step, over the latest steps that were looked at. None is not known."""

    name = "throughput"

    steps: int
    samples: float | None = None
    tokens: float | None = None
    """Padding is included, as it costs the same time."""
