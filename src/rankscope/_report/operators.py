"""The costliest operators in a trace of torch's profiler."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from rankscope._model import codec
from rankscope._model.parts.profiling import TRACE_KEY, TraceFacts

_ON_HOST = ("cpu_op", "user_annotation")
_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
_MAX_INPUTS = 4
Shapes = tuple[tuple[int | None, ...], ...]


class Operator(NamedTuple):
    name: str
    shapes: Shapes
    """Of its first tensors. None stands for a size that varies."""


class RankOperators(NamedTuple):
    """Seconds and calls are for each step. An operator's time leaves out those that it calls."""

    facts: TraceFacts
    host_s: dict[Operator, float]
    device_s: dict[Operator, float]
    calls: dict[Operator, float]


def _operator(event: dict[str, Any]) -> Operator:
    inputs = event.get("args", {}).get("Input Dims") or ()
    # An input that is a list of tensors is shown by the first of them.
    firsts = (each[0] if each and isinstance(each[0], list) else each for each in inputs)
    return Operator(str(event["name"]), tuple(tuple(each) for each in firsts if each)[:_MAX_INPUTS])


def _own_times(events: Iterable[dict[str, Any]]) -> Counter[Operator]:
    """In microseconds, for the events of one thread."""
    found: Counter[Operator] = Counter()
    callers: list[tuple[float, Operator]] = []
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        start, operator = event["ts"], _operator(event)
        while callers and callers[-1][0] <= start:
            callers.pop()
        end = min(start + event["dur"], callers[-1][0]) if callers else start + event["dur"]
        found[operator] += end - start
        if callers:
            found[callers[-1][1]] -= end - start
        callers.append((end, operator))
    return found


def _merged(calls: Counter[Operator], steps: int) -> dict[Operator, Operator]:
    """Shapes that do not come in every step are taken together, as when lengths vary."""
    rare: dict[tuple[str, tuple[int, ...]], list[Operator]] = defaultdict(list)
    for operator, count in calls.items():
        if count < steps:
            rare[operator.name, tuple(map(len, operator.shapes))].append(operator)

    def common(sizes: Sequence[int | None]) -> int | None:
        return sizes[0] if len(set(sizes)) == 1 else None

    merged: dict[Operator, Operator] = {}
    for (name, _), alike in rare.items():
        inputs = zip(*(each.shapes for each in alike), strict=True)
        shapes = tuple(tuple(map(common, zip(*each, strict=True))) for each in inputs)
        merged |= dict.fromkeys(alike, Operator(name, shapes))
    return merged


def summarize(trace: dict[str, Any]) -> RankOperators:
    facts = codec.from_plain(TraceFacts, trace[TRACE_KEY])
    events = [each for each in trace["traceEvents"] if each.get("ph") == "X" and each["dur"] >= 0]
    end = facts.ended_at * 1e6 - trace.get("baseTimeNanoseconds", 0) / 1e3
    threads: dict[object, list[dict[str, Any]]] = defaultdict(list)
    launchers, calls = {}, Counter[Operator]()
    for event in (each for each in events if each.get("cat") in _ON_HOST and each["ts"] < end):
        threads[event["tid"]].append(event | {"dur": min(event["dur"], end - event["ts"])})
        calls[operator := _operator(event)] += 1
        launchers[event.get("args", {}).get("External id", -1)] = operator
    host, device = Counter[Operator](), Counter[Operator]()
    for each in threads.values():
        host.update(_own_times(each))
    for event in (each for each in events if each.get("cat") in _ON_DEVICE):
        launcher = launchers.get(event.get("args", {}).get("External id"))
        device[launcher or _operator(event)] += event["dur"]
        calls[_operator(event)] += launcher is None  # As for a kernel of a CUDA graph.
    steps = len(facts.step_s)
    merged = _merged(+calls, steps)

    def for_each_step(totals: Counter[Operator], unit: float) -> dict[Operator, float]:
        found: dict[Operator, float] = defaultdict(float)
        for operator, total in (+totals).items():
            found[merged.get(operator, operator)] += total * unit / steps
        return dict(found)

    return RankOperators(
        facts, for_each_step(host, 1e-6), for_each_step(device, 1e-6), for_each_step(calls, 1)
    )
