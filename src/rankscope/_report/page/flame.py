"""The page's flame graphs: one of all ranks, and one for each of a few."""

from collections.abc import Sequence

import msgspec

from rankscope._model.codec import Struct
from rankscope._model.parts.hotspots import SampledStack
from rankscope._report.reading import profiles
from rankscope._report.reading.profiles import Samples
from rankscope._report.report import Report

_LEAST_SHARE = 0.002
_WAITS = {"peers": "waiting for other ranks", "device": "waiting for the GPU"}


class Flame(Struct):
    """A frame and all that it calls, as flame.js gets it."""

    name: str
    kind: str
    """A phase, `own`, `library` or `wait`."""
    share: float = 0.0
    place: str = ""
    children: list["Flame"] = msgspec.field(default_factory=list)


class FlameGraph(Struct):
    samples: int
    root: Flame


def _path(stack: SampledStack) -> list[tuple[str, str, str]]:
    path = [(stack.phase, stack.phase, "")]
    for function, file, line in stack.frames:
        place = f"{file}:{line}" if line else file
        path.append((function, "own" if line else "library", place))
    return path + ([(_WAITS[stack.activity], "wait", "")] if stack.activity in _WAITS else [])


def _tidy(flame: Flame) -> Flame:
    wide = (each for each in flame.children if each.share >= _LEAST_SHARE)
    flame.children = sorted(map(_tidy, wide), key=lambda each: -each.share)
    flame.share = round(flame.share, 4)
    return flame


def _graph(samples: Samples) -> FlameGraph:
    root, total_s = Flame("a step", "library", 1.0), sum(samples.seconds.values()) or 1.0
    nodes: dict[tuple[int, tuple[str, str, str]], Flame] = {}
    for stack, spent in samples.seconds.items():
        parent = root
        for step in _path(stack):
            if (node := nodes.get((id(parent), step))) is None:
                node = nodes[id(parent), step] = Flame(step[0], step[1], 0.0, step[2])
                parent.children.append(node)
            node.share += spent / total_s
            parent = node
    return FlameGraph(samples.count, _tidy(root))


def graphs(report: Report, featured: Sequence[int]) -> dict[str, FlameGraph]:
    """By the rank as text. The empty text is for all ranks together."""
    if not report.hotspots:
        return {}
    own = {str(rank): _graph(report.stacks[rank]) for rank in featured if rank in report.stacks}
    return {"": _graph(profiles.joined(report.stacks.values()))} | own
