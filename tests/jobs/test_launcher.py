"""`rankscope run` on real jobs: status, culprit and the shape of the trace."""

import json
import re
import signal
import subprocess
import sys

import pytest

from support import BIN, QUICK_IMPORTS, ROOT, backend, cli, free_address, run, until, warnings_in
from support.jobs import FAULTY, RANKSCOPE_RUN, outcomes, trace_shape

TORCHRUN = (BIN / "torchrun",)
# A shell that runs the tests in the background has them ignore SIGINT.
RESTORE_SIGINT = "import os, signal, sys; signal.signal(2, 0); os.execv(sys.argv[1], sys.argv[1:])"


def line_of(text):
    return 1 + [text in line for line in FAULTY.read_text().splitlines()].index(True)


def exits(telemetry):
    found = telemetry.events("rankscope.worker.exit")
    return {(log.all["job.attempt"], log.all["job.rank"]): log.attributes for log in found}


def script(job, text, name="script.py"):
    (path := job.folder / name).write_text(text)
    return path


def test_success_is_one_trace_with_logs_metrics_and_torchs_own_telemetry(job, collector):
    outer = {"TRACEPARENT": f"00-{'a' * 32}-{'b' * 16}-01", "RANKSCOPE_SHUTDOWN_TIMEOUT": 60}
    agent = job.node(FAULTY, "--ddp", "--prof", **outer, **collector.env)
    assert agent.wait() == 0
    report = job.report()
    assert outcomes(report) == ["succeeded", ("succeeded",)]
    assert warnings_in(agent.stderr)[0] == f"rankscope: job {report['job_id']} succeeded"

    shape, node = trace_shape(collector), "job/attempt 0/node 0"
    for path in ("job/job succeeded", "job/attempt 0/attempt 0 succeeded", f"{node}/rendezvous"):
        assert shape[path] == 1
    assert shape[f"{node}/rank 1/rank 1 finished"] == 1 and shape[f"{node}/rank 1/load"] >= 5
    assert not any("monitor" in path or "keep_alive" in path for path in shape)
    [root] = [span for span in collector.spans if span.name == "job"]
    assert (root.trace_id, root.parent_id) == ("a" * 32, "b" * 16)

    [line] = [log for log in collector.logs if log.body == "WARNING from rank 1"]
    wanted = {"job.rank": 1, "job.attempt": 0, "log.iostream": "stderr", "job.id": report["job_id"]}
    assert wanted.items() <= line.all.items() and line.all["host.name"]
    assert (line.severity, line.trace_id) == ("WARN", root.trace_id)
    assert "WARNING from rank 1" in agent.stderr and "rank 1 of 2 is training" in agent.stdout

    for rank in ({"job.rank": 0}, {"job.rank": 1}):
        assert collector.total("rankscope.steps", rank) == 20
        assert collector.total("rankscope.step.duration", rank) == 19
        assert collector.total("process.memory.usage", rank) > 50e6
        assert collector.total("process.cpu.time", rank) > 0
    assert {each.resource["service.name"] for each in collector.points} == {"faulty_job"}
    loads = [t for t in report["functions"] if t["function"] == "load"]
    assert [(t["rank"], t["calls"], t["p50_s"] > 0.004) for t in loads] == [
        (0, 20, True),
        (1, 20, True),
    ]

    starts = collector.events("torchelastic.worker.status.START")
    assert [(log.attributes["local_rank"], log.all["job.rank"]) for log in starts] == [
        (0, 0),
        (1, 1),
    ]
    assert min(log.raw.time_unix_nano for log in collector.logs) > 1.7e18
    assert any("has joined round" in log.body for log in collector.logs)
    kinds = {point.name: point.kind for point in collector.points}
    assert [kinds[f"workers.default.{n}"] for n in ("healthy", "remaining_restarts")] == [
        "sum",
        "gauge",
    ]
    assert kinds["SimpleElasticAgent._rendezvous.duration.ms"] == "exponential_histogram"
    assert "nothing to send" in cli("replay", agent.journal, **collector.env).stdout


@pytest.mark.compat
def test_an_exception_with_a_restart_while_the_collector_never_answers(job, silent_url):
    """If any part of a restart waited for the network, it would wait for an hour."""
    stuck = {"OTEL_EXPORTER_OTLP_ENDPOINT": silent_url, "OTEL_EXPORTER_OTLP_TIMEOUT": 3600}
    options = ["--max-restarts=1", "--local-ranks-filter=0"]
    # Before gloo had a recorder, only an optimizer's steps show that so short a job had begun.
    agent = job.node(*options, FAULTY, "--fault=raise", "--once", "--ddp", **stuck)
    assert agent.wait() == 0
    report, telemetry = job.report(), job.telemetry()
    assert outcomes(report) == ["succeeded", ("failed", 1, "exception"), ("succeeded",)]
    assert report["attempts"][0]["culprit"]["detail"].startswith("ValueError: bad batch")
    assert report["restart_loss_s"] > 0
    shape = trace_shape(telemetry)
    assert shape["job/attempt 0/node 0/rank 1/rank 1 failed"] == 1
    assert shape["job/attempt 1/node 0/rank 1/rank 1 finished"] == 1

    ended = exits(telemetry)
    verdicts = {key: facts["worker.verdict"] for key, facts in ended.items()}
    assert verdicts == {(0, 0): "victim", (0, 1): "culprit", (1, 0): "none", (1, 1): "none"}
    assert "in misbehave" in ended[0, 1]["exception.stacktrace"]
    assert "about to raise" in ended[0, 1]["worker.output"] and "about to" not in agent.stdout
    assert ended[0, 1]["process.memory.usage"] > 50e6

    text = cli("report", agent.journal).stdout
    answer = (
        rf"attempt 0: rank 1 on host \S+ raised ValueError at faulty_job.py:{line_of('raise V')}"
    )
    assert re.match(answer, text) and re.search(f"rankscope: {answer}", agent.stderr)
    assert "\x1b" not in text + "".join(warnings_in(agent.stderr)) and r"\x1b[2J" in text
    assert "rankscope replay" in agent.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("fault", "cause", "detail"),
    [
        pytest.param("SIGKILL", "signal", "SIGKILL", marks=pytest.mark.slow),
        ("segfault", "signal", "SIGSEGV"),
        pytest.param("exit", "exit", "exit code 3", marks=pytest.mark.slow),
    ],
)
@pytest.mark.compat
def test_a_rank_that_dies_without_an_exception(job, fault, cause, detail):
    agent = job.node(FAULTY, f"--fault={fault}", static=True)
    assert agent.wait() == 1 and "ChildFailedError" in agent.stderr
    assert agent.stderr.splitlines()[-1].startswith("rankscope: for more: rankscope report")
    report, telemetry = job.report(), job.telemetry()
    assert outcomes(report) == ["failed", ("failed", 1, cause)]
    culprit = report["attempts"][0]["culprit"]
    assert (culprit["detail"], culprit["certain"]) == (detail, True)
    assert trace_shape(telemetry)["job/job failed"] == 1
    [misleading] = telemetry.events("torchelastic.worker.status.SUCCEEDED")
    assert misleading.attributes["job.status"] == "failed"
    if fault == "segfault":
        assert report["headlines"][0].endswith(f"at faulty_job.py:{line_of('string_at')}")
        assert "in misbehave" in exits(telemetry)[0, 1]["exception.stacktrace"]


def test_a_failure_at_import_under_dash_m(job):
    agent = job.node("-m", "faulty_job", "--fault=import", PYTHONPATH=FAULTY.parent)
    assert agent.wait() == 1
    [finding] = job.report()["findings"]
    # torchrun may stop the second rank before it gets that far.
    assert finding["kind"] == "common_failure" or not finding["certain"]
    assert finding["evidence"]["detail"] == "ModuleNotFoundError: No module named 'no_such_module'"
    assert trace_shape(job.telemetry())["job/attempt 0/attempt 0 failed"] == 1


def test_sigterm_to_the_agent_and_a_report_while_it_runs(job):
    agent = job.node(FAULTY, "--prof", "--steps=1000000")
    agent.wait_for("is training", 2)
    assert outcomes(job.report()) == ["running", ("running",)]
    assert trace_shape(job.telemetry())["job/attempt 0/node 0/rank 1"] == 1
    agent.process.terminate()
    assert agent.wait() == 1 and "SignalException" in agent.stderr  # As under torchrun.
    assert outcomes(job.report()) == ["cancelled", ("cancelled",)]
    telemetry = job.telemetry()
    assert trace_shape(telemetry)["job/job cancelled"] == 1
    assert [facts["worker.verdict"] for facts in exits(telemetry).values()] == ["none", "none"]


@pytest.mark.parametrize("static", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_node_stuck_in_rendezvous_shows_at_once(job, collector, static):
    agent = job.node(FAULTY, nodes="2", static=static, **collector.env)
    until(lambda: "rankscope.rendezvous.start" in [span.name for span in collector.spans])
    assert trace_shape(collector) == {"job": 1, "job/rankscope.rendezvous.start": 1}
    report = job.report()
    assert outcomes(report) == ["running"] and "waiting in rendezvous" in report["headlines"][0]
    agent.process.terminate()
    assert agent.wait() == -signal.SIGTERM
    assert outcomes(job.report()) == ["cancelled"]


@pytest.mark.parametrize("static", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.compat
def test_two_agents_with_a_failure_on_one(job, static):
    arguments = [FAULTY, "--fault=raise", "--rank=1", "--once"]
    agents = [
        job.node(
            f"--max-restarts={int(not static)}", *arguments, nodes="2", workers=1, static=static
        )
        for _ in range(2)
    ]
    assert [agent.wait() for agent in agents] == [int(static)] * 2
    failed = ("failed", 1, "exception")
    expected = ["failed", failed] if static else ["succeeded", failed, ("succeeded",)]
    assert outcomes(job.report()) == expected
    telemetry = job.telemetry()
    shape = trace_shape(telemetry)
    for attempt in range(len(expected) - 1):
        for node in (0, 1):
            assert shape[f"job/attempt {attempt}/node {node}/rendezvous"] == 1
    assert len({log.all["job.id"] for log in telemetry.events("rankscope.job.start")}) == 1
    assert [exits(telemetry)[0, rank]["worker.verdict"] for rank in (0, 1)] == ["victim", "culprit"]


@pytest.mark.slow
def test_a_scale_up_keeps_the_first_attempts_output(job):
    arguments = ["--tee=3", FAULTY, f"--until={job.folder / 'stop'}"]
    first = job.node(*arguments, nodes="1:2", workers=1)
    first.wait_for("rank 0 of 1 is training")
    second = job.node(*arguments, nodes="1:2", workers=1)
    second.wait_for("of 2 is training")
    (job.folder / "stop").touch()
    assert (first.wait(), second.wait()) == (0, 0)
    report, telemetry = job.report(), job.telemetry()
    assert outcomes(report) == ["succeeded", ("rescaled",), ("succeeded",)]
    assert [attempt["world_size"] for attempt in report["attempts"]] == [1, 2]
    said = [
        (log.all["job.attempt"], log.body[:11])
        for log in telemetry.logs
        if "is training" in log.body
    ]
    assert sorted(said) == [(0, "rank 0 of 1"), (1, "rank 0 of 2"), (1, "rank 1 of 2")]
    assert trace_shape(telemetry)["job/attempt 1/node 1/rank 1"] == 1


def test_sigkill_of_the_only_agent_leaves_its_workers_unharmed_and_the_trace_whole(job):
    code = """
import os, sys, time, rankscope
with rankscope.span("whole run"):
    rankscope.prof(abs, name="inside")(1)
    rankscope.flush()
    print("ready")
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.01)
    print("nobody reads this" * 10_000)
    open(sys.argv[1] + ".survived", "w").close()
    os.kill(os.getpid(), 9)
"""
    agent = job.node(script(job, code), job.folder / "go", workers=1)
    agent.wait_for("ready")
    agent.process.kill()
    agent.wait()
    (job.folder / "go").touch()
    until((job.folder / "go.survived").exists)
    assert outcomes(job.report()) == ["lost", ("lost", 0, "node_lost")]
    assert (
        trace_shape(job.telemetry())["job/attempt 0/node 0/rank 0/whole run (started)/inside"] == 1
    )


@pytest.mark.compat
def test_the_loss_of_one_node_of_two(job):
    agents = [job.node(FAULTY, "--steps=1000000", nodes="2", workers=1, static=True) for _ in "ab"]
    for agent in agents:
        agent.wait_for("is training")
    agents[1].kill_all()
    assert agents[0].wait() == 1
    assert outcomes(job.report()) == ["failed", ("failed", 1, "node_lost")]
    assert trace_shape(job.telemetry())["job/attempt 0/node 0/rank 0/rank 0 lost peer"] == 1


def test_no_python_through_torchruns_logs_specs_option(job):
    shell = f"{sys.executable} -c 'print(1)'; {sys.executable} {FAULTY} --fault=raise --rank=0"
    launcher = (*TORCHRUN, "--logs-specs=rankscope")
    assert job.node("--no-python", "sh", "-c", shell, launcher=launcher).wait() == 1
    assert outcomes(job.report()) == ["failed", ("failed", 0, "exception")]
    assert trace_shape(job.telemetry())["job/attempt 0/node 0/rank 0/rank 0 failed"] == 1


@pytest.mark.parametrize("start_method", [pytest.param("spawn", marks=pytest.mark.slow), "fork"])
@pytest.mark.compat
def test_a_function_entry_point(job, start_method):
    code = f"""
from faulty_job import main
from torch.distributed.launcher import LaunchConfig, elastic_launch
from rankscope.torchrun import RankscopeLogsSpecs

if __name__ == "__main__":
    config = LaunchConfig(
        1, 1, 2, RankscopeLogsSpecs(), run_id="r", max_restarts=1, start_method={start_method!r},
        rdzv_backend="c10d", rdzv_endpoint={job.address!r}, rdzv_configs={{"is_host": True}},
    )
    assert elastic_launch(config, main)("--fault=raise", "--once", "--prof") == {{0: 0, 1: 1}}
"""
    variables = {
        "PYTHONPATH": f"{FAULTY.parent}:{QUICK_IMPORTS}",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1,
    }
    agent = job.start([sys.executable, script(job, code)], **variables)
    assert agent.wait() == 0
    assert outcomes(job.report()) == ["succeeded", ("failed", 1, "exception"), ("succeeded",)]
    telemetry = job.telemetry()
    assert trace_shape(telemetry)["job/attempt 1/node 0/rank 1/load"] >= 5
    assert (
        telemetry.total("rankscope.prof.duration", {"job.attempt": 1, "prof.function": "load"})
        == 40
    )
    assert (
        sum("is training" in log.body for log in telemetry.logs)
        == agent.stdout.count("is training")
        == 4
    )


CHATTY = r"""
import os, sys
rank = os.environ["RANK"]
os.write(1, f"out {rank}\n".encode())
os.write(2, f"\r{rank}: 10%\r{rank}: \x1b[32m100%\x1b[0m\n".encode())
"""


@pytest.mark.parametrize(
    "options",
    [
        pytest.param([], marks=pytest.mark.slow),
        ["--tee=1", "--redirects=0:2", "--local-ranks-filter=0,1"],
    ],
)
def test_the_console_shows_what_torchrun_shows_and_everything_is_exported(job, options):
    def console(launcher):
        job.address = free_address()
        place = {"workers": 3, "static": True, "launcher": launcher}
        agent = job.node(*options, "--node-rank=0", script(job, CHATTY), **place)
        assert agent.wait() == 0
        lines = (agent.stdout + agent.stderr).split("\n")
        return sorted(line for line in lines if re.search(r"out \d|100%", line))

    assert console(RANKSCOPE_RUN) == (shown := console(TORCHRUN)) and shown
    job.agents.pop()
    bodies = sorted(log.body for log in job.telemetry().logs if "log.iostream" in log.attributes)
    assert bodies == ["0: 100%", "1: 100%", "2: 100%", "out 0", "out 1", "out 2"]


def test_the_users_sitecustomize_runs_and_subprocesses_do_not_pose_as_the_rank(job):
    script(job, "import builtins; builtins.customized = True", "sitecustomize.py")
    code = """
import os, subprocess, sys, sitecustomize
assert customized and os.path.dirname(sitecustomize.__file__) == os.environ["PYTHONPATH"]
child = "import rankscope; assert customized; rankscope.put_metric('child', 1); 1 / 0"
subprocess.run([sys.executable, "-c", child])
"""
    assert job.node(script(job, code), workers=1, PYTHONPATH=job.folder).wait() == 0
    telemetry = job.telemetry()
    assert outcomes(job.report()) == ["succeeded", ("succeeded",)]
    assert not telemetry.events("rankscope.worker.exception")
    assert [p.resource["rankscope.process.kind"] for p in telemetry.latest("child")] == ["child"]
    assert len(telemetry.latest("process.memory.usage")) == 1


def test_a_torch_without_a_private_name_costs_one_feature_and_one_warning(job):
    code = """
import sys
from torch.distributed.elastic.events import handlers
from rankscope._cli import main

table = handlers.__dict__.pop("_log_handlers")
handlers.get_logging_handler.__globals__["renamed"] = table
handlers.get_logging_handler.__code__ = (lambda destination: renamed[destination]).__code__
sys.exit(main(sys.argv[1:]))
"""
    launcher = (sys.executable, script(job, code), "run")
    agent = job.node("--no-python", "true", launcher=launcher)
    assert agent.wait() == 0
    [warning] = [line for line in warnings_in(agent.stderr) if "has no" in line]
    assert "_log_handlers" in warning and "rendezvous events" in warning
    assert outcomes(job.report()) == ["succeeded", ("succeeded",)]


def test_the_journal_is_on_by_default_and_a_missing_program_is_the_launchers_failure(job):
    agent = job.node("--no-python", "/no/such/program", RANKSCOPE_DIR="")
    assert agent.wait() == 1
    [journal] = (job.folder / "node0/rankscope-runs").glob("[!.]*")
    report = json.loads(cli("report", journal, "--json").stdout)
    assert report["status"] == "failed" and "/no/such/program" in report["headlines"][0]


def test_an_unwritable_journal_leaves_the_job_running_and_explained(job, collector):
    agent = job.node(script(job, "1 / 0"), workers=1, RANKSCOPE_DIR="/proc/j", **collector.env)
    assert agent.wait() == 1
    assert agent.stderr.count("cannot write the journal") == 1
    assert "raised ZeroDivisionError at script.py:1" in warnings_in(agent.stderr)[-2]
    assert collector.events("rankscope.worker.exception") and collector.events("rankscope.job.end")


@pytest.mark.slow
def test_the_example_job_shows_and_exports_each_line_once(job):
    agent = job.node(ROOT / "examples/train.py", "--epochs=2", "--delay=0")
    assert agent.wait() == 0
    assert agent.stdout == "trained for 1 of 2 epochs\ntrained for 2 of 2 epochs\n"
    lines = [log for log in job.telemetry().logs if "epoch" in log.body and not log.name]
    assert len({(log.all["job.rank"], log.body) for log in lines}) == len(lines) == 6


def test_wrong_arguments_get_torchruns_own_error():
    ours, theirs = (run([*c, "--nnodes"], check=False) for c in (RANKSCOPE_RUN, TORCHRUN))
    assert (ours.returncode, ours.stderr) == (theirs.returncode, theirs.stderr)
    assert "expected one argument" in ours.stderr


@pytest.mark.slow
def test_a_worker_may_take_its_time_over_a_forwarded_signal(job):
    code = """
import time
try:
    print("ready")
    time.sleep(600)
except KeyboardInterrupt:
    time.sleep(3)
    print("saved")
"""
    launcher = (sys.executable, "-c", RESTORE_SIGINT, *RANKSCOPE_RUN)
    agent = job.node(
        script(job, code), workers=1, launcher=launcher, RANKSCOPE_SHUTDOWN_TIMEOUT=0.1
    )
    agent.wait_for("ready")
    agent.process.send_signal(signal.SIGINT)
    agent.wait()
    assert "saved" in agent.stdout and outcomes(job.report()) == ["cancelled", ("cancelled",)]


@pytest.mark.slow
def test_a_victim_that_catches_its_error_and_exits_is_not_blamed(job):
    code = """
import sys, traceback, faulty_job
try:
    faulty_job.main("--fault=sleep", "--timeout=4")
except RuntimeError:
    traceback.print_exc()
    sys.exit(1)
"""
    assert job.node(script(job, code), PYTHONPATH=FAULTY.parent).wait() == 1
    assert outcomes(job.report()) == ["failed", ("failed", 1, "hang")]


def test_an_error_that_a_shell_script_dealt_with_is_no_failure(job):
    assert job.node("--no-python", "sh", "-c", f"{sys.executable} -c 1/0 || true").wait() == 0
    assert outcomes(job.report()) == ["succeeded", ("succeeded",)]


def test_static_nodes_that_restart_apart_keep_the_trace_whole(job):
    shell = f"[ $RANK = 0 ] && until [ -e {job.folder}/go ]; do sleep 0.05; done; [ $RANK = 0 ]"
    place = {"nodes": "2", "workers": 1, "static": True}
    agents = [job.node("--max-restarts=2", "--no-python", "sh", "-c", shell, **place) for _ in "ab"]
    assert agents[1].wait() == 1
    shape = trace_shape(job.telemetry())
    assert [shape[f"job/attempt {attempt}/node 1"] for attempt in range(3)] == [1, 1, 1]


@pytest.fixture
def etcd(tmp_path):
    address, peer = free_address(), f"http://{free_address()}"
    command = [
        backend("etcd"),
        "--enable-v2",
        f"--data-dir={tmp_path}/etcd",
        f"--initial-cluster=default={peer}",
        *(f"--{name}-client-urls=http://{address}" for name in ("listen", "advertise")),
        *(f"--{name}-peer-urls={peer}" for name in ("listen", "initial-advertise")),
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert any("ready to serve client requests" in line for line in server.stderr)
        yield address
        server.kill()


@pytest.mark.slow
def test_nodes_that_meet_through_etcd_share_one_job_and_one_trace(job, etcd):
    host = etcd.partition(":")[0]
    place = ["--rdzv-backend=etcd-v2", f"--rdzv-endpoint={etcd}", f"--local-addr={host}"]
    command = [*RANKSCOPE_RUN, *place, "--nnodes=2", FAULTY, "--fault=raise", "--rank=1"]
    agents = [job.start(command, no_proxy=host) for _ in range(2)]
    assert [agent.wait() for agent in agents] == [1, 1]
    assert outcomes(job.report()) == ["failed", ("failed", 1, "exception")]
    shape = trace_shape(job.telemetry())
    assert shape["job/attempt 0/node 0"] == shape["job/attempt 0/node 1"] == 1
    assert not any("agreeing" in agent.stderr for agent in agents)
