"""The worker's role. A job may set it after it has started, as Ray's actors do."""

from rankscope._base.job import launch
from rankscope._model.parts.progress import Role
from rankscope._probes.probe import Moment, Probe


class RoleProbe(Probe):
    name = "role"

    def read(self, moment: Moment) -> Role | None:
        return Role(role) if (role := launch.role()) else None
