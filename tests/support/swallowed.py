"""A pytest plugin that fails a test if rankscope's error guard swallowed an error during it.

Every process that a test starts inherits the name of one file, to which the guard appends what it
catches. A test that provokes an error names the activity: `@pytest.mark.swallows("a pattern")`.
"""

import re

import pytest

from rankscope._base.errors import ERROR_LOG_VARIABLE


def _fail_on_unexpected(log, expected=()):
    entries = filter(None, log.read().decode(errors="replace").split("\0"))
    unexpected = [each for each in entries if not any(re.match(p, each) for p in expected)]
    if unexpected:
        shown = "\n".join(list(dict.fromkeys(unexpected))[:5])
        pytest.fail(f"the error guard swallowed {len(unexpected)} errors:\n{shown}", pytrace=False)


@pytest.fixture(scope="session", autouse=True)
def _error_log(tmp_path_factory):
    """It lasts for the session, so that it also covers the jobs that several tests share."""
    path = tmp_path_factory.mktemp("swallowed") / "errors"
    with path.open("w+b", buffering=0) as log, pytest.MonkeyPatch.context() as patch:
        patch.setenv(ERROR_LOG_VARIABLE, str(path))
        yield log
        _fail_on_unexpected(log)


@pytest.fixture(autouse=True)
def no_swallowed_errors(request, _error_log):
    yield
    markers = request.node.iter_markers("swallows")
    _fail_on_unexpected(_error_log, [pattern for each in markers for pattern in each.args])
