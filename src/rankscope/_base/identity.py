"""Who this process is, and where it stands in the job."""

import json
import os
import socket
import sys
import uuid
from typing import NamedTuple

from rankscope._base import names
from rankscope._base.errors import warn_once
from rankscope._base.records import Attributes, SpanRef
from rankscope._base.state import process

# How an agent tells a worker about the job. Both ends are ours, so the format is free to change.
ASSIGNMENT_VARIABLE = "_RANKSCOPE_ASSIGNMENT"

_NUMBERS = {
    names.RANK: ("RANK", "SLURM_PROCID"),
    names.LOCAL_RANK: ("LOCAL_RANK", "SLURM_LOCALID"),
    names.NODE_RANK: ("GROUP_RANK", "SLURM_NODEID"),
    names.WORLD_SIZE: ("WORLD_SIZE", "SLURM_NTASKS"),
    names.ATTEMPT: ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"),
}


class Assignment(NamedTuple):
    job_id: str
    attempt: int
    service_name: str
    directory: str
    collector_id: str
    """Identifies where the agent ships that journal. Empty if it does not."""
    span_quota: int
    address: str
    """The supervisor's socket, in the abstract namespace."""
    local_rank: int


def become(kind: str) -> None:
    """Declare this process the job's `agent` or a `worker`. Its forks are neither."""
    process.role = (kind, os.getpid())


def process_kind() -> str:
    kind, pid = process.role
    return kind if pid == os.getpid() else "child"


def is_fork() -> bool:
    return os.getpid() != process.first_pid


def assignment() -> Assignment | None:
    try:
        return Assignment(*json.loads(os.environ[ASSIGNMENT_VARIABLE]))
    except (KeyError, ValueError, TypeError):
        return None


def outer_span() -> SpanRef | None:
    """The span that `TRACEPARENT` names."""
    header = os.environ.get("TRACEPARENT", "").strip()
    if not header:
        return None
    from opentelemetry.trace import get_current_span
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    context = TraceContextTextMapPropagator().extract({"traceparent": header})
    span = get_current_span(context).get_span_context()
    if not span.is_valid:
        warn_once(f"ignoring TRACEPARENT={header!r}: expected 00-<32 hex>-<16 hex>-<2 hex>")
        return None
    return SpanRef(span.trace_id, span.span_id, span.trace_flags.sampled)


def service_named_in_environment() -> bool:
    attributes = os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "")
    return bool(os.environ.get("OTEL_SERVICE_NAME")) or f"{names.SERVICE_NAME}=" in attributes


def script_name(path: str) -> str:
    name = os.path.basename(path).removesuffix(".py")
    return name if name and not name.startswith("-") else "python"


def _place_in_job() -> Attributes:
    place: Attributes = {}
    source = 0 if "RANK" in os.environ else 1
    for key, variables in _NUMBERS.items():
        if text := os.environ.get(variables[source]):
            try:
                place[key] = int(text)
            except ValueError:
                warn_once(f"ignoring {variables[source]}={text!r}: not an integer")
    for key, variable in ((names.RUN_ID, "TORCHELASTIC_RUN_ID"), (names.ROLE, "ROLE_NAME")):
        if variable in os.environ:
            place[key] = os.environ[variable]
    if assigned := assignment():
        place |= {
            names.JOB_ID: assigned.job_id,
            names.ATTEMPT: assigned.attempt,
            names.SERVICE_NAME: assigned.service_name,
            names.PROCESS_KIND: process_kind(),
        }
    else:
        place[names.JOB_ID] = _best_job_id()
    return place


def _best_job_id() -> str:
    """Without the launcher, the most specific name that all of the job's processes can see."""
    environ = os.environ
    if environ.get("TORCHELASTIC_RUN_ID", "none") != "none":
        return environ["TORCHELASTIC_RUN_ID"]
    if "SLURM_JOB_ID" in environ:
        return f"{environ['SLURM_JOB_ID']}.{environ.get('SLURM_STEP_ID', 'batch')}"
    if "MASTER_ADDR" in environ and "RANK" in environ:
        return f"{environ['MASTER_ADDR']}:{environ.get('MASTER_PORT', '')}"
    return process.lone_job_id


class Identity:
    """The process's resource. `attributes` is replaced, never changed, so it can key a cache."""

    def __init__(self, attributes: Attributes) -> None:
        self.attributes = attributes

    def update(self, attributes: Attributes) -> None:
        self.attributes = self.attributes | attributes


def detect_resource(service_name: str | None) -> Attributes:
    from opentelemetry.sdk.resources import OTELResourceDetector
    from opentelemetry.sdk.version import __version__ as sdk_version

    resource: Attributes = {
        names.SERVICE_NAME: script_name(getattr(sys, "argv", [""])[0]),
        names.HOST: socket.gethostname(),
        "telemetry.sdk.name": "opentelemetry",
        "telemetry.sdk.language": "python",
        "telemetry.sdk.version": sdk_version,
    }
    resource |= {names.PROCESS_KIND: "agent"} if process_kind() == "agent" else _place_in_job()
    resource |= OTELResourceDetector().detect().attributes
    if service_name:
        resource[names.SERVICE_NAME] = service_name
    # A job's processes share one environment, and Prometheus tells them apart by this alone.
    given = resource.get(names.SERVICE_INSTANCE)
    resource[names.SERVICE_INSTANCE] = f"{given}-{uuid.uuid4()}" if given else str(uuid.uuid4())
    resource[names.PID] = os.getpid()
    return resource
