"""The Job and Functions dashboards."""

import json
from urllib.parse import quote

import panels
import vocabulary as v
from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.models import dashboard as model
from panels import figure, graph, of_job, query, spread, worst

from rankscope._base import names

LOST = max(names.JOB_STATES.values()) + 1
_COLOURS = {"succeeded": "green", "running": "blue", "failed": "red", "lost": "red"}
_RECENT, _WHOLE = "[$__rate_interval]", "[$__range] @ end()"
_JOB_LOGS = of_job("")


def _last(name: str, *matchers: str) -> str:
    return f"last_over_time({of_job(name, *matchers)}[$__range])"


def _mean_by_rank(histogram: str, window: str) -> str:
    summed = f"sum by ({v.RANK}) (rate({histogram}{window}))"
    return f"(histogram_sum({summed}) / histogram_count({summed}) > 0)"


def _status():
    states, last = names.JOB_STATES, _last(v.STATE)
    # Live nodes speak first, then those that said how the job ended. The rest have vanished.
    expression = (
        f"max({v.fresh(of_job(v.STATE))})"
        f" or max({last} != {states['running']} != {states['rendezvous']})"
        f" or max({last}) * 0 + {LOST}"
    )
    words = {
        str(value): model.ValueMappingResult(text=word, color=_COLOURS.get(word, "orange"))
        for word, value in (states | {"lost": LOST}).items()
    }
    return figure("Status", expression).mappings([model.ValueMap(words)])


def _accused(title: str, gauge: str, colour: str):
    expression = (
        f"topk({panels.WORST}, max by ({v.RANK}, {v.HOST}) ({v.fresh(of_job(gauge))} == 1))"
    )
    legend = f"rank {{{{{v.RANK}}}}} on {{{{{v.HOST}}}}}"
    return figure(title, expression, legend=legend, absent="none", colour=colour)


def _with_worst(gauge: str):
    now = f"max by ({v.RANK}) ({v.fresh(of_job(gauge))})"
    ranking = f"max by ({v.RANK}) (avg_over_time({of_job(gauge)}{_WHOLE}))"
    return [worst(now, ranking), query(f"quantile(0.5, {now})", "median")]


def _trace_link():
    panes = {"t": {"datasource": "jaeger", "queries": [{"refId": "A", "query": "$trace"}]}}
    url = "/explore?schemaVersion=1&panes=" + quote(json.dumps(panes), safe="$")
    return dashboard.DashboardLink("Trace").type(model.DashboardLinkType.LINK).url(url)


def job():
    own = of_job(
        "", f'{v.GROUP}!=""', f'{v.KIND}!="agent"', '__name__!~"rankscope_.*|.*_distribution.*"'
    )
    chosen = of_job("", '__name__="$metric"')
    first_node = f'{v.label(names.NODE_RANK)}="0"'
    failure = f'{v.EVENT}="{names.ATTEMPT_END}" and {first_node} and severity_text="ERROR"'
    alarms = f'{v.EVENT}=~"{names.HANG}.*|{names.STRAGGLER}.*"'
    restarts = f'{_JOB_LOGS} | {v.EVENT}="{names.ATTEMPT_START}" | {first_node} | {v.ATTEMPT}!="0"'
    filtered = f'{_JOB_LOGS} | {v.RANK}=~"$rank" | severity_text=~"$severity" |= "${{search:raw}}"'
    labelled = (
        ' | line_format "{{ if .'
        + v.RANK
        + " }}rank {{ ."
        + v.RANK
        + ' }}  {{ end }}{{ __line__ }}"'
    )
    alive = f"sum({v.fresh(of_job(v.UP))})"
    steps = of_job(v.STEP_DURATION)
    severities = "all : .*,warnings and errors : WARN|ERROR|FATAL,errors : ERROR|FATAL"
    board = (
        panels.board("Job", "rankscope-job")
        .with_variable(panels.choice("metric", own, "__name__").multi(True).include_all(True))
        .with_variable(dashboard.TextBoxVariable("rank").label("log ranks").default_value(".*"))
        .with_variable(dashboard.CustomVariable("severity").values(severities))
        .with_variable(dashboard.TextBoxVariable("search"))
        .with_variable(
            panels.choice("trace", of_job(v.STATE), v.TRACE_ID).hide(
                model.VariableHide.HIDE_VARIABLE
            )
        )
        .link(_trace_link())
        .annotation(
            dashboard.AnnotationQuery()
            .name("Restarts")
            .datasource(panels.LOKI)
            .icon_color("orange")
            .expr(restarts)
            .placement(None)
        )
    )
    content = [
        _status(),
        figure("Attempts", f"max({_last(v.JOB_ATTEMPT)}) + 1"),
        figure("Ranks alive", f"{alive} or vector(0)", f"Heard from in the last {v.FRESH}."),
        figure("Steps", f"max({_last(v.STEPS)})", "The most that any one attempt has made."),
        _accused("Hung", v.HUNG, "red"),
        _accused("Straggler", v.STRAGGLING, "orange"),
        panels.lines("Failures, hangs and stragglers", f"{_JOB_LOGS} | ({failure}) or {alarms}", 6),
        graph("Step time", spread(_mean_by_rank(steps, _RECENT)), "s", "Across ranks."),
        graph(
            "Lateness at collectives",
            _with_worst(v.LAG),
            "s",
            "How long the others wait, each step.",
        ),
        graph("Ranks alive over time", [query(f"{alive} or vector(0)", "alive")]),
        graph("Memory", _with_worst(v.MEMORY), "bytes"),
        graph("CPU cores", spread(f"sum by ({v.RANK}) (rate({of_job(v.CPU)}{_RECENT}))")),
        graph(
            "Non-finite values and dropped telemetry",
            [
                query(
                    f"sum by ({v.METRIC_NAME}) ({v.fresh(of_job(v.NONFINITE))})",
                    f"{{{{{v.METRIC_NAME}}}}} not finite",
                ),
                query(
                    f"sum by ({names.SIGNAL}) ({v.fresh(of_job(v.DROPPED))})",
                    f"{{{{{names.SIGNAL}}}}} dropped",
                ),
            ],
        ),
    ]
    for panel in content:
        board.with_panel(panel)
    histogram = query(f"histogram_quantile(0.5, sum(rate({chosen}{_RECENT})))", "median value")
    curve = graph("$metric", [*spread(v.fresh(chosen)), histogram], description="Across ranks.")
    return (
        board.with_row(dashboard.Row("Your metrics"))
        .with_panel(curve.repeat("metric").max_per_row(3))
        .with_row(dashboard.Row("Logs"))
        .with_panel(panels.lines("Logs", filtered + labelled, 16))
    )


def functions():
    chosen, failed = f'{v.FUNCTION}="$function"', f'{v.OUTCOME}="failure"'
    calls, duration = of_job(v.CALLS, chosen), of_job(v.DURATION, chosen)

    def totals(key: str, *matchers: str) -> dict[str, tuple[str, str]]:
        merged = f"sum by ({key}) (increase({of_job(v.DURATION, *matchers)}[$__range]))"
        return {
            "time in range": (f"histogram_sum({merged})", "s"),
            "calls": (f"sum by ({key}) ({_last(v.CALLS, *matchers)})", "short"),
            "failures": (f"sum by ({key}) ({_last(v.CALLS, failed, *matchers)})", "short"),
            "p50": (f"histogram_quantile(0.5, {merged})", "s"),
            "p99": (f"histogram_quantile(0.99, {merged})", "s"),
        }

    def quantile(share: float):
        expression = f"histogram_quantile({share}, sum(rate({duration}{_RECENT})))"
        return query(expression, f"p{share * 100:g}")

    median_by_rank, _ = totals(v.RANK, chosen)["p50"]
    slowest = {"p50": (f"topk(10, {median_by_rank})", "s")}
    mean = _mean_by_rank(duration, _RECENT)
    rate = f"sum by ({v.OUTCOME}, {v.ERROR_TYPE}) (rate({calls}{_RECENT}))"
    board = panels.board("Functions", "rankscope-functions")
    board.with_variable(panels.choice("function", of_job(v.CALLS), v.FUNCTION))
    for panel in (
        panels.listing("All functions", totals(v.FUNCTION), v.FUNCTION),
        graph(
            "Calls of $function",
            [query(rate, f"{{{{{v.OUTCOME}}}}} {{{{{v.ERROR_TYPE}}}}}")],
            "ops",
            width=12,
        ),
        graph(
            "Duration of $function",
            [quantile(0.5), quantile(0.99).exemplar(True)],
            "s",
            "A dot leads to that call's trace.",
            12,
        ),
        graph(
            "Mean by rank",
            [worst(mean, _mean_by_rank(duration, _WHOLE)), *spread(mean)[1:]],
            "s",
            width=16,
        ),
        panels.listing("Slowest ranks", slowest, v.RANK, width=8),
    ):
        board.with_panel(panel)
    return board
