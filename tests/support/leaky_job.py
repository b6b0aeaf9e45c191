"""A job that leaks in the way its first argument names, or that only looks as if it did.

Each kind of leak follows a public report, whose address is in its docstring. The line that leaks
ends with the kind's name.
"""

import collections
import ctypes
import functools
import os
import queue
import sys
import time

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

MB = 2**20
KINDS = {}


def kind(function):
    KINDS[function.__name__] = function
    return function


def line_of(name):
    with open(__file__) as lines:
        [number] = (n for n, line in enumerate(lines, 1) if line.endswith(f"  # {name}\n"))
    return f"leaky_job.py:{number}"


class Trainer:
    """Each step takes 25 ms, so that a leak of 3 MB a step is one of 120 MB a second."""

    def __init__(self, steps, pause_s=0.025):
        self.model = nn.Sequential(nn.Linear(16, 1024), nn.Tanh(), nn.Linear(1024, 16))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
        self.steps, self.pause_s, self.losses = steps, pause_s, []

    def step(self, inputs=None):
        time.sleep(self.pause_s)
        self.optimizer.zero_grad()
        loss = self.model(torch.randn(8, 16) if inputs is None else inputs).square().mean()
        loss.backward()
        self.optimizer.step()
        self.losses.append(loss.item())  # It grows too, and is harmless.
        return loss

    def __iter__(self):
        return (self.step() for _ in range(self.steps))

    def fit(self, dataset, workers):
        for inputs in DataLoader(dataset, batch_size=None, num_workers=workers):
            self.step(inputs)


@kind
def outputs(trainer):
    """github.com/Lightning-AI/pytorch-lightning/issues/1510: each step's output is kept."""
    results = []
    for loss in trainer:
        results.append({"loss": loss.item(), "logits": torch.ones(768, 1024)})  # outputs


@kind
def summed_loss(trainer):
    """github.com/BatsResearch/labelmodels/issues/4: a sum of losses keeps their graphs."""
    running = 0
    for _ in trainer:
        held_out = trainer.model(torch.ones(768, 16)).square().mean()
        running += held_out  # summed_loss


@kind
def metric_state(trainer):
    """github.com/Lightning-AI/torchmetrics/issues/3294: a metric is never reset."""
    from torchmetrics.classification import BinaryAveragePrecision

    precision = BinaryAveragePrecision(validate_args=False)
    for _ in trainer:
        precision.update(torch.rand(2**18), torch.ones(2**18, dtype=torch.long))  # metric_state


@kind
def concatenated(trainer):
    """github.com/huggingface/transformers/issues/7158: predictions are concatenated."""
    predictions = torch.empty(0, 1024)
    for _ in trainer:
        predictions = torch.cat([predictions, torch.ones(4096, 1024)])  # concatenated
        if len(predictions) > 2**18:
            break


@kind
def hooks(trainer):
    """github.com/fffasttime/MRFI/pull/5: hooks are registered again, and never removed."""

    def hook_with(mask):
        return lambda module, inputs, output: None if mask is not None else output

    for _ in trainer:
        trainer.model[1].register_forward_hook(hook_with(torch.ones(768, 1024)))  # hooks


class Cached(Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    @functools.cache  # noqa: B019  # cached_in_worker
    def decode(self, index):
        return np.ones((768, 1024), np.float32)

    def __getitem__(self, index):
        return torch.tensor(self.decode(index)[:8, :16])


@kind
def cached_in_worker(trainer):
    """github.com/MoonshotAI/Kimi-Audio/issues/117: a dataset's cache has no bound."""
    trainer.fit(Cached(trainer.steps), workers=1)


class Texts(Dataset):
    def __init__(self, size):
        self.size, self.texts = size, [str(n).zfill(1024) for n in range(size * 3000)]

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.full(
            (8, 16), sum(map(len, self.texts[index * 3000 : (index + 1) * 3000])) / 10**7
        )


@kind
def copied_on_read(trainer):
    """github.com/pytorch/pytorch/issues/20433: workers copy a list of strings as they read it."""
    trainer.pause_s *= 3  # The first readings of a fork's pages may be ten seconds apart.
    trainer.fit(Texts(trainer.steps), workers=1)


@kind
def native(trainer):
    """github.com/pytorch/pytorch/issues/32037: a C library keeps something for each call."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    for _ in trainer:
        ctypes.memset(libc.malloc(3 * MB), 1, 3 * MB)


# More shapes of the same kinds


@kind
def graphs_in_list(trainer):
    scores = []
    for _ in trainer:
        scores.append(trainer.model(torch.ones(768, 16)).mean())  # graphs_in_list


@kind
def views(trainer):
    firsts = collections.defaultdict(list)
    for _ in trainer:
        firsts["cls"].append(torch.ones(768, 1024)[0])  # views


@kind
def arrays_by_key(trainer):
    seen = {}
    for step, _ in enumerate(trainer):
        seen[step] = np.ones((700 + step % 100, 1024), np.float32)  # arrays_by_key


@kind
def records(trainer):
    outbox = queue.Queue()
    for step, _ in enumerate(trainer):
        outbox.put({"step": step, "texts": [f"{n:3000}" for n in range(1000)]})  # records


@kind
def linked(trainer):
    state = None
    for _ in trainer:
        state = (state, torch.ones(768, 1024))


# Healthy jobs


@kind
def cache_levels_off(trainer):
    cache = {}
    for step, _ in enumerate(trainer):
        if (key := step % (trainer.steps * 2 // 3)) not in cache:
            cache[key] = torch.ones(768, 1024)


@kind
def replay_buffer(trainer):
    """It is still filling at the end, but has a bound."""
    buffer = collections.deque(maxlen=trainer.steps + 100)
    for _ in trainer:
        buffer.append(torch.ones(768, 1024))


@kind
def emptied_each_epoch(trainer):
    for _ in range(2):
        kept = []
        for _ in trainer:
            kept.append(np.ones(40 * MB if len(kept) % 10 == 0 else 1, np.uint8))


@kind
def steady(trainer):
    for step, _ in enumerate(trainer):
        torch.ones(step % 50, 2**18)


if __name__ == "__main__":
    KINDS[sys.argv[1]](Trainer(int(os.environ.get("STEPS", 400))))
