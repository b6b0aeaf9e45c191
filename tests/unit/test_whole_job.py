"""One account of a job's launches: which are joined, what was repeated, and what it all cost."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankscope._base import names
from rankscope._diagnosis import goodput, resuming
from rankscope._diagnosis.repeats import lost_steps
from rankscope._diagnosis.verdict import decide
from rankscope._model import codec, events
from rankscope._model.evidence import Evidence, Exit, Rank
from rankscope._model.finding import Finding
from rankscope._model.nodes import Training
from rankscope._model.parts import Parts
from rankscope._model.parts.gpu import Gpu
from rankscope._model.parts.progress import (
    Checkpoint,
    Checkpoints,
    Numbering,
    StepCount,
    StepRange,
)
from rankscope._report.roles import RankLoad, role_times
from support import written
from support.written import BEGAN, command


def trained(steps, *ranges):
    numbering = Numbering(tuple(StepRange(*each) for each in ranges or [()]))
    return Training(1.0, steps, steps=steps, numbering=numbering)


@pytest.mark.parametrize(
    ("attempts", "lost"),
    [
        ([trained(95), trained(50, (0, 50, 0, "checkpoint"))], [45, 0]),
        ([trained(95), trained(50)], [0, 0]),  # Nothing says where the second began.
        ([trained(95), trained(50, (0, 0, 0, "fresh"))], [95, 0]),
        ([trained(95), Training(), trained(9, (0, 90, 0, "trainer"))], [5, 0, 0]),
        # The second goes back to 80, and the third further still.
        (
            [trained(95), trained(20, (0, 80, 0, "given")), trained(9, (0, 40, 0, "given"))],
            [55, 20, 0],
        ),
        ([trained(50, (), (30, 10, 0, "optimizer"))], [20]),
        ([trained(50, (), (30, 0, 1, "trainer"))], [0]),
        ([trained(50, (), (30, 0, 1)), trained(9, (0, 15, 0, "optimizer"))], [5, 0]),
    ],
)
def test_steps_are_lost_when_the_job_goes_back_to_before_them(attempts, lost):
    assert lost_steps(attempts, [False] * len(attempts)) == lost


def test_a_fresh_start_after_a_success_repeats_nothing():
    assert lost_steps([trained(95), trained(50, (0, 0, 0, "fresh"))], [True, True]) == [0, 0]


@given(st.lists(st.tuples(*[st.integers(0, 500)] * 4), min_size=1, max_size=6), st.integers(0, 900))
def test_the_parts_always_add_up_to_the_wall_time(shapes, wall_s):
    attempts = [
        goodput.AttemptTime(end, trained(steps, (0, first, 0, "given")), [(stall, None)])
        for end, steps, first, stall in shapes
    ]
    spent = goodput.split(0, wall_s, attempts, [(10, 70)]).spent_s
    assert sum(spent.values()) == pytest.approx(wall_s) and min(spent.values()) >= 0


def launch(
    root, job_id, at, first_step=0, steps=100, fails=False, host="near", found=None, **origin
):
    """Two ranks with GPUs. They start for 10 s, take steps of 1 s, and save twice for 4 s."""
    folder, origin = root / job_id, {getattr(names, k.upper()): v for k, v in origin.items()}
    identity = {names.JOB_ID: job_id, names.HOST: host, names.SERVICE_NAME: "train"} | origin
    agent = written.Process(folder, identity | {names.PROCESS_KIND: "agent"})
    place = {names.ATTEMPT: 0, names.NODE_RANK: 0, names.WORLD_SIZE: 2}
    agent.event(names.JOB_START, {names.COMMAND: "train.py"}, at)
    agent.event(names.ATTEMPT_START, place | {names.NODES: 1, names.RANKS: [0, 1]}, at)
    agent.lines(0, [f"from step {first_step}"], at + 1)
    if found:
        agent.event(names.FINDING, events.of_finding(found), at + 20)
    end = at + 10 + steps + 8
    for rank in (0, 1):
        each = written.worker(folder, job_id, rank)
        numbering = codec.to_json([StepRange(0, first_step, 0, "checkpoint")])
        each.event(names.WORKER_STEPS, {names.NUMBERING_JSON: numbering}, at + 10)
        record = each.registry.record
        record(names.STEPS, "counter", steps, {})
        record(names.STEP_CURRENT, "gauge", first_step + steps, {})
        record(names.TRAINING_TIME, "counter", steps - 1, {})
        record(names.CHECKPOINT_TIME, "counter", 8, {})
        record(names.CHECKPOINTS, "counter", 2, {})
        for _ in range(steps - 1):
            record(names.STEP_DURATION, "histogram", 1.0, {})
        each.export(end, since=at + 11)
        each.close()
        ended = Exit(rank, host, "finished", 0, BEGAN + end)
        if fails:
            ended = Exit(rank, host, "failed", 1, BEGAN + end, "OSError", "bad shard")
        evidence = Rank(rank, host, parts=Parts([Gpu(f"GPU-{rank}")]), exit=ended)
        facts = {names.EVIDENCE_JSON: codec.to_json(evidence), names.EVIDENCE_VERSION: 2}
        agent.event(names.EVIDENCE, place | facts, end)
    status = {names.STATUS: "failed" if fails else "succeeded"}
    agent.event(names.ATTEMPT_END, place | status | {names.SUMMARY: ""}, end)
    agent.event(names.JOB_END, status, end)
    agent.close()


def listed(capsys, root):
    return {
        r["job_id"]: r["launches"] for r in json.loads(command(capsys, "runs", root, "--json").out)
    }


@pytest.fixture
def requeued(tmp_path):
    launch(tmp_path, "a", 0, fails=True, scheduler_id="123")
    launch(tmp_path, "b", 200, 80, fails=True, scheduler_id="123", requeues=1)
    launch(tmp_path, "c", 400, 160, scheduler_id="123", requeues=2)
    return tmp_path


def test_a_requeued_job_has_one_account(requeued, capsys):
    report = json.loads(command(capsys, "report", requeued, "--job", "123", "--json").out)
    assert [(a["attempt"], a["first_step"]) for a in report["attempts"]] == [
        (0, 0),
        (1, 80),
        (2, 160),
    ]
    assert [each["attempt"] for each in report["findings"]] == [0, 1]
    spent = {name: s for name, s in report["time"]["spent_s"].items() if s > 0.01}
    assert spent == pytest.approx(
        {
            "training": 260,
            "repeated": 40,
            "checkpoint": 24,
            "startup": 10,
            "restart": 20,
            "queued": 164,
        }
    )
    costs = {each["cause"]: (each["times"], each["gpu_hours"] * 3600) for each in report["costs"]}
    assert costs["common_failure"] == pytest.approx((2, 2 * (40 + 20)))
    assert costs["checkpoint"] == pytest.approx((6, 2 * 24))
    assert report["checkpoint_advice"]["best_every_s"] == pytest.approx(math.sqrt(2 * 4 * 324 / 2))


def test_every_command_shows_the_whole_job(requeued, capsys):
    assert listed(capsys, requeued) == {"123": 3}
    assert "from step 80" in command(capsys, "logs", requeued, "--attempt=1", "--grep=from").out
    assert "job 123 " in command(capsys, "report", requeued, "--job", "b").out
    top = command(capsys, "top", requeued).out
    assert "attempt 2" in top and "step 260" in top and "goodput 50% (queued" in top
    text = command(capsys, "report", requeued).out
    assert (
        "GPU hours" in text and "160-259" in text and "Save a checkpoint about every 36 s" in text
    )
    command(capsys, "runs", requeued, "--prune", "--keep=0")
    assert not list(requeued.iterdir())


def test_experiments_in_one_allocation_stay_apart(tmp_path, capsys):
    launch(tmp_path, "a", 0, scheduler_id="123")
    launch(tmp_path, "b", 200, scheduler_id="123")
    assert listed(capsys, tmp_path) == {"a": 1, "b": 1}
    assert "job b " in command(capsys, "report", tmp_path, "--job", "123").out


def test_a_users_id_joins_launches_of_different_scheduler_jobs(tmp_path, capsys):
    launch(tmp_path, "a", 0, job_name="llama", scheduler_id="1")
    launch(tmp_path, "b", 200, 100, job_name="llama", scheduler_id="2")
    launch(tmp_path, "c", 400, job_name="other", scheduler_id="2")
    assert listed(capsys, tmp_path) == {"llama": 2, "other": 1}


def test_a_sweep_that_is_requeued_keeps_its_members_apart(tmp_path, capsys):
    for job_id, at, requeues in (("a", 0, 0), ("b", 1, 0), ("c", 200, 1), ("d", 201, 1)):
        launch(tmp_path, job_id, at, scheduler_id="9", requeues=requeues)
    assert sorted(listed(capsys, tmp_path).values()) == [2, 2]


def test_only_hosts_that_are_blamed_in_several_jobs_are_excluded(tmp_path, capsys):
    def blame(job_id, host, category):
        found = Finding("gpu_error", "warning", "", "", category, [0], True, hosts=[host])
        found.detector, found.cost_s = "straggler", 1.0
        launch(tmp_path, job_id, 0, host=host, found=found)

    for n in (0, 1):
        blame(f"sick{n}", "gpu-7.cluster", "hardware")
        blame(f"bug{n}", "gpu-1", "code")
        blame(f"odd{n}", "$(reboot)", "hardware")
    blame("once", "gpu-2", "hardware")
    launch(tmp_path, "fine", 0, host="gpu-7.cluster")
    assert command(capsys, "runs", tmp_path, "--exclude").out == "gpu-7\n"
    [line] = [each for each in command(capsys, "runs", tmp_path).lines if each.startswith("gpu-")]
    assert line.split()[:4] == ["gpu-7.cluster", "2", "of", "3"]


def rank_at(count, *ranges, rank=0, saved=(), **facts):
    steps = StepCount(count, Numbering(tuple(StepRange(*each) for each in ranges or [()])))
    parts = Parts([steps, Checkpoints([Checkpoint(*each) for each in saved])])
    return Rank(rank, "near", parts=parts, **facts)


def test_advice_names_the_last_checkpoint_of_this_trial_from_before_the_trouble():
    saved = [("old.pt", 10), ("a.pt", 15), ("b.pt", 20), ("c.pt", 25)]
    ranges = [(), (10, 80, 1, "trainer")]
    evidence = Evidence([rank_at(30, *ranges, saved=saved), rank_at(30, *ranges, rank=1)], 2)
    advice = [resuming.advice(evidence, evidence.by_rank[1], count) for count in (21, 20, 12)]
    assert advice[:2] == [
        "Resume from b.pt, saved after 90 steps.",
        "Resume from a.pt, saved after 85 steps.",
    ]
    assert "a.pt is too late" in advice[2]


def test_a_rank_takes_the_numbers_of_the_peer_that_loaded_the_checkpoint():
    ended = Exit(1, "near", "failed", 1, 5.0, "OSError", "bad shard")
    ranks = [rank_at(10, (0, 80, 0, "checkpoint")), rank_at(10, rank=1, exit=ended, role="")]
    assert decide(Evidence(ranks, 2, 1, 6.0, final=True)).cause.step == 90


def test_a_wait_is_charged_to_the_role_that_is_waited_for():
    trainers = [RankLoad(0, "", True, 100, 90), RankLoad(1, "", True, 100, 93)]
    others = [RankLoad(0, "rollout", False, 100, 8), RankLoad(0, "reward", False, 100, 80)]
    found = {each.role: each.waited_for_s for each in role_times([trainers, others])}
    assert found == {"trainers": 0, "rollout": 90, "reward": 0}
    assert role_times([trainers]) == []
