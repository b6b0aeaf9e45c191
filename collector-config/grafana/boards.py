"""The Job, Functions and GPUs dashboards."""

import json
from urllib.parse import quote

import panels
import vocabulary as v
from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.models import dashboard as model
from panels import (
    RECENT,
    WHOLE,
    figure,
    gauge_by_rank,
    graph,
    mean_by,
    mean_by_rank,
    of_job,
    of_role,
    query,
    shown,
    spread,
)

from rankscope._base import names

LOST = max(names.JOB_STATES.values()) + 1
_COLOURS = {"succeeded": "green", "running": "blue", "failed": "red", "lost": "red"}
_DATA, _NOT_INFO = f'{v.PHASE}="data"', f'{v.SEVERITY}!="info"'
_JOB_LOGS = of_job("")


def _last(name: str, *matchers: str, of=of_job) -> str:
    return f"last_over_time({of(name, *matchers)}[$__range])"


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
        f"topk({panels.WORST}, max by ({v.RANK}, {v.HOST}) ({panels.fresh_in_role(gauge)} == 1))"
    )
    legend = f"rank {shown(v.RANK)} on {shown(v.HOST)}"
    return figure(title, expression, legend=legend, absent="none", colour=colour)


def _current(gauge: str, name: str) -> str:
    """A gauge keeps its last finite value, which must not be drawn once it has become NaN."""
    key, marks = v.METRIC_NAME, f"{v.fresh(of_role(v.STALE))} == 1"
    for _ in range(3):  # A mark has the name as it was given. Each round respells one separator.
        marks = f'label_replace({marks}, "{key}", "${{1}}_${{2}}", "{key}", "(.*)[./-](.*)")'
    own = f'{marks} and on ({key}) label_replace(vector(1), "{key}", "{name}", "", "")'
    return f"({v.fresh(gauge)} unless ignoring ({key}, {v.label(names.METRIC_VALUE)}) ({own}))"


def _phases(title: str, phases: str, description: str):
    by_phase = query(mean_by(v.PHASE, of_role(phases)), shown(v.PHASE))
    return panels.stack(title, [by_phase], "s", description)


def _by_node(gauge: str, *labels: str) -> str:
    """Every node reports the whole job, and one that joined late has seen less of it."""
    return f"quantile by ({', '.join(labels)}) (0.5, {gauge})"


def _trace_link():
    panes = {"t": {"datasource": "jaeger", "queries": [{"refId": "A", "query": "$trace"}]}}
    url = "/explore?schemaVersion=1&panes=" + quote(json.dumps(panes), safe="$")
    return dashboard.DashboardLink("Trace").type(model.DashboardLinkType.LINK).url(url)


def _speed():
    def whole_job(counter: str):
        """Ranks that split one model between them all count the same batch."""
        each = f"avg(sum by ({v.RANK}) (rate({of_role(counter)}[$__rate_interval])))"
        return [query(f"{each} * max({v.fresh(of_role(v.DATA_PARALLEL_SIZE))})", "all ranks")]

    by_rank = (
        f"sum by ({v.RANK}, {v.CODE_FUNCTION}, {v.CODE_FILE}) ({v.fresh(of_role(v.HOTSPOT_SHARE))})"
    )
    hottest = f"topk(5, max by ({v.CODE_FUNCTION}, {v.CODE_FILE}) ({by_rank})) > 0"
    compiling = f"max(sum by ({v.RANK}) ({v.fresh(of_role(v.COMPILE_TIME))}))"
    recompilations = f"max({v.fresh(of_role(v.RECOMPILATIONS))})"
    return {
        29: dashboard.Row("Throughput"),
        30: graph("Samples a second", whole_job(v.SAMPLES), width=6),
        31: graph("Tokens a second", whole_job(v.TOKENS), width=6),
        32: graph(
            "Hot spots",
            [query(hottest, shown(v.CODE_FUNCTION, v.CODE_FILE))],
            "percentunit",
            "Your functions' share of the step, on the rank where each is largest.",
            width=6,
        ),
        33: graph(
            "Compiling",
            [query(compiling, "seconds so far"), query(recompilations, "recompilations")],
            width=6,
        ),
    }


def _device_memory():
    def across(pick: str, name: str, legend: str):
        return query(f"{pick}({v.fresh(of_role(name))})", legend)

    return {
        34: dashboard.Row("Device memory"),
        35: graph(
            "Allocated by torch",
            gauge_by_rank(v.DEVICE_ALLOCATED),
            "bytes",
            "The highest ranks, and the median. A steady rise is a leak.",
        ),
        36: graph(
            "Headroom",
            [
                across("max", v.DEVICE_PEAK, "peak"),
                across("max", v.DEVICE_RESERVED, "reserved"),
                across("min", v.DEVICE_LIMIT, "limit"),
            ],
            "bytes",
            "On the fullest rank.",
        ),
        37: graph(
            "Allocator trouble",
            [
                across("sum", v.DEVICE_RETRIES, "retries"),
                across("sum", v.DEVICE_FAILURES, "out of memory"),
            ],
            description="A retry empties the cache, which stalls the step.",
        ),
    }


def job():
    own = of_job(
        "", f'{v.GROUP}!=""', f'{v.KIND}!="agent"', '__name__!~"rankscope_.*|.*_distribution.*"'
    )
    chosen = of_role("", '__name__="$metric"')
    first_node = f'{v.label(names.NODE_RANK)}="0"'
    failure = f'{v.EVENT}="{names.ATTEMPT_END}" and {first_node} and severity_text="ERROR"'
    alarms = f'{v.EVENT}=~"{names.FINDING}|{names.FINDING_END}"'
    restarts = f'{_JOB_LOGS} | {v.EVENT}="{names.ATTEMPT_START}" | {first_node} | {v.ATTEMPT}!="0"'
    filtered = f'{_JOB_LOGS} | {v.RANK}=~"$rank" | severity_text=~"$severity" |= "${{search:raw}}"'
    labelled = (
        ' | line_format "{{ if .'
        + v.RANK
        + " }}rank {{ ."
        + v.RANK
        + ' }}  {{ end }}{{ __line__ }}"'
    )
    alive = f"sum({panels.fresh_in_role(v.UP)})"
    steps = of_role(v.STEP_DURATION)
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
            .name("Findings")
            .datasource(panels.LOKI)
            .icon_color("red")
            .expr(f'{_JOB_LOGS} | {v.EVENT}="{names.FINDING}"')
            .placement(None)
        )
        .annotation(
            dashboard.AnnotationQuery()
            .name("Restarts")
            .datasource(panels.LOKI)
            .icon_color("orange")
            .expr(restarts)
            .placement(None)
        )
    )
    reached = v.fresh(of_role(v.STEP_CURRENT))
    lasts = (f"max({_last(name, of=of_role)})" for name in (v.STEP_CURRENT, v.STEPS))
    step = " or ".join((f"max({reached})", *lasts))
    standing = f"max by ({v.FINDING_KIND}, {v.SEVERITY}) ({v.fresh(of_job(v.FINDINGS))}) > 0"
    troubles = f"max by ({v.FINDING_KIND}) ({v.fresh(of_job(v.FINDINGS, _NOT_INFO))}) > 0"
    spent = _by_node(v.fresh(of_job(v.JOB_TIME)), v.CATEGORY)
    goodput = f"quantile(0.5, {v.fresh(of_job(v.GOODPUT))}) or quantile(0.5, {_last(v.GOODPUT)})"
    nonfinite = f"sum by ({v.METRIC_NAME}) ({v.fresh(of_role(v.NONFINITE))})"
    dropped = f"sum by ({names.SIGNAL}) ({v.fresh(of_job(v.DROPPED))})"
    waiting = (
        f"({mean_by(v.RANK, of_role(v.WAITING_ON_DEVICE), window)}"
        f" or {mean_by(v.RANK, of_role(v.WAITING), window)})"
        for window in (RECENT, WHOLE)
    )
    median = query(
        f"histogram_quantile(0.5, sum{v.histogram_growth(chosen, *RECENT)})", "median value"
    )
    curve = graph(
        "$metric", [*spread(_current(chosen, "$metric")), median], "short", "Across ranks."
    )
    return panels.arrange(
        board,
        {
            1: _status(),
            2: figure("Attempts", f"max({_last(v.JOB_ATTEMPT)}) + 1"),
            3: figure("Ranks alive", f"{alive} or vector(0)", f"Heard from in the last {v.FRESH}."),
            4: figure("Steps", step, "By the training's own count, which goes on after a resume."),
            5: figure("Goodput", goodput, "Training's share of the wall time.").unit("percentunit"),
            6: figure("Findings", troubles, "", shown(v.FINDING_KIND), "none", "red"),
            7: _accused("Hung", v.HUNG, "red"),
            8: _accused("Straggler", v.STRAGGLING, "orange"),
            9: panels.lines("What was found", f"{_JOB_LOGS} | ({failure}) or {alarms}", 6),
            10: graph(
                "Loss",
                spread(_current(of_role(v.LOSS), v.LOSS)),
                description="What each rank calls `backward` on, while that is finite.",
            ),
            11: panels.stack(
                "Wall time", [query(spent, shown(v.CATEGORY))], "s", "Of all attempts."
            ),
            12: panels.stack(
                "Findings over time", [query(standing, shown(v.FINDING_KIND, v.SEVERITY))]
            ),
            13: dashboard.Row("Steps"),
            14: graph("Step time", spread(mean_by(v.RANK, steps)), "s", "Across ranks."),
            15: _phases(
                "Phases", v.PHASE_DURATION, "On the host: the mean of a step over all ranks."
            ),
            16: _phases("Phases on the device", v.PHASE_DEVICE_DURATION, "From CUDA events."),
            17: graph("Waiting for input", mean_by_rank(of_role(v.PHASE_DURATION, _DATA)), "s"),
            18: graph(
                "Waiting for peers",
                panels.with_median(*waiting, "bottomk"),
                "s",
                "Each step. The ranks that wait least are those that the others wait for.",
            ),
            19: graph(
                "Lateness at collectives",
                gauge_by_rank(v.LAG),
                "s",
                "How long the others wait, each step.",
            ),
            **_speed(),
            **_device_memory(),
            20: dashboard.Row("Processes"),
            21: graph("Ranks alive over time", [query(f"{alive} or vector(0)", "alive")], width=6),
            22: graph("Memory", gauge_by_rank(v.MEMORY), "bytes", width=6),
            23: graph(
                "CPU cores",
                spread(f"sum by ({v.RANK}) (rate({of_role(v.CPU)}[$__rate_interval]))"),
                width=6,
            ),
            24: graph(
                "Non-finite values and dropped telemetry",
                [
                    query(nonfinite, f"{shown(v.METRIC_NAME)} not finite"),
                    query(dropped, f"{shown(names.SIGNAL)} dropped"),
                ],
                width=6,
            ),
            25: dashboard.Row("Your metrics"),
            26: curve.repeat("metric").max_per_row(3),
            27: dashboard.Row("Logs"),
            28: panels.lines("Logs", filtered + labelled, 16),
        },
    )


def functions():
    chosen, failed = f'{v.FUNCTION}="$function"', f'{v.OUTCOME}="failure"'
    calls, duration = of_role(v.CALLS, chosen), of_role(v.DURATION, chosen)

    def totals(key: str, *matchers: str) -> dict[str, tuple[str, str]]:
        merged = f"sum by ({key}) {v.histogram_growth(of_role(v.DURATION, *matchers), '$__range')}"
        return {
            "time in range": (f"histogram_sum({merged})", "s"),
            "calls": (f"sum by ({key}) ({_last(v.CALLS, *matchers, of=of_role)})", "short"),
            "failures": (
                f"sum by ({key}) ({_last(v.CALLS, failed, *matchers, of=of_role)})",
                "short",
            ),
            "p50": (f"histogram_quantile(0.5, {merged})", "s"),
            "p99": (f"histogram_quantile(0.99, {merged})", "s"),
        }

    def quantile(histogram: str, share: float):
        expression = f"histogram_quantile({share}, sum{v.histogram_growth(histogram, *RECENT)})"
        return query(expression, f"p{share * 100:g}")

    median_by_rank, _ = totals(v.RANK, chosen)["p50"]
    slowest = {"p50": (f"topk(10, {median_by_rank})", "s")}
    rate = f"sum by ({v.OUTCOME}, {v.ERROR_TYPE}) ({panels.per_second(calls)})"
    board = panels.board("Functions", "rankscope-functions")
    board.with_variable(panels.choice("function", of_role(v.CALLS), v.FUNCTION))
    return panels.arrange(
        board,
        {
            1: panels.listing("All functions", totals(v.FUNCTION), v.FUNCTION),
            2: graph("Calls of $function", [query(rate, shown(v.OUTCOME, v.ERROR_TYPE))], "ops"),
            3: graph(
                "Duration of $function",
                [quantile(duration, 0.5), quantile(duration, 0.99).exemplar(True)],
                "s",
                "A dot leads to that call's trace.",
            ),
            4: graph(
                "Device time of $function",
                [quantile(of_role(v.DEVICE_DURATION, chosen), share) for share in (0.5, 0.99)],
                "s",
                "With `@prof(device=True)`.",
            ),
            5: graph("Mean by rank", mean_by_rank(duration, v.histogram_growth), "s", width=16),
            6: panels.listing("Slowest ranks", slowest, v.RANK, width=8),
        },
    )


def gpus():
    place = f"{v.RANK}, {v.HOST}, {v.GPU}"
    legend = f"rank {shown(v.RANK)} on {shown(v.HOST)}"
    throttled = f"max by ({v.GPU}, {names.REASON}) ({panels.fresh_in_role(v.GPU_THROTTLED)})"
    errors = f"max by ({place}, {v.ERROR_TYPE}) ({panels.fresh_in_role(v.GPU_ERRORS)}) > 0"
    reports = f'{_JOB_LOGS} | {v.EVENT}="{names.GPU_XID}"'
    lowest, highest = "The lowest ranks, and the median.", "The highest ranks, and the median."
    return panels.arrange(
        panels.board("GPUs", "rankscope-gpus"),
        {
            1: graph("Utilisation", gauge_by_rank(v.GPU_BUSY, "bottomk"), "percentunit", lowest),
            2: graph("Memory in use", gauge_by_rank(v.GPU_MEMORY), "percentunit", highest),
            3: graph("Power", gauge_by_rank(v.GPU_POWER, "bottomk"), "watt", lowest),
            4: graph("Temperature", gauge_by_rank(v.GPU_TEMPERATURE), "celsius", highest),
            5: graph("Clock", gauge_by_rank(v.GPU_CLOCK, "bottomk"), "hertz", lowest),
            6: graph(
                "GPUs throttled",
                [query(f"sum by ({names.REASON}) ({throttled})", shown(names.REASON))],
            ),
            7: graph(
                "Memory errors",
                [query(f"topk(10, {errors})", f"{shown(v.ERROR_TYPE)}, {legend}")],
                description="ECC errors since the job began.",
                width=24,
            ),
            8: panels.lines("Xid errors", reports, 8),
        },
    )
