"""The worker's role. A script may set it only once it knows its rank."""

from rankscope._base import names
from rankscope._base.job import launch
from rankscope._model.parts.progress import Role
from rankscope._probes.probe import Moment, Probe
from rankscope._telemetry import runtime


class RoleProbe(Probe):
    name = "role"

    def __init__(self) -> None:
        self._told = launch.role()

    def read(self, moment: Moment) -> Role | None:
        role = launch.role()
        if role != self._told and (pipeline := runtime.started()):
            self._told = role
            pipeline.describe_process({names.ROLE: role})
        return Role(role) if role else None
