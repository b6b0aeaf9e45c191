"""The kinds of panel and variable that the dashboards are made of."""

from grafana_foundation_sdk.builders import (
    common,
    dashboard,
    logs,
    loki,
    prometheus,
    stat,
    table,
    timeseries,
)
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat
from vocabulary import CPU, JOB, LONGEST_INTERVAL_S, RANK, ROLE, fresh, growth, steady_growth

PROMETHEUS = options.DataSourceRef(type_val="prometheus", uid="prometheus")
LOKI = options.DataSourceRef(type_val="loki", uid="loki")
WORST = 3
RECENT, WHOLE = ("$__rate_interval",), ("$__range", " @ end()")


def of_job(name: str, *matchers: str) -> str:
    return name + "{" + ", ".join((f'{JOB}="$job"', *matchers)) + "}"


def of_role(name: str, *matchers: str) -> str:
    """For what is measured of each rank. A series that names no role is never hidden."""
    return of_job(name, f'{ROLE}=~"$role|default|"', *matchers)


def _other_roles() -> str:
    return of_job(CPU, f'{ROLE}!~"$role|default|"')


def fresh_in_role(name: str) -> str:
    """A supervisor's gauges name no rank's role, so those ranks are hidden whose workers do."""
    return f"({fresh(of_role(name))} unless on ({RANK}) last_over_time({_other_roles()}[5m]))"


def query(expression: str, legend: str = "") -> prometheus.Dataquery:
    target = prometheus.Dataquery().expr(expression).legend_format(legend).range()
    # Grafana makes the window at least four of these, whatever the data source's own interval.
    return target.interval(f"{LONGEST_INTERVAL_S}s") if RECENT[0] in expression else target


def shown(*labels: str) -> str:
    """A legend made of these labels' values."""
    return " ".join(f"{{{{{label}}}}}" for label in labels)


def per_second(counter: str) -> str:
    return f"{growth(counter, *RECENT)} * 1000 / $__rate_interval_ms"


def mean_by(label: str, histogram: str, window=RECENT, gain=steady_growth) -> str:
    summed = f"sum by ({label}) {gain(histogram, *window)}"
    return f"(histogram_sum({summed}) / histogram_count({summed}) >= 0)"


def spread(per_rank: str) -> list[prometheus.Dataquery]:
    """Three lines, however many ranks there are."""
    return [
        query(f"max({per_rank})", "highest"),
        query(f"quantile(0.5, {per_rank})", "median"),
        query(f"min({per_rank})", "lowest"),
    ]


def worst(per_rank: str, ranking: str, pick: str = "topk") -> prometheus.Dataquery:
    """The few ranks that are highest over the whole range. A plain `topk` picks anew each step."""
    return query(f"{per_rank} and on ({RANK}) {pick}({WORST}, {ranking})", f"rank {shown(RANK)}")


def with_median(per_rank: str, ranking: str, pick: str = "topk") -> list[prometheus.Dataquery]:
    return [worst(per_rank, ranking, pick), query(f"quantile(0.5, {per_rank})", "median")]


def gauge_by_rank(name: str, pick: str = "topk") -> list[prometheus.Dataquery]:
    now = f"max by ({RANK}) ({fresh_in_role(name)})"
    others = f"last_over_time({_other_roles()}[$__range] @ end())"
    whole = f"avg_over_time({of_role(name)}[$__range] @ end()) unless on ({RANK}) {others}"
    return with_median(now, f"max by ({RANK}) ({whole})", pick)


def mean_by_rank(histogram: str, gain=steady_growth) -> list[prometheus.Dataquery]:
    return with_median(*(mean_by(RANK, histogram, window, gain) for window in (RECENT, WHOLE)))


def _fill(panel, title, description, queries, width, height, source=PROMETHEUS):
    panel.title(title).description(description).datasource(source).span(width).height(height)
    for letter, each in zip("ABCDEFGH", queries, strict=False):
        panel.with_target(each.ref_id(letter).datasource(source))
    return panel


def graph(title, queries, unit="short", description="", width=8):
    legend = common.VizLegendOptions().show_legend(True).placement(options.LegendPlacement.BOTTOM)
    return (
        _fill(timeseries.Panel(), title, description, queries, width, 8).unit(unit).legend(legend)
    )


def stack(*arguments, **named):
    stacking = common.StackingConfig().mode(options.StackingMode.NORMAL)
    return graph(*arguments, **named).stacking(stacking).fill_opacity(60)


def figure(title, expression, description="", legend="", absent="-", colour="text"):
    target = query(expression, legend).instant()
    return (
        _fill(stat.Panel(), title, description, [target], 3, 4)
        .no_value(absent)
        .graph_mode(options.BigValueGraphMode.NONE)
        .text_mode(options.BigValueTextMode.NAME if legend else options.BigValueTextMode.VALUE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color(colour))
    )


def listing(title, columns, key, width=24):
    """A table joined on the label `key`. `columns` maps a heading to its query and unit."""
    queries = [query(each).instant().format(PromQueryFormat.TABLE) for each, _ in columns.values()]
    fields = [f"Value #{letter}" for letter in "ABCDEFGH"] if len(columns) > 1 else ["Value"]
    organize = {
        "excludeByName": {"Time": True},
        "renameByName": dict(zip(fields, columns, strict=False)) | {key: key.rpartition("_")[2]},
    }
    panel = _fill(table.Panel(), title, "", queries, width, 8)
    for step, settings in (("merge", {}), ("organize", organize)):
        panel.with_transformation(model.DataTransformerConfig(id_val=step, options=settings))
    for heading, (_, unit) in columns.items():
        panel.override_by_name(heading, [model.DynamicConfigValue(id_val="unit", value=unit)])
    first = common.TableSortByFieldState().display_name(next(iter(columns))).desc(True)
    return panel.sort_by([first])


def lines(title, expression, height):
    panel = _fill(logs.Panel(), title, "", [loki.Dataquery().expr(expression)], 24, height, LOKI)
    return panel.show_time(True).wrap_log_message(True).enable_log_details(True)


def choice(name, selector, label):
    return (
        dashboard.QueryVariable(name)
        .datasource(PROMETHEUS)
        .query(f"label_values({selector}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
    )


def arrange(board, panels):
    """`panels` is by id. Links name a panel by it, so an id is never changed or used again."""
    for number, panel in panels.items():
        add = board.with_row if isinstance(panel, dashboard.Row) else board.with_panel
        add(panel.id(number))
    return board


def board(title, uid):
    # Job ids begin with their date, so the first is the newest.
    jobs = choice("job", "target_info", JOB).sort(model.VariableSort.ALPHABETICAL_DESC)
    roles = choice("role", of_job("", f'{ROLE}!="default"', f'{ROLE}!=""'), ROLE)
    siblings = dashboard.DashboardLink("Dashboards").type(model.DashboardLinkType.DASHBOARDS)
    return (
        dashboard.Dashboard(title)
        .uid(uid)
        .tags(["rankscope"])
        .refresh("10s")
        .time("now-30m", "now")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .with_variable(jobs)
        .with_variable(roles.include_all(True).all_value(".*"))
        .link(siblings.tags(["rankscope"]).include_vars(True).keep_time(True))
    )
