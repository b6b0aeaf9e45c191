"""Which values are secrets, judged by the names of the variables and options that hold them."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence

from rankscope._base import names
from rankscope._base.state import process

# Shorter values ("1", "true") would mask innocent text.
MIN_LENGTH = 6

# Left for `re` to compile, as that would be a millisecond of every import.
_PASSWORD_NAME = r"(?:SECRET|PASSWORD|PASSWD|PASSPHRASE)(?:$|_)|WEBHOOK(?:_URL)?$"
_TOKEN_NAME = r"TOKEN(?:$|_)|(?:API|ACCESS|PRIVATE|LICENSE|AUTH|WANDB)_?KEY$"
# These also name things that are no secret: SORT_KEY, FIRST_PASS.
_AMBIGUOUS_NAME = r"(?:^|_)(?:KEY|AUTH|PASS|PAT|CREDENTIALS?)$"
_HARMLESS_NAME = (
    r"(?<!WEBHOOK)_(?:FILE|PATH|DIR|URL|ID|NAME)$|(?:^|_)(?:PAD|EOS|BOS|UNK|SEP|CLS|MASK|STOP)_"
)
_WORD = r"[A-Z]?[a-z]{1,14}|[A-Z]{1,12}"
_NUMBER = r"[-+]?\d[\d_,]{0,14}(?:\.\d*)?(?:[eE][-+]?\d+)?"
_PLAIN = rf"{_WORD}|{_NUMBER}|<[^ ]+>|\[\w+\]"
_IDENTIFIER = rf"(?:{_WORD})\d?(?:[-_./ ](?:{_WORD}|\d)\d?)*"
_ASSIGNMENT = (
    r"""(?<![\w.-])([\w.-]{1,80})["']?(?:=|: ?)["']?([^\s"',;&}]+)"""
    r"""|(?<!\S)(-[\w.-]{1,80}) +["']?([^\s"'-][^\s"';]*)"""
)


def is_plain(value: str) -> bool:
    """A word or a number, which can also stand in innocent text."""
    return re.fullmatch(_PLAIN, value) is not None


def _is_secret(name: str, value: str) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).upper()
    if not value or re.search(_HARMLESS_NAME, name) or value in names.OWN_WORDS:
        return False
    if re.search(_PASSWORD_NAME, name):
        secret = True
    elif re.search(_TOKEN_NAME, name):
        secret = not is_plain(value)
    else:
        ordinary = is_plain(value) or re.fullmatch(_IDENTIFIER, value)
        secret = bool(re.search(_AMBIGUOUS_NAME, name)) and not ordinary
    return secret and not (value.startswith("/") and os.path.exists(value))


def is_secret(name: str, value: object) -> bool:
    if type(value) is not str or len(value) < MIN_LENGTH:
        return False
    return name.lower().endswith(("authorization", "cookie")) or _is_secret(name, value)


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


def in_arguments(arguments: Sequence[str]) -> Iterator[str]:
    """Values given as `--name VALUE` or `name=VALUE`, also inside a shell command or JSON."""
    for before, argument in zip(["", *arguments], arguments, strict=False):
        pairs = [(a or c, b or d) for a, b, c, d in re.findall(_ASSIGNMENT, argument)]
        if whole := re.fullmatch(r"(-[\w.-]+)=(.+)", argument):
            pairs.append((whole[1], whole[2]))
        if re.fullmatch(r"-[\w.-]+", before) and not argument.startswith("-"):
            pairs.append((before, argument))
        yield from (value for name, value in pairs if _is_secret(name, value))


def learn(values: Iterable[str]) -> None:
    """Mask these from now on. They are kept in memory alone."""
    if new := {value for value in values if len(value) >= MIN_LENGTH} - process.secrets:
        process.secrets = process.secrets | new
        for notify in process.on_secrets:
            notify()


def learn_from_process() -> None:
    found = [value for item in list(os.environ.items()) for value in in_variable(*item)]
    learn([*found, *in_arguments(getattr(sys, "argv", ()))])
