"""The calls of torch's, and of trainers', that load data, wait for peers or save a checkpoint."""

import functools
import operator
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from rankscope._base.interpreter import dynamo, patching
from rankscope._instruments import prof
from rankscope._probes.timing import tracker
from rankscope._probes.timing.tracker import CHECKPOINT, DATA, WAITING

Call = tuple[str, str, int]
"""A module, the path of a function in it, and the state while that runs."""

_C10D = "torch.distributed.distributed_c10d"
_FUNCTIONAL = "torch.distributed._functional_collectives"
_FSDP = "torch.distributed.fsdp._fully_shard._fsdp_param_group"

# Of module functions, only private ones. A public one has aliases, and must still pickle.
ON_HOST: list[Call] = [
    ("torch.utils.data.dataloader", "DataLoader.__iter__", DATA),
    ("torch.utils.data.dataloader", "_BaseDataLoaderIter.__next__", DATA),
    (_C10D, "Work.wait", WAITING),
    (_C10D, "ProcessGroup.monitored_barrier", WAITING),
    (_FUNCTIONAL, "AsyncCollectiveTensor.trigger_wait", WAITING),
    (_FUNCTIONAL, "AsyncCollectiveTensor.wait", WAITING),
    (
        "torch.nn.parallel.distributed",
        "DistributedDataParallel._distributed_broadcast_coalesced",
        WAITING,
    ),
    ("torch.serialization", "_save", CHECKPOINT),
    ("torch.distributed.checkpoint.state_dict_saver", "_save_state_dict", CHECKPOINT),
    ("accelerate.accelerator", "Accelerator.save_state", CHECKPOINT),
    ("deepspeed.runtime.engine", "DeepSpeedEngine.save_checkpoint", CHECKPOINT),
    ("lightning.pytorch.trainer.trainer", "Trainer.save_checkpoint", CHECKPOINT),
    ("pytorch_lightning.trainer.trainer", "Trainer.save_checkpoint", CHECKPOINT),
    ("transformers.trainer", "Trainer._save_checkpoint", CHECKPOINT),
]

_COLLECTIVES = """
    allreduce allreduce_coalesced allgather _allgather_base allgather_into_tensor_coalesced
    reduce_scatter _reduce_scatter_base reduce_scatter_tensor_coalesced alltoall alltoall_base
    broadcast reduce gather scatter barrier send recv allgather_coalesced
    all_gather_single all_gather_single_coalesced all_to_all_single
    reduce_scatter_single reduce_scatter_single_coalesced
"""
# NCCL runs a blocking collective on the caller's stream, and FSDP waits for streams of its own.
ON_DEVICE: list[Call] = [
    *((_C10D, f"ProcessGroup.{name}", WAITING) for name in _COLLECTIVES.split()),
    (_FSDP, "FSDPParamGroup.wait_for_unshard", WAITING),
    (_FSDP, "FSDPParamGroup.finalize_backward", WAITING),
]

_NOTHING: Any = object()


def timed(original: Callable[..., Any], state: int) -> Callable[..., Any]:
    current = tracker.current
    enter = current.enter_wait if state == WAITING else functools.partial(current.enter, state)
    # An empty loader, or a queue that is polled in vain, raises and so is not counted.
    gives_batch = state == DATA and original.__name__ != "__iter__"

    # A plain function, which `torch.compile` can trace through.
    def wrapper(first: Any = _NOTHING, /, *args: Any, **kwargs: Any) -> Any:
        outer = None if prof.compiling() else enter()
        try:
            result = original(**kwargs) if first is _NOTHING else original(first, *args, **kwargs)
            if gives_batch and outer is not None:
                current.calls += 1
            return result
        except BaseException as error:  # From Python 3.11, this keeps us out of its traceback.
            patching.set_traceback(error, error.__traceback__ and error.__traceback__.tb_next)
            raise
        finally:
            if outer is not None:
                current.switch(outer)

    return dynamo.never_compiled(patching.as_pybind_method(wrapper, original))


def time_method(owner: Any, name: str, state: int) -> None:
    """Releases differ in what they have. The time in a call that is missing counts as other."""
    original = getattr(owner, name, None)
    if original is not None and patching.first_time(repr(owner), f"{name} timed"):
        setattr(owner, name, timed(original, state))


def _time_call(path: str, state: int, module: ModuleType) -> None:
    owner, _, name = path.rpartition(".")
    if not owner or hasattr(module, owner):
        time_method(operator.attrgetter(owner)(module) if owner else module, name, state)


def time_calls(calls: Iterable[Call]) -> None:
    for module, path, state in calls:
        patching.when_imported(module, functools.partial(_time_call, path, state))
