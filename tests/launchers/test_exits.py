"""How a rank ended, where its supervisor is not its parent, or our flush would keep it alive."""

import os
import re
import signal

import pytest

from support import until
from support.jobs import outcomes
from support.launched import EXEC, PYTHON

RANK = {"RANK": 0, "WORLD_SIZE": 1}
IN_A_SHELL = ("bash", "-c", 'RANK=0 WORLD_SIZE=1 "$@"; exit ${STATUS:-$?}', "bash")

HOLDS_THE_GIL = """
import ctypes, os, signal, sys, time, rankscope
rankscope.prof(int)()
time.sleep(1)  # Lets a status say that SIGTERM is ours to handle.
{before}
print("pid", os.getpid(), flush=True)
ctypes.PyDLL(None).system(b"echo holding; exec sleep {seconds} >/dev/null 2>&1")
"""


def terminate_rank(agent):
    agent.wait_for("holding")
    os.kill(int(re.search(r"pid (\d+)", agent.stdout)[1]), signal.SIGTERM)
    return agent.wait()


def test_a_rank_that_holds_the_gil_dies_of_sigterm(job):
    code = HOLDS_THE_GIL.format(before="", seconds=3600)
    assert terminate_rank(job.start([*EXEC, PYTHON, "-c", code], **RANK)) == -signal.SIGTERM
    assert job.report()["attempts"][0]["culprit"]["detail"] == "SIGTERM"


def test_a_rank_that_has_just_set_its_own_handler_is_left_to_run_it(job):
    before = "signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))"
    code = HOLDS_THE_GIL.format(before=before, seconds=4)
    assert terminate_rank(job.start([*EXEC, PYTHON, "-c", code], **RANK)) == 7


@pytest.mark.parametrize(
    ("argument", "status", "says"),
    [("'no shard for me'", 1, "no shard for me"), ("3", 3, "exited with code 3")],
)
@pytest.mark.parametrize("watched", [False, True], ids=["exec", "watch"])
def test_a_raised_system_exit_is_seen_from_behind_a_shell(job, watched, argument, status, says):
    code = (
        f"import rankscope; rankscope.watch(); rankscope.prof(int)(); raise SystemExit({argument})"
    )
    agent = job.start([*([] if watched else EXEC), *IN_A_SHELL, PYTHON, "-c", code])
    assert agent.wait() == status
    report = until(lambda: (found := job.report())["status"] != "running" and found)
    assert outcomes(report) == ["failed", ("failed", 0, "exit")]
    assert says in report["headlines"][0]


def test_a_rank_that_leaves_with_0_is_not_charged_with_its_shells_failure_or_its_forks(job):
    code = "import os, rankscope; rankscope.prof(int)()\n"
    code += "raise SystemExit(os.wait() and 0 if os.fork() else 5)"
    agent = job.start([*EXEC, *IN_A_SHELL, PYTHON, "-c", code], STATUS=9)
    assert agent.wait() == 9
    [attempt] = job.report()["attempts"]
    assert attempt["culprit"] is None
