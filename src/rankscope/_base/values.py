"""Converting any Python object into a value that OTLP can carry. Nothing here raises."""

import os
import re
from collections.abc import Mapping, Sequence, Set
from enum import Enum
from itertools import islice
from typing import Any

from rankscope._base import names
from rankscope._base.errors import reraise_signal
from rankscope._base.masking.masker import MASK, QUICK_S, Masker
from rankscope._base.records import Attributes

MAX_TEXT = 65_536
MAX_NAME = 255
MAX_ATTRIBUTES = 256
MAX_ITEMS = 256
MAX_DEPTH = 6
MAX_RECORD = 196_608
INT64 = 2**63

_ITEM_COST = 16
_WORD = 40
_CACHED_NAMES = 4_096
# Even a record that is over its budget keeps this much of each value.
_MIN_TEXT = 128
_LETTER, _ALPHANUMERIC = re.compile("[A-Za-z]"), re.compile("[A-Za-z0-9]")
# Prometheus overwrites these labels, and then refuses two series that differed only in them.
_TAKEN_BY_PROMETHEUS = ("job", "instance", "__name__")


def as_number(value: Any) -> int | float | None:
    """Return the number in a scalar or a one-element tensor, or None for anything else."""
    try:
        if hasattr(value, "item"):
            value = value.item()
        if isinstance(value, int):
            return int(value)
        if isinstance(value, str | bytes | complex) or not hasattr(value, "__float__"):
            return None
        return float(value)
    except Exception as error:
        reraise_signal(error)
        return None


def shorten(text: str, limit: int) -> str:
    """Cut text from the middle, since the end of a traceback matters most."""
    if len(text) <= limit:
        return text
    half = (limit - 40) // 2
    return f"{text[:half]}[... {len(text) - 2 * half} characters cut ...]{text[-half:]}"


def _as_text(value: object) -> str:
    try:
        return str.__str__(value.value if isinstance(value, Enum) else value)
    except TypeError:
        pass
    try:
        return str(value)
    except Exception as error:
        reraise_signal(error)
        return f"<unprintable {type(value).__name__}>"


def _encodable(text: str, limit: int) -> str:
    return shorten(text.encode("utf-8", "backslashreplace").decode(), limit)


def label_name(key: str) -> str:
    """Return an attribute key that Prometheus accepts.

    Prometheus turns all but ASCII letters and digits into `_`, and refuses the whole request if
    nothing else is left. Such a key is spelt out instead, so `é` becomes `u00e9`.
    """
    if (_ALPHANUMERIC if key.isascii() else _LETTER).search(key):
        return key
    return re.sub("[^0-9]", lambda found: f"u{ord(found[0]):04x}", key)


class Cleaner:
    """Makes the job's values safe to export: masked, of limited size, and of OTLP's types."""

    def __init__(self, masker: Masker | None = None) -> None:
        self.masker = masker or Masker(enabled=False)
        self._mask = self.masker.mask
        self._names: dict[str, str] = {}
        self._labels: dict[str, str] = {}
        self._masked_labels: dict[str, str] = {}
        self._label_counts: dict[str, int] = {}

    def forget(self) -> None:
        """Clear the caches, which may hold a secret that has just been learned."""
        self._names, self._labels = {}, {}

    def text(self, value: object, limit: int = MAX_TEXT) -> str:
        text = self._mask(value if type(value) is str else _as_text(value))
        return text if text.isascii() and len(text) <= limit else _encodable(text, limit)

    def name(self, value: object) -> str:
        """Like `text`, but cached, for strings that repeat."""
        if type(value) is not str:
            return self.text(value, MAX_NAME)
        if (name := self._names.get(value)) is None:
            name = self.text(value, MAX_NAME)
            if len(value) <= MAX_NAME and len(self._names) < _CACHED_NAMES:
                self._names[value] = name
        return name

    def label(self, value: object, limit: int = MAX_NAME, key: str = "") -> str:
        """Clean text that identifies a series. Texts that differ only in a secret stay distinct."""
        text = value if type(value) is str else _as_text(value)
        is_hidden = bool(key) and self.masker.hides(key, text)
        known = self._masked_labels.get(text) or (None if is_hidden else self._labels.get(text))
        if (label := known) is None:
            label = MASK if is_hidden else self.masker.mask_now(text, QUICK_S)
            if label != text and len(self._masked_labels) < _CACHED_NAMES:
                # They are numbered, because a checksum would let a weak password be guessed.
                count = self._label_counts[label] = self._label_counts.get(label, 0) + 1
                label = label.replace(MASK, f"{MASK}{count}", 1) if count > 1 else label
                self._masked_labels[text] = label
            elif not is_hidden and len(text) <= MAX_NAME and len(self._labels) < _CACHED_NAMES:
                self._labels[text] = label
        return _encodable(label, limit)

    def labels(self, source: Mapping[str, Any], most: int) -> Attributes:
        """Clean the attributes of a metric series, which may only be numbers and text."""
        labels: Attributes = {}
        for key, value in list(_UNMASKED.attributes(source).items())[:most]:
            simple = isinstance(value, int) or (isinstance(value, float) and value == value)
            key = label_name(self.label(key))
            labels[key] = value if simple else self.label(value, key=key)
            if key in _TAKEN_BY_PROMETHEUS:
                labels[f"exported_{key}"] = labels[key]
        return labels

    def field(self, value: object) -> Any:
        """Clean one value. Short strings usually repeat, so they are cached."""
        if type(value) is str and len(value) <= _WORD:
            return self._names.get(value) or self.name(value)
        return self._value(value, [MAX_TEXT], ())

    def attributes(self, source: object) -> Attributes:
        if type(source) is not dict:
            if source is None:
                return {}
            cleaned = self._value(source, [MAX_RECORD], ())
            source = cleaned if isinstance(cleaned, dict) else {"value": cleaned}
        budget = [MAX_RECORD]
        result: Attributes = {}
        # The items are copied, since another thread may be changing the dictionary.
        for key, value in list(source.items())[:MAX_ATTRIBUTES]:
            kind = type(value)
            if kind is str and key in names.VERBATIM:
                value = _encodable(value, MAX_TEXT)
            elif kind is str and len(value) <= _MIN_TEXT:
                value = MASK if self.masker.hides(key, value) else self.text(value)
            elif not (kind is float or kind is bool or (kind is int and -INT64 <= value < INT64)):
                value = self._value(value, budget, (id(source),), key)
            result[self._names.get(key) or self.name(key) or "_"] = value
        if len(source) > MAX_ATTRIBUTES:
            result[names.DROPPED_ATTRIBUTES] = len(source) - MAX_ATTRIBUTES
        return result

    def _value(
        self, value: Any, budget: list[int], parents: tuple[int, ...], name: object = None
    ) -> Any:
        """Clean a value of the field `name`.

        `budget[0]` is the number of characters that the record has left. `parents` has the ids of
        the enclosing containers.
        """
        budget[0] -= _ITEM_COST
        try:
            if type(value) is not str:
                value = self._simplify(value, budget, parents, name)
        except Exception as error:
            reraise_signal(error)
            value = f"<unreadable {type(value).__name__}>"
        if isinstance(value, str):
            value = MASK if self.masker.hides(name, value) else value
            value = self.text(value, max(min(budget[0], MAX_TEXT), _MIN_TEXT))
            budget[0] -= len(value)
        return value

    def _simplify(
        self, value: Any, budget: list[int], parents: tuple[int, ...], name: object
    ) -> Any:
        if isinstance(value, Enum):
            return value.value if isinstance(value.value, str) else value.name
        if value is None or isinstance(value, bool | str):
            return value
        if isinstance(value, int):
            if -INT64 <= value < INT64:
                return int(value)
            return str(value) if value.bit_length() < 4096 else f"<{value.bit_length()}-bit int>"
        if isinstance(value, float):
            return float(value)
        if isinstance(value, bytes | bytearray):
            return value.decode("utf-8", "backslashreplace")
        if isinstance(value, os.PathLike):
            return os.fsdecode(value)
        if hasattr(value, "shape") and hasattr(value, "item"):
            if all(size == 1 for size in value.shape):
                return self._simplify(value.item(), budget, parents, name)
            # Printing a tensor would wait for its device and copy it.
            return f"<{type(value).__name__} of shape {tuple(value.shape)}>"
        if isinstance(value, Mapping | Sequence | Set):
            return self._container(value, budget, parents, name)
        return _as_text(value)

    def _container(
        self, value: Any, budget: list[int], parents: tuple[int, ...], name: object
    ) -> Any:
        if id(value) in parents:
            return "<cycle>"
        if len(parents) >= MAX_DEPTH:
            return f"<{type(value).__name__} of {len(value)}>"
        parents += (id(value),)
        is_mapping = isinstance(value, Mapping)
        kept: dict[Any, Any] = {}
        for key, item in islice(value.items() if is_mapping else enumerate(value), MAX_ITEMS):
            if budget[0] <= 0:
                break
            if is_mapping:
                key = self.name(key)
                budget[0] -= len(key)
            kept[key] = self._value(item, budget, parents, key if is_mapping else name)
        if len(value) > len(kept):
            kept["..."] = f"<{len(value) - len(kept)} more>"
        return kept if is_mapping else list(kept.values())


_UNMASKED = Cleaner()
