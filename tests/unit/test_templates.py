"""A corrected message must equal one that was filled in from nothing."""

import random

import psutil
import pytest

from rankscope._base.job.identity import Identity
from rankscope._base.records import ERROR, INFO, NO_SPAN, Log, Span, SpanEvent, SpanRef
from rankscope._export.otlp.encoding import Encoder

# Few choices, so that shapes repeat. Some of the values are equal and yet encode differently.
VALUES = [None, True, False, 0, 1, 0.0, -0.0, 1.0, "", "a", [], [1], [True], {"k": 1}]
NUMBERS, WORDS, REFS = (1, 2, 3), ("a", "b"), (SpanRef(1, 2), SpanRef(3, 4))


def attributes(pick):
    return {key: pick(VALUES) for key in pick(["x", "xy", "yx", ""])}


def fresh(signal, item, resource):
    return Encoder(Identity(resource)).encode(signal, [item])[0].payload


def test_a_log_record_keeps_nothing_of_the_ones_before_it():
    pick, identity = random.Random(0).choice, Identity({})
    encoder = Encoder(identity)
    for number in range(3_000):
        if number % 1_000 == 0:
            identity.update({"n": number})
        severity, span = pick([INFO, ERROR]), pick([*REFS, NO_SPAN])
        log = Log(pick(NUMBERS), severity, pick("abc"), attributes(pick), pick(WORDS), span)
        assert encoder.encode_log(log) == fresh("logs", log, identity.attributes)


def test_a_span_keeps_nothing_of_the_ones_before_it():
    pick, encoder = random.Random(0).choice, Encoder(Identity({}))
    for _ in range(3_000):
        events = [SpanEvent(pick(NUMBERS), pick(WORDS), attributes(pick))]
        span = Span(pick(WORDS), pick(REFS), pick([0, 1, 2]), pick(NUMBERS), pick(NUMBERS), {})
        span = span._replace(events=events, links=pick([(), REFS]), error=pick([None, None, ""]))
        assert encoder.encode("traces", [span])[0].payload == fresh("traces", span, {})


@pytest.mark.parametrize("changing", ["values", "keys"])
def test_memory_stays_flat(changing):
    encoder, before = Encoder(Identity({})), psutil.Process().memory_info().rss
    for n in range(5_000):
        key = str(n) if changing == "keys" else "text"
        encoder.encode_log(Log(1, INFO, "e", {key: f"{n:020000}"}, "e"))
    assert psutil.Process().memory_info().rss - before < 30e6
