"""Finding secrets that follow their names: in YAML, JSON, a `repr`, a table, a command or a URL."""

import functools
import re
from collections.abc import Iterator

from rankscope._base.masking.scanning import Extent
from rankscope._base.masking.scanning.naming import (
    Hint,
    hint_of,
    is_placeholder,
    is_secret,
    looks_random,
)

# Each key is a word that is quick to search for. Its value matches the rest of the name.
_KEYWORDS = {
    "token": "",
    "key": "",
    "secret": "",
    "pass": "(?:word|wd|phrase)?",
    "pwd": "",
    "auth": "(?:orization)?",
    "cred": "(?:ential)?",
    "cookie": "",
    "conn": "(?:ection)?[_ -]?str(?:ing)?",
    "sig": "(?:nature)?",
    "webhook": "",
    "bearer": "",
    "_pat": "",
    "_dsn": "",
}
_SEPARATOR = (
    r"""(?:\\{0,3}["'])?\]?"""
    r"(?: {0,80}(?P<sign>:(?!:)|=>|=(?!=)|%3d|\.{3,100}|[|?,])[ \t]{0,80}"
    r"|(?P<gap>[ \t]{1,80})(?:is:? )?)"
)
# Counts and rates are by far the most common values, so the expression itself rejects them.
_NO_QUANTITY = (
    r"(?![ \t]|(?:\d+[.,/]\d[\d.,/e+-]{0,20}|\d{1,3}|(?(rest)\d{1,15}|(?!)))(?:[\s,;)}]|$))"
)
_QUOTED = r"""[bfru]?(\\{0,3}["'])"""
# A bare value ends at a space, a quote, an escape, or the next pair.
_BARE = r"""(?:[^\s"'\\,;&]+|[,;&](?![\w.-]{1,40}[=:]))"""
_REST_OF_LINE = r"""(?:(?!,? {1,8}(?:[\w.-]{1,40}[=:]|[#|│])|\\n)[^\n])*"""
_HEADER_VALUE = r"""[^\n"'\\]*"""
_SCHEME = r"(?i)(?:bearer|basic|token|digest|negotiate|api-?key|key|bot) +"
_CODE = r"(?:self|args|cfg|config|settings|os)\.[\w.]+$|[a-z_][a-z_./]*[(\[]|(?:Optional|Union)\["
_QUERY_NAME = r"(?i)(?:token|key|secret|password|signature|sig|credential)$"
# Such a name is part of a sentence and not a field, as in `InvalidPassword: ...`.
_NOT_A_FIELD = r"(?i)(?:invalid|missing|bad|wrong|expired|no_)"
_NAME_CHARACTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-"
_JUDGED_LENGTH, _MAX_ITEMS, _SHORT_TEXT = 128, 64, 128

# These find credentials that have no name beside them. Each key is a text to search for first, and
# each expression has the secret as its only group.
_LOGINS = {
    # This is a URL's user and password, or a token alone. A port followed by a separator is not a
    # password.
    "://": (
        r"""://([\w.~%+@-]{0,256}:(?!\d{1,5}[,;'|)\]])[^\s/?#"<>\\]{1,512}"""
        r"|[\w.~%+-]{16,512})(?=@)"
    ),
    "curl ": r""" (?:-u|--user)[ =]["']?([^\s:"']{1,80}:[^\s"']+)""",
    "login": r"""login(?: (?:--\w+ ){0,3}|\(key=["'])((?:local-)?[0-9a-f]{40})""",  # wandb
    "q~": r"(?<![\w.~-])([\w.~-]{3}\dq~[\w.~-]{31,})",  # An Azure client secret
}


@functools.cache
def _name_pattern(keyword: str) -> re.Pattern[str]:
    rest = r"(?P<rest>s(?:_?\d{1,3})?|s?(?:[_-][a-z]{1,20}){1,3})?(?:_?\d{1,3})?"
    return re.compile(f"(?P<name>{keyword}{_KEYWORDS[keyword]}{rest}){_SEPARATOR}{_NO_QUANTITY}")


@functools.cache
def _any_keyword() -> re.Pattern[str]:
    """Match any keyword. On a short text, this is quicker than one search for each."""
    return re.compile("|".join([*_KEYWORDS, *_LOGINS]))


class _Pair:
    """A name that holds a keyword, and the text that follows it."""

    def __init__(self, text: str, found: re.Match[str]) -> None:
        self._text, self._start = text, found.end()
        before = text[max(found.start() - 80, 0) : found.start()].rpartition("\n")[2]
        self._before = before.rstrip(_NAME_CHARACTERS)
        name = before[len(self._before) :] + text[found.start() : found.end("name")]
        if self._before.endswith("\\") and name.startswith(("n", "t")):
            self._before, name = "", name[1:]
        self._in_sentence = self._before[-2:-1].islower() and self._before[-1] == " "
        if name.lower() in ("key", "token") and self._before.endswith(" "):  # As in `API key`.
            longer = f"{self._before[:-1].rpartition(' ')[2]} {name}"
            name = longer if hint_of(longer) >= Hint.CREDENTIAL else name
        self._name, self._sign, self._gap = name, found["sign"], found["gap"]

    def secrets(self) -> Iterator[Extent]:
        text, start, name = self._text, self._start, self._name.lower()
        in_query = self._sign == "=" and self._before.endswith(("?", "&", "&amp;"))
        if in_query and re.search(_QUERY_NAME, name):
            yield self._extent(r"""[^\s&#'"\\)]*""", start)
        elif name == "bearer":
            yield from self._bearer(start)
        elif hint_of(self._name):
            yield from self._items(start + 1) if text.startswith("[", start) else self._value(start)

    def _extent(self, pattern: str, start: int) -> Extent:
        found = re.compile(pattern).match(self._text, start)
        return found.span() if found else (start, start)

    def _bearer(self, start: int) -> Iterator[Extent]:
        if re.match(r"(?=[a-z_.-]*[A-Z\d])[\w.~+/-]{16}", self._text[start : start + 64]):
            yield self._extent(r"[\w.~+/=-]+", start)

    def _items(self, start: int) -> Iterator[Extent]:
        item = re.compile(r"""[ ,]{0,80}(\\{0,3}["'])([^\n"'\\]{0,4096})\1""")
        for _ in range(_MAX_ITEMS):
            if not (found := item.match(self._text, start)):
                return
            if self._judge(found[2]):
                yield found.span(2)
            start = found.end()

    def _value(self, start: int) -> Iterator[Extent]:
        text, name = self._text, self._name.lower()
        quote = re.compile(_QUOTED).match(text, start)
        start = quote.end() if quote else start
        head = text[start : start + _JUDGED_LENGTH]
        if name.endswith(("authorization", "auth")) and (scheme := re.match(_SCHEME, head)):
            if self._is_assignment() and not is_placeholder(head[scheme.end() :].partition(" ")[0]):
                yield self._extent(_HEADER_VALUE if quote else f"{_BARE}*", start + scheme.end())
        elif quote:
            inside = rf"(?:(?!{re.escape(quote[1])})(?:\\.|.))*"
            if self._judge(re.match(inside, head)[0]):  # type: ignore[index]
                yield self._extent(inside, start)
        elif value := re.match(f"{_BARE}+", head):
            yield from self._bare_value(start, value[0].rstrip(",;)]}"), head[value.end() :])

    def _bare_value(self, start: int, value: str, after: str) -> Iterator[Extent]:
        name = self._name.lower()
        is_code = re.match(_CODE, value) or (self._sign == "=" and value.lower() == name)
        is_words = value.isalpha() and re.match(r" [a-z]", after)
        is_prose = is_words and (self._in_sentence or name.endswith("authorization"))
        if is_code or (is_prose and not looks_random(value)) or not self._judge(value):
            return
        if re.search(r"(?:cookie|conn(?:ection)?.?str(?:ing)?)$", name):
            pattern = _HEADER_VALUE
        elif hint_of(self._name) is Hint.PASSWORD and self._sign == ":" and not self._in_sentence:
            is_nested = re.search("""["'{(]""", self._before)
            pattern = f"{_BARE}*" if is_nested else _REST_OF_LINE  # A password may contain spaces.
        else:
            pattern = f"{_BARE}*"
        whole = self._text[slice(*self._extent(pattern, start))]
        yield start, start + len(whole.rstrip(",;)]} "))

    def _is_assignment(self) -> bool:
        """Return whether the punctuation leaves no doubt that the value belongs to the name."""
        if self._name.startswith("-"):
            return not self._text.startswith(("-", "'-", '"-'), self._start)
        if self._sign == ",":
            return self._before.endswith(("('", '("')) and not self._before[-3:-2].isalnum()
        # `find` turns a table's non-ASCII bar into "?", so check for a table.
        if self._sign == "?":
            return self._before.rstrip(" ").endswith(("│", "┃"))
        if self._gap:
            return self._gap != " " and not self._in_sentence
        is_label = self._before.endswith("/") or re.match(_NOT_A_FIELD, self._name)
        return self._sign == "=" or not is_label

    def _judge(self, value: str) -> bool:
        if self._is_assignment():
            return is_secret(self._name, value)
        is_telling = hint_of(self._name) >= Hint.TOKEN
        return is_telling and looks_random(value) and not is_placeholder(value)


def find(text: str) -> list[Extent]:
    """Find the secrets that follow a name. All rules must treat all digits alike."""
    # Each character is replaced by exactly one, so that positions stay the same.
    lower = text.replace("\xa0", " ").encode("ascii", "replace").lower().decode()
    found: list[Extent] = []
    if len(text) <= _SHORT_TEXT and not _any_keyword().search(lower):
        return found
    for keyword in _KEYWORDS:
        start = lower.find(keyword)
        while start >= 0 and (name := _name_pattern(keyword).search(lower, start)):
            start = name.end("name")
            for extent in _Pair(text, name).secrets():
                found.append(extent)
                start = max(start, extent[1])
    for mark, pattern in _LOGINS.items():
        if mark in lower:
            found += (login.span(1) for login in re.finditer(pattern, lower))
    return found
