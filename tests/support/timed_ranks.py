"""Simulated ranks that take steps of known length, through the real timing and detectors."""

import random
from collections import Counter, deque

from rankscope._diagnosis.verdict import diagnose
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.parts import Parts
from rankscope._model.parts.timing import Timing
from rankscope._probes.timing.clock import StepClock
from rankscope._probes.timing.pace import SampledTotals
from rankscope._probes.timing.split import StepSplitter
from rankscope._probes.timing.tracker import (
    BACKWARD,
    DATA,
    FORWARD,
    OPTIMIZER,
    OTHER,
    STEP,
    UPDATED,
    WAITING,
)
from support.simulated import sent

END = OTHER | UPDATED | STEP
USUAL = {"data": 0.01, "forward": 0.02, "backward": 0.03, "optimizer": 0.005, "other": 0.005}


class SimulatedRank:
    def __init__(self, number, job):
        self.number, self.queue, self.counters = number, deque([job.now, END]), Counter()
        self.clock = StepClock(self.queue, lambda: self.read(job.now), StepSplitter())
        self.clock._yield_gil, self.parts, self.upstream = bool, [], None

    def read(self, now):
        totals = self.counters
        functions = {"load": totals["load"]}
        return SampledTotals(
            now, totals["gc"], totals["cpu"], totals["samples"], totals["busy"], functions
        )

    def evidence(self):
        list(self.clock.advance())
        pace = self.clock.pace
        timing = Timing(
            first_step_at=1.0,
            training_s=self.clock.training_s,
            checkpoint_s=0.0,
            stretches=pace.stretches(),
            has_queue=False,
            upstream=self.upstream,
            passes=4,
            slowdown=pace.trend.slowdown(),
        )
        return Rank(self.number, "a", parts=Parts([sent(timing), *self.parts]))


class Job:
    """Ranks meet at the end of each backward pass. `extra(rank, step)` gives added seconds."""

    def __init__(self, size=3, jitter=0.0, seed=0, exchange_s=0.0):
        self.now, self.steps, self.open, self.seen = 1.0, 0, [], []
        self._exchange_s = exchange_s
        self.ranks = [SimulatedRank(number, self) for number in range(size)]
        self._jitter, self._draw, self._read_at = jitter, random.Random(seed), self.now

    def run(self, seconds, extra=lambda rank, step: {}):
        until = self.now + seconds
        while self.now < until:
            self._step([extra(rank.number, self.steps) for rank in self.ranks])
            if self.now - self._read_at >= 0.5:
                self._read_at, ranks = self.now, [rank.evidence() for rank in self.ranks]
                self.open = diagnose(Evidence(ranks, len(ranks), open_findings=self.open))
                self.seen += [(f.kind, *f.ranks) for f in self.open]
        return self

    def _step(self, extras):
        noise = [1 + self._draw.uniform(-self._jitter, self._jitter) for _ in extras]
        spent = [
            {name: usual * factor + extra.get(name, 0) for name, usual in USUAL.items()}
            for extra, factor in zip(extras, noise, strict=True)
        ]
        met_at = self.now + max(sum(each.values()) - each["optimizer"] for each in spent)
        met_at += self._exchange_s
        for rank, each, extra in zip(self.ranks, spent, extras, strict=True):
            rank.counters.update(extra)
            at = self.now + each["other"]
            for name, code in (("data", DATA), ("forward", FORWARD), ("backward", BACKWARD)):
                rank.queue += [at, code]
                at += each[name]
            done_at = met_at + USUAL["optimizer"]
            rank.queue += [at, BACKWARD | WAITING, met_at, OPTIMIZER, done_at, END]
        self.now, self.steps = done_at, self.steps + 1

    @property
    def kinds(self):
        return sorted(set(self.seen))


def on(ranks, every=1, **seconds):
    return lambda rank, step: seconds if rank in ranks and step % every == 0 else {}
