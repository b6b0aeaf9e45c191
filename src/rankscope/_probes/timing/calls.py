"""Timing the calls, in torch and in trainers, that load data, wait for peers or save a model."""

import functools
import operator
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NamedTuple

from rankscope._base.interpreter import dynamo, patching
from rankscope._instruments import prof
from rankscope._probes.timing import tracker
from rankscope._probes.timing.tracker import CHECKPOINT, DATA, WAITING


class TimedCall(NamedTuple):
    module: str
    path: str
    state: int


_C10D = "torch.distributed.distributed_c10d"
_FUNCTIONAL = "torch.distributed._functional_collectives"
_FSDP = "torch.distributed.fsdp._fully_shard._fsdp_param_group"

# A module's public function is never wrapped: it has aliases, and must still pickle.
ON_HOST: list[TimedCall] = [
    TimedCall("torch.utils.data.dataloader", "DataLoader.__iter__", DATA),
    TimedCall("torch.utils.data.dataloader", "_BaseDataLoaderIter.__next__", DATA),
    TimedCall(_C10D, "Work.wait", WAITING),
    TimedCall(_C10D, "ProcessGroup.monitored_barrier", WAITING),
    TimedCall(_FUNCTIONAL, "AsyncCollectiveTensor.trigger_wait", WAITING),
    TimedCall(_FUNCTIONAL, "AsyncCollectiveTensor.wait", WAITING),
    TimedCall(
        "torch.nn.parallel.distributed",
        "DistributedDataParallel._distributed_broadcast_coalesced",
        WAITING,
    ),
    TimedCall("ray._private.worker", "Worker.get_objects", WAITING),
    TimedCall("torch.serialization", "_save", CHECKPOINT),
    TimedCall("torch.distributed.checkpoint.state_dict_saver", "_save_state_dict", CHECKPOINT),
    TimedCall("accelerate.accelerator", "Accelerator.save_state", CHECKPOINT),
    TimedCall("deepspeed.runtime.engine", "DeepSpeedEngine.save_checkpoint", CHECKPOINT),
    TimedCall("lightning.pytorch.trainer.trainer", "Trainer.save_checkpoint", CHECKPOINT),
    TimedCall("pytorch_lightning.trainer.trainer", "Trainer.save_checkpoint", CHECKPOINT),
    TimedCall("transformers.trainer", "Trainer._save_checkpoint", CHECKPOINT),
]

_COLLECTIVES = """
    allreduce allreduce_coalesced allgather _allgather_base allgather_into_tensor_coalesced
    reduce_scatter _reduce_scatter_base reduce_scatter_tensor_coalesced alltoall alltoall_base
    broadcast reduce gather scatter barrier send recv allgather_coalesced
    all_gather_single all_gather_single_coalesced all_to_all_single
    reduce_scatter_single reduce_scatter_single_coalesced
"""
# These make a stream wait, though not the host. NCCL runs a blocking collective on the caller's
# stream, and FSDP makes that stream wait for its own.
ON_DEVICE: list[TimedCall] = [
    *(TimedCall(_C10D, f"ProcessGroup.{name}", WAITING) for name in _COLLECTIVES.split()),
    TimedCall(_FSDP, "FSDPParamGroup.wait_for_unshard", WAITING),
    TimedCall(_FSDP, "FSDPParamGroup.finalize_backward", WAITING),
]

_NOTHING: Any = object()


def timed(original: Callable[..., Any], state: int) -> Callable[..., Any]:
    current = tracker.current
    enter = current.enter_wait if state == WAITING else functools.partial(current.enter, state)
    # Only a call that returns counts as a batch. An empty loader or an empty queue raises.
    gives_batch = state == DATA and original.__name__ != "__iter__"

    # The wrapper is a plain function, so that `torch.compile` can trace through it.
    def wrapper(first: Any = _NOTHING, /, *args: Any, **kwargs: Any) -> Any:
        outer = None if prof.compiling() else enter()
        try:
            result = original(**kwargs) if first is _NOTHING else original(first, *args, **kwargs)
            if gives_batch and outer is not None:
                current.calls += 1
                if current.on_batch:
                    current.on_batch.tell(first, result)
            return result
        except BaseException as error:  # From Python 3.11, this keeps us out of its traceback.
            patching.set_traceback(error, error.__traceback__ and error.__traceback__.tb_next)
            raise
        finally:
            if outer is not None:
                current.switch(outer)

    return dynamo.never_compiled(patching.as_pybind_method(wrapper, original))


def time_method(owner: Any, name: str, state: int) -> None:
    """Some releases lack some of the methods. The time of a missing one counts as `other`."""
    original = getattr(owner, name, None)
    if original is not None and patching.first_time(repr(owner), f"{name} timed"):
        setattr(owner, name, timed(original, state))


def _time_call(path: str, state: int, module: ModuleType) -> None:
    owner, _, name = path.rpartition(".")
    if not owner or hasattr(module, owner):
        time_method(operator.attrgetter(owner)(module) if owner else module, name, state)


def time_calls(calls: Iterable[TimedCall]) -> None:
    for module, path, state in calls:
        patching.when_imported(module, functools.partial(_time_call, path, state))
