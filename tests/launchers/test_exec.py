"""`rankscope exec` in front of ordinary commands: they run, and fail, as they would alone."""

import fcntl
import os
import signal
import subprocess
import textwrap

import psutil
import pytest

from support import cli, environment, run, until, warnings_in
from support.jobs import outcomes
from support.launched import EXEC, JOBS, PYTHON, variables


@pytest.mark.parametrize(
    ("program", "status", "says"),
    [
        ("no-such-command", 127, "cannot run no-such-command: command not found"),
        ("./train.py", 126, "cannot run ./train.py: Permission denied"),
        ("./absent", 127, "cannot run ./absent: No such file or directory"),
    ],
)
def test_a_command_that_cannot_start_fails_as_in_a_shell(tmp_path, program, status, says):
    (tmp_path / "train.py").touch()
    assert run(["sh", "-c", program], check=False, cwd=tmp_path).returncode == status
    result = cli("exec", program, check=False, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (status, f"rankscope: {says}\n")
    assert not (tmp_path / "rankscope-runs").exists()


@pytest.mark.parametrize("arguments", [[], ["--"], ["--verbose", "true"]])
def test_a_missing_command_or_an_unknown_option_is_a_usage_error(arguments):
    result = cli("exec", *arguments, check=False)
    assert result.returncode == 2 and "usage: rankscope" in result.stderr


def test_a_script_with_no_ranks_keeps_its_arguments_descriptors_and_status(job, tmp_path):
    (script := tmp_path / "plain").write_text('printf "<%s>" "$@"; echo kept >&7; exit 5')
    script.chmod(0o755)  # With no `#!`.
    agent = job.start(
        ["sh", "-c", 'exec "$@" 7>&2', "sh", *EXEC, "--", script, "--help", "a b", ""]
    )
    assert (agent.wait(), agent.stdout) == (5, "<--help><a b><>")
    assert agent.stderr.startswith("kept\n") and "no rank was seen" in agent.stderr
    report = job.report()
    assert (report["status"], report["attempts"]) == ("failed", [])
    assert "the command exited with code 5" in report["headlines"][0]
    assert "<--help><a b><>" in [log.body for log in job.telemetry().logs]


COUNTS_SIGNALS = """
import signal, sys
wanted = {signal.SIGUSR1, signal.SIGINT, signal.SIGUSR2}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready", flush=True)
while (number := signal.sigwait(wanted)) != signal.SIGUSR2:
    print(number.name, flush=True)
"""


def test_each_signal_arrives_once_whether_sent_to_the_wrapper_its_group_or_every_process(tmp_path):
    command = [*EXEC, PYTHON, "-S", "-c", COUNTS_SIGNALS]
    with subprocess.Popen(
        command, env=environment(), cwd=tmp_path, stdout=-1, text=True, start_new_session=True
    ) as wrapper:
        assert wrapper.stdout.readline() == "ready\n"

        def to_everyone(pid, number):
            for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
                process.send_signal(number)

        def is_idle():
            with open(f"/proc/{wrapper.pid}/wchan") as file:
                return "sigtimedwait" in file.read()

        seen = []
        for send in (os.kill, os.killpg, to_everyone, os.kill):
            for number in (signal.SIGUSR1, signal.SIGINT):
                until(is_idle)
                send(wrapper.pid, number)
                seen.append(wrapper.stdout.readline())
        until(is_idle)
        wrapper.send_signal(signal.SIGUSR2)
        assert seen + wrapper.stdout.readlines() == ["SIGUSR1\n", "SIGINT\n"] * 4
    assert wrapper.returncode == 0


def test_suspending_the_wrapper_suspends_the_command_until_it_is_continued(tmp_path):
    with subprocess.Popen(
        [*EXEC, "sh", "-c", "echo $$; read line"],
        env=environment(),
        cwd=tmp_path,
        stdin=-1,
        stdout=-1,
        preexec_fn=os.setpgrp,
    ) as wrapper:
        both = [psutil.Process(pid) for pid in (wrapper.pid, int(wrapper.stdout.readline()))]
        wrapper.send_signal(signal.SIGTSTP)
        until(lambda: [each.status() for each in both] == ["stopped"] * 2)
        wrapper.send_signal(signal.SIGCONT)
        wrapper.communicate(b"go\n")
    assert wrapper.returncode == 0


@pytest.mark.parametrize(
    ("number", "outcome"),
    [
        (signal.SIGTERM, ["cancelled", ("cancelled",)]),
        (signal.SIGKILL, ["failed", ("failed", 0, "signal")]),
    ],
)
def test_a_signal_to_the_wrapper_ends_the_command_and_is_on_record(job, number, outcome):
    command = [*EXEC, PYTHON, JOBS / "plain.py", "straggler", 9]
    agent = job.start(command, RANK=0, WORLD_SIZE=1, **variables())
    agent.wait_for("is training")
    agent.process.send_signal(number)
    assert agent.wait() == -number
    until(lambda: job.report()["status"] != "running")
    assert outcomes(job.report()) == outcome


HOLDS_THE_GIL = """
import ctypes, os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
while not os.path.exists("go"):
    dist.all_reduce(torch.ones(1)), time.sleep(0.01)
ctypes.PyDLL(None).system(b"echo is holding; exec timeout 60 tail --pid=$PPID -s .1 -f /dev/null")
"""


def test_a_rank_that_is_slow_to_die_of_sigterm_was_still_cancelled(job):
    agent = job.start([*EXEC, PYTHON, "-c", HOLDS_THE_GIL], RANK=0, WORLD_SIZE=1, **variables())
    until(lambda: "in <module>" in cli("stacks", agent.journal, check=False).stdout)
    (agent.journal.parent / "go").touch()
    agent.wait_for("is holding")
    agent.process.terminate()
    assert agent.wait() == -signal.SIGTERM
    until(lambda: job.report()["status"] != "running")
    assert outcomes(job.report()) == ["cancelled", ("cancelled",)]


def test_the_command_goes_on_if_the_supervisor_is_killed(job):
    agent = job.start(
        [*EXEC, "sh", "-c", "echo ready; until [ -e go ]; do sleep .1; done; seq 9000"]
    )
    agent.wait_for("ready")
    until(lambda: cli("dump", agent.journal, check=False).stdout.count('"ready"'))
    children = psutil.Process(agent.process.pid).children()
    next(each for each in children if "main.py" in " ".join(each.cmdline())).kill()
    (agent.journal.parent / "go").touch()
    assert agent.wait() == 0
    until(lambda: agent.stdout.endswith("\n9000\n"))


@pytest.mark.slow
def test_helpers_are_no_ranks_and_a_scripts_retry_is_a_second_attempt(job):
    train = f"{PYTHON} {JOBS}/with_spawn.py"
    script = f"""
        {PYTHON} -c "raise SystemExit('a check that may fail')"
        {train} crash 1 fork 0 1 || {train} none 1 fork 0 1
        {PYTHON} -c "print('after')"
        """
    agent = job.start([*EXEC, "sh", "-c", script], **variables())
    assert agent.wait() == 0 and agent.stdout.endswith("is training\nafter\n")
    assert outcomes(job.report()) == ["succeeded", ("failed", 1, "exception"), ("succeeded",)]
    lines = {log.body: log.all.get("job.rank") for log in job.telemetry().logs}
    assert lines["after"] is None and lines["a check that may fail"] is None


def test_a_ranks_loader_and_subprocess_are_no_ranks_even_in_a_group_of_their_own(job, tmp_path):
    (script := tmp_path / "job.py").write_text(
        textwrap.dedent("""
        import os, subprocess, sys, rankscope, torch, torch.distributed as dist

        @rankscope.prof
        def collate(batch):
            return batch

        if __name__ == "__main__":
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            if sys.argv[1:]:
                sys.exit(9)
            assert "boot" not in os.environ.get("PYTHONPATH", "")
            subprocess.run([sys.executable, __file__, "helper"])
            list(torch.utils.data.DataLoader(range(6), num_workers=2, collate_fn=collate))
        """)
    )
    assert job.start([*EXEC, PYTHON, script], **variables()).wait() == 0
    report = job.report()
    assert outcomes(report) == ["succeeded", ("succeeded",)]
    assert [(each["rank"], each["calls"]) for each in report["functions"]] == [(0, 6)]


def test_ranks_that_a_shell_starts_and_that_use_no_torch(job):
    code = "import os, ctypes; os.environ['RANK'] == '1' and ctypes.string_at(0)"
    script = f'for r in 0 1 2; do RANK=$r WORLD_SIZE=3 {PYTHON} -c "{code}" & done; wait'
    assert job.start([*EXEC, "sh", "-c", script]).wait() == 0
    report = job.report()
    assert outcomes(report) == ["failed", ("failed", 1, "signal")]
    assert "SIGSEGV" in report["headlines"][0]


def test_torchrun_under_exec_restarts_and_exports_each_line_once(job):
    code = (
        "import os, sys; print('line'); sys.exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')"
    )
    launcher = (*EXEC, *EXEC, EXEC[0].with_name("torchrun"))
    agent = job.node(
        "--max-restarts=1", "--no-python", PYTHON, "-c", code, workers=1, launcher=launcher
    )
    assert agent.wait() == 0 and agent.stdout == "line\n" * 2
    assert outcomes(job.report()) == ["succeeded", ("failed", 0, "exit"), ("succeeded",)]
    logs = job.telemetry().logs
    assert [log.all["job.attempt"] for log in logs if log.body == "line"] == [0, 1]
    assert len({log.all.get("job.id") for log in logs} - {None}) == 1
    assert sum(line.endswith(" succeeded") for line in warnings_in(agent.stderr)) == 1


TRACED = "set -x; export HF_TOKEN=hf_1a2b3c4d5e; true --api-key 9z8y7x6w5v; echo is $HF_TOKEN"


def assert_traced_secrets_are_masked(agent):
    assert agent.wait() == 0
    exported = cli("dump", agent.journal).stdout
    assert '"is ***"' in exported and "1a2b3c" not in exported and "9z8y7x" not in exported


@pytest.mark.parametrize("is_read_late", [False, True])
def test_a_secret_that_a_shell_traces_is_masked_whichever_stream_is_read_first(job, is_read_late):
    """A console that takes no more holds up the relay's reading of standard error."""
    os.mkfifo(console := job.folder / "console")
    with open(console, "r+b", buffering=0) as fifo:
        size = fcntl.fcntl(fifo, fcntl.F_SETPIPE_SZ, 4096)
        fifo.write(b"\n" * size * is_read_late)
        script = f"echo first >&2; until [ -e go ]; do sleep .05; done\n{TRACED}"
        (path := job.folder / "job.sh").write_text(script)
        agent = job.start(["sh", "-c", f'exec "$@" 2>{console}', "sh", *EXEC, "bash", path])
        until(lambda: '"first"' in cli("dump", agent.journal, check=False).stdout)
        (agent.journal.parent / "go").touch()
        agent.wait_for("is hf_")
        cli("dump", agent.journal)  # It takes long enough for an eager export to happen.
        fifo.read(size)
        assert_traced_secrets_are_masked(agent)


@pytest.mark.parametrize("streams", [3, pytest.param(1, marks=pytest.mark.slow)])
def test_a_traced_secret_is_masked_in_torchruns_log_files_too(job, streams):
    (path := job.folder / "job.sh").write_text(TRACED)
    agent = job.node(f"--redirects={streams}", "--no-python", "bash", path, workers=1)
    assert_traced_secrets_are_masked(agent)


def test_a_hang_up_under_nohup_cancels_nothing(job):
    agent = job.start(["nohup", *EXEC, "sh", "-c", "kill -HUP $PPID; sleep 0.5; exit 3"])
    assert agent.wait() == 3 and job.report()["status"] == "failed"


def test_a_command_that_is_left_unobserved_still_dies_of_a_closed_pipe():
    result = cli("exec", "sh", "-c", "yes | head -n 1", OTEL_SDK_DISABLED="true")
    assert (result.stdout, result.stderr) == ("y\n", "")


def test_what_follows_a_torchrun_is_a_job_of_its_own(job):
    given = variables()
    torchrun = "torchrun --master-addr=$MASTER_ADDR --master-port=$MASTER_PORT --no-python true"
    script = f"{torchrun} && RANK=0 WORLD_SIZE=1 {PYTHON} -c '1 / 0'"
    assert job.start([*EXEC, "sh", "-c", script], **given).wait() == 1
    assert outcomes(job.report()) == ["failed", ("failed", 0, "exception")]
    assert len({each.all["job.id"] for each in job.telemetry().events("rankscope.job.end")}) == 2


@pytest.mark.launchers
def test_a_parent_that_trained_before_it_spawned_is_not_blamed_for_its_childs_error(job):
    code = f"""if True:
        import runpy, sys, time, torch
        torch.optim.SGD([torch.ones(1)], lr=1).step()
        time.sleep(1.5)  # For its status to show the step.
        sys.path.insert(0, {str(JOBS)!r})
        runpy.run_path({str(JOBS / "with_spawn.py")!r}, run_name="__main__")
        """
    command = [*EXEC, PYTHON, "-c", code, "crash", 1, "fork", 0, 1]
    assert job.start(command, SLURM_NTASKS=8, **variables()).wait() == 1
    found = outcomes(job.report())
    assert found[-1] == ("failed", 1, "exception") and set(found[1:-1]) <= {("succeeded",)}


USES_MSGSPEC = """
import sys
assert "msgspec" not in sys.modules, "rankscope's own import must be hidden"
import dataclasses, decimal, enum, typing, uuid
import msgspec, torch, torch.distributed as dist

class Kind(enum.IntEnum):
    DECODE = 1

@dataclasses.dataclass
class Limits:
    price: decimal.Decimal

class Status(msgspec.Struct, tag=True, array_like=True):
    kind: Kind
    limits: typing.Optional[Limits]
    id: uuid.UUID

dist.init_process_group("gloo")
sent = Status(Kind.DECODE, Limits(decimal.Decimal("1.5")), uuid.uuid4())
optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)
for protocol in (msgspec.msgpack, msgspec.json):
    assert protocol.Decoder(Status).decode(protocol.Encoder().encode(sent)) == sent
    optimizer.step()
msgspec.json.decode(b"[1]", type=list[str])
"""


@pytest.mark.parametrize("under_torchrun", [False, True])
def test_a_rank_can_use_msgspec_itself_and_is_still_heard(job, under_torchrun):
    command = [PYTHON, "-c", USES_MSGSPEC]
    if under_torchrun:
        agent = job.node("--no-python", *command, workers=1, GLOO_SOCKET_IFNAME="lo")
    else:
        agent = job.start([*EXEC, *command], RANK=0, WORLD_SIZE=1, **variables())
    assert agent.wait() == 1
    report = job.report()
    assert outcomes(report) == ["failed", ("failed", 0, "exception")]
    assert "Expected `str`, got `int`" in report["attempts"][0]["summary"]
    assert [point.value for point in job.telemetry().latest("rankscope.steps")] == [2]


def test_the_parent_starts_the_command_without_importing_msgspec():
    code = "import sys, rankscope._cli.exec; print('msgspec' in sys.modules)"
    assert run([PYTHON, "-c", code]).stdout == "False\n"
