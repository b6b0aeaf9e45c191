"""A few of the jobs that `make faults` runs. The evidence of all is in test_stored_evidence.py."""

import pytest

from support import corpus

SLOW_ON_ANY_TORCH = ("invented/sleeps", "invented/stage_stuck")
SLOW = (
    "invented/caught_by_all",
    "invented/groups_in_other_order",
    "invented/unequal_shapes",
    "invented/watchdog_timeout",
    "reported/cuda_ecc_error",
)
CASES = (
    *(
        pytest.param(name, marks=[pytest.mark.slow, pytest.mark.compat])
        for name in SLOW_ON_ANY_TORCH
    ),
    *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW),
    pytest.param("invented/all_fail_alike", marks=[pytest.mark.slow, pytest.mark.compat]),
    "healthy/alarming_text",
)


@pytest.mark.parametrize("name", CASES)
def test_the_verdict_is_right_and_the_same_live_and_in_the_report(job, name):
    case = corpus.load(name)
    corpus.run_to_end(agent := corpus.start(job, case, faulty=1, RANKSCOPE_HANG_TIMEOUT=10))
    report = job.report()
    assert corpus.grade(case, 1, corpus.alarms(report)) == "right", report["findings"]
    assert corpus.live_is_reported(agent, report)
