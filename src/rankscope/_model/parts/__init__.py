"""What is known of a rank, in parts: one file for each thing that a probe measures."""

from collections.abc import Iterable, Iterator
from typing import ClassVar, TypeVar

from rankscope._model import codec

P = TypeVar("P", bound="Part")


class Part(codec.Struct):
    """What one probe reports. Defining a subclass is enough for it to reach the detectors."""

    name: ClassVar[str]
    """Its key in JSON. Journals hold it, so it never changes."""


class Parts(codec.Custom):
    """At most one part of each type."""

    def __init__(self, parts: Iterable[Part | None] = ()) -> None:
        self._by_name = {part.name: part for part in parts if part is not None}
        self.invalid: dict[str, str] = {}
        """The parts that could not be read from JSON, and why. The others are kept."""

    def get(self, kind: type[P]) -> P | None:
        part = self._by_name.get(kind.name)
        return part if isinstance(part, kind) else None

    def updated(self, *parts: Part | None) -> "Parts":
        return Parts([*self, *parts])

    def without_largest(self) -> "Parts":
        """For a message that is over its size limit."""
        largest = max(self, key=lambda part: len(codec.to_json(part)))
        return Parts(part for part in self if part is not largest)

    def __iter__(self) -> Iterator[Part]:
        return iter(self._by_name.values())

    def __len__(self) -> int:
        return len(self._by_name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Parts) and self._by_name == other._by_name

    def __repr__(self) -> str:
        return f"Parts({list(self)})"

    def to_plain(self) -> codec.Plain:
        return self._by_name

    @classmethod
    def from_plain(cls, plain: codec.Plain) -> "Parts":
        found = cls()
        for kind in Part.__subclasses__():
            try:
                if kind.name in plain:
                    found._by_name[kind.name] = codec.from_plain(kind, plain[kind.name])
            except codec.Invalid as error:
                found.invalid[kind.name] = str(error)
        return found
