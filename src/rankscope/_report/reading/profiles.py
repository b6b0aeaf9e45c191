"""The sampled stacks of a job's ranks, and the hot spots among them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from rankscope._base import names
from rankscope._diagnosis.hotspots import ranked
from rankscope._export.journal import reader
from rankscope._export.journal.layout import Category
from rankscope._model import codec
from rankscope._model.parts.hotspots import Hotspot, SampledStack, StackProfile
from rankscope._report.reading.measurements import sample
from rankscope._report.reading.processes import Process, records

_MAX_RANKS, _MAX_HOTSPOTS, _LEAST_SHARE = 64, 20, 0.005
# With fewer samples, a share says more about chance than about the job.
_LEAST_SAMPLES = 10


@dataclass
class Samples:
    count: int = 0
    seconds: dict[SampledStack, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, other: "Samples") -> None:
        self.count += other.count
        for stack, spent in other.seconds.items():
            self.seconds[stack] += spent

    def hotspots(self) -> list[Hotspot]:
        is_enough = self.count >= _LEAST_SAMPLES
        return ranked(self.seconds, _LEAST_SHARE)[:_MAX_HOTSPOTS] if is_enough else []


def _last_profile(process: Process) -> Samples | None:
    for _, frame in reader.newest_first(process.segments(Category.LIFECYCLE)):
        if names.WORKER_STACKS.encode() not in frame.payload:
            continue
        for record in reversed(records(Category.LIFECYCLE, frame)):
            with suppress(KeyError, ValueError, IndexError):  # A secret pattern may have cut it.
                profile, found = (
                    codec.from_json(StackProfile, record.attributes[names.STACKS]),
                    Samples(),
                )
                for indexes, phase, activity, spent in profile.stacks:
                    frames = tuple(profile.frames[at] for at in indexes)
                    found.seconds[SampledStack(frames, phase, activity)] += spent
                found.count = profile.samples
                return found
    return None


def by_rank(processes: Sequence[Process], always: Iterable[int] = ()) -> dict[int, Samples]:
    """Over all attempts. Of a large job, only the ranks in `always` and a sample are read."""
    workers = [p for p in processes if p.resource.kind == "worker" and p.rank is not None]
    ranks = sorted({process.rank or 0 for process in workers})
    wanted = {*sample(ranks, _MAX_RANKS), *islice(always, _MAX_RANKS)}
    latest: dict[tuple[int, int], Samples] = {}
    # After `configure`, a process has a new writer, whose profile includes the old one's.
    for process in sorted(workers, key=lambda each: each.last_write_ns):
        if process.rank in wanted and (profile := _last_profile(process)):
            latest[process.rank or 0, process.resource.attempt] = profile
    found: dict[int, Samples] = {}
    for (rank, _), profile in sorted(latest.items()):
        found.setdefault(rank, Samples()).add(profile)
    return found


def joined(ranks: Iterable[Samples]) -> Samples:
    whole = Samples()
    for each in ranks:
        whole.add(each)
    return whole
