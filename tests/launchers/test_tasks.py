"""One `rankscope exec` for each rank or node, and how they come to make one job."""

import signal

import psutil
import pytest

from support import cli, run, until, warnings_in
from support.jobs import outcomes
from support.launched import EXEC, JOBS, PYTHON, check, variables


def start_tasks(job, *command, size=2, **given):
    given = variables() | given
    return [
        job.start([*EXEC, *command], RANK=rank, WORLD_SIZE=size, **given) for rank in range(size)
    ]


def share_folder(job):
    job.shared = job.folder / "shared"
    return {"RANKSCOPE_DIR": job.shared}


def verdicts(job):
    said = (line for agent in job.agents for line in warnings_in(agent.stderr))
    return {line for line in said if line.startswith("rankscope: attempt 0: ")}


@pytest.mark.parametrize(
    ("fault", "rank", "shared"),
    [("kill", 0, False), pytest.param("hang", 1, True, marks=pytest.mark.slow)],
)
def test_tasks_in_separate_networks_make_one_job_with_one_verdict(
    job, networks, fault, rank, shared
):
    given = variables(fault) | {"MASTER_ADDR": "10.0.0.1", "WORLD_SIZE": 2}
    given |= share_folder(job) if shared else {}
    for number, inside in enumerate(networks.two()):
        own = {"RANK": number, "GLOO_SOCKET_IFNAME": f"n{number + 1}"}
        job.start([*inside, *EXEC, PYTHON, JOBS / "plain.py", fault, rank], **given | own)
    report = check(job, fault, rank)
    assert verdicts(job) == {f"rankscope: {report['headlines'][0]}"}
    assert "attempt 0" not in job.agents[1].stderr


@pytest.mark.launchers
def test_two_nodes_whose_ranks_learn_their_numbers_from_arguments_alone(job):
    given = variables("hang") | {"RANKSCOPE_HANG_TIMEOUT": 12}
    for node in range(2):
        job.start([*EXEC, PYTHON, JOBS / "with_spawn.py", "hang", 3, "fork", node, 2], **given)
    for agent in job.agents:
        agent.wait()
    report = job.report()
    assert outcomes(report) == ["failed", ("failed", 3, "hang")]
    assert (report["attempts"][0]["nodes"], report["attempts"][0]["nodes_seen"]) == (2, 2)


def test_a_second_run_with_the_same_address_and_folder_is_a_job_of_its_own(job):
    given = variables() | share_folder(job)
    code = "import os, sys; sys.exit(int(os.environ['RANK']) * int(sys.argv[1]))"
    reports = []
    for status in (3, 0):
        tasks = start_tasks(job, PYTHON, "-c", code, status, **given)
        assert [task.wait() for task in tasks] == [0, status]
        reports.append(job.report())
    assert [outcomes(each) for each in reports] == [
        ["failed", ("failed", 1, "exit")],
        ["succeeded", ("succeeded",)],
    ]
    assert len({log.all["job.id"] for log in job.telemetry().logs}) == 2


@pytest.mark.launchers
def test_a_task_that_never_reaches_the_group_is_named_by_those_that_wait(job):
    code = (
        "import os, time, torch.distributed as d\nif os.environ['RANK'] == '1': time.sleep(999)\n"
    )
    given = variables("hang") | share_folder(job)
    for task in start_tasks(job, PYTHON, "-c", code + "d.init_process_group('gloo')", **given):
        assert task.wait() == -signal.SIGKILL
    assert outcomes(job.report()) == ["failed", ("failed", 1, "hang")]


def test_the_verdict_comes_while_the_other_ranks_still_wait(job):
    """As under NCCL, where nobody notices that a peer has died."""
    code = "import os, sys, time; sys.exit(4) if os.environ['RANK'] == '1' else time.sleep(999)"
    first, _ = start_tasks(job, PYTHON, "-c", code, **share_folder(job))
    first.wait_for("attempt 0: rank 1 on host")
    first.kill_all()  # As Slurm would.
    assert outcomes(job.report()) == ["failed", ("failed", 1, "exit")]


@pytest.mark.slow
def test_a_task_that_is_killed_with_its_supervisor_is_a_lost_node(job):
    first, second = start_tasks(job, PYTHON, JOBS / "plain.py", "straggler", 9, **share_folder(job))
    second.wait_for("is training")
    until(lambda: [each["nodes_seen"] for each in job.report()["attempts"]] == [2])
    for process in psutil.Process(second.process.pid).children(recursive=True):
        process.suspend()
    second.kill_all()
    assert first.wait() == 1
    assert outcomes(job.report()) == ["failed", ("failed", 1, "node_lost")]


def test_with_no_shared_folder_and_no_store_each_says_what_it_cannot_see(job):
    code = "import os, sys; sys.exit(3 * int(os.environ['RANK']))"
    first, second = start_tasks(job, PYTHON, "-c", code, SLURM_JOB_ID=7, SLURM_STEP_ID=2)
    assert (first.wait(), second.wait()) == (0, 3)
    assert "cannot hear 1 of the job's 2 tasks" in first.stderr
    assert "cannot hear the job's other tasks" in second.stderr
    assert "every worker finished" not in first.stderr
    report = job.report()
    assert (report["job_id"], outcomes(report)) == ("7.2", ["failed", ("failed", 1, "exit")])


def test_watch_as_a_block_whose_error_is_caught_outside_it(job):
    code = f"""if True:
        import sys
        sys.path.insert(0, {str(JOBS)!r})
        import plain, rankscope, torch.distributed as dist

        def train():
            with rankscope.watch(), rankscope.watch():
                plain.train()

        dist.init_process_group("gloo")
        try:
            train()
        except Exception:
            sys.exit(1)
        """
    given = variables()
    for rank in range(2):
        job.start([PYTHON, "-c", code, "crash", 1], RANK=rank, WORLD_SIZE=2, **given)
    check(job, "crash")
    assert "rankscope: for more" in job.agents[0].stderr  # Its supervisor has ended too.


def test_watch_does_nothing_where_the_worker_is_observed(job):
    code = "import psutil, rankscope; rankscope.watch(); print(psutil.Process().children())"
    [task] = start_tasks(job, PYTHON, "-c", code, size=1)
    assert task.wait() == 0 and task.stdout == "[]\n"
    assert len(job.telemetry().events("rankscope.job.start")) == 1


LIBRARY_ONLY = f"""
import os, sys
sys.path.insert(0, {str(JOBS)!r})
import fault, plain, rankscope, torch.distributed as dist, torch.multiprocessing as mp

def main(index):
    rankscope.prof(print)("before the group")
    dist.init_process_group("gloo", rank=1 - index, world_size=2)
    plain.train(rankscope.prof(fault.load))

if __name__ == "__main__":
    rankscope.prof(print)("in the parent")
    main(1 - int(os.environ["SLURM_PROCID"])) if sys.argv[3:] else mp.spawn(main, nprocs=2)
"""


@pytest.mark.parametrize("launcher", ["spawn", pytest.param("slurm", marks=pytest.mark.launchers)])
def test_with_only_the_library_ranks_make_one_job_and_the_report_shows_the_error(job, launcher):
    (script := job.folder / "job.py").write_text(LIBRARY_ONLY)
    given = variables() | share_folder(job)
    if launcher == "spawn":
        job.start([PYTHON, script, "crash", 0], **given)
    for rank in range(2) if launcher == "slurm" else ():
        slurm = {"SLURM_PROCID": rank, "SLURM_NTASKS": 2, "SLURM_JOB_ID": 5, "SLURM_STEP_ID": 0}
        job.start([PYTHON, script, "crash", 0, "task"], **given | slurm)
    assert all(agent.wait() for agent in job.agents)
    assert cli("report", job.shared).stderr == ""  # It would list any other job.
    report = job.report()
    assert (report["status"], report["findings"][0]["ranks"]) == (None, [0])
    assert "raised ValueError at fault.py" in report["headlines"][0]
    failures = {
        each["rank"]: each["failures"] for each in report["functions"] if "load" in each["function"]
    }
    assert failures == {0: 1, 1: 0}


def test_with_only_the_library_a_call_that_raised_is_shown_though_it_was_caught(tmp_path):
    code = "import rankscope\ntry: rankscope.prof(int, name='parse')('x')\nexcept ValueError: pass"
    run(
        [PYTHON, "-c", code], RANKSCOPE_DIR=tmp_path, OMPI_COMM_WORLD_RANK=3, OMPI_COMM_WORLD_SIZE=4
    )
    assert "rank 3: parse raised ValueError: invalid literal" in cli("report", tmp_path).stdout


@pytest.mark.slow
def test_a_task_that_is_still_preparing_when_the_others_join_takes_its_place_later(job):
    posted = f"{job.folder}/shared/.tasks/*/*.0.1"  # Task 1's status, in attempt 0.
    begun = f"import glob, time\nwhile not glob.glob('{posted}'): time.sleep(0.1)"
    script = f'[ $RANK = 0 ] || {PYTHON} -c "{begun}"; {PYTHON} {JOBS}/plain.py crash 1'
    start_tasks(job, "sh", "-c", script, **share_folder(job))
    check(job, "crash")


WATCHED = f"""
import sys
sys.path.insert(0, {str(JOBS)!r})
import plain, rankscope, torch.multiprocessing as mp
from torch.distributed import init_process_group

def main(index):
    rankscope.watch()
    init_process_group("gloo", rank=index, world_size=2)
    plain.train()

if __name__ == "__main__":
    if sys.argv[3] == "parent":
        rankscope.watch()
    mp.start_processes(main, nprocs=2, start_method="fork" if sys.argv[3] == "ranks" else "spawn")
"""


@pytest.mark.parametrize(
    "caller",
    [
        pytest.param("ranks", marks=pytest.mark.slow),
        pytest.param("parent", marks=pytest.mark.launchers),
    ],
)
def test_watch_before_the_group_is_made_under_mp_spawn(job, caller):
    (script := job.folder / "job.py").write_text(WATCHED)
    job.start([PYTHON, script, "crash", 1, caller], **variables())
    check(job, "crash")


BRIEF_WATCH = """
import torch, rankscope
optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.1)
with rankscope.watch():
    for _ in range(20):
        optimizer.step()
"""


def test_the_steps_just_before_a_watch_ends_are_counted(job):
    agent = job.start([PYTHON, "-c", BRIEF_WATCH], RANK=0, WORLD_SIZE=1, **variables())
    assert agent.wait() == 0
    assert job.telemetry().total("rankscope.steps") == 20
