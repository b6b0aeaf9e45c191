"""The real sampling process and bindings over a stand-in for the driver, and the GPU's detector."""

import sys
from types import SimpleNamespace

import psutil
import pytest

from rankscope._base import names
from rankscope._diagnosis.verdict import decide, diagnose
from rankscope._model import codec
from rankscope._model.codec import replace
from rankscope._model.evidence import Rank
from rankscope._model.parts import Parts
from rankscope._model.parts.gpu import Gpu, GpuReading
from rankscope._supervisor.gpus.monitor import GpuHistory, GpuMonitor
from support import until
from support.fake_nvml import FakeNvml
from support.simulated import Recorder, ended, evidence, rank


def stopped_clock():
    clock = SimpleNamespace(now=100.0)
    clock.monotonic = clock.time = lambda: clock.now
    return clock


@pytest.fixture
def samplers():
    before = set(psutil.Process().children())
    return lambda: set(psutil.Process().children()) - before


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Rank 0 has NVML's third GPU, and rank 1 its first."""
    driver, clock = FakeNvml(tmp_path, ["GPU-b", "MIG-c", "GPU-a"]), stopped_clock()
    monkeypatch.setattr(sys, "path", ["", str(tmp_path), *sys.path])
    gpus = GpuMonitor(0, clock)

    def part(number):
        gpus.listen()
        worker = Rank(number, "host", parts=Parts([Gpu("abcd"[number])]))
        return codec.to_plain(gpus.complete(worker).part(Gpu))

    yield SimpleNamespace(driver=driver, gpus=gpus, clock=clock, part=part)
    gpus.close()


def test_nothing_is_started_until_a_worker_names_a_gpu(node, samplers):
    assert node.gpus.complete(Rank(0, "host")).parts == Parts()
    node.gpus.finish(has_failed=True)
    assert not samplers()


def test_with_no_driver_nothing_is_said(captured, samplers, capfd, caplog, tmp_path, monkeypatch):
    FakeNvml(tmp_path, [])
    shim = tmp_path / "pynvml.py"  # The real bindings fail to load the library, on any machine.
    shim.write_text(shim.read_text() + "nvmlLib, CDLL = None, lambda name: open('/no/' + name)\n")
    monkeypatch.setattr(sys, "path", ["", str(tmp_path), *sys.path])
    gpus, worker = (
        GpuMonitor(0, clock := stopped_clock()),
        Rank(0, "h", parts=Parts([Gpu("a")])),
    )
    gpus.complete(worker)
    until(lambda: gpus.listen() or not samplers())
    clock.now += 100
    assert gpus.complete(worker) == worker
    assert not (captured.metrics or captured.logs or caplog.text or any(capfd.readouterr()))


def test_readings_reach_their_ranks_by_uuid_and_an_unsupported_one_is_left_out(node, captured):
    node.driver.set(0, PowerUsage="NOT_SUPPORTED", Temperature=71)
    node.driver.set(1, UtilizationRates="NOT_SUPPORTED", xids="NOT_SUPPORTED")
    until(lambda: sum("index" in node.part(number) for number in range(4)) == 3)
    assert node.part(0) == {"uuid": "a", "index": 2, "clock_hz": 1.98e9}
    assert node.part(3) == {"uuid": "d"}

    def shown(number):
        own = [m for m in captured.metrics if m.attributes[names.RANK] == number]
        return {m.name: (m.value, m.unit) for m in own}

    assert shown(0) == {
        "hw.gpu.utilization": (0.87, "1"),
        "hw.gpu.memory.usage": (2**34, "By"),
        "hw.gpu.memory.limit": (2**36, "By"),
        "hw.gpu.memory.utilization": (0.25, "1"),
        "hw.power": (312.5, "W"),
        "hw.temperature": (64, "Cel"),
        "hw.errors": (0, "{error}"),
        "rankscope.gpu.clock": (1.98e9, "Hz"),
        "rankscope.gpu.throttled": (0, ""),
    }
    assert shown(0).keys() - shown(1).keys() == {"hw.power"}
    assert shown(0).keys() - shown(2).keys() == {"hw.gpu.utilization"}
    hot = captured.metric("hw.temperature", {"job.rank": 1})
    assert (hot.value, hot.attributes["hw.id"], hot.attributes["hw.type"]) == (71, "GPU-b", "gpu")
    assert captured.metric("hw.temperature", {"job.rank": 2}).attributes["hw.id"] == "MIG-c"


def test_new_errors_are_heard_and_a_repeated_xid_is_told_once(node, captured):
    until(lambda: sum("index" in node.part(number) for number in range(2)) == 2)
    node.driver.set(2, EccErrors=[5, 3], xids=[48] * 50 + [63])
    node.driver.set(0, all="GPU_IS_LOST")
    until(lambda: len(node.part(0).get("xids", ())) == 2)
    until(lambda: node.part(1).get("lost") and node.part(0).get("ecc_errors"))
    assert node.part(0)["ecc_errors"] == 1 and "lost" not in node.part(0)
    assert captured.metric("hw.errors", {"job.rank": 0, "error.type": "uncorrected"}).value == 1
    told = [(e.event_name, e.attributes["error.type"]) for e in captured.events]
    assert told == [("rankscope.gpu.xid", "xid_48"), ("rankscope.gpu.xid", "xid_63")]


def test_a_query_that_hangs_holds_up_nothing(node, samplers):
    node.driver.set(2, PowerUsage="hang")
    until(lambda: node.part(0) and "index" in node.part(1))
    node.clock.now += 31
    assert node.part(0)["unresponsive"]
    node.gpus.finish(has_failed=True)
    until(lambda: not samplers())


def test_a_sampler_that_is_killed_accuses_no_gpu(node, samplers):
    until(lambda: "index" in node.part(0))
    samplers().pop().kill()
    until(lambda: node.gpus.listen() or not samplers())
    node.clock.now += 100
    assert "unresponsive" not in node.part(0)


def test_a_throttle_counts_only_if_it_held_for_most_of_the_last_half_minute():
    gpu = GpuHistory("a", 0, clock := stopped_clock())

    def after(readings, bits):
        for _ in range(readings):
            clock.now += 2
            gpu.hear(GpuReading("a", clock_events=bits), in_use=True)
        return gpu.part().throttled

    assert after(1, 0x4) == []
    assert after(15, 0x1) == [] == after(4, 0x48)
    assert after(8, 0x4C) == ["thermal"]
    assert after(8, 0x4) == ["power cap"]


def with_gpu(worker, **state):
    return replace(worker, parts=worker.parts.updated(Gpu("a", 3, **state)))


def all_waiting(*states):
    def recorder():
        return Recorder({"0": list(range(len(states)))}).train().call(stage="queued")

    ranks = [with_gpu(rank(n, recorder()), **state) for n, state in enumerate(states)]
    return evidence(ranks, at=10_000.0)


def test_a_hang_that_every_rank_has_entered_is_put_down_to_the_gpu_that_failed():
    cause, error = diagnose(all_waiting({}, {"xids": [(79, 9_501.0)], "lost": True}, {}))
    assert (cause.kind, cause.ranks, cause.category) == ("hang", [1], "hardware")
    assert cause.is_stall and not cause.certain and cause.summary.endswith(error.summary)
    assert error.summary == (
        "GPU 3 of rank 1 on host node0 reported Xid 79 (fallen off the bus), "
        "and can no longer be reached"
    )


@pytest.mark.parametrize(
    "states",
    [
        [{}, {"xids": [(94, 5_000.0)]}, {}],
        [{}, {"xids": [(63, 9_501.0), (45, 9_501.0), (999, 9_501.0)]}, {}],
        [{"xids": [(74, 9_501.0)]}, {"xids": [(74, 9_501.0)]}, {}],
        [{}, {"unresponsive": True}, {}],
    ],
    ids=["survived", "harmless", "several", "driver"],
)
def test_a_hang_is_not_blamed_on_a_gpu_without_good_reason(states):
    assert not diagnose(all_waiting(*states))[0].ranks


@pytest.mark.parametrize(
    ("error", "message", "xid", "category", "is_told"),
    [
        ("RuntimeError", "CUDA error: unspecified launch failure", 48, "hardware", True),
        ("RuntimeError", "CUDA error: unspecified launch failure", 13, "code", True),
        ("RuntimeError", "CUDA error: an illegal memory access", 95, "hardware", True),
        ("KeyError", "label", 94, "code", False),
    ],
)
def test_an_xid_says_whose_fault_a_crash_was(error, message, xid, category, is_told):
    failed = with_gpu(ended(1, "failed", error=error, message=message), xids=[(xid, 99.0)])
    torn_down = with_gpu(ended(0, "stopped"), xids=[(43, 99.5)])
    verdict = decide(evidence([torn_down, failed], at=100.0, final=True))
    cause, told = verdict.findings
    assert (verdict.culprit.rank, cause.certain, cause.category) == (1, True, category)
    assert (told.summary in verdict.summary) == is_told


def test_a_job_that_outlives_a_gpu_error_has_succeeded():
    ranks = [
        with_gpu(ended(0, "finished", 0), ecc_errors=2, ecc_error_at=99.0),
        with_gpu(ended(1, "finished", 0), xids=[(31, 99.0)]),
    ]
    verdict = decide(evidence(ranks, at=100.0, final=True))
    assert (verdict.status, verdict.culprit) == ("succeeded", None)
    assert [(f.severity, f.ranks) for f in verdict.findings] == [("warning", [0])]


@pytest.mark.parametrize(
    ("xids", "advice"),
    [
        ([94], "needs no reset"),
        ([109], "reset that GPU"),
        ([94, 140], "reset that GPU"),
        ([149], "nvidia-smi nvlink"),
        ([154], "Recovery Action"),
        ([119, 79], "reboot"),
    ],
)
def test_the_advice_is_the_gravest_action_that_the_xids_call_for(xids, advice):
    cause, _ = diagnose(all_waiting({}, {"xids": [(xid, 9_501.0) for xid in xids]}, {}))
    assert (cause.ranks, cause.category) == ([1], "hardware") and advice in cause.advice
