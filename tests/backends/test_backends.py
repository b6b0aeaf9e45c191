"""One real job's telemetry in real backends, and the Compose stack's files."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import threading
from types import SimpleNamespace

import generate
import pytest
import requests
import yaml

from rankscope._base import names
from support import ROOT, backend, cli, environment, free_address, listening, missing, run, until
from support.jaeger import Jaeger
from support.jobs import FAULTY, Job
from support.prometheus import Prometheus

pytestmark = pytest.mark.xdist_group("backends")

CONFIG = ROOT / "collector-config"
BOARDS = [json.loads(path.read_text()) for path in sorted(CONFIG.glob("grafana/dashboards/*.json"))]
RULES = {
    r["alert"]: r["expr"]
    for r in yaml.safe_load((CONFIG / "alerts.yaml").read_text())["groups"][0]["rules"]
}


def targets(source):
    return [
        (panel["title"], target)
        for board in BOARDS
        for panel in board["panels"]
        for target in panel.get("targets", ())
        if target["datasource"]["uid"] == source
    ]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """A job that restarts three times, lags, hangs, and then loses its node."""
    backend("prometheus")
    job = Job(tmp_path_factory.mktemp("eventful"))
    try:
        script = FAULTY.with_name("eventful_job.py")
        settings = {"OTEL_METRIC_EXPORT_INTERVAL": 500, "RANKSCOPE_HANG_TIMEOUT": 4}
        agent = job.node("--max-restarts=3", script, **settings)

        def moment_of(gauge):
            points = job.telemetry().latest(gauge, {"job.rank": 1})
            return points and points[0].value == 1 and points[0].raw.time_unix_nano / 1e9 + 0.01

        agent.wait_for("late each step")
        lagging = until(lambda: moment_of(names.WORKER_STRAGGLING))
        os.kill(int(re.search(r"rank 1 .* pid (\d+)", agent.stdout)[1]), signal.SIGSTOP)
        agent.wait_for("stopped by a signal")
        hung = until(lambda: moment_of(names.WORKER_HUNG))
    finally:
        job.close()
    report = job.report()
    return SimpleNamespace(
        job=job, report=report, telemetry=job.telemetry(), lagging=lagging, hung=hung
    )


@pytest.fixture(scope="module")
def prometheus(report, tmp_path_factory):
    server = Prometheus(tmp_path_factory.mktemp("prometheus"))
    try:
        server.load(report.telemetry.points)
        yield server
    finally:
        server.process.kill()


def substitute(expression, job="a-job", **variables):
    known = {"job": job, "__rate_interval": "20s", "__range": "30m", "function": "load"}
    known |= {"rank": ".*", "severity": ".*", "{search:raw}": "", **variables}
    for name, value in known.items():
        expression = expression.replace(f"${name}", value)
    return expression


def options_of(prometheus, report):
    found = {}
    for variable in (each for board in BOARDS for each in board["templating"]["list"]):
        if match := re.fullmatch(r"label_values\((.+), (\w+)\)", variable.get("query", "")):
            selector = substitute(match[1], report.report["job_id"])
            found[variable["name"]] = prometheus.label_values(selector, match[2])
    return found


def test_the_dashboards_variables_offer_the_jobs_own_values(prometheus, report):
    assert options_of(prometheus, report) == {
        "job": [report.report["job_id"]],
        "trace": [report.report["trace_id"]],
        "metric": ["latency_ms_milliseconds", "loss"],
        "function": ["compute", "load"],
    }


def test_every_dashboard_query_returns_data(prometheus, report):
    metrics, empty = options_of(prometheus, report)["metric"], []
    for title, target in targets("prometheus"):
        variants = {substitute(target["expr"], report.report["job_id"], metric=m) for m in metrics}
        if target.get("instant"):
            answers = [prometheus.query(each, report.hung) for each in variants]
        else:
            window = (report.report["started_at"], report.hung)
            answers = [prometheus.query_range(each, *window) for each in variants]
        empty += [] if any(answers) else [(title, target["expr"])]
    assert not empty and len(targets("prometheus")) > 30


def test_key_panels_show_the_jobs_known_values_and_no_dead_rank_as_alive(prometheus, report):
    def panel(title, at, index=0, **variables):
        target = [target for name, target in targets("prometheus") if name == title][index]
        return prometheus.query(
            substitute(target["expr"], report.report["job_id"], **variables), at
        )

    def value(*args, **variables):
        [(_, found)] = panel(*args, **variables)
        return found

    def ranks(*args):
        return [labels["job_rank"] for labels, _ in panel(*args)]

    lagging, hung, dead = report.lagging, report.hung, report.hung + 60
    assert [value(title, lagging) for title in ("Status", "Attempts", "Ranks alive")] == [1, 4, 2]
    assert (ranks("Straggler", lagging), ranks("Hung", lagging), ranks("Hung", hung)) == (
        ["1"],
        [],
        ["1"],
    )
    assert [value("$metric", lagging, index, metric="loss") for index in (0, 2)] == [1.25, 0.25]
    assert value("Steps", dead) == max(
        point.value for point in report.telemetry.latest(names.STEPS)
    )
    calls = {labels["prof_function"]: count for labels, count in panel("All functions", dead, 1)}
    assert calls["compute"] == report.telemetry.calls("compute")
    assert value("All functions", dead, 2) == 2
    medians = {t["rank"]: t["p50_s"] for t in report.report["functions"] if t["function"] == "load"}
    shown = {int(labels["job_rank"]): p50 for labels, p50 in panel("Slowest ranks", dead)}
    assert shown == pytest.approx(medians, rel=0.1)
    assert (value("Status", dead), value("Ranks alive", dead)) == (5, 0)
    assert panel("$metric", dead, metric="loss") == panel("Hung", dead) == []


def test_each_alert_fires_when_it_should_and_not_before(prometheus, report):
    def firing(at):
        return {name for name, expression in RULES.items() if prometheus.query(expression, at)}

    early = {"RestartLoop", "NonFiniteMetric", "TelemetryDropped", "Straggler"}
    assert firing(report.report["attempts"][1]["started_at"]) == set()
    assert firing(report.lagging) == early
    assert firing(report.hung) >= (early - {"Straggler"}) | {"JobHung"}
    assert "RankSilent" in firing(report.hung + 180)
    assert set(RULES) == early | {"JobHung", "RankSilent"}
    assert [row["job_rank"] for row, _ in prometheus.query(RULES["JobHung"], report.hung)] == ["1"]
    assert (
        "6 rules found"
        in run([backend("promtool"), "check", "rules", CONFIG / "alerts.yaml"]).stdout
    )


def test_the_trace_in_a_real_jaeger(report):
    with Jaeger() as jaeger:
        trace = jaeger.load(report.telemetry.spans, report.report["trace_id"])
    spans = {span["spanID"]: span for span in trace["spans"]}
    assert [span["warnings"] for span in spans.values() if span["warnings"]] == []
    assert [span["operationName"] for span in spans.values() if not span["references"]] == ["job"]
    failures = [span for span in spans.values() if span["operationName"] == "rank 1 failed"]
    assert len(failures) == 3
    for span in failures:
        tags = {tag["key"]: tag["value"] for tag in span["tags"]}
        assert (tags["error"], tags["exception.type"]) == (True, "RuntimeError")
        assert spans[span["references"][0]["spanID"]]["operationName"] == "rank 1"
    assert {"rankscope.hang", "rankscope.straggler", "load"} <= {
        s["operationName"] for s in spans.values()
    }


def test_the_collectors_own_receiver_accepts_all_signals_on_both_transports(report):
    addresses = {"grpc": free_address()}
    host = addresses["grpc"].partition(":")[0]
    addresses["http/protobuf"] = f"{host}:{free_address().partition(':')[2]}"
    ports = [address.partition(":")[2] for address in addresses.values()]
    command = [backend("otel-tui"), "--host", host, "--grpc", ports[0], "--http", ports[1]]
    screen, terminal = pty.openpty()
    process = subprocess.Popen(
        ["setsid", "--ctty", *command, "--disable-internal-metrics"],
        env=environment(TERM="xterm"),
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
    )
    os.close(terminal)

    def discard_output():
        with contextlib.suppress(OSError):
            while os.read(screen, 2**16):
                pass

    threading.Thread(target=discard_output, daemon=True).start()
    try:
        until(lambda: all(map(listening, addresses.values())))
        sent = sum(
            map(len, (report.telemetry.logs, report.telemetry.spans, report.telemetry.points))
        )
        for protocol, address in addresses.items():
            target = {
                "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{address}",
                "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            }
            replayed = cli("replay", *report.job.journals, "--all", **target)
            assert replayed.stdout == f"sent {sent:,} items\n"
        garbage = requests.post(
            f"http://{addresses['http/protobuf']}/v1/logs",
            b"\xff\xff",
            headers={"content-type": "application/x-protobuf"},
        )
        assert garbage.status_code == 400  # It does parse what it is sent.
    finally:
        process.kill()


def log_queries():
    annotations = [each for board in BOARDS for each in board["annotations"].get("list", ())]
    sources = yaml.safe_load(
        (CONFIG / "grafana/provisioning/datasources/rankscope.yaml").read_text()
    )
    from_trace = sources["datasources"][2]["jsonData"]["tracesToLogsV2"]["query"]
    from_trace = from_trace.replace("$${__tags}", 'service_name="a"').replace(
        "$${__trace.traceId}", "1"
    )
    return [
        substitute(each["expr"]) for each in (*annotations, *(t for _, t in targets("loki")))
    ] + [from_trace]


def test_every_logql_query_parses():
    if not (ROOT / ".backends/node_modules/@grafana/lezer-logql").exists():
        missing("lezer-logql")
    script = """
        import { parser } from "@grafana/lezer-logql";
        console.log(JSON.stringify(JSON.parse(process.argv[1]).map((query) => {
            let errors = 0;
            parser.parse(query).iterate({ enter(node) { errors += node.type.isError; } });
            return errors > 0;
        })));
    """
    queries = [*log_queries(), '{a="b"} | | c']
    command = [backend("node"), "--input-type=module", "-e", script, json.dumps(queries)]
    assert json.loads(run(command, cwd=ROOT / ".backends").stdout) == [False] * 4 + [True]


def test_logql_queries_use_only_labels_that_the_job_has(report):
    present = {key.replace(".", "_") for log in report.telemetry.logs for key in log.all}
    used = {name for query in log_queries() for name in re.findall(r'(\w+)(?:=|=~|!=)"', query)}
    assert used - present == {"severity_text", "trace_id"}  # Loki adds these two.


def test_the_generated_files_are_up_to_date():
    assert [path.name for path, text in generate.files().items() if path.read_text() != text] == []


@pytest.mark.parametrize("cluster", [False, True])
def test_the_compose_file_is_valid_pinned_and_closed_by_default(cluster):
    files = ["-f", "docker-compose.yml", *(["-f", CONFIG / "compose.cluster.yml"] * cluster)]
    command = [backend("docker-compose"), *files, "config", "--format=json"]
    services = json.loads(run(command, cwd=ROOT, OTLP_TOKEN="t").stdout)["services"]
    for name, service in services.items():
        assert re.search(r":v?\d+\.\d+\.\d+$", service["image"])
        assert all(os.path.exists(v["source"]) for v in service["volumes"] if v["type"] == "bind")
        opened = {port.get("host_ip") for port in service.get("ports", ())} - {"127.0.0.1"}
        assert bool(opened) == (cluster and name == "collector")
        mounted = [volume["target"] for volume in service["volumes"]]
        named = re.findall(r"=(/etc/\S+)", " ".join(service.get("command") or ()))
        assert set(named) <= set(mounted)
