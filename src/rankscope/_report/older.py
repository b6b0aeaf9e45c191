"""Lifting the lifecycle events of earlier releases into today's. No other code knows of them.

The first release had events for hangs and stragglers, and none for findings or evidence. The second
had both, with untyped details, and with everything about a rank among its parts.
"""

import json
import re
from collections.abc import Sequence

from rankscope._base import names
from rankscope._base.records import Attributes
from rankscope._model import codec
from rankscope._model.finding import Failure, GpuFault, Waits
from rankscope._model.parts.loss import NonFinite
from rankscope._model.parts.memory import MemoryGrowth
from rankscope._model.parts.timing import Slowdown, SlowInput, Straggling
from rankscope._report.reading.processes import Record

_DETAILS = {
    "gpu_error": GpuFault,
    "nonfinite": NonFinite,
    "memory_growth": MemoryGrowth,
    "straggler": Straggling,
    "slow_input": SlowInput,
    "slowdown": Slowdown,
}
_RANK_FIELDS = "moves longest_pause_s printed shortages failed_probes native_stack"
_FINDING_EVENTS = {
    names.HANG: names.FINDING,
    names.STRAGGLER: names.FINDING,
    names.HANG_END: names.FINDING_END,
    names.STRAGGLER_END: names.FINDING_END,
}


def lift(records: Sequence[Record]) -> list[Record]:
    """One supervisor's records. Those of this release come back as they are."""
    found = list(records)
    if not any(record.name == names.FINDING for record in records):
        found = [_as_finding(each) if each.name in _FINDING_EVENTS else each for each in found]
    return [record._replace(attributes=record.attributes | _missing(record)) for record in found]


def _missing(record: Record) -> Attributes:
    facts = record.attributes
    if record.name == names.ATTEMPT_END and names.SUMMARY not in facts:
        return {names.SUMMARY: record.body.partition(": ")[2]}
    if record.name == names.EVIDENCE and names.EVIDENCE_VERSION not in facts:
        return {names.EVIDENCE_JSON: json.dumps(lift_rank(json.loads(facts[names.EVIDENCE_JSON])))}
    if record.name in (names.FINDING, names.FINDING_END) and "finding.is_stall" not in facts:
        return lift_finding(facts) | {"finding.was_replaced": record.body.startswith("replaced:")}
    return {}


def lift_rank(rank: codec.Plain) -> codec.Plain:
    parts = rank["parts"]
    fields = {name: parts.pop(name) for name in _RANK_FIELDS.split() if name in parts}
    for name, field in (("steps", "count"), ("errors", "errors")):
        if name in parts:
            parts[name] = {field: parts[name]}
    if "groups" in parts.get("collectives", {}):
        parts["collectives"]["is_dumped"] = True
    return rank | fields


def lift_finding(facts: Attributes) -> Attributes:
    details, at = dict(facts.get(names.FINDING_EVIDENCE, {})), facts[names.FINDING_AT]
    is_stall = facts["finding.severity"] == "error" and "idle_s" in details
    if "pause_s" in details:
        details["idle_s"] = details["pause_s"]
    for table in ("waits", "stacks") if "stacks" in details else ():
        details[table] = [_with_ranges(row) for row in details.get(table, ())]
    kind = _DETAILS.get(facts["finding.detector"], Waits if "stacks" in details else Failure)
    times = {
        "finding.began_at": details.get("since") or at - details.get("idle_s", 0.0),
        "finding.noticed_at": at,
        "finding.step": details.get("step"),
        "finding.cost_s": details.get("cost_s"),
    }
    return {key: value for key, value in times.items() if key not in facts} | {
        "finding.is_stall": is_stall,
        names.FINDING_EVIDENCE: details,
        names.FINDING_EVIDENCE_TYPE: kind.__name__,
    }


def _with_ranges(row: Attributes) -> Attributes:
    """Its ranks were stored only in words, as `ranks 0-2, 5`."""
    runs = re.findall(r"(\d+)(?:-(\d+))?", row["ranks"].partition("...")[0])
    return row | {"rank_ranges": [(int(first), int(last or first)) for first, last in runs]}


def _as_finding(record: Record) -> Record:
    """A hang's or a straggler's event, as the second release would have recorded its finding."""
    facts = record.attributes
    if record.name in (names.HANG, names.HANG_END):
        own = {
            "kind": "hang",
            "severity": "error",
            "advice": "Read the stack of the rank that the others wait for.",
            "ranks": facts.get(names.HANG_SUSPECTS, []),
            "certain": facts.get(names.CULPRIT_CERTAIN, False),
            "evidence": {
                "idle_s": facts[names.HANG_IDLE],
                "stacks": facts.get(names.HANG_GROUPS, []),
                "cause": facts.get(names.CULPRIT_CAUSE, ""),
                "detail": facts.get(names.CULPRIT_DETAIL, ""),
            },
        }
    else:
        unknown = {"phase": None, "cause": "unknown", "detail": "", "cost_s": 0.0, "late_ranks": 1}
        own = {
            "kind": "straggler",
            "severity": "warning",
            "advice": "Compare its data and its host's load with the others'.",
            "ranks": [facts[names.RANK]],
            "key": str(facts[names.RANK]),
            "cost_s": None,
            "evidence": unknown
            | {"lag_s": facts.get(names.LAG, 0.0), "share": facts.get(names.LAG_SHARE, 0.0)}
            | {"function": facts.get(names.FUNCTION)},
        }
    hosts = [facts[names.CULPRIT_HOST]] if names.CULPRIT_HOST in facts else []
    own |= {"detector": own["kind"], "summary": record.body, "at": record.time, "hosts": hosts}
    lifted = {names.FINDING_PREFIX + name: value for name, value in own.items()}
    return record._replace(name=_FINDING_EVENTS[record.name], attributes=facts | lifted)
