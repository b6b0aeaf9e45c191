"""What OpenTelemetry's specification and grpcio promise: variables, entry points and targets."""

import socket
import threading

import grpc
import h2.config
import h2.connection
import h2.events
import pytest
from hyperframe.frame import GoAwayFrame
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse

from support import loopback, python, warnings_in

EVERYTHING = """
    with rankscope.span("block"):
        event("started")
    put_metric("loss", 0.5)
    assert rankscope.flush(60)
"""


def counts(telemetry):
    return len(telemetry.events("started")), len(telemetry.spans), telemetry.total("loss")


@pytest.mark.parametrize(
    ("sampler", "argument", "parent", "spans"),
    [
        ("always_off", "", "", 0),
        ("always_on", "", "00", 1),
        ("traceidratio", "0", "01", 0),
        ("traceidratio", "1", "", 1),
        ("parentbased_always_on", "", "00", 0),
        ("parentbased_always_off", "", "01", 1),
    ],
)
def test_the_sampler_decides_on_spans_and_on_nothing_else(
    collector, sampler, argument, parent, spans
):
    variables = {"OTEL_TRACES_SAMPLER": sampler, "OTEL_TRACES_SAMPLER_ARG": argument}
    variables |= {"TRACEPARENT": f"00-{'a' * 32}-{'b' * 16}-{parent}"} if parent else {}
    assert python(EVERYTHING, **variables, **collector.env).stderr == ""
    assert counts(collector) == (1, spans, 0.5)


def test_each_signal_goes_to_its_own_exporter(collector):
    variables = {"OTEL_LOGS_EXPORTER": "console", "OTEL_TRACES_EXPORTER": "otlp, console"}
    shown = python(EVERYTHING, **variables, **collector.env).stdout
    assert counts(collector) == (0, 1, 0.5)
    assert ["started" in shown, "block" in shown, "loss" in shown] == [True, True, False]


@pytest.mark.parametrize(
    "variables",
    [
        {"RANKSCOPE_DESTINATION": "otlp_proto_http"},
        {f"OTEL_{signal}_EXPORTER": "otlp_proto_http" for signal in ("LOGS", "METRICS", "TRACES")},
    ],
)
def test_an_installed_exporter_is_a_destination_and_leaves_a_seed_alone(collector, variables):
    seeded = f"""
    import random
    random.seed(1), (state := random.getstate()){EVERYTHING}    assert random.getstate() == state
    """
    python(seeded, **variables, **collector.env)
    assert counts(collector) == (1, 1, 0.5)
    assert all("rankscope" not in request.headers["user-agent"] for request in collector.requests)


def test_an_exporter_that_is_not_installed_is_named_with_those_that_are():
    [warning] = warnings_in(python("event('e')", OTEL_LOGS_EXPORTER="zipkin").stderr)
    assert "OTEL_LOGS_EXPORTER" in warning and "otlp_proto_grpc" in warning


@pytest.mark.parametrize("scheme", ["dns:///", "unix:"])
def test_grpc_targets_and_grpcio_stays_out_of_the_job(collectors, tmp_path, scheme):
    collector = collectors("grpc")
    if scheme == "unix:":
        collector.address = f"unix:{tmp_path}/socket"
    target = scheme + collector.start().address.removeprefix(scheme)
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": target, "OTEL_EXPORTER_OTLP_INSECURE": "true"}
    python(f"{EVERYTHING}    assert 'grpc' not in sys.modules", **collector.env | variables)
    assert counts(collector) == (1, 1, 0.5)


def test_a_compressed_grpc_reply_is_read(collectors):
    collector, reply = collectors("grpc"), ExportLogsServiceResponse()
    reply.partial_success.rejected_log_records = 1
    reply.partial_success.error_message = "too old " * 100  # Worth compressing.
    collector.grpc_compression = grpc.Compression.Gzip
    collector.answer = lambda it: (200, {}, reply.SerializeToString() * (it.signal == "logs"))
    said = python("event('e'), rankscope.flush(60)", **collector.start().env).stderr
    assert "too old" in said and len(collector.logs) == 1


def _answer_after_goaway(line, bodies):
    """As a collector that drains: it says GOAWAY, and then finishes the request that it has."""
    connection = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
    connection.initiate_connection()
    with line:
        while data := line.recv(2**16):
            for event in connection.receive_data(data):
                if isinstance(event, h2.events.DataReceived):
                    bodies.append(event.data)
                elif isinstance(event, h2.events.StreamEnded):
                    stream = event.stream_id
                    line.sendall(connection.data_to_send() + GoAwayFrame(0, stream).serialize())
                    headers = [(":status", "200"), ("content-type", "application/grpc")]
                    connection.send_headers(stream, headers)
                    connection.send_data(stream, bytes(5))
                    connection.send_headers(stream, [("grpc-status", "0")], end_stream=True)
            line.sendall(connection.data_to_send())


def test_a_goaway_in_mid_request_sends_nothing_twice():
    bodies = []
    with socket.create_server((loopback(), 0)) as server:

        def accept():
            while True:
                arguments = (server.accept()[0], bodies)
                threading.Thread(target=_answer_after_goaway, args=arguments, daemon=True).start()

        threading.Thread(target=accept, daemon=True).start()
        python(
            """
            for name in ("first event", "second event"):
                event(name)
                assert rankscope.flush(60)
            """,
            OTEL_EXPORTER_OTLP_LOGS_ENDPOINT="http://{}:{}".format(*server.getsockname()),
            OTEL_EXPORTER_OTLP_PROTOCOL="grpc",
            OTEL_TRACES_EXPORTER="none",
            OTEL_METRICS_EXPORTER="none",
        )
    assert [sum(name in body for body in bodies) for name in (b"first e", b"second e")] == [1, 1]
