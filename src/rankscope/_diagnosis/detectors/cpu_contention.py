"""Whether a host's ranks wait for cores because of their own pinning, or their own threads."""

from statistics import median
from typing import NamedTuple

from rankscope._base.text import plural, rank_list, seconds
from rankscope._diagnosis.paces import RankPace, scales
from rankscope._model.evidence import Evidence
from rankscope._model.finding import Finding
from rankscope._model.parts.wastes import CpuContention, Cpus

_MIN_SHARE, _LASTING_SHARE, _MIN_WAIT_S = 0.2, 0.1, 0.001


class _Crowd(NamedTuple):
    """The ranks of one host that may run on the same cores."""

    paces: list[RankPace]
    cpus: Cpus
    ranks_on_host: int

    @property
    def cores(self) -> float:
        return min(len(self.cpus.cores), self.cpus.quota or self.cpus.available)

    @property
    def wait_s(self) -> float:
        return median(pace.stretch.cpu_wait_s for pace in self.paces)

    @property
    def share(self) -> float:
        return min(self.wait_s / median(pace.stretch.period_s for pace in self.paces), 1.0)

    @property
    def cause(self) -> str | None:
        """More ranks than the host has cores is neither, as no setting would cure it."""
        ranks, cpus = len(self.paces), self.cpus
        fair_cores = min(cpus.available, cpus.quota or cpus.available) * ranks / self.ranks_on_host
        if len(cpus.cores) < ranks and len(cpus.cores) <= fair_cores / 2:
            return "pinned"
        has_too_many = cpus.threads > 1 and cpus.threads * ranks > self.cores
        return "threads" if has_too_many and cpus.has_busy_threads else None


def _crowds(evidence: Evidence) -> list[_Crowd]:
    hosts: dict[str, dict[frozenset[int], list[tuple[RankPace, Cpus]]]] = {}
    for pace in next(iter(evidence.derive(scales).values()), ()):
        if cpus := pace.rank.part(Cpus):
            hosts.setdefault(pace.rank.host, {}).setdefault(cpus.cores, []).append((pace, cpus))
    return [
        _Crowd([pace for pace, _ in group], group[0][1], sum(map(len, groups.values())))
        for groups in hosts.values()
        for group in groups.values()
    ]


def detect(evidence: Evidence) -> list[Finding]:
    known = next(iter(evidence.open("cpu_contention")), None)
    if evidence.final or any(rank.condition == "exited" for rank in evidence.ranks):
        return [known] if known else []
    least = _LASTING_SHARE if known else _MIN_SHARE
    crowded = [
        each
        for each in _crowds(evidence)
        if each.share >= least and each.wait_s >= _MIN_WAIT_S and each.cause
    ]
    if not crowded:
        return []
    worst = max(crowded, key=lambda each: each.share)
    ranks = sorted(pace.rank.rank for each in crowded for pace in each.paces)
    stretch = worst.paces[0].stretch
    began_at = known.began_at if known else evidence.at - stretch.steps * stretch.period_s
    cost_s = worst.share * (evidence.at - began_at)
    what, advice = _words(worst)
    summary = (
        f"{what}, and their training threads wait for a core for {seconds(worst.wait_s)} of each "
        f"step ({worst.share:.0%}). That has cost about {seconds(cost_s)}"
    )
    details = CpuContention(
        worst.cause or "", len(worst.paces), worst.cpus.threads, worst.cores, worst.share
    )
    blamed = ranks if len(ranks) < len(evidence.ranks) else []
    return [
        Finding(
            "cpu_contention",
            "warning",
            summary,
            advice,
            "resource",
            blamed,
            certain=True,
            details=details,
            began_at=began_at,
            cost_s=cost_s,
        )
    ]


def _words(crowd: _Crowd) -> tuple[str, str]:
    ranks, cpus = [pace.rank for pace in crowd.paces], crowd.cpus
    who = f"{rank_list([rank.rank for rank in ranks])} on host {ranks[0].host}"
    if crowd.cause == "pinned":
        return (
            f"{who} are all pinned to {plural(len(cpus.cores), 'core')} of its {cpus.available}",
            "Give each rank cores of its own, or remove the pinning: look for taskset, numactl, "
            "sched_setaffinity, srun's --cpu-bind, OMP_PROC_BIND and KMP_AFFINITY.",
        )
    fitting = max(int(crowd.cores // len(ranks)), 1)
    return (
        f"torch runs {cpus.threads * len(ranks)} threads for {who}, with only {crowd.cores:g} "
        f"{'core' if crowd.cores == 1 else 'cores'} to run on",
        f"Lower each rank's {cpus.threads} threads to {fitting}: set OMP_NUM_THREADS={fitting}, "
        "or change the job's call of torch.set_num_threads.",
    )
