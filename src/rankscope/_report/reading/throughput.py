"""Samples and tokens a second, for each rank and for the job."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import msgspec

from rankscope._base import names
from rankscope._model.codec import Struct
from rankscope._report.reading.series import Reading

METRICS = frozenset((names.SAMPLES, names.TOKENS, names.DATA_PARALLEL_SIZE))
_IN_STEP = 0.02
_TRAINERS_OWN = {
    f"{names.TRAINER_PREFIX}train_samples_per_second": names.SAMPLES,
    f"{names.TRAINER_PREFIX}train_tokens_per_second": names.TOKENS,
}


class RankThroughput(Struct):
    rank: int
    samples_per_s: float | None = None
    tokens_per_s: float | None = None


class Throughput(Struct):
    """Over the time spent training. What is not known is left out."""

    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    ranks: list[RankThroughput] = msgspec.field(default_factory=list)


def _rounded(rate: float | None) -> float | None:
    return float(f"{rate:.5g}") if rate else None


class ThroughputTotals:
    def __init__(self) -> None:
        self._totals: dict[tuple[int, int], dict[str, float]] = {}
        """By attempt and rank, the last value of each metric."""
        self._roles: dict[int, object] = {}
        self._trainers_own: dict[str, float] = {}

    def add(self, attempt: int, rank: int, role: object, readings: Sequence[Reading]) -> None:
        self._roles[rank], totals = role, self._totals.setdefault((attempt, rank), {})
        for reading in readings:
            if reading.name in METRICS or reading.name == names.TRAINING_TIME:
                totals[reading.name] = reading.value
            elif reading.name == names.STEP_DURATION:
                totals[reading.name] = reading.histogram.sum
            elif reading.name in _TRAINERS_OWN and reading.kind == "gauge":
                self._trainers_own[_TRAINERS_OWN[reading.name]] = reading.value

    def _rates(self, name: str) -> dict[int, float]:
        amounts, times = Counter[int](), Counter[int]()
        known = {
            k: t for k, t in self._totals.items() if t.get(name) and t.get(names.TRAINING_TIME)
        }
        least: dict[int, dict[str, float]] = {}
        for (attempt, _), totals in sorted(known.items(), key=lambda e: e[1][names.TRAINING_TIME]):
            least.setdefault(attempt, totals)
        for (attempt, rank), totals in known.items():
            # While one rank evaluates or saves, those in step with it count their wait as training.
            own_s, others_s = (t.get(names.STEP_DURATION, 0.0) for t in (totals, least[attempt]))
            timed = least[attempt] if math.isclose(own_s, others_s, rel_tol=_IN_STEP) else totals
            amounts.update({rank: totals[name]})
            times.update({rank: timed[names.TRAINING_TIME]})
        return {rank: amounts[rank] / times[rank] for rank in amounts}

    def _of_job(self, name: str, rates: dict[int, float]) -> float | None:
        """Ranks that share a model share their batch, so the ranks' rates cannot be added up."""
        sizes = {
            rank: size
            for (_, rank), totals in sorted(self._totals.items())
            if rank in rates and (size := totals.get(names.DATA_PARALLEL_SIZE))
        }
        if not sizes:
            return self._trainers_own.get(name)
        role = self._roles[min(sizes)]
        return fmean(rates[rank] * sizes[rank] for rank in sizes if self._roles[rank] == role)

    def result(self) -> Throughput:
        samples, tokens = self._rates(names.SAMPLES), self._rates(names.TOKENS)
        return Throughput(
            _rounded(self._of_job(names.SAMPLES, samples)),
            _rounded(self._of_job(names.TOKENS, tokens)),
            [
                RankThroughput(rank, _rounded(samples.get(rank)), _rounded(tokens.get(rank)))
                for rank in sorted({*samples, *tokens})
            ],
        )
