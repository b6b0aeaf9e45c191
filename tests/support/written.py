"""Journals with known contents, in the real encoding, and the command run in this process."""

import random
import time
from types import SimpleNamespace

from rankscope._base import errors, names
from rankscope._base.job.identity import Identity
from rankscope._base.records import INFO, Lines, Log
from rankscope._base.settings import Settings
from rankscope._cli import main
from rankscope._export.journal.layout import Category
from rankscope._export.journal.writer import Writer
from rankscope._export.otlp.encoding import Encoder, no_pause
from rankscope._telemetry.registry import Registry

BEGAN = time.time() - 1000


def command(capsys, *arguments):
    errors.warned.clear()
    try:
        status = main([str(each) for each in arguments])
    except SystemExit as refusal:
        status = refusal.code
    out, err = capsys.readouterr()
    return SimpleNamespace(status=status, out=out, err=err, lines=out.splitlines())


class Process:
    """It is alive until `close`. Times are seconds since `BEGAN`."""

    def __init__(self, folder, resource, max_bytes=2**30, delta=False):
        self.writer = Writer(str(folder), max_bytes).open()
        self.registry, self.close = Registry(Settings(delta=delta)), self.writer.close
        self._encoder = Encoder(Identity(resource))

    def _write(self, category, item, at):
        for payload, count in self._encoder.encode(category.signal, [item]):
            self.writer.append(category, payload, count, int((BEGAN + at) * 1e9))

    def event(self, name, facts, at, body=""):
        log = Log(int((BEGAN + at) * 1e9), INFO, body or name, facts, name)
        self._write(
            Category.LIFECYCLE if name.startswith("rankscope.") else Category.EVENTS, log, at
        )

    def lines(self, rank, texts, at, attempt=0, written_at=None):
        times, facts = [int((BEGAN + at) * 1e9)] * len(texts), {names.RANK: rank}
        lines = Lines(times, [0] * len(texts), texts, facts | {names.ATTEMPT: attempt})
        self._write(Category.LINES, lines, written_at or at)

    def export(self, at, since=0):
        snapshot = self.registry.snapshot(no_pause, True)
        points = [point._replace(start_ns=int((BEGAN + since) * 1e9)) for point in snapshot.points]
        self._write(Category.METRICS, snapshot._replace(points=points), at)


def supervisor(folder, job_id, ranks, world_size=None, host="near", at=0.0):
    agent = Process(folder, {names.PROCESS_KIND: "agent", names.JOB_ID: job_id, names.HOST: host})
    world_size = world_size or len(ranks)
    place = {
        names.ATTEMPT: 0,
        names.NODE_RANK: ranks[0] // len(ranks),
        names.WORLD_SIZE: world_size,
    }
    size = {names.NODES: world_size // len(ranks), names.RANKS: list(ranks)}
    agent.event(names.JOB_START, {names.COMMAND: f"train.py --name {job_id}"}, at)
    agent.event(names.ATTEMPT_START, place | size, at)
    return agent


def finish(agent, at):
    agent.event(
        names.ATTEMPT_END, {names.ATTEMPT: 0, names.STATUS: "succeeded"}, at, "attempt 0: ok"
    )
    agent.event(names.JOB_END, {names.STATUS: "succeeded"}, at)
    agent.close()


def worker(folder, job_id, rank, **options):
    place = {names.JOB_ID: job_id, names.ATTEMPT: 0, names.RANK: rank, names.HOST: "near"}
    return Process(
        folder, place | {names.PROCESS_KIND: "worker"} | options.pop("resource", {}), **options
    )


def train(
    process,
    seed,
    exports=12,
    data_s=0.02,
    loss=1.0,
    memory=2**30,
    start=0.0,
    compiling=3,
    stalls_s=0.0,
    last_third_s=0.0,
):
    """Noisy steps, after a first that compiles. Returns when they end."""
    draw, registry, at = random.Random(seed), process.registry, start
    for export in range(exports):
        pace = draw.lognormvariate(0, 0.03)
        for step in range(20):
            phases = {"data": data_s, "forward": 0.03, "backward": 0.05}
            phases = {name: pace * s * draw.lognormvariate(0, 0.2) for name, s in phases.items()}
            phases["forward"] += compiling * (at == 0 and step == 0)
            phases["backward"] += stalls_s * (step % 2) + last_third_s * (export >= exports * 2 / 3)
            for name, spent in phases.items():
                registry.record(names.PHASE_DURATION, "histogram", spent, {names.PHASE: name}, "s")
            load = {names.FUNCTION: "load"}
            registry.record(names.PROF_DURATION, "histogram", phases["data"], load, "s")
            registry.record(names.STEP_DURATION, "histogram", sum(phases.values()), {}, "s")
            registry.record(names.STEPS, "counter", 1, {}, "{step}")
            at += sum(phases.values())
        registry.record(
            names.LOSS, "gauge", (loss + 1 / (export + 1)) * draw.uniform(0.95, 1.05), {}
        )
        registry.record(names.MEMORY, "gauge", memory * draw.uniform(1, 1.02), {}, "By")
        process.export(at)
    return at


def trained_run(folder, job_id, seed=0, ranks=(0, 1), resource=None, delta=False, **training):
    agent, ends = supervisor(folder, job_id, ranks, at=-5 + seed / 1000), []
    for rank in ranks:
        each = worker(folder, job_id, rank, resource=resource or {}, delta=delta)
        ends.append(train(each, f"{seed} {rank}", compiling=2 + seed % 7, **training))
        each.close()
    finish(agent, max(ends))
    return folder
