"""Checksums, their schedule, and the judging of losses, on real tensors and seeded curves."""

import math
import random
import shlex
from collections import OrderedDict, UserDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rankscope._instruments.readback import readback
from rankscope._probes.correctness import checksums, replica_sets
from rankscope._probes.correctness.data import hash_leaves
from rankscope._probes.correctness.environment import options_in
from rankscope._probes.correctness.gradients import GradientWatch
from rankscope._probes.correctness.replicas import next_check
from rankscope._probes.correctness.spikes import SpikeProbe
from rankscope._probes.correctness.trace_nan import NanTracer
from rankscope._probes.probe import Moment
from rankscope._probes.timing import tracker
from support.fake_cuda import FakeCuda


def checksum(tensor):
    return checksums.shortened(checksums.exact(tensor, 0, tensor.numel()).item())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_every_flipped_bit_changes_the_checksum(dtype, layout):
    weights = torch.randn(4, 3, 5, 5, generator=torch.Generator().manual_seed(0))
    weights = weights.to(dtype, memory_format=layout)
    before, width = checksum(weights), 8 * weights.element_size()
    for bit in range(width):
        flipped = weights.clone()
        mask = 1 << bit if bit < width - 1 else -(1 << bit)
        flipped.view(getattr(torch, f"int{width}"))[1, 2, 3, 4] ^= mask
        assert checksum(flipped) != before, bit


@given(st.lists(st.integers(0, 30_000_000), min_size=1, max_size=40))
def test_the_shares_hold_each_element_once(sizes):
    parameters = [torch.empty(size, device="meta") for size in sizes]
    reached = dict.fromkeys(map(id, parameters), 0)
    for share in replica_sets.shares(parameters):
        for parameter, start, length in share.slices:
            assert start == reached[id(parameter)] and length > 0
            reached[id(parameter)] += length
    assert list(reached.values()) == sizes


def schedule(step_s, cost_s, until=20_000):
    updates = [0]
    while (update := next_check(updates[-1], step_s, cost_s)) < until:
        updates.append(update)
    return updates


@given(*[st.floats(1e-4, 30), st.floats(1e-5, 0.05)] * 2)
def test_ranks_with_other_timings_still_check_at_the_same_updates(step, cost, step2, cost2):
    rarer, denser = sorted((schedule(step, cost), schedule(step2, cost2)), key=len)
    assert {0, 1, 2, 3, 4, 6, 8, 12, 16} <= set(rarer) <= set(denser)


def test_costly_checks_are_rarer():
    late = [each for each in schedule(0.02, 0.003) if each > 4096]
    assert len(late) * 0.003 / ((20_000 - 4096) * 0.02) <= 0.0003


def hashes(batch):
    found = []
    hash_leaves(batch, found.extend)
    return found


@dataclass
class Sample:
    pixels: object


@pytest.mark.parametrize(
    "pack",
    [
        lambda rows: (rows.bfloat16(), None),
        lambda rows: [{"ids": rows.long()}],
        lambda rows: UserDict(mask=rows > 5),
        lambda rows: namedtuple("Pair", "x y")(rows.T, 1),
        lambda rows: Sample(rows.numpy()),
        lambda rows: [f"text {row}" for row in rows.tolist()],
    ],
)
def test_a_batch_of_any_usual_structure_has_a_hash_that_depends_on_its_order(pack):
    rows = torch.arange(12.0).view(4, 3)
    assert hashes(pack(rows)) == hashes(pack(rows.clone())) != hashes(pack(rows.flip(0)))


def test_hashing_draws_no_random_number_and_skips_what_it_cannot_read():
    state = torch.get_rng_state()
    odd = [torch.eye(3).to_sparse(), torch.empty(0), torch.empty(2, device="meta"), np.zeros(0)]
    assert len(hashes([*odd, 7, torch.tensor(1.0), torch.ones(10**6)])) == 2
    assert torch.equal(state, torch.get_rng_state())


def test_on_a_device_hashes_arrive_later_and_none_is_taken_during_a_capture():
    found, rows = [], torch.arange(12.0)
    with FakeCuda() as gpu:
        gpu.start()
        gpu.launch(1.0)
        hash_leaves(gpu.tensor(rows), found.extend)
        checksums.read_all([checksums.exact(gpu.tensor(rows), 0, 12)], found.extend)
        with gpu.capture():
            hash_leaves(gpu.tensor(rows), found.extend)
        assert found == []
        gpu.drain()
        readback.collect()
    assert found == [*hashes(rows), checksums.exact(rows, 0, 12).item()]


def test_options_are_read_in_each_usual_spelling():
    words = shlex.split("config.yaml --lr 0.1 --betas 0.9 -0.5 --seed=3 model.depth=2 -v --amp")
    assert options_in(words) == {
        "argument 1": "config.yaml",
        "--lr": "0.1",
        "--betas": "0.9 -0.5",
        "--seed": "3",
        "model.depth": "2",
        "-v": "set",
        "--amp": "set",
    }


@given(st.lists(st.text("-=a1 ", max_size=5), max_size=6))
def test_any_command_line_can_be_read(words):
    assert bool(options_in(words)) == bool(words)


def spikes_in(losses, trial_at=None):
    probe = SpikeProbe()
    if trial_at:
        probe.on_trial(trial_at)
    probe.on_losses(list(enumerate(losses)))
    return probe.read(Moment(0)).spikes


def falling(seed, steps=3000):
    noise = random.Random(seed)
    return [(2.5 + 8 / (1 + step / 30)) * noise.gauss(1, 0.02) for step in range(steps)]


CURVES = {
    "falling": lambda step, r: (2.5 + 8 / (1 + step / 30)) * r.gauss(1, 0.02),
    "rising in its warm-up": lambda step, r: min(step + 1, 100) * r.gauss(1, 0.02),
    "heavy tails": lambda step, r: r.lognormvariate(0, 1),
    "rare hard samples": lambda step, r: 2.0 if r.random() < 0.01 else r.expovariate(100),
    "around zero": lambda step, r: r.gauss(0, 0.1),
    "through zero": lambda step, r: r.gauss(3 - step / 300, 0.05),
    "converged, with jitter": lambda step, r: 0.95**step + 1e-4 * (step % 700 > 690),
    "two losses in turn": lambda step, r: r.gauss(5 if step % 5 else 0.5, 0.05),
    "a growing loss scale": lambda step, r: 2.0 ** (12 + step // 500) * r.gauss(1, 0.02),
    "cycles": lambda step, r: r.gauss(2 + math.sin(step / 60), 0.05),
}


@pytest.mark.parametrize("name", CURVES)
def test_a_healthy_curve_has_no_lasting_spike(name):
    for seed in range(20):
        noise = random.Random(seed)
        found = spikes_in(CURVES[name](step, noise) for step in range(3000))
        assert [each for each in found if each.steps_high >= 3] == [], seed


@pytest.mark.parametrize("seed", range(5))
def test_a_spike_has_its_step_its_size_and_its_end(seed):
    losses = falling(seed)
    losses[1000:1040] = [loss * 1.5 for loss in losses[1000:1040]]
    [spike] = spikes_in(losses)
    assert (spike.step, spike.recovered_at, spike.steps_high) == (1000, 1040, 40)
    assert spike.peak / spike.level == pytest.approx(1.55, abs=0.1)


def test_a_loss_that_blows_up_over_many_steps_is_dated_near_its_start():
    losses = [loss * 1.05 ** max(step - 1000, 0) for step, loss in enumerate(falling(0, 1200))]
    [spike] = spikes_in(losses)
    assert 1000 <= spike.step <= 1005 and spike.recovered_at is None


def test_a_new_trial_is_no_spike():
    losses = falling(0, 500) + falling(1, 500)
    assert len(spikes_in(losses)) == 1 and spikes_in(losses, trial_at=500) == []


class Root(torch.nn.Module):
    def forward(self, inputs):
        return inputs.sqrt()


class Mask(torch.nn.Module):
    def forward(self, inputs):
        return inputs.masked_fill(torch.tensor([True, False]), -math.inf)


def network(*middle):
    layers = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), *middle)
    torch.nn.init.eye_(layers[0].weight)
    return layers


def test_the_watched_gradient_is_the_earliest_and_a_new_model_gets_its_own():
    seen = []
    steps = SimpleNamespace(count=0, progress=lambda: steps.count, call_at=lambda *_: None)
    watch = GradientWatch(steps, lambda step, value: seen.append((step, value < math.inf)))
    for first_step in (0, 6):
        model = network(Root(), torch.nn.Linear(2, 1))
        watch.on_trial(first_step)
        for steps.count in range(first_step, first_step + 6):
            loss = model(torch.tensor([1.0, float(steps.count % 6 != 3)])).sum()
            tracker.current.before_backward.tell([loss])
            loss.backward()
    assert seen == [(3, False), (4, True), (9, False), (10, True)]


@pytest.fixture
def tracer(monkeypatch):
    for name in ("pre_hooks", "hooks", "hooks_always_called"):
        monkeypatch.setattr(torch.nn.modules.module, f"_global_forward_{name}", OrderedDict())
    return NanTracer()


def traced(tracer, model, inputs, reduce=torch.sum):
    loss = reduce(model(torch.tensor(inputs)))
    tracer.on_loss(loss.item())
    tracer.on_backward([loss])
    loss.backward()
    source = tracer.forward or tracer.backward
    return source and (source.module, source.operation, source.input_was_bad)


def test_the_tracer_names_the_module_and_tells_its_own_nan_from_its_inputs(tracer):
    model = network(torch.nn.Sequential(Root()), Mask(), torch.nn.Softmax(0))
    assert traced(tracer, model, [1.0, 4.0]) is None
    assert traced(tracer, model, [1.0, -4.0]) == ("1.0", "", False)
    assert traced(tracer, model, [1.0, math.nan]) == ("0", "", True)
    assert traced(tracer, model, [1.0, 4.0], lambda each: each.log().sum()) == ("", "", False)
    assert traced(tracer, model, [0.0, 4.0]) == ("1.0", "SqrtBackward0", False)
