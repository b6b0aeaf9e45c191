"""An event that takes the short way into the journal must end up as it would have the usual way."""

import math
import os
import random

import pytest

import rankscope
from rankscope import Event, EventSource, record
from rankscope._instruments.recurring import MAKE_AFTER, RecurringEvents
from rankscope._telemetry import runtime
from support.telemetry import dumped

OFTEN = 3 * MAKE_AFTER
TRACE, OUTER = "ab" * 16, "cd" * 8
NUMBERS = [0, 1, 2, 127, 128, 2**14, 2**56, 2**63 - 1, 2**63, -1, 0.0, -0.0, 2.5, math.nan, 37]
OTHERS = [
    True,
    False,
    None,
    "",
    "100%b",
    "阶段",
    "\ud800",
    "FAILED",
    "x" * 200,
    [1],
    "a://u:pass@h",
]


@pytest.fixture
def taken(monkeypatch):
    """For each event, whether it took the short way."""
    answers, write = [], RecurringEvents.write
    monkeypatch.setattr(
        RecurringEvents, "write", lambda *args: answers.append(write(*args)) or answers[-1]
    )
    return answers


def events():
    pick = random.Random(0).choice
    for _ in range(40):
        name = pick(["step", "step", "100%s", "step.UNHEALTHY", "step.FAILED", "rankscope.job.x"])
        keys = pick([["a", "b"], ["b", "a"], ["state", "%b"], ["event.name", "a"], [1, "1"], []])
        choices = {
            key: pick([NUMBERS, [0.5, -3.0], [pick(OTHERS)], [pick(NUMBERS)]]) for key in keys
        }
        source = pick(list(EventSource))
        for number in range(OFTEN):
            yield Event(name, source, number + 1, {k: pick(each) for k, each in choices.items()})


def without_ids(items):
    found = []
    for item in items:
        is_in_job = item.trace_id == TRACE
        item.raw.trace_id = item.raw.span_id = b""
        found.append((item.raw.SerializeToString(), is_in_job, item.resource["service.name"]))
    return sorted(found)


@pytest.mark.parametrize("traceparent", ["", f"00-{TRACE}-{OUTER}-01"])
def test_both_ways_write_the_same(traceparent, tmp_path, monkeypatch, taken):
    monkeypatch.setenv("TRACEPARENT", traceparent)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "20")  # So that the room in the job's trace runs out.
    for way in ("short", "usual"):
        rankscope.configure(directory=tmp_path / way)
        for event in events():
            record(event)
        assert rankscope.shutdown(60)
        monkeypatch.setattr(RecurringEvents, "write", lambda *args: False)
    short, usual = dumped(tmp_path / "short"), dumped(tmp_path / "usual")
    assert sum(taken) > 200
    ids = {(span.trace_id, span.span_id) for span in short.spans}
    assert ids == {(log.trace_id, log.span_id) for log in short.logs}
    assert len(ids) == len(taken)
    assert without_ids(short.logs) == without_ids(usual.logs)
    assert without_ids(short.spans) == without_ids(usual.spans)


def test_a_recurring_event_follows_a_new_secret_a_new_resource_and_a_span(tmp_path, taken):
    def repeat():
        for _ in range(OFTEN):
            record(Event("step", EventSource.WORKER, metadata={"word": "s3cr3t-value"}))
        return taken[-1]

    rankscope.configure(directory=tmp_path)
    assert repeat()
    os.environ["A_PASSWORD"] = "s3cr3t-value"
    del os.environ["A_PASSWORD"]
    assert repeat()
    runtime.current().describe_process({"later": True})
    assert repeat()
    with rankscope.span("block"):
        assert not repeat()
    assert rankscope.flush(60)

    journal = dumped(tmp_path)
    seen = [(log.attributes["word"], "later" in log.resource) for log in journal.logs]
    parts = [("s3cr3t-value", False), ("***", False), ("***", True), ("***", True)]
    assert seen == [part for part in parts for _ in range(OFTEN)]
    assert sum(len(span.raw.events) for span in journal.spans) == 4 * OFTEN
