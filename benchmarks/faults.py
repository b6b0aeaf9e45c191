"""Runs every job under tests/faults, with the faulty rank drawn at random, and scores the verdict."""

import argparse
import gzip
import importlib.util
import json
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from support import corpus, until
from support.jobs import fresh_job


class Result(NamedTuple):
    case: corpus.Case
    grade: str
    live_is_reported: bool
    evidence: dict


def draw(case: corpus.Case, seed: int) -> int:
    return random.Random(f"{case.name} {seed}").randrange(case.ranks)


def trial(case: corpus.Case, seed: int, as_tasks: bool, backend: str) -> Result:
    faulty = draw(case, seed)
    with fresh_job() as job:
        start = corpus.start_as_tasks if as_tasks else corpus.start
        agent = start(job, case, faulty, JOB_DEVICE=corpus.DEVICES[backend])
        status = corpus.run_to_end(agent)
        until(lambda job=job: job.report()["status"] != "running")
        report = job.report()
        alarms, same = corpus.alarms(report), corpus.live_is_reported(agent, report)
        evidence = {} if as_tasks else corpus.last_evidence(job)
        evidence |= {"case": case.name, "faulty": faulty}
    grade = "wrong" if case.is_healthy and status else corpus.grade(case, faulty, alarms)
    said = (
        " | ".join(each["summary"] for each in alarms[:3])
        if alarms
        else f"no alarm, and exit status {status}"
    )
    doubt = "" if same else " (the live verdict differs)"
    print(f"{grade}{doubt}: {case.name}, rank {faulty} of {case.ranks}: {said[:500]}", flush=True)
    return Result(case, grade, same, evidence)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*/*"], help="such as 'reported/*'")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=1, help="how many jobs run together")
    parser.add_argument("--backend", choices=corpus.DEVICES, default="gloo")
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--store", action="store_true", help="keep the evidence, for the tests")
    either.add_argument("--tasks", action="store_true", help="under mpirun and `rankscope exec`")
    options = parser.parse_args()
    if options.store and options.backend != "gloo":
        parser.error("the stored evidence is gloo's")
    cases = [
        case for pattern in options.patterns for case in corpus.cases(pattern, options.backend)
    ]
    cases = [case for case in cases if not (options.tasks and case.needs_torchrun)]
    for case in [each for each in cases if each.needs and not importlib.util.find_spec(each.needs)]:
        print(f"left out, as {case.needs} is not installed: {case.name}")
        cases.remove(case)
    with ThreadPoolExecutor(options.at_once) as pool:
        how = options.seed, options.tasks, options.backend
        results = list(pool.map(lambda case: trial(case, *how), cases))
    for folder in sorted({each.case.path.parent.name for each in results}):
        grades = Counter(each.grade for each in results if each.case.path.parent.name == folder)
        print(f"{folder}: {', '.join(f'{count} {grade}' for grade, count in grades.most_common())}")
    same = sum(each.live_is_reported for each in results)
    print(f"the live verdict is the report's in {same} of {len(results)}")
    if options.store:
        stored = corpus.stored() | {each.case.name: each.evidence for each in results}
        text = "".join(json.dumps(stored[name]) + "\n" for name in sorted(stored))
        corpus.EVIDENCE.write_bytes(gzip.compress(text.encode(), mtime=0))
    faults = [each.grade for each in results if not each.case.is_healthy]
    false_alarm = any(each.case.is_healthy and each.grade != "right" for each in results)
    too_few = faults.count("right") < 0.95 * len(faults)
    # mpirun may cut the console off before the verdict, and a task may end before the others.
    differs = same < len(results) and not options.tasks
    return int(too_few or "wrong and certain" in faults or false_alarm or differs)


if __name__ == "__main__":
    sys.exit(main())
