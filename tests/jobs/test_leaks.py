"""Real jobs that leak, that only look as if they did, and that run out of memory."""

import pytest

import rankscope
from rankscope._base import names
from support import ROOT, leaky_job, quick_among

CROWDED = ROOT / "tests/support/crowded_job.py"
LEAKS = {
    "outputs": ("tensors", "results", False),
    "summed_loss": ("graphs", "running", False),
    "metric_state": ("tensors", "precision.target", False),
    "concatenated": ("tensors", "predictions", False),
    "hooks": ("tensors", "Tanh._forward_hooks", False),
    "cached_in_worker": ("arrays", "lru_cache(Cached.decode)", True),
    "copied_on_read": ("copied_pages", "Texts.texts", True),
    "native": ("native", None, False),
}


def growth_in(job, name):
    # A loader's socket needs a short path, and the tests' quick imports would freeze the heap.
    agent = job.node(leaky_job.__file__, name, workers=1, TMPDIR="/tmp", PYTHONPATH="")
    assert agent.wait() == 0, agent.stderr
    found = rankscope.read_run(agent.journal).findings
    return [each for each in found if each["kind"] == "memory_growth"]


@pytest.mark.parametrize("name", quick_among(LEAKS, "cached_in_worker"))
def test_each_kind_of_leak_is_told_apart(job, name):
    [found] = growth_in(job, name)
    facts = found["evidence"]
    assert (facts["grows"], facts.get("holder"), facts.get("in_loader", False)) == LEAKS[name]
    if name not in ("native", "copied_on_read"):
        assert facts["location"] == leaky_job.line_of(name) in found["summary"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["cache_levels_off", "replay_buffer", "emptied_each_epoch", "steady"]
)
def test_a_healthy_job_raises_no_alarm(job, name):
    assert growth_in(job, name) == [] and "memory" not in job.agents[0].stderr
    assert name != "steady" or not job.telemetry().events(names.WORKER_CENSUS)


def cause_of(job, way):
    assert job.node(CROWDED, way).wait() == 1
    [found] = [each for each in job.report()["findings"] if each["severity"] == "error"]
    assert found["ranks"] == [1] and found["evidence"]["memory"] == "device"
    assert "VIOLATION" not in job.agents[0].stderr
    return found


def test_a_rank_that_runs_out_on_a_long_batch_is_set_beside_its_peers(job):
    found = cause_of(job, "long_batch")
    assert (
        "forward pass, with a batch of shape [4, 4096], where its usual is [4, 65]"
        in found["summary"]
    )
    assert found["evidence"]["growth_bytes_per_s"] == 0 and found["evidence"]["peers_shape"]
    run = rankscope.read_run(job.agents[0].journal)
    for name in (names.DEVICE_ALLOCATED, names.DEVICE_RESERVED, names.DEVICE_PEAK):
        assert {row["rank"] for row in run.metrics(name) if row["value"] > 0} == {0, 1}


@pytest.mark.slow
def test_a_leak_on_the_device_is_warned_of_and_then_leads_the_verdict(job):
    summary = cause_of(job, "leak")["summary"]
    assert summary.startswith("the GPU memory of rank 1") and "in `kept`, filled at" in summary
    assert "Save a checkpoint now" in job.agents[0].stderr
