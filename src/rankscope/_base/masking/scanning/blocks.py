"""Finding secrets on the lines after their name: PEM keys, and YAML's lists and blocks."""

import re

from rankscope._base.masking.scanning import Extent
from rankscope._base.masking.scanning.naming import Hint, hint_of, is_plain, is_secret

_KEY_MARK = "PRIVATE KEY"
_KEY_BEGIN = r"BEGIN[ A-Z0-9]{0,40} PRIVATE KEY(?: BLOCK)?(?: ?-{4,5})?"
# This matches a full line of a key, or its shorter last line. In a `repr`, the lines are separated
# by a literal `\n`.
_KEY_LINE = (
    r"(?:(?<=\\n)|(?<![A-Za-z0-9+/\\]))"
    r"""(?:[A-Za-z0-9+/=]{40,}|[A-Za-z0-9+/=]{4,39}(?=\\|["',]*\s{0,8}(?:$|-{4})))"""
)
# A key ends only after this many other lines. Ranks that share a file interleave their lines, so an
# END line may belong to another rank's key.
_LINES_AFTER_KEY = 8

_OPEN_END = r"\n(?<=[:|>\[+ \t\r-]\n)"
_OPENING = r"""((?:\S{0,80}[\]:)] ?)?\s*)["']?([\w.-]{1,80})["']? ?[:=] ?(\[|[|>][-+]?)?"""
_ITEM_START = r"""\s*(?:- +|["']?value["']?: +)?["']?"""
_NO_SCALAR = r"""[\w.-]{1,80}["']?:(?: |$)|[{}\[\]#]|-----"""
_MAX_OPENING_LENGTH = 200


class Blocks:
    """Follows one text or stream, line by line. Lines may have a prefix, such as `[rank0]:`."""

    def __init__(self) -> None:
        self._key_lines_left = 0
        self._name = self._indent = ""

    def find(self, text: str) -> list[Extent]:
        """Find the secrets in the stream's next complete lines."""
        found: list[Extent] = []
        is_open = self._key_lines_left or self._name
        if is_open or _KEY_MARK in text or re.search(_OPEN_END, f"{text}\n"):
            offset = 0
            for line in text.split("\n"):
                in_key = self._in_key(line) if self._key_lines_left or _KEY_MARK in line else []
                for start, end in in_key + self._under_name(line):
                    found.append((offset + start, offset + end))
                offset += len(line) + 1
        return found

    def _in_key(self, line: str) -> list[Extent]:
        begin = re.search(_KEY_BEGIN, line)
        if not (begin or self._key_lines_left):
            return []
        start = begin.end() if begin and not self._key_lines_left else 0
        found = [
            run.span()
            for run in re.compile(_KEY_LINE).finditer(line, start)
            if re.search("[A-Z]|=$", run[0]) and (len(run[0]) >= 40 or _may_end_key(run[0]))
        ]
        self._key_lines_left = _LINES_AFTER_KEY if begin or found else self._key_lines_left - 1
        return found

    def _under_name(self, line: str) -> list[Extent]:
        if self._name and line.startswith((f"{self._indent} ", f"{self._indent}- ")):
            item = re.sub(_ITEM_START, "", line[len(self._indent) :], count=1)
            start, value = len(line) - len(item), item.rstrip("\"', \t\r")
            if not re.match(_NO_SCALAR, value):
                return [(start, start + len(value))] if is_secret(self._name, value) else []
        else:
            self._name = ""
        line = line.rstrip()
        if len(line) <= _MAX_OPENING_LENGTH and line.endswith((":", "|", ">", "[", "+", "-")):
            opening = re.fullmatch(_OPENING, line)
            if opening and hint_of(opening[2]) >= Hint.TOKEN:
                self._indent, self._name = opening[1], opening[2]
        return []


def _may_end_key(run: str) -> bool:
    # The second case is a PGP checksum.
    is_padded = len(run) % 4 == 0 or (run.startswith("=") and len(run) == 5)
    return is_padded and not is_plain(run) and "=" not in run.strip("=")
