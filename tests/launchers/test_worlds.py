"""Trainers, rollout workers and servers that each form a world of their own are all watched."""

import shlex
import sys
import tempfile

import pytest

from support import BIN, ROOT, cli, free_address, until

JOB = ROOT / "tests/launchers/jobs/in_worlds.py"


def world(kind, fault, role):
    host, port = free_address().split(":")
    named = f"RANKSCOPE_ROLE={role}" if role else ""
    place = f"{named} WORLD_SIZE=2 MASTER_ADDR={host} MASTER_PORT={port}"
    return [f"{place} RANK={rank} {sys.executable} {JOB} {kind} {fault} &" for rank in (0, 1)]


def sizes(report):
    return {
        each["role"]: (each["status"], [len(a["workers"]) for a in each["attempts"]])
        for each in (report, *report["worlds"])
    }


def test_each_world_under_one_command_has_its_own_rank_zero_and_verdict(job):
    lines = [*world("train", "none", "trainer"), *world("rollout", "raises", "rollout")]
    lines += [f"RANKSCOPE_ROLE=reward {sys.executable} {JOB} serve none &", "wait"]
    agent = job.start([BIN / "rankscope", "exec", "bash", "-c", "\n".join(lines)], PROCESSES=5)
    assert agent.wait() == 0, agent.stderr
    assert agent.stdout.count("is done") == 3
    report = job.report()
    assert (report["role"], report["status"]) == ("trainer", "failed")
    del (found := sizes(report))["trainer"]
    assert found == {"rollout": ("failed", [2]), "reward": ("succeeded", [1])}
    assert [w["ending"] for w in report["attempts"][0]["workers"]] == ["finished"] * 2
    [finding] = report["findings"]
    assert (finding["kind"], finding["role"], finding["ranks"]) == ("exception", "rollout", [1])
    assert "rank 1 (rollout)" in report["headlines"][0]
    assert "too long" in cli("logs", agent.journal, "--role", "rollout").stdout
    refused = cli("report", agent.journal, "--role", "critic", check=False)
    assert "there is reward, rollout, trainer" in refused.stderr


@pytest.mark.slow
def test_worlds_with_no_role_are_told_apart_by_their_port(job):
    lines = [*world("train", "none", ""), *world("rollout", "none", ""), "wait"]
    agent = job.start([BIN / "rankscope", "exec", "bash", "-c", "\n".join(lines)], PROCESSES=4)
    assert agent.wait() == 0, agent.stderr
    assert list(sizes(job.report()).values()) == [("succeeded", [2])] * 2


@pytest.mark.slow
def test_two_torchruns_with_one_job_id_are_one_job(job):
    def launch(kind, role):
        host, port = free_address().split(":")
        place = f"--master-addr={host} --master-port={port} --nproc-per-node=2 --role={role}"
        return f"{shlex.quote(str(BIN))}/rankscope run {place} {JOB} {kind} none &"

    script = "\n".join([launch("rollout", "rollout"), launch("train", "trainer"), "wait"])
    agent = job.start(["bash", "-c", script], PROCESSES=4, RANKSCOPE_JOB_ID="grpo-7")
    assert agent.wait() == 0, agent.stderr
    report = job.report()
    assert (report["job_id"], report["role"]) == ("grpo-7", "trainer")
    assert sizes(report) == {"trainer": ("succeeded", [2]), "rollout": ("succeeded", [2])}


@pytest.mark.launchers
def test_ray_actors_are_one_job_whose_slow_rollout_worker_is_named(job, networks, tmp_path):
    with tempfile.TemporaryDirectory() as short:  # For the paths of its sockets.
        given = {"RAY_TMPDIR": short, "RAY_USAGE_STATS_ENABLED": 0, "HOME": tmp_path}
        script = JOB.with_name("with_ray_actors.py")
        agent = job.start([*networks.one(), sys.executable, script], **given)
        assert agent.wait() == 0, agent.stderr
        until(lambda: [each["status"] for each in job.report()["worlds"]] != ["running"])
    report = job.report()
    assert sizes(report) == {"learner": ("succeeded", [1]), "rollout": ("succeeded", [2])}
    found = [(each["kind"], each["role"], each["ranks"]) for each in report["findings"]]
    assert found == [("straggler", "rollout", [1])]
    waited_for = {each["role"]: each["waited_for_s"] for each in report["roles"]}
    assert waited_for["rollout"] > 0 == waited_for["learner"]
