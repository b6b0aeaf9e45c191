"""rankscope's telemetry names, as Prometheus 3 and Loki spell them."""

from rankscope._base import names

# A process exports every 5 s. Prometheus would show a dead one's last value for five minutes.
FRESH = "30s"


def label(name: str) -> str:
    return name.replace(".", "_")


def metric(name: str, *suffixes: str) -> str:
    return "_".join((label(name), *suffixes))


JOB, RANK, ATTEMPT, HOST = map(label, (names.JOB_ID, names.RANK, names.ATTEMPT, names.HOST))
FUNCTION, OUTCOME, ERROR_TYPE = map(label, (names.FUNCTION, names.OUTCOME, names.ERROR_TYPE))
METRIC_NAME, GROUP, KIND = map(label, (names.METRIC_NAME, names.GROUP, names.PROCESS_KIND))
EVENT, TRACE_ID = label(names.EVENT_NAME), label(names.TRACE_ID)

CALLS = metric(names.PROF_CALLS, "total")
DURATION = metric(names.PROF_DURATION, "seconds")
STEPS = metric(names.STEPS, "total")
STEP_DURATION = metric(names.STEP_DURATION, "seconds")
CPU = metric(names.CPU_TIME, "seconds", "total")
MEMORY = metric(names.MEMORY, "bytes")
NONFINITE = metric(names.NONFINITE, "total")
DROPPED = metric(names.DROPPED, "total")
STATE = metric(names.JOB_STATE)
JOB_ATTEMPT = metric(names.JOB_ATTEMPT)
JOB_HUNG = metric(names.JOB_HUNG)
UP = metric(names.WORKER_UP)
SILENCE = metric(names.WORKER_SILENCE, "seconds")
HUNG = metric(names.WORKER_HUNG)
STRAGGLING = metric(names.WORKER_STRAGGLING)
LAG = metric(names.COLLECTIVE_LAG, "seconds")


def fresh(selector: str) -> str:
    return f"last_over_time({selector}[{FRESH}])"
