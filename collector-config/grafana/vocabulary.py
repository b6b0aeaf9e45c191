"""rankscope's telemetry names, as Prometheus 3 and Loki spell them."""

from rankscope._base import names

# The longest `OTEL_METRIC_EXPORT_INTERVAL` that the panels and alerts allow for.
LONGEST_INTERVAL_S = 20
# One export may be late. Prometheus itself would show a dead process's values for five minutes.
FRESH = f"{2 * LONGEST_INTERVAL_S + 5}s"


def label(name: str) -> str:
    return name.replace(".", "_")


def metric(name: str, *suffixes: str) -> str:
    return "_".join((label(name), *suffixes))


JOB, RANK, ATTEMPT, HOST = map(label, (names.JOB_ID, names.RANK, names.ATTEMPT, names.HOST))
FUNCTION, OUTCOME, ERROR_TYPE = map(label, (names.FUNCTION, names.OUTCOME, names.ERROR_TYPE))
METRIC_NAME, GROUP, KIND = map(label, (names.METRIC_NAME, names.GROUP, names.PROCESS_KIND))
EVENT, TRACE_ID = label(names.EVENT_NAME), label(names.TRACE_ID)
PHASE, CATEGORY, GPU = map(label, (names.PHASE, names.TIME_CATEGORY, names.HARDWARE_ID))
ROLE, CODE_FUNCTION, CODE_FILE = map(label, (names.ROLE, names.CODE_FUNCTION, names.CODE_FILE))
FINDING_KIND, SEVERITY = (label(names.FINDING_PREFIX + each) for each in ("kind", "severity"))

CALLS = metric(names.PROF_CALLS, "total")
DURATION = metric(names.PROF_DURATION, "seconds")
DEVICE_DURATION = metric(names.PROF_DEVICE_DURATION, "seconds")
STEPS = metric(names.STEPS, "total")
STEP_DURATION = metric(names.STEP_DURATION, "seconds")
PHASE_DURATION = metric(names.PHASE_DURATION, "seconds")
PHASE_DEVICE_DURATION = metric(names.PHASE_DEVICE_DURATION, "seconds")
WAITING = metric(names.WAITING_DURATION, "seconds")
WAITING_ON_DEVICE = metric(names.WAITING_DEVICE_DURATION, "seconds")
STEP_CURRENT = metric(names.STEP_CURRENT)
SAMPLES, TOKENS = metric(names.SAMPLES, "total"), metric(names.TOKENS, "total")
DATA_PARALLEL_SIZE = metric(names.DATA_PARALLEL_SIZE)
HOTSPOT_SHARE = metric(names.HOTSPOT_SHARE)
COMPILE_TIME = metric(names.COMPILE_TIME, "seconds", "total")
RECOMPILATIONS = metric(names.RECOMPILATIONS, "total")
DEVICE_ALLOCATED = metric(names.DEVICE_ALLOCATED, "bytes")
DEVICE_RESERVED = metric(names.DEVICE_RESERVED, "bytes")
DEVICE_PEAK = metric(names.DEVICE_PEAK, "bytes")
DEVICE_LIMIT = metric(names.DEVICE_LIMIT, "bytes")
DEVICE_RETRIES = metric(names.DEVICE_RETRIES, "total")
DEVICE_FAILURES = metric(names.DEVICE_FAILURES, "total")
LOSS = metric(names.LOSS)
STALE = metric(names.STALE)
CPU = metric(names.CPU_TIME, "seconds", "total")
MEMORY = metric(names.MEMORY, "bytes")
NONFINITE = metric(names.NONFINITE, "total")
DROPPED = metric(names.DROPPED, "total")
STATE = metric(names.JOB_STATE)
JOB_ATTEMPT = metric(names.JOB_ATTEMPT)
JOB_HUNG = metric(names.JOB_HUNG)
GOODPUT = metric(names.JOB_GOODPUT)
JOB_TIME = metric(names.JOB_TIME, "seconds")
FINDINGS = metric(names.JOB_FINDINGS)
UP = metric(names.WORKER_UP)
SILENCE = metric(names.WORKER_SILENCE, "seconds")
HUNG = metric(names.WORKER_HUNG)
STRAGGLING = metric(names.WORKER_STRAGGLING)
LAG = metric(names.COLLECTIVE_LAG, "seconds")
GPU_BUSY = metric(names.GPU_UTILIZATION, "ratio")
GPU_MEMORY = metric(names.GPU_MEMORY_UTILIZATION, "ratio")
GPU_POWER = metric(names.GPU_POWER, "watts")
GPU_TEMPERATURE = metric(names.GPU_TEMPERATURE, "celsius")
GPU_CLOCK = metric(names.GPU_CLOCK, "hertz")
GPU_THROTTLED = metric(names.GPU_THROTTLED)
GPU_ERRORS = metric(names.GPU_ERRORS, "total")


def fresh(selector: str) -> str:
    return f"last_over_time({selector}[{FRESH}])"


def growth(counter: str, window: str) -> str:
    """`increase` alone misses all that came before a series' first sample, such as an only call."""
    span = f"{counter}[{window}]"
    return f"(last_over_time({span}) unless {counter} offset {window} or increase({span}))"


def histogram_growth(histogram: str, window: str, at: str = "") -> str:
    """The same. Older releases of Prometheus lose a histogram's buckets in `last_over_time`."""
    now, span = histogram + at, f"{histogram}[{window}]{at}"
    last = f"({now} or last_over_time({span}) and histogram_count(last_over_time({span})))"
    return f"({last} unless {now} offset {window} or increase({span}))"


def steady_growth(histogram: str, window: str, at: str = "") -> str:
    """Cheaper, for one that gains with every step."""
    return f"(increase({histogram}[{window}]{at}))"
