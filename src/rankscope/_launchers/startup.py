"""What our `sitecustomize` runs when a Python process starts under one of our launchers."""

from rankscope._base.errors import Guard
from rankscope._base.job import identity
from rankscope._base.job.launch import Place
from rankscope._probes import worker


def _start_own_watch(place: Place, master: str) -> None:
    from rankscope._launchers.command.watch import WorkerWatch

    WorkerWatch(place, master)


def start() -> None:
    with Guard("observing this process"):
        assigned = identity.assignment()
        if assigned and assigned.local_rank is None:
            from rankscope._launchers.command.client import SupervisorClient

            SupervisorClient(assigned, _start_own_watch).boot()
        else:
            worker.start()
