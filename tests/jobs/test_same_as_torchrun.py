"""Awkward jobs, with and without `rankscope run` or `exec`: the same status, console and grace."""

import fcntl
import os
import re
import signal
import struct
import subprocess
import sys
import termios
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import psutil
import pytest

from support import BIN, QUICK_IMPORTS, ROOT, environment, free_address, quick_among, until

# A shell that runs the tests in the background has them ignore these.
WITH_DEFAULT_SIGNALS = (
    "import os, signal, sys; [signal.signal(n, 0) for n in (1, 2, 3)]; "
    "os.execvp(sys.argv[1], sys.argv[1:])"
)


class Awkward(NamedTuple):
    code: str
    shows: str
    """Text that must be on the console, so that two jobs that both go wrong do not pass."""
    status: int = 0
    options: tuple = ()
    shell: str = ""
    """A command line in which "$@" is the launcher."""
    files: dict = {}  # noqa: RUF012
    when_ready: object = None
    """Called with the run once the job has printed `ready`."""
    terminal: bool = False
    stdin: bytes = b""
    python_path: object = ""


class Run:
    def __init__(self, launcher, job, folder):
        self.folder, self.raw = folder, {"out": b"", "err": b""}
        command = [*launcher, "job.py"]
        command = ["bash", "-c", job.shell or 'exec "$@"', "bash", *map(str, command)]
        ends = {name: os.openpty() if job.terminal else os.pipe() for name in self.raw}
        if job.terminal:
            fcntl.ioctl(ends["out"][1], termios.TIOCSWINSZ, struct.pack("4H", 33, 111, 0, 0))
        self.process = subprocess.Popen(
            [sys.executable, "-c", WITH_DEFAULT_SIGNALS, *command],
            cwd=folder,
            env=environment(
                OMP_NUM_THREADS=1,
                TMPDIR=folder.parent,
                COLUMNS="",
                PYTHONUNBUFFERED="",
                PYTHONPATH=job.python_path,
            ),
            stdin=subprocess.PIPE,
            stdout=ends["out"][1],
            stderr=ends["err"][1],
        )
        self._readers = [threading.Thread(target=self._read, args=(n, *ends[n])) for n in ends]
        for reader in self._readers:
            reader.start()
        self.process.stdin.write(job.stdin)
        self.process.stdin.close()
        self.family = []

    def _read(self, name, reader, writer):
        os.close(writer)
        with suppress(OSError):
            while data := os.read(reader, 2**16):
                self.raw[name] += data
        os.close(reader)

    def wait_for(self, text):
        until(lambda: text.encode() in self.raw["out"])
        self.family = psutil.Process(self.process.pid).children(recursive=True)

    def finish(self):
        """Also waits for whatever else holds the console, as a shell's pipe would."""
        status = self.process.wait(120)
        for reader in self._readers:
            reader.join(60)
            assert not reader.is_alive(), "something still holds the console"
        out, err = (raw.replace(bytes(self.folder.parent), b"/run") for raw in self.raw.values())
        return status, out, _without_launchers_own(err)

    def kill(self):
        for process in self.family:
            with suppress(psutil.Error):
                process.kill()
        self.process.kill()


def _without_launchers_own(raw):
    """Leaves out our added lines and the agent's frames, and blanks times and process ids."""
    text = re.sub(r"(?m)^rankscope: .*\n", "", raw.decode("latin-1")).rstrip("\n")
    text = re.sub(
        r'(?m)^  File "/.*(torchrun|rankscope|-packages)[^"]*", .*\n(    .*\n)*', "", text
    )
    return re.sub(r"(?m)^([WE]\d{4} |  time|  exitcode.*?pid|.*[pP]rocess |.*PID).*", _blank, text)


def _blank(line):
    return re.sub(r"\d{3,}|\d\d(?=[:_.-])|(?<=:)\d\d", "#", line[0])


def send(number):
    return lambda run: run.process.send_signal(number)


def kill_agent_then_go_on(number):
    def act(run):
        run.process.send_signal(number)
        run.process.wait()
        (run.folder / "go").touch()

    return act


def kill_our_helpers_then_go_on(run):
    for process in run.family:
        if "job.py" not in process.cmdline():
            process.kill()
            until(lambda process=process: not process.is_running() or process.status() == "zombie")
    (run.folder / "go").touch()


WAIT_FOR_GO = """
    print("ready")
    while not os.path.exists("go"):
        time.sleep(0.01)
    for n in range(5000):
        print("after", n, "x" * 50)
"""
SAVES_SLOWLY = """
    def save(*_):
        time.sleep(6)
        print("saved")
        sys.exit(0)

    signal.signal(signal.SIGTERM, save)
    print("ready")
    while True: time.sleep(0.1)
"""

JOBS = {
    "writes through /dev/stdout": Awkward(
        """
        for n in range(200):
            with open("/dev/stdout", "w") as file:
                file.write(f"line {n}\\n")
        os.system("echo from a shell > /dev/stderr")
        """,
        "line 0\nline 1\n",
    ),
    "bytes that are no text": Awkward(
        'os.write(1, bytes(range(256)) * 2000 + b"no end"); os.write(2, b"\\r10%\\r\\x1b[1m99%")',
        "no end",
    ),
    "a limit on file size": Awkward(
        'for n in range(20_000): print("line", n, "x" * 100)',
        "line 19999",
        # Python would leave cut-off bytecode behind.
        shell='ulimit -f 16; PYTHONDONTWRITEBYTECODE=1 exec "$@"',
    ),
    "few descriptors": Awkward(
        'files = [open(os.devnull) for _ in range(40)]; print("opened", files[0].fileno())',
        "opened 3",
        shell='ulimit -n 64; exec "$@"',
    ),
    "closes every descriptor": Awkward(
        """
        os.closerange(3, 4096)
        files = [open(f"own{n}", "w+") for n in range(20)]
        time.sleep(2)
        print("sizes", {os.path.getsize(file.name) for file in files})
        """,
        "sizes {0}",
    ),
    "modules of its own with standard names": Awkward(
        """
        sys.path.insert(0, "later")
        import statistics, random, json, logging, uuid, socket, opentelemetry, wrapt
        print([each.MINE for each in (statistics, random, json, logging, uuid, socket, wrapt)])
        time.sleep(1.5)
        raise SystemExit(opentelemetry.MINE)
        """,
        "[0, 0, 0, 0, 0, 0, 0]",
        files={f"{n}.py": "MINE = 0" for n in ("statistics", "random", "json", "opentelemetry")}
        | {f"later/{n}.py": "MINE = 0" for n in ("logging", "uuid", "socket", "wrapt")},
    ),
    "sees no module that it did not import": Awkward(
        'print(sorted({n.split(".")[0] for n in sys.modules} - {"sitecustomize"}), sys.path[1:])',
        "'signal'",
    ),
    "configures protobuf": Awkward(
        """
        os.environ["PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION"] = "python"
        from google.protobuf import struct_pb2
        from google.protobuf.internal import api_implementation
        print(api_implementation.Type(), struct_pb2.Value(number_value=1).SerializeToString())
        time.sleep(1.5)
        """,
        "python b'",
    ),
    "execs, and saves slowly on SIGTERM": Awkward(
        'time.sleep(1); os.execv(sys.executable, [sys.executable, "-u", "second.py"])',
        "saved",
        1,
        files={"second.py": "import signal, sys, time\n" + textwrap.dedent(SAVES_SLOWLY)},
        when_ready=send(signal.SIGTERM),
    ),
    "saves slowly, with the GIL held": Awkward(
        """
        import ctypes

        def save(*_):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            ctypes.PyDLL(None).sleep(5)
            print("saved")
            sys.exit(0)

        signal.signal(signal.SIGTERM, save)
        time.sleep(1)
        print("ready")
        while True: time.sleep(0.1)
        """,
        "saved",
        1,
        when_ready=send(signal.SIGTERM),
    ),
    "SIGTERM in C, after an event loop took the signals": Awkward(
        """
        import asyncio, ctypes
        loop = asyncio.new_event_loop()
        print("before", signal.set_wakeup_fd(-1), signal.getsignal(signal.SIGTERM))
        loop.add_signal_handler(signal.SIGUSR1, loop.stop)
        os.kill(os.getpid(), signal.SIGUSR1)
        loop.run_forever()
        libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGTERM)).start()
        libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)
        """,
        "before -1 0",
        1,
    ),
    "Ctrl-C": Awkward(
        """
        try:
            print("ready")
            while True: time.sleep(0.1)
        except KeyboardInterrupt:
            print("interrupted")
        """,
        "interrupted",
        1,
        when_ready=send(signal.SIGINT),
    ),
    "its agent is killed": Awkward(
        WAIT_FOR_GO, "after 4999", -9, when_ready=kill_agent_then_go_on(signal.SIGKILL)
    ),
    "its agent gets SIGUSR1": Awkward(
        WAIT_FOR_GO, "after 4999", -signal.SIGUSR1, when_ready=kill_agent_then_go_on(signal.SIGUSR1)
    ),
    "the relay is killed": Awkward(
        WAIT_FOR_GO, "after 4999", when_ready=kill_our_helpers_then_go_on
    ),
    "forks, and waits for any child": Awkward(
        """
        import multiprocessing
        if __name__ == "__main__":
            for n in range(3):
                if os.fork() == 0:
                    print("child", n)
                    os._exit(n)
                print("status", os.waitstatus_to_exitcode(os.wait()[1]))
            spawned = multiprocessing.get_context("spawn").Process(target=os._exit, args=(7,))
            spawned.start(), spawned.join()
            print("spawned", spawned.exitcode)
        """,
        "spawned 7",
    ),
    "leaves a daemon that prints later": Awkward(
        """
        import subprocess
        wait = f"while kill -0 {os.getppid()} 2>/dev/null; do sleep 0.1; done; echo late"
        subprocess.Popen(["sh", "-c", wait])
        """,
        "late",
    ),
    "closes its streams": Awkward(
        'print("last"); sys.stdout.close(); os.close(1); os.close(2); time.sleep(1.5)', "last"
    ),
    "starts with standard output closed": Awkward(
        'print("stdout is", sys.stdout, file=sys.stderr)', "stdout is None", shell='exec "$@" >&-'
    ),
    "its reader leaves": Awkward(
        """
        try:
            while True:
                print("y")
        except BrokenPipeError:
            os.write(2, b"reader left")
            os._exit(0)
        """,
        "reader left",
        shell='set -o pipefail; "$@" | head -n 3',
    ),
    "syncs a console that is a file": Awkward(
        'print("synced"); os.fsync(sys.stdout.fileno())', "synced", shell='"$@" > log && cat log'
    ),
    "reads standard input in a debugger": Awkward(
        'name = input("name? "); breakpoint(); print("on")', "'ann'", stdin=b"ann\np name\nc\n"
    ),
    "runs on a terminal": Awkward(
        'print("tty", os.isatty(1), os.isatty(2), tuple(os.get_terminal_size()), "a\\nb")',
        "tty True True (111, 33) a\r\nb",
        terminal=True,
    ),
    "has a working folder that is read-only": Awkward(
        'print("in", os.getcwd())',
        "in /proc",
        shell='here=$PWD; cd /proc; exec "${@:1:$#-1}" "$here/job.py"',
    ),
    "buffers its output, under a shell": Awkward(
        'print("python"); os.system("echo shell")',
        "shell\npython",
        options=("--no-python", sys.executable),
    ),
    "raises in a thread, then at exit": Awkward(
        """
        import atexit, logging
        atexit.register(print, "at exit")
        (thread := threading.Thread(target=lambda: 1 / 0)).start(), thread.join()
        try:
            {}["key"]
        except KeyError:
            logging.exception("caught")
            raise
        """,
        "exitcode  : 1",
        1,
    ),
    "uses what we patch in odd ways": Awkward(
        (ROOT / "tests/support/odd_python.py").read_text(), "all joined", python_path=QUICK_IMPORTS
    ),
    "is run by path, in a spawned process": Awkward(
        "print('out'); print('err', file=sys.stderr); os.system('echo shell')",
        "shell",
        options=("--run-path",),
    ),
    "is teed and restarted": Awkward(
        """
        print("attempt", attempt := int(os.environ["TORCHELASTIC_RESTART_COUNT"]))
        sys.exit(3 - 3 * attempt)
        """,
        "[default0]:attempt 1",
        options=("--tee=3", "--max-restarts=1"),
    ),
}


def outcome_of(job, command, folder):
    code = "import os, signal, sys, threading, time\n" + textwrap.dedent(job.code)
    for file, text in (job.files | {"job.py": code}).items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(text)
    run = Run(command, job, folder)
    try:
        if job.when_ready:
            run.wait_for("ready\n")  # `print` may write the newline apart.
            job.when_ready(run)
        outcome = run.finish()
    finally:
        run.kill()
    assert not re.search(rb"rankscope: (?!job |attempt ).* failed: ", run.raw["err"])
    return outcome


def compare(job, plain, observed, tmp_path):
    """Run it both ways at once, and return the exit status that they share."""
    with ThreadPoolExecutor() as pool:
        expected = pool.submit(outcome_of, job, plain, tmp_path / "plain/job")
        actual = outcome_of(job, observed, tmp_path / "observed/job")
    status, out, err = expected.result()
    assert job.shows in out.decode("latin-1") + err, err
    assert actual == (status, out, err)
    return status


def torchrun(job, *program):
    host, port = free_address().split(":")
    return [*program, f"--master-addr={host}", f"--master-port={port}", *job.options]


# `make test` runs these under torchrun, whose start takes seconds, and the others under `exec`.
QUICK_UNDER_TORCHRUN = (
    "bytes that are no text",
    "sees no module that it did not import",
    "saves slowly, with the GIL held",
    "Ctrl-C",
    "its agent is killed",
    "the relay is killed",
    "runs on a terminal",
    "is run by path, in a spawned process",
    "is teed and restarted",
)


@pytest.mark.parametrize("name", quick_among(JOBS, *QUICK_UNDER_TORCHRUN))
def test_the_job_ends_and_prints_as_it_does_under_torchrun(name, tmp_path):
    job = JOBS[name]
    plain, observed = torchrun(job, BIN / "torchrun"), torchrun(job, BIN / "rankscope", "run")
    assert compare(job, plain, observed, tmp_path) == job.status


def kill_supervisor_then_go_on(run):
    supervisors = [each for each in run.family if "main.py" in " ".join(each.cmdline())]
    assert len(supervisors) == bool(run.family)  # Alone, the job has no children.
    for each in supervisors:
        each.kill()
    (run.folder / "go").touch()


SPAWNS = """
    import torch, torch.multiprocessing as mp

    def main(index):
        print("in", index, torch.optim.SGD([torch.ones(1)], lr=1).defaults["lr"])
        raise KeyError("lost")

    if __name__ == "__main__":
        mp.start_processes(main, start_method="fork")
"""
NEEDS_TORCHRUN = ("its agent", "the relay is", "is run by path", "is teed", "leaves a daemon")
EXEC_JOBS = {name: job for name, job in JOBS.items() if not name.startswith(NEEDS_TORCHRUN)} | {
    "raises in a thread, then at exit": JOBS["raises in a thread, then at exit"]._replace(
        shows="KeyError"
    ),
    "its supervisor is killed": Awkward(
        WAIT_FOR_GO, "after 4999", when_ready=kill_supervisor_then_go_on
    ),
    "leaves a daemon that prints later": Awkward('os.system("(sleep 2; echo late) &")', "late"),
    "ignores hang-ups, under nohup": Awkward(
        "print([signal.getsignal(n) for n in (1, 15)], signal.pthread_sigmask(0, []))",
        "SIG_IGN",
        shell='trap "" HUP; exec "$@"',
    ),
    "dies of a signal": Awkward('print("last"); os.kill(os.getpid(), signal.SIGUSR2)', "last"),
    "raises under mp.spawn": Awkward(SPAWNS, "ProcessRaisedException", python_path=QUICK_IMPORTS),
}
EXEC = [BIN / "rankscope", "exec"]


@pytest.mark.parametrize(
    "name", quick_among(EXEC_JOBS, *(n for n in EXEC_JOBS if "saves slowly" not in n))
)
def test_the_command_ends_and_prints_under_exec_as_it_does_alone(name, tmp_path):
    job = EXEC_JOBS[name]
    python = [sys.executable, *([] if job.options else ["-u"])]
    if not job.when_ready and "reader leaves" not in name:
        # Not the command itself, so that it gets pipes of its own as it starts.
        python = ["sh", "-c", 'RANK=0 WORLD_SIZE=1 "$@"; exit $?', "sh", *python]
    compare(job, python, [*EXEC, *python], tmp_path)


@pytest.mark.slow
def test_torchrun_ends_and_prints_under_exec_as_it_does_alone(tmp_path):
    job = JOBS["Ctrl-C"]
    plain, observed = torchrun(job, BIN / "torchrun"), torchrun(job, *EXEC, BIN / "torchrun")
    assert compare(job, plain, observed, tmp_path) == job.status
