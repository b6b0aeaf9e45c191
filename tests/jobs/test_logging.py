"""Python's log records, exported whole and once, with the console as it would have been."""

import re
import sys
import textwrap
from collections import Counter

import pytest

from support import run, warnings_in
from support.launched import EXEC

JOB = """
import logging, logging.handlers, os, queue, sys
import rankscope

log = logging.getLogger("data")
log.warning("before any set-up")
logging.basicConfig(format="%(message)s", level=logging.INFO)
log.warning("skipped %d", 3, extra={"shard": 17, "job.rank": 99, "api_key": "k3y-9f8e7d6c"})
log.error("a\\nb")
log.debug("below the level")
print("skipped 3")
print("no ERROR found in shard")
print('{"level": "error", "msg": "x", "step": 3}')
try:
    1 / 0
except ZeroDivisionError:
    log.exception("caught")
with rankscope.span("epoch"):
    log.info("inside")
sys.stderr.write("\\r 50%|##  |")
log.info("glued to a bar")
os.environ["HF_TOKEN"] = "hf_9f8e7d6c5b4a"
log.info("token hf_9f8e7d6c5b4a", extra={"object": object(), "sent": [{"Cookie": "id=1a2b3c"}]})

def own(name, handler):
    logger = logging.getLogger(name)
    logger.propagate, logger.handlers = False, [handler]
    return logger

class Redacting(logging.Formatter):
    def format(self, record):
        return super().format(record).replace("ann@example.org", "-")

own("file", logging.FileHandler("own.log")).info("only in a file")
(private := logging.StreamHandler()).setFormatter(Redacting())
own("private", private).info("user ann@example.org", extra={"user": "ann@example.org"})
log.addHandler(logging.StreamHandler(sys.stderr))
log.info("shown twice")
listener = logging.handlers.QueueListener(waiting := queue.Queue(), logging.StreamHandler())
listener.start()
own("queued", logging.handlers.QueueHandler(waiting)).info("through a queue")
listener.stop()
if os.fork() == 0:
    logging.info("from a fork")
    os._exit(0)
os.wait()
"""


def start(job, launcher, code, **variables):
    (script := job.folder / "job.py").write_text(textwrap.dedent(code))
    if launcher == "exec":
        return job.start([*EXEC, sys.executable, script], RANK=0, WORLD_SIZE=1, **variables)
    return job.node(*["--tee=3"] * (launcher == "tee"), script, workers=1, **variables)


@pytest.mark.parametrize("launcher", ["run", "exec", "tee"])
def test_records_have_their_level_logger_fields_error_and_span_and_come_once(job, launcher):
    agent = start(job, launcher, JOB)
    assert agent.wait() == 0
    assert "did not finish" not in agent.stderr
    alone = run([sys.executable, job.folder / "job.py"], cwd=job.folder)
    if launcher != "tee":
        assert agent.stdout == alone.stdout
        assert agent.stderr.partition("rankscope: ")[0].replace("\r", "\n") == alone.stderr
    assert "attempt 0: every worker finished" in agent.stderr
    telemetry = job.telemetry()
    logs = [log for log in telemetry.logs if not log.name]
    assert {log.all["job.rank"] for log in logs} == {0}
    assert Counter(
        (log.body, log.severity, log.attributes.get("logger.name")) for log in logs
    ) == Counter(
        [
            ("before any set-up", "WARN", "data"),
            ("skipped 3", "WARN", "data"),
            ("a\nb", "ERROR", "data"),
            ("skipped 3", "", None),
            ("no ERROR found in shard", "", None),
            ('{"level": "error", "msg": "x", "step": 3}', "ERROR", None),
            ("caught", "ERROR", "data"),
            ("inside", "INFO", "data"),
            (" 50%|##  |", "", None),
            ("glued to a bar", "INFO", "data"),
            ("token ***", "INFO", "data"),
            ("only in a file", "INFO", "file"),
            ("user -", "INFO", "private"),
            ("shown twice", "INFO", "data"),
            ("through a queue", "INFO", "queued"),
            ("from a fork", "INFO", "root"),
        ]
    )
    found = {log.body: log for log in logs if log.severity}
    assert (found["skipped 3"].all["shard"], found["skipped 3"].all["api_key"]) == (17, "***")
    assert next(log for log in logs if log.body.startswith("{")).attributes["step"] == 3
    assert "1 / 0" in found["caught"].attributes["exception.stacktrace"]
    assert [found["inside"].span_id] == [s.span_id for s in telemetry.spans if s.name == "epoch"]
    assert found["token ***"].attributes["sent"] == [{"Cookie": "***"}]
    assert "user" not in found["user -"].attributes


def test_all_of_a_burst_to_a_file_is_kept_though_the_supervisor_stalls_and_the_worker_dies(job):
    code = """
        import logging, os, psutil, signal
        logging.basicConfig(filename="own.log")
        family = psutil.Process(os.getppid()).children()
        [supervisor] = [each for each in family if "main.py" in " ".join(each.cmdline())]
        supervisor.suspend()
        for n in range(50_000):
            logging.warning("record %d of many", n)
        supervisor.resume()
        os.kill(os.getpid(), signal.SIGKILL)
        """
    assert start(job, "exec", code).wait() == -9
    stored = b"".join(path.read_bytes() for path in sorted(job.journals[0].rglob("*.events.*.rsj")))
    assert list(map(int, re.findall(rb"record (\d+) ", stored))) == list(range(50_000))


@pytest.mark.slow
def test_a_flood_of_records_arrives_once_each_as_a_record_or_else_as_a_line(job):
    code = """
        import logging, threading
        logging.basicConfig(format="%(message)s")
        def flood(name):
            for n in range(10_000):
                logging.warning("%s %d", name, n, extra={"filler": "x" * (5000 * (n % 100 == 0))})
        for name in "ab":
            threading.Thread(target=flood, args=name).start()
        """
    assert start(job, "exec", code).wait() == 0
    bodies = Counter(log.body for log in job.telemetry().logs if not log.name)
    assert bodies == Counter(f"{name} {n}" for name in "ab" for n in range(10_000))


def test_it_can_be_turned_off_and_a_mistyped_part_is_named(job):
    code = "import logging; logging.warning('plain')"
    agent = start(job, "exec", code, RANKSCOPE_DISABLE="logging, framework")
    assert agent.wait() == 0
    assert "WARNING:root:plain" in [log.body for log in job.telemetry().logs]
    [warning] = {line for line in warnings_in(agent.stderr) if "'framework'; choose from" in line}
    assert "frameworks" in warning
