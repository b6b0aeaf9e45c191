"""Real jobs under `rankscope run`, each with a rendezvous address of its own."""

import json
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil

from support import BIN, cli, environment, free_address, until
from support.telemetry import dumped

FAULTY = Path(__file__).with_name("faulty_job.py")
RANKSCOPE_RUN = (BIN / "rankscope", "run")


class Agent:
    def __init__(self, command, folder, variables):
        folder.mkdir(parents=True)
        self.journal, self._out, self._err = folder / "journal", folder / "out", folder / "err"
        defaults = {"RANKSCOPE_DIR": self.journal, "TMPDIR": folder, "OMP_NUM_THREADS": 1}
        with self._out.open("a") as out, self._err.open("a") as err:
            self.process = subprocess.Popen(
                [str(part) for part in command],
                env=environment(**defaults | variables),
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
            )
        self.family = {psutil.Process(self.process.pid)}

    @property
    def stdout(self):
        return self._out.read_bytes().decode()

    @property
    def stderr(self):
        return self._err.read_bytes().decode()

    def wait_for(self, text, count=1, timeout=120):
        def seen():
            ended = self.process.poll() is not None
            found = (self.stdout + self.stderr).count(text) >= count
            assert found or not ended, self.stderr
            return found

        until(seen, timeout)
        self.note_family()

    def wait(self):
        return self.process.wait(200)

    def printed(self):
        """The JSON lines of its output, once it has succeeded."""
        assert self.wait() == 0, self.stderr
        return [json.loads(line) for line in self.stdout.splitlines() if line.startswith("{")]

    def findings(self):
        """What the report holds just now."""
        return json.loads(cli("report", self.journal, "--json").stdout)["findings"]

    def note_family(self):
        for process in list(self.family):
            with suppress(psutil.Error):
                self.family.update(process.children(recursive=True))

    def kill_all(self):
        self.note_family()
        for process in self.family:
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()


class Job:
    def __init__(self, folder):
        self.folder, self.agents, self.address = folder, [], free_address()
        self.shared = None
        """A folder that all its nodes write their journals in."""

    def node(
        self, *arguments, nodes="1", workers=2, static=False, launcher=RANKSCOPE_RUN, **variables
    ):
        """Start one more agent."""
        index, (host, port) = len(self.agents), self.address.split(":")
        if static:
            place = [f"--master-addr={host}", f"--master-port={port}", f"--node-rank={index}"]
        else:
            place = [
                "--rdzv-backend=c10d",
                f"--rdzv-endpoint={self.address}",
                f"--local-addr={host}",
            ]
            place += ["--rdzv-id=none", f"--rdzv-conf=is_host={int(not index)},last_call_timeout=1"]
            variables.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", 1)
        size = [f"--nnodes={nodes}", f"--nproc-per-node={workers}"]
        return self.start([*launcher, *place, *size, *arguments], **variables)

    def start(self, command, **variables):
        self.agents.append(Agent(command, self.folder / f"node{len(self.agents)}", variables))
        return self.agents[-1]

    @property
    def journals(self):
        return [self.shared] if self.shared else [agent.journal for agent in self.agents]

    def report(self):
        return json.loads(cli("report", *self.journals, "--json").stdout)

    def telemetry(self):
        return dumped(*self.journals)

    def close(self):
        for agent in self.agents:
            agent.kill_all()


@contextmanager
def fresh_job():
    with tempfile.TemporaryDirectory() as folder, closing(Job(Path(folder))) as job:
        yield job


def beside_torchrun(job, script):
    """What one worker prints under `rankscope run`, and under torchrun."""
    with fresh_job() as other:
        ours = job.node(script, workers=1)
        plain = other.node(script, workers=1, launcher=[BIN / "torchrun"]).printed()
        return ours.printed(), plain


def suspend(agents, seconds):
    """Stop all the processes of these `working_job.py` jobs for a time, as Slurm would."""
    for agent in agents:
        agent.wait_for("ready to be suspended", count=2)
    processes = [each for agent in agents for each in agent.family]
    for act, pause in ((psutil.Process.suspend, seconds), (psutil.Process.resume, 0)):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                act(process)
        time.sleep(pause)
    for agent in agents:
        (agent.journal.parent / "resumed").touch()


def outcomes(report):
    """The job's status, then each attempt's status, culprit and cause."""
    return [report["status"]] + [
        (a["status"], *((a["culprit"]["rank"], a["culprit"]["cause"]) if a["culprit"] else ()))
        for a in report["attempts"]
    ]


def trace_shape(telemetry):
    """Check that the spans form one whole trace. Returns how often each path of names occurs."""
    spans = {span.span_id: span for span in telemetry.spans}
    assert len(spans) == len(telemetry.spans), "a span id was used twice"
    assert len({span.trace_id for span in spans.values()}) == 1
    assert [span.name for span in spans.values()].count("job") == 1

    def path(span):
        name = span.name.partition(" (")[0] if span.name.startswith("node") else span.name
        if name == "job":
            return name
        assert span.parent_id in spans, f"{span.name} has no parent"
        return f"{path(spans[span.parent_id])}/{name}"

    return Counter(map(path, spans.values()))
