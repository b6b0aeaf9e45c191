"""`rankscope profile`: torch's profiler on the next steps of a running job."""

import json
import os
import shutil
import tempfile
from argparse import Namespace
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import fmean

from rich.text import Text

from rankscope._base.errors import describe
from rankscope._base.text import plural, rank_list, seconds
from rankscope._cli import CommandError
from rankscope._cli.choice import Choice, note
from rankscope._cli.supervisors import call, hosts, read_reply, running_nodes, why_unreached
from rankscope._diagnosis.leaks import shape_text
from rankscope._model.codec import Invalid, from_json
from rankscope._model.messages import ProfileCall, RankProfile
from rankscope._model.parts.profiling import trace_name
from rankscope._report import operators, screen
from rankscope._report.live.job import LiveNode
from rankscope._report.operators import Operator, RankOperators
from rankscope._report.reading.runs import Run

_ROWS, _NAME_WIDTH = 15, 48


def _chosen(run: Run, wanted: Sequence[range] | None) -> list[tuple[LiveNode, list[int]]]:
    nodes = running_nodes(run)
    known = [rank for node in nodes for rank in node.ranks]
    for each in wanted or ():
        if not any(rank in each for rank in known):
            raise CommandError(f"job {run.name} has no rank {each[0]}; it has {rank_list(known)}")
    pairs = (
        (node, [r for r in node.ranks if not wanted or any(r in each for each in wanted)])
        for node in nodes
    )
    return [(node, ranks) for node, ranks in pairs if ranks]


def _record(
    run: Run, arguments: Namespace, left: ExitStack
) -> tuple[dict[int, Path], dict[int, str]]:
    """The traces that the ranks have left, and what went wrong on each rank."""
    request_id, asked, unreached = os.urandom(8).hex(), [], []
    paths: dict[int, Path] = {}
    for node, ranks in _chosen(run, arguments.rank):
        if line := call(node, ProfileCall(request_id, ranks, arguments.steps, arguments.timeout)):
            asked.append((left.enter_context(line), ranks))
            paths |= {rank: Path(node.folder.path, trace_name(request_id, rank)) for rank in ranks}
        else:
            unreached.append(node)
    if not asked:
        raise CommandError(why_unreached(run, unreached, "profile"))
    for path in paths.values():
        left.callback(path.unlink, missing_ok=True)
    if unreached:
        note(f"Other ranks run on {hosts(unreached)}: ask there for those")
    reasons: dict[int, str] = {}
    for line, ranks in asked:
        try:
            outcomes = from_json(list[RankProfile], read_reply(line, None))
        except (ValueError, Invalid):
            why = "its supervisor hung up: the attempt has ended, or the job is another user's"
            outcomes = [RankProfile(rank, why) for rank in ranks if not paths[rank].exists()]
        reasons |= {each.rank: each.reason for each in outcomes if each.reason}
    return {rank: path for rank, path in paths.items() if path.exists()}, reasons


def _table(found: Mapping[int, RankOperators], on_device: bool, width: int) -> Text:
    times = [each.device_s if on_device else each.host_s for each in found.values()]

    def most(operator: Operator) -> float:
        return max(each.get(operator, 0.0) for each in times)

    costliest = sorted({op: None for each in times for op in each}, key=most, reverse=True)[:_ROWS]
    rows = [
        ["whole step", *(f"{1e3 * fmean(e.facts.step_s):,.2f}" for e in found.values()), "", ""]
    ]
    for operator in costliest:
        name = operator.name
        rows.append(
            [
                name if len(name) <= _NAME_WIDTH else f"{name[: _NAME_WIDTH - 3]}...",
                *(f"{1e3 * each[operator]:,.2f}" if operator in each else "-" for each in times),
                f"{max(each.calls.get(operator, 0) for each in found.values()):.4g}",
                " ".join(shape_text(list(shape)) for shape in operator.shapes),
            ]
        )
    title = f"ms a step on the {'GPU' if on_device else 'CPU'}"
    columns = [title, *(f">rank {rank}" for rank in found), ">calls", "shapes"]
    return screen.grid(columns, rows, width, ["calls"], least_last=24)


def _keep(rank: int, path: Path, output: Path) -> tuple[RankOperators | None, Path]:
    """Move a trace to the output folder, under a name that replaces no other."""
    summary = None
    try:
        summary = operators.summarize(json.loads(path.read_text(errors="replace"), strict=False))
    except (ValueError, KeyError, TypeError, Invalid) as error:
        note(f"the trace of rank {rank} cannot be read here: {describe(error)}")
    stem = f"rank{rank}" + (f"-step{summary.facts.first_step}" if summary else "")
    names = (output / f"{stem}{f'-{n}' * (n > 1)}.json" for n in range(1, 10**6))
    return summary, Path(shutil.move(path, next(name for name in names if not name.exists())))


def main(arguments: Namespace) -> int:
    run, output = (
        Choice(arguments.directories, arguments.job, arguments.role).run,
        Path(arguments.output),
    )
    with ExitStack() as left:
        try:
            if not output.exists():
                output.mkdir(parents=True)
                left.callback(_remove_if_empty, output)
            tempfile.TemporaryFile(dir=output).close()
        except OSError as error:
            raise CommandError(f"cannot write in {output}: {error.strerror}") from None
        traces, reasons = _record(run, arguments, left)
        kept = {rank: _keep(rank, traces[rank], output) for rank in sorted(traces)}
    by_reason = defaultdict(list)
    for rank, reason in reasons.items():
        by_reason["stopped early" if rank in kept else "not profiled", reason].append(rank)
    problems = [f"{rank_list(r)} {what}: {why}" for (what, why), r in by_reason.items()]
    if not kept:
        raise CommandError(
            "; ".join(problems) or "no rank has left a trace in the journal's folder"
        )
    for problem in problems:
        note(problem)
    found = {rank: summary for rank, (summary, _) in kept.items() if summary}
    console, lines = screen.console(), []
    if first := next(iter(found.values()), None):
        count, total_s = len(first.facts.step_s), sum(first.facts.step_s)
        title = f"job {run.name}: {plural(count, 'step')} from step {first.facts.first_step:,}"
        lines.append(screen.line(f"{title}, in {seconds(total_s)}", "dim"))
        for on_device in (True, False) if any(e.device_s for e in found.values()) else (False,):
            lines += [screen.line(), _table(found, on_device, console.width)]
    lines += [screen.line(), screen.line("Open in https://ui.perfetto.dev:", "dim")]
    console.print(
        *lines, *(screen.line(f"  {path}") for _, path in kept.values()), sep="\n", soft_wrap=True
    )
    return 0


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
