"""This process's identity: its role, its rank, and its OpenTelemetry resource."""

import json
import os
import socket
import sys
from collections.abc import Sequence
from typing import NamedTuple

from rankscope._base import names
from rankscope._base.errors import warn_once
from rankscope._base.job import launch
from rankscope._base.records import Attributes, SpanRef
from rankscope._base.state import process

# An agent passes an `Assignment` to its workers in this variable. The format is private.
ASSIGNMENT_VARIABLE = "_RANKSCOPE_ASSIGNMENT"

_PLACE_KEYS = (names.RANK, names.LOCAL_RANK, names.NODE_RANK, names.WORLD_SIZE)

# What `become` declared, and the id of the process that declared it.
_role = ("child", 0)


class Assignment(NamedTuple):
    """What a launcher tells a worker about its job."""

    job_id: str
    attempt: int
    service_name: str
    directory: str
    collector_id: str
    """A hash of the collector that the agent ships `directory` to. Empty if it does not ship."""
    span_quota: int
    address: str
    """The supervisor's socket, in the abstract namespace."""
    local_rank: int | None
    """None under `rankscope exec`, where each process has to say whether it is a rank."""
    place: Sequence[int | None] = ()
    """The fields of a `launch.Place`, if the launcher's variables do not give them."""


def become(kind: str) -> None:
    """Declare this process the job's `agent` or a `worker`. Its forks are neither."""
    global _role
    _role = (kind, os.getpid())


def process_kind() -> str:
    kind, pid = _role
    return kind if pid == os.getpid() else "child"


def is_fork() -> bool:
    return os.getpid() != process.first_pid


def assignment() -> Assignment | None:
    try:
        return Assignment(*json.loads(os.environ[ASSIGNMENT_VARIABLE]))
    except (KeyError, ValueError, TypeError):
        return None


def is_restart() -> bool:
    """Return whether an earlier attempt of this job is known to have run."""
    return bool(place_in_job().get(names.ATTEMPT) or launch.requeues())


def outer_span() -> SpanRef | None:
    """Return the span that `TRACEPARENT` names."""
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


def _own_place() -> launch.Place:
    place, index = launch.place(), launch.spawn_index()
    if index is not None and "RANK" not in os.environ:  # On one node, the index is the rank.
        place = launch.Place(None if (place.world_size or 1) > 1 else index, index, place.node_rank)
    if process.group:
        place = place._replace(rank=process.group[0], world_size=process.group[1])
    return place


def place_in_job() -> Attributes:
    assigned = assignment()
    numbers = assigned.place if assigned and assigned.place else _own_place()
    restarts = "TORCHELASTIC_RESTART_COUNT" if "RANK" in os.environ else "SLURM_RESTART_COUNT"
    place: Attributes = dict(zip(_PLACE_KEYS, numbers, strict=True))
    place[names.ATTEMPT] = launch.number(restarts)
    place[names.RUN_ID] = os.environ.get("TORCHELASTIC_RUN_ID")
    place[names.ROLE] = launch.role() or os.environ.get("ROLE_NAME")
    if assigned:
        place |= {
            names.JOB_ID: assigned.job_id,
            names.ATTEMPT: assigned.attempt,
            names.SERVICE_NAME: assigned.service_name,
            names.PROCESS_KIND: process_kind(),
        }
    else:
        # A later run can get the same job id, if the id is an address and port. The family id tells
        # the two runs apart.
        place[names.JOB_ID], place[names.PROCESS_FAMILY] = launch.best_job_id(), launch.family_id()
    return {key: value for key, value in place.items() if value is not None}


def _whole_job() -> Attributes:
    """What readers need of a supervisor, to join its launch with the job's others."""
    found = {
        names.JOB_NAME: launch.given_job_id(),
        names.SCHEDULER_ID: launch.scheduler_id(),
        names.REQUEUES: launch.requeues(),
        names.ROLE: launch.role(),
    }
    return {names.PROCESS_KIND: "agent"} | {key: value for key, value in found.items() if value}


class Identity:
    """The process's resource.

    `attributes` is replaced and never changed, so `is` detects a change.
    """

    def __init__(self, attributes: Attributes) -> None:
        self.attributes = attributes

    def update(self, attributes: Attributes) -> None:
        self.attributes = self.attributes | attributes


def detect_resource(service_name: str | None) -> Attributes:
    import uuid

    from opentelemetry.sdk.version import __version__ as sdk_version

    resource: Attributes = {
        names.SERVICE_NAME: script_name(getattr(sys, "argv", [""])[0]),
        names.HOST: socket.gethostname(),
        "telemetry.sdk.name": "opentelemetry",
        "telemetry.sdk.language": "python",
        "telemetry.sdk.version": sdk_version,
    }
    resource |= _whole_job() if process_kind() == "agent" else place_in_job()
    if os.environ.get("OTEL_RESOURCE_ATTRIBUTES") or os.environ.get("OTEL_SERVICE_NAME"):
        from opentelemetry.sdk.resources import OTELResourceDetector  # It is slow to import.

        resource |= OTELResourceDetector().detect().attributes
    if service_name:
        resource[names.SERVICE_NAME] = service_name
    # The instance id is always made unique. A job's processes share their variables, and Prometheus
    # tells them apart by this id alone.
    given = resource.get(names.SERVICE_INSTANCE)
    resource[names.SERVICE_INSTANCE] = f"{given}-{uuid.uuid4()}" if given else str(uuid.uuid4())
    resource[names.PID] = os.getpid()
    return resource
