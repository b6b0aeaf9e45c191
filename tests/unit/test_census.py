"""Finding what grows, in this process, between the steps of real leaks."""

import gc
import weakref

import pytest
import torch

from rankscope._probes.memory.census import Look
from support import leaky_job, quick_among
from support.fake_cuda import FakeCuda

MB = 2**20


class Looked(leaky_job.Trainer):
    def __init__(self):
        super().__init__(steps=11, pause_s=0)
        self.look, self.census = Look(1, 0, in_loader=False), None

    def step(self, inputs=None):
        loss = super().step(inputs)
        if len(self.losses) > 5 and not self.census:
            self.census = self.look.advance()
        return loss


def census_of(job):
    job(trainer := Looked())
    return trainer.census


LEAKS = {
    "outputs": ("tensors", [768, 1024], "results"),
    "summed_loss": ("graphs", [], "running"),
    "metric_state": ("tensors", [2**18], "precision.target"),
    "hooks": ("tensors", [768, 1024], "Tanh._forward_hooks"),
    "graphs_in_list": ("graphs", [], "scores"),
    "views": ("tensors", [1024], "firsts['cls']"),
    "arrays_by_key": ("arrays", [None, 1024], "seen"),
    "records": ("objects", None, "outbox.queue"),
    "linked": ("tensors", [768, 1024], ""),
}


@pytest.mark.parametrize("name", quick_among(LEAKS, *list(LEAKS)[:2], *list(LEAKS)[3:]))
def test_each_leak_is_told_apart_with_its_holder_its_line_and_its_rate(name):
    census = census_of(leaky_job.KINDS[name])
    [holder] = census.holders
    assert (holder.kind, holder.shape, holder.name) == LEAKS[name]
    assert holder.bytes / census.steps == pytest.approx(3 * MB, rel=0.15)
    assert holder.location == (leaky_job.line_of(name) if holder.name else "")


def test_a_tensor_that_is_concatenated_to_is_named():
    [holder] = census_of(leaky_job.concatenated).holders
    assert (holder.name, holder.count) == ("predictions", 0)
    assert holder.location == leaky_job.line_of("concatenated")


def test_a_functions_cache_is_named():
    dataset = leaky_job.Cached(11)
    [holder] = census_of(lambda trainer: trainer.fit(dataset, workers=0)).holders
    dataset.decode.cache_clear()
    assert (holder.name, holder.room_bytes) == ("lru_cache(Cached.decode)", None)


def test_a_bounded_container_gives_its_room():
    [holder] = census_of(leaky_job.replay_buffer).holders
    assert holder.room_bytes == pytest.approx(102 * 3 * MB, rel=0.02)


def test_items_that_share_something_large_are_not_charged_for_it():
    def job(trainer):
        table, rows = torch.ones(10 * MB), []
        for step, _ in enumerate(trainer):
            rows.append((table, table[step], trainer.model))

    assert sum(holder.bytes for holder in census_of(job).holders) < MB


def test_tensors_on_the_device_are_apart_from_those_on_the_host_and_are_never_read():
    def job(trainer):
        there, here = [], []
        for _ in trainer:
            there.append(gpu.tensor(torch.ones(MB))), here.append(torch.ones(2 * MB))

    with FakeCuda() as gpu:
        gpu.start()
        holders = census_of(job).holders
    assert [(each.name, each.on_device) for each in holders] == [("here", False), ("there", True)]


def test_nothing_lives_longer_for_a_census_even_with_the_collector_off():
    def job(trainer):
        kept = []
        for _ in range(trainer.steps):
            batch = [torch.ones(8, 16)] * 3
            kept.append(torch.ones(MB)), trainer.step(batch[0])
            alive = weakref.ref(batch[0])
            del batch
            survivors.append(alive())  # An `assert` would make pytest call `locals` here.

    survivors = []
    gc.disable()
    try:
        assert census_of(job).holders[0].name == "kept"
    finally:
        gc.enable()
    assert set(survivors) == {None}


def test_a_census_runs_none_of_the_jobs_code():
    called = []

    def note(*args, **kwargs):
        called.append(args[1:])

    class Touchy(list):
        __len__ = __iter__ = __reversed__ = __sizeof__ = __getattr__ = __eq__ = __repr__ = note
        __class__ = property(note)

    def job(trainer):
        kept, hooks = Touchy(), torch.autograd.graph.saved_tensors_hooks(lambda t: (t,), note)
        for _ in trainer:
            with hooks:
                kept.append(Touchy([trainer.model(torch.ones(1, 16)), torch.eye(2).to_sparse()]))

    assert census_of(job).holders and called == []
