"""Real servers and processes for the tests, and plain views of what they received."""

import itertools
import os
import shutil
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
QUICK_IMPORTS = ROOT / "tests/support/quick_imports"
"""It is the tests' PYTHONPATH. A slow job that sets its own adds this folder to it."""
PROTOCOLS = ("http/protobuf", "grpc")
_FOREIGN = ("OTEL_", "RANKSCOPE_", "_RANKSCOPE", "SLURM_", "TORCHELASTIC_", "TRACEPARENT")
_hosts = itertools.count()


def loopback():
    """An address that no other test uses."""
    if sys.platform != "linux":
        return "127.0.0.1"
    return f"127.{1 + os.getpid() % 250}.{(n := next(_hosts)) // 250 % 250}.{1 + n % 250}"


def free_address():
    with socket.socket() as probe:
        probe.bind((loopback(), 0))
        return "{}:{}".format(*probe.getsockname())


def listening(address):
    host, port = address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


def until(condition, timeout=90):
    """Wait for `condition()` to be true, and return what it returned."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def quick_among(cases, *quick):
    """Parameters of which `make test` runs only the `quick` ones, and `make test-slow` the rest."""
    cases = list(cases)
    assert all(each in cases for each in quick)
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=() if case in quick else pytest.mark.slow,
        )
        for case in cases
    ]


def is_foreign(variable):
    return variable.startswith(_FOREIGN) and variable != "_RANKSCOPE_ERROR_LOG"


def environment(**variables):
    base = {name: value for name, value in os.environ.items() if not is_foreign(name)}
    return base | {name: str(value) for name, value in variables.items()}


PRELUDE = """\
import os, signal, sys, threading, time
import rankscope
from rankscope import prof, put_metric

def event(name, **metadata):
    rankscope.record(rankscope.Event(name, rankscope.EventSource.WORKER, metadata=metadata))
"""


def source(code):
    return PRELUDE + textwrap.dedent(code)


def run(command, check=True, cwd=None, **variables):
    result = subprocess.run(
        [str(part) for part in command],
        env=environment(**variables),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def python(code, check=True, **variables):
    return run([sys.executable, "-c", source(code)], check, **variables)


def cli(*arguments, check=True, **variables):
    return run([BIN / "rankscope", *arguments], check, **variables)


def warnings_in(text):
    return [line for line in text.splitlines() if line.startswith("rankscope: ")]


def backend(name):
    """The path of a program that `make backends` installs. Under CI, a missing one is a failure."""
    folder = ROOT / ".backends"
    path = shutil.which(name, path=f"{folder}/bin:{folder}/conda/bin:{os.environ['PATH']}")
    if path is None:
        missing(name)
    return path


def missing(name):
    (pytest.fail if os.environ.get("REQUIRE_BACKENDS") else pytest.skip)(
        f"{name} is not installed; `make backends` installs it"
    )
