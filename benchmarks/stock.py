"""OpenTelemetry's own encoders and HTTP exporter beside ours: what keeps each of ours in place."""

import random
import time
from collections.abc import Callable
from statistics import median

from opentelemetry.exporter.otlp.proto.common.log_encoder import encode_logs
from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from subjects import LINE

from rankscope._base.job.identity import Identity
from rankscope._base.records import INFO, Lines, Log, Signal, Span, SpanEvent, SpanRef
from rankscope._base.settings import Settings
from rankscope._export.exporters import to_sdk
from rankscope._export.otlp.encoding import Encoder, no_pause
from rankscope._telemetry.registry import Registry
from support.collector import Collector

RESOURCE = {f"resource.key_{number}": "a value" for number in range(12)}
STOCK = {"logs": encode_logs, "metrics": encode_metrics, "traces": encode_spans}
REF, COUNT = SpanRef(2**100, 2**50), 400


def facts(step: int) -> dict:
    return {"event.name": "saved", "event.source": "WORKER", "step": step, "loss": 1 / (step + 1)}


def lines() -> list:
    bodies = [LINE.format(number) for number in range(COUNT)]
    return [Lines(range(COUNT), [INFO] * COUNT, bodies, {"job.rank": 3, "job.attempt": 0}, REF)]


def events() -> list:
    return [Log(step, INFO, "saved", facts(step), "saved", REF) for step in range(COUNT)]


def spans() -> list:
    return [
        Span("saved", REF, 1, n, n, {}, [SpanEvent(n, "saved", facts(n))]) for n in range(COUNT)
    ]


def points(registry: Registry = Registry(Settings())) -> list:  # noqa: B008
    for number in range(COUNT):
        values = sorted(random.lognormvariate(-5, 0.4) for _ in range(25))
        registry.series("duration", "histogram", "s", {"function": f"f{number}"}).add(values)
    return [registry.snapshot(no_pause, True)]


def microseconds(work: Callable[..., object], *arguments: object) -> float:
    began = time.process_time()
    work(*arguments)
    return (time.process_time() - began) / COUNT * 1e6


def encoders(label: str, signal: Signal, make: Callable[[], list], alone: bool = False) -> None:
    """`alone` gives each item a request of its own, as the journal does for an event."""
    encoder = Encoder(Identity(RESOURCE))

    def ours(batch: list) -> None:
        for part in ([item] for item in batch) if alone else [batch]:
            encoder.encode(signal, part)

    def stock(batch: list) -> None:
        for part in ([item] for item in batch) if alone else [batch]:
            STOCK[signal](to_sdk(signal, part, RESOURCE)).SerializeToString()

    rounds = [(microseconds(ours, batch := make()), microseconds(stock, batch)) for _ in range(21)]
    own, theirs = map(median, zip(*rounds, strict=True))
    print(f"{label:<24}ours {own:6.2f} us, stock {theirs:6.2f} us: {theirs / own:.1f} times")


def http_exporter() -> None:
    rejected = ExportTraceServiceResponse(partial_success={"rejected_spans": COUNT})
    answers = {
        "a login page": (200, {"content-type": "text/html"}, b"<html>"),
        "a reply that rejects every span": (200, {}, rejected.SerializeToString()),
    }
    collector, batch = Collector().start(), to_sdk("traces", spans(), RESOURCE)
    exporter, state = OTLPSpanExporter(f"{collector.url}/v1/traces"), random.getstate()
    for label, answer in answers.items():
        collector.answer = lambda request, answer=answer: answer
        print(f"the stock HTTP exporter, on {label}: {exporter.export(batch).name}")
    print(f"it draws from the job's `random`: {random.getstate() != state}")
    collector.stop()


if __name__ == "__main__":
    encoders("a line", "logs", lines)
    encoders("an event", "logs", events, alone=True)
    encoders("an event's span", "traces", spans)
    encoders("a histogram point", "metrics", points)
    http_exporter()
