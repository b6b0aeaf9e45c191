"""Putting a `Node` around each torchrun agent that is to be observed."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import LogsSpecs

from rankscope._base import identity, names, patching
from rankscope._base.errors import Guard
from rankscope._base.settings import sdk_disabled
from rankscope._export.journal.layout import unique_label
from rankscope._launchers.torchrun import bridge
from rankscope._launchers.torchrun.agent.node import Node
from rankscope._launchers.torchrun.agent.timeline import Timeline
from rankscope._launchers.torchrun.worker import Entry
from rankscope._telemetry import runtime

DEFAULT_ROOT = "rankscope-runs"

_observed_kinds: list[type] = []
_own_directories: dict[str, str | None] = {}


def observe_agents_with(kind: type) -> None:
    """From now on, observe every agent whose `LogsSpecs` is of this kind."""
    if not _observed_kinds:
        patching.wrap(LocalElasticAgent, "run", "observation of the job", _run)
    if kind not in _observed_kinds:
        _observed_kinds.append(kind)


def observe_all_agents() -> None:
    observe_agents_with(LogsSpecs)


def _run(run: Any, *args: Any, **kwargs: Any) -> Any:
    agent = run.__self__
    wanted = tuple(_observed_kinds)
    specs = next((value for value in vars(agent).values() if isinstance(value, wanted)), None)
    node, result, error = None, None, None
    with ExitStack() as undo:
        if specs is not None and not sdk_disabled():
            with Guard("observing the job"):
                node = _attach(agent, specs, undo)
        try:
            result = run(*args, **kwargs)
        except BaseException as raised:
            error = raised
            raise
        finally:
            if node:
                with Guard("recording the end of the job"):
                    node.finish(result, error)
    return result


def _service_name(spec: Any) -> str:
    if spec.entrypoint != os.environ.get("PYTHON_EXEC", sys.executable):
        name = spec.get_entrypoint_name()
        return identity.script_name(spec.args[0] if name == "run_script_path" else name)
    scripts = (str(argument) for argument in spec.args if not str(argument).startswith("-"))
    return identity.script_name(next(scripts, ""))


def _choose_directory(given: str | None) -> tuple[str, str]:
    """The folder to report on, and this node's own. Nodes may share the first, never the second."""
    root = given or os.environ.get("RANKSCOPE_DIR")
    if root:
        return root, os.path.join(root, unique_label())
    own = os.path.join(DEFAULT_ROOT, f"{time.strftime('%Y%m%d-%H%M%S')}_{unique_label()}")
    return own, own


def _attach(agent: Any, specs: Any, undo: ExitStack) -> Node | None:
    spec = agent.get_worker_group().spec
    identity.become("agent")
    options = runtime.options()
    # After an earlier launch in this process, the directory in force is one of our own making.
    given = _own_directories.get(options.directory or "", options.directory)
    root, directory = _choose_directory(given)
    _own_directories[directory] = given
    pipeline = runtime.apply(options._replace(directory=directory))
    if pipeline is None:
        return None
    known = {names.RUN_ID: spec.rdzv_handler.get_run_id(), names.ROLE: spec.role}
    if not (options.service_name or identity.service_named_in_environment()):
        known[names.SERVICE_NAME] = _service_name(spec)
    pipeline.identity.update(pipeline.cleaner.attributes(known))
    bridge.instrument_torch()
    # If the journal cannot be written, the warning has been given and workers export directly.
    journal = os.path.abspath(directory) if os.path.isdir(directory) else ""
    node = Node(agent, Timeline(pipeline), {"RANKSCOPE_DIR": journal}, root if journal else None)

    def around_start(start_workers: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        pids = start_workers(*args, **kwargs)
        with Guard("watching the workers"):
            if context := patching.find(agent, "_pcontext", "verdicts or hang detection"):
                node.watch_workers(context)
        return pids

    for owner, name, feature, around in (
        (spec.rdzv_handler, "next_rendezvous", "rendezvous spans", node.around_rendezvous),
        (specs, "reify", "worker telemetry", node.around_reify),
        (agent, "_start_workers", "verdicts or hang detection", around_start),
    ):
        if patching.wrap(owner, name, feature, around):
            undo.callback(delattr, owner, name)
    if callable(spec.entrypoint):
        undo.callback(setattr, spec, "entrypoint", spec.entrypoint)
        spec.entrypoint = Entry(spec.entrypoint)
    return node
