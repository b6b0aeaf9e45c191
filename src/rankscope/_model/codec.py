"""The one way from the model to JSON and back. Reading checks types, and skips unknown fields.

The text itself is made by the standard library, since msgspec's encoder turns NaN into null and
refuses the surrogates that stand for bad bytes in a file's name.
"""

import json
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

if TYPE_CHECKING:  # mypy checks the field names only for the standard library's function.
    from dataclasses import replace as replace
else:
    from msgspec.structs import replace as replace

T = TypeVar("T")
Plain = Any
"""Dictionaries, lists, text and numbers, as `json` takes them."""

Invalid = msgspec.ValidationError


class Struct(msgspec.Struct, omit_defaults=True):
    """A record. A field that has its default value is left out of the JSON."""


class Message(Struct, tag=True):
    """One of several types that share a socket. In JSON, its `type` is the name of its class."""


class Custom(ABC):
    """A type whose form in JSON does not follow from its fields."""

    @abstractmethod
    def to_plain(self) -> Plain: ...

    @classmethod
    @abstractmethod
    def from_plain(cls, plain: Plain) -> "Custom": ...


def to_plain(value: object) -> Plain:
    return msgspec.to_builtins(value, str_keys=True, enc_hook=lambda custom: custom.to_plain())


def from_plain(kind: type[T], plain: Plain) -> T:
    return msgspec.convert(
        plain, kind, str_keys=True, dec_hook=lambda own, data: own.from_plain(data)
    )


def to_json(value: object) -> str:
    return json.dumps(to_plain(value), separators=(",", ":"))


def from_json(kind: type[T], text: str | bytes) -> T:
    return from_plain(kind, json.loads(text))
