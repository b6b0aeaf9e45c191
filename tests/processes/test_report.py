"""Reports of a stored journal, which every later release must still open whole."""

import json
import shutil
from types import SimpleNamespace

import pytest
from playwright.sync_api import sync_playwright

from support import ROOT, backend, cli, python
from support.jobs import outcomes
from support.telemetry import dumped

FORMAT_1 = ROOT / "tests/journals/format-1"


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
    assert "job newer" in result.stdout and "--job: older" in result.stderr
    assert "job older" in cli("report", tmp_path, "--job=older").stdout


@pytest.fixture
def browser(tmp_path):
    """Opens the HTML report of a journal, and notes every error and request."""
    program = backend("chromium")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=program)

        def open_report(journal):
            path = tmp_path / "report.html"
            cli("report", journal, "--html", path)
            seen = SimpleNamespace(page=chromium.new_page(), problems=[], size=path.stat().st_size)
            seen.page.on("pageerror", seen.problems.append)
            seen.page.on(
                "console", lambda said: said.type == "error" and seen.problems.append(said)
            )
            seen.page.on("request", lambda it: it.url == path.as_uri() or seen.problems.append(it))
            seen.page.goto(path.as_uri())
            return seen

        yield open_report
        chromium.close()


def test_the_page_leads_with_the_verdict_draws_its_charts_and_filters_its_logs(browser):
    seen = browser(FORMAT_1)
    page = seen.page
    assert (
        page.locator("h1")
        .first.inner_text()
        .startswith("attempt 0: rank 1 on host node-a raised ValueError")
    )
    assert "straggler: rank 0" in page.inner_text("#verdict") and "resumed" in page.inner_text(
        "#verdict"
    )
    assert page.locator("#timeline .point").count() == 6
    assert page.locator("#curves .scatterlayer .trace").count() >= 4

    def visible():
        return page.locator("#logs tr:visible").all_inner_texts()

    everything = visible()
    page.select_option("#rank", "1")
    page.select_option("#attempt", "0")
    of_culprit = visible()
    assert 0 < len(of_culprit) < len(everything)
    assert all("attempt 0\trank 1" in row for row in of_culprit)
    page.select_option("#severity", "2")
    assert 0 < len(visible()) < len(of_culprit)
    page.fill("#search", "traceBACK")
    [row] = visible()
    assert "<script>window.hacked = 1</script>" in row
    assert page.evaluate("window.hacked") is None
    assert seen.problems == []


def test_the_page_stays_small_and_hostile_names_stay_text(browser, tmp_path):
    hostile = "</script><img src=x onerror='window.hacked=1'><a href='//x'>"
    (log := tmp_path / "a.log").write_text(f"{hostile * 50}\n" * 30_000)
    script = f"""
        rankscope.TailLog("t", {{0: {str(log)!r}}}, None).start().stop()
        for n in range(300):
            put_metric({hostile!r} + str(n), n), prof(abs, name={hostile!r} + str(n))(1)
    """
    python(script, RANKSCOPE_DIR=tmp_path / "journal", RANKSCOPE_SHUTDOWN_TIMEOUT=60)
    seen = browser(tmp_path / "journal")
    assert seen.size < 9e6
    assert seen.page.locator("#curves h3").first.inner_text() == hostile + "0"
    assert seen.page.locator("img, a[href]").count() == 0
    assert (seen.page.evaluate("window.hacked"), seen.problems) == (None, [])


def test_the_verdicts_of_a_format_1_journal_come_out_as_findings():
    findings = json.loads(cli("report", FORMAT_1, "--json").stdout)["findings"]
    assert [(f["attempt"], f["kind"], f["severity"], f["ranks"]) for f in findings] == [
        (0, "exception", "error", [1]),
        (1, "straggler", "warning", [0]),
        (1, "hang", "info", [1]),
    ]
