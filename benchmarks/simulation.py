"""Journals of a job that is too large to run here, in the real encoding and file format.

    PYTHONPATH=tests python benchmarks/simulation.py FOLDER [--ranks 10000] [--end hang]

One rank lags from the first third on, and in the end another crashes or hangs.
"""

import argparse
import math
import os
import random
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from subjects import LINE

from rankscope._base import names
from rankscope._base.job.identity import Identity
from rankscope._base.records import DEBUG, ERROR, INFO, WARN, Lines, Log, Span, SpanRef
from rankscope._base.settings import Settings
from rankscope._diagnosis import exits
from rankscope._diagnosis.verdict import diagnose
from rankscope._export.journal import frames, layout
from rankscope._export.journal.layout import Category, Segment
from rankscope._export.otlp.encoding import Encoder, no_pause
from rankscope._export.otlp.fields import add_attributes
from rankscope._export.otlp.messages import SCHEMAS
from rankscope._model import codec, events
from rankscope._model.codec import replace
from rankscope._model.evidence import Exit, Rank
from rankscope._model.finding import Finding
from rankscope._model.nodes import Placement
from rankscope._model.parts.collectives import Collectives
from rankscope._model.parts.timing import Straggling
from rankscope._supervisor.reporting.timeline import span_quota
from rankscope._telemetry.registry import Registry
from support import simulated

RANKS_PER_NODE, FUNCTIONS, METRICS, EXPORT_S = 8, 20, 10, 5
STEP_S, LAG_S, HANG_S, HANG_TIMEOUT_S = 0.2, 0.06, 20, 6.0
PHASE_SHARES = {"data": 0.1, "forward": 0.28, "backward": 0.52, "optimizer": 0.08, "other": 0.02}
# Aggregating is what takes the time, so healthy ranks share this many histories.
VARIANTS = 13
SEGMENT_BYTES = 4 * 2**20
GROUP = {names.GROUP: names.DEFAULT_GROUP}
FRAMES = [f"/job/model/layers.py:{40 + 7 * depth} in forward" for depth in range(18)]


class Process:
    def __init__(self, folder: Path, resource: dict, pid: int, alive: bool) -> None:
        self.folder, self.name = str(folder), f"{folder.name}_{pid}_{pid:08x}"
        self.resource = resource | {
            names.SERVICE_NAME: "train",
            names.SERVICE_INSTANCE: self.name,
            names.JOB_ID: "simulated",
            names.RUN_ID: "none",
            names.ROLE: "default",
            names.HOST: folder.name,
            names.PID: pid,
            "telemetry.sdk.name": "opentelemetry",
            "telemetry.sdk.language": "python",
        }
        self.encoder = Encoder(Identity(self.resource))
        self._frames: dict[Category, list[bytes]] = {}
        if alive:  # Another host's writer lives for as long as its lock is fresh.
            Path(lock := layout.lock_path(self.folder, self.name)).touch()
            os.utime(lock, (time.time() + 86400,) * 2)

    def write(self, category: Category, batch: list, at: float) -> None:
        for payload, count in self.encoder.encode(category.signal, batch):
            self._append(category, payload, count, at)

    def event(self, name: str, facts: dict, at: float, body: str = "", level: int = INFO) -> None:
        ours = name.startswith(names.LIFECYCLE_PREFIX)
        log = Log(int(at * 1e9), level, body or name, facts | {names.EVENT_NAME: name}, name)
        self.write(Category.LIFECYCLE if ours else Category.EVENTS, [log], at)

    def export(self, history: list[tuple[float, object, int]]) -> None:
        resource = SCHEMAS["metrics"].request().resource_metrics.add().resource
        add_attributes(resource.attributes, self.resource)
        for at, request, count in history:
            request.resource_metrics[0].resource.CopyFrom(resource)
            self._append(Category.METRICS, request.SerializeToString(), count, at)
        self._append(Category.INTERIM, request.SerializeToString(), count, at - 0.8)

    def _append(self, category: Category, payload: bytes, count: int, at: float) -> None:
        self._frames.setdefault(category, []).append(frames.pack(payload, count, int(at * 1e9)))

    def close(self) -> None:
        for category, packed in self._frames.items():
            each = max(SEGMENT_BYTES // max(map(len, packed)), 1)
            for number, start in enumerate(range(0, len(packed), each)):
                path = Segment(self.folder, self.name, category, number).path
                Path(path).write_bytes(
                    b"".join([frames.FILE_HEADER, *packed[start : start + each]])
                )


def snapshot_of(registry: Registry, began: float, at: float) -> tuple[float, object, int]:
    points = registry.snapshot(no_pause, True).points
    snapshot = registry.snapshot(no_pause, False)._replace(
        time_ns=int(at * 1e9), points=[p._replace(start_ns=int(began * 1e9)) for p in points]
    )
    [(payload, count)] = Encoder(Identity({})).encode("metrics", [snapshot])
    return at, SCHEMAS["metrics"].request.FromString(payload), count


def train(registry: Registry, draw: random.Random, at: float, lag: float, is_late: bool) -> None:
    """One export interval, which is `at` seconds into the job."""
    steps = round(EXPORT_S / (STEP_S + lag))

    def timed(name: str, labels: dict, usual: float, spread: float = 0.03) -> None:
        durations = sorted(usual * draw.lognormvariate(0, spread) for _ in range(steps))
        registry.series(name, "histogram", "s", labels).add(durations)

    for number in range(FUNCTIONS):
        labels = GROUP | {names.FUNCTION: f"Model.part_{number}"}
        timed(names.PROF_DURATION, labels, 0.007 + lag * (is_late and number == 3), 0.4)
        registry.record(names.PROF_CALLS, "counter", steps, labels | {names.OUTCOME: "success"})
    for number in range(METRICS):
        registry.record(f"metric_{number}", "gauge", value := draw.random(), GROUP)
        registry.record(f"metric_{number}.distribution", "histogram", value, GROUP)
    for phase, share in PHASE_SHARES.items():
        extra = lag * (phase == ("data" if is_late else "backward"))
        timed(names.PHASE_DURATION, {names.PHASE: phase}, share * STEP_S + extra)
    timed(names.WAITING_DURATION, {}, 0.01 + lag * (not is_late))
    timed(names.STEP_DURATION, {}, STEP_S + lag)
    registry.record(names.LOSS, "gauge", 0.3 + 4 * math.exp(-at / 20) * draw.uniform(0.9, 1.1), {})
    registry.record(names.STEPS, "counter", steps, {}, "{step}")
    registry.record(names.TRAINING_TIME, "counter", float(EXPORT_S), {}, "s")
    registry.record(names.CPU_TIME, "counter", float(EXPORT_S), {}, "s")
    registry.record(names.MEMORY, "gauge", int(2**33 * draw.uniform(1, 1.01)), {}, "By")


@dataclass
class Simulation:
    ranks: int
    seconds: int = 60
    """Of training."""
    lines_per_second: int = 1
    end: str = "crash"
    """`crash`, `hang`, or `none` for a job that still runs."""

    def __post_init__(self) -> None:
        self.culprit, self.straggler = int(self.ranks * 0.6173), int(self.ranks * 0.28)
        self.stopped = time.time() - HANG_S * (self.end == "hang")
        self.began, self.ended = self.stopped - self.seconds, time.time()
        self.lags_from = self.began + self.seconds // 3
        self.exports = [self.began + s for s in range(EXPORT_S, self.seconds + 1, EXPORT_S)]
        self._histories: dict[int, list] = {}

    def _history(self, rank: int) -> list:
        variant = -1 if rank == self.straggler else rank % VARIANTS
        if variant not in self._histories:
            registry, draw, history = Registry(Settings()), random.Random(variant), []
            for at in self.exports:
                train(registry, draw, at - self.began, LAG_S * (at > self.lags_from), variant < 0)
                history.append(snapshot_of(registry, self.began, at))
            self._histories[variant] = history
        return self._histories[variant]

    @cached_property
    def _evidence(self) -> list[Rank]:
        def collectives(waits: bool) -> Collectives:
            recorder = simulated.Recorder({"0": range(self.ranks)}).train(50)
            return (recorder.call(stage="queued") if waits else recorder).part()

        parts, found = {waits: collectives(waits) for waits in (False, True)}, []
        for number in range(self.ranks):
            waits, host = number != self.culprit, f"node{number // RANKS_PER_NODE}"
            place = "train.py:50" if waits else "data.py:88"
            rank = simulated.rank(number, None, HANG_TIMEOUT_S, place, parts=[parts[waits]])
            rank.stack.frames[:0] = FRAMES
            if self.end == "hang":
                ended = Exit(number, host, "stopped", -15, self.ended)
            elif waits:
                error = ("RuntimeError", "Connection closed by peer", place)
                ended = Exit(number, host, "lost_peer", 1, self.stopped - number % 7 / 100, *error)
            else:
                error = ("ValueError", "sample 4711 is empty", place)
                ended = Exit(number, host, "failed", 1, self.stopped - 0.4, *error)
            found.append(replace(rank, exit=ended))
        return found

    def _findings(self) -> list[Finding]:
        host, share = f"node{self.straggler // RANKS_PER_NODE}", LAG_S / (STEP_S + LAG_S)
        late = Finding(
            "straggler",
            "warning",
            f"rank {self.straggler} on host {host} is 60 ms late each step ({share:.0%} of the "
            "step), and loses the time in Model.part_3",
            "Every other rank waits for it.",
            ranks=[self.straggler],
            details=Straggling(LAG_S, "Model.part_3", "data", "function", "", share, 0.0, 1),
            key=str(self.straggler),
            began_at=self.lags_from,
            cost_s=share * (self.stopped - self.lags_from),
            detector="straggler",
            noticed_at=self.lags_from + EXPORT_S,
            hosts=[host],
        )
        found = [late]
        if self.end == "hang":
            alive = [replace(rank, exit=None) for rank in self._evidence]
            at = self.stopped + HANG_TIMEOUT_S
            found += diagnose(simulated.evidence(alive, at=at, hang_timeout=HANG_TIMEOUT_S))
        return found

    def _supervise(self, agent: Process, place: dict, ranks: range) -> None:
        registry, history = Registry(Settings()), []
        texts = [LINE.format(n).strip() for n in range(self.lines_per_second * EXPORT_S)]
        for at in self.exports:
            times = [int((at - n / self.lines_per_second) * 1e9) for n in range(len(texts), 0, -1)]
            for rank in ranks:
                labels, late = {names.RANK: rank}, rank == self.straggler and at > self.lags_from
                source = place | labels | {names.IOSTREAM: "stdout"}
                lines = Lines(times, [0] * len(texts), texts, source, SpanRef(1, 1))
                agent.write(Category.LINES, [lines], at)
                for gauge, value, unit in (
                    (names.WORKER_UP, 1, ""),
                    (names.WORKER_SILENCE, 0, "s"),
                    (names.WORKER_HUNG, 0, ""),
                    (names.WORKER_STRAGGLING, int(late), ""),
                    (names.COLLECTIVE_LAG, LAG_S * late, "s"),
                    (names.WORKER_MEMORY, 2**33 + rank % 97 * 2**20, "By"),
                ):
                    registry.record(gauge, "gauge", value, labels, unit)
            history.append(snapshot_of(registry, self.began, at))
        agent.export(history)

    def _finish(self, agent: Process, place: dict, ranks: range) -> None:
        for rank in self._evidence[ranks.start : ranks.stop]:
            facts = {names.RANK: rank.rank, names.EVIDENCE_JSON: codec.to_json(rank)}
            facts[names.EVIDENCE_VERSION] = 2
            agent.event(names.EVIDENCE, place | facts, self.ended, level=DEBUG)
            facts = place | events.of_exit(rank.exit)
            if rank.exit.error_type:
                lines = [*(f"  {frame}" for frame in FRAMES), exits.detail(rank.exit)]
                facts[names.STACKTRACE] = "\n".join(["Traceback (most recent call last):", *lines])
            level = ERROR if rank.rank == self.culprit else WARN
            body = f"{rank.name} {exits.describe(rank.exit)}"
            agent.event(names.WORKER_EXIT, facts, self.ended, body, level)
        outcome = {names.STATUS: "failed"}
        reason = {names.STOP_REASON: "hang" if self.end == "hang" else "failed"}
        agent.event(names.ATTEMPT_END, place | outcome | reason, self.ended, "attempt 0: failed")
        agent.event(names.JOB_END, outcome, self.ended, "job failed")

    def write(self, root: Path) -> None:
        nodes, alive = math.ceil(self.ranks / RANKS_PER_NODE), self.end == "none"
        for node in range(nodes):
            (folder := root / f"node{node}").mkdir(parents=True)
            shape = Placement(0, node, nodes, self.ranks)
            place = shape.attributes()
            ranks = range(node * RANKS_PER_NODE, min((node + 1) * RANKS_PER_NODE, self.ranks))
            agent = Process(folder, {names.PROCESS_KIND: "agent"}, 1, alive)
            command = {names.COMMAND: "python train.py"}
            agent.event(names.JOB_START, command, self.began - 9, "job simulated starts")
            size = {names.NODES: nodes, names.RANKS: list(ranks)}
            agent.event(names.ATTEMPT_START, place | size, self.began - 8, "attempt 0 starts")
            for finding in self._findings() if node == 0 else ():
                facts = events.of_finding(finding) | {names.RANK: finding.ranks[0]}
                agent.event(names.FINDING, facts, finding.noticed_at, finding.summary, WARN)
            self._supervise(agent, place, ranks)
            if not alive:
                self._finish(agent, place, ranks)
            agent.close()
            for rank in ranks:
                resource = place | {names.RANK: rank, names.PROCESS_KIND: "worker"}
                worker, start = Process(folder, resource, 2 + rank, alive), int(self.began * 1e9)
                refs = [SpanRef(1, rank * 1000 + n + 2) for n in range(min(span_quota(shape), 100))]
                spans = [Span("Model.part_0", ref, 1, start, start, {}) for ref in refs]
                worker.write(Category.SPANS, spans, self.began)
                worker.event("epoch.end", {"epoch": 0, "loss": 0.9}, self.lags_from)
                worker.export(self._history(rank))
                worker.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--ranks", type=int, default=10_000)
    parser.add_argument("--seconds", type=int, default=60, help="of training")
    parser.add_argument("--lines-per-second", type=int, default=1, help="of each rank")
    parser.add_argument("--end", choices=("crash", "hang", "none"), default="crash")
    options = vars(parser.parse_args())
    folder = options.pop("folder")
    Simulation(**options).write(folder)
