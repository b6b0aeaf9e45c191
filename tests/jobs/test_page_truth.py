"""What the page says of real jobs, beside what `logs`, `report --json` and the jobs say."""

import json
import re
from contextlib import closing
from datetime import datetime, timezone
from types import SimpleNamespace

import pytest

from rankscope._base.text import seconds
from support import cli, until
from support.browser import DESKTOP, Tab, chromium, traces, write_page
from support.jobs import FAULTY, Job

pytestmark = pytest.mark.xdist_group("page")
SCRIPTED = FAULTY.with_name("scripted_job.py")
SPIKE, NAN, LATE = 20, 37, 60


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


def looked_at(browser, job):
    [agent] = job.agents
    agent.wait()
    truths = map(json.loads, re.findall(r"truth (.*)", agent.stdout))
    path, report = write_page(job.folder / "report.html", agent.journal), job.report()
    return SimpleNamespace(
        tab=Tab(browser, path, timezone_id="UTC", **DESKTOP),
        report=report,
        findings={each["kind"]: each for each in report["findings"]},
        truth={what: facts for each in truths for what, facts in each.items()},
        agent=agent,
    )


@pytest.fixture(scope="module")
def eventful(browser, tmp_path_factory):
    """Rank 1's loss spikes and is NaN once. The rank is late for a while, and then it raises."""
    with closing(Job(tmp_path_factory.mktemp("truth"))) as job:
        seen = job.folder / "seen"
        late = ("--late", LATE, 10**6, "--late-s=0.15", f"--until={seen}", "--steps=1000000")
        agent = job.node(SCRIPTED, f"--spike={SPIKE}", f"--nan={NAN}", *late, "--end=raise")
        agent.wait_for("late each step")
        seen.touch()
        return looked_at(browser, job)


@pytest.fixture
def page(eventful):
    yield eventful.tab.reset()
    assert eventful.tab.problems == []


def card(page, finding):
    found = page.locator(".finding", has=page.locator(".summary", has_text=finding["summary"]))
    found.evaluate("it => { it.querySelector('.evidence')?.setAttribute('open', ''); draw(); }")
    return found


def moment(stamp):
    return datetime.fromisoformat(stamp).replace(tzinfo=timezone.utc).timestamp()


def point_at(page, mark):
    """Returns the tooltip's text, with the mouse left on the mark."""
    mark.evaluate("it => it.scrollIntoView({block: 'center'})")

    def hover():
        box = mark.bounding_box()
        page.mouse.move(0, 0)
        page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        return page.is_visible("#tooltip") and page.inner_text("#tooltip")

    return until(hover)


def check_lines(page, journal):
    while page.is_visible("#earlier"):
        page.click("#earlier")
    rows = page.evaluate("all('#lines .line').map(it => [...it.children].map(c => c.textContent))")
    shown = [
        (time, "".join(re.findall(r"rank (\d+)", place)), line)
        for time, place, text in rows
        for line in text.split("\n")
    ]
    printed = re.findall(
        r"(?m)^\S+ (\S+) \S+ +(?:r(\d+)|\S+) +.{5} (.*)$", cli("logs", journal, TZ="UTC").stdout
    )
    assert shown == printed
    return [line for _, rank, line in shown if rank == "1"]


def check_findings(page, report):
    marks = traces(page.locator("#bars"))["findings"]["x"]
    began = sorted(each["began_at"] for each in report["findings"])
    assert sorted(map(moment, marks)) == pytest.approx(began, abs=0.002)
    for finding in report["findings"]:
        when = card(page, finding).locator(".when")
        assert float(when.locator("time").get_attribute("data-at")) == finding["began_at"]
        assert finding["step"] is None or f"at step {finding['step']:,}" in when.inner_text()
        if finding["ended_at"]:
            assert seconds(finding["ended_at"] - finding["began_at"]) in when.inner_text()
        costs = re.findall(
            r"[Cc]ost (?:to )?the job:? ([\d.]+ \w+)", card(page, finding).inner_text()
        )
        assert set(costs) == ({seconds(finding["cost_s"])} if finding["cost_s"] else set())


def test_the_lines_are_those_of_logs_and_in_the_order_printed(page, eventful):
    own = check_lines(page, eventful.agent.journal)
    first = own.index("checking shard 0")
    expected = [(f"checking shard {n}", "ERROR: not there", "retrying") for n in range(12)]
    assert own[first : first + 36] == [line for lines in expected for line in lines]


def test_the_moments_and_costs_are_those_of_the_json(page, eventful):
    assert {"exception", "straggler", "nonfinite"} <= set(eventful.findings)
    check_findings(page, eventful.report)


def test_a_straggler_has_the_lag_period_and_cost_that_the_job_measured(eventful):
    found, first, last = (
        eventful.findings["straggler"],
        *map(eventful.truth.get, ("late", "last late")),
    )
    steps, length = last["step"] + 1 - first["step"], last["at"] - first["at"]
    assert found["cost_s"] == pytest.approx(last["delayed_s"], rel=0.2)
    assert found["evidence"]["lag_s"] == pytest.approx(last["delayed_s"] / steps, rel=0.2)
    assert found["step"] == pytest.approx(first["step"], abs=steps / 4)
    assert found["last_step"] == pytest.approx(last["step"], abs=steps / 4)
    assert found["ended_at"] - found["began_at"] == pytest.approx(length, rel=0.25)
    assert found["began_at"] == pytest.approx(first["at"], abs=length / 3)
    [listed] = eventful.report["stragglers"]
    assert (listed["lag_s"], listed["recovered"]) == (found["evidence"]["lag_s"], True)
    assert found["severity"] == "info" or found["summary"] in eventful.agent.stderr


def test_a_nan_of_one_step_is_marked_where_it_happened_and_lasts_one_step(page, eventful):
    found = eventful.findings["nonfinite"]
    assert (found["step"], found["last_step"], found["severity"]) == (NAN, NAN, "warning")
    assert (
        eventful.truth["nan"]["at"] <= found["began_at"] < found["ended_at"] < found["noticed_at"]
    )
    assert "lasted 1 step (" in card(page, found).inner_text()
    figure = card(page, found).locator("figure")
    [mark] = traces(figure)["not finite"]["x"]
    assert eventful.truth["nan"]["at"] - 0.002 <= moment(mark) < found["ended_at"]
    assert traces(figure)["rank 1"]["y"].count(None) == 2  # At the NaN, and at its end.
    assert f"nan at step {NAN} on rank 1." in figure.inner_text()
    tip = point_at(page, figure.locator(".scatterlayer .trace").last.locator(".point"))
    assert re.fullmatch(rf"(?s)rank 1: nan.*, step {NAN}", tip)


def test_a_spike_leaves_the_loss_readable_and_a_click_picks_its_rank(page):
    figure = page.locator("#curves figure").first
    assert figure.locator("b").inner_text() == "loss {split=train}, log scale"
    [step] = re.findall(r"Off the scale: 8e\+15 at about step (\d+) on rank 1", figure.inner_text())
    assert int(step) == pytest.approx(SPIKE, abs=15)
    low, high = (10**end for end in figure.locator(".plot").evaluate("it => it.layout.yaxis.range"))
    usual = [value for value in traces(figure)["rank 0"]["y"] if value]
    assert min(usual) / 5 < low < min(usual) and max(usual) < high < 5 * max(usual)
    assert figure.locator(".annotation").all_text_contents()[0] == "step 0"
    assert "rank 1: 8e+15" in point_at(page, figure.locator(".trace").nth(2).locator(".point"))
    page.mouse.down(), page.mouse.up()
    page.wait_for_url("**rank=1*")
    page.select_option("[data-view=scale]", "linear")
    assert figure.locator(".plot").evaluate("it => it.layout.yaxis.range[1]") >= 8e15


def test_the_users_frame_is_in_view_and_torchs_are_folded(page, eventful):
    crash = eventful.findings["exception"]
    assert crash["step"] == eventful.truth["end"]["step"]
    for text in (card(page, crash).inner_text(), cli("report", eventful.agent.journal).stdout):
        assert "return layers(batch)" in text and "_wrapped_call_impl" not in text
        assert re.search(r"\d+ frames in libraries\s+File .*linear.py", text)


SEGFAULT = """
import ctypes, os, threading, rankscope
rank = int(os.environ["RANK"])
rankscope.put_metric("loss", 9.0 if rank == 1 else 1.0), rankscope.flush()
open(f"ready-{rank}", "w").close()
while rank == 1 and not (os.path.exists("ready-0") and os.path.exists("ready-2")):
    os.sched_yield()
ctypes.string_at(0) if rank == 1 else threading.Event().wait()
"""


@pytest.mark.slow
def test_a_segfault_has_its_own_thread_as_evidence_and_no_unrelated_value(browser, job):
    (script := job.folder / "train.py").write_text(SEGFAULT)
    job.node(script, workers=3)
    seen = looked_at(browser, job)
    page = seen.tab.page
    crash = card(page, seen.findings["signal"])
    assert crash.locator("figure").count() == 0
    assert 'train.py", line 8' in crash.inner_text() and "Thread 0x" not in crash.inner_text()
    page.select_option("[data-view=measure]", "loss")
    [bars] = traces(page.locator("#by-rank figure")).values()
    assert bars["x"] == [1, 9, 1] and page.evaluate("colour('culprit')") not in bars["colour"]
    check_lines(page, seen.agent.journal)
    check_findings(page, seen.report)


@pytest.mark.slow
def test_a_nan_that_lasts_is_marked_on_each_rank_from_its_own_step(browser, job):
    job.node(SCRIPTED, "--diverge=137", "--steps=300", workers=3)
    seen = looked_at(browser, job)
    figure = card(seen.tab.page, seen.findings["nonfinite"]).locator("figure")
    assert "nan at step 137 on rank 1, and on 2 other ranks" in figure.inner_text()
    drawn = traces(figure)
    last_value = max(moment(stamp) for stamp in drawn["2 other ranks"]["x"] if stamp)
    assert last_value <= max(map(moment, drawn["not finite"]["x"])) + 0.1
    check_findings(seen.tab.page, seen.report)
