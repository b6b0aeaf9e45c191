"""Hooks on the calls that show a process to be a rank. Each reports to the `SupervisorClient`."""

import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rankscope._base.errors import Guard
from rankscope._base.interpreter import patching
from rankscope._base.job import launch
from rankscope._model.command import Stage

if TYPE_CHECKING:
    from rankscope._launchers.command.client import SupervisorClient

_SPAWNED_VARIABLE = "_RANKSCOPE_SPAWNED"

_client: "SupervisorClient"


def report_to(client: "SupervisorClient") -> None:
    """Pass the observed calls to `client`. This must come before `observe_torch`."""
    global _client
    _client = client


def observe_torch() -> None:
    if patching.first_time("torch", "signs of a rank"):
        patching.wrap_builtin(os, "waitpid", _waitpid)
        patching.when_imported("torch.distributed.distributed_c10d", _observe_groups)
        patching.when_imported("torch.multiprocessing.spawn", _observe_spawn)
        patching.when_imported("torch.optim.optimizer", _observe_optimizers)
        patching.when_imported("torch.nn.modules.module", _observe_models)
        agents = "torch.distributed.elastic.agent.server.local_elastic_agent"
        patching.when_imported(agents, _observe_agents)


def _waitpid(waitpid: Callable[..., tuple[int, int]], *args: Any, **kwargs: Any) -> tuple[int, int]:
    result = waitpid(*args, **kwargs)
    with Guard("noting how a child process ended"):
        _client.on_child_collected(result)
    return result


def _observe_groups(c10d: ModuleType) -> None:
    # If `torch.distributed` has already copied the function from c10d, the job calls that copy.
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
        _client.on_joining(world_size, rank, init_method)


def _on_joined(result: None, group: Any) -> None:
    if group is not None:
        _client.on_joined(group)


def _observe_spawn(spawn: ModuleType) -> None:
    def note_count(fn: Any, args: Any = (), nprocs: int = 1, *rest: Any, **named: Any) -> None:
        os.environ[_SPAWNED_VARIABLE] = str(nprocs)

    def on_spawned(fn: Any, index: int, *rest: Any) -> None:
        place = launch.Place(local_rank=index)
        _client.register(Stage.NUMBERED, place, launch.number(_SPAWNED_VARIABLE))

    patching.observe(spawn, "start_processes", before=note_count)
    patching.observe(spawn, "_wrap", before=on_spawned)


def _observe_optimizers(module: ModuleType) -> None:
    patching.observe(module.Optimizer, "__init__", lambda *_, **__: _client.on_optimizer())


def _observe_models(module: ModuleType) -> None:
    """A rollout worker or a server makes no optimizer. Only a process with a role is hooked."""
    original = module.Module.__init__

    def on_first_model(*args: Any, **kwargs: Any) -> None:
        module.Module.__init__ = original  # The compiler could not trace through our wrapper.
        _client.on_optimizer()

    if launch.role():
        patching.observe(module.Module, "__init__", on_first_model)


def _observe_agents(module: ModuleType) -> None:
    agent = module.LocalElasticAgent
    patching.observe(agent, "__init__", lambda *_, **__: _client.become_agent())
