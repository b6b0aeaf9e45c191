"""Exports the output of workers whose supervisor has died. The relay runs this as a script."""

import pickle
import socket
import sys
from typing import NamedTuple

from rankscope._base import names
from rankscope._base.errors import Guard
from rankscope._base.job import identity
from rankscope._base.masking import secrets
from rankscope._base.records import Attributes, SpanRef
from rankscope._base.settings import Options
from rankscope._export.destinations import KNOWN
from rankscope._supervisor.output.capture import CopyReader
from rankscope._supervisor.output.lines import WorkerLines
from rankscope._supervisor.workers.printed import OutputSource
from rankscope._supervisor.workers.status_server import StatusServer
from rankscope._telemetry import runtime


class State(NamedTuple):
    """What the supervisor leaves with the relay, for this process to start from."""

    options: Options
    resource: Attributes
    secrets: list[str]
    streams: dict[int, tuple[Attributes, Attributes, SpanRef | None]]
    """By stream number: the attributes of the worker and of the stream, and the worker's span."""


def main(link: socket.socket, listener: socket.socket, state: State) -> None:
    identity.become("agent")  # It ships the workers' journals, as the supervisor did.
    secrets.learn(state.secrets)
    usable = tuple(name for name in state.options.destinations or () if name in KNOWN)
    pipeline = runtime.apply(state.options._replace(destinations=usable, handle_signals=False))
    if pipeline is None:
        return
    own = (names.SERVICE_INSTANCE, names.PID)
    inherited = {key: value for key, value in state.resource.items() if key not in own}
    pipeline.identity.update(inherited | {names.PROCESS_KIND: "child"})
    server = StatusServer(pipeline.masker.add_patterns, listener, takes_records=False)
    streams = {
        number: WorkerLines(OutputSource(labels, span), own, server.poll)
        for number, (labels, own, span) in state.streams.items()
    }
    reader = CopyReader(streams, {})
    while not reader.ended:
        with Guard("reading the workers' output"):
            reader.read(link, not pipeline.congested())
            server.poll()
    reader.finish()


if __name__ == "__main__":
    sockets = [socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:]]
    main(sockets[0], sockets[1], pickle.load(sys.stdin.buffer))  # Written by the supervisor.
