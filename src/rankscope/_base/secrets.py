"""Masking secrets in text that is about to leave the process."""

import os
import re
from collections.abc import Sequence
from urllib.parse import unquote

MASK = "***"

# Shorter values ("1", "true") would mask innocent text.
_MIN_LENGTH = 6
_SECRET_NAME = re.compile(
    r"(?:^|_)(?:KEY|APIKEY|AUTH|PASS|PAT|CREDENTIALS?)$|(?:TOKEN|SECRET|PASSWORD|PASSWD)(?:$|_)",
    re.IGNORECASE,
)
_HARMLESS_NAME = re.compile(r"_(?:FILE|PATH|DIR|URL|ID|NAME)$|(?:^|_)(?:PAD|EOS|BOS|UNK)_")
_URL_CREDENTIALS = re.compile(r"(?<=://)[^\s/?#]{1,512}(?=@)")
_URL_PARAMETER = re.compile(
    r"([?&][\w.-]{0,40}(?:token|key|secret|password|signature|sig|credential)=)[^\s&#'\"]+",
    re.IGNORECASE,
)


def _looks_secret(name: str, value: str) -> bool:
    if not _SECRET_NAME.search(name) or _HARMLESS_NAME.search(name):
        return False
    return not (value.startswith("/") and os.path.exists(value))


def _secret_values() -> list[str]:
    found: set[str] = set()
    for name, value in list(os.environ.items()):
        if name.startswith("OTEL_") and name.endswith("_HEADERS"):
            for header in value.split(","):
                secret = header.partition("=")[2].strip()
                # "Bearer abc" is also quoted as plain "abc".
                found.update((secret, unquote(secret).rpartition(" ")[2]))
        elif _looks_secret(name, value):
            # Output is masked line by line, so a key of several lines is as many secrets.
            found.update(line.strip() for line in value.splitlines())
    return [value for value in found if len(value) >= _MIN_LENGTH]


class Masker:
    def __init__(self, patterns: Sequence[re.Pattern[str]] = (), enabled: bool = True) -> None:
        self._patterns = patterns
        self._enabled = enabled
        self._values: list[str] = []
        self._environment: list[str] = []
        self.refresh()

    def refresh(self) -> None:
        """Take in variables that were set or changed after start-up, as by a `.env` loader."""
        if self._enabled and (environment := list(os.environ.values())) != self._environment:
            self._environment = environment
            self._values = sorted({*self._values, *_secret_values()}, key=len, reverse=True)

    def mask(self, text: str) -> str:
        if not self._enabled or (len(text) < _MIN_LENGTH and not self._patterns):
            return text
        if len(os.environ) != len(self._environment):
            self.refresh()
        for value in self._values:
            if value in text:
                text = text.replace(value, MASK)
        if "://" in text:
            text = _URL_PARAMETER.sub(rf"\1{MASK}", _URL_CREDENTIALS.sub(MASK, text))
        for pattern in self._patterns:
            text = pattern.sub(MASK, text)
        return text

    def mask_lines(self, lines: list[str]) -> list[str]:
        if self._patterns:  # A user's pattern may be anchored, or match across line ends.
            return [self.mask(line) for line in lines]
        text = "\n".join(lines)
        masked = self.mask(text)
        return lines if masked is text else masked.split("\n")
