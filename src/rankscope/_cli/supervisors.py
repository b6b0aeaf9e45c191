"""Reaching the supervisors of a running job on this host, for `stacks` and `profile`."""

import os
import socket
from collections.abc import Sequence
from contextlib import suppress

from rankscope._base.system.helpers import peer_of
from rankscope._cli import CommandError
from rankscope._model import codec
from rankscope._model.messages import Call
from rankscope._report.live.job import LiveNode
from rankscope._report.reading.runs import Run
from rankscope._supervisor.workers import stack_server

_HOSTS_NAMED = 6


def hosts(nodes: Sequence[LiveNode]) -> str:
    found = sorted({node.host for node in nodes})
    more = f" and {len(found) - _HOSTS_NAMED:,} more" if len(found) > _HOSTS_NAMED else ""
    return ", ".join(found[:_HOSTS_NAMED]) + more


def running_nodes(run: Run) -> list[LiveNode]:
    nodes = [LiveNode(folder, writer) for folder in run.folders for writer in folder.agents]
    for node in nodes:
        node.read_events()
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


def call(node: LiveNode, message: Call) -> socket.socket | None:
    """Send the message, and return the connection. None if the node cannot be reached from here."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    name = stack_server.address(node.folder.path, node.attempt)
    # Anyone can take a name that is free, so the listener must be the journal's owner.
    owners = (os.stat(node.folder.path).st_uid, os.geteuid())
    if connection.connect_ex(name) != 0 or peer_of(connection)[1] not in owners:
        connection.close()
        return None
    with suppress(OSError):  # Reading the reply will show that it has hung up.
        connection.sendall(f"{codec.to_json(message)}\n".encode(), socket.MSG_NOSIGNAL)
    return connection


def read_reply(connection: socket.socket, timeout: float | None) -> bytes:
    """Empty if the supervisor has hung up."""
    connection.settimeout(timeout)
    with suppress(ConnectionResetError), connection.makefile("rb") as file:
        return file.read()
    return b""


def why_unreached(run: Run, nodes: Sequence[LiveNode], command: str) -> str:
    if any(node.host == socket.gethostname() for node in nodes):
        return (
            f"job {run.name} runs on this host, but no supervisor listens: it is between "
            "attempts, in a container with a network of its own, or from an older rankscope"
        )
    return (
        f"job {run.name} runs on {hosts(nodes)}, and this is {socket.gethostname()}. "
        f"Run `rankscope {command}` there, as through ssh or `srun --overlap`"
    )
