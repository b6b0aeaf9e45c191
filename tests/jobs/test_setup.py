"""Real jobs that never form, or are stopped from outside; and `explain` as a user runs it."""

import json
import signal

import pytest

from support import ROOT, cli, until
from support.jobs import fresh_job

SAMPLE = ROOT / "examples/crash.log"
JOINS = """
import os, torch.distributed as dist
dist.init_process_group("gloo", rank=int(os.environ["{rank}"]), world_size={size})
"""
PIPELINE = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
buffer = torch.empty(4, 8, dtype=torch.float16)
for step in range(20):
    if dist.get_rank() == 0:
        dist.send(buffer if step < 10 else buffer.float(), 1)
    else:
        dist.recv(buffer, 0)
    dist.barrier()
"""


def script(job, text):
    (path := job.folder / "job.py").write_text(text)
    return path


def first_finding(job):
    found = job.report()["findings"][0]
    return found["kind"], found["ranks"], found["summary"]


def test_a_world_larger_than_the_launch_is_reported_without_waiting_for_a_timeout(job):
    path = script(job, JOINS.format(rank="RANK", size=3))
    agent = job.node(path, static=True, RANKSCOPE_ON_HANG="fail")
    assert agent.wait() == 1
    kind, ranks, summary = first_finding(job)
    assert (kind, ranks) == ("setup", []) and "a world of 3, and 2 were launched" in summary


@pytest.mark.slow
def test_local_ranks_that_are_passed_as_ranks_are_named(job):
    path = script(job, JOINS.format(rank="LOCAL_RANK", size=4))
    agents = [job.node(path, nodes="2", static=True, RANKSCOPE_ON_HANG="fail") for _ in range(2)]
    assert all(agent.wait() for agent in agents)
    kind, ranks, summary = first_finding(job)
    assert (kind, ranks) == ("setup", [])
    assert "ranks 0-1 were passed" in summary and "ranks 2-3 by none" in summary


def test_a_rendezvous_says_who_has_joined_while_it_waits_and_when_it_is_given_up(job):
    agent = job.node("--no-python", "true", nodes="2")
    agent.wait_for(said := f"1 of 2 nodes joined rendezvous 'none' at {job.address}")
    until(lambda: said in " ".join(job.report()["headlines"]))
    agent.process.terminate()
    agent.wait()
    kind, _, summary = first_finding(job)
    assert kind == "setup" and said in summary


@pytest.mark.parametrize("sent", [signal.SIGHUP, signal.SIGUSR1], ids=["handled", "fatal"])
def test_the_signal_that_stopped_the_launcher_is_named(job, sent):
    agent = job.node("--no-python", "sh", "-c", "echo up; exec sleep 99", static=True)
    until(lambda: agent.stdout.count("up") == 2)
    agent.note_family()
    agent.process.send_signal(sent)
    agent.process.wait()
    kind, ranks, summary = first_finding(job)
    assert (job.report()["status"], kind, ranks) == ("cancelled", "stopped", [])
    assert sent.name in summary
    agent.wait_for(summary)


def test_both_ends_of_a_send_that_does_not_fit_are_named(job):
    job.node(script(job, PIPELINE), static=True).wait()
    kind, ranks, summary = first_finding(job)
    assert (kind, ranks) == ("collective_mismatch", [0, 1])
    assert "sent [4, 8] float32" in summary and "into [4, 8] float16" in summary


def test_the_users_signatures_hold_live_and_in_the_report(job):
    (own := job.folder / "own.toml").write_text(
        '[[signature]]\nname = "q"\nphrases = ["over quota"]\nadvice = "Ask for more."'
    )
    path = script(job, "raise OSError('over quota')")
    agent = job.node(path, workers=1, static=True, RANKSCOPE_SIGNATURES=own)
    assert agent.wait() == 1 and "Ask for more." in agent.stderr
    assert job.report()["findings"][0]["advice"] == "Ask for more."


def test_explain_writes_a_journal_and_a_page_that_give_its_verdict_and_needs_no_torch(collector):
    with fresh_job() as job:
        (job.folder / "torch.py").write_text("raise ImportError")
        files = ("--journal", job.folder / "runs", "--html", page := job.folder / "page.html")
        told = json.loads(cli("explain", SAMPLE, "--json", *files, PYTHONPATH=job.folder).stdout)
        report = json.loads(cli("report", job.folder / "runs", "--json").stdout)
        assert (told["status"], told["findings"][0]["ranks"]) == ("failed", [2])
        assert (report["status"], report["findings"]) == (told["status"], told["findings"])
        line = told["findings"][0]["evidence"]["lines"][0]["line"]
        assert f"crash.log:{line}" in page.read_text()
        assert "later than the first" not in page.read_text()  # A log's lines have no such times.
        assert "Traceback" in cli("logs", job.folder / "runs", "--rank=2").stdout
        assert cli("replay", job.folder / "runs", **collector.env).stdout.startswith("sent ")


def test_the_readme_shows_what_explain_prints():
    printed = cli("explain", "examples/crash.log", cwd=ROOT).stdout
    assert printed in (ROOT / "README.md").read_text()
