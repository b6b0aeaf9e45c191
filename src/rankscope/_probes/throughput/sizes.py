"""How many samples and tokens a batch holds. Only shapes are read, and None is not known."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from rankscope._probes import batches

_TOKENS = re.compile(r"((?!decoder_)\w+_)?input_ids|(src_|input_)?tokens|token_ids")
_UNNAMED = re.compile(r"\d*|x|idx|ids|inputs?|src|text")
_PACKED = re.compile(r"position_ids|cu_seq\w+")

Tensors = Sequence[tuple[str, Any]]


class Size(NamedTuple):
    samples: int | None = None
    tokens: int | None = None


def _is_integer(tensor: Any) -> bool:
    return str(tensor.dtype) in ("torch.int64", "torch.int32", "torch.uint16", "torch.int16")


def _tokens(tensors: Tensors) -> int | None:
    """Tensors with a token's name, or else the first of a batch that has only integers."""
    ids = [t for name, t in tensors if _TOKENS.fullmatch(name) and _is_integer(t)]
    if not ids and tensors and not any(tensor.is_floating_point() for _, tensor in tensors):
        name, first = tensors[0]
        is_text = _UNNAMED.fullmatch(name) and first.ndim == 2 and first.shape[1] > 1
        ids = [first] if is_text and _is_integer(first) else []
    return sum(tensor.numel() for tensor in ids) or None


def _samples(tensors: Tensors, declared: int | None) -> int | None:
    lengths = [tensor.shape[0] for _, tensor in tensors]
    is_packed = lengths[:1] == [1] and any(_PACKED.fullmatch(name) for name, _ in tensors)
    is_shared = 2 * lengths.count(lengths[0]) > len(lengths) if lengths else False
    if declared:  # An epoch's last batch may be smaller. A graph's tensors go by node.
        is_last = is_shared and not is_packed and tensors[0][1].ndim > 1
        return min(lengths[0], declared) if is_last and declared not in lengths else declared
    is_batch = is_shared and not is_packed and any(tensor.ndim > 1 for _, tensor in tensors)
    return lengths[0] if is_batch else None


def of_batch(batch: Any, declared: int | None = None) -> Size:
    """`declared` is the batch size that its loader was given."""
    tensors = [(n, t) for n, t in batches.tensors(batch) if not t.is_nested and t.ndim]
    return Size(_samples(tensors, declared), _tokens(tensors))


def of_generated(model: Any, arguments: Any, output: Any) -> Size:
    """The sequences that `generate` has returned, and their new tokens."""
    prompt, made = of_batch(arguments), of_batch([t for _, t in batches.tensors(output)[:1]])
    if not (made.samples and made.tokens):
        return Size(prompt.samples)
    has_encoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    if has_encoder or not (prompt.samples and prompt.tokens):
        return made
    new = made.tokens - prompt.tokens // prompt.samples * made.samples  # It repeats the prompt.
    return Size(made.samples, new) if new > 0 else made
