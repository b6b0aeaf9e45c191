"""What a job's ordinary lines show: the time, the step, and the loss."""

import re
from contextlib import suppress
from datetime import datetime

KEYWORDS = tuple(f"{mark}{word}" for mark in " =:" for word in ("nan", "NaN", "inf,", "inf "))
_STEP = re.compile(
    r"\b(?:global_)?(?:step|iter(?:ation)?|update)s?['\"]?[ :=#\[]{1,12}(\d{1,12})\b", re.IGNORECASE
)
_LOSS = re.compile(
    r"(?<![a-z_/])(?:train(?:ing)?[ _/]|lm[ _]|total_)?loss['\"]?[ :=]{1,12}['\"]?(?:tensor\()?"
    r"(-?(?:nan|inf)\b|-?\d)",
    re.IGNORECASE,
)
_HELD_OUT = re.compile(r"(val|eval|test|best)\w{0,8} loss", re.IGNORECASE)
_BAR = re.compile(r"\| ?([1-9]\d{0,11})/\d+ \[")
_NOT_TRAINING = re.compile(r"[Ll]oading|Captur|Fetching|Map\b")
_DATE = re.compile(r"(20\d\d)-(\d\d)-(\d\d)[T _](\d\d):(\d\d):(\d\d)")
# As glog prints it, with no year. torch's C++ code leaves out the month's leading zero.
_GLOG_DATE = re.compile(r"\b[IWEF](\d\d?)(\d\d) (\d\d):(\d\d):(\d\d)\.")


def step_in(text: str) -> int | None:
    return int(match[1]) if (match := _STEP.search(text)) else None


def loss_in(text: str) -> str | None:
    """The start of the training loss: `nan`, `inf`, or else a digit."""
    match = _LOSS.search(text) if "oss" in text and not _HELD_OUT.search(text) else None
    return match[1].lower() if match else None


def has_bar(text: str) -> bool:
    return _BAR.search(text) is not None and not _NOT_TRAINING.search(text)


def time_in(line: str, year: int) -> float | None:
    """A log seldom names its time zone, so it is taken to be this machine's."""
    head = line[:120]
    with suppress(ValueError):
        if match := _DATE.search(head):
            return _timestamp(*map(int, match.groups()))
        if match := _GLOG_DATE.search(head):
            return _timestamp(year, *map(int, match.groups()))
    return None


def _timestamp(year: int, month: int, day: int, hour: int, minute: int, second: int) -> float:
    return datetime(year, month, day, hour, minute, second).timestamp()
