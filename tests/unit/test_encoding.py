"""The encoder reuses what it can, and must still give each record its own content."""

import os

import rankscope
from rankscope import Event, EventSource, record
from rankscope._base.job.identity import Identity
from rankscope._base.records import ERROR, INFO, Lines, SpanRef
from rankscope._export.otlp.encoding import Encoder
from rankscope._telemetry import runtime
from support.telemetry import dumped


def test_lines_encode_as_the_same_records_would_one_by_one():
    encoder = Encoder(Identity({"host": "a"}))
    lines = Lines(
        [1, 2, 3, 4], [INFO, ERROR, INFO, 0], ["a", "b", "", "d"], {"k": 1}, SpanRef(1, 2)
    )
    [request] = encoder.encode("logs", [lines])
    assert request.items == 4 and [request] == encoder.encode("logs", list(lines.logs()))


def test_a_repeated_event_follows_a_new_secret_and_a_new_resource(tmp_path):
    event = Event("step", EventSource.WORKER, metadata={"word": "s3cr3t-value"})
    rankscope.configure(directory=tmp_path)
    record(event)
    os.environ["A_PASSWORD"] = "s3cr3t-value"
    del os.environ["A_PASSWORD"]
    record(event)
    runtime.current().describe_process({"later": True})
    record(event)
    assert rankscope.flush(60)
    seen = [(log.attributes["word"], "later" in log.resource) for log in dumped(tmp_path).logs]
    assert seen == [("s3cr3t-value", False), ("***", False), ("***", True)]
