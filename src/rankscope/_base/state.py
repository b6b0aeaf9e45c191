"""The mutable state of the process that several modules share.

State that only one module needs is kept in that module.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from rankscope._base.masking.masker import Masker


class Producer(Protocol):
    """Something that produces telemetry on a thread of its own, such as a log tailer."""

    progress: int
    """A number that changes whenever the producer gets work done."""

    def drain(self) -> Callable[[], bool]:
        """Ask it to send what it holds. The returned function says whether it has done so."""

    def finish(self) -> None:
        """Ask it to send the rest and stop, because the process is ending."""

    def abandon(self) -> None:
        """Count what it still holds as dropped."""


class ProcessState:
    def __init__(self) -> None:
        # These two are set when rankscope is imported, so that every later fork inherits them.
        self.first_pid = os.getpid()
        self.fallback_job_id = os.urandom(8).hex()

        self.group: tuple[int, int] | None = None
        """The rank and world size in torch's default process group, once the job has made it."""
        self.training_thread: int | None = None
        """The id of the thread that trains, if that is not the main thread."""
        self.exit_status: int | None = None
        """The status that the process is ending with, for a supervisor that is not its parent."""
        self.proposed_job_id: str | None = None
        """The job id that `rankscope exec` has handed to a torchrun agent in this process."""
        self.console_mid_line = False
        """Whether standard error is in the middle of a line, as it is after a progress bar."""

        self.secrets: set[str] = set()
        """The values to mask. The set is replaced and never changed, so `is` detects a new one."""
        self.masker: Masker | None = None
        """The running pipeline's masker, which also has the user's secret patterns."""
        self.sources: list[Producer] = []
        """The producers that a flush waits for."""

        self.on_change: list[Callable[[], None]] = []
        """Called when the pipeline is replaced, to drop what was cached from the old one."""
        self.on_exit: list[Callable[[int | None], None]] = []
        """Called once before the last flush, with the signal that ends the process, if any."""
        self.on_secrets: list[Callable[[], None]] = []
        """Called when a new secret is learned."""


process = ProcessState()
