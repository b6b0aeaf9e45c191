"""A finding's lag, period and cost, for simulated ranks whose true delays are known."""

import random

import pytest
from test_timing import Job

from rankscope._diagnosis.paces import latest_own_s
from rankscope._diagnosis.verdict import as_of, decide, diagnose
from rankscope._model import events
from rankscope._model.codec import replace
from rankscope._model.evidence import Evidence
from rankscope._model.finding import Finding
from rankscope._model.parts import Parts
from rankscope._model.parts.progress import StepCount
from rankscope._report import older
from support.simulated import ended


class Delayed(Job):
    """Notes when each delayed step began, and the last version of each finding."""

    def __init__(self, monkeypatch, **options):
        super().__init__(**options)
        monkeypatch.setattr("rankscope._probes.timing.pace.time.time", lambda: self.now)
        self.late_steps, self.findings, self.lateness = [], {}, []

    def delay(self, seconds, ranks=(), phase="other", by_s=0.05):
        def extra(rank, step):
            self.findings |= {(each.kind, each.began_at): each for each in self.open}
            self.ranks[rank].parts = [StepCount(step + 2)]  # Its first step, 0, took no time.
            if ranks and rank == ranks[0]:
                self.late_steps.append((step + 1, self.now))
                self.ended_at = self.now + 0.07 + by_s
            return {phase: by_s} if rank in ranks else {}

        return self.run(seconds, extra)

    def last_words(self, after_s=0.0):
        ranks = [rank.evidence() for rank in self.ranks]
        final = Evidence(
            ranks, len(ranks), at=self.now + after_s, final=True, open_findings=self.open
        )
        self.findings |= {(each.kind, each.began_at): each for each in decide(final).findings}
        return list(self.findings.values())


@pytest.fixture
def job(monkeypatch):
    return Delayed(monkeypatch, jitter=0.02)


def check_period(found, job, has_ended):
    first, began_at = job.late_steps[0]
    assert (found.step, found.began_at) == (
        pytest.approx(first, abs=2),
        pytest.approx(began_at, abs=0.25),
    )
    if has_ended:
        assert found.last_step == pytest.approx(job.late_steps[-1][0], abs=2)
        assert found.ended_at == pytest.approx(job.ended_at, abs=0.25)
    else:
        assert (found.last_step, found.ended_at) == (None, None)


@pytest.mark.parametrize("before_s", [0, 2.3, 9, 61, 400])
@pytest.mark.parametrize("after_s", [0, 5, 100], ids=["lasts", "just ended", "passed"])
def test_a_straggler_has_its_true_lag_period_and_cost(job, before_s, after_s):
    [found] = job.delay(before_s).delay(31, [1]).delay(after_s).last_words()
    assert (found.kind, found.ranks, bool(job.open)) == ("straggler", [1], after_s < 100)
    check_period(found, job, has_ended=after_s > 0)
    assert found.details.lag_s == pytest.approx(0.05, rel=0.02)
    assert found.details.share == pytest.approx(0.05 / 0.12, rel=0.03)
    assert found.cost_s == pytest.approx(0.05 * len(job.late_steps), rel=0.02)
    assert f"to step {found.last_step:,}" in found.summary if after_s else " is " in found.summary


def test_a_straggler_ends_with_the_last_step_if_the_job_goes_on_long_after(job):
    [found] = job.delay(31, [1]).last_words(after_s=600)
    assert found.ended_at == pytest.approx(job.ended_at, abs=0.25)


def test_the_first_message_is_true_too(job):
    job.delay(61)
    while not job.open:
        job.delay(0.5, [1])
    [found] = job.open
    assert found.details.lag_s == pytest.approx(0.05, rel=0.02)
    assert found.cost_s == pytest.approx(0.05 * len(job.late_steps), rel=0.05)


def test_a_long_delay_that_starts_late_is_not_also_a_slowdown(job):
    assert job.delay(30).delay(30, [1], by_s=0.2).kinds == [("straggler", 1)]


def test_nor_is_it_one_once_the_late_rank_has_exited(job):
    ranks = [rank.evidence() for rank in job.delay(30).delay(30, [1]).ranks]
    ranks[1] = replace(ranks[1], condition="exited")
    assert diagnose(Evidence(ranks, len(ranks))) == []


def test_a_rank_that_is_late_twice_is_charged_for_each_time_once(job):
    first, second = job.delay(40, [1]).delay(30).delay(40, [1]).last_words()
    assert first.last_step < second.step
    assert first.cost_s + second.cost_s == pytest.approx(0.05 * len(job.late_steps), rel=0.02)


@pytest.mark.parametrize("later_s", [0.02, 0.3])
def test_a_lag_that_changes_is_still_counted_in_full(job, later_s):
    cost_s = 0.1 * len(job.delay(30, [1], by_s=0.1).late_steps)
    job.late_steps.clear()
    cost_s += later_s * len(job.delay(60, [1], by_s=later_s).late_steps)
    stragglers = [each for each in job.last_words() if each.kind == "straggler"]
    assert sum(each.cost_s for each in stragglers) == pytest.approx(cost_s, rel=0.03)
    assert stragglers[-1].ended_at is None


def test_a_delay_in_rare_bursts_costs_what_the_bursts_cost(job):
    draw, bursts = random.Random(0), []

    def extra(rank, step):
        if rank == 1 and draw.random() < 0.15:
            bursts.append(step)
            return {"forward": 0.3}
        return {}

    [found] = job.run(300, extra).open
    assert found.cost_s == pytest.approx(0.3 * len(bursts), rel=0.03)


def test_the_gauge_of_a_steady_lag_is_flat(job):
    job.delay(5).delay(4, [1])
    for _ in range(60):
        on_time, late, _ = (latest_own_s(rank.evidence()) for rank in job.delay(0.5, [1]).ranks)
        assert late - on_time == pytest.approx(0.05, rel=0.05)


@pytest.mark.parametrize(("before_s", "after_s"), [(0, 0), (61, 0), (61, 60)])
def test_slow_input_has_its_true_wait_period_and_cost(job, before_s, after_s):
    job.delay(before_s).delay(60, [0, 1, 2], "data", 0.2).delay(after_s)
    [found] = [each for each in job.last_words() if each.kind == "slow_input"]
    assert found.details.data_s == pytest.approx(0.21, rel=0.06)
    assert found.cost_s == pytest.approx(0.21 * len(job.late_steps), rel=0.03)
    assert found.began_at == pytest.approx(job.late_steps[0][1], abs=1)
    assert found.ended_at == (pytest.approx(job.ended_at, abs=1) if after_s else None)


def test_a_slowdown_has_its_beginning_and_its_cost(job):
    [found] = job.delay(30).delay(40, [0, 1, 2], "forward").last_words()
    first, began_at = job.late_steps[0]
    assert (found.kind, found.began_at) == ("slowdown", pytest.approx(began_at, abs=0.6))
    assert found.step == pytest.approx(first, abs=8)
    assert found.cost_s == pytest.approx(0.05 * len(job.late_steps), rel=0.05)


def test_a_stall_costs_its_length_and_ends_what_had_slowed_the_job():
    slow = Finding("straggler", "warning", "", "", began_at=10.0, cost_s=3.0)
    stall = Finding("hang", "error", "", "", is_stall=True, began_at=40.0)
    assert as_of(100.0, [stall, slow]) == [
        replace(stall, cost_s=60.0),
        replace(slow, ended_at=40.0),
    ]
    assert (stall.passed(70.0).cost_s, stall.passed(70.0).has_passed) == (30.0, True)


def test_a_rank_that_a_signal_killed_is_dated_by_its_peers():
    """It was last seen, and last said how far it had got, a moment before it died."""
    killed = replace(ended(1, "failed", code=-11, time=50.0), parts=Parts([StepCount(144)]))
    victim = replace(
        ended(0, "lost_peer", time=50.3, error="RuntimeError"), parts=Parts([StepCount(150)])
    )
    for ranks, expected in (([victim, killed], (50.3, 150)), ([killed], (50.6, None))):
        [found] = diagnose(Evidence(ranks, len(ranks), at=60.0, final=True))
        assert (found.began_at, found.step, found.noticed_at) == (*expected, 60.0)


def test_an_older_event_gives_the_fields_that_its_evidence_held():
    def lifted(**evidence):
        event = events.of_finding(Finding("any", "error", "", "", noticed_at=100.0)) | {
            "finding.evidence": evidence
        }
        del event["finding.began_at"], event["finding.noticed_at"]
        found = events.to_finding(event | older.lift_finding(event))
        return found.began_at, found.noticed_at, found.step, found.cost_s

    assert lifted(idle_s=8.0) == (92.0, 100.0, None, None)
    assert lifted(since=50.0, step=7, cost_s=2.0) == (50.0, 100.0, 7, 2.0)
