"""The jobs under tests/faults: what each must be found to be, and running one to see."""

import ast
import gzip
import json
import re
import sys
import time
from pathlib import Path
from typing import NamedTuple

from rankscope._base.text import printable
from support import ROOT, launched
from support.explained import explained
from support.jobs import RANKSCOPE_RUN

FOLDER = ROOT / "tests/faults"
EVIDENCE = FOLDER / "evidence.jsonl.gz"
LOGS = FOLDER / "logs.jsonl.gz"
DEVICES = {"gloo": "cpu", "nccl": "cuda"}
HANG_TIMEOUT_S = 8
PATH = f"{FOLDER}:{Path(__file__).parent}"
# Some jobs never end by themselves. They are cancelled this long after their first error finding.
_PATIENCE_S, _LONGEST_S = 14, 120
_ALARM = re.compile(
    r"^rankscope: (no progress|deadlock|ranks? \d(?!.* late )|unequal|the ranks|two threads)",
    re.MULTILINE,
)


class Case(NamedTuple):
    path: Path
    ranks: int
    blame: object = None
    """`faulty` for the rank that is drawn, a fixed rank, or None if no one rank is to blame."""
    says: tuple = ()
    source: str = ""
    needs_torchrun: bool = False
    backends: tuple = ("gloo", "nccl")
    hang_timeout: float = HANG_TIMEOUT_S
    kind: str = ""
    """For a job that ends well and trains wrongly, the kind of finding that is expected."""
    needs: str = ""
    """A package that the development environment lacks."""

    @property
    def name(self):
        return f"{self.path.parent.name}/{self.path.stem}"

    @property
    def is_healthy(self):
        return self.path.parent.name in ("healthy", "trains_well")

    @property
    def is_about_training(self):
        """Such a job shows nothing in its output, or to a tool that looks for crashes and hangs."""
        return self.path.parent.name.startswith("trains_")

    def culprit(self, faulty):
        return faulty if self.blame == "faulty" else self.blame


def load(name):
    path = FOLDER / f"{name}.py"
    assigned = (n for n in ast.parse(path.read_text()).body if isinstance(n, ast.Assign))
    [stated] = [node.value for node in assigned if getattr(node.targets[0], "id", "") == "CASE"]
    return Case(path, **ast.literal_eval(stated))


def cases(pattern="*/*", backend="gloo"):
    found = (load(f"{path.parent.name}/{path.stem}") for path in FOLDER.glob(f"{pattern}.py"))
    return sorted(case for case in found if backend in case.backends)


def start(job, case, faulty, launcher=RANKSCOPE_RUN, before=(), static=True, **variables):
    variables = {"RANKSCOPE_HANG_TIMEOUT": case.hang_timeout, "PYTHONPATH": PATH} | variables
    variables |= {"FAULTY_RANK": faulty, "GLOO_SOCKET_IFNAME": "lo"}
    place = {"workers": case.ranks, "static": static, "launcher": launcher}
    return job.node(*before, case.path, **place, **variables)


def start_as_tasks(job, case, faulty, **variables):
    """Under Open MPI, with one `rankscope exec` for each rank."""
    given = launched.variables() | {"FAULTY_RANK": faulty, "WORLD_SIZE": case.ranks}
    given |= {"RANKSCOPE_HANG_TIMEOUT": case.hang_timeout, "PYTHONPATH": PATH}
    task = [
        "sh",
        "-c",
        'export RANK=$OMPI_COMM_WORLD_RANK LOCAL_RANK=$OMPI_COMM_WORLD_RANK; exec "$@"',
    ]
    command = [*launched.mpirun(case.ranks), *task, "sh", *launched.EXEC, sys.executable, case.path]
    return job.start(command, **given, **variables)


def run_to_end(agent):
    give_up = time.monotonic() + _LONGEST_S
    while agent.process.poll() is None:
        if _ALARM.search(agent.stderr):
            give_up = min(give_up, time.monotonic() + _PATIENCE_S)
        if time.monotonic() > give_up:
            agent.process.terminate()
            break
        time.sleep(0.1)
    return agent.wait()


def alarms(report):
    """Every finding that was raised as an error or a warning, even if it then passed."""
    return [finding for finding in report["findings"] if finding["kind"] != "not_observed"]


def grade(case, faulty, findings):
    """`right`; `vague` if no rank, or too little, is named; `wrong`; or `wrong and certain`."""
    if case.is_healthy:
        return "wrong" if findings else "right"
    findings = sorted(findings, key=lambda each: each["kind"] != case.kind)
    if not findings:
        return "vague"
    first, culprit = findings[0], case.culprit(faulty)
    named = next(iter(first["ranks"]), None)
    if named is not None and named != culprit:
        return "wrong and certain" if first["certain"] else "wrong"
    explained = all(re.search(pattern, first["summary"], re.IGNORECASE) for pattern in case.says)
    explained &= case.kind in ("", first["kind"])
    return "right" if named == culprit and explained else "vague"


def live_verdict(agent):
    return re.findall(r"^rankscope: attempt \d+: (.*)$", agent.stderr, re.MULTILINE)


def live_is_reported(agent, report):
    said = list(dict.fromkeys(live_verdict(agent)))  # A task says it early, and again at its end.
    return said == [printable(each["summary"]) for each in report["attempts"]]


def without_host(text, host):
    return re.sub(rf"\b{re.escape(host)}\b", "node-a", text)


def last_evidence(job):
    """What a job of one attempt recorded, without the paths and names of the machine."""
    telemetry, standing = job.telemetry(), {}
    for log in sorted(telemetry.logs, key=lambda log: log.raw.time_unix_nano):
        if log.name.startswith("rankscope.finding") and not log.attributes["finding.final"]:
            key = log.attributes["finding.detector"], log.attributes["finding.key"]
            standing[key] = log.all if log.name == "rankscope.finding" else None
    [end] = telemetry.events("rankscope.attempt.end")
    found = {
        "ranks": [
            json.loads(e.all["evidence.json"]) for e in telemetry.events("rankscope.evidence")
        ],
        "open_findings": [
            {key: value for key, value in each.items() if key.startswith(("finding.", "job.att"))}
            for each in filter(None, standing.values())
        ],
        "stop_reasons": [end.attributes.get("attempt.stop_reason", "")],
        "live": end.body.partition(": ")[2],
    }
    text = without_host(json.dumps(found), end.all["host.name"])
    for path, plain in ((job.folder, "/scratch"), (sys.prefix, "/env"), (ROOT, "/job")):
        text = text.replace(str(path), plain)
    return json.loads(text.replace(sys.base_prefix, "/usr"))


def stored():
    """The last evidence of each case, as `benchmarks/faults.py --store` kept it."""
    lines = gzip.decompress(EVIDENCE.read_bytes()).splitlines() if EVIDENCE.exists() else ()
    return {each["case"]: each for each in map(json.loads, lines)}


def stored_logs():
    """The output of bare runs, as `benchmarks/explain_faults.py --store` kept it."""
    lines = gzip.decompress(LOGS.read_bytes()).splitlines() if LOGS.exists() else ()
    return list(map(json.loads, lines))


def grade_log(run):
    """As `grade`, but by the rank alone, since a log seldom shows why a rank hung."""
    case = load(run["case"])
    if not run["log"].strip():
        return "right" if case.is_healthy else "vague", "it printed nothing"
    found = explained(run["log"])
    errors = [each.public_fields() for each in found.findings if each.severity == "error"]
    if case.is_healthy:
        return "false alarm" if errors or found.status == "failed" else "right", found.headlines[0]
    return grade(case._replace(says=()), run["faulty"], errors), found.headlines[0]
