"""Why a GPU was out of memory, from the figures in torch's error."""

import re
from typing import NamedTuple

from rankscope._base.text import size

_AMOUNT = r"(\d{1,12}(?:\.\d{1,6})?) (bytes|KiB|MiB|GiB|TiB)"
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
# What a process holds beside torch's allocator: CUDA's context, and NCCL's buffers.
_USUAL_OVERHEAD = 2 * 2**30
_LARGE_SHARE = 0.1


class Shortage(NamedTuple):
    words: str
    advice: str


def _amount(message: str, *patterns: str) -> float | None:
    """In each pattern, `#` stands for the amount. torch has changed its wording over the years."""
    found = (re.search(pattern.replace("#", _AMOUNT), message) for pattern in patterns)
    return next((float(each[1]) * _UNITS[each[2]] for each in found if each), None)


def explain(message: str) -> Shortage | None:
    message = message[:4000]
    asked = _amount(message, "Tried to allocate #")
    total = _amount(message, "total capaci?ty of #", "# total capacity")
    free = _amount(message, "of which # is free", "# free")
    tensors = _amount(message, "# is allocated by PyTorch", "# already allocated")
    if asked is None or not total or free is None or tensors is None:
        return None
    reserved = _amount(message, "# reserved in total") or tensors
    unused = _amount(message, "# is reserved by PyTorch but") or max(reserved - tensors, 0)
    processes = [
        float(n) * _UNITS[u] for n, u in re.findall(rf"Process \d+ has {_AMOUNT}", message)
    ]
    # In a container, torch lists its own process like any other.
    own = _amount(message, "this process has #")
    if own is None and (fitting := [each for each in processes if each >= tensors + unused]):
        processes.remove(own := min(fitting))
    others = total - free - (own or tensors + unused + _USUAL_OVERHEAD)
    of_total = f"of the GPU's {size(total)}"
    if asked > total:
        advice = "One tensor is far too large. Check the shapes on that line."
        return Shortage(f"one allocation of {size(asked)} exceeds the GPU's {size(total)}", advice)
    if others >= _LARGE_SHARE * total and others + free >= asked:
        advice = "Find the other process with `nvidia-smi`, and stop it or use another GPU."
        if len(processes) > 1:
            advice += " If they are this job's ranks, call torch.cuda.set_device(LOCAL_RANK) first."
        words = f"other processes hold {size(others)} {of_total}, and its tensors {size(tensors)}"
        return Shortage(words, advice)
    if unused >= _LARGE_SHARE * total and unused + free >= asked:
        advice = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or vary the shapes less."
        words = f"its memory is fragmented: {size(unused)} {of_total} is reserved and unused"
        return Shortage(words, advice)
    if own and (outside := own - tensors - unused) >= 2.5 * _LARGE_SHARE * total:
        advice = "Look at what else uses the GPU in this process: NCCL, JAX, TensorFlow or vLLM."
        return Shortage(f"it holds {size(outside)} {of_total} outside torch's allocator", advice)
    advice = "Use less GPU memory: a smaller batch, shorter samples, checkpointing, or sharding."
    return Shortage(f"its own tensors fill {size(tensors)} {of_total}", advice)
