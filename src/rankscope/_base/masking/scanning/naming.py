"""Judging whether a value is a secret, by its name and by how it looks."""

import functools
import re
from enum import IntEnum


class Hint(IntEnum):
    """How strongly a name says that its value is a secret."""

    NONE = 0
    KEY = 1
    """The value is often harmless, as with `sort_key`, `max_tokens` and `token_type`."""
    TOKEN = 2
    """The value is a secret, or a piece of a tokenizer's vocabulary."""
    CREDENTIAL = 3
    """The value is a generated secret, as with `api_key` and `hub_token`."""
    PASSWORD = 4
    """The value is a secret that a person may have chosen, so it can be any word."""


# A name is matched in upper case, with `_` between its words.
_SERVICES = "HF|HUB|HUGGING_?FACE|WANDB|OPENAI|ANTHROPIC|GITHUB|GH|GITLAB|SLACK|AWS|AZURE|NGC"
_HARMLESS = (
    r"(?<!WEBHOOK)_(?:FILE|PATH|DIR|URL|URI|NAME|HASH|SHA\d*|DIGEST|IDS?)$|^OLDPWD$"
    r"|(?:^|_)(?:PAD|EOS|BOS|UNK|SEP|CLS|MASK|STOP|SPECIAL)_TOKEN"
    r"|(?:^|_)(?:CACHE|HASH|SORT|PUBLIC|OBJECT|PARTITION|PRIMARY|IDEMPOTENCY|RUN)_KEYS?$"
)
_HINTS = {
    Hint.PASSWORD: (
        r"(?:SECRETS?|PASSWORDS?|PASSWD|PASSPHRASE|(?:^|_)PWD|WEBHOOK(?:_URL)?|SECRET_?KEY"
        r"|(?:DB|SQL|PG|REDIS|SMTP|MAIL|FTP|SSH|PROXY|USER|ADMIN|ROOT)_?PASS"
        r"|CONN(?:ECTION)?_?STR(?:ING)?)_?\d*$"
    ),
    Hint.CREDENTIAL: (
        r"(?:(?:API|ACCESS|PRIVATE|LICENSE|AUTH|ACCOUNT|SIGNING|ENCRYPTION|MASTER|SUBSCRIPTION"
        rf"|{_SERVICES})_?KEY"
        rf"|(?:API|ACCESS|PRIVATE|AUTH|BEARER|REFRESH|SESSION|SECURITY|SECRET|{_SERVICES})_?TOKEN"
        r"|(?:AMZ|GOOG|ACCESS)_(?:SIGNATURE|CREDENTIAL)|AUTHORIZATION|(?:^|_)COOKIE)S?_?\d*$"
    ),
    Hint.TOKEN: r"TOKEN_?\d*$|(?:SECRET|PASSWORD|PASSWD|API_?KEY|(?:HF|API|AUTH)_TOKEN)_",
    Hint.KEY: r"(?:^|_)(?:KEYS?|TOKENS|AUTH|PASS|PAT|CRED(?:ENTIAL)?S?|DSN)_?\d*$|TOKEN_",
}

_WORD = r"[A-Z]?[a-z]{1,14}|[A-Z]{1,12}"
_NUMBER = r"[-+]?\d[\d_,]{0,14}(?:\.\d*)?(?:[eE][-+]?\d+)?"
_PLAIN = rf"{_WORD}|{_NUMBER}|<[^ ]+>|\[\w+\]"
_IDENTIFIER = rf"(?:{_WORD})\d?(?:[-_./ ](?:{_WORD}|\d)\d?)*"
_QUANTITY = rf"{_NUMBER}[A-Za-z]{{0,4}}(?:/[\w.]{{1,15}})?"
_HASH = r"(?:\w+:)?[0-9a-f-]+|[0-9A-F-]+|[a-z2-7]+"
_PATH = (
    r"(?:~|\.{0,2})/(?:[a-z_.][a-z0-9_.-]*|Users)(?:/[\w.@:=-]*)*"
    r"|[\w./-]+\.(?:json|ya?ml|txt|pem|key|env|pt|bin|safetensors|parquet|tar|py)"
)
# These are printed in place of a secret: a default, a type, a reference, or another tool's mask.
_PLACEHOLDER = (
    r"(?i:none|null|nil|true|false|yes|no|on|off|enabled|disabled|auto|str|bool|empty|unset|n/a|set"
    r"|not set|required|missing|redacted)|[*.?~|>+({-]+|<[^<>]+>|\[[A-Za-z_]+\]|%s|\{\w*\}\.?"
    r"|\$[A-Z_]+|\$?\{\{.*|\$[{(].*"
)


@functools.lru_cache(4096)
def hint_of(name: str) -> Hint:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name[-100:]).upper()
    if re.search(_HARMLESS, name):
        return Hint.NONE
    return next((hint for hint, names in _HINTS.items() if re.search(names, name)), Hint.NONE)


def is_plain(value: str) -> bool:
    """Return whether the value is one word or number, which harmless text may also contain."""
    return re.fullmatch(_PLAIN, value) is not None


def is_ordinary(value: str) -> bool:
    """Return whether the value is made of words or is a quantity, like `val_loss` or `1.5B`."""
    return re.fullmatch(f"{_PLAIN}|{_IDENTIFIER}|{_QUANTITY}", value) is not None


def looks_random(value: str) -> bool:
    """Return whether the value switches between cases and digits more often than a name would."""
    if len(value) < 16 or not re.fullmatch(r"[\w.~+/=:,%-]+", value, re.ASCII):
        return False
    return any(
        len(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", run)) >= max(len(run) * 0.3, 4)
        for run in re.findall("[A-Za-z0-9]{12,}", value)
    )


def is_placeholder(value: str) -> bool:
    """Return whether the value only says that there is no secret, or where one is kept."""
    return not value or re.fullmatch(f"{_PLACEHOLDER}|{_PATH}", value) is not None


def is_secret(name: str, value: str) -> bool:
    """Judge a printed or recorded name and value. Under a weak hint, most values are harmless."""
    hint, value = hint_of(name), value[:256]
    if not hint or is_placeholder(value):
        return False
    if hint >= Hint.CREDENTIAL:
        return "://" in value or not name.lower().endswith("webhook")
    if hint is Hint.TOKEN:
        has_digit = re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[!-~]{8,}", value) is not None
        is_long = name.lower() == "token" and re.fullmatch(r"[A-Za-z][\w.-]{11,}", value, re.ASCII)
        return bool(is_long) or (has_digit and not is_ordinary(value)) or looks_random(value)
    if name.lower().endswith(("key", "keys")) and re.fullmatch(f"{_HASH}|.*/.*/.*/.*", value):
        return False  # A hash or a path is the key of a cache entry or of a stored object.
    return looks_random(value) and "://" not in value
