"""All that is mutable and belongs to the process as a whole. The rest belongs to a pipeline."""

import os
from collections import deque
from collections.abc import Callable
from typing import Any


class ProcessState:
    """A field typed `Any` holds an object of a higher layer, which alone reads it."""

    def __init__(self) -> None:
        # Who this process is. Forks inherit the first two, and so can tell that they are forks.
        self.first_pid = os.getpid()
        self.lone_job_id = os.urandom(8).hex()
        self.role = ("child", 0)
        self.group: tuple[int, int] | None = None
        """The rank and the size in torch's default process group, once that has been seen."""
        self.training_thread: int | None = None
        """If it is not the main one."""
        self.exit_status: int | None = None
        """As far as the process can tell, for a supervisor that is not its parent."""
        self.worker: Any = None
        self.secret_sender: Any = None
        self.candidate: Any = None
        self.proposed_job_id: str | None = None

        # Our own trouble. Appending is atomic, so a signal handler can count a drop too.
        self.warned: set[object] = set()
        self.drops: deque[tuple[Any, str, int]] = deque()

        self.console_mid_line = False
        """The workers' last output on standard error did not end its line, as a bar does not."""

        self.secrets: set[str] = set()
        self.patched: set[tuple[str, str]] = set()

        # The pipeline, and what it is built from.
        self.options: Any = None
        self.settings: Any = None
        self.pipeline: Any = None
        self.active: Any = None
        """The pipeline, if telemetry has somewhere to go."""
        self.starting_thread: int | None = None
        self.needs_attention = False
        """The job's next call must reread the settings, or watch SIGTERM again."""
        self.provisional = False
        """A launcher started the pipeline, and the job has not used it yet."""
        self.variables_at_start: set[tuple[str, str]] = set()
        self.exit_deadline: Any = None
        self.signal_watch: Any = None
        self.grpc_sender: Any = None
        self.sources: list[Any] = []

        self.on_change: list[Callable[[], None]] = []
        """Told when the pipeline is replaced, to drop what they cached from the old one."""
        self.on_exit: list[Callable[[int | None], None]] = []
        """Run once before the last flush, and told which signal, if any, ends the process."""
        self.on_secrets: list[Callable[[], None]] = []

        # What the job has registered. It outlasts any pipeline.
        self.destinations: dict[str, dict[Any, Callable[[], Any]]] = {}
        self.metric_handlers: dict[str | None, Any] = {}
        self.metric_shortcuts: dict[Any, dict[Any, tuple[list[float], float]]] = {}
        self.sites: dict[tuple[str, str | None, bool | None], Any] = {}

        # Where torch's own events go, if a launcher wants to place them itself.
        self.torch_event_sink: Callable[[Any], None] | None = None
        self.observed_logs_specs: tuple[type, ...] = ()
        self.run_directories: dict[str, str | None] = {}


process = ProcessState()
