"""What a census says about a rank's growth, as facts and in words."""

from typing import NamedTuple

from rankscope._base.text import size
from rankscope._diagnosis.growth import Growth
from rankscope._model.evidence import Rank
from rankscope._model.parts.memory import Census, Holder

FIND_THE_LEAK = "Look for a list or a cache that keeps every batch, output or loss."
_LEAST_SHARE = 0.25
_PLAIN = ("float", "int", "bool", "str", "bytes", "tuple", "list", "dict")
_ADVICE = {
    "graphs": "Keep `.item()` or `.detach()` of such a tensor, or compute it under "
    "torch.no_grad().",
    "copied_pages": "Keep the dataset's items in a NumPy array, a tensor or an Arrow table "
    "rather than as Python objects, or use fewer workers.",
    "native": "If the inputs' shapes vary, pad them to a few sizes, since kernels are cached for "
    "each shape. Otherwise find the library with `memray run --native`.",
}
_UNSEEN_ON_DEVICE = "Record where it is allocated with torch's memory snapshot."


def shape_text(shape: list[int | None] | list[int] | None) -> str:
    sizes = ("?" if each is None else str(each) for each in shape or ())
    return "" if shape is None else f"[{', '.join(sizes)}]"


class Leak(NamedTuple):
    census: Census
    holder: Holder | None
    is_explained: bool
    """The holder accounts for a good part of the growth."""
    on_device: bool

    @property
    def kind(self) -> str:
        is_known = self.holder and (self.is_explained or self.holder.kind == "graphs")
        return self.holder.kind if self.holder and is_known else "native"

    @property
    def words(self) -> str:
        where = " in a loader worker" * self.census.in_loader
        if self.holder and self.holder.kind == "copied_pages":
            items = f", such as those in `{self.holder.name}`" * bool(self.holder.name)
            return (
                "its loader workers copy the rank's memory page by page, as they read the "
                f"dataset's Python objects{items}"
            )
        if self.holder and self.kind != "native":
            return f"what grows{where} is {self._what(self.holder)}"
        holds = "a library" if self.on_device else "native code or the allocator"
        words = f"Python's objects{where} account for little of it, so {holds} holds it"
        if self.holder and self.holder.type not in _PLAIN:
            return f"{words}, perhaps for {self._what(self.holder)}"
        return words

    def _what(self, holder: Holder) -> str:
        shaped = f" of shape {shape_text(holder.shape)}" * (holder.shape is not None)
        noun = {"arrays": "NumPy array", "objects": "object"}.get(holder.kind, "tensor")
        what = f"{holder.type} {noun}s{shaped}" if holder.count else f"one {holder.type} {noun}"
        if holder.kind == "graphs":
            what = f"autograd graphs, kept alive by {what}"
        elif not holder.count:
            what += f", now{shaped}" * bool(shaped)
        what += f" in `{holder.name}`" * bool(holder.name)
        what += f", filled at {holder.location}" * bool(holder.location)
        unit = "batch" if self.census.in_loader else "step"
        amount = f" ({size(holder.bytes / self.census.steps)} a {unit})"
        return what + amount * self.is_explained

    @property
    def advice(self) -> str:
        if self.kind == "native" and self.on_device:
            return _UNSEEN_ON_DEVICE
        if self.kind in _ADVICE or not self.holder:
            return _ADVICE[self.kind]
        if not self.holder.name:
            return FIND_THE_LEAK
        each = " Each worker has a copy of its own." * self.census.in_loader
        return f"Keep less in `{self.holder.name}`, empty it, or bound its size.{each}"


def leak_of(rank: Rank, growth: Growth) -> Leak | None:
    """None if no census has seen the memory grow, as when it grows only now and then."""
    census = rank.part(Census)
    if not (census and census.steps) or census.in_loader != growth.in_children:
        return None
    holder = next((each for each in census.holders if each.on_device == growth.on_device), None)
    grown = census.device_bytes if growth.on_device else census.host_bytes
    # One worker of many is looked into.
    expected = growth.per_second * census.seconds / (16 if census.in_loader else 1)
    if max(grown, holder.bytes if holder else 0) < _LEAST_SHARE * expected:
        return None
    # Activations can make the process grow by far more than the leak, for a moment.
    grown = min(grown, int(growth.per_second * census.seconds))
    return Leak(
        census, holder, bool(holder and holder.bytes >= _LEAST_SHARE * grown), growth.on_device
    )
