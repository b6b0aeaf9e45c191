"""The detectors, on what real runs of every job under tests/faults left as their last evidence."""

import pytest

from rankscope._diagnosis.verdict import decide, diagnose
from rankscope._model import codec, events
from rankscope._model.codec import replace
from rankscope._model.evidence import Evidence, Rank
from support import corpus

STORED = corpus.stored()
CASES = {case.name: case for case in corpus.cases()}


def evidence_of(name, **known):
    ranks = [codec.from_plain(Rank, each) for each in STORED[name]["ranks"]]
    return Evidence(ranks, len(ranks), hang_timeout=corpus.HANG_TIMEOUT_S, **known)


def open_findings(name):
    return [events.to_finding(each) for each in STORED[name]["open_findings"]]


def grade(name, findings):
    shown = {"findings": [finding.public_fields() for finding in findings]}
    return corpus.grade(CASES[name], STORED[name]["faulty"], corpus.alarms(shown))


@pytest.mark.parametrize("name", CASES)
def test_the_recorded_evidence_gives_the_verdict_that_was_given_live(name):
    reasons = frozenset(STORED[name]["stop_reasons"])
    known = {"stop_reasons": reasons, "open_findings": open_findings(name)}
    verdict = decide(evidence_of(name, final=True, **known))
    assert verdict.summary == STORED[name]["live"]
    assert grade(name, verdict.findings) == "right"


@pytest.mark.parametrize("name", [n for n in STORED if any(f.is_stall for f in open_findings(n))])
def test_a_stall_is_found_afresh_in_how_the_ranks_stood_before_they_ended(name):
    stalled = evidence_of(name)
    stalled.ranks = [
        rank if rank.condition == "exited" else replace(rank, exit=None, idle_s=60.0)
        for rank in stalled.ranks
    ]
    assert grade(name, diagnose(stalled)) == "right"
