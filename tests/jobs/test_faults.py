"""A few of the jobs that `make faults` runs. The evidence of all is in test_stored_evidence.py."""

import pytest

from support import corpus

ON_ANY_TORCH = ("invented/sleeps", "invented/stage_stuck", "invented/all_fail_alike")
CASES = (
    *(pytest.param(name, marks=pytest.mark.compat) for name in ON_ANY_TORCH),
    "healthy/alarming_text",
    "invented/caught_by_all",
    "invented/groups_in_other_order",
    "invented/unequal_shapes",
    "invented/watchdog_timeout",
    "reported/cuda_ecc_error",
)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_verdict_is_right_and_the_same_live_and_in_the_report(job, name):
    case = corpus.load(name)
    corpus.run_to_end(agent := corpus.start(job, case, faulty=1, RANKSCOPE_HANG_TIMEOUT=10))
    report = job.report()
    assert corpus.grade(case, 1, corpus.alarms(report)) == "right", report["findings"]
    assert corpus.live_is_reported(agent, report)
