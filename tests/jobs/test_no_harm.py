"""Under `rankscope run`: what is bounded, what recovers, what is masked and what is counted."""

import re
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

from support import cli, environment, run, until, warnings_in
from support.jobs import RANKSCOPE_RUN, outcomes

PRELUDE = "import os, signal, sys, threading, time\n"


def start(job, code, *arguments, options=(), workers=1, **variables):
    (script := job.folder / "job.py").write_text(PRELUDE + textwrap.dedent(code))
    return job.node(*options, script, *arguments, workers=workers, static=True, **variables)


def lines(job):
    return [log.body for log in job.telemetry().logs if "log.iostream" in log.attributes]


def on_small_disk(folder, size, after="true"):
    """A launcher that has a file system of its own at `folder`, and then runs `after`."""
    if run(["unshare", "-rm", "true"], check=False).returncode:
        pytest.skip("this user cannot make a mount namespace")
    folder.mkdir()
    script = (
        f'mount -t tmpfs -o size={size} none {folder} && "$@"; status=$?; {after}; exit $status'
    )
    return ("unshare", "-rm", "sh", "-c", script, "sh", *RANKSCOPE_RUN)


FILL = """
    def fill(folder):
        with open(f"{folder}/filler", "wb", buffering=0) as file:
            try:
                while True:
                    file.write(bytes(4096))
            except OSError:
                pass
"""


@pytest.mark.slow
def test_restarts_leave_descriptors_and_threads_flat(job):
    shell = (
        "[ $RANK = 0 ] || exec sleep 600; "
        "echo $(ls /proc/$PPID/fd | wc -l) $(ls /proc/$PPID/task | wc -l); exit 1"
    )
    agent = job.node("--max-restarts=50", "--no-python", "sh", "-c", shell, workers=8, static=True)
    assert agent.wait() == 1
    rows = [tuple(map(int, line.split())) for line in agent.stdout.splitlines()]
    assert len(rows) == 51
    for early, late in zip(
        zip(*rows[5:25], strict=True), zip(*rows[30:], strict=True), strict=True
    ):
        # Each count is taken while the other workers still start, so it varies by that much.
        assert min(late) <= max(early)


def test_a_full_tmpdir_costs_neither_the_console_nor_the_export(job):
    launcher = on_small_disk(small := job.folder / "small", "1m")
    code = FILL + '    fill(os.environ["TMPDIR"])\n    for n in range(12_000): print(n, "x" * 90)'
    agent = start(job, code, launcher=launcher, TMPDIR=small)
    assert agent.wait() == 0
    assert len(agent.stdout.splitlines()) == len(lines(job)) == 12_000


def test_a_full_journal_disk_can_be_replayed_and_its_report_says_so(job, collector):
    small, copy = job.folder / "small", job.folder / "node0/journal"
    replay = f"OTEL_EXPORTER_OTLP_ENDPOINT={collector.url} {RANKSCOPE_RUN[0]} replay {small}"
    launcher = on_small_disk(
        small, "2m", f"cat /dev/zero >> {small}/filler; {replay}; cp -r {small} {copy}"
    )
    code = f"""
    print("before")
    while not any(".lines." in name for _, _, names in os.walk({str(small)!r}) for name in names):
        time.sleep(0.01)
    fill({str(small)!r})
    for n in range(30_000): print(n, "x" * 90)
    """
    agent = start(job, FILL + code, launcher=launcher, RANKSCOPE_DIR=small)
    assert agent.wait() == 0 and "29999 x" in agent.stdout
    assert "before" in [log.body for log in collector.logs]
    report = job.report()
    assert report["status"] == "succeeded" and "record is incomplete" in report["headlines"][-1]
    dropped = int(
        re.search(r"([\d,]+) log records \(journal_failed", agent.stderr)[1].replace(",", "")
    )
    assert len(lines(job)) + dropped >= 30_001


def test_a_console_that_stops_reading_holds_up_the_worker_and_nothing_piles_up(job):
    (script := job.folder / "job.py").write_text(
        "for n in range(10**6):\n    print('x' * 1000)\n    open('count', 'a').write('.')"
    )
    host, port = job.address.split(":")
    command = [*RANKSCOPE_RUN, f"--master-addr={host}", f"--master-port={port}", script]
    variables = environment(RANKSCOPE_DIR=job.folder / "journal", TMPDIR=job.folder)
    with subprocess.Popen(command, cwd=job.folder, env=variables, stdout=subprocess.PIPE) as agent:
        try:
            until((job.folder / "count").exists)
            [worker] = [
                p for p in psutil.Process(agent.pid).children() if str(script) in p.cmdline()
            ]
            sizes = []

            def is_blocked():
                sizes.append((job.folder / "count").stat().st_size)
                return sizes[-25:] == sizes[-1:] * 25 and worker.status() == "sleeping"

            until(is_blocked)
            assert sizes[-1] < 1000  # Of a gigabyte, under a megabyte is anywhere.
            assert agent.stdout.read(2_002_000) == (b"x" * 1000 + b"\n") * 2000
        finally:
            agent.terminate()
            agent.stdout.close()


def test_lines_through_dev_stdout_are_all_exported(job):
    assert start(job, 'for n in range(200): open("/dev/stdout", "w").write(f"{n}\\n")').wait() == 0
    assert lines(job) == list(map(str, range(200)))


@pytest.mark.slow
def test_what_a_stopped_agent_cannot_take_is_counted_and_the_job_does_not_wait(job):
    code = """
        os.kill(os.getppid(), signal.SIGSTOP)
        os.write(1, (b"x" * 999 + b"\\n") * 50_000)
        os.kill(os.getppid(), signal.SIGCONT)
    """
    agent = start(job, code)
    assert agent.wait() == 0 and len(agent.stdout) == 50_000_000
    dropped = job.report()["dropped"]["logs (queue_full)"]
    assert dropped > 0 and len(lines(job)) + dropped == 50_000


@pytest.mark.parametrize(
    "number", [signal.SIGUSR1, pytest.param(signal.SIGUSR2, marks=pytest.mark.slow), signal.SIGKILL]
)
def test_output_around_the_agents_death_is_exported_and_masked(job, collector, number):
    code = f"""
        os.environ["EARLY_TOKEN"] = "early-1234"
        print("before")
        while not os.path.exists("seen") and {number} == 9:
            time.sleep(0.01)
        os.kill(agent := os.getppid(), {number})
        while os.getppid() == agent:
            time.sleep(0.01)
        os.environ["LATE_TOKEN"] = "late-5678"
        print("after early-1234 late-5678")
    """
    agent = start(job, code, **collector.env)
    until(lambda: "before" in [log.body for log in collector.logs])
    (job.folder / "node0/seen").touch()
    assert agent.wait() == -number
    until(lambda: "after *** ***" in [log.body for log in collector.logs])
    assert agent.stdout == "before\nafter early-1234 late-5678\n"
    assert job.report()["status"] == ("lost" if number == signal.SIGKILL else "cancelled")


SECRETS = ["wandb-1a2b3c4d", "hf_QwErTy123", "k3y-by-equals", "pw1", "child-9z8y7x", "ticket-4711"]


@pytest.mark.parametrize("options", [(), ("--tee=3", "--log-dir=../logs")])
def test_secrets_of_the_worker_and_the_command_reach_no_collector_and_no_disk(
    job, collector, options
):
    code = """
        os.environ["WANDB_API_KEY"] = key = "wandb-" + "1a2b3c4d"
        print("key", key, "token", sys.argv[2], sys.argv[3])
        if os.fork() == 0:
            os.environ["CHILD_SECRET"] = own = "child-" + "9z8y7x"
            print("child", own), os._exit(0)
        os.wait()
        __import__("rankscope").configure(secret_patterns=[r"ticket-\\d+"])
        print("ticket-" + "4711")
        raise ValueError(f"bad key {key}")
    """
    arguments = ["--hf-token", "hf_QwErTy123", "--api-key=k3y-by-equals", "--password", "pw1"]
    agent = start(job, code, *arguments, "--max-tokens", "100000", options=options, **collector.env)
    assert agent.wait() == 1 and "wandb-1a2b3c4d" in agent.stdout
    stored = b"".join(path.read_bytes() for path in agent.journal.rglob("*") if path.is_file())
    exported = b"".join(request.body for request in collector.requests)
    said = "".join(warnings_in(agent.stderr)).encode()
    assert [secret for secret in SECRETS if secret.encode() in stored + exported + said] == []
    assert not list((job.folder / "node0").glob("rankscope-*"))
    report = job.report()
    assert report["command"].endswith("'***' '--api-key=***' --password '***' --max-tokens 100000")
    assert "bad key ***" in report["headlines"][0] and "child ***" in lines(job)


def test_ordinary_words_and_our_own_names_are_left_alone(job):
    words = {
        "SORT_KEY": "status",
        "MAX_TOKEN": 100000,
        "METRIC_KEY": "val_loss",
        "A_SECRET": "failed",
    }
    agent = start(
        job,
        'print("status 100000 val_loss"); 1 / 0',
        **words,
        RANKSCOPE_SECRET_PATTERN="rank|ending",
    )
    assert agent.wait() == 1
    assert "status 100000 val_loss" in lines(job)
    assert outcomes(job.report()) == ["failed", ("failed", 0, "exception")]
    assert (
        "ZeroDivisionError" in cli("report", agent.journal, "--html", job.folder / "r.html").stdout
    )


STEPPING = """
    import torch
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1)

    def train(seconds):
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            optimizer.step(), time.sleep(0.01)
"""


@pytest.mark.slow
def test_a_worker_that_was_out_of_descriptors_is_watched_again_and_not_called_hung(job):
    code = """
    import resource
    train(1)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    train(1.5)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    train(6)
    print("stuck now")
    time.sleep(600)
    """
    agent = start(job, STEPPING + code, RANKSCOPE_HANG_TIMEOUT=4)
    agent.wait_for("stuck now")
    assert "no progress" not in agent.stderr
    agent.wait_for("no progress")  # So the monitor is still there, and could have spoken before.
    assert "job.py:" in job.report()["headlines"][0]


def test_a_worker_that_execs_something_else_is_unobserved_and_not_hung(job):
    agent = start(
        job, STEPPING + '    train(1); os.execvp("sleep", ["sleep", "5"])', RANKSCOPE_HANG_TIMEOUT=2
    )
    assert agent.wait() == 0 and job.report()["findings"] == []
    assert job.telemetry().total("rankscope.steps") > 0


@pytest.mark.parametrize("how", ["configure", pytest.param("variable", marks=pytest.mark.slow)])
def test_a_workers_own_endpoint_is_honoured(job, collectors, how):
    jobs, own = collectors().start(), collectors().start()
    choose = {
        "configure": f"rankscope.configure(endpoint={own.url!r})",
        "variable": f"os.environ['OTEL_EXPORTER_OTLP_ENDPOINT'] = {own.url!r}",
    }[how]
    code = f"import rankscope; {choose}; rankscope.put_metric('mine_total', 3); print('a line')"
    assert start(job, code, RANKSCOPE_SHUTDOWN_TIMEOUT=60, **jobs.env).wait() == 0
    assert (own.total("mine_total"), jobs.total("mine_total")) == (3, 0)
    assert "a line" in [log.body for log in jobs.logs]
    assert [m["value"] for m in job.report()["metrics"] if m["name"] == "mine_total"] == [3]


def test_a_job_that_imports_what_we_did_shares_it_with_us(job):
    code = """
        from opentelemetry import trace
        import concurrent.futures, logging, rankscope
        with rankscope.span("outer"):
            assert trace.get_current_span().is_recording()
        assert logging.threading is threading
        concurrent.futures.ThreadPoolExecutor().submit(lambda: (time.sleep(0.3), print("joined")))
    """
    agent = start(job, code)
    assert agent.wait() == 0 and agent.stdout == "joined\n"
    [span] = [span for span in job.telemetry().spans if span.name == "outer"]
    assert span.resource["rankscope.process.kind"] == "worker"


def test_a_standard_name_on_the_jobs_pythonpath_does_not_break_us(job):
    (own := job.folder / "own").mkdir()
    (own / "uuid.py").write_text("MINE = True")
    shell = f"PYTHONPATH=$PYTHONPATH:{own} exec {sys.executable} -c 'import uuid; uuid.MINE; 1 / 0'"
    assert job.node("--no-python", "sh", "-c", shell, workers=1, static=True).wait() == 1
    [error] = job.telemetry().events("rankscope.worker.exception")
    assert error.attributes["exception.type"] == "ZeroDivisionError"
