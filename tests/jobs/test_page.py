"""The page of a real job on two nodes, which crashed, restarted, lagged, hung and was cancelled."""

import math
import re
import time
from contextlib import closing
from datetime import datetime, timedelta, timezone
from itertools import combinations
from types import SimpleNamespace

import pytest

from rankscope._base.text import seconds
from support import until
from support.browser import DESKTOP, PHONE, Tab, chromium, contrast, lines, traces, write_page
from support.jobs import FAULTY, Job
from support.simulated import simulate

pytestmark = pytest.mark.xdist_group("page")
HANG_TIMEOUT_S, NOTICED_FOR_S = 2, 1
ZONE = timezone(timedelta(hours=5, minutes=30))


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def troubled(browser, tmp_path_factory):
    with closing(Job(tmp_path_factory.mktemp("page"))) as job:
        arguments = ("--max-restarts=1", FAULTY.with_name("troubled_job.py"), job.folder)
        first, second = (
            job.node(*arguments, nodes="2", workers=1, RANKSCOPE_HANG_TIMEOUT=HANG_TIMEOUT_S)
            for _ in range(2)
        )

        def wait_for(text):
            until(lambda: any(text in agent.stdout + agent.stderr for agent in job.agents), 200)

        wait_for("late each step")
        (job.folder / "hang").touch()
        wait_for("in wait_for_storage")
        time.sleep(NOTICED_FOR_S)  # The hang must outlast what its finding says.
        for agent in (first, second):
            agent.process.terminate()
        for agent in (first, second):
            agent.wait()
        path = write_page(job.folder / "report.html", *job.journals)
        return SimpleNamespace(path=path, report=job.report())


@pytest.fixture(scope="module")
def tabs(browser, troubled):
    """Opened once for each screen. Their colours follow the system's while they are open."""
    screens = {"desktop": DESKTOP, "phone": PHONE}
    return {
        name: Tab(browser, troubled.path, timezone_id="Asia/Kolkata", **screen)
        for name, screen in screens.items()
    }


def visit(tab, scheme="light"):
    tab.page.emulate_media(color_scheme=scheme)
    yield tab.reset()
    assert tab.problems == []


@pytest.fixture(params=["desktop light", "desktop dark", "phone light", "phone dark"])
def page(request, tabs):
    screen, scheme = request.param.split()
    yield from visit(tabs[screen], scheme)


@pytest.fixture
def desktop(tabs):
    yield from visit(tabs["desktop"])


@pytest.fixture
def phone(tabs):
    yield from visit(tabs["phone"])


def card(page, kind):
    return page.locator(".finding:not(.info)", has=page.locator("h2", has_text=kind)).first


def finding(troubled, kind):
    found = (f for f in troubled.report["findings"] if f["severity"] != "info")
    return next(each for each in found if each["kind"] == kind)


def moment(text):
    [stamp] = re.findall(r"(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d) UTC\+05:30", text)
    return datetime.fromisoformat(stamp).replace(tzinfo=ZONE).timestamp()


def colour(page, name):
    return page.evaluate("name => colour(name)", name)


def test_a_hang_has_its_beginning_and_its_whole_length(page, troubled):
    hang, ended_at = finding(troubled, "hang"), troubled.report["attempts"][-1]["ended_at"]
    began = hang["began_at"]
    assert began == pytest.approx(hang["noticed_at"] - hang["evidence"]["idle_s"], abs=0.001)
    text = card(page, "Hang").inner_text()
    assert page.inner_text("h1").startswith("Hang: rank 1 on ")
    assert moment(text) == int(began)
    length = f"{hang['cost_s']:.3g} s"
    assert hang["cost_s"] == pytest.approx(ended_at - began, abs=0.001)
    assert ended_at - hang["at"] >= NOTICED_FOR_S
    assert f"no progress for {length}" in page.inner_text("h1")
    assert hang["summary"] in text and f"lasted {length}" in text
    bars = traces(page.locator("#bars"))
    assert bars["hung"]["x"][-1] == pytest.approx(1000 * (ended_at - began), abs=1)
    assert (set(bars["culprit"]["y"]), set(bars["waiting"]["y"])) == ({"rank 1"}, {"rank 0"})


def test_a_crash_on_the_other_node_has_its_moment_and_its_traceback(page, troubled):
    crash = card(page, "Exception")
    culprit, victim = sorted(troubled.report["attempts"][0]["workers"], key=lambda w: -w["rank"])
    assert "2 ranks on 2 nodes, 1 restart" in page.inner_text("#verdict")
    assert moment(crash.inner_text()) == int(culprit["trouble_at"])
    assert "Training resumed" in crash.inner_text()
    assert crash.locator("pre").last.inner_text().endswith("has 15 features, expected 16")
    [bars] = traces(crash.locator("figure")).values()
    assert bars["x"] == pytest.approx([victim["trouble_at"] - culprit["trouble_at"], 0], rel=1e-3)
    assert traces(page.locator("#bars"))["victim"]["y"] == ["rank 0"]


def test_a_straggler_stands_out_in_a_chart_and_ends_with_the_hang(page, troubled):
    straggler = card(page, "Straggler")
    straggler.get_by_role("link", name="Chart").click()
    [bars] = traces(straggler.locator("figure").first).values()
    assert bars["x"][1] > 1.5 * bars["x"][0]
    assert bars["colour"] == [colour(page, "others"), colour(page, "culprit")]
    late, hang = finding(troubled, "straggler"), finding(troubled, "hang")
    assert f"Cost to the job: {seconds(late['cost_s'])}" in straggler.inner_text()
    assert late["began_at"] < late["ended_at"] <= hang["began_at"]
    assert traces(page.locator("#bars"))["warning"]["y"][0] == "rank 1"


def test_a_finding_links_to_its_evidence(page):
    hang = card(page, "Hang")

    def follow(name, target):
        hang.get_by_role("link", name=name).click()
        top = page.locator(target).first.bounding_box()["y"]
        assert page.locator("nav").bounding_box()["height"] <= top + 1 and top < 700
        return page.locator(target).first.inner_text()

    assert "in wait_for_storage" in follow("Stack", "#finding-1-stack")
    assert re.search(r"rank 0\s+rank 1\s+gloo:all_reduce", follow("Who waited", "#finding-1-waits"))
    assert "hung" in follow("Timeline", "#timeline") and page.is_visible("#reset")
    assert "Where rank 1 differs most" in follow("against the others", "#ranks")
    assert "waiting for storage" in follow("Logs of rank 1", "#logs")
    assert all("attempt 1 rank 1" in line for line in lines(page))


def test_an_event_shows_its_values(page):
    page.fill("[data-view=search]", "epoch.end")
    assert len(lines(page)) == 4
    assert all(re.search(r"{epoch=[01] loss=\d\.\d+} epoch\.end", line) for line in lines(page))


def test_the_loss_comes_first_as_a_curve_with_its_spike_and_every_metric_is_in_reach(page):
    first = page.locator("#curves figure").first
    assert first.locator("b").inner_text().partition(",")[0] == "loss"
    losses = [value for value in traces(first)["rank 0"]["y"] if value is not None]
    late = losses[len(losses) // 2 :]
    assert len(losses) > 30 and max(late) > 10 * late[-1] and losses[0] > 10 * late[-1]
    for number in (0, 10):
        page.select_option("[data-view=metric]", f"early_{number}")
        assert traces(first)["rank 1"]["y"] == [number, None]


def test_every_time_is_in_one_named_zone(desktop, troubled):
    def zones():
        return set(
            re.findall(r"\d{4}-\d\d-\d\d [\d:]* ?(UTC\S*?)[,.]?\s", desktop.inner_text("main"))
        )

    def logged():
        return (
            desktop.locator("#lines .line", has_text="starts: ").locator("span").first.inner_text()
        )

    desktop.fill("[data-view=search]", "starts: ")
    started = troubled.report["started_at"]
    assert zones() == {"UTC+05:30"} and moment(desktop.inner_text("#verdict")) == int(started)
    assert logged().startswith(f"{datetime.fromtimestamp(int(started), ZONE):%H:%M:%S}")
    desktop.select_option("[data-view=zone]", "utc")
    assert zones() == {"UTC"}
    assert logged().startswith(f"{datetime.fromtimestamp(int(started), timezone.utc):%H:%M:%S}")


def test_the_view_is_in_the_url_and_comes_back(desktop, tabs):
    everything = lines(desktop)
    desktop.fill("#logs [data-view=rank]", "1")
    desktop.select_option("[data-view=attempt]", "0")
    desktop.select_option("[data-view=level]", "2")
    desktop.fill("[data-view=search]", "traceBACK")
    filtered = lines(desktop)
    assert len(filtered) == 1 < len(everything) and "attempt 0 rank 1" in filtered[0]
    assert desktop.url.endswith("#rank=1&attempt=0&level=2&search=traceBACK")
    desktop.goto("about:blank")
    desktop.go_back()
    tabs["desktop"].wait()
    assert lines(desktop) == filtered and desktop.input_value("[data-view=search]") == "traceBACK"
    card(desktop, "Hang").get_by_role("link", name="Logs").click()
    assert lines(desktop) != filtered
    desktop.go_back()
    desktop.wait_for_function("() => document.querySelectorAll('#lines .line').length == 1")


def test_on_a_phone_everything_fits_and_a_swipe_over_a_chart_scrolls(phone):
    phone.evaluate("all('details').forEach(fold => fold.open = true)")
    assert phone.evaluate("document.documentElement.scrollWidth") == 390
    assert phone.locator("#lines .line > div").first.bounding_box()["width"] > 340
    culprit = phone.locator("#attempts td[data-label=culprit]").first
    assert "rank 1" in culprit.inner_text()
    assert culprit.evaluate("it => it.getBoundingClientRect().right") <= 390
    for figure in ("#bars", "#curves figure"):
        chart = phone.locator(f"{figure} .nsewdrag").first
        chart.evaluate("it => it.scrollIntoView({block: 'center'})")
        box, before = chart.bounding_box(), phone.evaluate("scrollY")
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        finger = phone.context.new_cdp_session(phone)
        for kind, points in (
            ("touchStart", [{"x": x, "y": y}]),
            *(("touchMove", [{"x": x, "y": y - step}]) for step in range(20, 160, 20)),
            ("touchEnd", []),
        ):
            finger.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        phone.wait_for_function("before => scrollY > before + 50", arg=before)
    assert "zoom" not in phone.url


def test_a_tap_on_a_zoomed_chart_tells_of_it_and_keeps_the_zoom(phone):
    card(phone, "Hang").get_by_role("link", name="Timeline").tap()
    chart, tip = phone.locator("#bars .nsewdrag"), phone.locator("#tooltip")

    def tap():  # A tooltip goes when the page scrolls, and the link's scroll may come late.
        chart.scroll_into_view_if_needed()
        box = chart.bounding_box()
        phone.touchscreen.tap(box["x"] + box["width"] / 2, box["y"] + box["height"] / 6)
        return tip.is_visible() and tip.text_content().startswith("job: hung for")

    until(tap)
    assert phone.is_visible("#reset")


def test_a_tooltip_is_legible_and_whole(page):
    bar = page.locator("#bars .bars .point").first
    bar.evaluate("it => it.scrollIntoView({block: 'center'})")
    box, tip = bar.bounding_box(), page.locator("#tooltip")

    def hover():
        page.mouse.move(0, 0)
        page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        return tip.is_visible()

    until(hover)
    assert "job: starting for" in tip.inner_text() and contrast(tip) > 7
    place = tip.bounding_box()
    assert place["x"] >= 0 and place["x"] + place["width"] <= page.viewport_size["width"]


def test_zooming_one_chart_zooms_all_until_it_is_reset(desktop):
    def ranges():
        return desktop.evaluate(
            """all(".plot").map(plot => plot.layout.xaxis)
                .filter(axis => axis.type == "date").map(axis => axis.range.join())"""
        )

    desktop.evaluate("all('details').forEach(fold => fold.open = true); draw()")
    [whole] = set(ranges())
    chart = desktop.locator("#curves .nsewdrag").first
    chart.scroll_into_view_if_needed()
    box = chart.bounding_box()
    desktop.mouse.move(box["x"] + 0.3 * box["width"], box["y"] + 50)
    desktop.mouse.down()
    desktop.mouse.move(box["x"] + 0.6 * box["width"], box["y"] + 50, steps=3)
    desktop.mouse.up()
    desktop.wait_for_url("**zoom=*")
    [zoomed] = set(ranges())
    spans = [[datetime.fromisoformat(end) for end in each.split(",")] for each in (whole, zoomed)]
    assert len(ranges()) > 4
    assert (spans[1][0] - spans[0][0]) / (spans[0][1] - spans[0][0]) == pytest.approx(0.3, abs=0.01)
    desktop.click("#reset")
    assert set(ranges()) == {whole} and desktop.is_hidden("#reset")


def test_each_state_has_a_colour_of_its_own(page):
    states = traces(page.locator("#bars"))
    del states["findings"]
    assert {"failed", "culprit", "hung", "warning", "running"} <= set(states)
    colours = [bytes.fromhex(state["colour"][1:]) for state in states.values()]
    assert min(math.dist(*pair) for pair in combinations(colours, 2)) > 40
    assert page.locator("#bars .legend span").all_inner_texts() == list(states)


def test_the_wall_time_and_each_ranks_step_are_split(page, troubled):
    spent = page.inner_text("#spent")
    assert f"Goodput {troubled.report['time']['goodput']:.0%}" in spent
    assert all(name in spent for name in ("training", "startup", "restart", "hung"))
    waited = [bar.bounding_box()["width"] for bar in page.locator(".phase .waited").all()]
    expected = [each["waiting_s"] for each in troubled.report["phases"]]
    assert waited[1] / waited[0] == pytest.approx(expected[1] / expected[0], abs=0.02)
    assert page.inner_text(".phase.blamed").startswith("rank 1") and waited[1] < waited[0]


def test_among_256_ranks_the_blamed_are_always_shown_and_any_can_be_picked(browser, tmp_path):
    simulate(tmp_path / "journal", "--ranks=256", "--seconds=15", "--lines-per-second=20")
    tab = Tab(browser, write_page(tmp_path / "report.html", tmp_path / "journal"), **DESKTOP)
    page, culprit, straggler = tab.page, 158, 71
    assert page.inner_text("h1").startswith(f"Exception: rank {culprit} on node19")
    rows = page.locator("#timings tr.blamed td[data-label=rank]").all_text_contents()
    assert rows.count(f"blamed: {culprit}") == rows.count(f"blamed: {straggler}") == 21
    for figure in page.locator("#curves figure, #by-rank figure").all():
        assert {f"rank {culprit}", f"rank {straggler}"} <= set(traces(figure))
    dots = traces(card(page, "Straggler").locator("figure").first)
    assert dots[f"rank {straggler}"]["y"][0] > 3 * max(dots["others"]["y"])
    assert page.locator(".phase.blamed").count() == 2 and "5 of 256" in page.inner_text("#phases")
    page.fill("#ranks [data-view=rank]", "203")
    assert page.inner_text("#about") == "On host node25. Attempt 0: lost peer, victim."
    assert "rank 203" in traces(page.locator("#curves figure").first)
    assert "rank 203" in page.inner_text(".phase.picked") + page.inner_text("#bars")
    assert lines(page) and all("rank 203" in line for line in lines(page))
    assert re.search(r"only the last lines.*rankscope logs --rank 203", page.inner_text("#count"))
    assert tab.problems == []
