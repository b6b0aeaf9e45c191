"""A job that a real Slurm requeues three times gives one account, true to the job's own log."""

import json
import sys
from itertools import pairwise

import pytest

from support import BIN, ROOT, cli, run, slurm, until

JOB = ROOT / "tests/support/requeued_job.py"
STOPS = (110, 190, 270)
LAUNCHERS = {
    "run": f"{BIN}/rankscope run --nproc-per-node=2 --master-addr=127.0.0.1",
    "exec": f"srun --ntasks=2 {BIN}/rankscope exec {sys.executable}",
}
# The script logs each allocation's start and end. Slurm stops a job with SIGTERM.
SCRIPT = """#!/bin/bash
note() {{ echo "{{\\"what\\": \\"$1\\", \\"at\\": $(date +%s.%N)}}" >> own.jsonl; }}
trap 'wait; note end; exit' TERM
note start
export MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 STEP_S=0.1 OMP_NUM_THREADS=1
{launcher} {job} 300 {stops} &
wait
note end
"""


def own_log(folder):
    path = folder / "own.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def own_account(log):
    def times(what):
        return [each["at"] for each in log if each["what"] == what]

    steps = [each for each in log if each["what"] == "step"]
    kept = sum({each["step"]: each["took"] for each in steps}.values())
    starts, ends, ready = times("start"), times("end"), times("ready")
    return {
        "training": kept,
        "repeated": sum(each["took"] for each in steps) - kept,
        "checkpoint": sum(each["took"] for each in log if each["what"] == "save"),
        "startup": ready[0] - starts[0],
        "restart": sum(ready[1:]) - sum(starts[1:]),
        "queued": sum(starts[1:]) - sum(ends[:-1]),
    }, ends[-1] - starts[0]


@pytest.mark.launchers
@pytest.mark.timeout(600)
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_three_requeues_make_one_account(networks, tmp_path, launcher):
    stops = " ".join(map(str, STOPS))
    script = tmp_path / "job.sbatch"
    script.write_text(SCRIPT.format(launcher=LAUNCHERS[launcher], job=JOB, stops=stops))
    inside = networks.one_for_root()
    with slurm.cluster(tmp_path / "slurm", inside) as cluster:

        def ask(*command):
            return run([*inside, *command], cwd=tmp_path, **cluster).stdout

        try:
            ask("sbatch", "--requeue", "--ntasks=2", "--open-mode=append", script)
            for count in range(1, 4):
                until(
                    lambda n=count: [e["what"] for e in own_log(tmp_path)].count("waits") == n, 200
                )
                ask("scontrol", "requeue", "1")
            until(lambda: not ask("squeue", "--noheader"), 200)
        finally:
            slurm.cancel_all(inside, cluster)
    root = tmp_path / "rankscope-runs"
    report = json.loads(cli("report", root, "--job", "1", "--json").stdout)
    own, wall_s = own_account(own_log(tmp_path))
    spent = report["time"]["spent_s"]
    print({name: (round(spent[name], 1), round(own[name], 1)) for name in own}, wall_s)
    assert (report["job_id"], report["status"]) == ("1", "succeeded")
    steps = [
        (each["attempt"], each["first_step"], each["last_step"]) for each in report["attempts"]
    ]
    assert steps == [(0, 0, 109), (1, 80, 189), (2, 160, 269), (3, 240, 299)]
    assert [(each["kind"], each["ranks"]) for each in report["findings"]] == [("stopped", [])] * 3
    assert all(a["ended_at"] < b["started_at"] for a, b in pairwise(report["launches"]))
    assert {name: spent[name] for name in own} == pytest.approx(own, abs=0.05 * wall_s)
    assert sum(spent.values()) == pytest.approx(report["time"]["wall_s"])
    assert report["checkpoint_advice"]["interruptions"] == 3
    [listed] = json.loads(cli("runs", root, "--json").stdout)
    assert (listed["job_id"], listed["launches"]) == ("1", 4)
