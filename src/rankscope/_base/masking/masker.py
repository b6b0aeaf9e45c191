"""Masking secrets. All text that leaves the process passes through a `Masker`."""

import re
import shlex
import time
from collections.abc import Iterator, Sequence
from typing import Any

from rankscope._base import names
from rankscope._base.errors import count_dropped, warn_once
from rankscope._base.masking import secrets
from rankscope._base.masking.scanning import Extent, naming, pairs, shapes, without_numbers
from rankscope._base.masking.scanning.blocks import Blocks
from rankscope._base.masking.spellings import spellings
from rankscope._base.state import process
from rankscope._base.text import without_colour

MASK = "***"
# The user's patterns may take this much CPU time on one text: `QUICK_S` on the job's thread, and
# `PATIENT_S` on a background thread.
QUICK_S, PATIENT_S = 0.002, 1.0


def _replace(text: str, extents: list[Extent]) -> str:
    """Mask all extents together, since masking part of a secret would hide it from other rules."""
    parts: list[str] = []
    done = 0
    for start, end in sorted(extents):
        if start < end and (start > done or not parts):
            parts += [text[done:start], MASK]
            done = end
        elif start < end:
            done = max(done, end)
    return "".join(parts) + text[done:] if parts else text


def _scan(text: str) -> list[Extent]:
    return pairs.find(text) + (shapes.find(text) if len(text) >= shapes.MIN_LENGTH else [])


def _scan_lines(text: str) -> list[Extent]:
    """Scan one line of each kind first, and the whole text only if that finds something."""
    sample = b"\n".join(set(without_numbers(text))).decode()
    found = pairs.find(text) if pairs.find(sample) else []
    return found + (shapes.find(text) if shapes.may_find(sample) else [])


def _occurrences(value: str, text: str) -> Iterator[Extent]:
    start = text.find(value)
    while start >= 0:
        yield start, start + len(value)
        start = text.find(value, start + len(value))


def _compile(pattern: re.Pattern[str]) -> Any:
    """Compile with `regex`, which unlike `re` can release the GIL and time out."""
    import regex

    flags = (regex.RegexFlag[flag.name or ""] for flag in re.RegexFlag if flag & pattern.flags)
    return regex.compile(pattern.pattern, sum(flags))


class Masker:
    def __init__(self, patterns: Sequence[re.Pattern[str]] = (), enabled: bool = True) -> None:
        self.deferring = False
        """Set once a user's pattern was too slow. `mask` then leaves them to `apply_patterns`."""
        self.patterns: tuple[re.Pattern[str], ...] = ()
        self.spared: Sequence[str] = ()
        """Known error messages, which stay readable even if a password is one of their words."""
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

    def _load_secrets(self) -> None:
        known = process.secrets
        words = {value for value in known if naming.is_plain(value)}
        whole_words = rf"(?<!\w)(?:{'|'.join(map(re.escape, words))})(?!\w)"
        self._words = re.compile(whole_words) if words else None
        self._values = list(set().union(*map(spellings, known - words)))
        self._known = known

    def _find(self, text: str) -> list[Extent]:
        """Find the secrets that are known by their value, their name or their shape."""
        if self._known is not process.secrets:
            self._load_secrets()
        found = _scan_lines(text) if "\n" in text else _scan(text)
        for value in self._values:
            if value in text:
                found += _occurrences(value, text)
        if self._words and text not in names.OWN_WORDS:
            found += (w.span() for w in self._words.finditer(text) if not self._is_spared(w))
        return found

    def _is_spared(self, word: re.Match[str]) -> bool:
        return any(
            word.string.startswith(phrase, word.start() - at)
            for phrase in self.spared
            if 0 <= (at := phrase.find(word[0])) <= word.start()
        )

    def _mask_secrets(self, text: str) -> str:
        if not self._enabled or len(text) < secrets.MIN_LENGTH:
            return text
        plain = without_colour(text)  # A colour code may stand between a name and its value.
        in_blocks = Blocks().find(plain) if "\n" in plain or "PRIVATE" in plain else []
        masked = _replace(plain, in_blocks + self._find(plain))
        return text if masked == plain else masked

    def mask(self, text: str) -> str:
        return self._mask_patterns(self._mask_secrets(text))

    def _mask_patterns(self, text: str) -> str:
        if self._patterns and not self.deferring:
            masked = self._substitute(text, QUICK_S)
            if masked is not None:
                return masked
            self.deferring = True
        return text

    def hides(self, name: object, value: str) -> bool:
        """Return whether a field's name shows that its value is a secret."""
        return self._enabled and type(name) is str and naming.is_secret(name, value)

    def mask_now(self, text: str, limit_s: float = PATIENT_S) -> str:
        """Mask text completely, even with slow patterns, for callers outside the pipeline."""
        text = self.mask(text)
        return self.apply_patterns(text, limit_s) if self.deferring else text

    def mask_lines(self, lines: list[str], blocks: Blocks) -> list[str]:
        """Mask a stream's next lines. `blocks` remembers a secret that earlier lines began."""
        if not self._enabled:
            return lines
        text = "\n".join(lines)
        masked = _replace(text, blocks.find(text) + self._find(text))
        lines = lines if masked is text else masked.split("\n")
        # Patterns are applied line by line, as they may be anchored to a line's ends.
        return list(map(self._mask_patterns, lines)) if self._patterns else lines

    def mask_blocks(self, text: str, blocks: Blocks) -> str:
        """Mask a text if it is part of a secret that spans several texts, such as a PEM key."""
        found = blocks.find(text) if self._enabled else []
        return _replace(text, found + self._find(text)) if found else text

    def mask_fragment(self, before: str, fragment: str, is_cut: bool) -> str:
        """Mask part of a line. `before` was already sent, and `is_cut` says the rest is missing."""
        if not self._enabled:
            return fragment
        line, skipped = before + fragment, len(before)
        found = self._find(line) + (self._find_cut_off(line) if is_cut else [])
        return _replace(fragment, [(max(a - skipped, 0), b - skipped) for a, b in found])

    def _find_cut_off(self, line: str) -> list[Extent]:
        found = shapes.find_cut_off(line)
        for value in self._values:
            starts = _occurrences(value[: secrets.MIN_LENGTH], tail := line[-len(value) :])
            found += (
                (len(line) - len(tail) + start, len(line))
                for start, _ in starts
                if value.startswith(tail[start:])
            )
        return found

    def mask_data(self, value: Any, key: object = None) -> Any:
        """Mask every string in evidence or a finding, except the words that detectors read."""
        if isinstance(value, str):
            return self._mask_own(value) if key in names.OWN_FIELDS else self.mask_now(value)
        if isinstance(value, dict):
            return {self._mask_own(k): self.mask_data(item, k) for k, item in value.items()}
        if isinstance(value, list | tuple):
            return [item if type(item) is float else self.mask_data(item, key) for item in value]
        return value

    def _mask_own(self, word: Any) -> Any:
        """Mask a key or a word of ours. Short ones stay, even if a password or pattern matches."""
        is_long = type(word) is str and len(word) >= shapes.MIN_LENGTH
        return self._mask_secrets(word) if is_long else word

    def command(self, arguments: Sequence[str]) -> str:
        """Mask and join a command line. A secret option's value is masked however short it is."""
        for value in secrets.in_arguments(arguments) if self._enabled else ():
            alone = re.compile(rf"""(?<![^\s=:"']){re.escape(value)}(?![^\s"',;&}}])""")
            arguments = [alone.sub(MASK, argument) for argument in arguments]
        return shlex.join(map(self.mask_now, arguments))

    def apply_patterns(self, value: Any, limit_s: float) -> Any:
        """Apply the user's patterns to a cleaned value. A line that times out is masked whole."""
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
        # `regex` counts all threads' CPU time against its timeout, so retry until this thread has
        # really used its share.
        while time.thread_time() - began < limit_s / 2:
            try:
                for pattern in self._patterns.values():
                    text = pattern.sub(MASK, text, concurrent=limit_s > QUICK_S, timeout=limit_s)
            except TimeoutError:
                continue
            return text
        return None
