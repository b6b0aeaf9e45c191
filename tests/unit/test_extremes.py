"""A gauge's highs and lows travel with it, as exemplars."""

from hypothesis import given
from hypothesis import strategies as st

import rankscope
from rankscope._telemetry.extremes import Extremes, Outline, ValueBatch
from support import until

SECOND = 10**9
SHORTEST = SECOND // 25
values = st.floats(allow_nan=False, allow_infinity=False) | st.integers(-(2**50), 2**50)


@given(st.lists(st.lists(values, min_size=1, max_size=300), min_size=1, max_size=20), st.booleans())
def test_the_extremes_are_real_values_in_order_of_time_and_no_peak_is_lost(runs, is_sorted):
    extremes = Extremes(0)
    for tick, run in enumerate(runs):
        ordered = sorted(run) if is_sorted else None
        extremes.add(ValueBatch(run, tick * SECOND, (tick + 1) * SECOND, ordered), SHORTEST)
    kept, everything = extremes.read(), [value for run in runs for value in run]
    assert {min(everything), max(everything)} <= {each.value for each in kept}
    assert all(each.value in runs[(each.time_ns - 1) // SECOND] for each in kept)
    assert [each.time_ns for each in kept] == sorted(each.time_ns for each in kept)


def test_an_old_gauge_adds_two_values_to_an_export_and_none_adds_without_bound():
    def kept(age_s, interval_s):
        extremes = Extremes(0)
        for tick in range(age_s, age_s + interval_s):
            extremes.add(ValueBatch(range(100), tick * SECOND, (tick + 1) * SECOND), SHORTEST)
        return len(extremes.read())

    assert kept(age_s=0, interval_s=5) > 100
    assert kept(age_s=600, interval_s=5) == 2
    assert kept(age_s=0, interval_s=3600) <= 256


def test_an_outline_stays_small_and_keeps_a_spike_that_is_lower_than_the_first_loss():
    extremes, outline = Extremes(0), Outline(0)
    for at in range(0, 86_400, 30):
        value = {0: 10.0, 40_020: 5.0}.get(at, 1.0)
        extremes.add(ValueBatch([value, 0.9], at * SECOND, (at + 30) * SECOND), SHORTEST)
        outline.add(extremes.periods), extremes.periods.clear()
    assert len(outline.read()) <= 32 and 5.0 in [each.value for each in outline.read()]


def test_a_spike_passes_through_a_real_collector_once(rotel, collector, monkeypatch):
    for name, value in rotel.env().items():
        monkeypatch.setenv(name, str(value))
    for value in (1.0, 0.9, 50.0, 0.8):
        rankscope.put_metric("loss", value)
    assert rankscope.flush() and rankscope.flush()

    def received():
        return [point.raw for point in collector.points if point.name == "loss"]

    until(lambda: len(received()) >= 2)
    assert {point.as_double for point in received()} == {0.8}
    assert [each.as_double for point in received() for each in point.exemplars].count(50.0) == 1
