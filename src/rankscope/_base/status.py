"""What a worker tells its supervisor: JSON messages, in which each probe has a part of its own.

A reader ignores keys that it does not know. `VERSION` changes only if a key changes its meaning.
"""

import signal
import zlib
from typing import Any, Literal, TypedDict

VERSION = 1
INTERVAL_S = 0.5
MAX_BYTES = 2**17
# Asks a worker that holds the GIL for its stack. Far from the signals that frameworks use.
STACK_SIGNAL: int | None = signal.SIGRTMAX - 3 if hasattr(signal, "SIGRTMAX") else None


class Status(TypedDict):
    version: int
    pid: int
    progress: int
    """Rises whenever a probe has seen the worker move."""
    moves: int
    """Rises only with training: steps, collectives, sends and receives."""
    has_begun: bool
    """Whether it has shown itself to be a job whose progress can be seen."""
    blind: bool
    """A probe that sees progress has failed, so the lack of it means nothing."""
    failed_probes: dict[str, str]
    sigterm_pipe: tuple[int, tuple[int, ...]] | None
    """The descriptor and inode of a pipe in which SIGTERM waits until our flush gets the GIL.

    That descriptor is open only while the signal would, without us, end the process at once.
    """
    ended_at: float | None
    """When its code returned or raised."""
    exit_status: int | None
    parts: dict[str, Any]


class Secrets(TypedDict):
    """Sent before the worker can print them."""

    secrets: list[str]
    patterns: list[tuple[str, int]]


class LogRecord(TypedDict, total=False):
    """One of Python's, in the worker's spool. For a record's second handler, it has only `text`."""

    text: str
    """What the handler is about to print."""
    time: int
    level: int
    message: str
    fields: dict[str, Any]
    stream: str
    span: tuple[int, int, bool] | None


class Stack(TypedDict):
    """Part `stack`, while there is no progress: the main thread's."""

    frames: list[str]
    place: str
    waits_in: Literal["call", "library", ""]
    """A call that waits for other ranks, or torch code that probably does."""
    cpu_share: float


LongTask = Literal["compiling", "saving"]
"""Part `work`, while there is no progress. The supervisor sees from outside whether it advances."""


class Stretch(TypedDict):
    """A rank's latest windows of one length. Times are means for a step."""

    own_s: list[float]
    """For each window, oldest first: the time in which it neither waited for peers nor paused."""
    noise_s: float
    """By how much that usually differs from window to window."""
    steps: int
    until_step: int
    period_s: float
    """From one step to the next, with everything in it."""
    phases_s: list[float]
    """Its own time, in the order of `names.PHASES`."""
    waiting_s: float
    collecting_s: float
    cpu_wait_s: float
    loader_s: float | None
    """The shortest step with which its prefetching loader could keep up."""
    loader_error_s: float
    """Two standard errors, as that comes from samples."""
    functions: dict[str, float]
    """Its costliest `@prof` functions."""
    totals: list[tuple[int, float, float]]
    """Steps, seconds and own seconds so far: at each edge of its windows, and at its last step."""
    totals_at: float
    """When that last step ended."""


class Slowdown(TypedDict):
    since: float
    for_s: float
    best_s: list[float]
    """A step, its own time in each phase, and its waiting: in the rank's best stretch so far."""
    now_s: list[float]


class Timing(TypedDict):
    """Part `phases`."""

    first_step_at: float | None
    training_s: float
    checkpoint_s: float
    steps: int
    """Since its warm-up, as is `own_s`."""
    own_s: float
    stretches: dict[str, Stretch]
    """By the length of their windows, in half seconds. Empty if its clock cannot be trusted."""
    has_queue: bool
    """It takes its batches from a queue that is not a DataLoader's."""
    upstream: int | None
    """In a pipeline, the rank of the stage before."""
    passes: int
    """Backward passes in a step."""
    slowdown: Slowdown | None


class Collective(TypedDict):
    seq: int
    op: str
    sizes: list[list[int]]
    dtypes: list[str]
    place: str
    usual: bool | None
    """Whether this call has followed the same predecessor before. None if there is no history."""
    first_time: bool
    """Whether this is the first recorded call from its line."""
    in_thread: bool
    """Whether a Python thread other than the main one made it."""
    pending: bool
    started: bool | None
    """Whether the device has reached it. Only known with NCCL's timing on."""


class Group(TypedDict):
    label: str
    backend: str
    ranks: list[int] | dict[str, int]
    """Its members, listed or as the `start`, `stop` and `step` of a range."""
    recent: list[Collective]


PendingTransfer = tuple[str, int, bool]
"""`send` or `recv`, the peer, and whether it is in the rank's oldest pending batch."""


class Collectives(TypedDict, total=False):
    """Part `collectives`. The groups and what follows come only with a stall or an error."""

    pending: bool
    on_device: bool
    """Its collectives run on a device, so the host can be anywhere while they wait."""
    groups: dict[str, Group]
    oldest: tuple[str, int] | None
    """The group and number of the first pending collective."""
    last: tuple[str, int] | None
    transfer_pending: bool
    """On the device, a send or a receive comes before any pending collective."""
    transfers: list[PendingTransfer]
    """Those sends and receives."""
    unrecorded: str
    """A backend of the job's whose collectives are in no recorder that we can read."""


class Transfers(TypedDict):
    """Part `p2p`, while there is no progress."""

    counts: list[tuple[str, int, int, int]]
    """The group, the peer, and how many sends and receives have been posted."""
    last: list[tuple[str, int, list[int]]]
    """The latest operations, with their peers and sizes."""
    usual: bool


class Error(TypedDict, total=False):
    """An item of part `errors`, oldest first."""

    how: Literal["uncaught", "thread", "handled", "in_flight", "printed"]
    type: str
    message: str
    location: str
    traceback: str
    time: float
    thread: str
    context: list[tuple[str, str, str]]
    """The type, message and location of the errors that led to it, oldest first."""
    steps_since: int
    moves_since: int
    interrupted: bool
    """Whether it threw the program out of its training loop."""
    went_on: bool
    """Before any step: the program has left the handler, and logged something ordinary."""
    expected: bool
    """The program caught it by its class, did not report it, and exited with 0."""
    shortages: list[str]


class Gpu(TypedDict, total=False):
    """Part `gpu`. The worker gives `uuid`, and the supervisor adds what NVML says of it."""

    uuid: str
    index: int
    """As `nvidia-smi` numbers it."""
    clock_hz: float
    throttled: list[str]
    """Why its clock was held down for most of the last half minute."""
    xids: list[tuple[int, float]]
    """The number and latest time of each kind of error that the driver has reported."""
    ecc_errors: int
    """Uncorrectable ones, since the worker began to use it."""
    ecc_error_at: float
    lost: bool
    unresponsive: bool
    """NVML has stopped answering about it."""


class Episode(TypedDict):
    """A run of values of the loss, or of one metric, that were not finite."""

    metric: str | None
    """None for the loss."""
    value: str
    step: int | None
    """Of the first value, from 0. None if no optimizer has been seen to step."""
    age_s: float
    began_at: float
    finite_at: int | None
    """The step at which it was finite again."""
    ended_at: float | None
    """The time of that."""
    weight: Literal["serious", "unsettled", "routine"]
    """It is too early to tell whether an unsettled one is routine, as a skipped step is."""


class Values(TypedDict):
    """Part `loss`."""

    step: int | None
    """The latest whose loss has been read."""
    metrics: int
    """The `metric_bit` of each metric that has been recorded."""
    episodes: list[Episode]
    """Of the loss and of the metrics, the first that is over and the first that is not."""


def metric_bit(name: str) -> int:
    """Lets a status say in one number which metrics a rank may have."""
    return 1 << zlib.crc32(name.encode()) % 62


def members(group: Group) -> range | list[int]:
    ranks = group["ranks"]
    return range(ranks["start"], ranks["stop"], ranks["step"]) if isinstance(ranks, dict) else ranks
