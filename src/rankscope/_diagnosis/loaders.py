"""What to do about a loader that cannot keep up, given how this job's is set up."""

from rankscope._base.text import plural
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.parts.timing import Timing
from rankscope._model.parts.wastes import Cpus, Loading, Restarts

_CHEAPER = "make each sample cheaper, or bring the data closer"


def advice(rank: Rank, evidence: Evidence) -> str:
    loading, cpus, timing = rank.part(Loading), rank.part(Cpus), rank.part(Timing)
    if loading is None or loading.workers is None:
        more = "Fill the queue from more workers" if timing and timing.has_queue else None
        return f"{more or 'Give the loader more workers'}, {_CHEAPER}."
    if not loading.workers:
        return f"The DataLoader runs in the training process: set num_workers above 0, {_CHEAPER}."
    ranks = sum(each.host == rank.host for each in evidence.ranks)
    cores = min(cpus.available, cpus.quota or cpus.available) if cpus else None
    if cores and loading.workers * ranks >= cores:
        return (
            f"The host has {plural(loading.workers * ranks, 'loader worker')} for {cores:g} cores, "
            f"so more workers help only if they wait for storage. Otherwise {_CHEAPER}."
        )
    return f"Give the loader more workers than its {loading.workers}, {_CHEAPER}."


def restart_advice(restarts: Restarts) -> str:
    if restarts.is_rebuilt:
        return (
            "The job makes a new DataLoader each time. Make it once, outside the loop, with "
            "persistent_workers=True."
        )
    return "Pass persistent_workers=True to the DataLoader, so that its workers start only once."
