"""Where real jobs' time goes. `make faults` scores the figures against the truth."""

import json
import re

import pytest

from rankscope._base import names
from support import QUICK_IMPORTS, cli
from support.jobs import FAULTY, beside_torchrun

TIMED, STEPPING, DEVICE = (FAULTY.with_name(f"{n}_job.py") for n in ("timed", "stepping", "device"))


def stragglers(report):
    return [each for each in report["findings"] if each["kind"] == "straggler"]


def test_steps_are_counted_and_neither_weights_nor_graphs_change(job):
    ours, plain = beside_torchrun(job, STEPPING)
    assert len(ours) > 15 and [each["same"] for each in ours] == [each["same"] for each in plain]
    assert {each["case"] for each in ours if each["steps"] != 6} == set()
    assert "failed" not in job.agents[0].stderr


@pytest.mark.compat
def test_each_phase_is_measured_and_a_late_rank_is_charged_for_its_delay(job):
    slow = ("--slow=backward", "--rank=1", "--by-ms=60", "--ms", 4, 8, 12, 4, 4)
    agent = job.node(TIMED, "--steps=80", *slow)
    assert agent.wait() == 0, agent.stderr
    report, telemetry = job.report(), job.telemetry()
    truths = {t["rank"]: t for t in map(json.loads, re.findall(r"truth (.*)", agent.stdout))}
    for measured in report["phases"]:
        truth = truths[measured["rank"]]
        assert all(measured[f"{p}_s"] > 0.95 * truth[p] for p in names.PHASES), (measured, truth)
    on_time, late = report["phases"]
    assert on_time["waiting_s"] > late["waiting_s"]

    [found] = stragglers(report)
    assert (found["ranks"], found["evidence"]["phase"]) == ([1], "backward")
    costs = [
        log.attributes["finding.evidence"]["cost_s"] for log in telemetry.events(names.FINDING)
    ]
    assert costs[0] < costs[-1] == pytest.approx(found["evidence"]["cost_s"])

    spent = report["time"]["spent_s"]
    assert sum(spent.values()) == pytest.approx(report["time"]["wall_s"])
    assert spent["training"] > 79 * sum(truths[1][p] for p in names.PHASES) and spent["startup"]
    [live] = telemetry.latest(names.JOB_GOODPUT)
    assert 0 < live.value < 1

    step = next(span for span in telemetry.spans if span.name == "step")
    children = [span for span in telemetry.spans if span.parent_id == step.span_id]
    assert {span.name for span in children} == set(names.PHASES)


@pytest.mark.slow
def test_on_a_gpu_phases_and_stragglers_go_by_the_devices_clock(job):
    agent = job.node(DEVICE, PYTHONPATH=f"{DEVICE.parents[1]}:{QUICK_IMPORTS}")
    assert agent.wait() == 0 and "VIOLATION" not in agent.stderr, agent.stderr
    report = job.report()
    assert [each["ranks"] for each in stragglers(report)] == [[1]]
    for each in report["phases"]:
        assert each["clock"] == "device" and each["forward_s"] > 0.018
        assert each["backward_s"] - each["waiting_s"] > 0.9 * (0.04 + 0.03 * each["rank"])
    assert job.telemetry().total(names.STEPS) == 2 * 80


def test_one_variable_turns_probes_off(job):
    code = (
        "import torch; from torch.autograd import _engine_run_backward as run, graph; "
        "assert run is graph._engine_run_backward; "
        "assert '__call__' not in vars(torch.nn.parallel.DistributedDataParallel); "
        "optimizer = torch.optim.SGD([torch.ones(1)]); [optimizer.step() for _ in range(5)]"
    )
    (script := job.folder / "bare.py").write_text(code)
    agent = job.node(script, workers=1, RANKSCOPE_DISABLE="phases, loss,gpu,p2p,stack,usage")
    assert agent.wait() == 0 and "RANKSCOPE_DISABLE" not in agent.stderr, agent.stderr
    telemetry = job.telemetry()
    assert telemetry.total(names.STEPS) == 5 and not telemetry.latest(names.CPU_TIME)
    assert job.report()["phases"] == []


RECONFIGURED = """
import os, time, torch, rankscope
from rankscope._telemetry import runtime
first = runtime.started()
weight = torch.zeros(1, requires_grad=True)
optimizer = torch.optim.SGD([weight])
for step in range(40):
    if step == 5:  # As accelerate does.
        saved = os.environ.copy()
        os.environ.clear(), os.environ.update(saved)
    if step in (10, 20, 30):
        rankscope.configure(service_name="renamed")
    time.sleep(0.02)
    (weight * 0 + step).sum().backward(), optimizer.step()
    if step >= 5:
        rankscope.put_metric("number", step)
    assert (runtime.started() is first) == (step < 10)
"""


def test_a_rank_that_is_configured_anew_keeps_its_totals_and_its_last_values(job):
    (script := job.folder / "train.py").write_text(RECONFIGURED)
    agent = job.node(script, workers=1)
    assert agent.wait() == 0, agent.stderr
    report = job.report()
    values = {each["name"]: each["value"] for each in report["metrics"]}
    assert (values[names.STEPS], values[names.LOSS], values["number"]) == (40, 39, 39)
    assert report["time"]["spent_s"]["training"] >= 39 * 0.02
    assert re.search(r"step 40, .* loss 39", cli("top", agent.journal, "--once").stdout)
    points = [each for each in job.telemetry().points if each.name == names.STEPS]
    assert len({each.resource[names.SERVICE_INSTANCE] for each in points}) > 1
