"""The user's own error signatures, from the TOML file that RANKSCOPE_SIGNATURES names."""

import os
import re
import sys
from pathlib import Path
from typing import Annotated

import msgspec

from rankscope._diagnosis import signatures
from rankscope._diagnosis.signatures import Role, Signature
from rankscope._model.finding import FaultCategory

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MAX_BYTES = 2**20
_TABLE = re.compile(r"\s*\[\[\s*signature\s*\]\]")
_Phrase = Annotated[str, msgspec.Meta(min_length=4, pattern=r"^[^\n]*[^\d\s][^\n]*$")]


class BadSignatures(Exception):
    pass


class _Row(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    phrases: Annotated[list[_Phrase], msgspec.Meta(min_length=1)] | _Phrase
    advice: str
    role: Role = "cause"
    category: FaultCategory = "unknown"
    beside: str = ""
    meaning: str = ""


def load() -> str:
    """Put them in use, and return the file's text. Without the variable, that is empty."""
    if not (path := os.environ.get("RANKSCOPE_SIGNATURES")):
        return ""
    try:
        if os.path.getsize(path := os.path.expanduser(path)) > _MAX_BYTES:
            raise BadSignatures("it is over 1 MiB")
        use(text := Path(path).read_text("utf-8-sig"))
    except (OSError, UnicodeError, BadSignatures) as error:
        cause = getattr(error, "strerror", error)
        raise BadSignatures(f"cannot use RANKSCOPE_SIGNATURES={path}: {cause}") from None
    return text


def use(text: str) -> None:
    try:
        tables = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise BadSignatures(str(error)) from None
    rows = tables.pop("signature", [])
    if tables or not isinstance(rows, list):
        key = next(iter(tables), "signature")
        raise BadSignatures(
            f"line {_line_of(text, None, key)}: each entry must begin with [[signature]]"
        )
    signatures.use([_signature(text, index, row) for index, row in enumerate(rows)])


def _signature(text: str, index: int, fields: object) -> Signature:
    try:
        row = msgspec.convert(fields, _Row)
        beside = re.compile(row.beside) if row.beside else None
    except msgspec.ValidationError as error:
        key = re.search(r"(?:`\$\.|unknown field `)(\w+)", str(error))
        raise BadSignatures(f"line {_line_of(text, index, key and key[1])}: {error}") from None
    except re.error as error:
        where = f"line {_line_of(text, index, 'beside')}"
        raise BadSignatures(f"{where}: `beside` is no regular expression: {error}") from None
    phrases = (row.phrases,) if isinstance(row.phrases, str) else tuple(row.phrases)
    # A name that is also one of ours must not take that row's place in the detectors.
    name = f"own:{row.name}"
    return Signature(name, row.role, row.category, phrases, row.advice, beside, row.meaning)


def _line_of(text: str, index: int | None, key: str | None) -> int:
    """The line of a key in the table with this index, or else of that table. TOML does not say."""
    lines = text.split("\n")
    starts = [at for at, line in enumerate(lines) if _TABLE.match(line)] + [len(lines)]
    start, end = (
        starts[index : index + 2]
        if index is not None and index + 1 < len(starts)
        else (0, len(lines))
    )
    named = re.compile(rf"[\s\[]*{re.escape(key or '=')}\b")
    return next((at for at in range(start, end) if named.match(lines[at])), start) + 1
