"""Ways to arrange a training. Each runs in a fork of its own, which prints its steps' numbers."""

import copy
import json
import os
import sys
import traceback

import torch
import torch._dynamo  # The first optimizer would import it again in each fork.
from torch import nn, optim

from rankscope import put_metric
from rankscope._probes.cuda_graphs import CudaGraphProbe
from rankscope._probes.probe import Moment
from rankscope._probes.timing.steps import StepProbe

SHAPES = {}


def shape(function):
    SHAPES[function.__name__] = function
    return function


def build(kind=optim.SGD, **options):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    return model, kind(model.parameters(), lr=0.01, **options)


def train(model, optimizer, steps, after=lambda step: None):
    for step in range(steps):
        optimizer.zero_grad()
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        after(step)


def earlier(steps, kind=optim.Adam):
    """The states that an earlier attempt would have left."""
    model, optimizer = build(kind)
    for each in model.parameters():
        moments = {"exp_avg": torch.zeros_like(each), "exp_avg_sq": torch.zeros_like(each)}
        optimizer.state[each] = {"step": torch.tensor(float(steps)), **moments}
    return optimizer.state_dict()


@shape
def sweep_in_a_function():
    for _ in range(3):
        train(*build(), 5)


@shape
def sweep_with_fused_optimizers():
    for _ in range(3):
        train(*build(optim.Adam, fused=True), 5)


@shape
def sweep_built_beforehand():
    for pair in [build(), build()]:
        train(*pair, 20)


@shape
def folds_that_reset_one_model():
    model, _ = build()
    start = copy.deepcopy(model.state_dict())
    for _ in range(2):
        model.load_state_dict(start)
        train(model, optim.Adam(model.parameters()), 5)


@shape
def sweep_of_gans():
    for _ in range(2):
        critic, generator = build(), build()
        for _ in range(5):
            train(*critic, 1)
            train(*generator, 1)


@shape
def new_optimizer_each_epoch():
    model, _ = build()
    for _ in range(3):
        train(model, optim.SGD(model.parameters()), 5)


@shape
def head_first_and_then_all():
    model, _ = build()
    train(model, optim.SGD(model[1].parameters()), 20)
    train(model, optim.SGD(model.parameters()), 40)


@shape
def critic_joins_late():
    actor, critic = build(), build()
    for step in range(40):
        train(*actor, 1)
        train(*critic, step >= 20)


@shape
def inner_loop_in_each_step():
    outer = build()
    for _ in range(20):
        train(*outer, 1)
        train(*build(), 3)


@shape
def probe_between_epochs():
    main = build()
    train(*main, 10)
    train(*build(), 40)
    train(*main, 10)


@shape
def optimizer_restored():
    model, optimizer = build(optim.Adam)
    optimizer.load_state_dict(earlier(80))
    train(model, optimizer, 5)


def scheduled(last_epoch, steps_a_call, calls):
    model, optimizer = build()
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    scheduler.load_state_dict(scheduler.state_dict() | {"last_epoch": last_epoch})
    for _ in range(10):
        train(model, optimizer, steps_a_call)
        for _ in range(calls):
            scheduler.step()


SHAPES["scheduler_restored"] = lambda: scheduled(80, 1, 1)
SHAPES["scheduler_stepped_for_each_process"] = lambda: scheduled(320, 1, 4)
SHAPES["scheduler_counts_epochs"] = lambda: scheduled(3, 5, 1)


@shape
def rolled_back():
    model, optimizer = build(optim.Adam)
    train(model, optimizer, 10)
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    train(model, optimizer, 10)
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    train(model, optimizer, 15)


@shape
def state_loaded_only_to_evaluate():
    model, optimizer = build(optim.Adam)
    train(model, optimizer, 10)
    build(optim.Adam)[1].load_state_dict(earlier(3))
    train(model, optimizer, 10)


def given(number):
    train(*build(), 12, lambda step: put_metric("x", 1.0, step=number(step)))


SHAPES["given_from_1000"] = lambda: given(lambda step: 1000 + step)
SHAPES["given_after_a_rollback"] = lambda: given(lambda step: 100 + step - 4 * (step >= 6))
SHAPES["given_tokens"] = lambda: given(lambda step: 4096 * (step + 1))
SHAPES["given_epochs"] = lambda: given(lambda step: 7 + step // 4)
SHAPES["given_within_each_epoch"] = lambda: given(lambda step: step % 4)


@shape
def saves_renames_and_rotates():
    model, optimizer = build()

    def save(step):
        torch.save(torch.ones(3), "samples.pt")
        if step % 5 == 4:
            torch.save({"model": model.state_dict()}, "draft")
            os.replace("draft", f"{step + 1}.pt")
            if step == 14:
                os.remove("5.pt")

    train(model, optimizer, 17, save)


@shape
def resumes_from_its_own_file():
    model, optimizer = build()
    with open("10.pt", "rb") as file:
        model.load_state_dict(torch.load(file)["model"])
    train(model, optimizer, 3)


@shape
def starts_from_a_strangers_file():
    model, optimizer = build()
    torch.save(model.state_dict(), "pretrained.pt")
    model.load_state_dict(torch.load("pretrained.pt"))
    train(model, optimizer, 3)


def describe(name):
    steps = StepProbe(CudaGraphProbe())
    steps.hook()
    steps.checkpoints.hook()
    SHAPES[name]()
    numbering, saved = steps.numbering, steps.checkpoints.read(Moment(0))
    return {
        "next": numbering.number(steps.count),
        "trials": sorted({each.trial for each in numbering.ranges}),
        "starts": [each.first_step for each in numbering.ranges],
        "source": numbering.ranges[-1].source,
        "saved": [(os.path.basename(e.path), e.count) for e in (saved.latest if saved else ())],
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in SHAPES:
        if not (pid := os.fork()):
            try:
                print(json.dumps({name: describe(name)}), flush=True)
            except BaseException:
                traceback.print_exc(file=sys.stdout)
            os._exit(0)
        os.waitpid(pid, 0)
