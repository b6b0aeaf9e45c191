"""The columns of `rankscope top`. To add one, add an entry to `COLUMNS`."""

from collections.abc import Callable, Sequence
from statistics import median_low
from typing import NamedTuple

from rankscope._base import names
from rankscope._base.text import seconds, size
from rankscope._report import speed
from rankscope._report.live.ranks import TopRow
from rankscope._report.screen import Cell


class NumberColumn(NamedTuple):
    """A column is hidden while no rank has a value in it."""

    title: str
    value: Callable[[TopRow], float | None]
    """`row.gauge` and `row.own` give any of rankscope's metrics, by its name."""
    format: Callable[[float], str]
    drop_order: int | None = None
    """A narrow terminal loses the column with the lowest number first. None keeps it always."""
    style: Callable[[TopRow], str] = lambda row: ""
    is_sparse: bool = False
    """Healthy ranks have no value, so the median is shown only if most ranks have one."""

    def cell(self, row: TopRow) -> Cell:
        value = self.value(row)
        return Cell("" if value is None else self.format(value), self.style(row))

    def median(self, rows: Sequence[TopRow]) -> str:
        values = [value for value in map(self.value, rows) if value is not None and value == value]
        if not values or (self.is_sparse and len(values) * 2 <= sum(bool(r.steps) for r in rows)):
            return ""
        return self.format(median_low(values))


_percent = "{:.0%}".format

STEP_TIME = NumberColumn("takes", lambda row: row.step_s, seconds)
LOSS = NumberColumn(
    "loss", lambda row: row.loss, "{:.4g}".format, 110, lambda row: "bold red" * row.has_bad_loss
)
COLUMNS = (
    NumberColumn("step", lambda row: row.steps, "{:,}".format),
    NumberColumn(
        "idle",
        lambda row: row.idle_s,
        lambda idle_s: seconds(round(idle_s)),
        style=lambda row: "yellow",
        is_sparse=True,
    ),
    STEP_TIME,
    NumberColumn(
        "late", lambda row: row.lag_s if row.lag_s >= 1e-3 else None, seconds, 50, is_sparse=True
    ),
    NumberColumn("data", lambda row: row.shares.get("data"), _percent, 60),
    NumberColumn("fwd", lambda row: row.shares.get("forward"), _percent, 20),
    NumberColumn("bwd", lambda row: row.shares.get("backward"), _percent, 30),
    NumberColumn("opt", lambda row: row.shares.get("optimizer"), _percent, 10),
    NumberColumn("wait", lambda row: row.shares.get("waiting"), _percent, 90),
    NumberColumn("samples/s", lambda row: row.rate(names.SAMPLES), speed.rate, 5),
    NumberColumn("tokens/s", lambda row: row.rate(names.TOKENS), speed.rate, 35),
    LOSS,
    NumberColumn(
        "memory", lambda row: row.gauge(names.WORKER_MEMORY) or row.own(names.MEMORY), size, 100
    ),
    NumberColumn("GPU", lambda row: row.gauge(names.GPU_UTILIZATION), _percent, 80),
    NumberColumn("GPU mem", lambda row: row.gauge(names.GPU_MEMORY), size, 40),
)

# The rank, its role, its host and its state stand before the numbers.
TITLES = (">rank", "role", "host", "state", *(f">{column.title}" for column in COLUMNS))
_DROP_ORDERS = {"host": 70} | {each.title: each.drop_order for each in COLUMNS if each.drop_order}
DROPPED = sorted(_DROP_ORDERS, key=_DROP_ORDERS.__getitem__)
