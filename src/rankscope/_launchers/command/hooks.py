"""The calls by which a process shows what it is. Each is passed to the process's `Candidate`."""

import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rankscope._base.errors import Guard
from rankscope._base.interpreter import patching
from rankscope._base.job import launch

if TYPE_CHECKING:
    from rankscope._launchers.command.candidate import Candidate

_SPAWNED_VARIABLE = "_RANKSCOPE_SPAWNED"

_candidate: "Candidate"


def report_to(candidate: "Candidate") -> None:
    """Pass the observed calls to `candidate`. This must come before `observe_torch`."""
    global _candidate
    _candidate = candidate


def observe_torch() -> None:
    if patching.first_time("torch", "signs of a rank"):
        patching.wrap_builtin(os, "waitpid", _waitpid)
        patching.when_imported("torch.distributed.distributed_c10d", _observe_groups)
        patching.when_imported("torch.multiprocessing.spawn", _observe_spawn)
        patching.when_imported("torch.optim.optimizer", _observe_optimizers)
        agents = "torch.distributed.elastic.agent.server.local_elastic_agent"
        patching.when_imported(agents, _observe_agents)


def _waitpid(waitpid: Callable[..., tuple[int, int]], *args: Any, **kwargs: Any) -> tuple[int, int]:
    result = waitpid(*args, **kwargs)
    with Guard("noting how a child process ended"):
        _candidate.on_child_collected(result)
    return result


def _observe_groups(c10d: ModuleType) -> None:
    # If torch is already imported, the job holds the original function, under this name or its own.
    package = sys.modules["torch.distributed"]
    owner = package if hasattr(package, "init_process_group") else c10d
    patching.observe(owner, "init_process_group", before=_on_joining)
    patching.observe(c10d, "_update_default_pg", after=_on_joined)


def _on_joining(
    backend: Any = None,
    init_method: str | None = None,
    timeout: Any = None,
    world_size: int = -1,
    rank: int = -1,
    *rest: Any,
    **named: Any,
) -> None:
    if type(world_size) is int and type(rank) is int:
        _candidate.on_joining(world_size, rank, init_method)


def _on_joined(result: None, group: Any) -> None:
    if group is not None:
        _candidate.on_joined(group)


def _observe_spawn(spawn: ModuleType) -> None:
    def note_count(fn: Any, args: Any = (), nprocs: int = 1, *rest: Any, **named: Any) -> None:
        os.environ[_SPAWNED_VARIABLE] = str(nprocs)

    def on_spawned(fn: Any, index: int, *rest: Any) -> None:
        place = launch.Place(local_rank=index)
        _candidate.claim("given", place, launch.number(_SPAWNED_VARIABLE))

    patching.observe(spawn, "start_processes", before=note_count)
    patching.observe(spawn, "_wrap", before=on_spawned)


def _observe_optimizers(module: ModuleType) -> None:
    patching.observe(module.Optimizer, "__init__", lambda *_, **__: _candidate.on_optimizer())


def _observe_agents(module: ModuleType) -> None:
    agent = module.LocalElasticAgent
    patching.observe(agent, "__init__", lambda *_, **__: _candidate.become_agent())
