"""`rankscope replay`: send what a journal still holds unsent."""

import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import chain

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from rankscope._base.errors import take_dropped
from rankscope._base.records import SIGNALS, Signal
from rankscope._base.settings import endpoint_in_environment
from rankscope._base.text import plural, printable
from rankscope._cli import CommandError, choice
from rankscope._export.journal import layout, pruning, reader
from rankscope._export.journal.shipper import Shipper
from rankscope._export.otlp.targets import Target, otlp_target


def _targets() -> dict[Signal, Target]:
    if not endpoint_in_environment():
        raise CommandError(
            "no endpoint: set OTEL_EXPORTER_OTLP_ENDPOINT, for example to http://localhost:4318"
        )
    try:
        return {signal: found for signal in SIGNALS if (found := otlp_target(signal, None, None))}
    except ValueError as error:
        raise CommandError(str(error)) from None


def _prepare(found: layout.Streams, again: bool) -> int:
    """Check each file's format, and return the unsent bytes. `again` marks all as unsent."""
    for segment in chain.from_iterable(found.values()):
        if (descriptor := reader.open_segment(segment)) is None:
            continue
        os.close(descriptor)
        if again:
            with suppress(FileNotFoundError):
                os.unlink(segment.path + layout.CURSOR_SUFFIX)
    return pruning.unsent_bytes(found)


def _send_all(
    directory: str,
    targets: Mapping[Signal, Target],
    timeout: float,
    on_sent: Callable[[int, int], None],
) -> str | None:
    """Send one directory. Return the reason if some of it could not be sent."""
    shipper = Shipper(directory, targets, on_sent)
    sent, give_up = 0, time.monotonic() + timeout
    try:
        while behind := shipper.ship():
            if shipper.sent > sent:
                sent, give_up = shipper.sent, time.monotonic() + timeout
            elif shipper.locked_out(behind) or time.monotonic() >= give_up:
                problems = {shipper.senders[signal].problem for signal in behind} - {""}
                return "; ".join(sorted(problems)) or "another process is sending it"
            else:
                time.sleep(max(min(shipper.pause(behind), give_up - time.monotonic()), 0.02))
    finally:
        shipper.close()
    return None


def main(arguments: Namespace) -> int:
    directories = choice.journals(arguments.directories)
    targets = _targets()
    total = sum(_prepare(found, arguments.all) for found in directories.values())
    items, problem = 0, None
    columns = ("sending", BarColumn(), DownloadColumn(), TimeRemainingColumn())
    with Progress(
        *columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    ) as progress:
        task = progress.add_task("", total=total)

        def on_sent(size: int, count: int) -> None:
            nonlocal items
            items += count
            progress.advance(task, size)

        for directory in directories:
            problem = problem or _send_all(directory, targets, arguments.timeout, on_sent)
    drops = take_dropped()
    refused = sum(count for _, reason, count in drops if reason == "refused")
    damaged = sum(count for _, reason, count in drops if reason != "refused")
    parts = [f"sent {plural(items - refused, 'item')}" if items or problem else "nothing to send"]
    parts += [f"{refused:,} refused for good"] if refused else []
    parts += [f"{damaged:,} lost to damage"] if damaged else []
    print(", ".join(parts))
    if problem:
        print(f"rankscope replay: the rest is still unsent: {printable(problem)}", file=sys.stderr)
    return 1 if problem else 0
