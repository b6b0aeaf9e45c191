"""One real job's telemetry in real backends, and the Compose stack's files."""

import contextlib
import json
import os
import pty
import re
import subprocess
import threading

import generate
import pytest
import requests
import yaml

from support import ROOT, backend, cli, environment, free_address, listening, missing, run, until
from support.dashboards import BOARDS, CONFIG, substitute, targets
from support.jaeger import Jaeger

pytestmark = pytest.mark.xdist_group("backends")


def test_the_trace_in_a_real_jaeger(eventful):
    with Jaeger() as jaeger:
        trace = jaeger.load(eventful.telemetry.spans, eventful.report["trace_id"])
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


def test_the_collectors_own_receiver_accepts_all_signals_on_both_transports(eventful):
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
            map(len, (eventful.telemetry.logs, eventful.telemetry.spans, eventful.telemetry.points))
        )
        for protocol, address in addresses.items():
            target = {
                "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{address}",
                "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            }
            replayed = cli("replay", *eventful.job.journals, "--all", **target)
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
    assert json.loads(run(command, cwd=ROOT / ".backends").stdout) == [False] * 6 + [True]


def test_logql_queries_use_only_labels_that_the_job_has(eventful):
    present = {key.replace(".", "_") for log in eventful.telemetry.logs for key in log.all}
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
