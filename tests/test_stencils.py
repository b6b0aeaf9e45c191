"""A corrected message must equal one that was filled in from nothing."""

import psutil
from hypothesis import given
from hypothesis import strategies as st

from rankscope._core.identity import Identity
from rankscope._core.records import ERROR, INFO, NO_SPAN, Log, Span, SpanEvent, SpanRef
from rankscope._otlp.encoding import Encoder

# Few choices, so that shapes repeat. Some of the values are equal and yet encode differently.
words = st.sampled_from(["a", "b"])
values = st.sampled_from([None, True, False, 0, 1, 0.0, -0.0, 1.0, "", "a", [], [1], [2], {"k": 1}])
attributes = st.fixed_dictionaries({"x": values}, optional={"y": values})
times = st.integers(1, 3)
refs = st.builds(SpanRef, times, times)
logs = st.builds(
    Log, times, st.sampled_from([INFO, ERROR]), words, attributes, words, refs | st.just(NO_SPAN)
)
spans = st.builds(
    Span,
    name=st.just("e"),
    ref=refs,
    parent_id=st.integers(0, 2),
    start_ns=times,
    end_ns=times,
    attributes=st.just({}),
    events=st.tuples(st.builds(SpanEvent, times, words, attributes)),
    links=st.sampled_from([(), (SpanRef(1, 1),)]),
    error=st.sampled_from([None, None, None, ""]),
    dropped_events=st.just(0),
)


def fresh(signal, item, resource):
    return Encoder(Identity(resource)).encode(signal, [item])[0].payload


@given(st.lists(logs, min_size=40, max_size=60))
def test_a_log_record_keeps_nothing_of_the_ones_before_it(batch):
    identity = Identity({"n": 0})
    encoder = Encoder(identity)
    for number, log in enumerate(batch):
        if number == 30:
            identity.update({"n": 1})
        assert encoder.encode_log(log) == fresh("logs", log, identity.attributes)


@given(st.lists(spans, min_size=20, max_size=40))
def test_a_span_keeps_nothing_of_the_ones_before_it(batch):
    encoder = Encoder(Identity({}))
    for span in batch:
        assert encoder.encode("traces", [span])[0].payload == fresh("traces", span, {})


def test_memory_stays_flat_whether_values_or_shapes_keep_changing():
    encoder, before = Encoder(Identity({})), psutil.Process().memory_info().rss
    for n in range(5_000):
        text = f"{n:020000}"
        encoder.encode_log(Log(1, INFO, "e", {"text": text}, "e"))
    for n in range(5_000):
        encoder.encode_log(Log(1, INFO, "e", {str(n): text}, "e"))
    assert psutil.Process().memory_info().rss - before < 30e6
