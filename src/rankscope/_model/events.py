"""Findings, exits and culprits as the attributes of OpenTelemetry events, and back."""

from collections.abc import Iterator
from contextlib import suppress

import msgspec

from rankscope._base import names
from rankscope._base.records import ERROR, INFO, WARN, Attributes
from rankscope._model import codec
from rankscope._model.evidence import Exit
from rankscope._model.finding import Details, Finding
from rankscope._model.verdict import Culprit

SEVERITIES = {"error": ERROR, "warning": WARN, "info": INFO}
"""A finding's severity, as that of its log record."""

_EXIT_KEYS = {
    "rank": names.RANK,
    "host": names.HOST,
    "ending": names.ENDING,
    "code": names.EXIT_CODE,
    "time": names.EXIT_TIME,
    "error_type": names.EXCEPTION_TYPE,
    "message": names.EXCEPTION_MESSAGE,
    "location": names.LOCATION,
    "out_of_memory": names.OUT_OF_MEMORY,
}
_CULPRIT_KEYS = {
    "rank": names.CULPRIT_RANK,
    "host": names.CULPRIT_HOST,
    "cause": names.CULPRIT_CAUSE,
    "detail": names.CULPRIT_DETAIL,
    "certain": names.CULPRIT_CERTAIN,
}
_FINDING_KEYS = {
    **{name: names.FINDING_PREFIX + name for name in Finding.__struct_fields__},
    "attempt": names.ATTEMPT,
    "details": names.FINDING_EVIDENCE,
}
del _FINDING_KEYS["has_passed"]  # The event's name says that.


def _attributes(fields: dict[str, codec.Plain], keys: dict[str, str]) -> Attributes:
    return {key: fields[name] for name, key in keys.items() if fields.get(name) is not None}


def _fields(attributes: Attributes, keys: dict[str, str]) -> dict[str, codec.Plain]:
    return {name: attributes[key] for name, key in keys.items() if key in attributes}


def of_exit(ended: Exit) -> Attributes:
    return _attributes(codec.to_plain(ended), _EXIT_KEYS)


def to_exit(attributes: Attributes) -> Exit:
    return codec.from_plain(Exit, {"code": None} | _fields(attributes, _EXIT_KEYS))


def of_culprit(culprit: Culprit | None) -> Attributes:
    return _attributes(codec.to_plain(culprit), _CULPRIT_KEYS) if culprit else {}


def to_culprit(attributes: Attributes) -> Culprit | None:
    fields = _fields(attributes, _CULPRIT_KEYS)
    return codec.from_plain(Culprit, {"rank": None} | fields) if fields else None


def of_finding(finding: Finding) -> Attributes:
    """Fields that have their default values are included, so that queries can rely on them."""
    fields = codec.to_plain(msgspec.structs.asdict(finding))
    return _attributes(fields, _FINDING_KEYS) | {
        names.FINDING_AT: finding.noticed_at,
        names.FINDING_EVIDENCE_TYPE: type(finding.details).__name__,
    }


def to_finding(attributes: Attributes) -> Finding:
    """Details that were cut to fit a record, or whose type is not known here, are left out."""
    fields = _fields(attributes, _FINDING_KEYS)
    plain, details = fields.pop("details", {}), Details()
    for kind in _subclasses(Details):
        if kind.__name__ == attributes.get(names.FINDING_EVIDENCE_TYPE):
            with suppress(codec.Invalid):
                details = codec.from_plain(kind, plain)
    return codec.replace(codec.from_plain(Finding, fields), details=details)


def _subclasses(kind: type[Details]) -> Iterator[type[Details]]:
    for each in kind.__subclasses__():
        yield each
        yield from _subclasses(each)
