"""What the ranks of a data-parallel job of any size report about how they train."""

from rankscope._model.evidence import Rank
from rankscope._model.parts import Parts
from rankscope._model.parts.data import DataSample, DataSamples
from rankscope._model.parts.environment import Environment
from rankscope._model.parts.progress import StepCount
from rankscope._model.parts.replicas import Check, PeerGroup, Replicas, ReplicaSet
from rankscope._model.parts.spikes import Spikes

NAMES = [f"`layers.{each}.weight`" for each in range(16)]


def checks(differs_from=None, until=10**9, places=(3,), by=1, rates=(0.01,), every=32):
    """Eight checks of one share. Those in the range of steps have other sums at `places`."""
    found, before = [], (-1, 0)
    for step in range(0, 8 * every, every):
        is_off = differs_from is not None and differs_from <= step < until
        sums = "".join(f"{step + at + by * (is_off and at in places):04x}" for at in range(16))
        found.append(Check(step, step + 5, 77, step, sums, rates, *before))
        before = step, int(sums, 16) % (2**31 - 1)
    return found


def environment(number, size, **changes):
    usual = {
        "versions": {"python": "3.11.7", "torch": "2.13.0", "cuda": "13.0", "driver": "580.65"},
        "variables": {"NCCL_ALGO": "Ring", "NCCL_IB_HCA": f"mlx5_{number % 8}"},
        "arguments": {"--lr": "0.01", "--local-rank": str(number % 8)},
        "files": {f"module{each}.py": f"{each:08x}" for each in range(20)},
        "optimizer": {"optimizer": "AdamW", "optimizer.lr": "0.01"},
    }
    fields = {name: usual[name] | changes.pop(name, {}) for name in usual}
    known = {"script": "train.py", "group": PeerGroup(1, size)} | changes
    return Environment(True, places=[number, number % 8, number // 8], **fields | known)


def replica(number, size, *parts, found=None, **of_set):
    """A healthy rank, except in what is given."""
    group, names = PeerGroup(1, size), {} if number else {77: NAMES}
    of_set = {"model": 0, "coverage": "wrapped", "group": group} | of_set
    usual = [
        StepCount(250),
        Replicas([ReplicaSet(checks=found or checks(), names=names, **of_set)]),
        DataSamples(group, [DataSample(step, *[number + 1] * 3) for step in (32, 128)]),
        environment(number, size),
        Spikes(249),
    ]
    return Rank(number, f"node{number // 8}", has_begun=True, parts=Parts([*usual, *parts]))
