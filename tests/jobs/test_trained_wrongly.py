"""Real jobs that train wrongly, or well. `make faults` runs many more."""

import json
from contextlib import closing

import pytest

from support import BIN, cli, until
from support.jobs import FAULTY, fresh_job
from support.webhooks import Receiver

WRONG, REPLICATED = (FAULTY.with_name(f"{n}_job.py") for n in ("wrongly_trained", "replicated"))
EXPECTED = {
    "replica_divergence": ([2], "differs from the other replicas in `0.weight`, since a step"),
    "duplicate_data": ([], "ranks 0-2 train on the same batches"),
    "repeated_order": ([], "`set_epoch` was not called"),
    "environment_mismatch": ([1], "--batch-size is 16 on rank 1"),
    "loss_spike": ([], "at step 150 on every rank"),
}


@pytest.mark.compat
def test_each_mistake_is_told_while_the_job_runs_and_in_every_view(job):
    with closing(Receiver().start()) as hook:
        agent = job.node(WRONG, workers=3, RANKSCOPE_WEBHOOK_URL=hook.url, RANKSCOPE_ON_HANG="fail")
        for _, text in EXPECTED.values():
            agent.wait_for(text)
        until(lambda: {body["kind"] for _, body in hook.posts} >= EXPECTED.keys())
        until(lambda: "1 replica divergence" in cli("top", agent.journal, "--once").stdout)
        (agent.journal.parent / "end").touch()
        assert agent.wait() == 0
    report, page = job.report(), job.folder / "page.html"
    found = {each["kind"]: each for each in report["findings"]}
    cli("report", agent.journal, "--html", page)
    assert report["status"] == "succeeded"
    for kind, (ranks, text) in EXPECTED.items():
        assert (found[kind]["ranks"], found[kind]["severity"]) == (ranks, "warning")
        assert text in found[kind]["summary"] and text in page.read_text()
    telemetry = job.telemetry()
    shown = {each.attributes["finding.kind"] for each in telemetry.latest("rankscope.job.findings")}
    assert shown >= EXPECTED.keys()
    [settings] = telemetry.events("rankscope.worker.versions")
    assert settings.attributes["setting.optimizer.lr"] == "0.01"
    assert "hunter" not in json.dumps([log.all for log in telemetry.logs]) + page.read_text()


@pytest.mark.parametrize("traces", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_replicas_train_to_the_same_bits_with_no_new_graph_and_no_finding(job, traces):
    with fresh_job() as other:
        ours = job.node(REPLICATED, RANKSCOPE_TRACE_NAN=traces)
        plain = other.node(REPLICATED, launcher=[BIN / "torchrun"]).printed()
    assert len(plain) == 3 and ours.printed() == plain
    assert not EXPECTED.keys() & {each["kind"] for each in job.report()["findings"]}
    last = [
        json.loads(e.all["evidence.json"]) for e in job.telemetry().events("rankscope.evidence")
    ]
    assert [{"replicas", "data"} <= each["parts"].keys() for each in last] == [True, True]
