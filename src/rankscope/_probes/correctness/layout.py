"""How the job is laid out over its ranks, as far as torch's own wrappers say.

Nothing here keeps a model alive. Parameters are known by their ids, since `swap_tensors` refuses a
tensor that has a weak reference.
"""

import functools
import itertools
import sys
import weakref
import zlib
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

from rankscope._base.interpreter import dynamo, patching
from rankscope._instruments import prof
from rankscope._model.parts.replicas import PeerGroup, Unsynced
from rankscope._probes.timing import tracker

_DDP, _C10D = "torch.nn.parallel.distributed", "torch.distributed.distributed_c10d"
# After any of these calls, replicas may differ by design.
_LOCAL_TRAINING = (
    ("torch.distributed.algorithms.join", "Join", "__exit__"),
    ("torch.distributed.algorithms.model_averaging.averagers", "ModelAverager", "__init__"),
    ("accelerate.local_sgd", "LocalSGD", "__enter__"),
)
# The communication hooks in these modules give every rank the same gradients.
_FAITHFUL_HOOKS = ("default_hooks", "powerSGD_hook")


def members_of(process_group: Any) -> list[int]:
    return list(sys.modules["torch.distributed"].get_process_group_ranks(process_group))


def peer_group(members: Sequence[int]) -> PeerGroup:
    return PeerGroup(zlib.crc32(repr(sorted(members)).encode()), len(members))


class Wrapper:
    """One `DistributedDataParallel`. If the job drops it unused, its model is still followed."""

    def __init__(self, number: int, ddp: Any) -> None:
        self.number, self.ddp = number, weakref.ref(ddp)
        self.module, self._group_id = weakref.ref(ddp.module), id(ddp.process_group)
        self.has_run = False
        self.names = {id(each): name for name, each in ddp.module.named_parameters()}
        self.covered = {id(each) for each in ddp._module_parameters}
        """The parameters that DDP was not told to ignore."""
        self.reduced = {id(each) for each in ddp._module_parameters if each.requires_grad}
        """Those of them that were not frozen. DDP reduces only their gradients."""
        self.forward: Unsynced | None = "bypass"
        """Why the coming backward pass will not reduce its gradients, or None if it will."""

    def process_group(self) -> Any:
        """The group whose ranks should hold equal replicas, or None if they need not."""
        if (ddp := self.ddp()) is not None:
            return ddp.process_group if _keeps_replicas_equal(ddp) else None
        groups = () if self.has_run else sys.modules[_C10D]._world.pg_map
        return next((each for each in groups if id(each) == self._group_id), None)

    def parameters(self) -> list[Any]:
        if (ddp := self.ddp()) is not None:
            return list(ddp._module_parameters)
        module = self.module()
        return [] if module is None else [p for p in module.parameters() if id(p) in self.covered]


class Layout:
    def __init__(self) -> None:
        self.wrappers: dict[int, Wrapper] = {}
        self.trains_locally = False
        self.before_forward = tracker.Listeners()
        """Like the tracker's, but also for a DDP inside another module, or called as `forward`."""
        self._optimizers: list[weakref.ref[Any]] = []
        self._roots: weakref.WeakSet[Any] = weakref.WeakSet()
        self._numbers = itertools.count()
        self._observe(_DDP, "DistributedDataParallel", "__init__", self._note_ddp)
        self._observe("torch.optim.optimizer", "Optimizer", "__init__", self._note_optimizer)
        self._observe("deepspeed.runtime.engine", "DeepSpeedEngine", "__init__", self._note_root)
        fsdp = "torch.distributed.fsdp"
        self._observe(fsdp, "FullyShardedDataParallel", "__init__", self._note_root)
        self._observe(f"{fsdp}._fully_shard._fsdp_state", "FSDPState", "init", self._note_sharded)
        for module, kind, method in _LOCAL_TRAINING:
            self._observe(module, kind, method, self._note_local_training)

    def _observe(self, module: str, kind: str, method: str, after: Any) -> None:
        patching.when_imported(
            module, lambda found: patching.observe(getattr(found, kind), method, after=after)
        )

    def _note_optimizer(self, result: None, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        self._optimizers = [*map(weakref.ref, self.optimizers()[:64]), weakref.ref(optimizer)]

    def _note_root(self, result: None, module: Any, *args: Any, **kwargs: Any) -> None:
        self._roots.add(module)

    def _note_sharded(self, result: None, state: Any, *args: Any, **kwargs: Any) -> None:
        self._roots.update(state._modules)

    def _note_local_training(self, *args: Any, **kwargs: Any) -> None:
        self.trains_locally = True

    def _note_ddp(self, result: None, ddp: Any, *args: Any, **kwargs: Any) -> None:
        alive = {k: w for k, w in self.wrappers.items() if w.module() not in (None, ddp.module)}
        self.wrappers = alive | {id(ddp): Wrapper(next(self._numbers), ddp)}

    def follow_forward_passes(self) -> None:
        patching.when_imported(_DDP, self._hook_forward)

    def _hook_forward(self, module: ModuleType) -> None:
        kind = module.DistributedDataParallel
        if not (original := patching.find(kind, "_pre_forward", "check of DDP's replicas")):
            return
        is_grad_enabled = sys.modules["torch"].is_grad_enabled

        @functools.wraps(original)
        @dynamo.never_compiled
        def pre_forward(ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not prof.compiling():
                if is_grad_enabled() and (wrapper := self.wrappers.get(id(ddp))):
                    wrapper.forward = None if ddp.require_backward_grad_sync else "no_sync"
                    wrapper.has_run = True
                if self.before_forward:
                    self.before_forward.tell(ddp, args, kwargs)
            try:
                return original(ddp, *args, **kwargs)
            except BaseException as error:
                patching.set_traceback(error, error.__traceback__ and error.__traceback__.tb_next)
                raise

        kind._pre_forward = pre_forward

    def optimizers(self) -> list[Any]:
        return [optimizer for each in self._optimizers if (optimizer := each()) is not None]

    def trained(self) -> Iterator[Any]:
        """The parameters that the optimizers update. One may come more than once."""
        for optimizer in self.optimizers():
            for group in optimizer.param_groups:
                yield from (each for each in group["params"] if each.requires_grad)

    def optimizer_of(self, parameter: Any) -> Any:
        """The newest that holds it, other than one inside another, as in ZeRO."""
        optimizers = self.optimizers()
        inner = {id(value) for each in optimizers for value in vars(each).values()}
        for optimizer in (each for each in reversed(optimizers) if id(each) not in inner):
            if any(p is parameter for group in optimizer.param_groups for p in group["params"]):
                return optimizer
        return None

    def models(self) -> list[Any]:
        """The modules that DDP, FSDP or DeepSpeed has wrapped. FSDP's may contain one another."""
        wrapped = (each.ddp() for each in self.wrappers.values())
        return [*(ddp for ddp in wrapped if ddp is not None), *self._roots]


def _keeps_replicas_equal(ddp: Any) -> bool:
    hooks = (getattr(hook, "__module__", "") or "" for hook, _ in getattr(ddp, "_comm_hooks", ()))
    return all(module.endswith(_FAITHFUL_HOOKS) for module in hooks)


def data_parallel_ranks(module: Any) -> list[int] | None:
    """The ranks over which this wrapper averages gradients. None if it is no such wrapper."""
    module = vars(module).get("_modules", {}).get("_orig_mod", module)
    kinds = {kind.__name__ for kind in type(module).__mro__}
    if kinds & {"DistributedDataParallel", "FullyShardedDataParallel"}:
        return members_of(module.process_group)
    if "DeepSpeedEngine" in kinds:
        return members_of(module.data_parallel_group)
    if "FSDPModule" in kinds:
        state = module._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        if groups[0] is not None:
            return list(groups[0].mesh_info.mesh.mesh.flatten().tolist())
        # All of its parameters belong to modules further in.
        below = map(data_parallel_ranks, itertools.islice(module.modules(), 1, None))
        return next(filter(None, below), None)
    return None
