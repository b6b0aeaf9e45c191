"""Checksums of tensors, computed where the tensors are and read without waiting for a device."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from rankscope._instruments import accelerator
from rankscope._instruments.readback import local_value, readback

# The largest prime below 2**16. No power of two is a multiple of it, so one flipped bit shows.
_MODULUS = 65_521
_INTEGERS = {1: "int8", 2: "int16", 4: "int32", 8: "int64"}
_MAX_FINGERPRINTED = 4096
_ODD_WEIGHT = 0x2545F4914F6CDD1D


def is_traced() -> bool:
    """Whether a dispatch mode is active, such as fake tensors. It would see our operations."""
    return bool(getattr(sys.modules["torch"]._C, "_len_torch_dispatch_stack", int)())


def is_plain(tensor: Any) -> bool:
    """Whether it is an ordinary dense tensor, on a device from which we can read."""
    torch = sys.modules["torch"]
    if not isinstance(tensor, torch.Tensor) or not (tensor.is_cpu or accelerator.holds(tensor)):
        return False
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return is_dense and tensor.numel() > 0 and tensor.element_size() in _INTEGERS


def readable(value: Any) -> Any:
    """The tensor that holds this rank's part of a value, or None if we must not touch it."""
    tensor = local_value(value)
    # A sharding library may have freed the storage, and left the shape.
    return tensor if is_plain(tensor) and tensor.untyped_storage().nbytes() else None


def _bits(tensor: Any) -> Any:
    return tensor.view(getattr(sys.modules["torch"], _INTEGERS[tensor.element_size()]))


def exact(tensor: Any, start: int, length: int) -> Any:
    """The wrapping sum of the bits of these elements, in memory order. It allocates no copy."""
    torch, tensor = sys.modules["torch"], tensor.detach()
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    if any(tensor.is_contiguous(memory_format=each) for each in formats):
        tensor = tensor.as_strided((length,), (1,), tensor.storage_offset() + start)
    bits = _bits(tensor)
    return bits.sum(dtype=bits.dtype)


def shortened(checksum: int) -> str:
    return f"{checksum % _MODULUS:04x}"


def fingerprint(tensor: Any) -> Any:
    """A hash of evenly spaced elements. Unlike a sum, it changes when they are shuffled."""
    torch = sys.modules["torch"]
    # An odd stride does not fall into step with rows whose length is a power of two.
    bits = _bits(tensor.detach().reshape(-1)[:: tensor.numel() // _MAX_FINGERPRINTED | 1]).long()
    places = torch.ones_like(bits).cumsum(0) * _ODD_WEIGHT
    return (bits * ((places >> 29 ^ places) | 1)).sum()


def read_all(scalars: Sequence[Any], deliver: Callable[[list[Any]], None]) -> None:
    """Deliver the values once all have arrived. If the device drops one, none is delivered."""
    values: dict[int, Any] = {}

    def keep(index: int, value: Any) -> None:
        values[index] = value
        if len(values) == len(scalars):
            deliver([values[each] for each in range(len(scalars))])

    for index, scalar in enumerate(scalars):
        if scalar.is_cpu:
            keep(index, scalar.item())
        elif readback.read_later(scalar, functools.partial(keep, index)):
            return
