"""The OTLP rules, outages and exporter variables, on real sockets."""

import shlex
import time
from types import SimpleNamespace

import pytest
import trustme
from google.rpc.error_details_pb2 import RetryInfo
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse

import rankscope
from rankscope import Event, EventSource
from rankscope._export.otlp.sender import connect
from rankscope._export.otlp.targets import otlp_target
from rankscope._export.otlp.transport import Outcome
from support import cli, free_address, python, until, warnings_in
from support.collector import Rotel


def record(*numbers):
    for n in numbers:
        rankscope.record(Event("e", EventSource.WORKER, metadata={"n": n}))


def numbers(collector):
    return [log.attributes["n"] for log in collector.logs]


def for_logs(*answers):
    """Answer the first log requests so, and accept everything else."""
    queue = list(answers)
    return lambda request: queue.pop(0) if queue and request.signal == "logs" else None


def log_requests(collector):
    return [request for request in collector.requests if request.signal == "logs"]


@pytest.fixture(params=["journal", "direct"])
def directory(request, tmp_path):
    return tmp_path if request.param == "journal" else None


@pytest.fixture
def sink(collectors, protocol, directory):
    sink = collectors(protocol)
    rankscope.configure(endpoint=sink.url, protocol=protocol, directory=directory)
    return sink


def assert_nothing_is_left(directory, env):
    rankscope.shutdown(60)
    if directory:
        assert cli("replay", directory, **env).stdout == "nothing to send\n"


def test_a_collector_that_is_down_at_the_start_and_again_in_the_middle(sink, directory):
    for n in (0, 1):
        record(n)
        assert rankscope.flush(0.1) is False
        sink.start()
        assert rankscope.flush(60) is True
        sink.stop()
    assert numbers(sink) == [0, 1]
    assert_nothing_is_left(directory, sink.env)


def test_passing_failures_are_retried_with_the_same_bytes(sink, directory, protocol):
    failures = ("UNAVAILABLE", "ABORTED") if protocol == "grpc" else (429, 503)
    sink.start().answer = for_logs(*failures)
    record(0)
    assert rankscope.flush(60)
    assert numbers(sink) == [0]
    assert [request.body for request in log_requests(sink)] == [log_requests(sink)[0].body] * 3
    assert_nothing_is_left(directory, sink.env)


def test_the_delay_that_the_server_asks_for_is_honoured(sink, protocol):
    delay = {"google.rpc.retryinfo-bin": RetryInfo(retry_delay={"seconds": 1}).SerializeToString()}
    busy = (
        ("RESOURCE_EXHAUSTED", delay, b"") if protocol == "grpc" else (429, {"Retry-After": 1}, b"")
    )
    times, answer = [], for_logs(busy)
    sink.answer = lambda request: (
        (request.signal == "logs" and times.append(time.monotonic())) or answer(request)
    )
    sink.start()
    record(0)
    until(lambda: rankscope.flush(0.05))
    assert times[1] - times[0] >= 1


def test_a_request_refused_for_good_is_counted_and_skipped(sink, directory, protocol):
    sink.start().answer = for_logs("INVALID_ARGUMENT" if protocol == "grpc" else 400)
    record(0)
    assert rankscope.flush(60) is False
    record(1)
    assert rankscope.flush(60) is True
    assert (numbers(sink), len(log_requests(sink))) == ([1], 2)
    assert sink.total("rankscope.dropped", {"signal": "logs", "reason": "refused"}) == 1
    assert_nothing_is_left(directory, sink.env)


def test_partial_success_is_counted_and_not_retried(sink, caplog):
    partial = {"rejected_log_records": 1, "error_message": "too old"}
    reply = ExportLogsServiceResponse(partial_success=partial).SerializeToString()
    sink.start().answer = for_logs((200, {}, reply))
    record(0)
    assert rankscope.flush(60) is False
    assert rankscope.flush(60) is True
    assert (len(log_requests(sink)), sink.total("rankscope.dropped")) == (1, 1)
    assert "too old" in caplog.text


def test_a_request_that_is_too_large_is_split(collector, directory):
    collector.answer = lambda request: 413 if len(request.body) > 3000 else None
    rankscope.configure(endpoint=collector.url, directory=directory)
    record(*range(200))
    for n in range(200):
        rankscope.put_metric("m_total", n, attributes={"n": n})
    assert rankscope.flush(60)
    assert (numbers(collector), len(collector.spans)) == (list(range(200)), 200)
    assert collector.total("m_total") == sum(range(200))


def test_what_is_refused_for_credentials_stays_unsent_and_exit_says_how_to_send_it(
    collectors, protocol, tmp_path
):
    sink, folder = collectors(protocol).start(), tmp_path / "my journal"
    denied = "UNAUTHENTICATED" if protocol == "grpc" else 401
    sink.answer = lambda request: None if "key" in request.headers else denied
    said = warnings_in(python("event('e', n=0)", RANKSCOPE_DIR=folder, **sink.env).stderr)
    command = shlex.split(said[-1].partition("send it with: ")[2])
    assert command == ["rankscope", "replay", str(folder)]
    assert cli(*command[1:], check=False, **sink.env).returncode == 1
    cli(*command[1:], OTEL_EXPORTER_OTLP_HEADERS="key=right", **sink.env)
    assert numbers(sink) == [0]


def test_a_real_collector_that_is_killed_and_restarted(rotel, collector, protocol, directory):
    env = rotel.env(protocol)
    rankscope.configure(
        endpoint=env["OTEL_EXPORTER_OTLP_ENDPOINT"], protocol=protocol, directory=directory
    )
    record(*range(100))
    until(lambda: len(collector.logs) == 100)
    rotel.kill()
    record(*range(100, 200))
    assert rankscope.flush(0.2) is False
    rotel.start()
    assert rankscope.flush(60)
    until(lambda: set(numbers(collector)) == set(range(200)))
    assert_nothing_is_left(directory, env)


def test_a_job_that_never_saw_its_real_collector_is_replayed_later(collector, tmp_path):
    rotel = Rotel(collector.url)
    script = "for n in range(3000): event('e', n=n)"
    python(script, RANKSCOPE_DIR=tmp_path, RANKSCOPE_SHUTDOWN_TIMEOUT=0.1, **rotel.env())
    rotel.start()
    try:
        cli("replay", tmp_path, **rotel.env())
        until(lambda: sorted(numbers(collector)) == list(range(3000)))
        assert_nothing_is_left(tmp_path, rotel.env())
    finally:
        rotel.kill()


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """Makes the files for a server at some address."""
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()

    def secure(collector, mutual=False):
        host = collector.address.partition(":")[0]
        files = {"authority": authority.cert_pem}
        for side, name in (("server", host), ("client", "client.test")):
            issued = authority.issue_cert(name)
            files[f"{side}_certificate"] = issued.cert_chain_pems[0]
            files[f"{side}_key"] = issued.private_key_pem
        for name, pem in files.items():
            pem.write_to_path(folder / f"{host}-{name}")
        paths = {name: folder / f"{host}-{name}" for name in files}
        collector.tls = SimpleNamespace(mutual=mutual, **paths)
        return collector

    return secure


TRUST = {"CERTIFICATE": "{tls.authority}"}
CLIENT = {"CLIENT_CERTIFICATE": "{tls.client_certificate}", "CLIENT_KEY": "{tls.client_key}"}
OWN = {f"TRACES_{name}": value for name, value in (TRUST | CLIENT).items()}
# The server's security, the variables less their prefix, and whether HTTP and gRPC get through.
VARIABLE_CASES = {
    "endpoint": (None, {}, True, True),
    "endpoint with a path": (None, {"ENDPOINT": "{url}/base/"}, True, True),
    "signal's endpoint": (
        None,
        {"ENDPOINT": "http://{dead}", "TRACES_ENDPOINT": "{url}/traces"},
        True,
        True,
    ),
    "headers": (None, {"HEADERS": "X-A=1%202, x-b=Basic abc="}, True, True),
    "signal's headers": (None, {"HEADERS": "x-a=1", "TRACES_HEADERS": "x-b=2"}, True, True),
    "gzip": (None, {"COMPRESSION": "gzip"}, True, True),
    "signal's compression": (None, {"TRACES_COMPRESSION": "gzip"}, True, True),
    "timeout": ("slow", {"TIMEOUT": "0.3"}, False, False),
    "signal's timeout": ("slow", {"TIMEOUT": "0.3", "TRACES_TIMEOUT": "60"}, True, True),
    "no scheme": (None, {"ENDPOINT": "{address}", "TIMEOUT": "1"}, False, False),
    "insecure": (None, {"ENDPOINT": "{address}", "INSECURE": "true"}, False, True),
    "signal's insecure": (None, {"ENDPOINT": "{address}", "TRACES_INSECURE": "true"}, False, True),
    "untrusted": ("tls", {"TIMEOUT": "1"}, False, False),
    "trusted": ("tls", TRUST, True, True),
    "no client certificate": ("mutual", TRUST | {"TIMEOUT": "1"}, False, False),
    "client certificate": ("mutual", TRUST | CLIENT, True, True),
    "signal's certificates": ("mutual", OWN, True, True),
}


@pytest.mark.parametrize("case", VARIABLE_CASES)
def test_exporter_variables_act_as_they_do_on_the_stock_exporters(
    case, collectors, protocol, tls, monkeypatch
):
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    server, variables, *expected = VARIABLE_CASES[case]
    for bundle in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):  # The stock exporter lets these win.
        monkeypatch.delenv(bundle, raising=False)
    sink = collectors(protocol)
    if server == "slow":
        sink.answer = lambda request: time.sleep(1)
    elif server:
        tls(sink, mutual=server == "mutual")
    sink.start()
    known = {"url": sink.url, "address": sink.address, "dead": free_address(), "tls": sink.tls}
    for name, value in {"ENDPOINT": "{url}", "PROTOCOL": protocol, **variables}.items():
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value.format(**known))

    def seen(delivered):
        if not delivered:
            return None
        request = sink.requests[-1]
        telling = ("x-", "content-encoding", "content-type")
        return request.path, {k: v for k, v in request.headers.items() if k.startswith(telling)}

    exporter = (over_grpc if protocol == "grpc" else over_http).OTLPSpanExporter()
    try:
        stock = seen(exporter.export([]).name == "SUCCESS")
    except OSError:  # In older releases, the HTTP exporter raises instead of reporting a failure.
        stock = None
    exporter.shutdown()
    try:
        transport = connect(otlp_target("traces", None, None))
    except ValueError:
        ours = None
    else:
        ours = seen(transport.send(b"").outcome is Outcome.ACCEPTED)
        transport.close()
    assert ours == stock
    assert (ours is not None) == expected[protocol == "grpc"]


def test_doctor_passes_a_sound_set_up_and_shows_no_secret(collectors, protocol, tmp_path):
    env = collectors(protocol).start().env | {"OTEL_EXPORTER_OTLP_HEADERS": "key=s3cr3t-value"}
    output = cli("doctor", RANKSCOPE_DIR=tmp_path / "new", **env).stdout
    assert output.count("\nok ") == 4 and "headers key" in output and "s3cr3t" not in output


def test_doctor_names_the_usual_mistakes(collectors, tls):
    http, grpc, locked = collectors().start(), collectors("grpc").start(), collectors().start()
    locked.answer = lambda request: 401
    endpoint, protocol = http.env
    mistakes = [
        ({endpoint: grpc.url}, "this is a gRPC port"),
        ({endpoint: http.url, protocol: "grpc"}, "this is an HTTP port"),
        ({endpoint: http.address}, "it has no scheme"),
        ({endpoint: grpc.address, protocol: "grpc"}, "does not use TLS"),
        (tls(collectors()).start().env, "certificate is not trusted"),
        (tls(collectors("grpc")).start().env, "certificate is not trusted"),
        (locked.env, "credentials are missing or wrong"),
        ({endpoint: f"http://{free_address()}"}, "nothing listens there"),
        ({"RANKSCOPE_DIR": "/proc/journal"}, "is not writable"),
        ({"RANKSCOPE_DESTINATION": "consle"}, "unknown destination"),
    ]
    for variables, diagnosis in mistakes:
        result = cli("doctor", check=False, **variables)
        assert (result.returncode, diagnosis in result.stdout) == (1, True), result.stdout
