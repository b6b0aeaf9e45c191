"""`rankscope stacks`: where each of a running job's ranks on this host is now."""

import socket
import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack

from rankscope._base.errors import describe
from rankscope._base.interpreter import stacks
from rankscope._base.system.helpers import peer_of
from rankscope._base.text import plural, rank_list, seconds
from rankscope._cli import CommandError
from rankscope._cli.choice import Choice, note
from rankscope._cli.supervisors import call, hosts, read_reply, running_nodes, why_unreached
from rankscope._model.codec import Invalid, from_json
from rankscope._model.messages import NodeStacks, RankStack, StacksCall
from rankscope._report import screen
from rankscope._report.live.job import LiveNode
from rankscope._supervisor.workers import py_spy, stack_server

_PATIENCE_S = 2 * stack_server.PATIENCE_S + 2
_IDLE_S = 2.0
_CONDITIONS = {
    "unresponsive": "holding the GIL, or stuck in the kernel",
    "stopped": "stopped by a signal",
    "exited": "exited",
    "unobserved": "not heard from: still starting, or not a Python with rankscope",
    "unanswered": "gave no answer in time",
}


def _reply(connection: socket.socket, deadline: float) -> list[RankStack]:
    if not (text := read_reply(connection, max(deadline - time.monotonic(), 0.1))):
        raise ConnectionRefusedError("it answers only the job's own user")
    reply = from_json(NodeStacks, text)
    # A supervisor in a container has process ids of its own, which py-spy cannot use from here.
    for each in reply.ranks if reply.pid == peer_of(connection)[0] else ():
        if each.pid and each.condition in ("stopped", "unresponsive") and not each.frames:
            each.frames = stacks.render(py_spy.python_stack(each.pid)[-stacks.MAX_FRAMES :])
    return reply.ranks


def _ask(nodes: Sequence[LiveNode]) -> tuple[list[RankStack], list[LiveNode]]:
    """Ask all nodes at once. Return the stacks, and the nodes that cannot be reached from here."""
    answers, unreached, asked = [], [], []
    with ExitStack() as connections:
        for node in nodes:
            if connection := call(node, StacksCall()):
                asked.append((node, connections.enter_context(connection)))
            else:
                unreached.append(node)
        deadline = time.monotonic() + _PATIENCE_S
        for node, connection in asked:
            try:
                answers += _reply(connection, deadline)
            except (OSError, ValueError, Invalid) as error:
                why = "is it stopped?" if isinstance(error, TimeoutError) else describe(error)
                note(f"the supervisor of {rank_list(node.ranks)} gave no answer: {why}")
    return answers, unreached


def _title(group: Sequence[RankStack]) -> str:
    first, last = (pick(each.steps for each in group) for pick in (min, max))
    parts = [_CONDITIONS.get(group[0].condition, "")]
    steps = f"step {first:,}" if first == last else f"steps {first:,}-{last:,}"
    if last:  # A rank that cannot answer may have made more steps since its last status.
        parts.append(steps if group[0].condition == "running" else f"{steps} or later")
    if group[0].condition != "exited" and (idle := min(t.idle_s for t in group)) >= _IDLE_S:
        parts.append(f"no progress for {seconds(round(idle))}")
    ranks = rank_list([each.rank for each in group], most=64)
    return f"{ranks}: {', '.join(filter(None, parts))}".removesuffix(": ")


def main(arguments: Namespace) -> int:
    run = Choice(arguments.directories, arguments.job, arguments.role).run
    nodes = running_nodes(run)
    answers, unreached = _ask(nodes)
    if not answers:
        is_silent = len(unreached) < len(nodes)
        raise CommandError(
            "no rank was heard" if is_silent else why_unreached(run, unreached, "stacks")
        )
    groups: dict[tuple[str, ...], list[RankStack]] = {}
    for each in sorted(answers, key=lambda each: each.rank):
        groups.setdefault((each.condition, *each.frames), []).append(each)
    lines = [screen.line(f"job {run.name}: {plural(len(answers), 'rank')} on this host", "dim")]
    # The smallest group comes first, as the odd rank out is usually the cause.
    for group in sorted(groups.values(), key=lambda g: (len(g), g[0].condition == "running")):
        frames = group[0].frames
        if not frames and group[0].condition in ("stopped", "unresponsive"):
            frames = ["no stack: only py-spy could read it, installed and allowed to trace"]
        lines += [screen.line(), screen.line(_title(group), "bold")]
        lines += [screen.line(f"  {frame}") for frame in frames]
    if unreached:
        count = plural(sum(len(node.ranks) for node in unreached), "more rank")
        lines += [screen.line(), screen.line(f"{count}, on {hosts(unreached)}: ask there", "dim")]
    screen.console().print(*lines, sep="\n", soft_wrap=True)
    return 0
