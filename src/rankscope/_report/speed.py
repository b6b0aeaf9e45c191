"""The report's hot spots and throughput, as text."""

from collections.abc import Sequence

from rankscope._model.parts.hotspots import Hotspot
from rankscope._report.report import Report
from rankscope._report.tables import MAX_RANKS_LISTED, Table

_LEAST_SHARE = 0.02
# A rank stands out if a function takes this many times as much of its step as of the job's.
_UNEVEN, _LEAST_UNEVEN_SHARE = 1.5, 0.1


def rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def rates(samples: float | None, tokens: float | None) -> str:
    known = ((samples, "samples"), (tokens, "tokens"))
    return ", ".join(f"{rate(value)} {unit}/s" for value, unit in known if value)


def throughput(report: Report) -> str:
    found = report.throughput
    text = rates(found.samples_per_s, found.tokens_per_s)
    return f"throughput {text}" if text else ""


def throughput_by_rank(report: Report) -> Table:
    """With many ranks, list the slowest, the median and the fastest."""
    shown = report.throughput.ranks
    if len(shown) > MAX_RANKS_LISTED:
        ordered = sorted(shown, key=lambda each: each.tokens_per_s or each.samples_per_s or 0.0)
        shown = [*ordered[:2], ordered[len(ordered) // 2], *ordered[-2:]]
    units = [u for u in ("samples", "tokens") if any(getattr(e, f"{u}_per_s") for e in shown)]
    rows = [
        [str(each.rank), *(rate(v) if (v := getattr(each, f"{u}_per_s")) else "" for u in units)]
        for each in shown
    ]
    columns = (">rank", *(f">{unit}/s" for unit in units))
    return Table("Throughput by rank", columns, rows, len(report.throughput.ranks) - len(rows))


def _uneven(spot: Hotspot, ranks: dict[int, Sequence[Hotspot]]) -> str:
    shares = (
        (each.share, rank)
        for rank, spots in ranks.items()
        for each in spots
        if (each.identity, each.phase) == (spot.identity, spot.phase)
    )
    share, rank = max(shares, default=(0.0, 0))
    stands_out = share >= max(_UNEVEN * spot.share, spot.share + _LEAST_UNEVEN_SHARE / 2)
    return f"{share:.0%} on rank {rank}" if stands_out and share >= _LEAST_UNEVEN_SHARE else ""


def hotspots(report: Report, most: int) -> Table:
    shown = [spot for spot in report.hotspots[:most] if spot.share >= _LEAST_SHARE]
    ranks: dict[int, Sequence[Hotspot]] = {r: each.hotspots() for r, each in report.stacks.items()}
    rows = [[f"{s.share:.0%}", s.phase, s.place, s.calls, _uneven(s, ranks)] for s in shown]
    columns = [">of a step", "phase", "line", "which calls", "most of all"]
    used = [at for at in range(len(columns)) if any(row[at] for row in rows)]
    samples = sum(each.count for each in report.stacks.values())
    return Table(
        f"Hot spots, from {samples:,} samples",
        [columns[at] for at in used],
        [[row[at] for at in used] for row in rows],
    )
