"""Runs the jobs under tests/faults without rankscope, and scores `explain` on their output alone."""

import argparse
import gzip
import json
import socket
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

from faults import draw
from support import BIN, ROOT, corpus, launched, slurm
from support.jobs import fresh_job
from support.networks import Networks

LAUNCHERS = ("torchrun", "srun", "mpirun", "deepspeed")
# A job that hangs with no timeout of its own is stopped, as a scheduler would stop it.
PATIENCE_S = 45
AS_RANK = 'export RANK=${0} LOCAL_RANK=${0}; exec "$@"'


def command(launcher: str, case: corpus.Case, given: dict) -> list:
    size, port = case.ranks, given["MASTER_PORT"]
    if launcher == "torchrun":
        place = ["--master-addr=127.0.0.1", f"--master-port={port}"]
        return [BIN / "torchrun", *place, f"--nproc-per-node={size}", case.path]
    if launcher == "deepspeed":
        options = [f"--num_gpus={size}", "--no_local_rank", "--master_addr=127.0.0.1"]
        runner = [sys.executable, "-m", "deepspeed.launcher.runner"]
        return [*runner, *options, f"--master_port={port}", case.path]
    number = "SLURM_PROCID" if launcher == "srun" else "OMPI_COMM_WORLD_RANK"
    task = ["sh", "-c", AS_RANK.replace("{0}", number), "sh", sys.executable, case.path]
    srun = ["srun", "--label", "--kill-on-bad-exit", f"--ntasks={size}"]
    return [*(srun if launcher == "srun" else launched.mpirun(size)), *task]


def output_of(launcher: str, case: corpus.Case, faulty: int, inside: tuple, more: dict) -> str:
    """Both streams in one file, without the paths and names of this machine."""
    given = launched.variables() | more | {"FAULTY_RANK": faulty, "WORLD_SIZE": case.ranks}
    given |= {"PYTHONPATH": ":".join([corpus.PATH, *sys.path]), "DS_ACCELERATOR": "cpu"}
    with fresh_job() as job:
        joined = ["sh", "-c", 'exec "$@" 2>&1', "sh", *command(launcher, case, given)]
        agent = job.start([*inside, *joined], **given)
        give_up = time.monotonic() + PATIENCE_S
        while agent.process.poll() is None and time.monotonic() < give_up:
            agent.note_family()
            time.sleep(0.5)
        agent.process.terminate()
        agent.wait()
        text = agent.stdout.replace(str(job.folder), "/scratch")
    for path, plain in ((sys.prefix, "/env"), (ROOT, "/job"), (sys.base_prefix, "/usr")):
        text = text.replace(str(path), plain)
    return corpus.without_host(text, socket.gethostname())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*/*"], help="such as 'reported/*'")
    parser.add_argument("--launcher", choices=LAUNCHERS, default="torchrun")
    parser.add_argument("--at-once", type=int, default=1, help="how many jobs run together")
    parser.add_argument("--store", action="store_true", help="keep the output, for the tests")
    options = parser.parse_args()
    launcher, inside, more = options.launcher, (), {}
    cases = [case for pattern in options.patterns for case in corpus.cases(pattern)]
    cases = [case for case in cases if not case.is_about_training]
    cases = [case for case in cases if launcher == "torchrun" or not case.needs_torchrun]

    def trial(case: corpus.Case) -> dict:
        faulty = draw(case, 0)
        log = output_of(launcher, case, faulty, inside, more)
        run = {"launcher": launcher, "case": case.name, "faulty": faulty, "log": log}
        grade, said = corpus.grade_log(run)
        print(f"{grade}: {case.name}, rank {faulty} of {case.ranks}: {said[:300]}", flush=True)
        return run | {"grade": grade}

    with ExitStack() as stack:
        if launcher == "srun":
            inside = stack.enter_context(closing(Networks())).one_for_root()
            folder = Path(stack.enter_context(fresh_job()).folder, "slurm")
            more = stack.enter_context(slurm.cluster(folder, inside))
        runs = list(stack.enter_context(ThreadPoolExecutor(options.at_once)).map(trial, cases))
    if len({run["log"] for run in runs}) == 1 < len(runs):
        sys.exit(f"{launcher} ran no job: {runs[0]['log']}")
    grades = Counter(run["grade"] for run in runs)
    print(f"{launcher}: {dict(grades)}")
    if options.store:
        kept = {(run["launcher"], run["case"]): run for run in (*corpus.stored_logs(), *runs)}
        text = "".join(json.dumps(kept[key]) + "\n" for key in sorted(kept))
        corpus.LOGS.write_bytes(gzip.compress(text.encode(), mtime=0))
    return int(bool(grades["wrong and certain"] or grades["false alarm"]))


if __name__ == "__main__":
    sys.exit(main())
