"""Every dashboard query and alert in a real Prometheus, at both ends of the export interval.

One real job exports twice a second. Its clock is slowed tenfold, which makes that every 5 s, and
for 20 s only every fourth export is kept.
"""

import re
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from rankscope._base import names
from support import backend, run
from support.dashboards import BOARDS, CONFIG, step_of, substitute, targets
from support.prometheus import Prometheus

pytestmark = pytest.mark.xdist_group("backends")

ALERTS = yaml.safe_load((CONFIG / "alerts.yaml").read_text())["groups"][0]["rules"]
RULES = {rule["alert"]: rule["expr"] for rule in ALERTS}


def thinned(points, every):
    """Each process's every so-manyth export, and its last, which it makes as it ends."""
    exports = defaultdict(lambda: defaultdict(list))
    for point in points:
        exports[point.resource["service.instance.id"]][point.raw.time_unix_nano].append(point)
    for by_time in exports.values():
        times = sorted(by_time)
        for time in {*times[every - 1 :: every], times[-1]}:
            yield from by_time[time]


class Replay:
    def __init__(self, server, eventful, slower, every=1):
        self.server, self.job_id = server, eventful.report["job_id"]
        self.start = start = eventful.report["started_at"]
        self.clock = lambda seconds: start + (seconds - start) * slower
        server.load(thinned(eventful.telemetry.points, every), self.clock)
        self.lagging, self.hung = map(self.clock, (eventful.lagging, eventful.hung))
        self.dead = self.hung + 200

    def ask(self, title, at, index=0, **variables):
        target = [target for name, target in targets("prometheus") if name == title][index]
        expression = substitute(target["expr"], self.job_id, step_of(target), **variables)
        return self.server.query(expression, at)

    def value(self, *args, **variables):
        [(_, found)] = self.ask(*args, **variables)
        return found

    def by(self, label, *args, **variables):
        return {labels[label]: value for labels, value in self.ask(*args, **variables)}

    def draws(self, target, **variables):
        step = step_of(target)
        expression = substitute(target["expr"], self.job_id, step, **variables)
        if target.get("instant"):
            return self.server.query(expression, self.hung) or self.server.query(
                expression, self.lagging
            )
        return self.server.query_range(expression, self.start, self.hung + step, step)

    def options(self):
        found = {}
        for variable in (each for board in BOARDS for each in board["templating"]["list"]):
            if match := re.fullmatch(r"label_values\((.+), (\w+)\)", variable.get("query", "")):
                selector = substitute(match[1], self.job_id)
                found[variable["name"]] = self.server.label_values(selector, match[2])
        return found


def firing(server, at):
    found = {name: server.query(expression, at) for name, expression in RULES.items()}
    return {name: [labels for labels, _ in rows] for name, rows in found.items() if rows}


@pytest.fixture(scope="module", params=[5, 20], ids="every {} s".format)
def replay(request, eventful, tmp_path_factory):
    with Prometheus(tmp_path_factory.mktemp("prometheus")) as server:
        yield Replay(server, eventful, 5 / eventful.interval, request.param // 5)


def test_the_dashboards_variables_offer_the_jobs_own_values(replay, eventful):
    assert replay.options() == {
        "job": [replay.job_id],
        "role": [],
        "trace": [eventful.report["trace_id"]],
        "metric": ["latency_ms_milliseconds", "loss", "val_score"],
        "function": ["compute", "load", "once"],
    }


def test_every_dashboard_query_returns_data(replay):
    choices = [{"metric": "val_score"}, {"metric": "latency_ms_milliseconds", "function": "once"}]
    empty = [
        (title, target["expr"])
        for title, target in targets("prometheus")
        if title not in ("Tokens a second", "Compiling")  # Another job has those.
        and not any(replay.draws(target, **each) for each in choices)
    ]
    assert not empty and len(targets("prometheus")) > 60


def test_rates_have_no_gaps_while_the_job_trains(replay):
    for title in ("Step time", "CPU cores", "Calls of $function", "Duration of $function"):
        assert all(replay.ask(title, replay.lagging + seconds) for seconds in range(0, 21, 2)), (
            title
        )


def test_the_job_panels_show_its_known_state_and_no_dead_rank_as_alive(replay, eventful):
    lagging, hung, dead, value = replay.lagging, replay.hung, replay.dead, replay.value
    assert [value(title, lagging) for title in ("Status", "Attempts", "Ranks alive")] == [1, 4, 2]
    assert replay.by("job_rank", "Straggler", lagging) == {"1": 1}
    assert replay.by("job_rank", "Hung", lagging) == {}
    assert replay.by("job_rank", "Hung", hung) == {"1": 1}
    assert "straggler" in replay.by("finding_kind", "Findings", lagging)
    assert "hang" in replay.by("finding_kind", "Findings", hung)
    assert value("Steps", dead) == max(p.value for p in eventful.telemetry.latest(names.STEPS))
    assert (value("Status", dead), value("Ranks alive", dead)) == (5, 0)
    assert replay.ask("Loss", dead) == replay.ask("Hung", dead) == []


def test_roles_tokens_and_compiling_in_a_job_that_has_them(job, tmp_path):
    script = Path(__file__).with_name("job_with_roles.py")
    assert job.node(script, OTEL_METRIC_EXPORT_INTERVAL=500).wait() == 0
    report, telemetry = job.report(), job.telemetry()
    # The last moment at which both ranks still counted steps.
    at = min(p.raw.time_unix_nano for p in telemetry.latest(names.STEPS)) / 1e9 - 1.5
    seen = SimpleNamespace(report=report, telemetry=telemetry, lagging=at, hung=at)
    with Prometheus(tmp_path) as server:
        replay = Replay(server, seen, 10)
        now = replay.lagging
        assert replay.options()["role"] == ["actor", "critic"]
        for title in ("Memory", "Waiting for peers"):
            assert list(replay.by("job_rank", title, now, role="critic")) == ["1"], title
        assert replay.value("Status", now, role="critic") == 1
        assert replay.value("Ranks alive", now, role="critic") == 1
        samples, tokens = (replay.value(f"{n} a second", now) for n in ("Samples", "Tokens"))
        assert tokens == pytest.approx(8 * samples, rel=0.2)
        assert replay.value("Compiling", now) > 0 and replay.value("Compiling", now, 1) == 2


def test_throughput_is_the_batches_of_all_ranks_in_each_step(replay):
    steps = "rate(rankscope_steps_total{job_attempt='3'}[80s])"
    [(_, steps_a_second)] = replay.server.query(f"avg({steps})", replay.lagging)
    samples = replay.value("Samples a second", replay.lagging)
    assert samples == pytest.approx(2 * 32 * steps_a_second, rel=0.3)


def test_phases_add_up_to_the_step_and_wall_time_gives_the_goodput(replay):
    phases = replay.by("step_phase", "Phases", replay.lagging)
    assert set(phases) == set(names.PHASES)
    assert sum(phases.values()) == pytest.approx(
        replay.value("Step time", replay.lagging, 1), rel=0.2
    )
    waits = replay.by("job_rank", "Waiting for peers", replay.lagging)
    assert waits["1"] < waits["0"]
    spent = replay.by("time_category", "Wall time", replay.hung)
    assert set(spent) == set(names.TIME_CATEGORIES) and spent["hung"] > 0
    share = spent["training"] / sum(spent.values())
    assert replay.value("Goodput", replay.hung) == pytest.approx(share, abs=0.02)


def test_the_gpu_panels_show_what_the_driver_said(replay):
    assert replay.by("job_rank", "Temperature", replay.lagging) == {"0": 64, "1": 91}
    assert replay.by("job_rank", "Memory in use", replay.lagging) == {"0": 0.25, "1": 0.25}
    assert replay.by("reason", "GPUs throttled", replay.lagging)["thermal"] == 1
    assert replay.by("job_rank", "Memory errors", replay.hung) == {"1": 1}


def test_the_function_panels_agree_with_the_report(replay, eventful):
    calls = replay.by("prof_function", "All functions", replay.dead, 1)
    assert calls["compute"] == eventful.telemetry.calls("compute")
    assert replay.value("All functions", replay.dead, 2) == 2
    timed = (each for each in eventful.report["functions"] if each["function"] == "load")
    medians = {str(each["rank"]): each["p50_s"] for each in timed}
    assert replay.by("job_rank", "Slowest ranks", replay.dead) == pytest.approx(medians, rel=0.1)


def test_a_function_that_is_called_once_on_each_rank_shows_both_calls(replay, eventful):
    seconds = sum(
        point.raw.sum
        for point in eventful.telemetry.latest(names.PROF_DURATION, {names.FUNCTION: "once"})
    )
    table = [replay.by("prof_function", "All functions", replay.lagging, n)["once"] for n in (0, 1)]
    assert table == pytest.approx([seconds, 2])
    [target] = [each for title, each in targets("prometheus") if title == "Calls of $function"]
    [line] = replay.draws(target, function="once")
    assert sum(float(rate) for _, rate in line["values"]) * step_of(target) == pytest.approx(2)
    target = next(each for title, each in targets("prometheus") if title.startswith("Device time"))
    [line] = replay.draws(target, function="once")
    assert float(line["values"][0][1]) >= 0.045


def test_any_attribute_key_keeps_its_series_apart_and_a_nan_hides_only_its_own(replay):
    stored = replay.server.query("val_score{job_rank='0'}", replay.lagging)
    for label in ("u9636u6bb5", "u6b65u9aa4", "exported_job"):
        assert {row[label]: value for row, value in stored if label in row} == {"v1": 1, "v2": 2}
    [highest] = [t["expr"] for title, t in targets("prometheus") if title == "$metric"][:1]
    counting = substitute(highest.replace("max", "count", 1), replay.job_id, metric="val_score")
    assert replay.server.query(counting, replay.lagging) == [({}, 2 * (6 - 2))]
    assert [replay.value("$metric", replay.lagging, n, metric="val_score") for n in (0, 2)] == [
        2,
        1,
    ]
    assert replay.ask("$metric", replay.lagging, metric="loss") == []


def test_each_alert_fires_when_it_should_and_not_before(replay, eventful):
    assert firing(replay.server, replay.clock(eventful.report["attempts"][1]["started_at"])) == {}
    early = {"RestartLoop", "NonFiniteMetric", "TelemetryDropped", "GpuThrottled", "Straggler"}
    assert set(firing(replay.server, replay.lagging)) - {"Finding"} == early
    at_hang = firing(replay.server, replay.hung)
    assert set(at_hang) - early == {"JobHung", "GpuMemoryError", "Finding"}
    kinds = {labels["finding_kind"] for labels in at_hang["Finding"]}
    assert "gpu_error" in kinds and not kinds & {"hang", "straggler", "nonfinite"}
    for name in ("JobHung", "GpuMemoryError", "GpuThrottled"):
        assert [labels["job_rank"] for labels in at_hang[name]] == ["1"]
    assert "RankSilent" in firing(replay.server, replay.dead)


@pytest.mark.parametrize("is_watched", [False, True])
def test_a_nan_that_the_supervisor_takes_for_routine_is_no_alarm(eventful, tmp_path, is_watched):
    hidden = {names.JOB_FINDINGS} if is_watched else {names.JOB_FINDINGS, names.JOB_STATE}
    with Prometheus(tmp_path) as server:
        server.load(point for point in eventful.telemetry.points if point.name not in hidden)
        assert ("NonFiniteMetric" in firing(server, eventful.lagging)) != is_watched


def test_a_failed_job_raises_its_alert_with_its_last_export(job, tmp_path):
    (script := tmp_path / "fails.py").write_text("raise ValueError('bad batch')")
    assert job.node(script, workers=1, OTEL_METRIC_EXPORT_INTERVAL=20_000).wait() != 0
    points = job.telemetry().points
    with Prometheus(tmp_path) as server:
        server.load(points)
        found = firing(server, max(point.raw.time_unix_nano for point in points) / 1e9 + 15)
    assert set(found) == {"JobFailed"}


def test_low_goodput_is_told_once_the_job_is_half_an_hour_old(eventful, tmp_path):
    with Prometheus(tmp_path) as server:
        replay = Replay(server, eventful, 2400 / (eventful.hung - eventful.report["started_at"]))
        assert "LowGoodput" in firing(replay.server, replay.hung)
        assert "LowGoodput" not in firing(replay.server, replay.start + 1700)


def test_prometheus_accepts_the_rules():
    checked = run([backend("promtool"), "check", "rules", CONFIG / "alerts.yaml"])
    assert f"{len(RULES)} rules found" in checked.stdout


def test_each_panel_has_an_id_of_its_own():
    for board in BOARDS:
        ids = [panel["id"] for panel in board["panels"]]
        assert len(set(ids)) == len(ids)
