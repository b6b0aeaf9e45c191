"""Reports of a stored journal, which every later release must still open whole."""

import base64
import json
import random
import re
import shutil

import pytest

from rankscope._model.codec import replace
from rankscope._model.finding import Details, Subject, WaitRow
from rankscope._report.page import curves, render
from rankscope._report.page.curves import thinned
from rankscope._report.page.ranks import measures
from rankscope._report.periods import period_of
from rankscope._report.reading.runs import RunFinder
from rankscope._report.reading.series import TimedValue
from rankscope._report.report import build_report
from rankscope._report.tables import notes
from support import ROOT, cli, python
from support.browser import Tab, chromium, lines, traces, write_page
from support.jobs import outcomes
from support.simulated import simulate
from support.telemetry import dumped

FORMAT_1 = ROOT / "tests/journals/format-1"


def processes_in(folder):
    [run] = RunFinder([str(folder)]).find()
    return run.processes()


def test_a_format_1_journal_opens_whole(tmp_path, collector):
    telemetry = dumped(FORMAT_1)
    counts = [len(telemetry.logs), len(telemetry.spans), len(telemetry.points)]
    assert counts == [66, 66, 388]
    copy = shutil.copytree(FORMAT_1, tmp_path / "copy")
    assert cli("replay", copy, **collector.env).stdout == f"sent {sum(counts):,} items\n"
    result = cli("report", FORMAT_1, "--json")
    report = json.loads(result.stdout)
    assert outcomes(report) == ["succeeded", ("failed", 1, "exception"), ("succeeded",)]
    assert [(s["rank"], s["function"]) for s in report["stragglers"]] == [(0, "load")]
    assert [(hang["rank"], hang["resumed"]) for hang in report["hangs"]] == [(1, True)]
    assert result.stderr == ""


def differences(then, now, path=""):
    if isinstance(then, dict) and now is not None:
        return [at for key in then for at in differences(then[key], now.get(key), f"{path}.{key}")]
    if isinstance(then, list) and len(then) == len(now):
        return [each for a, b in zip(then, now, strict=True) for each in differences(a, b, path)]
    return [] if now == (pytest.approx(then) if isinstance(then, float) else then) else [path]


def test_a_journal_with_untyped_findings_gives_the_report_that_its_release_gave(tmp_path):
    """A straggler, a NaN and an exception, and after the restart a hang."""
    journal = FORMAT_1.with_name("format-1-findings")
    then = json.loads(journal.with_suffix(".json").read_text())
    result = cli("report", journal, "--json", "--html", tmp_path / "report.html")
    now = json.loads(result.stdout)
    # That release measured the straggler once more as it read the journal.
    assert now["stragglers"][0]["lag_s"] == pytest.approx(then["stragglers"][0]["lag_s"], rel=0.01)
    remeasured = [".findings.evidence.measured_from", ".stragglers.lag_s", ".stragglers.summary"]
    # An error's text now also tells of a NaN that came before it.
    assert then["attempts"][0]["summary"] in now["attempts"][0]["summary"]
    extended = [".headlines", ".attempts.summary", ".findings.summary", ".findings.advice"]
    assert set(differences(then, now)) == {*remeasured, *extended}
    assert "rankscope:" not in result.stderr


@pytest.mark.parametrize("place", ["empty", "missing", "empty/../file"])
def test_a_wrong_directory_says_what_was_looked_for(tmp_path, place):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").touch()
    result = cli("report", tmp_path / place, check=False)
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert ("looked for *.rsj files" if place == "empty" else "not a directory") in result.stderr


@pytest.mark.parametrize("temporality", ["cumulative", "delta"])
def test_a_lone_process_has_timings_and_values_but_no_verdict(tmp_path, temporality):
    script = """
        for value in (1, 2, 3):
            prof(abs, name="[bold]\\x1b[2J")(1), put_metric("seen_total", value)
            rankscope.flush()
    """
    python(
        script,
        RANKSCOPE_DIR=tmp_path,
        OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE=temporality,
    )
    report = json.loads(cli("report", tmp_path, "--json").stdout)
    assert outcomes(report) == [None]
    assert (report["functions"][0]["calls"], report["metrics"][0]["value"]) == (3, 6)
    assert r"[bold]\x1b[2J" in cli("report", tmp_path).stdout


def test_of_several_jobs_the_newest_is_reported_and_the_others_are_named(tmp_path):
    for name in ("older", "newer"):
        python("event('e')", RANKSCOPE_DIR=tmp_path, TORCHELASTIC_RUN_ID=name)
    result = cli("report", tmp_path)
    assert "job newer" in result.stdout and "Before it: older" in result.stderr
    assert "job older" in cli("report", tmp_path, "--job=older").stdout


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


def test_the_page_of_a_format_1_journal_has_its_findings_charts_and_logs(browser, tmp_path):
    tab = Tab(browser, write_page(tmp_path / "report.html", FORMAT_1))
    page = tab.page
    assert page.inner_text("h1") == "Exception: rank 1 on node-a, in attempt 0"
    crash, straggler, hang = page.locator(".finding").all_inner_texts()
    assert "raised ValueError" in crash and "rank 0" in straggler and "passed after" in hang
    assert {"failed", "culprit", "hung", "warning"} <= set(traces(page.locator("#bars")))
    assert len(traces(page.locator("#curves figure").first)["rank 0"]["y"]) > 2
    page.fill("[data-view=search]", "window.hacked")
    assert any("<script>window.hacked = 1</script>" in line for line in lines(page))
    assert (page.evaluate("window.hacked"), tab.problems) == (None, [])


def test_the_page_stays_small_and_hostile_names_stay_text(browser, tmp_path):
    hostile = "</script><img src=x onerror='window.hacked=1'><a href='//x'>"
    noise = (base64.b64encode(random.Random(n).randbytes(6_000)).decode() for n in range(1_200))
    (log := tmp_path / "a.log").write_text("".join(f"{hostile}{each}\n" for each in noise))
    script = f"""
        rankscope.TailLog("t", {{0: {str(log)!r}}}, None).start().stop()
        for n in range(300):
            put_metric({hostile!r} + str(n), n, unit="<b>"), prof(abs, name={hostile!r} + str(n))(1)
        event({hostile!r}, **{{{hostile!r}: {hostile!r}}})
    """
    python(script, RANKSCOPE_DIR=tmp_path / "journal", RANKSCOPE_SHUTDOWN_TIMEOUT=60)
    path = write_page(tmp_path / "report.html", tmp_path / "journal")
    page = (tab := Tab(browser, path)).page
    assert path.stat().st_size < 10e6 and "only the last lines" in page.inner_text("#count")
    page.select_option("[data-view=metric]", f"{hostile}299")
    assert page.locator("#curves b").first.inner_text() == f"{hostile}299 (<b>)"
    assert page.is_visible("summary:text-is('Timings')") and page.is_hidden("#by-rank")
    assert lines(page)[-1].endswith(f"{{{hostile}={json.dumps(hostile)}}} {hostile}")
    page.evaluate("location.hash = 'show=%22]&zoom=x~1&rank=-1e999&measure=__proto__&at=1e300'")
    page.evaluate("draw()")
    assert page.locator("img, a[href*='//']").count() == 0
    assert (page.evaluate("window.hacked"), tab.problems) == (None, [])


def test_a_finding_of_an_unknown_kind_is_shown_with_all_of_its_evidence():
    processes = processes_in(FORMAT_1)
    report = build_report("job", processes)

    class SlowLink(Details):
        retries: int
        queue_s: float
        links: list[dict[str, str]]

        def subject(self):
            return Subject(function="load")

    details = SlowLink(3, 0.25, [{"peer": "<b>"}])
    report.findings = [replace(report.findings[1], kind="slow_link", details=details)]
    text = re.sub(r"\s*<[^>]*>\s*", " ", html := render(report, processes))
    assert re.search(r"Slow link: probably rank 0.* retries +3 +queue +250 ms", text, re.DOTALL)
    assert re.search(r"links +peer +&lt;b&gt;", text) and 'data-measure="function:load"' in html


def test_a_stall_that_left_no_last_evidence_still_has_its_chart():
    processes = processes_in(FORMAT_1)
    report = build_report("job", processes)
    hang = report.findings[2]
    hang.details.waits = [WaitRow("ranks 0, 2-3", [(0, 0), (2, 3)], "", "", "", "")]
    waited = measures(report, [])["waited:1"].values
    assert waited[1] == 0 < waited[0] == waited[3] == period_of(hang, report).length


def test_past_a_thousand_ranks_functions_are_read_of_a_sample_with_the_blamed(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("rankscope._report.report._MAX_RANKS_IN_FULL", 16)
    monkeypatch.setattr("rankscope._report.report._RANKS_SAMPLED", 4)
    simulate(tmp_path, "--ranks=32", "--seconds=10")
    processes = processes_in(tmp_path)
    report, whole = (build_report("job", processes, every_rank=each) for each in (False, True))
    assert {timing.rank for timing in report.functions} == set(report.sampled_ranks) >= {8, 19}
    assert len(report.sampled_ranks) <= 8 and "the blamed ones among them" in notes(report)[-1]
    assert (report.phases, report.time, report.findings) == (
        whole.phases,
        whole.time,
        whole.findings,
    )
    assert whole.sampled_ranks is None and len({t.rank for t in whole.functions}) == 32


def test_a_long_curve_is_thinned_without_losing_a_spike():
    points = [TimedValue(float(n), {4_321: 9.0, 777: -9.0}.get(n, 1.0)) for n in range(10_000)]
    kept = thinned(points, 100)
    assert len(kept) <= 101 and {points[4_321], points[777], points[-1]} <= set(kept)


def test_a_spike_and_a_nan_are_drawn_though_their_exports_are_skipped(tmp_path, monkeypatch):
    script = """
        from pathlib import Path
        for step in range(300):
            put_metric("loss", {150: 1e6, 160: float("nan")}.get(step, 1.0)), rankscope.flush()
        files = lambda: Path(os.environ["RANKSCOPE_DIR"]).rglob("*.interim.*")
        size = lambda: sum(path.stat().st_size for path in files())
        before = size()
        while size() < before + 100:  # Until a snapshot between two exports has been written.
            put_metric("loss", 1.0), time.sleep(0.01)
    """
    python(script, RANKSCOPE_DIR=tmp_path)
    monkeypatch.setattr(curves, "_BYTES_READ", (3_000,) * 3)
    processes = processes_in(tmp_path)
    [line] = curves.read(build_report("job", processes), processes, [])["loss"].lines.values()
    assert line.sampled and 1e6 in line.y
    assert [run.text for run in line.nonfinite] == ["nan"]


def test_the_verdicts_of_a_format_1_journal_come_out_as_findings():
    findings = json.loads(cli("report", FORMAT_1, "--json").stdout)["findings"]
    assert [(f["attempt"], f["kind"], f["severity"], f["ranks"]) for f in findings] == [
        (0, "exception", "error", [1]),
        (1, "straggler", "warning", [0]),
        (1, "hang", "info", [1]),
    ]
    hang = findings[2]
    assert hang["began_at"] == hang["noticed_at"] - hang["evidence"]["idle_s"] < hang["at"]
    assert hang["cost_s"] == hang["ended_at"] - hang["began_at"]
