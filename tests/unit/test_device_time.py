"""`@prof(device=True)`, on a stand-in for CUDA that fails on any wait. It proves no real GPU."""

import pytest

import rankscope
from rankscope import prof
from rankscope._instruments import device_time
from rankscope._instruments.device_events import EventPool
from support.fake_cuda import FakeCuda


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(device_time, "_pool", EventPool(3 * device_time.MAX_UNREAD))
    with FakeCuda() as fake:
        yield fake


@pytest.fixture
def kernel(gpu):
    return prof(gpu.launch, name="kernel", device=True)


def on_device(captured):
    found = (m for m in captured.metrics if m.name == "rankscope.prof.device_duration")
    return {m.attributes["prof.function"]: (m.count, round(m.value, 6)) for m in found}


def test_each_call_gets_its_own_work_once_the_device_has_done_it(gpu, captured, kernel):
    @prof(name="outer", device=True)
    def outer():
        kernel(0.02), gpu.launch(0.03)
        raise KeyError

    gpu.start()
    gpu.launch(1.0)
    with pytest.raises(KeyError):
        outer()
    assert on_device(captured) == {}
    gpu.drain()
    assert on_device(captured) == {"kernel": (1, 0.02), "outer": (1, 0.05)}
    assert captured.metric("rankscope.prof.duration", {"prof.function": "outer"}).count == 1


def test_events_are_reused_and_calls_too_far_ahead_are_counted(gpu, captured, kernel):
    gpu.start()
    for _ in range(100):
        kernel(0.001), gpu.drain()
    assert gpu.events_made == 4
    for _ in range(device_time.MAX_UNREAD + 7):
        kernel(0.001)
    gpu.drain()
    assert on_device(captured)["kernel"][0] == 100 + device_time.MAX_UNREAD
    assert captured.metric("rankscope.dropped").value == 7


def test_cuda_is_left_alone_unless_it_is_in_use_and_may_be_asked(gpu, captured, kernel, caplog):
    kernel(0.01)
    gpu.start()
    prof(gpu.launch)(0.01)
    with gpu.capture():
        kernel(0.01)
    assert gpu.events_made == 0
    kernel(0.01)
    gpu.fail()
    assert kernel(0.01) == pytest.approx(0.05)
    gpu.drain()
    assert on_device(captured) == {} and not caplog.records


def test_with_telemetry_off_no_event_is_made(gpu, kernel):
    rankscope.configure("null")
    gpu.start()
    kernel(0.01)
    assert gpu.events_made == 0


def test_a_function_that_is_suspended_is_refused():
    def generator():
        yield

    with pytest.raises(TypeError, match="device=True takes a plain function"):
        prof(generator, device=True)
