"""Every telemetry name. Users' queries depend on them, so a name here never changes."""

SCOPE = "rankscope"
DEFAULT_GROUP = "torchelastic"

# Identity
SERVICE_NAME = "service.name"
SERVICE_INSTANCE = "service.instance.id"
HOST = "host.name"
PID = "process.pid"
PROCESS_KIND = "rankscope.process.kind"
PROCESS_FAMILY = "rankscope.process.family"
JOB_ID = "job.id"
RUN_ID = "job.run_id"
ATTEMPT = "job.attempt"
RANK = "job.rank"
LOCAL_RANK = "job.local_rank"
NODE_RANK = "job.node_rank"
WORLD_SIZE = "job.world_size"
ROLE = "job.role"
TRIAL = "job.trial"
SCHEDULER_ID = "job.scheduler_id"

# Metrics of any process
PROF_CALLS = "rankscope.prof.calls"
PROF_DURATION = "rankscope.prof.duration"
PROF_DEVICE_DURATION = "rankscope.prof.device_duration"
STALE = "rankscope.metric.stale"
NONFINITE = "rankscope.metric.nonfinite"  # Also the name of the event that goes with it.
OVERFLOW = "rankscope.metric.overflow"
DROPPED = "rankscope.dropped"
DISTRIBUTION_SUFFIX = ".distribution"

# Metrics of a worker under the launcher
STEPS = "rankscope.steps"
STEP_CURRENT = "rankscope.step.current"
STEP_DURATION = "rankscope.step.duration"
PHASE_DURATION = "rankscope.step.phase.duration"
PHASE_DEVICE_DURATION = "rankscope.step.phase.device_duration"
WAITING_DURATION = "rankscope.step.waiting.duration"
WAITING_DEVICE_DURATION = "rankscope.step.waiting.device_duration"
TRAINING_TIME = "rankscope.training.time"
CHECKPOINT_TIME = "rankscope.checkpoint.time"
CHECKPOINTS = "rankscope.checkpoints"
COMPILE_TIME = "rankscope.compile.time"
RECOMPILATIONS = "rankscope.recompilations"
LOADER_START_TIME = "rankscope.loader.start.time"
SAMPLES = "rankscope.samples"
TOKENS = "rankscope.tokens"
DATA_PARALLEL_SIZE = "rankscope.data_parallel.size"
HOTSPOT_SHARE = "rankscope.hotspot.share"
LOSS = "rankscope.loss"
CPU_TIME = "process.cpu.time"
MEMORY = "process.memory.usage"  # Also an attribute of WORKER_EXIT.

# Metrics of a worker's device allocator
DEVICE_ALLOCATED = "rankscope.device.memory.allocated"
DEVICE_RESERVED = "rankscope.device.memory.reserved"
DEVICE_PEAK = "rankscope.device.memory.peak"
DEVICE_LIMIT = "rankscope.device.memory.limit"
DEVICE_RETRIES = "rankscope.device.memory.retries"
DEVICE_FAILURES = "rankscope.device.memory.failures"

# What a framework's trainer logs and does
TRAINER_PREFIX = "trainer."
TRAINER_EVALUATE = "trainer.evaluate"
TRAINER_CHECKPOINT = "trainer.checkpoint"
TRAINER_STEP = "trainer.global_step"

# Metrics of the launcher
JOB_STATE = "rankscope.job.state"
JOB_ATTEMPT = "rankscope.job.attempt"
JOB_TRIAL = "rankscope.job.trial"
JOB_HUNG = "rankscope.job.hung"
JOB_GOODPUT = "rankscope.job.goodput"
JOB_TIME = "rankscope.job.time"
JOB_FINDINGS = "rankscope.job.findings"
WORKER_UP = "rankscope.worker.up"
WORKER_MEMORY = "rankscope.worker.memory"
WORKER_SILENCE = "rankscope.worker.silence"
WORKER_HUNG = "rankscope.worker.hung"
WORKER_STRAGGLING = "rankscope.worker.straggling"
COLLECTIVE_LAG = "rankscope.collective.lag"

# Metrics of a rank's GPU, and their attributes
GPU_UTILIZATION = "hw.gpu.utilization"
GPU_MEMORY = "hw.gpu.memory.usage"
GPU_MEMORY_LIMIT = "hw.gpu.memory.limit"
GPU_MEMORY_UTILIZATION = "hw.gpu.memory.utilization"
GPU_POWER = "hw.power"
GPU_TEMPERATURE = "hw.temperature"
GPU_ERRORS = "hw.errors"
GPU_CLOCK = "rankscope.gpu.clock"
GPU_THROTTLED = "rankscope.gpu.throttled"
GPU_XID = "rankscope.gpu.xid"  # An event.
HARDWARE_ID = "hw.id"
HARDWARE_TYPE = "hw.type"

# Values of PHASE and of TIME_CATEGORY
PHASES = ("data", "forward", "backward", "optimizer", "other")
TIME_CATEGORIES = (
    *("training", "repeated", "startup", "compile", "checkpoint"),
    *("hung", "restart", "queued", "other"),
)

# Values of JOB_STATE, ordered so that the maximum over a job's nodes is the job's state.
JOB_STATES = {"succeeded": 0, "running": 1, "rendezvous": 2, "cancelled": 3, "failed": 4}

# Events of the launcher
LIFECYCLE_PREFIX = "rankscope."
JOB_START = "rankscope.job.start"
JOB_END = "rankscope.job.end"
RENDEZVOUS_START = "rankscope.rendezvous.start"
RENDEZVOUS_WAIT = "rankscope.rendezvous.wait"
ATTEMPT_START = "rankscope.attempt.start"
ATTEMPT_END = "rankscope.attempt.end"
WORKER_EXCEPTION = "rankscope.worker.exception"
WORKER_VERSIONS = "rankscope.worker.versions"
WORKER_STEPS = "rankscope.worker.steps"
WORKER_STACKS = "rankscope.worker.stacks"
WORKER_PROFILE = "rankscope.worker.profile"
WORKER_CENSUS = "rankscope.worker.census"
WORKER_EXIT = "rankscope.worker.exit"
FINDING = "rankscope.finding"
FINDING_END = "rankscope.finding.end"
EVIDENCE = "rankscope.evidence"
HANG = "rankscope.hang"
HANG_END = "rankscope.hang.end"
STRAGGLER = "rankscope.straggler"
STRAGGLER_END = "rankscope.straggler.end"

# Attributes of metrics
FUNCTION = "prof.function"
OUTCOME = "prof.outcome"
PHASE = "step.phase"
TIME_CATEGORY = "time.category"
GROUP = "metric.group"
METRIC_NAME = "metric.name"
METRIC_VALUE = "metric.value"
ERROR_TYPE = "error.type"
SERIES_OVERFLOW = "otel.metric.overflow"
SIGNAL = "signal"
REASON = "reason"
TRACE_ID = "job.trace_id"

# Attributes of spans and log records
EVENT_NAME = "event.name"
EVENT_SOURCE = "event.source"
EVENT_TYPE = "event.type"
RDZV_PREFIX = "rdzv."
RDZV_STATE = "rdzv.node_state"
FILE_PATH = "log.file.path"
IOSTREAM = "log.iostream"
EXCEPTION_TYPE = "exception.type"
EXCEPTION_MESSAGE = "exception.message"
STACKTRACE = "exception.stacktrace"
LOCATION = "code.location"
LOGGER = "logger.name"
CODE_FILE = "code.file.path"
CODE_LINE = "code.line.number"
CODE_FUNCTION = "code.function.name"
STEP_NUMBER = "step.number"
STEP_WAITING = "step.waiting_s"
SAMPLED_AS = "rankscope.sampled_as"
UNFINISHED = "rankscope.unfinished"
DROPPED_ATTRIBUTES = "rankscope.dropped_attributes"

# Attributes of the launcher's events
STATUS = "job.status"
STOP_REASON = "attempt.stop_reason"
SUMMARY = "attempt.summary"
IS_FROM_LOGS = "attempt.is_from_logs"
SIGNATURES = "job.signatures"
COMMAND = "job.command"
RANKS = "job.node_ranks"
NODES = "job.nodes"
JOB_NAME = "job.name"
REQUEUES = "job.requeues"
LAUNCHED_AT = "job.launched_at"
STACKS = "profile.stacks"
NUMBERING_JSON = "steps.json"
SETTING_PREFIX = "setting."
EXIT_CODE = "process.exit.code"
EXIT_SIGNAL = "process.exit.signal"
EXIT_TIME = "worker.exit_time"
ENDING = "worker.ending"
VERDICT = "worker.verdict"
OUTPUT = "worker.output"
OUT_OF_MEMORY = "worker.out_of_memory"
CULPRIT_RANK = "culprit.rank"
CULPRIT_HOST = "culprit.host"
CULPRIT_CAUSE = "culprit.cause"
CULPRIT_DETAIL = "culprit.detail"
CULPRIT_CERTAIN = "culprit.certain"
FINDING_PREFIX = "finding."
FINDING_FINAL = "finding.final"
FINDING_AT = "finding.at"
FINDING_EVIDENCE = "finding.evidence"
FINDING_EVIDENCE_TYPE = "finding.evidence_type"
EVIDENCE_JSON = "evidence.json"
EVIDENCE_VERSION = "evidence.version"
HANG_IDLE = "hang.idle_s"
HANG_SUSPECTS = "hang.suspects"
HANG_GROUPS = "hang.groups"
LAG = "straggler.lag_s"
LAG_SHARE = "straggler.share"

# Attributes whose values we write ourselves, and that readers depend on. They are never masked.
VERBATIM = frozenset(
    [
        *(SERVICE_INSTANCE, HOST, PROCESS_KIND, JOB_ID, TRACE_ID, IOSTREAM, SAMPLED_AS, OUTCOME),
        *(STATUS, STOP_REASON, EXIT_SIGNAL, ENDING, VERDICT, CULPRIT_HOST, CULPRIT_CAUSE),
        *(FINDING_PREFIX + name for name in ("kind", "severity", "category", "detector", "key")),
        *(PROCESS_FAMILY, FINDING_EVIDENCE_TYPE, f"{FINDING_PREFIX}includes"),
        *(SCHEDULER_ID, JOB_NAME, NUMBERING_JSON),
        EVIDENCE_JSON,  # It is masked before it becomes JSON.
    ]
)
# The fields of the model that hold such values. Any other text in it is masked as the job's own.
OWN_FIELDS = frozenset(
    [
        *("kind", "severity", "category", "cause", "host", "hosts", "condition", "ending"),
        *("how", "type", "error_type", "waits_in", "weight", "throttled", "task"),
        *("op", "backend", "dtypes", "oldest", "last", "counts"),
        *("source", "phase", "state", "activity"),
        *("sums", "coverage", "unsynced_by", "sampler"),
    ]
)
# Our own keys and values. A secret that happens to equal one must not make the data unreadable.
OWN_WORDS = frozenset(
    [value for name, value in globals().items() if name.isupper() and isinstance(value, str)]
    + [*JOB_STATES, "ranks", "condition", "waiting", "last_collective", "stack"]
    + ["idle_s", "stacks", "cause", "detail", "lag_s", "share", "function"]
    + [FINDING_PREFIX + name for name in ("summary", "advice", "ranks", "hosts", "certain", "at")]
    + [FINDING_PREFIX + name for name in ("began_at", "noticed_at", "ended_at", "step", "cost_s")]
    + [FINDING_PREFIX + name for name in ("last_step", "is_stall", "was_replaced")]
    + [FINDING_PREFIX + name for name in ("trial", "role", "note")]
    + [*VERBATIM]
)
