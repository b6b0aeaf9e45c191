"""`top`, `stacks` and `logs` on real jobs, while they run and as they end."""

import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
import termios
from contextlib import contextmanager
from importlib import metadata

import psutil
import pytest

from support import BIN, ROOT, cli, environment, run, until

GATED = ROOT / "tests/support/gated_job.py"


@contextmanager
def started(*arguments, **streams):
    variables = environment(TERM="xterm", COLUMNS=120, LINES=20)
    with subprocess.Popen([BIN / "rankscope", *arguments], env=variables, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


class Terminal:
    def __init__(self):
        self.keys, self.line = pty.openpty()
        self.streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.line)
        self.shown = b""

    def shows(self, text):
        while select.select([self.keys], [], [], 0)[0]:
            self.shown += os.read(self.keys, 2**16)
        return text.encode() in re.sub(rb"\x1b\[[0-9;]*m", b"", self.shown)

    @property
    def echoes(self):
        return bool(termios.tcgetattr(self.line)[3] & termios.ECHO)


def at_the_gate(job, launcher):
    os.mkfifo(gate := job.folder / "gate")
    if launcher == "run":
        agent = job.node(GATED, gate, workers=3, static=True)
    else:
        agent = job.start([BIN / "rankscope", "exec", sys.executable, GATED, gate, job.address])
    agent.wait_for("pid ", 3)
    return agent, gate, dict(re.findall(r"pid (\d) (\d+)", agent.stdout))


def stacks(agent, **variables):
    """By each group's title, its innermost frame in the job's own file."""
    blocks = cli("stacks", agent.journal, **variables).stdout.split("\n\n")[1:]
    found = {}
    for title, *frames in map(str.splitlines, blocks):
        own = [frame.rpartition(" in ")[2] for frame in frames if GATED.name in frame]
        found[re.split("[,:] (?:step|no progress)", title)[0]] = (own or frames or [""])[-1]
    return found


HELD = {"rank 1: holding the GIL, or stuck in the kernel": "hold_the_gil"}


@pytest.mark.parametrize("launcher", ["run", pytest.param("exec", marks=pytest.mark.slow)])
def test_a_job_is_looked_at_in_every_way_and_comes_to_no_harm(job, launcher):
    agent, gate, pids = at_the_gate(job, launcher)
    watching, leaving, followed = Terminal(), Terminal(), job.folder / "followed"
    with (
        followed.open("w") as file,
        started("logs", agent.journal, "--follow", stdout=file) as logs,
        started("top", agent.journal, **watching.streams) as top,
    ):
        until(lambda: stacks(agent) == HELD | {"ranks 0, 2": "wait_for_the_others"})
        until(lambda: watching.shows("step 12") and watching.shows("1 silent, 2 running"))
        until(lambda: followed.read_text().count("is at the gate") == 3)
        if launcher == "run":
            a_stopped_rank_is_named(agent, psutil.Process(int(pids["2"])))
            with started("top", agent.journal, **leaving.streams) as other:
                until(lambda: leaving.shows("q quits") and not leaving.echoes)
                os.write(leaving.keys, b"q")
                until(lambda: leaving.shows("") and other.poll() is not None)
                assert other.returncode == 0 and leaving.echoes
        assert "it is running" in cli("runs", agent.journal, "--prune", "--keep=0").stdout
        gate.write_text("x")
        assert agent.wait() == 0
        until(lambda: watching.shows("3 finished") and top.poll() is not None)
        assert (top.returncode, logs.wait(60), watching.echoes) == (0, 0, True)
    assert watching.shows("loss 0.125") and not watching.shows("Traceback")
    assert not [line for line in agent.stderr.splitlines() if "failed" in line]
    compared = json.loads(cli("compare", agent.journal, agent.journal, "--json").stdout)
    assert compared["a"]["torch.version"].startswith(metadata.version("torch"))
    whole = cli("logs", agent.journal).stdout
    assert sorted(followed.read_text().splitlines()) == sorted(whole.splitlines())
    assert re.search(r" r2 +ERROR \{shard=7\} retrying \\x07\[red\]\n.* r2 +ERROR Traceback", whole)
    assert len(re.findall(r" r\d +- +rank \d is through\n", whole)) == 3


def a_stopped_rank_is_named(agent, process):
    process.suspend()
    try:
        until(lambda: process.status() == psutil.STATUS_STOPPED)
        found = stacks(agent, PATH="/nonexistent")
        assert found.pop("rank 2: stopped by a signal").startswith("  no stack: only py-spy")
        assert found == HELD | {"rank 0": "wait_for_the_others"}
        reading = [BIN / "py-spy", "dump", "--nonblocking", "--pid", process.pid]
        if run(reading, check=False).returncode == 0:
            assert stacks(agent, PATH=BIN)["rank 2: stopped by a signal"] == "wait_for_the_others"
        assert process.status() == psutil.STATUS_STOPPED
    finally:
        process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("name", ["logs", "top", "runs"])
def test_a_closed_pipe_ends_a_command_quietly(name):
    reader, writer = os.pipe()
    os.close(reader)
    journal = ROOT / "tests/journals/format-1"
    with started(name, journal, stdout=writer, stderr=subprocess.PIPE) as process:
        os.close(writer)
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_a_job_is_started_without_the_code_of_the_other_commands(tmp_path):
    shown = cli("exec", "true", cwd=tmp_path, PYTHONPROFILEIMPORTTIME=1).stderr
    imported = {line.rpartition("|")[2].strip() for line in shown.splitlines()}
    assert "rankscope._launchers.command.parent" in imported
    assert not imported & {"rich", "rankscope._report", "rankscope._cli.arguments"}
