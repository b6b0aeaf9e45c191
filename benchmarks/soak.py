"""Long lives: 200 restarts of 8 ranks, and a hard-working job whose collector comes and goes."""

import argparse
import json
import re
import statistics
import sys
import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import psutil

from support import cli
from support.collector import Collector
from support.jobs import Agent, fresh_job
from support.telemetry import REQUESTS, Telemetry

RESTARTING = """
import os, sys, time
print("attempt", attempt := int(os.environ["TORCHELASTIC_RESTART_COUNT"]))
if attempt < int(sys.argv[1]):
    time.sleep(0.7 if int(os.environ["RANK"]) == attempt % 8 else 600)
    raise ValueError(attempt)
"""
WORKING = """
import os, sys, time, rankscope
from rankscope import Event, EventSource

rank, end, rounds = int(os.environ["RANK"]), time.monotonic() + float(sys.argv[1]), 0
work = rankscope.prof(abs, name="work")
while time.monotonic() < end:
    for line in range(20 * rounds, 20 * rounds + 20):
        print(f"line {rank} {line} of a job that has a great deal to say about itself")
    for call in range(500):
        work(call)
    rankscope.put_metric("loss", 1 / (rounds + 1))
    rankscope.record(Event(f"round", EventSource.WORKER, metadata={"number": rounds}))
    if rounds % 500 == 0 and os.fork() == 0:
        os._exit(0)
    elif rounds % 500 == 0:
        os.wait()
    rounds += 1
    time.sleep(0.01)
sys.stderr.write(f"made {rounds} rounds\\n")
"""
UP_S, DOWN_S, LONG_OUTAGE_S = 60, 30, 300
# Beyond what the same job used early on.
SLACK = {"descriptors": 4, "threads": 2, "megabytes": 10}


class Usage(NamedTuple):
    descriptors: float
    threads: float
    megabytes: float


def usage(processes: list[psutil.Process]) -> Usage:
    rows = [Usage(p.num_fds(), p.num_threads(), p.memory_info().rss / 1e6) for p in processes]
    return Usage(*map(sum, zip(*rows, strict=True)))


def check_flat(label: str, samples: list[Usage]) -> None:
    """Medians of the second tenth of the run, and of the last."""
    tenth = len(samples) // 10
    for name, values in zip(Usage._fields, zip(*samples, strict=True), strict=True):
        early, late = map(statistics.median, (values[tenth : 2 * tenth], values[-tenth:]))
        print(f"  {label}, {name}: {early:.0f} early, {late:.0f} late, {max(values):.0f} at most")
        assert late <= early + SLACK[name], f"{name} grew"


def restarts(count: int) -> None:
    with fresh_job() as job:
        (script := job.folder / "job.py").write_text(RESTARTING)
        agent = job.node(f"--max-restarts={count}", script, count, workers=8, static=True)
        process, samples = psutil.Process(agent.process.pid), []
        agent.wait_for("attempt")
        while agent.process.poll() is None:
            with suppress(psutil.Error):
                samples.append(usage([process]))
            time.sleep(0.1)
        assert agent.wait() == 0
        blamed = [a["culprit"] and a["culprit"]["rank"] for a in job.report()["attempts"]]
        assert blamed == [number % 8 for number in range(count)] + [None]
        print(f"{count} restarts of 8 ranks, each with the right culprit")
        check_flat("the agent", samples)


class Arrivals:
    """What a collector has got, without keeping it."""

    def __init__(self) -> None:
        self.seen: set[tuple[int, int, bool]] = set()
        self.repeats = 0
        self.metrics = Telemetry()

    def take(self, collector: Collector) -> None:
        while collector.requests:
            request, batch = collector.requests.pop(0), Telemetry()
            batch.add(request.signal, REQUESTS[request.signal].FromString(request.body))
            self.metrics.points += [p for p in batch.points if p.name == "rankscope.prof.calls"]
            for log in batch.logs:
                if log.name == "round":
                    key = (log.all["job.rank"], log.attributes["number"], True)
                elif log.body.startswith("line "):
                    key = (*map(int, log.body.split()[1:3]), False)
                else:
                    continue
                self.repeats += key in self.seen
                self.seen.add(key)


def is_up(elapsed: float, total: float) -> bool:
    """The long outage overfills the journal."""
    in_long_outage = 0 <= elapsed - total / 2 < min(LONG_OUTAGE_S, total / 4)
    return not in_long_outage and elapsed % (UP_S + DOWN_S) < UP_S


def watch(agent: Agent, collector: Collector, seconds: float) -> tuple[Arrivals, list[Usage]]:
    arrivals, samples, began, was_up = Arrivals(), [], time.monotonic(), True
    process = psutil.Process(agent.process.pid)
    while agent.process.poll() is None:
        if (up := is_up(time.monotonic() - began, seconds)) != was_up:
            collector.start() if (was_up := up) else collector.stop()
        with suppress(psutil.Error):
            samples.append(usage([process, *process.children()]))
        arrivals.take(collector)
        time.sleep(0.5)
    if not was_up:
        collector.start()
    return arrivals, samples


def outages(seconds: float) -> None:
    collector = Collector().start()
    collector.decodes_at_once = False
    with fresh_job() as job:
        (script := job.folder / "job.py").write_text(WORKING)
        agent = job.node(script, seconds, static=True, RANKSCOPE_DIR_MAX_MB=64, **collector.env)
        arrivals, samples = watch(agent, collector, seconds)
        assert agent.wait() == 0, agent.stderr
        cli("replay", agent.journal, **collector.env)
        arrivals.take(collector)
        rounds = sum(map(int, re.findall(r"made (\d+) rounds", agent.stderr)))
        dropped = Counter(json.loads(cli("report", agent.journal, "--json").stdout)["dropped"])
        shown = agent.stdout.count("\n")
    collector.stop()
    made, lost = 21 * rounds, sum(n for what, n in dropped.items() if what.startswith("log"))
    calls = arrivals.metrics.calls("work")
    print(f"{seconds / 60:g} minutes of 2 ranks: {made:,} lines and events, {500 * rounds:,} calls")
    print(
        f"  {len(arrivals.seen):,} arrived, {arrivals.repeats:,} of them twice; dropped: {dict(dropped)}"
    )
    print(f"  {shown:,} lines on the console; {calls:,} calls in the collector's totals")
    check_flat("the agent, relay and workers", samples)
    assert (len(arrivals.seen) + lost, shown, calls) == (made, 20 * rounds, 500 * rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--restarts", type=int, default=200)
    parser.add_argument("--minutes", type=float, default=20)
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    if options.restarts:
        restarts(options.restarts)
    if options.minutes:
        outages(60 * options.minutes)


if __name__ == "__main__":
    main()
