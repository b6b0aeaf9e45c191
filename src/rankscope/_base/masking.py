"""Masking secrets in text that is about to leave the process."""

import re
import shlex
import time
from collections.abc import Sequence
from typing import Any

from rankscope._base import names, secrets
from rankscope._base.errors import count_dropped, warn_once
from rankscope._base.state import process

MASK = "***"
# The CPU time that the user's patterns may take over one text: on the job's thread, and on ours.
QUICK_S, PATIENT_S = 0.002, 1.0

# A user and password, or a token alone. A port that a separator follows is no password.
_URL_CREDENTIALS = re.compile(
    r"""(?<=://)(?:[\w.~%+@-]{0,256}:(?!\d{1,5}[,;'|)\]])[^\s/?#"<>\\]{1,512}|[\w.~%+-]{16,512})(?=@)"""
)
_URL_PARAMETER = re.compile(
    r"""([?&][\w.-]{0,40}(?:token|key|secret|password|signature|sig|credential)=)[^\s&#'"]+""",
    re.IGNORECASE,
)


def _compile(pattern: re.Pattern[str]) -> Any:
    """With `regex`, which unlike `re` can let go of the GIL and give up."""
    import regex

    flags = (regex.RegexFlag[flag.name or ""] for flag in re.RegexFlag if flag & pattern.flags)
    return regex.compile(pattern.pattern, sum(flags))


class Masker:
    def __init__(self, patterns: Sequence[re.Pattern[str]] = (), enabled: bool = True) -> None:
        self.deferring = False
        """A pattern has proved slow. `mask` now leaves all of them to `apply_patterns`."""
        self.patterns: tuple[re.Pattern[str], ...] = ()
        self._enabled = enabled
        self._patterns: dict[re.Pattern[str], Any] = {}
        self._known: set[str] | None = None
        self._values: list[str] = []
        self._words: re.Pattern[str] | None = None
        self.add_patterns(patterns)

    def add_patterns(self, patterns: Sequence[re.Pattern[str]]) -> None:
        if self._enabled:
            new = {each: _compile(each) for each in patterns if each not in self._patterns}
            self._patterns = self._patterns | new
            self.patterns = tuple(self._patterns)

    def _catch_up(self) -> None:
        known = process.secrets
        words = [re.escape(value) for value in known if secrets.is_plain(value)]
        self._words = re.compile(rf"(?<!\w)(?:{'|'.join(words)})(?!\w)") if words else None
        self._values = sorted((v for v in known if not secrets.is_plain(v)), key=len, reverse=True)
        self._known = known

    def mask(self, text: str) -> str:
        if len(text) >= secrets.MIN_LENGTH:
            text = self._mask_known(text)
        if self._patterns and not self.deferring:
            masked = self._substitute(text, QUICK_S)
            if masked is not None:
                return masked
            self.deferring = True
        return text

    def _mask_known(self, text: str) -> str:
        if not self._enabled:
            return text
        if self._known is not process.secrets:
            self._catch_up()
        for value in self._values:
            if value in text:
                text = text.replace(value, MASK)
        if self._words and text not in names.OWN_WORDS:
            text = self._words.sub(MASK, text)
        if "://" in text:
            text = _URL_PARAMETER.sub(rf"\1{MASK}", _URL_CREDENTIALS.sub(MASK, text))
        return text

    def mask_now(self, text: str, limit_s: float = PATIENT_S) -> str:
        """For text that does not pass through a pipeline's queues."""
        text = self.mask(text)
        return self.apply_patterns(text, limit_s) if self.deferring else text

    def mask_lines(self, lines: list[str]) -> list[str]:
        if self._patterns and not self.deferring:  # A pattern may be anchored to a line's ends.
            return [self.mask(line) for line in lines]
        text = "\n".join(lines)
        masked = self._mask_known(text)
        return lines if masked is text else masked.split("\n")

    def command(self, arguments: Sequence[str]) -> str:
        """A command line. Here a secret's place gives it away, however short it is."""
        for value in secrets.in_arguments(arguments) if self._enabled else ():
            alone = re.compile(rf"""(?<![^\s=:"']){re.escape(value)}(?![^\s"',;&}}])""")
            arguments = [alone.sub(MASK, argument) for argument in arguments]
        return shlex.join(map(self.mask_now, arguments))

    def apply_patterns(self, value: Any, limit_s: float) -> Any:
        """Mask a clean value. A text on which a pattern runs out of time is masked whole."""
        if isinstance(value, list):
            return [self.apply_patterns(item, limit_s) for item in value]
        if isinstance(value, dict):
            return {
                self.apply_patterns(key, limit_s): (
                    item if key in names.VERBATIM else self.apply_patterns(item, limit_s)
                )
                for key, item in value.items()
            }
        if not isinstance(value, str):
            return value
        lines = [self._substitute(line, limit_s) for line in value.split("\n")]
        if None in lines:
            warn_once("a secret pattern is too slow on some text, which is masked whole instead")
            count_dropped("logs", "secret_pattern_timeout")
        return "\n".join(MASK if line is None else line for line in lines)

    def _substitute(self, text: str, limit_s: float) -> str | None:
        if text in names.OWN_WORDS:
            return text
        began = time.thread_time()
        # `regex` counts all threads' CPU time against its timeout, so ask our own clock.
        while time.thread_time() - began < limit_s / 2:
            try:
                for pattern in self._patterns.values():
                    text = pattern.sub(MASK, text, concurrent=limit_s > QUICK_S, timeout=limit_s)
            except TimeoutError:
                continue
            return text
        return None
