"""From stacks to hot spots, and from hot spots to the line that a finding names."""

import random
import sys
import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankscope._base.interpreter import frames
from rankscope._diagnosis import hotspots
from rankscope._model.parts.hotspots import CodeLine, SampledStack
from rankscope._probes.hotspots import folding, sampler
from rankscope._probes.hotspots.totals import RecentSamples, StackTotals
from support import run, until

SITE = "/env/lib/python3.11/site-packages"
CALL = (f"{SITE}/torch/nn/modules/module.py", "Module._call_impl", 1)


def folded(*outermost_first, **options):
    return [tuple(frame) for frame in folding.fold(outermost_first[::-1], **options)]


def stack(function, line=1, phase="other", activity="work", callers=()):
    return SampledStack((*callers, CodeLine(function, "train.py", line)), phase, activity)


def test_a_library_is_charged_to_the_line_that_called_it():
    assert folded(
        ("/job/train.py", "<module>", 9),
        (f"{SITE}/transformers/trainer.py", "Trainer.train", 5),
        ("/job/model.py", "Net.forward", 20),
        ("/job/model.py", "Net.forward.<locals>.<listcomp>", 21),
        CALL,
        (f"{SITE}/timm/vit.py", "Block.forward", 7),
        CALL,
        (f"{SITE}/timm/vit.py", "Attention.forward", 3),
        (f"{SITE}/torch/nn/functional.py", "softmax", 3),
    ) == [
        ("<module>", "job/train.py", 9),
        ("Net.forward", "job/model.py", 21),
        ("Block.forward", "timm/vit.py", 0),
        ("Attention.forward", "timm/vit.py", 0),
    ]


def test_a_job_that_is_an_installed_program_has_hot_spots_in_that_program():
    found = folded(("/env/bin/finetune", "<module>", 8), (f"{SITE}/tuner/loop.py", "fit", 4), CALL)
    assert found[-1] == ("fit", "tuner/loop.py", 4)


def test_a_function_keeps_its_name_after_a_graph_break():
    [frame] = folded(("/job/model.py", "torch_dynamo_resume_in_forward_at_12", 14))
    assert frame == ("forward", "job/model.py", 14)


def test_a_function_is_one_hot_spot_and_waits_are_none():
    seconds = {
        stack("tokenize", 4): 1.0,
        stack("tokenize", 5): 3.0,
        stack("<module>", 30): 2.0,
        stack("<module>", 31): 0.5,
        stack("<module>", 32, activity="peers"): 2.5,
        stack("log", 40, activity="device"): 1.0,
    }
    found = [(each.place, each.share) for each in hotspots.ranked(seconds, 0.01)]
    assert found == [("train.py:5 in tokenize", 0.4), ("train.py:30", 0.2), ("train.py:31", 0.05)]


def test_a_helper_adds_up_over_phases_and_a_call_of_a_trainer_does_not():
    library = (CodeLine("main", "train.py", 9), CodeLine("Trainer.train", "trainer.py", 0))
    seconds = {
        stack("helper", phase="data"): 2.5,
        stack("helper", phase="other"): 1.5,
        SampledStack(library, "forward", "work"): 2.5,
        SampledStack(library, "backward", "work"): 3.5,
    }
    assert [(s.function, s.phase, s.share, s.calls) for s in hotspots.ranked(seconds, 0.01)] == [
        ("helper", "data", 0.4, ""),
        ("main", "backward", 0.35, "Trainer.train"),
        ("main", "forward", 0.25, "Trainer.train"),
    ]


@settings(derandomize=True, max_examples=10, deadline=None)
@given(st.integers(0, 99), st.integers(1, 3000))
def test_totals_stay_bounded_and_keep_their_sum_and_a_function_with_countless_callers(seed, lines):
    draw, totals = random.Random(seed), StackTotals()
    for count in range(8000):
        caller = CodeLine("caller", "train.py", count + 1)
        rare = stack(f"f{draw.randrange(lines)}")
        totals.add(stack("hot", callers=[caller]) if count % 2 else rare, 0.25)
    profile = totals.profile(lambda frame: frame)
    assert len(totals.seconds) <= 1024 and len(profile.stacks) <= 220
    assert sum(each.seconds for each in profile.stacks) == 2000
    [hot] = (each for each in totals.hotspots().top if each.function == "hot")
    assert hot.share == 0.5


def sampled(shares, samples, draw):
    totals = StackTotals()
    for name in draw.choices(list(shares), shares.values(), k=samples):
        totals.add(stack(name, activity="peers" if name == "wait" else "work"), 0.1)
    return totals.hotspots()


def test_the_line_that_differs_is_named_and_not_the_costliest():
    draw = random.Random(0)
    late, peer = {"model": 0.7, "log": 0.3}, {"model": 0.7, "wait": 0.3}
    named = [
        hotspots.grown(sampled(late, 64, draw), 0.1, [sampled(peer, 64, draw)], 0.1, 0.03)
        for _ in range(200)
    ]
    assert sum(bool(each) for each in named) > 180
    assert {each.function for each in named if each} == {"log"}


def test_a_delay_that_is_spread_over_all_lines_is_blamed_on_none():
    draw, lines = random.Random(0), dict.fromkeys("abcdef", 1)
    peers = lines | {"wait": 1.5}
    named = [
        hotspots.grown(sampled(lines, 64, draw), 0.1, [sampled(peers, 64, draw)], 0.1, 0.02)
        for _ in range(500)
    ]
    assert sum(map(bool, named)) <= 25


def test_samples_from_slower_steps_never_become_the_baseline():
    recent = RecentSamples()
    for at in range(1000):
        recent.add(at, stack("usual" if at < 100 else "slow"), 1.0)
        now = recent.hotspots(100)
    assert [each.function for each in now.top] == ["slow"]
    assert [each.function for each in recent.earlier.hotspots().top] == ["usual"]


def holds_the_gil():
    until = time.thread_time() + 0.001
    while time.thread_time() < until:
        pass


@pytest.mark.slow
def test_python_code_between_two_releases_of_the_gil_is_seen(monkeypatch):
    """A plain sampling thread gets the GIL only in `sleep`, and so gives this code no share."""
    monkeypatch.setattr(sampler, "_QUICKEST_S", 0.01)
    thread, seen, usual = threading.get_ident(), [], sys.getswitchinterval()
    schedule = sampler.Schedule(time.monotonic(), 10**6)
    started = sampler.Sampler(lambda _: seen.append(frames.places(thread)[0][1]), schedule)
    intervals = set()
    while len(seen) < 300:
        holds_the_gil()
        time.sleep(0.001)
        intervals.add(sys.getswitchinterval())
    started.stop()
    assert seen.count("holds_the_gil") > 45 and intervals == {usual}
    until(lambda: sampler._get_interval() == usual)


def test_the_jobs_switch_interval_is_what_it_sees_and_what_a_fork_gets():
    code = """if True:
        import os, sys
        from rankscope._probes.hotspots import sampler
        sampler.Sampler(print, sampler.Schedule(0, 1)).stop()
        sys.setswitchinterval(0.02)
        sampler._shorten()
        assert sampler._get_interval() < 0.001 and sys.getswitchinterval() == 0.02
        if not os.fork():
            os._exit(sampler._get_interval() != 0.02)
        assert os.wait()[1] == 0
        sys.setswitchinterval(0.03)
        sampler._restore()
        assert sampler._get_interval() == 0.03
    """
    done = run([sys.executable, "-c", code], False)
    assert done.returncode == 0, done.stderr
