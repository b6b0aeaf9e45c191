"""Parsing a line that is one JSON object with a level, as structured loggers write."""

import json

from rankscope._base.records import Attributes
from rankscope._instruments.tail.grouping import LEVELS

_LEVEL_KEYS = ("level", "levelname", "severity", "lvl", "log.level", "severity_text")


def parse_record(line: str) -> tuple[int, Attributes] | None:
    """The severity and the fields of a line that starts with `{`. None if it is no such record."""
    if not ("level" in line or '"severity' in line or '"lvl"' in line):
        return None
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return None
    stated = (fields.get(key) for key in _LEVEL_KEYS)
    found = (LEVELS.get(word.upper()) for word in stated if isinstance(word, str) and word[1:])
    severity = next(filter(None, found), None)
    return (severity, fields) if severity else None
