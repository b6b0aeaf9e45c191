"""Which pipeline is running. `runtime.py` changes it, and the rest of this package reads it."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rankscope._base.settings import Settings
    from rankscope._telemetry.pipeline import Pipeline


class TelemetryState:
    def __init__(self) -> None:
        self.settings: Settings | None = None
        """None until the settings have been read."""
        self.pipeline: Pipeline | None = None
        self.active: Pipeline | None = None
        """The same pipeline, or None if it only serves calls that name their own destination."""


running = TelemetryState()
