"""What our `sitecustomize` runs when a Python process starts under one of our launchers."""

from rankscope._base.errors import Guard
from rankscope._base.job import identity
from rankscope._probes import worker


def start() -> None:
    with Guard("observing this process"):
        assigned = identity.assignment()
        if assigned and assigned.local_rank is None:
            from rankscope._launchers.command.client import SupervisorClient

            SupervisorClient(assigned).boot()
        else:
            worker.start()
