"""Tensors given to `put_metric`, and the mark on a gauge whose newest value was not finite."""

from math import inf, nan

import pytest
import torch

import rankscope
from rankscope import put_metric
from rankscope._instruments.readback import SLOTS, readback
from support import ROOT, python
from support.fake_cuda import FakeCuda


@pytest.fixture
def gpu(captured):
    with FakeCuda() as fake:
        fake.start()
        yield fake
        fake.drain()
        readback.collect()
        readback.abandon()


def dropped(captured):
    found = (m for m in captured.metrics if m.name == "rankscope.dropped")
    return {m.attributes["reason"]: m.value for m in found}


def test_a_gauge_is_marked_stale_until_its_next_finite_value(captured):
    def stale():
        found = (m for m in captured.metrics if m.name == "rankscope.metric.stale" and m.value)
        return [(m.attributes["metric.name"], m.attributes["metric.value"]) for m in found]

    for make in (float, torch.tensor):
        for value, expected in [(1.0, []), (1.0, []), (inf, ["inf"]), (nan, ["nan"]), (2.0, [])]:
            put_metric("loss", make(value))
            put_metric("seen.count", make(value))
            assert stale() == [("loss", each) for each in expected]
    assert captured.metric("loss").value == 2


def test_a_bad_tensor_after_good_ones_is_dropped(captured):
    for value in (1.0, 2.0, [1.0, 2.0], 1j, True):
        put_metric("m", torch.tensor(value))
    assert captured.metric("m.distribution").count == 3
    assert dropped(captured) == {"invalid_value": 2}


def test_values_on_a_gpu_arrive_in_order_with_no_wait(gpu, captured):
    gpu.launch(1)
    changing = gpu.tensor([[1.5]], requires_grad=True) * 1
    put_metric("m", changing)
    changing += 100
    with torch.inference_mode():
        put_metric("m", gpu.tensor(2.5, dtype=torch.bfloat16))
    put_metric("m", gpu.tensor(True))
    put_metric("m", 4.0)
    put_metric("tokens.count", gpu.tensor(2**60 + 1), attributes={"split": "train"})
    put_metric("m", gpu.tensor([1.0, 2.0]))
    assert len(readback.pending) == 6
    gpu.drain()
    assert (captured.metric("m").value, captured.metric("m.distribution").value) == (4, 9)
    assert captured.metric("tokens.count", {"split": "train"}).value == 2**60 + 1
    assert dropped(captured) == {"invalid_value": 1}


def test_what_cannot_be_read_from_a_gpu_is_counted(gpu, captured):
    value = gpu.tensor(1)
    with gpu.capture():
        put_metric("n.count", value)
    gpu.launch(1)
    for _ in range(SLOTS + 3):
        put_metric("n.count", value)
    assert not rankscope.flush(0.01)
    gpu.drain()
    assert captured.metric("n.count").value == SLOTS
    gpu.fail()
    put_metric("n.count", value)
    assert dropped(captured) == {"graph_capture": 1, "device_behind": 3, "device_unavailable": 1}


def test_the_last_value_is_delivered_at_exit_and_one_that_never_comes_is_owned_up_to():
    code = """
        from support.fake_cuda import FakeCuda
        gpu = FakeCuda(real_time=True).install()
        gpu.start()
        put_metric("first", 0)
        for name, kernel_s in (("arrives", 0.05), ("stuck", 1000)):
            gpu.launch(kernel_s)
            put_metric(name, gpu.tensor(2.5))
    """
    result = python(code, RANKSCOPE_DESTINATION="console", PYTHONPATH=ROOT / "tests")
    output = result.stdout + result.stderr
    assert "arrives" in output and "stuck" not in output and "VIOLATION" not in output
    assert "dropped 1 metric point (device_behind)" in output
