"""Into how many parts the job's data is split. Ranks of one model's replica share their batch."""

from typing import Any

from rankscope._probes.correctness.layout import data_parallel_ranks
from rankscope._probes.timing.backward import world_size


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


def of_world(launched: int) -> int | None:
    """Processes that form no group cannot share a model. Those that do might."""
    return launched if world_size() <= 1 else None
