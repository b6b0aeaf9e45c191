"""Into how many parts the job's data is split. Ranks of one model's replica share their batch."""

import sys
from typing import Any


def _world_size() -> int:
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    group = world and world._default_pg
    return 0 if group is None else int(group.size())


def of_loader(iterator: Any) -> int | None:
    """As a DistributedSampler, or one of Accelerate's shards, says."""
    batches = getattr(iterator, "_index_sampler", None)
    for owner in (batches, getattr(batches, "sampler", None), getattr(iterator, "_dataset", None)):
        fields = getattr(owner, "__dict__", {})
        if type(parts := fields.get("num_replicas", fields.get("num_processes"))) is int:
            return parts
    return None


def of_model(model: Any) -> int | None:
    """As DDP, FSDP or DeepSpeed say. Only fields are read, so none of the job's code runs."""
    fields = vars(vars(model).get("_modules", {}).get("_orig_mod", model))
    kinds = {each.__name__ for each in type(model).__mro__}
    if type(parts := fields.get("dp_world_size")) is int:
        return parts
    if "reducer" in fields and (group := fields.get("process_group")):
        return int(group.size())
    if "FullyShardedDataParallel" in kinds:
        between_nodes = fields.get("_inter_node_pg")
        return int(fields["world_size"] * (between_nodes.size() if between_nodes else 1))
    if "FSDPModule" in kinds:
        groups = (m._get_fsdp_state()._fsdp_param_group for m in model.modules() if _is_sharded(m))
        return next((int(each.mesh_info.mesh.size()) for each in groups if each), None)
    return None


def _is_sharded(module: Any) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def of_world(launched: int) -> int | None:
    """Processes that form no group cannot share a model. Those that do might."""
    return {0: launched, 1: launched}.get(_world_size())
