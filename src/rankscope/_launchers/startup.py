"""What `sitecustomize` runs in each Python that a launcher's variables have reached."""

from rankscope._base.errors import Guard
from rankscope._base.job import identity
from rankscope._probes import worker


def start() -> None:
    with Guard("observing this process"):
        assigned = identity.assignment()
        if assigned and assigned.local_rank is None:
            from rankscope._launchers.command.candidate import Candidate

            Candidate(assigned).boot()
        else:
            worker.start()
