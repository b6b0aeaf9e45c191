"""Which rank other tools name, on the faults of `make faults` that have a rank to blame."""

import argparse
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from faults import draw
from support import BIN, ROOT, corpus, run
from support.jobs import Agent, fresh_job

WORKER = Path(__file__).with_name("peer_worker.py")
FT_LAUNCHER = (
    ROOT / ".venv-peers/bin/ft_launcher",
    "--max-restarts=0",
    f"--ft-rank-heartbeat-timeout={corpus.HANG_TIMEOUT_S}",
    "--ft-workload-check-interval=0.5",
    "--ft-enable-nic-monitor=false",
)
PATIENCE_S = 45  # Every fault has struck, and every collective has timed out, well before this.


def output_of(agent: Agent) -> str:
    give_up = time.monotonic() + PATIENCE_S
    while agent.process.poll() is None and time.monotonic() < give_up:
        agent.note_family()  # A peer may leave orphans, which must be ended too.
        time.sleep(0.5)
    return agent.stderr


def first_named(pattern: str, text: str) -> set[int]:
    found = re.search(pattern, text, re.DOTALL)
    return set(map(int, re.findall(r"\d+", found[1]))) if found else set()


def torch_tools(case: corpus.Case, faulty: int) -> dict[str, set[int]]:
    with fresh_job() as job:
        (dumps := job.folder / "dumps").mkdir()
        launcher, before = (BIN / "torchrun",), (WORKER, dumps)
        said = output_of(corpus.start(job, case, faulty, launcher=launcher, before=before))
        job.close()
        analysis = run([BIN / "torchfrtrace", dumps, "--prefix=trace_"], check=False)
    culprits = r"(?:missing ranks: |Culprit rank )(\{.*?\}|\d+)"
    return {
        "torchrun": first_named(r"Root Cause.*?rank\s+: (\d+)", said),
        "torchfrtrace": first_named(culprits, analysis.stdout + analysis.stderr),
    }


def ft_launcher(case: corpus.Case, faulty: int) -> dict[str, set[int]]:
    with fresh_job() as job:
        how = {"launcher": FT_LAUNCHER, "before": (WORKER, "-"), "static": False}
        said = output_of(corpus.start(job, case, faulty, **how))
    assert "NestedRestarter" in said or "exitcode" in said, said
    return {"ft_launcher": first_named(r"failed \(exitcode: \S+ local_rank: (\d+)", said)}


def trial(case: corpus.Case, seed: int) -> dict[str, str]:
    faulty = draw(case, seed)
    named = torch_tools(case, faulty) | ft_launcher(case, faulty)
    grades = {
        peer: "right" if ranks == {case.culprit(faulty)} else "wrong" if ranks else "no name"
        for peer, ranks in named.items()
    }
    print(f"{case.name}: {grades}", flush=True)
    return grades


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*/*"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=1)
    options = parser.parse_args()
    cases = [c for each in options.patterns for c in corpus.cases(each) if c.blame is not None]
    cases = [case for case in cases if not case.is_about_training]
    with ThreadPoolExecutor(options.at_once) as pool:
        results = list(pool.map(lambda case: trial(case, options.seed), cases))
    for peer in results[0]:
        print(f"{peer}, of {len(results)}: {dict(Counter(each[peer] for each in results))}")
    either = sum("right" in (each["torchrun"], each["torchfrtrace"]) for each in results)
    print(f"torchrun or torchfrtrace, whichever is right: {either}")


if __name__ == "__main__":
    main()
