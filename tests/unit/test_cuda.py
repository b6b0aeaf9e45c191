"""Events and the GPU probe, on a stand-in for CUDA. None of this needs, or proves, a GPU."""

import ast
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rankscope._base.interpreter import patching
from rankscope._instruments import accelerator
from rankscope._instruments.device_events import EventPool
from rankscope._probes.gpu import GpuProbe
from rankscope._probes.probe import Moment
from support import ROOT
from support.fake_cuda import FakeCuda, Violation


@pytest.fixture
def gpu():
    with FakeCuda(devices=2) as fake:
        yield fake


def on_thread(function, *arguments, name="job"):
    with ThreadPoolExecutor(1, name) as pool:
        return pool.submit(function, *arguments).result()


def device_names(tree):
    """The names in a module's code by which it could reach a device."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and re.search(r"^(is|_)?_?cuda|^CUDA", node.attr):
            yield node.attr
        elif isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom | ast.Constant):
            code = ast.unparse(node).strip("'")
            if re.match(r"((import|from) )?torch(\.| import .*)(cuda|accelerator)|is_cuda$", code):
                yield code


@pytest.mark.parametrize(
    "code",
    [
        "torch.cuda.synchronize()",
        "torch.accelerator.current_stream()",
        "from torch import cuda",
        "import torch.cuda",
        "sys.modules['torch.cuda']",
        "loss.is_cuda",
        "getattr(loss, 'is_cuda')",
        "torch._C._cuda_getDevice()",
    ],
)
def test_a_way_past_the_accelerator_module_is_found(code):
    assert list(device_names(ast.parse(code)))


def test_only_the_accelerator_module_names_a_device():
    files = (ROOT / "src").rglob("*.py")
    found = [file.name for file in files if any(device_names(ast.parse(file.read_text())))]
    assert found == ["accelerator.py"]


def test_the_accelerator_module_does_not_start_torchs_own_backend():
    assert accelerator._backend() is torch.cuda
    assert EventPool().record() is None and not accelerator.is_capturing()
    assert not torch.cuda.is_initialized()


def test_the_stand_in_objects_to_what_would_harm_a_job(gpu):
    def objects(action):
        with pytest.raises(Violation):
            action()
        gpu.violations.clear()

    objects(gpu.backend.current_stream)
    gpu.start()
    event, value = gpu.backend.Event(), gpu.tensor(1.0) * 2
    event.record()
    for action in (gpu.backend.synchronize, event.synchronize, value.item, lambda: float(value)):
        objects(action)
    objects(lambda: torch.empty(()).copy_(value, non_blocking=True))
    objects(lambda: gpu.backend.Event().record(gpu.backend.current_stream(1)))
    objects(lambda: on_thread(event.query, name="rankscope-monitor"))
    with gpu.capture():
        objects(lambda: on_thread(event.query))


def test_events_give_the_device_time_once_it_has_passed_them(gpu):
    pool = EventPool()
    assert pool.record() is None and not accelerator.is_capturing()
    gpu.start()
    start = pool.record()
    gpu.launch(0.25)
    end = pool.record()
    gpu.advance(0.2)
    assert pool.is_done(start) and not pool.is_done(end) and pool.elapsed(start, end) is None
    gpu.advance(0.1)
    assert pool.elapsed(start, end) == 0.25


def test_the_pool_is_bounded_for_each_device_and_reuses_its_events(gpu):
    pool = EventPool(2)
    gpu.start(0)
    first, _, third = (pool.record() for _ in range(3))
    assert third is None
    gpu.start(1)
    other = pool.record()
    assert other.device == 1 and pool.elapsed(first, other) is None
    pool.release(first, third)
    assert pool.record() and pool.record() is None and pool.record(0)
    assert gpu.events_made == 4


def test_no_context_is_made_on_a_current_device_that_the_job_does_not_use(gpu):
    gpu.start(1, select=False)
    assert EventPool().record() is None
    accelerator.usage.device = 1
    assert EventPool().record().device == 1


def test_no_thread_touches_an_event_during_a_capture(gpu):
    pool = EventPool()
    gpu.start()
    event = pool.record()

    def use():
        return pool.record(), pool.is_done(event), pool.elapsed(event, event)

    with gpu.capture():
        assert use() == on_thread(use) == (None, False, None)
    assert use()[1:] == (True, 0)


def test_a_fault_on_the_device_is_left_for_the_job_to_find(gpu):
    pool = EventPool()
    gpu.start()
    event = pool.record()
    gpu.fail()
    assert (pool.record(), pool.is_done(event), pool.elapsed(event, event)) == (None, False, None)


def test_a_fork_leaves_cuda_alone(gpu):
    pool = EventPool()
    gpu.start()
    event = pool.record()
    if not (child := os.fork()):
        quiet = False
        try:
            quiet = pool.record() is None and not pool.is_done(event)
        finally:
            os._exit(not quiet)
    assert os.waitpid(child, 0)[1] == 0


def test_the_probe_names_a_device_only_once_it_knows_which(gpu, monkeypatch):
    monkeypatch.setattr(patching, "_patched", set())
    monkeypatch.setattr(torch.cuda, "set_device", torch.cuda.set_device)
    probe = GpuProbe()

    def read():
        return on_thread(probe.read, Moment(0), name="rankscope-monitor")

    assert read() is None
    gpu.start(0)
    assert read() is None
    torch.cuda.set_device(1)
    assert read().uuid == str(gpu.uuids[1])
    accelerator.usage.device = 0
    assert read().uuid == str(gpu.uuids[0])
