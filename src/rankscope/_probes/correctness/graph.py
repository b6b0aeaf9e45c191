"""What the autograd graph behind a loss says about the model."""

import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

_MAX_NODES = 50_000
_COLLECTIVE = "all_?to_?all|all_?gather|all_?reduce|reduce_?scatter|^i?(send|recv)|batch_isend"
_CALL = re.compile(_COLLECTIVE)
_CLASS = re.compile(f"{_COLLECTIVE}|^ring|^redistribute|parallel|dispatch", re.IGNORECASE)
_DATA_PARALLEL_CLASSES = ("SyncBatchNorm", "DDPSink")


def nodes(roots: Sequence[Any]) -> Iterator[Any]:
    pending = [node for root in roots if (node := getattr(root, "grad_fn", None))]
    seen = set(pending)
    while pending and len(seen) < _MAX_NODES:
        yield (node := pending.pop())
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                pending.append(earlier)


def splits_work(roots: Sequence[Any]) -> bool:
    """Whether the pass itself talks to other ranks, as in tensor, context or expert parallelism.

    Then ranks may rightly share their inputs, or hold different weights.
    """
    for kind in {type(node) for node in nodes(roots)}:
        function = getattr(kind, "_forward_cls", None)  # Set for an `autograd.Function`.
        passes = [getattr(function, name, None) for name in ("forward", "backward")]
        calls = [name for each in passes for name in getattr(_code(each), "co_names", ())]
        name = kind.__name__.lstrip("_")
        talks = _CLASS.search(name) or any(map(_CALL.search, calls))
        if talks and not name.startswith(_DATA_PARALLEL_CLASSES):
            return True
    return False


def _code(function: Any) -> Any:
    return getattr(getattr(function, "__wrapped__", function), "__code__", None)


def parameters_in_order(roots: Sequence[Any]) -> list[Any]:
    """The parameters that the pass has used, in the order of their first use."""
    kind, uses = sys.modules["torch"].nn.Parameter, []
    for node in nodes(roots):
        for earlier, _ in node.next_functions:
            if isinstance(parameter := getattr(earlier, "variable", None), kind):
                uses.append((node._sequence_nr(), parameter))
    return [parameter for _, parameter in sorted(uses, key=lambda use: use[0])]
