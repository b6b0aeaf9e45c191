"""Settings that are known to waste time: of the compiler, the loaders and the CPUs."""

from rankscope._model.codec import Struct
from rankscope._model.finding import Details, Subject
from rankscope._model.parts import Part


class Recompiled(Struct):
    """A function that `torch.compile` has compiled more than once."""

    function: str
    file: str
    line: int
    first_at: float
    """When it was compiled for the second time."""
    first_step: int
    last_at: float
    last_step: int
    times: int = 0
    """These and the seconds leave out its first compilation."""
    seconds: float = 0.0
    steps: int = 0
    """In how many different steps it was recompiled."""
    guard: str = ""
    """The last one that failed, in torch's words."""
    is_static: bool = False
    """Dynamic shapes are turned off for it."""
    has_hit_limit: bool = False
    """torch has given up, and runs it uncompiled whenever its guards fail."""


class Recompilations(Part):
    name = "compile"

    functions: list[Recompiled]
    """The costliest first."""


class Recompilation(Details):
    function: str
    file: str
    line: int
    guard: str
    recompilations: int
    cost_s: float
    has_hit_limit: bool

    def subject(self) -> Subject:
        return Subject("step_time")


class Restarts(Struct):
    """The times that the rank's loaders started their workers again."""

    count: int
    seconds: float
    """What persistent workers would have saved: starting, warming up, and shutting down."""
    first_at: float
    first_step: int
    share: float
    """Of the time that the latest few epochs took."""
    last_at: float
    is_rebuilt: bool
    """The job makes a new DataLoader each time, so `persistent_workers` alone would not help."""


class Loading(Part):
    name = "loaders"

    workers: int | None
    """Of the DataLoader that gives the most batches. None if the job has none."""
    restarts: Restarts | None = None


class Cpus(Part):
    name = "cpus"

    threads: int
    """torch's threads for one operator."""
    allowed: list[tuple[int, int]]
    """The first and last of each run of cores on which the training thread may run."""
    available: int
    """How many cores the host, or its container, has."""
    quota: float | None
    """The container's limit on CPU time, in cores."""
    has_busy_threads: bool
    """Other threads of the process use a good part of the CPU time that the training one does."""

    @property
    def cores(self) -> frozenset[int]:
        return frozenset(core for first, last in self.allowed for core in range(first, last + 1))


class CpuContention(Details):
    cause: str
    """`pinned` or `threads`."""
    ranks_on_cores: int
    threads: int
    cores: float
    share: float
    """Of a step, for which the training thread was ready to run and had no core."""

    def subject(self) -> Subject:
        return Subject("step_time")
