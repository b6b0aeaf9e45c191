"""The loss probe and its detector, on real tensors, with the ranks run one after another."""

import gc
import weakref
from math import inf, nan

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.amp import GradScaler

from rankscope import put_metric
from rankscope._diagnosis.detectors import nonfinite
from rankscope._instruments import accelerator, meter
from rankscope._model.codec import replace
from rankscope._model.evidence import Rank
from rankscope._model.parts import Parts
from rankscope._model.parts.progress import Numbering, StepCount, StepRange
from rankscope._probes.correctness.loss import LossProbe
from rankscope._probes.probe import Moment
from rankscope.testing import capture
from support.fake_cuda import FakeCuda
from support.simulated import ended, evidence, having, sent

FORWARD = "; it began in the forward pass"


class Trainer:
    def __init__(self):
        self.steps = 0
        self.probe = LossProbe(lambda: self.steps, lambda tensors: None)

    def backward(self, *roots):
        tensors = [torch.tensor(r) if type(r) is float else r for r in roots]
        self.probe.on_backward(tensors, self.steps)

    def step(self, *losses, **metrics):
        """A backward pass for each loss, the optimizer's step, and then the metrics."""
        for loss in losses:
            self.backward(loss)
        self.steps += 1
        for name, value in metrics.items():
            put_metric(name, value)

    def train(self, steps, loss=1.0, **metrics):
        for _ in range(steps):
            self.step(loss, **metrics)
        return self

    def scale(self):
        self.backward(GradScaler("cpu").scale(torch.tensor(1.0)))


@pytest.fixture(autouse=True)
def _unhook(monkeypatch):
    monkeypatch.setattr(GradScaler, "scale", GradScaler.scale)
    monkeypatch.setattr(meter, "listener", None)
    monkeypatch.setattr(
        "rankscope._probes.correctness.loss._SCALERS", {"torch.amp.grad_scaler": "GradScaler"}
    )


def ranks_of(*scripts, age_s=5.0):
    ranks = []
    for number, script in enumerate(scripts):
        with capture():
            script(trainer := Trainer())
            part = trainer.probe.read(Moment(0))
        for episode in part.episodes if part else ():
            episode.age_s = age_s
        ranks.append(Rank(number, "a", parts=sent(Parts([StepCount(trainer.steps), part]))))
    return ranks


def said(*scripts, final=False, **known):
    found = nonfinite.detect(evidence(ranks_of(*scripts, **known), final=final))
    return [(each.summary, list(each.ranks)) for each in found]


def always_said(*scripts):
    live = said(*scripts)
    assert live == said(*scripts, final=True)
    return live


def diverges(at, value=nan, steps=20):
    return lambda t: t.train(at).train(1, value).train(steps - at - 1, nan)


def test_the_rank_whose_loss_was_first_is_named():
    [finding] = nonfinite.detect(evidence(ranks_of(diverges(8), diverges(7, inf), diverges(8))))
    assert finding.summary == (
        "the loss became inf at step 7 on rank 1 on host a, and later on ranks 0, 2" + FORWARD
    )
    assert (finding.ranks, finding.certain, finding.details.step) == ([1], True, 7)


def test_all_ranks_at_once_names_none_and_nor_does_a_pipelines_last_stage():
    assert always_said(diverges(7), diverges(7)) == [
        ("the loss became nan at step 7 on every rank", [])
    ]
    [(_, ranks)] = always_said(lambda t: t.train(20, torch.ones(4)), diverges(7))
    assert ranks == []


def test_it_waits_for_a_rank_that_has_not_reached_the_step_but_not_for_ever():
    scripts = (diverges(8), lambda t: t.train(5))
    assert not said(*scripts) and not said(diverges(8), diverges(9), age_s=0.5)
    [finding] = nonfinite.detect(evidence(ranks_of(*scripts, age_s=31)))
    assert (finding.ranks, finding.certain) == ([0], False)


def test_a_bad_batch_among_accumulated_ones_is_found():
    def script(bad):
        def run(trainer):
            for step in range(9):
                trainer.step(
                    1.0 if step < 6 else nan,
                    nan if step >= 6 - bad else 1.0,
                    1.0 if step < 6 else nan,
                )

        return run

    [(summary, ranks)] = always_said(script(False), script(True))
    assert ranks == [1] and "at step 5" in summary


def test_a_batch_with_no_labels_is_told_of_and_hides_no_later_divergence():
    def script(trainer):
        empty = torch.nn.functional.cross_entropy(torch.ones(1, 2), torch.tensor([-100]))
        trainer.train(3).train(1, empty).train(7).train(9, nan)

    assert always_said(script, diverges(10)) == [
        ("the loss became nan at step 10 on rank 1 on host a, and later on rank 0" + FORWARD, [1]),
        (
            "the loss became nan at step 3 on rank 0 on host a"
            + FORWARD
            + "; it was finite again at step 4",
            [0],
        ),
    ]


def test_a_nan_in_the_last_step_or_just_before_a_crash_counts_at_the_end():
    last = (diverges(19), lambda t: t.train(20))
    assert not said(*last) and said(*last, final=True)[0][1] == [0]
    ranks = ranks_of(lambda t: t.train(5).backward(nan), lambda t: t.train(5).backward(1.0))
    assert not nonfinite.detect(evidence(ranks, final=True))
    ranks[0] = replace(ranks[0], exit=ended(0, "failed").exit)
    assert nonfinite.detect(evidence(ranks, final=True))[0].ranks == [0]


def skips_by_hand(trainer):
    for step in range(12):
        if step in (0, 5, 6):
            put_metric("loss", nan)
            trainer.backward(nan)
        put_metric("loss", 1.0)
        trainer.step(1.0)
    trainer.backward(nan)
    put_metric("loss", nan)


def overflows(trainer):
    for step in range(40):  # A fused optimizer is stepped even then.
        trainer.scale()
        trainer.step(grad_norm=1.0 if 16 <= step < 39 and step != 25 else (inf, nan)[step % 2])


def has_placeholders(trainer):
    trainer.train(50, best=inf, top=-inf, val=nan).train(5, best=2.0, top=-inf, val=1.0)


@pytest.mark.parametrize("script", [skips_by_hand, overflows, has_placeholders])
def test_what_is_routine_is_no_alarm_at_any_moment(script):
    def watched(trainer):
        backward = trainer.backward

        def look(*roots):
            backward(*roots)
            episodes = trainer.probe.read(Moment(0)).episodes
            assert "serious" not in [each.weight for each in episodes]

        trainer.backward = look
        script(trainer)

    assert always_said(watched) == []


def test_a_scaler_that_skips_for_ever_is_an_alarm():
    def script(value):
        def run(trainer):
            scaler = GradScaler("cpu")
            for index in range(20):
                loss = torch.tensor(1.0 if index < 4 else value)
                trainer.backward(scaler.scale(loss))
                trainer.steps += index < 4

        return run

    assert always_said(script(1.0), script(nan)) == [
        ("the loss became nan at step 4 on rank 1 on host a" + FORWARD, [1])
    ]


def test_so_is_a_gradient_norm_that_was_never_finite():
    def script(trainer):
        for _ in range(40):
            trainer.scale()
            put_metric("grad_norm", nan)

    assert "'grad_norm' became nan on rank 0" in always_said(script)[0][0]


def test_under_a_scaler_an_evaluation_that_stays_nan_is_an_alarm():
    def script(trainer):
        for value in (1.0, nan, nan):
            for _ in range(40):
                trainer.scale()
                trainer.step()
            put_metric("val", value)

    assert always_said(script) == [("metric 'val' became nan at step 79 on rank 0 on host a", [0])]


def test_a_metric_belongs_to_the_step_just_ended_and_names_a_rank_only_beside_a_peer():
    def bad(trainer):
        trainer.train(7, kl=1.0).train(5, kl=nan)

    assert always_said(lambda t: t.train(12, kl=1.0), bad) == [
        ("metric 'kl' became nan at step 7 on rank 1 on host a", [1])
    ]
    assert always_said(bad, lambda t: t.train(12, other=1.0))[0][1] == []


def test_a_ranks_own_loss_is_preferred_to_a_metric_that_was_reduced():
    def script(at):
        def run(trainer):
            for step in range(20):
                put_metric("mean_loss", nan if step >= 7 else 1.0)
                trainer.step(nan if step >= at else 1.0)

        return run

    [(summary, ranks)] = always_said(script(8), script(7))
    assert summary.startswith("the loss became nan at step 7") and ranks == [1]


def test_the_gauge_has_the_unscaled_loss_and_is_marked_while_stale(captured):
    trainer, scaler = Trainer(), GradScaler("cpu")

    def shown():
        stale = [m for m in captured.metrics if m.name == "rankscope.metric.stale" and m.value]
        return captured.metric("rankscope.loss").value, *(
            m.attributes["metric.value"] for m in stale
        )

    first, second = (scaler.scale(torch.tensor(value)) for value in (2.0, 3.0))
    halved = lambda value: scaler.scale(torch.tensor([value], dtype=torch.half)) / 2  # noqa: E731
    for root, expected in [
        (lambda: first, (2.0,)),
        (lambda: second, (3.0,)),
        (lambda: halved(4.0), (4.0,)),
        (lambda: halved(inf), (4.0, "inf")),
        (lambda: halved(nan), (4.0, "nan")),
        (lambda: halved(5.0), (5.0,)),
    ]:
        trainer.backward(root())
        assert shown() == expected


def test_only_a_root_with_one_real_value_is_read(captured):
    trainer, leaf = Trainer(), torch.ones((), requires_grad=True)
    edge = torch.autograd.graph.get_gradient_edge(leaf * 2)
    with FakeTensorMode():
        fake = torch.ones(())
        trainer.backward(leaf)
    for root in (edge, fake, torch.ones(2), torch.ones((), device="meta"), torch.tensor(1j)):
        trainer.backward(root)
    trainer.backward(leaf, leaf)
    assert not captured.metrics and trainer.probe.read(Moment(0)) is None


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("on_device", [False, True])
def test_the_graph_is_not_kept_alive(captured, scaled, on_device):
    with FakeCuda() as gpu:
        gpu.start()
        gpu.launch(1)
        trainer, scaler = Trainer(), GradScaler("cpu", enabled=scaled)
        leaf = torch.ones(2, requires_grad=True)
        loss = gpu.tensor(leaf.sum()) if on_device else leaf.sum()
        trainer.backward(scaler.scale(loss))
        scaler.scale(loss)
        alive = weakref.ref(leaf)
        del leaf, loss
        gc.collect(0)
        assert alive() is None
        gpu.drain()
        assert captured.metric("rankscope.loss").value == 2


def test_a_loss_on_a_gpu_keeps_its_step_though_it_is_read_later():
    def script(trainer):
        with FakeCuda(devices=2) as gpu:
            gpu.start(1, select=False)
            for step in range(20):
                gpu.launch(1)
                trainer.step(gpu.tensor(nan if step >= 7 else 1.0))
                gpu.advance(0.7)
            with gpu.capture():
                trainer.backward(gpu.tensor(1.0))
            assert accelerator.usage.device == 1 and trainer.probe.read(Moment(0)).step < 14
            gpu.drain()
            assert trainer.probe.read(Moment(0, ending=True)).step == 19

    assert always_said(script) == [("the loss became nan at step 7 on rank 0 on host a", [0])]


def with_bad_gradient(at, steps=20, loss_follows=True):
    """The rank's own gradient is NaN at one step, and everything is from the next step on."""

    def script(trainer):
        for step in range(steps):
            is_spoilt = loss_follows and step > 7
            trainer.backward(nan if is_spoilt else 1.0)
            trainer.probe.on_gradient(step, nan if is_spoilt or step in at else 1.0)
            trainer.steps += 1

    return script


def test_a_nan_that_began_in_one_ranks_gradient_is_traced_to_it():
    [(summary, ranks)] = always_said(with_bad_gradient([]), with_bad_gradient([7]))
    assert ranks == [1] and summary == (
        "the gradient became nan at step 7 on rank 1 on host a, and later on rank 0; "
        "it began in the backward pass, while the loss was finite"
    )


def test_an_earlier_gradient_that_was_skipped_is_not_the_origin():
    [(summary, ranks)] = always_said(with_bad_gradient([]), with_bad_gradient([4]))
    assert (summary, ranks) == ("the loss became nan at step 8 on every rank", [])


@pytest.mark.parametrize(("bad_steps", "named"), [(range(45, 50), []), (range(5, 50), [[1]])])
def test_gradients_that_are_skipped_count_only_if_that_goes_on(bad_steps, named):
    scripts = (with_bad_gradient(each, 50, loss_follows=False) for each in ([], bad_steps))
    assert [ranks for _, ranks in always_said(*scripts)] == named


def test_each_trial_has_its_own_nan_and_the_next_model_is_no_recovery():
    def script(trainer):
        for healthy in (5, 3):
            trainer.train(healthy).train(10, nan).backward(1.0)
            trainer.probe.on_trial(trainer.steps)
            trainer.steps += 1
        trainer.train(5)

    trials = (StepRange(first_count=count, trial=n) for n, count in enumerate((0, 15, 29)))
    numbered = having(ranks_of(script)[0], StepCount(35, Numbering(tuple(trials))))
    found = nonfinite.detect(evidence([numbered]))
    assert [(each.trial, each.step, each.last_step) for each in found] == [(0, 5, 14), (1, 4, 13)]
    assert not any("finite again" in each.summary for each in found)
