"""When growth is looked into and warned of, on simulated memory, and what a lack of it says."""

import random
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from rankscope._base import names
from rankscope._diagnosis.detectors import memory_growth
from rankscope._diagnosis.verdict import decide
from rankscope._model.evidence import Evidence, Exit, Rank
from rankscope._model.parts import Parts
from rankscope._model.parts.memory import Census, DeviceMemory, Holder, Inputs, MemorySample
from rankscope._model.parts.progress import StepCount
from rankscope._probes.memory.device import DeviceMemoryProbe
from rankscope._probes.memory.inputs import phase_of
from rankscope._probes.probe import Moment
from rankscope._supervisor.workers.memory import MemoryHistory
from support.fake_cuda import TOTAL_MEMORY, FakeCuda

MB, GB = 2**20, 2**30


def watched(megabytes, seconds, limit=32 * GB, holder=None, tail=()):
    """Follow a rank for a time. Each census is answered with `holder`, if there is one."""
    history, found, census = MemoryHistory(), [], None
    seen = SimpleNamespace(censuses=[], warned_at=None, used=0)
    for now in range(seconds):
        seen.used = int((1000 + megabytes(now)) * MB)
        history.add(now, seen.used, 0, is_training=True)
        history.note(now + 1, None, now)
        memory = history.growing(lambda: (limit, limit - seen.used, True))
        rank = Rank(0, "a", parts=Parts([memory, census]))
        if request := history.censuses.request(rank, now):
            seen.censuses.append(now)
            grown = int((megabytes(now) - megabytes(now - 1)) * MB)
            census = holder and Census(request.serial, False, False, 10, 1.0, grown, 0, [holder])
        rank.parts = rank.parts.updated(history.censuses.stand_in(rank, now))
        found = memory_growth.detect(Evidence([rank], 1, at=now, open_findings=_open(found)))
        seen.warned_at = seen.warned_at or (now if found else None)
    for now, size in enumerate(tail, seconds):
        history.add(now, size * MB, 0, is_training=True)
    rank = Rank(0, "a", parts=Parts([history.at_the_end(), census]))
    ended = Evidence([rank], 1, at=seconds, final=True, open_findings=_open(found))
    seen.findings = memory_growth.detect(ended)
    return seen


def _open(findings):
    for each in findings:
        each.detector = "memory_growth"
    return findings


def noisy(curve, megabytes):
    draw = random.Random(1)
    return lambda second: curve(second) + draw.uniform(0, megabytes)


@pytest.mark.parametrize(
    ("curve", "ends_at"),
    [
        (lambda second: 200 * second, 158),
        (lambda second: 10 * second, 3170),
        (noisy(lambda second: 20 * second, 2000), 1480),
        (lambda second: 1500 * (second // 100), 2100),
        (lambda second: second, 31_700),
    ],
    ids=["fast", "slow", "under activations", "once an epoch", "over nine hours"],
)
def test_a_leak_is_warned_of_with_half_of_the_time_still_left(curve, ends_at):
    assert watched(curve, ends_at // 2).warned_at


@pytest.mark.parametrize(
    "curve",
    [
        lambda second: 100 * min(second, 20),
        lambda second: 10 * min(second, 400),
        lambda second: 3000 * (1 - 0.95**second),
        lambda second: 100 * (second % 30),
        noisy(lambda second: 0, 3000),
        lambda second: 4000 * (second > 595),
    ],
    ids=[
        "a cache",
        "a slow cache",
        "ever more hits",
        "emptied each epoch",
        "activations",
        "a leap",
    ],
)
def test_memory_that_levels_off_raises_no_alarm(curve):
    seen = watched(curve, 599)
    assert (seen.warned_at, seen.findings) == (None, [])


@pytest.mark.parametrize(
    "curve", [lambda second: 0, lambda second: 20 * min(second, 20), lambda second: second / 100]
)
def test_a_job_whose_memory_hardly_grows_is_never_looked_into(curve):
    assert watched(curve, 600).censuses == []


KEPT = Holder("tensors", 80 * MB, 20, "float32", [1000, None], name="kept", location="t.py:9")


@pytest.mark.parametrize("tail", [(), [900] * 20], ids=["at once", "after freeing it"])
def test_growth_that_lasts_until_the_last_step_is_reported_with_what_grows(tail):
    seen = watched(lambda second: 80 * second, 15, holder=KEPT, tail=tail)
    [finding] = seen.findings
    assert seen.warned_at is None and len(seen.censuses) == 1 and finding.certain
    assert "float32 tensors of shape [1000, ?] in `kept`, filled at t.py:9" in finding.summary
    assert (finding.details.grows, finding.details.per_step_bytes) == ("tensors", 8 * MB)


def test_a_cache_that_has_only_just_filled_is_not_reported_at_the_end():
    assert watched(lambda second: 80 * min(second, 15), 20, holder=KEPT).findings == []


@pytest.mark.parametrize(("room", "warns"), [(4 * GB, False), (400 * GB, True)])
def test_a_container_with_a_bound_is_a_finding_only_if_the_bound_does_not_fit(room, warns):
    holder = Holder("tensors", 80 * MB, 20, room_bytes=room)
    assert bool(watched(lambda second: 80 * second, 30, holder=holder).findings) == warns


def test_a_small_list_is_not_blamed_for_a_leak_in_native_code():
    losses = Holder("objects", 400, 10, "float", name="losses")
    [finding] = watched(lambda second: 80 * second, 15, holder=losses).findings
    assert finding.details.grows == "native" and "losses" not in finding.summary + finding.advice


def test_a_census_that_finds_nothing_is_repeated_ever_more_rarely():
    asked = watched(lambda second: 10 * second, 2000).censuses
    assert 3 <= len(asked) <= 6 and asked[-1] - asked[-2] > 10 * (asked[1] - asked[0])


# The device


def test_the_allocator_is_exported_and_its_growth_found_with_no_call_that_waits(captured):
    due, now = [], [0.0]
    probe = DeviceMemoryProbe(SimpleNamespace(call_at_next=due.append), lambda: now[0])
    with FakeCuda(devices=2) as gpu:
        assert probe.read(Moment(0)) is None and not due  # The job has not started the device.
        gpu.start(1)
        for second in range(12):
            now[0], gpu.allocated, gpu.retries = second, second * GB, second // 4
            part = probe.read(Moment(0))
            due.pop()()
        with gpu.capture():
            now[0], gpu.allocated = 12, 0
            probe.read(Moment(0)), due.pop()()
    found = {each.name: each.value for each in captured.metrics}
    assert found[names.DEVICE_ALLOCATED] == found[names.DEVICE_PEAK] == 11 * GB
    assert (found[names.DEVICE_RETRIES], found[names.DEVICE_LIMIT]) == (2, TOTAL_MEMORY)
    [finding] = memory_growth.detect(Evidence([Rank(0, "a", parts=Parts([part]))], 1))
    assert finding.details.memory == "device" and "16.0 GiB in 6 s" in finding.summary


def test_a_small_leak_is_found_on_a_device_that_is_nearly_full():
    window = [MemorySample(second, 15 * GB + second * 20 * MB) for second in range(12)]
    part = DeviceMemory(window[-1].used, 16 * GB, 16 * GB - 200 * MB, 16 * GB, windows=[window])
    [finding] = memory_growth.detect(Evidence([Rank(0, "a", parts=Parts([part]))], 1))
    assert "16.0 GiB in 10 s" in finding.summary


# Out of memory


def ran_out(inputs, held=4 * GB):
    def rank(number, ending, *parts, **error):
        ended = Exit(number, "a", ending, 1, 0.0, **error)
        return Rank(number, "a", has_begun=True, exit=ended, parts=Parts([StepCount(50), *parts]))

    error = {"error_type": "OutOfMemoryError", "message": "CUDA out of memory."}
    usual = DeviceMemory(4 * GB, 0, 0, 16 * GB), Inputs([8, 500], [8, 512], [8, 600])
    ranks = [rank(0, "failed", DeviceMemory(held, 0, 0, 16 * GB), inputs, **error)]
    [finding] = decide(Evidence([*ranks, rank(1, "stopped", *usual)], 2, final=True)).findings
    return finding


def test_a_long_batch_is_set_beside_the_usual_one_and_that_of_its_peers():
    found = ran_out(Inputs([8, 4096], [8, 512], [8, 600], "backward"))
    assert "in the backward pass, with a batch of shape [8, 4096]" in found.summary
    assert "had not been growing" in found.summary and "unusually large" in found.advice
    facts = found.public_fields()["evidence"]
    assert (facts["usual_shape"], facts["peers_shape"]) == ("[8, 512]", "[8, 500]")


@pytest.mark.parametrize(
    "inputs",
    [
        Inputs([8, 512], [8, 512], [8, 512], "forward"),
        Inputs([8, 900], [8, 512], [8, 1000], "forward"),
        Inputs([8, 4096], [8, 512], [8, 600], "data"),
        None,
    ],
    ids=["usual", "it has had larger", "an earlier batch", "unknown"],
)
def test_a_batch_that_does_not_explain_it_is_not_blamed(inputs):
    assert "unusually large" not in ran_out(inputs).advice


def test_a_rank_that_holds_more_than_its_peers_between_steps_is_told_so():
    found = ran_out(None, held=12 * GB)
    assert "it held 12.0 GiB, and its peers 4,096 MiB" in found.summary and "keeps" in found.advice


class Fails(torch.nn.Module):
    def __init__(self, after):
        super().__init__()
        self.after, self.weight = after, torch.nn.Parameter(torch.ones(1))

    def forward(self, inputs):
        self.after -= 1
        assert self.after >= 0
        return (inputs * self.weight).sin().sum()


def _optimize(closure):
    torch.optim.SGD(Fails(0).parameters()).step(closure)


@pytest.mark.parametrize(
    ("run", "phase"),
    [
        (lambda: Fails(0)(1), "forward"),
        (lambda: checkpoint(Fails(1), torch.ones(1), use_reentrant=False).backward(), "backward"),
        (lambda: _optimize(lambda: Fails(0)(1)), "forward"),
        (lambda: _optimize(lambda: 1 / 0), "optimizer"),
        (lambda: next(iter(torch.utils.data.DataLoader([1], collate_fn=Fails(0)))), "data"),
        (lambda: 1 / 0, ""),
    ],
)
def test_the_phase_of_an_error_is_read_from_its_traceback(run, phase):
    with pytest.raises((AssertionError, ZeroDivisionError)) as raised:
        run()
    assert phase_of(raised.value) == phase
