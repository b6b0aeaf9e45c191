"""What a finding sets off: warnings while there is still time, the webhook, and a restart."""

import re
import subprocess
import sys
import textwrap
from contextlib import closing

import psutil
import pytest

from rankscope._base import errors
from rankscope._supervisor.reporting.webhook import Webhook
from support import BIN, cli, run, until, warnings_in
from support.jobs import FAULTY, RANKSCOPE_RUN, outcomes
from support.webhooks import SECRET_PATH, Receiver


@pytest.fixture
def webhook():
    with closing(Receiver()) as receiver:
        yield receiver


def script(job, code):
    (path := job.folder / "job.py").write_text(textwrap.dedent(code))
    return path


@pytest.mark.compat
def test_a_hang_on_two_nodes_is_posted_once_and_the_url_is_a_secret(job, webhook):
    shell = f'echo "$RANKSCOPE_WEBHOOK_URL"; exec {sys.executable} {FAULTY} --fault=sleep'
    variables = {"RANKSCOPE_WEBHOOK_URL": webhook.url, "RANKSCOPE_HANG_TIMEOUT": 4}
    variables |= {"RANKSCOPE_ON_HANG": "fail"}
    place = {"nodes": "2", "workers": 1, "static": True}
    webhook.start()
    agents = [job.node("--no-python", "sh", "-c", shell, **place, **variables) for _ in range(2)]
    assert [agent.wait() for agent in agents] == [1, 1]
    [(path, post)] = until(lambda: webhook.posts)
    assert (path, post["kind"], post["ranks"]) == (SECRET_PATH, "hang", [1])
    assert re.search(r"rank 1 on host .* faulty_job\.py:\d+", post["text"])
    assert SECRET_PATH in agents[0].stdout and SECRET_PATH not in cli("dump", *job.journals).stdout


def sender_of(agent):
    def find():
        children = psutil.Process(agent.process.pid).children()
        return [each for each in children if "webhook_sender" in " ".join(each.cmdline())]

    [sender] = until(find)
    agent.note_family()
    return sender


def test_a_webhook_that_never_answers_delays_no_restart(job, silent_url):
    fails_once = "import os; 1 / int(os.environ['TORCHELASTIC_RESTART_COUNT'])"
    url = silent_url + SECRET_PATH
    agent = job.node(
        "--max-restarts=1", script(job, fails_once), workers=1, RANKSCOPE_WEBHOOK_URL=url
    )
    sender = sender_of(agent)
    assert agent.wait() == 0 and sender.is_running()  # It is still waiting for an answer.
    assert outcomes(job.report()) == ["succeeded", ("failed", 0, "exception"), ("succeeded",)]


def test_the_last_finding_arrives_though_the_webhook_is_down_until_after_the_job(job, webhook):
    code = """
        import os, time
        while os.environ["TORCHELASTIC_RESTART_COUNT"] == "1" and not os.path.exists("go"):
            time.sleep(0.05)
        1 / 0
    """
    variables = {"RANKSCOPE_WEBHOOK_URL": webhook.url}
    agent = job.node("--max-restarts=1", script(job, code), workers=1, **variables)
    agent.wait_for("cannot post a finding")
    sender = sender_of(agent)
    assert SECRET_PATH not in " ".join(sender.cmdline())
    (agent.journal.parent / "go").touch()
    assert agent.wait() == 1 and SECRET_PATH not in agent.stderr
    assert sum("cannot post a finding" in line for line in warnings_in(agent.stderr)) == 1
    webhook.start()
    until(lambda: not sender.is_running() or sender.status() == psutil.STATUS_ZOMBIE)
    assert [post["attempt"] for _, post in webhook.posts] == [0, 1]


def test_a_passing_refusal_is_retried_and_a_final_one_is_not(webhook):
    webhook.statuses += [503, 429, 200, 400]
    with closing(Webhook(webhook.start().url)) as poster:
        for text in ("retried", "refused", "x" * 50_000):
            poster.post(text, {})
        until(lambda: len(webhook.posts) == 2 and poster.is_idle())
    assert [post["text"][:7] for _, post in webhook.posts] == ["retried", "xxxxxxx"]
    assert errors.warned == {("webhook", True), ("webhook", False)}


@pytest.mark.slow
def test_a_hang_across_two_networks_ends_in_a_restart_and_a_finished_job(job, networks):
    variables = {"RANKSCOPE_ON_HANG": "fail", "RANKSCOPE_HANG_TIMEOUT": 5}
    variables |= {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}
    meeting = ["--nnodes=2", "--max-restarts=2", "--rdzv-backend=c10d", "--rdzv-id=1"]
    # A node that restarts because another has does not count it, so the job keeps count itself.
    fault = f"$(mkdir {job.folder}/began-$RANK && echo --fault=sleep)"
    shell = f"exec {sys.executable} {FAULTY} {fault}"
    for number, inside in enumerate(networks.two(), 1):
        place = ["--rdzv-endpoint=10.0.0.1:29400", f"--local-addr=10.0.0.{number}"]
        place += [f"--rdzv-conf=is_host={int(number == 1)}"]
        command = [*inside, *RANKSCOPE_RUN, *meeting, *place, "--no-python", "sh", "-c", shell]
        job.start(command, GLOO_SOCKET_IFNAME=f"n{number}", **variables)
    assert [agent.wait() for agent in job.agents] == [0, 0]
    report = job.report()
    assert outcomes(report) == ["succeeded", ("failed", 1, "hang"), ("succeeded",)]
    assert "in misbehave" in report["hangs"][0]["groups"][0]["stack"]


@pytest.mark.slow
def test_a_pause_far_beyond_the_jobs_rhythm_is_warned_of_long_before_the_timeout(job):
    agent = job.node(FAULTY, "--ddp", "--fault=deadlock", "--at=50", "--steps=100")
    agent.wait_for("a pause of")
    [finding] = agent.findings()
    assert (finding["kind"], finding["severity"], finding["ranks"]) == (
        "long_pause",
        "warning",
        [1],
    )
    assert "in misbehave" in finding["summary"]


@pytest.mark.slow
def test_py_spy_adds_the_native_frames_of_a_stuck_rank(job):
    with subprocess.Popen(
        [sys.executable, "-c", "print(flush=True); input()"], stdin=-1, stdout=-1
    ) as other:
        other.stdout.readline()
        allowed = run([BIN / "py-spy", "dump", "--pid", other.pid], check=False).returncode == 0
        other.communicate(b"\n")
    if not allowed:
        pytest.skip("py-spy may not look into other processes here")
    agent = job.node(FAULTY, "--fault=sleep", RANKSCOPE_HANG_TIMEOUT=6, PATH=f"{BIN}:/usr/bin:/bin")
    agent.wait_for("no progress for")
    assert re.search(r"\[native\] .*libc", job.report()["hangs"][0]["groups"][0]["stack"])


@pytest.mark.slow
def test_growing_memory_shows_on_the_console_as_an_event_and_in_all_three_reports(job):
    code = """
        import os, resource, time, torch
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + 2**32, size + 2**32))
        optimizer, kept = torch.optim.SGD([torch.zeros(1, requires_grad=True)]), []
        while True:
            kept += [b"x" * 2**22] if len(kept) < 400 else []
            optimizer.step(), time.sleep(0.05)
    """
    agent = job.node(script(job, code), workers=1)
    agent.wait_for(said := "the memory of rank 0")
    [event] = until(lambda: job.telemetry().events("rankscope.finding"))
    assert (event.attributes["finding.kind"], event.severity) == ("memory_growth", "WARN")
    assert [(each["kind"], each["ranks"]) for each in agent.findings()] == [("memory_growth", [0])]
    page = job.folder / "report.html"
    assert said in cli("report", agent.journal, "--html", page).stdout and said in page.read_text()
