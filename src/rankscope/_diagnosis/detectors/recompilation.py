"""Whether `torch.compile` keeps compiling a function, or has given up on it."""

import re

from rankscope._base.text import plural, rank_list, seconds
from rankscope._diagnosis.paces import steps_done
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.finding import Finding
from rankscope._model.parts.wastes import Recompilation, Recompilations, Recompiled

# A healthy job recompiles a few times: for dynamic shapes, evaluation, and a few padded lengths.
_LEAST_STEPS, _LEAST_S, _LEAST_SHARE = 8, 1.0, 0.1
# It has settled after this many steps without a compilation, or as many as it went on for.
_SETTLED_STEPS = 50
_MAX_FINDINGS = 3
_OF_SHAPE = re.compile(r"size mismatch|stride mismatch|\.size\(\)\[|rank mismatch")
_OF_NUMBER = re.compile(r"^(?!len\(|___)\S.* == -?[\d.]+(e[-+]?\d+)?$")


def _advice(found: Recompiled) -> str:
    if _OF_SHAPE.search(found.guard):
        cure = "Pad its inputs to a few fixed sizes, or "
        cure += (
            "compile it without dynamic=False."
            if found.is_static
            else "mark the size that varies with torch._dynamo.mark_dynamic."
        )
    elif _OF_NUMBER.match(found.guard):
        cure = "Make that Python number a tensor, or keep it out of the compiled code."
    elif not found.guard:
        cure = "Compile it once, outside the loop, and do not reset the compiler."
    else:
        cure = "Keep that value the same from call to call, or out of the compiled code."
    if found.has_hit_limit:
        cure += " If only a few more variants exist, raise torch._dynamo.config.recompile_limit."
    return f"{cure} TORCH_LOGS=recompiles lists every guard that fails."


def _is_wasteful(rank: Rank, found: Recompiled) -> bool:
    if found.has_hit_limit:
        return True
    steps = steps_done(rank)
    has_settled = steps - found.last_step > max(found.last_step - found.first_step, _SETTLED_STEPS)
    least_s = max(_LEAST_S, _LEAST_SHARE * (found.last_at - found.first_at))
    return found.steps >= _LEAST_STEPS and found.seconds >= least_s and not has_settled


def detect(evidence: Evidence) -> list[Finding]:
    by_function: dict[str, list[tuple[Rank, Recompiled]]] = {}
    for rank, part in evidence.having(Recompilations):
        for found in part.functions:
            if _is_wasteful(rank, found):
                key = f"{found.file}:{found.line}"
                by_function.setdefault(key, []).append((rank, found))
    findings = [_finding(key, found, evidence) for key, found in by_function.items()]
    # Graph breaks split one function into several, which all recompile for the same reason.
    distinct = {
        (details.function, details.file): each
        for each in sorted(findings, key=lambda each: (each.key in _open(evidence), each.cost_s))
        if (details := each.details_as(Recompilation))
    }
    return list(distinct.values())[::-1][:_MAX_FINDINGS]


def _open(evidence: Evidence) -> list[str]:
    return [each.key for each in evidence.open("recompilation")]


def _finding(key: str, ranks: list[tuple[Rank, Recompiled]], evidence: Evidence) -> Finding:
    rank, worst = max(ranks, key=lambda each: (each[1].has_hit_limit, each[1].seconds))
    numbers = [each.rank for each, _ in ranks]
    # A rank that has only just got there is not alone: its peers may be a compilation behind.
    alike = [
        each
        for each, part in evidence.having(Recompilations)
        if any(f"{f.file}:{f.line}" == key and 2 * f.times >= worst.times for f in part.functions)
    ]
    is_everywhere = len(alike) == len(evidence.ranks)
    times = worst.times - worst.has_hit_limit
    summary = (
        f"torch.compile has recompiled {worst.function} ({worst.file}:{worst.line}) "
        f"{plural(times, 'time')}{'' if is_everywhere else f' on {rank_list(numbers)}'}, "
        f"which has cost {seconds(worst.seconds)}"
    )
    if worst.has_hit_limit:
        summary += ", and has reached its limit: any further variant runs uncompiled"
    if worst.guard:
        summary += f". The guard that failed: {worst.guard}"
    details = Recompilation(
        worst.function,
        worst.file,
        worst.line,
        worst.guard,
        times,
        worst.seconds,
        worst.has_hit_limit,
    )
    return Finding(
        "recompilation",
        "warning",
        summary,
        _advice(worst),
        "code",
        [] if is_everywhere else numbers,
        certain=True,
        details=details,
        key=key,
        began_at=worst.first_at,
        step=rank.step_number(max(worst.first_step, 0)) if rank.steps else None,
        cost_s=worst.seconds,
    )
