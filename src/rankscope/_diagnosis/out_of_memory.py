"""A rank that ran out of memory, beside its own past and beside its peers."""

from math import prod
from statistics import median_low
from typing import NamedTuple

from rankscope._base.text import size
from rankscope._diagnosis.growth import up_to_peak
from rankscope._diagnosis.leaks import FIND_THE_LEAK, leak_of, shape_text
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.parts.memory import (
    DeviceMemory,
    Inputs,
    Memory,
    MemoryGrowth,
    OutOfMemory,
    Windows,
)

_PHASES = {
    "data": "while loading data",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer's step",
}
# A batch, or what a rank holds between steps, stands out if it is this many times the usual.
_LARGER = 1.25
_ENOUGH_STEPS, _SLIGHT = 10, 0.1


class Circumstances(NamedTuple):
    facts: OutOfMemory
    leak: str = ""
    """The growth that led to it."""
    words: str = ""
    advice: str = ""
    """Empty if these circumstances suggest none."""


def _leak(evidence: Evidence, failed: Rank, on_device: bool) -> tuple[str, str, float] | None:
    """The words, advice and rate of the rank's own growth, or on the host a neighbour's."""
    warned = {
        each.ranks[0]: known.bytes_per_s
        for each in evidence.open("memory_growth")
        if (known := each.details_as(MemoryGrowth)) and (known.memory == "device") == on_device
    }
    neighbours = [] if on_device else [r for r in evidence.ranks if r.host == failed.host]
    for rank in (failed, *neighbours):
        growth = up_to_peak(rank.part(DeviceMemory) if on_device else rank.part(Memory))
        if per_second := growth.per_second if growth else warned.get(rank.rank):
            leak = growth and leak_of(rank, growth)
            words = f"the {'GPU ' * on_device}memory of {rank.name} grew by "
            words += f"{size(60 * per_second)} a minute" + (f" ({leak.words})" if leak else "")
            return words, leak.advice if leak else FIND_THE_LEAK, per_second
    return None


def _held(rank: Rank, on_device: bool) -> int:
    if on_device:
        return device.allocated if (device := rank.part(DeviceMemory)) else 0
    return memory.peak if (memory := rank.part(Memory)) else 0


def _rise(windows: Windows) -> int:
    """Without each window's last samples, which may be from the failing step or after it."""
    return max((max(s.used for s in w[:-2] or w[:1]) - w[0].used for w in windows), default=0)


def _batch(own: Inputs, peers: list[int], facts: OutOfMemory) -> tuple[str, bool]:
    """The words on its batch, and whether that was unusually large."""
    if not own.latest or own.phase == "data":  # The batch being loaded has not been seen.
        return "", False
    facts.batch_shape, facts.usual_shape = shape_text(own.latest), shape_text(own.usual or None)
    facts.peers_shape = shape_text(peers or None)
    words, usual = f"a batch of shape {facts.batch_shape}", own.usual or peers
    if not usual:
        return words, False
    if own.latest == usual:
        return f"{words}, as {'usual' if own.usual else 'on its peers'}", False
    at_most = f" (lately up to {shape_text(own.largest)})" * (own.largest != own.usual)
    against = [f"its usual is {facts.usual_shape}{at_most}"] * bool(own.usual)
    against += [f"its peers have {facts.peers_shape}"] * bool(peers)
    is_large = prod(own.latest) >= _LARGER * prod(usual) and prod(own.latest) > prod(own.largest)
    return f"{words}, where {' and '.join(against)}", is_large


def circumstances(evidence: Evidence, rank: Rank, on_device: bool, raised: bool) -> Circumstances:
    """Without `raised` the rank was killed, and its last report may be from an earlier step."""
    peers = [r for r in evidence.by_rank.values() if r is not rank and r.role == rank.role]
    own = (rank.part(Inputs) if raised else None) or Inputs()
    shapes = [part.latest for each in peers if (part := each.part(Inputs)) and part.latest]
    shapes = [each for each in shapes if len(each) == len(own.latest)]  # Of the same model.
    facts = OutOfMemory(memory="device" if on_device else "host", phase=own.phase)
    batch, is_large = _batch(
        own, sorted(shapes, key=prod)[len(shapes) // 2] if shapes else [], facts
    )
    phase = _PHASES.get(own.phase, "")
    if own.phase == "forward" and not own.has_gradients:
        phase = "in a forward pass without gradients"
    said = [
        f"that was {phase}" + f", with {batch}" * bool(batch)
        if phase
        else batch and f"it had {batch}"
    ]
    advice, leak = "", _leak(evidence, rank, on_device)
    held, others = _held(rank, on_device), [h for r in peers if (h := _held(r, on_device))]
    if held and others:
        facts.held_bytes, facts.peers_held_bytes = held, median_low(others)
        if on_device:
            said.append(
                f"between steps it held {size(held)}, and its peers {size(median_low(others))}"
            )
            if held >= _LARGER * max(others):
                advice = "Find what this rank keeps on its GPU and the others do not."
        elif held >= _LARGER * max(others) and not leak:
            said.append(f"its peers used {size(median_low(others))}")
    if is_large:
        advice = "That batch is unusually large. Limit the samples' length, or batch by size."
    if leak:
        facts.growth_bytes_per_s = leak[2]
        return Circumstances(facts, leak[0], "; ".join(filter(None, said)), leak[1])
    if held and rank.steps >= _ENOUGH_STEPS:
        memory = rank.part(DeviceMemory) if on_device else rank.part(Memory)
        if memory and _rise(memory.windows) < _SLIGHT * held:
            facts.growth_bytes_per_s = 0.0
            said.append("its memory had not been growing")
    return Circumstances(facts, "", "; ".join(filter(None, said)), advice)
