"""Learning the values of secrets from this process's variables and command line."""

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

# This is compiled on first use, since compiling would add a millisecond to every import.
_ASSIGNMENT = (
    r"""(?<![\w.-])([\w.-]{1,80})["']?(?:=|: ?)["']?([^\s"',;&}]+)"""
    r"""|(?<!\S)(-[\w.-]{1,80}) +["']?([^\s"'-][^\s"';]*)"""
)


def _is_secret(name: str, value: str) -> bool:
    """Judge a named value. It is masked everywhere, so a plain word counts only as a password."""
    hint = hint_of(name)
    if not hint or name == "PWD" or is_placeholder(value) or value in names.OWN_WORDS:
        return False
    # A plural is often harmless, as in SORT_KEYS=a,b.
    if hint is Hint.KEY and re.search(r"(?i)(?:key|token)s$", name):
        secret = looks_random(value)
    elif hint is Hint.KEY:
        secret = not is_ordinary(value)
    else:
        secret = hint is Hint.PASSWORD or not is_plain(value)
    return secret and not (value.startswith("/") and os.path.exists(value))


def in_variable(name: str, value: str) -> Iterator[str]:
    """Yield the secrets in an environment variable."""
    if name.startswith("OTEL_") and name.endswith("_HEADERS"):
        from urllib.parse import unquote

        for header in value.split(","):
            given = header.partition("=")[2].strip()
            # The token of "Bearer abc" may also be printed alone.
            found = (given, unquote(given).rpartition(" ")[2])
            yield from (each for each in found if not is_plain(each))
    elif _is_secret(name, value):
        # Output is masked line by line, so each line of a long key is a secret of its own.
        yield from (line.strip() for line in value.splitlines())
        # A plural names a list, whose items may be printed one at a time.
        if name.upper().endswith("S"):
            items = re.findall(r"""[^\s,;:"'\[\]{}]+""", value)
            yield from (item for item in items if item != value and not is_ordinary(item))
        elif "=" in value:  # It may be a connection string, of which one part is the password.
            yield from in_arguments([value])


def in_arguments(arguments: Sequence[str]) -> Iterator[str]:
    """Yield secrets given as `--name VALUE` or `name=VALUE`, also in a shell command or JSON."""
    for before, argument in zip(["", *arguments], arguments, strict=False):
        pairs = [(a or c, b or d) for a, b, c, d in re.findall(_ASSIGNMENT, argument)]
        if whole := re.fullmatch(r"(-[\w.-]+)=(.+)", argument):
            pairs.append((whole[1], whole[2]))
        if re.fullmatch(r"-[\w.-]+", before) and not argument.startswith("-"):
            pairs.append((before, argument))
        yield from (value for name, value in pairs if _is_secret(name, value))


def in_trace(line: str) -> Iterator[str]:
    """Yield the secrets in a line that a shell printed under `set -x`."""
    if not any(hint_of(name) for name in re.findall(r"[\w-]+", line)):
        return
    try:
        words = shlex.split(line)
    except ValueError:  # A quoted value continues on the next line.
        words = [line]
    yield from in_arguments(words)
    for word in words:
        if variable := re.fullmatch(r"(\w+)=(.+)", word):
            yield from in_variable(variable[1], variable[2])


def learn(values: Iterable[str]) -> None:
    """Mask these values from now on. They are kept only in memory."""
    if new := {value for value in values if len(value) >= MIN_LENGTH} - process.secrets:
        process.secrets = process.secrets | new
        for notify in process.on_secrets:
            notify()


def learn_from_process() -> None:
    found = [value for item in list(os.environ.items()) for value in in_variable(*item)]
    learn([*found, *in_arguments(getattr(sys, "argv", ()))])
