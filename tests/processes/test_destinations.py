import re
import sys

import pytest
from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

import rankscope
from rankscope import Event, EventSource
from rankscope._export.sdk_compat import RELEASE
from support import (
    BIN,
    PROTOCOLS,
    ROOT,
    free_address,
    python,
    quick_among,
    run,
    sdk_logs,
    until,
    warnings_in,
)
from support.telemetry import Telemetry

EVERYTHING = """
    with rankscope.span("block", size=2):
        event("started", note="two\\nlines \\x1b[2J")
        prof(abs, name="work")(1)
    put_metric("loss", -0.5)
    put_metric("seen_total", 3)
"""


def test_console_prints_one_readable_line_per_item():
    lines = python(EVERYTHING, RANKSCOPE_DESTINATION="console", RANK=3).stderr.splitlines()
    assert all(
        re.match(r"\d\d:\d\d:\d\d\.\d{3} rank 3 (event|span|metric) ", line) for line in lines
    )
    said = [line[20:] for line in lines]
    assert r'event  INFO started note="two\nlines \x1b[2J"' in said
    assert "metric loss = -0.5" in said
    assert sum(line.startswith("span") for line in said) == 2


def test_several_destinations_at_once_and_one_named_by_the_call(collector):
    both = python(EVERYTHING, RANKSCOPE_DESTINATION="console, otlp", **collector.env)
    assert "started" in both.stderr and collector.events("started")
    named = python("rankscope.record(rankscope.Event('only here', 'AGENT'), 'console')")
    assert "only here" in named.stderr


def test_mistakes_in_code_raise_and_name_the_choices():
    choices = "console, global, .*null, otlp"
    with pytest.raises(ValueError, match=choices):
        rankscope.configure(["console", "consle"])
    with pytest.raises(ValueError, match=choices):
        rankscope.record(Event("e", EventSource.AGENT), "consle")
    with pytest.raises(ValueError, match="http/protobuf, grpc"):
        rankscope.configure(protocol="udp")
    for endpoint in ("host:4318", "ftp://host", "http://", "http://host:port", "http://a b"):
        with pytest.raises(ValueError, match="expected http://HOST:PORT"):
            rankscope.configure(endpoint=endpoint)
    with pytest.raises(ValueError, match="not valid"):
        rankscope.configure(secret_patterns=["("])
    with pytest.raises(TypeError, match="factory"):
        rankscope.register_destination("mine", logs=sdk_logs.export.InMemoryLogRecordExporter())
    with pytest.raises(ValueError, match="other than"):
        rankscope.register_destination("otlp", logs=sdk_logs.export.InMemoryLogRecordExporter)


@pytest.mark.parametrize(
    ("variable", "value", "said"),
    [
        ("RANKSCOPE_DESTINATION", "consle", "choose from console, global, null, otlp"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "host:4318", "no scheme"),
        ("RANKSCOPE_SHUTDOWN_TIMEOUT", "soon", "not a number"),
        ("OTEL_METRIC_EXPORT_INTERVAL", "-1", "not a number of at least"),
        ("RANKSCOPE_SECRET_PATTERN", "(", "no regular expression"),
    ],
)
def test_mistakes_in_the_environment_warn_once_and_the_job_runs(variable, value, said):
    [warning] = python(EVERYTHING, **{variable: value}).stderr.splitlines()
    assert said in warning


def test_sdk_disabled_turns_everything_off(collector, tmp_path):
    python(EVERYTHING, OTEL_SDK_DISABLED="true", RANKSCOPE_DIR=tmp_path / "j", **collector.env)
    assert not collector.requests and not (tmp_path / "j").exists()


def test_identity_comes_from_torchrun_else_slurm(collector):
    slurm = {"SLURM_PROCID": 9, "SLURM_NTASKS": 16, "SLURM_JOB_ID": 77, "SLURM_STEP_ID": 0}
    parent = f"00-{'a' * 32}-{'b' * 16}-01"
    shared = {"OTEL_SERVICE_NAME": "llm", "OTEL_RESOURCE_ATTRIBUTES": "team=x", **collector.env}
    python("event('slurm')", TRACEPARENT=parent, **slurm, **shared)
    python("event('torchrun')", RANK=1, WORLD_SIZE=2, TORCHELASTIC_RUN_ID="r", **slurm, **shared)
    first, second = (log.resource for log in collector.logs)
    assert (first["job.rank"], first["job.world_size"], first["job.id"]) == (9, 16, "77.0")
    assert (second["job.rank"], second["job.world_size"], second["job.id"]) == (1, 2, "r")
    assert (first["service.name"], first["team"]) == ("llm", "x")
    assert first["service.instance.id"] != second["service.instance.id"]
    assert (collector.spans[0].trace_id, collector.spans[0].parent_id) == ("a" * 32, "b" * 16)


def test_delta_temporality_and_explicit_buckets(collector):
    python(
        """
        for value in (3, 700):
            put_metric("size", value, kind="histogram")
            put_metric("seen_total", value)
            assert rankscope.flush(60)
        """,
        OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE="Delta",
        OTEL_EXPORTER_OTLP_METRICS_DEFAULT_HISTOGRAM_AGGREGATION="explicit_bucket_histogram",
        **collector.env,
    )
    counters = [point for point in collector.points if point.name == "seen_total"]
    assert [(p.value, p.metric.sum.aggregation_temporality) for p in counters] == [(3, 1), (700, 1)]
    last = collector.latest("size")[0].raw
    assert last.explicit_bounds[list(last.bucket_counts).index(1)] == 750
    assert len(last.bucket_counts) == len(last.explicit_bounds) + 1


@pytest.mark.parametrize("aggregation", ["explicit_bucket", "base2_exponential_bucket"])
def test_our_encoding_agrees_with_the_stock_encoders(collector, monkeypatch, aggregation):
    variable = "OTEL_EXPORTER_OTLP_METRICS_DEFAULT_HISTOGRAM_AGGREGATION"
    monkeypatch.setenv(variable, f"{aggregation}_histogram")
    stock = Telemetry()

    def exporter(signal, encode):
        class Encoding:
            def export(self, data):
                stock.add(signal, encode(data))

            def shutdown(self):
                pass

        return Encoding

    rankscope.register_destination(
        "encoded",
        logs=exporter("logs", sdk_logs.encoder.encode_logs),
        metrics=exporter("metrics", encode_metrics),
        spans=exporter("traces", encode_spans),
    )
    rankscope.configure(["otlp", "encoded"], endpoint=collector.url)
    metadata = {"a": None, "b": {"c": 1.5}} if RELEASE >= (1, 45) else {"b": 1.5}
    with pytest.raises(KeyError), rankscope.span("outer", sizes=[1, 2]), rankscope.span("inner"):
        rankscope.record(Event("e", EventSource.AGENT, metadata=metadata))
        for value in (-2, 0, 3.5):
            rankscope.put_metric("loss", value)
        raise KeyError
    assert rankscope.flush(60)
    for span in (*stock.spans, *collector.spans):
        span.raw.flags &= ~0xFF  # The stock encoder leaves out the trace flags.
    for kind in ("logs", "spans", "points"):
        ours, theirs = ([(i.raw, i.resource) for i in getattr(s, kind)] for s in (collector, stock))
        assert ours and ours == theirs


def test_the_stock_exporters_work_as_a_registered_destination(collector):
    python(
        """
    from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from support.sdk_logs import over_http

    OTLPLogExporter = over_http.OTLPLogExporter
    rankscope.register_destination(
        "stock", logs=OTLPLogExporter, metrics=OTLPMetricExporter, spans=OTLPSpanExporter
    )
    rankscope.configure("stock")
    """
        + EVERYTHING,
        PYTHONPATH=ROOT / "tests",
        **collector.env,
    )
    assert (len(collector.logs), len(collector.spans), collector.calls("work")) == (1, 2, 1)


@pytest.mark.swallows("exporting logs to 'broken'")
def test_an_exporter_that_raises_is_contained_reported_once_and_counted():
    result = python("""
        class Broken:
            def export(self, batch):
                raise RuntimeError("boom")

        rankscope.register_destination("broken", logs=Broken)
        rankscope.configure("broken")
        for _ in range(3):
            event("e")
            assert rankscope.flush(60) is False
    """)
    assert warnings_in(result.stderr) == [
        "rankscope: exporting logs to 'broken' failed: RuntimeError: boom",
        "rankscope: dropped 3 log records (export_failed)",
    ]


def test_global_records_through_the_applications_providers_and_leaves_them_in_place():
    python(
        """
        import random
        from opentelemetry import metrics, trace
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        from support.sdk_logs import api as logs, export, sdk

        spans, records = InMemorySpanExporter(), export.InMemoryLogRecordExporter()
        tracers, loggers, reader = TracerProvider(), sdk.LoggerProvider(), InMemoryMetricReader()
        tracers.add_span_processor(SimpleSpanProcessor(spans))
        loggers.add_log_record_processor(export.SimpleLogRecordProcessor(records))
        trace.set_tracer_provider(tracers)
        logs.set_logger_provider(loggers)
        metrics.set_meter_provider(MeterProvider([reader]))

        tracer = trace.get_tracer("app")
        odd = {"nothing": None, "nested": {"a": 1}, "mixed": [1, "a"]}
        with tracer.start_as_current_span("outer"):
            event("on theirs", **odd)
            with rankscope.span("ours", **odd), tracer.start_as_current_span("inner"):
                for _ in range(100):
                    prof(abs, name="work", span=False)(1)
        state = random.getstate()
        assert rankscope.flush(60)
        assert random.getstate() == state and trace.get_tracer_provider() is tracers

        named = {span.name: span for span in spans.get_finished_spans()}
        assert named["inner"].parent.span_id == named["ours"].context.span_id
        assert named["ours"].parent.span_id == named["outer"].context.span_id
        assert [event.name for event in named["outer"].events] == ["on theirs"]
        assert odd.keys() <= named["outer"].events[0].attributes.keys()
        assert odd.keys() <= named["ours"].attributes.keys()
        [record] = [each.log_record for each in records.get_finished_logs()]
        assert record.span_id == named["outer"].context.span_id
        assert record.attributes["job.rank"] == 5
        [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
        points = {
            metric.name: point for metric in scope.metrics for point in metric.data.data_points
            if point.attributes["prof.function"] == "work"
        }
        assert points["rankscope.prof.calls"].value == 100
        assert points["rankscope.prof.duration"].count == 100
        """,
        PYTHONPATH=ROOT / "tests",
        RANKSCOPE_DESTINATION="global",
        RANK=5,
    )


def test_importing_with_nothing_configured_loads_nothing_heavy():
    python("""
        prof(abs)(1), put_metric("a", 1), event("e"), rankscope.TailLog("t", {}, None).start()
        heavy = ("torch", "grpc", "google.protobuf", "opentelemetry", "requests")
        assert not [name for name in heavy if name in sys.modules]
        assert threading.active_count() == 1
    """)


def test_type_checkers_see_the_decorated_signature(tmp_path):
    (script := tmp_path / "user.py").write_text(
        "import rankscope\n"
        "@rankscope.prof\ndef bare(a: int) -> str: return ''\n"
        "@rankscope.prof(group='g')\nasync def called(*, b: float) -> int: return 0\n"
        "reveal_type(bare)\nreveal_type(called)\n"
    )
    output = run([BIN / "mypy", "--follow-imports=silent", script], cwd=ROOT).stdout
    assert re.search(r"def \(a: (builtins\.)?int\) -> (builtins\.)?str", output)
    assert re.search(r"def \(\*, b: (builtins\.)?float\) -> .*Coroutine", output)


def torchrun_example(**variables):
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint={free_address()}", "--rdzv-id=example"]
    command = [sys.executable, "-m", "torch.distributed.run", *rendezvous, "--rdzv-conf=is_host=1"]
    script = [ROOT / "examples/train.py", "--epochs=2", "--delay=0"]
    return run(
        [*command, "--nproc-per-node=2", *script], RANKSCOPE_SHUTDOWN_TIMEOUT=60, **variables
    )


def test_the_example_job_shows_its_telemetry_on_the_console():
    shown = torchrun_example(RANKSCOPE_DESTINATION="console").stderr
    for rank in (0, 1):
        for item in (
            "event  INFO epoch.end",
            "span   epoch",
            "metric loss =",
            "log    INFO INFO epoch",
        ):
            assert f"rank {rank} {item}" in shown


@pytest.mark.parametrize("protocol", quick_among(PROTOCOLS, "grpc"))
def test_the_example_job_reaches_a_real_collector(rotel, collector, protocol):
    torchrun_example(**rotel.env(protocol))
    until(lambda: len(collector.logs) == 8 and collector.calls("__main__.train_step") == 200)
    until(lambda: sum(span.name == "epoch" for span in collector.spans) == 4)
    spans = {span.span_id: span for span in collector.spans}
    for rank in (0, 1):
        mine = {"job.rank": rank, "job.world_size": 2, "job.id": "example"}
        assert collector.total("samples_total", mine) == 6400
        assert collector.total("loss.distribution", mine) == 100
        ends = [log for log in collector.events("epoch.end") if log.resource["job.rank"] == rank]
        assert collector.total("loss", mine) == ends[-1].attributes["loss"]
        for epoch, end in enumerate(ends):
            span = spans[end.span_id]
            assert (span.attributes["number"], span.trace_id) == (epoch, end.trace_id)
            assert span.resource["job.rank"] == rank
    assert len({log.trace_id for log in collector.events("epoch.end")}) == 4
    steps = [span for span in spans.values() if span.name == "__main__.train_step"]
    assert {spans[span.parent_id].name for span in steps} == {"epoch"}
    assert sum(log.body.startswith("INFO epoch") for log in collector.logs) == 4
