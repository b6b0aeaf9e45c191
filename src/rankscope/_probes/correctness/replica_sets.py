"""Which parameters should be equal across which ranks, and cutting them into shares."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from rankscope._instruments.readback import local_value
from rankscope._model.parts.replicas import Coverage
from rankscope._probes.correctness.layout import Layout, Wrapper

_MAX_SLICES = 16
# A share holds this many bytes, or a sixteenth of a larger model.
_SHARE_BYTES, _MAX_SHARES_BY_SIZE = 4 * 2**20, 16


class Replicated(NamedTuple):
    coverage: Coverage
    process_group: Any
    parameters: list[Any]


class Slice(NamedTuple):
    parameter: Any
    start: int
    length: int


class Share(NamedTuple):
    """As much as one check covers."""

    digest: int
    slices: list[Slice]


def _distinct(parameters: Iterable[Any]) -> list[Any]:
    return list({id(each): each for each in parameters}.values())


def of_wrapper(wrapper: Wrapper, group: Any) -> list[Replicated]:
    """Frozen parameters are left out, as some models keep a rank's own state in one."""
    trained = [each for each in wrapper.parameters() if each.requires_grad]
    wrapped = [each for each in trained if id(each) in wrapper.reduced]
    unfrozen = [each for each in trained if id(each) not in wrapper.reduced]
    return [Replicated("wrapped", group, wrapped), Replicated("unfrozen", group, unfrozen)]


def outside_wrappers(layout: Layout, process_group: Any) -> Replicated:
    """Those that DDP was told to ignore are not among them, nor are DTensors."""
    wrapped = {key for wrapper in layout.wrappers.values() for key in wrapper.names}
    rest = (p for p in layout.trained() if id(p) not in wrapped and local_value(p) is p)
    return Replicated("outside", process_group, _distinct(rest)[:_MAX_SLICES])


def of_dtensors(layout: Layout) -> list[Replicated]:
    """One set for each dimension of a device mesh along which parameters are replicated."""
    found: dict[int, Replicated] = {}
    for parameter in _distinct(p for p in layout.trained() if local_value(p) is not p):
        mesh, placements = parameter.device_mesh, parameter.placements
        is_hybrid = len(placements) > 1 and not placements[1].is_replicate()
        for dim, placement in enumerate(placements):
            # Under tensor parallelism each rank computes a replicated gradient for itself, and a
            # GPU's kernels may round it differently. HSDP reduces it, across the first dimension.
            is_exact = mesh.device_type == "cpu" or (dim == 0 and is_hybrid)
            if placement.is_replicate() and is_exact and mesh.size(dim) > 1:
                group = mesh.get_group(dim)
                alike = found.setdefault(id(group), Replicated("dtensor", group, []))
                alike.parameters.append(parameter)
    return list(found.values())


def _share(place: int, slices: list[Slice]) -> Share:
    sizes = [place, *(each.length for each in slices)]
    return Share(zlib.crc32(repr(sizes).encode()), slices)


def shares(parameters: Sequence[Any]) -> list[Share]:
    """Every rank gets the same cut, since it depends on nothing but the sizes."""
    sizes = [(each, (t := local_value(each)).numel(), t.element_size()) for each in parameters]
    total = sum(count * width for _, count, width in sizes)
    limit = max(_SHARE_BYTES, total // _MAX_SHARES_BY_SIZE)
    cut: list[list[Slice]] = []
    room = 0
    for parameter, count, width in sizes:
        start = 0
        while start < count:
            if room < width or len(cut[-1]) == _MAX_SLICES:
                cut.append([])
                room = limit
            length = min(count - start, room // width)
            cut[-1].append(Slice(parameter, start, length))
            start, room = start + length, room - length * width
    return [_share(place, slices) for place, slices in enumerate(cut)]


def first_elements(parameters: Sequence[Any]) -> list[Share]:
    """One share with the start of each parameter, so that the first check covers them all."""
    most = _SHARE_BYTES // _MAX_SLICES // 4
    return [_share(0, [Slice(each, 0, min(each.numel(), most)) for each in parameters])]
