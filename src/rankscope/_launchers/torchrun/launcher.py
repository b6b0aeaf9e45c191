"""Putting a supervisor beside each torchrun agent that is to be observed."""

import os
import sys
from contextlib import ExitStack
from typing import Any

from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import LogsSpecs

from rankscope._base import names
from rankscope._base.errors import Guard
from rankscope._base.interpreter import patching
from rankscope._base.job import identity, launch
from rankscope._base.masking import secrets
from rankscope._base.settings import sdk_disabled
from rankscope._export.journal.layout import new_run_directory, unique_label
from rankscope._launchers.torchrun import bridge
from rankscope._launchers.torchrun.agent import ObservedAgent
from rankscope._launchers.torchrun.entry import ObservedEntrypoint
from rankscope._supervisor.job import Job
from rankscope._telemetry import runtime

_observed_specs: tuple[type, ...] = ()
# For each journal directory that we made, the directory that the user had asked for.
_given_directories: dict[str, str | None] = {}


def observe_agents_with(kind: type) -> None:
    """Observe every agent whose `LogsSpecs` is of this kind."""
    global _observed_specs
    if not _observed_specs:
        patching.wrap(LocalElasticAgent, "run", "observation of the job", _run)
    _observed_specs = tuple({*_observed_specs, kind})


def observe_all_agents() -> None:
    observe_agents_with(LogsSpecs)


def _run(run: Any, *args: Any, **kwargs: Any) -> Any:
    agent, wanted = run.__self__, _observed_specs
    specs = next((value for value in vars(agent).values() if isinstance(value, wanted)), None)
    observed, result, error = None, None, None
    with ExitStack() as undo:
        if specs is not None and not sdk_disabled():
            with Guard("observing the job"):
                observed = _attach(agent, specs, undo)
        try:
            result = run(*args, **kwargs)
        except BaseException as raised:
            error = raised
            raise
        finally:
            if observed:
                with Guard("recording the end of the job"):
                    observed.finish(result, error)
    return result


def _service_name(spec: Any) -> str:
    if spec.entrypoint != os.environ.get("PYTHON_EXEC", sys.executable):
        name = spec.get_entrypoint_name()
        return identity.script_name(spec.args[0] if name == "run_script_path" else name)
    scripts = (str(argument) for argument in spec.args if not str(argument).startswith("-"))
    return identity.script_name(next(scripts, ""))


def _choose_directory(given: str | None) -> tuple[str, str]:
    """Return the folder to report on, which nodes may share, and this node's own folder."""
    root = given or os.environ.get("RANKSCOPE_DIR")
    if root:
        return root, os.path.join(root, unique_label())
    own = new_run_directory()
    return own, own


def _attach(agent: Any, specs: Any, undo: ExitStack) -> ObservedAgent | None:
    spec = agent.get_worker_group().spec
    identity.become("agent")
    options = runtime.options()
    # After an earlier launch in this process, the directory in force is one of our own making.
    given = _given_directories.get(options.directory or "", options.directory)
    root, directory = _choose_directory(given)
    _given_directories[directory] = given
    pipeline = runtime.apply(options._replace(directory=directory, ships_later=True))
    if pipeline is None:
        return None
    undo.callback(pipeline.send_now)  # Python 3.12 cannot start the shipper's thread at exit.
    role = launch.role(spec.role) or spec.role
    known = {names.RUN_ID: spec.rdzv_handler.get_run_id(), names.ROLE: role}
    if not (options.service_name or identity.service_named_in_environment()):
        known[names.SERVICE_NAME] = _service_name(spec)
    pipeline.describe_process(known)
    bridge.instrument_torch()
    # If the journal cannot be written, the warning has been given and workers export directly.
    journal = os.path.abspath(directory) if os.path.isdir(directory) else ""
    command = [spec.get_entrypoint_name(), *map(str, spec.args)]
    secrets.learn(secrets.in_arguments(command))
    observed = ObservedAgent(agent, Job.on(pipeline, command, journal, root if journal else ""))
    bridge.event_sink = observed.place_event
    for owner, name, feature, around in (
        (spec.rdzv_handler, "next_rendezvous", "rendezvous spans", observed.around_rendezvous),
        (specs, "reify", "worker telemetry", observed.around_reify),
        (agent, "_start_workers", "verdicts or hang detection", observed.around_start),
    ):
        if patching.wrap(owner, name, feature, around):
            undo.callback(delattr, owner, name)
    if callable(spec.entrypoint):
        undo.callback(setattr, spec, "entrypoint", spec.entrypoint)
        spec.entrypoint = ObservedEntrypoint(spec.entrypoint)
    return observed
