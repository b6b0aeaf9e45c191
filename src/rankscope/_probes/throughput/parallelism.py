"""Into how many parts the job's data is split. Ranks of one model's replica share their batch."""

import sys
from typing import Any

from rankscope._base.job import launch
from rankscope._probes.correctness.layout import data_parallel_ranks

_SPLITTERS = ("megatron", "vllm", "sglang", "fairscale", "torch.distributed.pipelining")


def of_loader(iterator: Any) -> int | None:
    """As a DistributedSampler, or one of Accelerate's shards, says."""
    batches = getattr(iterator, "_index_sampler", None)
    for owner in (batches, getattr(batches, "sampler", None), getattr(iterator, "_dataset", None)):
        fields = getattr(owner, "__dict__", {})
        if type(parts := fields.get("num_replicas", fields.get("num_processes"))) is int:
            return parts
    return None


def of_model(model: Any) -> int | None:
    ranks = data_parallel_ranks(model)
    between_nodes = vars(model).get("_inter_node_pg")  # FSDP's hybrid sharding has a second group.
    return len(ranks) * (between_nodes.size() if between_nodes else 1) if ranks else None


def may_be_split(model: Any) -> bool:
    """Whether it may be spread over ranks by means whose waits we do not see."""
    is_sharded = any(type(each).__name__ == "DTensor" for each in model.parameters())
    is_compiled = "_orig_mod" in vars(model).get("_modules", {})
    return is_sharded or is_compiled or any(name in sys.modules for name in _SPLITTERS)


def of_world(size: int, runs_whole_model: bool) -> int | None:
    """Ranks that each run the whole model do so on batches of their own. No group has size 0."""
    if not size:
        return launch.number("WORLD_SIZE") or 1
    return size if runs_whole_model or size == 1 else None
