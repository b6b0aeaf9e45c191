"""Journals of a job that is too large to run here, written by the real encoder and writer."""

import json
import random
import time
from pathlib import Path

from subjects import LINE

from rankscope._base import names
from rankscope._base.identity import Identity
from rankscope._base.records import INFO, Lines, Log, Span, SpanRef
from rankscope._base.settings import Settings
from rankscope._diagnosis.exits import Exit
from rankscope._export.journal.layout import Category
from rankscope._export.journal.writer import Writer
from rankscope._export.otlp.encoding import Encoder, no_pause
from rankscope._supervisor.timeline import Placement
from rankscope._telemetry.registry import Registry
from support.simulated import Recorder
from support.simulated import rank as simulated_rank

RANKS_PER_NODE, FUNCTIONS, METRICS, EXPORT_S = 8, 20, 10, 5
GAUGES = (
    names.WORKER_UP,
    names.WORKER_SILENCE,
    names.WORKER_HUNG,
    names.WORKER_STRAGGLING,
    names.COLLECTIVE_LAG,
    names.WORKER_MEMORY,
)


class Process:
    def __init__(self, folder: Path, resource: dict) -> None:
        self.writer, self.registry = Writer(str(folder), 2**40).open(), Registry(Settings())
        common = {names.SERVICE_NAME: "train", names.JOB_ID: "simulated", names.HOST: folder.name}
        self.encoder = Encoder(
            Identity(common | resource | {names.SERVICE_INSTANCE: self.writer.name})
        )

    def write(self, category: Category, batch: list, time_ns: int) -> None:
        for payload, count in self.encoder.encode(category.signal, batch):
            self.writer.append(category, payload, count, time_ns)

    def export(self, time_ns: int) -> None:
        snapshot = self.registry.snapshot(no_pause, True)._replace(time_ns=time_ns)
        self.write(Category.METRICS, [snapshot], time_ns)

    def event(self, name: str, facts: dict, time_ns: int) -> None:
        self.write(Category.LIFECYCLE, [Log(time_ns, INFO, name, facts, name)], time_ns)


def train(worker: Process, draw: random.Random) -> None:
    registry, group = worker.registry, {names.GROUP: names.DEFAULT_GROUP}
    for number in range(FUNCTIONS):
        labels = group | {names.FUNCTION: f"Model.part_{number}"}
        durations = sorted(draw.lognormvariate(-5, 0.4) for _ in range(25))
        registry.series(names.PROF_DURATION, "histogram", "s", labels).add(durations)
        registry.record(names.PROF_CALLS, "counter", 25, labels | {names.OUTCOME: "success"})
    for number in range(METRICS):
        registry.record(f"metric_{number}", "gauge", value := draw.random(), group)
        registry.record(f"metric_{number}.distribution", "histogram", value, group)
    registry.record(names.STEPS, "counter", 25, {})
    registry.record(names.STEP_DURATION, "histogram", 0.2, {}, "s")
    registry.record(names.CPU_TIME, "counter", 5.0, {}, "s")
    registry.record(names.MEMORY, "gauge", 2**33, {}, "By")


def write_node(
    folder: Path, shape: Placement, seconds: int, lines_per_second: int, culprit: int
) -> None:
    draw, start = random.Random(shape.node_rank), time.time_ns() - seconds * 10**9
    ranks = list(range(shape.node_rank * RANKS_PER_NODE, (shape.node_rank + 1) * RANKS_PER_NODE))
    agent, place = Process(folder, {names.PROCESS_KIND: "agent"}), shape.attributes()
    workers = {
        r: Process(folder, place | {names.RANK: r, names.PROCESS_KIND: "worker"}) for r in ranks
    }
    agent.event(names.ATTEMPT_START, place | {names.NODES: shape.nodes, names.RANKS: ranks}, start)
    for worker in workers.values():
        refs = [SpanRef(1, draw.getrandbits(63)) for _ in range(min(shape.span_quota, 100) + 2)]
        worker.write(
            Category.SPANS, [Span("Model.part_0", ref, 1, start, start, {}) for ref in refs], start
        )
    bodies = [LINE.format(number).strip() for number in range(lines_per_second * EXPORT_S)]
    for now in range(start, start + seconds * 10**9, EXPORT_S * 10**9):
        for rank, worker in workers.items():
            train(worker, draw)
            worker.export(now)
            labels = place | {names.RANK: rank, names.IOSTREAM: "stdout"}
            times = range(now, now + len(bodies))
            agent.write(
                Category.LINES,
                [Lines(times, [0] * len(bodies), bodies, labels, SpanRef(1, 1))],
                now,
            )
            for gauge in GAUGES:
                agent.registry.record(gauge, "gauge", 1, {names.RANK: rank})
        agent.export(now)
    for rank in ranks:
        ending = Exit(
            rank,
            folder.name,
            "failed" if rank == culprit else "lost_peer",
            1,
            now / 1e9,
            "ValueError",
        )
        recorder = Recorder({"0": range(shape.world_size)}).train(50).call(stage="queued")
        last = simulated_rank(rank, recorder, host=folder.name)._replace(exit=ending)
        facts = {names.RANK: rank, names.EVIDENCE_JSON: json.dumps(last.to_json())}
        agent.event(names.EVIDENCE, place | facts, now)
        agent.event(names.WORKER_EXIT, place | ending.attributes(), now)
    agent.event(names.ATTEMPT_END, place | {names.STATUS: "failed"}, now)
    agent.event(names.JOB_END, {names.STATUS: "failed"}, now)
    for process in (agent, *workers.values()):
        process.writer.close()
