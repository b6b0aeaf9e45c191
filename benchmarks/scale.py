"""Large journals and many ranks, through `replay` into a real collector and through `report`."""

import json
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import yaml
from simulation import RANKS_PER_NODE, Simulation

from rankscope._diagnosis.verdict import diagnose
from rankscope._export.otlp.messages import data_points, item_lists
from rankscope._model import codec
from rankscope._model.evidence import Rank
from support import BIN, ROOT, run, until
from support.collector import Collector, Rotel
from support.replicas import checks, environment, replica
from support.simulated import evidence, three_dimensional
from support.telemetry import REQUESTS, attributes_of

NODES, SECONDS = 128, 60
# A process's peak memory starts at its parent's size, so a small one stands in between.
METER = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(f"{usage.ru_utime + usage.ru_stime:.1f} CPU s, {usage.ru_maxrss / 1024:.0f} MiB", end="")
sys.exit(bool(status))
"""


def timed(*arguments: object, **variables: str) -> tuple[str, str]:
    """The command's output, and its CPU time and peak memory."""
    command = [sys.executable, "-c", METER, BIN / "rankscope", *arguments]
    output, _, cost = run(command, **variables).stdout.rpartition("\n")
    return output, cost


@contextmanager
def real_collector(keep: bool) -> Iterator[tuple[Rotel, Collector]]:
    sink = Collector().start()
    sink.decodes_at_once = False
    if not keep:
        sink.answer = lambda request: sink.requests.clear()
    rotel = Rotel(sink.url).start()
    try:
        yield rotel, sink
    finally:
        rotel.kill()
        sink.stop()


def megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*.rsj")) / 1e6


def large_journal(folder: Path, seconds: int) -> None:
    (job := Simulation(RANKS_PER_NODE, seconds, lines_per_second=200)).write(folder)
    output, report = timed("report", folder, "--json")
    assert json.loads(output)["attempts"][0]["culprit"]["rank"] == job.culprit
    _, page = timed("report", folder, "--html", folder / "report.html")
    with real_collector(keep=False) as (rotel, _):
        _, replay = timed("replay", folder, **rotel.env())
    print(
        f"{megabytes(folder):.0f} MB: replay {replay}; report {report}; with --html {page}",
        flush=True,
    )


class Census:
    def __init__(self, stream_labels: list[str]) -> None:
        self.items, self.series, self.streams = Counter(), set(), set()
        self._labels = stream_labels

    def take(self, sink: Collector) -> int:
        while sink.requests:
            request = sink.requests.pop()
            message = REQUESTS[request.signal].FromString(request.body)
            for resource, items in item_lists(request.signal, message):
                self._count(request.signal, attributes_of(resource.attributes), items)
        return self.items.total()

    def _count(self, signal: str, resource: dict, items: list) -> None:
        if signal != "metrics":
            self.items[signal] += len(items)
            self.streams |= {tuple(map(resource.get, self._labels))} if signal == "logs" else set()
            return
        for metric in items:
            for index in range(len(data_points(metric))):
                self.items[signal] += 1
                self.series.add((resource["service.instance.id"], metric.name, index))


def many_ranks(folder: Path) -> None:
    ranks = NODES * RANKS_PER_NODE
    (job := Simulation(ranks, SECONDS)).write(folder)
    output, report = timed("report", folder, "--json")
    assert json.loads(output)["attempts"][0]["culprit"]["rank"] == job.culprit
    _, page = timed("report", folder, "--html", folder / "report.html")
    limits = yaml.safe_load((ROOT / "collector-config/loki.yaml").read_text())["limits_config"]
    census = Census(
        limits["otlp_config"]["resource_attributes"]["attributes_config"][0]["attributes"]
    )
    with real_collector(keep=True) as (rotel, sink):
        output, replay = timed("replay", folder, **rotel.env())
        sent = int(output.split()[1].replace(",", ""))
        until(lambda: census.take(sink) == sent)
    line_rate = sum(p.stat().st_size for p in folder.rglob("*.lines.*.rsj")) / SECONDS / 1e6
    assert (
        line_rate < limits["ingestion_rate_mb"]
        and len(census.streams) < limits["max_global_streams_per_user"]
    )
    size = (folder / "report.html").stat().st_size / 1e6
    print(f"{ranks:,} ranks for {SECONDS} s: all {sent:,} items arrived; replay {replay}")
    print(f"  report {report}; with --html {page}, {size:.1f} MB")
    print(
        f"  a rank: {megabytes(folder) * 1e6 / ranks / SECONDS:.0f} bytes/s, {len(census.series) / ranks:.0f} series, {census.items['traces'] / ranks:.0f} spans in the job's trace"
    )
    print(
        f"  logs: {len(census.streams)} streams of {limits['max_global_streams_per_user']:,}, {line_rate:.2f} MB/s of {limits['ingestion_rate_mb']}"
    )


def reporting(folder: Path, end: str, ranks: int = 10_000) -> None:
    (job := Simulation(ranks, SECONDS, end=end)).write(folder)
    output, report = timed("report", folder)
    assert f"rank {job.culprit} on host" in output.splitlines()[0]
    _, page = timed("report", folder, "--html", folder / "report.html")
    size = (folder / "report.html").stat().st_size / 1e6
    print(
        f"a {end} of {ranks:,} ranks, {megabytes(folder):,.0f} MB: report {report}; with --html {page}, {size:.1f} MB",
        flush=True,
    )


def trained_wrongly(size: int, odd: int) -> Iterator[Rank]:
    """One rank has a flipped bit, and another version of the driver."""
    unlike = environment(odd, size, versions={"driver": "535.1"})
    for number in range(size):
        is_odd = number == odd
        yield replica(odd, size, unlike, found=checks(100)) if is_odd else replica(number, size)


def judging(what: str, job: Callable[[int, int], Iterable[Rank]]) -> None:
    """As the leader does it: from the nodes' JSON to the findings."""
    world_size, odd = 10_000, 6_173
    posted = [codec.to_json(rank) for rank in job(world_size, odd)]
    took: dict[str, list[float]] = {"reading": [], "judging": []}
    for _ in range(5):
        began = time.perf_counter()
        ranks = [codec.from_json(Rank, text) for text in posted]
        read = time.perf_counter()
        findings = diagnose(evidence(ranks))
        took["reading"].append(read - began)
        took["judging"].append(time.perf_counter() - read)
        assert {(*each.ranks, each.certain) for each in findings} == {(odd, True)}
    times = ", ".join(f"{name} {median(found):.2f} s" for name, found in took.items())
    print(f"{world_size:,} ranks, {what}: {times}", flush=True)


if __name__ == "__main__":
    judging("hung in 3D parallel groups", three_dimensional)
    judging("of which one trains wrongly", trained_wrongly)
    for seconds in (220, 2200):
        with tempfile.TemporaryDirectory() as folder:
            large_journal(Path(folder), seconds)
    with tempfile.TemporaryDirectory() as folder:
        many_ranks(Path(folder))
    for end in ("crash", "hang"):
        with tempfile.TemporaryDirectory() as folder:
            reporting(Path(folder), end)
