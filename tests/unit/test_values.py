import enum
import gc
import math
import random
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rankscope
from rankscope import Event, EventSource, put_metric, record
from rankscope._base import values
from rankscope._base.histogram import Histogram, quantile
from rankscope._base.job.identity import Identity
from rankscope._base.records import Log
from rankscope._export.otlp.encoding import MAX_REQUEST_BYTES, Encoder
from rankscope._instruments import meter
from support import python
from support.telemetry import REQUESTS, Telemetry


def event(name="e", **metadata):
    record(Event(name, EventSource.WORKER, metadata=metadata))


class Colour(enum.Enum):
    RED = 1


class Hostile:
    def __repr__(self):
        raise RuntimeError

    __str__ = __repr__


@pytest.fixture
def exported(collector):
    rankscope.configure(endpoint=collector.url)
    return lambda: rankscope.flush(60) and collector


def test_a_lone_surrogate_is_cleaned_and_its_neighbours_arrive(exported):
    event("before")
    event("a\udcffb", **{"k\udcff": "v\udcff"})
    put_metric("m\udcff", 1, "g\udcff")
    event("after")
    sink = exported()
    assert [log.body for log in sink.logs] == ["before", r"a\udcffb", "after"]
    assert sink.logs[1].attributes[r"k\udcff"] == r"v\udcff"
    assert sink.points[0].attributes["metric.name"] == r"m\udcff"


def test_numpy_scalars_and_tensors_become_numbers_and_are_not_kept(captured):
    import torch

    loss = torch.ones(1, requires_grad=True) * 2
    reference = weakref.ref(loss)
    event(f=np.float32(0.5), i=np.int64(7), b=np.bool_(True), t=loss, big=torch.ones(2, 3))
    put_metric("loss", loss)
    del loss
    gc.collect()
    found = captured.events[0].attributes
    assert [(found[key], type(found[key])) for key in "fibt"] == [
        (0.5, float),
        (7, int),
        (True, bool),
        (2.0, float),
    ]
    assert found["big"] == "<Tensor of shape (2, 3)>"
    assert captured.metric("loss").value == 2.0
    assert reference() is None


def test_odd_metadata_becomes_bounded_sensible_values(exported):
    cycle = {"n": 1}
    cycle["self"] = cycle
    event(
        path=Path("/a/b"),
        colour=Colour.RED,
        nothing=None,
        nested={"a": [1, ("x",)]},
        cycle=cycle,
        hostile=Hostile(),
        huge=2**63,
        long="x" * 10**6,
        many=range(10**9),
    )
    found = exported().logs[0].attributes
    assert (found["path"], found["colour"], found["nothing"]) == ("/a/b", "RED", None)
    assert found["nested"] == {"a": [1, ["x"]]}
    assert found["cycle"] == {"n": 1, "self": "<cycle>"}
    assert (found["hostile"], found["huge"]) == ("<unprintable Hostile>", str(2**63))
    assert len(found["long"]) <= values.MAX_TEXT and "characters cut" in found["long"]
    assert found["many"][-1] == f"<{10**9 - values.MAX_ITEMS} more>"


def test_too_many_attributes_are_counted_and_ours_are_not_overwritten(captured):
    event(**{"event.name": "theirs"}, **{f"k{n}": n for n in range(299)})
    found = captured.events[0].attributes
    assert found["rankscope.dropped_attributes"] == 300 - values.MAX_ATTRIBUTES
    assert (found["event.name"], found["metadata.event.name"]) == ("e", "theirs")


@pytest.mark.swallows("recording .* as an event")
def test_things_that_are_no_events_are_counted_and_do_not_raise(captured, caplog):
    record(object())
    record(Event(None, "nobody", "yesterday", metadata=[1, 2]))
    assert [(log.event_name, log.attributes["value"]) for log in captured.events] == [
        ("None", [1, 2])
    ]
    assert captured.metric("rankscope.dropped").value == len(caplog.records) == 1


anything = st.recursive(
    st.one_of(
        st.none(),
        st.booleans(),
        st.integers(),
        st.integers(18, 1400).map(lambda digits: 10**digits),
        st.floats(),
        st.text(st.characters(exclude_categories=())),
        st.binary(),
        st.complex_numbers(),
        st.decimals(),
        st.datetimes(),
        st.builds(Hostile),
        st.builds(np.zeros, st.integers(0, 3)),
        st.sampled_from([Colour.RED, Path("."), int, np.float16(1), np.datetime64("2020")]),
    ),
    lambda inner: st.one_of(
        st.lists(inner), st.tuples(inner), st.dictionaries(st.one_of(st.text(), st.none()), inner)
    ),
)


@given(anything, anything)
def test_any_value_can_be_encoded(body, metadata):
    clean = values.Cleaner()
    log = Log(1, 9, clean.text(body), clean.attributes({"v": metadata}), clean.name(body))
    [request] = Encoder(Identity({})).encode("logs", [log])
    telemetry = Telemetry()
    telemetry.add("logs", REQUESTS["logs"].FromString(request.payload))
    assert repr(telemetry.logs[0].attributes) == repr(log.attributes)
    assert telemetry.logs[0].body == log.body


def test_the_largest_possible_record_fits_one_request():
    clean, wide = values.Cleaner(), "\N{GRINNING FACE}" * 10**5
    log = Log(1, 9, clean.text(wide), clean.attributes({f"{n}{wide}": [wide] for n in range(300)}))
    [request] = Encoder(Identity({})).encode("logs", [log])
    assert len(request.payload) < 2 * MAX_REQUEST_BYTES


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("a.success", {}, {"a.success": ("counter", 5)}),
        ("a.failure", {}, {"a.failure": ("counter", 5)}),
        ("a.count", {}, {"a.count": ("counter", 5)}),
        ("a_total", {}, {"a_total": ("counter", 5)}),
        ("a.ms", {}, {"a.ms": ("histogram", 5)}),
        ("a", {}, {"a": ("gauge", 2), "a.distribution": ("histogram", 5)}),
        ("a.count", {"kind": "gauge"}, {"a.count": ("gauge", 2)}),
        ("a", {"kind": "counter", "unit": "By", "attributes": {"k": [1]}}, {"a": ("counter", 5)}),
    ],
)
def test_the_kind_of_a_metric(captured, name, options, expected):
    put_metric(name, 3, "mine", **options)
    put_metric(name, 2, "mine", **options)
    assert {m.name: (m.kind, m.value) for m in captured.metrics} == expected
    assert {m.attributes["metric.group"] for m in captured.metrics} == {"mine"}


def test_an_unknown_kind_raises_even_with_nothing_configured():
    with pytest.raises(ValueError, match="counter, gauge, histogram"):
        put_metric("x", 1, kind="timer")


def test_one_name_with_two_kinds_keeps_both(captured, caplog):
    put_metric("x", 1, kind="gauge")
    put_metric("x", 2, kind="counter")
    assert {m.name: m.value for m in captured.metrics} == {"x": 1, "x.counter": 2}
    assert "'x.counter'" in caplog.text


def test_a_counter_beyond_64_bits_becomes_a_float(exported):
    put_metric("big_total", 2**63)
    put_metric("other_total", 1)
    sink = exported()
    assert sink.latest("big_total")[0].raw.as_double == 2.0**63
    assert sink.total("other_total") == 1


def test_nonfinite_values_stay_out_of_sums_and_are_visible(captured):
    for value in (1.0, math.nan, math.inf, -(10**400), 2.0):
        put_metric("loss", value)
    assert captured.metric("loss.distribution").value == 3.0
    assert captured.metric("rankscope.metric.nonfinite", {"metric.name": "loss"}).value == 3
    assert [(e.severity, e.body) for e in captured.events] == [("WARN", "metric loss is nan")]


@pytest.mark.parametrize(
    "value", ["abc", "1.5", None, [1], np.zeros(3), 1j, -1, Hostile()], ids=type
)
def test_a_value_that_does_not_fit_is_dropped_counted_and_named_once(captured, caplog, value):
    for each in (1, value, value):
        put_metric("x_total", each)
    assert captured.metric("x_total").value == 1
    assert captured.metric("rankscope.dropped", {"reason": "invalid_value"}).value == 2
    [warning] = caplog.messages
    assert "'x_total'" in warning


def test_any_name_is_accepted_and_different_names_stay_different(captured):
    from opentelemetry.sdk.metrics import MeterProvider

    odd = ["val/acc@1", "val/acc#1", "val/acc_1", "__main__.f", "f.<locals>.g", "损失", "精度", ""]
    odd += ["x" * 300, "x" * 301, "rankscope.dropped"]
    for value, name in enumerate(odd):
        put_metric(name, value, kind="gauge")
    assert len({metric.name for metric in captured.metrics}) == len(odd)
    assert [m.attributes.get("metric.name", m.name) for m in captured.metrics] == odd
    for metric in captured.metrics:
        MeterProvider().get_meter("check").create_gauge(metric.name + ".distribution")


def test_a_new_attribute_value_every_step_ends_in_an_overflow_series(captured, caplog):
    for step in range(3000):
        put_metric("seen_total", 1, attributes={"step": step})
    assert len(captured.metrics) == meter.MAX_SERIES_PER_NAME + 1
    assert captured.metric("seen_total", {"otel.metric.overflow": True}).value == 2000
    assert len(caplog.records) == 1


def test_a_new_name_every_step_ends_in_an_overflow_series(captured, caplog):
    for step in range(3000):
        put_metric(f"step{step}_total", 5)
    assert len(captured.metrics) == meter.MAX_NAMES + 1
    assert captured.metric("rankscope.metric.overflow").value == 1000
    assert len(caplog.records) == 1


@pytest.mark.parametrize("low", [1e-6, 0.003, 15 / 1000, 0.6, -5])
def test_quantiles_are_within_five_percent_over_three_orders_of_magnitude(low):
    draw = random.Random(1)
    durations = sorted(low * 1000 ** draw.random() for _ in range(5000))
    histogram = Histogram()
    for start in range(7):
        histogram.add(durations[start::7])
    for share in (0.01, 0.25, 0.5, 0.9, 0.99):
        exact = durations[math.ceil(share * len(durations)) - 1]
        assert quantile(histogram.read(), share) == pytest.approx(exact, rel=0.05)


@given(st.lists(st.floats(-1e299, 1e299), min_size=1))
def test_every_value_lands_in_the_bucket_that_the_specification_gives_it(numbers):
    histogram = Histogram()
    histogram.add(sorted(numbers))
    reading = histogram.read()
    assert reading.zeros == numbers.count(0)
    for side, sign in ((reading.positive, 1), (reading.negative, -1)):
        indexes = [i for i, count in enumerate(side.counts, side.offset) for _ in range(count)]
        magnitudes = sorted(sign * number for number in numbers if sign * number > 0)
        for index, magnitude in zip(indexes, magnitudes, strict=True):
            assert index - 1e-6 <= math.log2(magnitude) * 2.0**reading.scale <= index + 1 + 1e-6


def test_500_records_of_10_kb_arrive_over_grpc(collectors):
    sink = collectors("grpc").start()
    python("for n in range(500): event('e', text='x' * 10_000)", **sink.env)
    assert len(sink.logs) == len(sink.spans) == 500


def test_timestamp_zero_means_now_and_loglevel_is_ignored(collector):
    before = time.time_ns()
    python(
        """
        event("now")
        rankscope.record(rankscope.Event("then", "WORKER", timestamp=1_700_000_000_123))
        """,
        LOGLEVEL="WARNING",
        **collector.env,
    )
    assert collector.events("now")[0].raw.time_unix_nano >= before
    assert collector.events("then")[0].raw.time_unix_nano == 1_700_000_000_123 * 10**6


def test_every_event_is_in_the_logs_whatever_the_span_keeps(exported):
    with rankscope.span("block"):
        for number in range(200):
            event(number=number)
    sink = exported()
    [span] = sink.spans
    assert [log.attributes["number"] for log in sink.logs] == list(range(200))
    assert {log.span_id for log in sink.logs} == {span.span_id}
    assert len(span.raw.events) + span.raw.dropped_events_count == 200


def test_values_near_the_largest_float_are_recorded(exported):
    for value in (1.7e308, 1.79e308, 10**308, -1.7e308):
        put_metric("huge", value, kind="histogram")
        put_metric("huge_total", abs(value))
    sink = exported()
    [histogram] = sink.latest("huge")
    assert (histogram.value, histogram.raw.max) == (4, 1.79e308)
    assert math.isfinite(histogram.raw.sum) and math.isfinite(sink.total("huge_total"))
