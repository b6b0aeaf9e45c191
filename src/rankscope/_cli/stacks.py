"""`rankscope stacks`: where each of a running job's ranks on this host is now."""

import json
import os
import socket
import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from rankscope._base.errors import describe
from rankscope._base.interpreter import stacks
from rankscope._base.system.helpers import peer_of
from rankscope._base.text import plural, rank_list, seconds
from rankscope._cli import CommandError
from rankscope._cli.choice import Choice, note
from rankscope._report import screen
from rankscope._report.live.job import Node
from rankscope._report.runs import Run
from rankscope._supervisor.workers import stack_server
from rankscope._supervisor.workers.processes import stack_from_outside

_PATIENCE_S = 2 * stack_server.PATIENCE_S + 2
_IDLE_S = 2.0
_HOSTS_NAMED = 6
_CONDITIONS = {
    "unresponsive": "holding the GIL, or stuck in the kernel",
    "stopped": "stopped by a signal",
    "exited": "exited",
    "unobserved": "not heard from: still starting, or not a Python with rankscope",
    "unanswered": "gave no answer in time",
}

Told = dict[str, Any]


def _hosts(nodes: Sequence[Node]) -> str:
    found = sorted({node.host for node in nodes})
    more = f" and {len(found) - _HOSTS_NAMED:,} more" if len(found) > _HOSTS_NAMED else ""
    return ", ".join(found[:_HOSTS_NAMED]) + more


def _running_nodes(run: Run) -> list[Node]:
    nodes = [Node(folder, writer) for folder in run.folders for writer in folder.agents]
    for node in nodes:
        node.hear()
    if not (nodes := [node for node in nodes if node.alive]):
        if run.is_alive():
            raise CommandError(
                f"job {run.name} has no supervisor to ask yet: its ranks are still starting, or "
                "it does not run under `rankscope run` or `rankscope exec`"
            )
        raise CommandError(f"job {run.name} has ended; `rankscope report` says how")
    if not (nodes := [node for node in nodes if node.ranks]):
        raise CommandError(f"job {run.name} has not started its ranks yet")
    return nodes


def _reply(line: socket.socket, deadline: float) -> list[Told]:
    line.settimeout(max(deadline - time.monotonic(), 0.1))
    with line.makefile("rb") as file:
        reply = json.loads(file.read() or "null")
    if not reply:
        raise ConnectionRefusedError("it answers only the job's own user")
    ranks: list[Told] = reply["ranks"]
    # In a container, its process ids are not ours.
    for told in ranks if reply["pid"] == peer_of(line)[0] else ():
        if told["condition"] in ("stopped", "unresponsive") and not told["frames"]:
            told["frames"] = stacks.render(stack_from_outside(told["pid"])[-stacks.MAX_FRAMES :])
    return ranks


def _ask(nodes: Sequence[Node]) -> tuple[list[Told], list[Node]]:
    """What was told, and the nodes that cannot be reached from here. All are asked at once."""
    told, unreached, asked = [], [], []
    with ExitStack() as lines:
        for node in nodes:
            line = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            name = stack_server.address(node.folder.path, node.attempt)
            # Anyone can take a name that is free, so the listener must be the journal's owner.
            owners = (os.stat(node.folder.path).st_uid, os.geteuid())
            if line.connect_ex(name) == 0 and peer_of(line)[1] in owners:
                asked.append((node, lines.enter_context(line)))
            else:
                line.close()
                unreached.append(node)
        deadline = time.monotonic() + _PATIENCE_S
        for node, line in asked:
            try:
                told += _reply(line, deadline)
            except (OSError, ValueError) as error:
                why = "is it stopped?" if isinstance(error, TimeoutError) else describe(error)
                note(f"the supervisor of {rank_list(node.ranks)} gave no answer: {why}")
    return told, unreached


def _why_unreached(run: Run, nodes: Sequence[Node]) -> str:
    if any(node.host == socket.gethostname() for node in nodes):
        return (
            f"job {run.name} runs on this host, but no supervisor listens: it is between "
            "attempts, in a container with a network of its own, or from an older rankscope"
        )
    return (
        f"job {run.name} runs on {_hosts(nodes)}, and this is {socket.gethostname()}. "
        "Run `rankscope stacks` there, as through ssh or `srun --overlap`"
    )


def _title(group: Sequence[Told]) -> str:
    first, last = (pick(told["steps"] for told in group) for pick in (min, max))
    parts = [_CONDITIONS.get(group[0]["condition"], "")]
    steps = f"step {first:,}" if first == last else f"steps {first:,}-{last:,}"
    if last:  # One that cannot answer may have gone a little further since it was last heard.
        parts.append(steps if group[0]["condition"] == "running" else f"{steps} or later")
    if group[0]["condition"] != "exited" and (idle := min(t["idle_s"] for t in group)) >= _IDLE_S:
        parts.append(f"no progress for {seconds(round(idle))}")
    ranks = rank_list([told["rank"] for told in group], most=64)
    return f"{ranks}: {', '.join(filter(None, parts))}".removesuffix(": ")


def main(arguments: Namespace) -> int:
    run = Choice(arguments.directories, arguments.job).run
    nodes = _running_nodes(run)
    told, unreached = _ask(nodes)
    if not told:
        is_silent = len(unreached) < len(nodes)
        raise CommandError("no rank was heard" if is_silent else _why_unreached(run, unreached))
    groups: dict[tuple[str, ...], list[Told]] = {}
    for each in sorted(told, key=lambda each: each["rank"]):
        groups.setdefault((each["condition"], *each["frames"]), []).append(each)
    lines = [screen.line(f"job {run.name}: {plural(len(told), 'rank')} on this host", "dim")]
    # The odd one out is the one to read.
    for group in sorted(groups.values(), key=lambda g: (len(g), g[0]["condition"] == "running")):
        frames = group[0]["frames"]
        if not frames and group[0]["condition"] in ("stopped", "unresponsive"):
            frames = ["no stack: only py-spy could read it, installed and allowed to trace"]
        lines += [screen.line(), screen.line(_title(group), "bold")]
        lines += [screen.line(f"  {frame}") for frame in frames]
    if unreached:
        count = plural(sum(len(node.ranks) for node in unreached), "more rank")
        lines += [screen.line(), screen.line(f"{count}, on {_hosts(unreached)}: ask there", "dim")]
    screen.console().print(*lines, sep="\n", soft_wrap=True)
    return 0
