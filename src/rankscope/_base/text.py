"""Formatting text, numbers and lists of ranks for a terminal."""

import re

# This matches control characters, line separators, and the marks that reorder text.
_CONTROL = "[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
_ESCAPE_SEQUENCE = re.compile(
    r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[(][A-Z])"
)


def printable(text: str) -> str:
    """Spell out control characters, so that the text is one line and cannot act on a terminal."""
    if text.isprintable():
        return text
    return re.sub(_CONTROL, lambda match: ascii(match[0])[1:-1], text)


def without_colour(text: str) -> str:
    return _ESCAPE_SEQUENCE.sub("", text) if "\x1b" in text else text


def seconds(value: float) -> str:
    if value < 1e-3:
        return f"{value * 1e6:.3g} us"
    if value < 0.9995:
        return f"{value * 1e3:.3g} ms"
    if value < 120:
        return f"{value:.3g} s"
    return f"{value / 60:.1f} min" if value < 7200 else f"{value / 3600:.1f} h"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def rank_ranges(ranks: list[int]) -> list[tuple[int, int]]:
    """Group `[0, 1, 2, 5]` into `[(0, 2), (5, 5)]`."""
    runs: list[tuple[int, int]] = []
    for rank in sorted(ranks):
        if runs and rank == runs[-1][1] + 1:
            runs[-1] = (runs[-1][0], rank)
        else:
            runs.append((rank, rank))
    return runs


def rank_list(ranks: list[int], most: int = 8) -> str:
    """Format `[0, 1, 2, 5]` as `ranks 0-2, 5`. A rank that a log does not name is negative."""
    if unnamed := sum(rank < 0 for rank in ranks):
        named = [rank for rank in ranks if rank >= 0]
        return (f"{rank_list(named, most)} and " if named else "") + plural(unnamed, "unnamed rank")
    runs = rank_ranges(ranks)
    parts = [str(first) if first == last else f"{first}-{last}" for first, last in runs[:most]]
    more = f", ... ({len(ranks)} in all)" if len(runs) > most else ""
    return f"rank{'' if len(ranks) == 1 else 's'} {', '.join(parts)}{more}"


def size(value: float) -> str:
    if abs(value) < 2**20:
        return f"{value / 2**10:,.0f} KiB"
    return f"{value / 2**20:,.0f} MiB" if value < 2**33 else f"{value / 2**30:,.1f} GiB"
