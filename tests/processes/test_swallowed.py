"""The suite's own check: an error that the guard swallows, in any process, fails its test."""

import re
import sys

from support import ROOT, python, run

FAILS = 'from rankscope._base.errors import Guard\nwith Guard("dividing"): 1 / 0'
SUITE = f"""
import subprocess, sys, pytest
from support import BIN, run

FAILS = {FAILS!r}

def test_nothing():
    pass

def test_here():
    exec(FAILS)

def test_in_a_worker_whose_console_is_discarded(tmp_path):
    quiet = ["sh", "-c", 'RANK=0 WORLD_SIZE=1 "$@" 2>/dev/null', "sh", sys.executable]
    run([BIN / "rankscope", "exec", *quiet, "-c", FAILS], cwd=tmp_path)

@pytest.mark.swallows("dividing failed: ZeroDivisionError")
def test_expected():
    exec(FAILS)

@pytest.mark.swallows("adding")
def test_another_was_expected():
    exec(FAILS)

@pytest.fixture(scope="module")
def shared():
    run([sys.executable, "-c", FAILS])

def test_in_a_shared_job(shared):
    pass
"""


def test_only_the_tests_with_an_unexpected_error_fail_and_they_show_its_traceback(tmp_path):
    (tmp_path / "test_inner.py").write_text(SUITE)
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = swallows")
    result = run(
        [sys.executable, "-m", "pytest", "-p", "support.swallowed", f"--basetemp={tmp_path}/tmp"],
        check=False,
        cwd=tmp_path,
        PYTHONPATH=ROOT / "tests",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD=1,
    )
    assert result.returncode == 1 and "6 passed, 4 errors" in result.stdout
    assert re.findall(r"(?m)^ERROR test_inner.py::test_(\w+)", result.stdout) == [
        "here",
        "in_a_worker_whose_console_is_discarded",
        "another_was_expected",
        "in_a_shared_job",
    ]
    assert 'ZeroDivisionError: division by zero\n  File "<string>", line 2' in result.stdout


def test_an_error_log_that_cannot_be_written_does_not_harm_the_job():
    result = python(FAILS, _RANKSCOPE_ERROR_LOG="/no/such/folder/errors")
    assert result.stderr == "rankscope: dividing failed: ZeroDivisionError: division by zero\n"
