"""The launcher, for jobs that cannot be started by `rankscope run`. This module needs torch."""

from typing import Any

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs

from rankscope._launchers.torchrun.launcher import observe_agents_with

__all__ = ["RankscopeLogsSpecs"]


class RankscopeLogsSpecs(DefaultLogsSpecs):  # type: ignore[misc]
    """torch's default log layout, with the job observed just as under `rankscope run`.

    Choose it with `torchrun --logs-specs=rankscope`, or as a `LaunchConfig`'s `logs_specs`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        observe_agents_with(RankscopeLogsSpecs)
