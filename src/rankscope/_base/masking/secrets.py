"""The secrets that this process knows by value: those of its variables and its command line."""

import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence

from rankscope._base import names
from rankscope._base.masking.scanning.naming import (
    Hint,
    hint_of,
    is_ordinary,
    is_placeholder,
    is_plain,
    looks_random,
)
from rankscope._base.state import process

# Shorter values ("1", "true") would mask innocent text.
MIN_LENGTH = 6

# Left for `re` to compile, as that would be a millisecond of every import.
_ASSIGNMENT = (
    r"""(?<![\w.-])([\w.-]{1,80})["']?(?:=|: ?)["']?([^\s"',;&}]+)"""
    r"""|(?<!\S)(-[\w.-]{1,80}) +["']?([^\s"'-][^\s"';]*)"""
)


def _is_secret(name: str, value: str) -> bool:
    """Such a value is masked wherever it recurs, so a plain word counts only as a password."""
    hint = hint_of(name)
    if not hint or name == "PWD" or is_placeholder(value) or value in names.OWN_WORDS:
        return False
    if hint is Hint.KEY and re.search(r"(?i)(?:key|token)s$", name):  # SORT_KEYS=a,b
        secret = looks_random(value)
    elif hint is Hint.KEY:
        secret = not is_ordinary(value)
    else:
        secret = hint is Hint.PASSWORD or not is_plain(value)
    return secret and not (value.startswith("/") and os.path.exists(value))


def in_variable(name: str, value: str) -> Iterator[str]:
    if name.startswith("OTEL_") and name.endswith("_HEADERS"):
        from urllib.parse import unquote

        for header in value.split(","):
            given = header.partition("=")[2].strip()
            # "Bearer abc" is also quoted as plain "abc".
            found = (given, unquote(given).rpartition(" ")[2])
            yield from (each for each in found if not is_plain(each))
    elif _is_secret(name, value):
        # Output is masked line by line, so a key of several lines is as many secrets.
        yield from (line.strip() for line in value.splitlines())
        if name.upper().endswith("S"):  # A list, whose items are used one at a time.
            items = re.findall(r"""[^\s,;:"'\[\]{}]+""", value)
            yield from (item for item in items if item != value and not is_ordinary(item))
        elif "=" in value:  # A connection string, of which one part is the password.
            yield from in_arguments([value])


def in_arguments(arguments: Sequence[str]) -> Iterator[str]:
    """Values given as `--name VALUE` or `name=VALUE`, also inside a shell command or JSON."""
    for before, argument in zip(["", *arguments], arguments, strict=False):
        pairs = [(a or c, b or d) for a, b, c, d in re.findall(_ASSIGNMENT, argument)]
        if whole := re.fullmatch(r"(-[\w.-]+)=(.+)", argument):
            pairs.append((whole[1], whole[2]))
        if re.fullmatch(r"-[\w.-]+", before) and not argument.startswith("-"):
            pairs.append((before, argument))
        yield from (value for name, value in pairs if _is_secret(name, value))


def in_trace(line: str) -> Iterator[str]:
    """Those of a command that a shell has printed under `set -x`, before any Python has them."""
    if not any(hint_of(name) for name in re.findall(r"[\w-]+", line)):
        return
    try:
        words = shlex.split(line)
    except ValueError:  # A quoted value that goes on in the next line.
        words = [line]
    yield from in_arguments(words)
    for word in words:
        if variable := re.fullmatch(r"(\w+)=(.+)", word):
            yield from in_variable(variable[1], variable[2])


def learn(values: Iterable[str]) -> None:
    """Mask these from now on. They are kept in memory alone."""
    if new := {value for value in values if len(value) >= MIN_LENGTH} - process.secrets:
        process.secrets = process.secrets | new
        for notify in process.on_secrets:
            notify()


def learn_from_process() -> None:
    found = [value for item in list(os.environ.items()) for value in in_variable(*item)]
    learn([*found, *in_arguments(getattr(sys, "argv", ()))])
