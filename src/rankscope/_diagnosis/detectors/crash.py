"""A rank failed by itself: an exception, a signal or an exit code. Or all of them did, alike."""

import re
import signal

import msgspec

from rankscope._base.text import rank_list, size
from rankscope._diagnosis import errors, exits, gpu_memory, signatures
from rankscope._diagnosis.out_of_memory import circumstances
from rankscope._model.codec import replace
from rankscope._model.evidence import Evidence, Exit, Rank
from rankscope._model.finding import Failure, FaultCategory, Finding
from rankscope._model.parts.memory import Memory
from rankscope._model.parts.progress import StepCount

# Failures closer together than this may have happened in either order.
_SAME_HOST_MARGIN_S = 0.02
_OTHER_HOST_MARGIN_S = 10.0
# A death by signal is dated by the last look that found the worker alive.
_POLL_MARGIN_S = 0.6
# Errors that a program's own logic raises, which a full disk is unlikely to explain.
_PLAIN_ERRORS = re.compile(r"(Value|Key|Index|Type|Attribute|Name|Assertion|ZeroDivision)Error")
_FROM_CUDA = re.compile(r"CUDA error|CUBLAS_|cuDNN|CUDNN_|HIP error")


def _slack(each: Exit) -> float:
    return _POLL_MARGIN_S if each.cause == "signal" else 0.0


def _is_out_of_memory(each: Exit) -> bool:
    return each.out_of_memory or exits.signature_of(each) is signatures.named("host_memory")


def _is_on_device(each: Exit) -> bool:
    """Whether it ran out of a device's memory."""
    return exits.signature_of(each) is signatures.named("cuda_out_of_memory")


def _is_setup(each: Exit, rank: Rank) -> bool:
    return (found := exits.signature_of(each)) is not None and found.is_setup and not rank.steps


def _is_vague(each: Exit) -> bool:
    """Whether another rank's failure could just as well have brought it about."""
    return (found := exits.signature_of(each)) is not None and found.role == "either"


def _order(each: Exit) -> tuple[bool, float, int]:
    """Likeliest cause first. An abort counts as late as it can be, since it is often an effect."""
    delay = _slack(each) if each.code == -signal.SIGABRT else 0.0
    return _is_vague(each), each.time + delay, each.rank


def _hidden_failure(rank: Rank) -> Exit | None:
    """The rank's own error, where its exit shows only that it was stopped or lost a peer."""
    error = errors.own_error(rank)
    if not (rank.exit and error and error.how in ("uncaught", "in_flight")):
        return None
    return replace(
        rank.exit,
        ending="failed",
        time=error.time,
        error_type=error.type,
        message=error.message,
        location=error.location,
        handled=False,
    )


def _likeness(each: Exit) -> tuple[object, ...]:
    if _is_on_device(each):
        return ("out of GPU memory",)  # Each rank runs out on another line, with other figures.
    text = re.sub(r"0x[0-9a-f]+|\d+", "", errors.gist(each.message))
    return each.error_type or each.code, each.location, text


def detect(evidence: Evidence) -> list[Finding]:
    if not evidence.final:
        return []
    failed = [rank.exit for rank in evidence.ended("failed") if rank.exit]
    if not failed and not evidence.lost and not evidence.was_told_to_stop():
        failed = list(filter(None, map(_hidden_failure, evidence.ended("lost_peer", "timed_out"))))
    if not failed:
        return []
    first, *others = sorted(failed, key=_order)
    late = filter(None, map(_hidden_failure, evidence.ended("stopped")))
    likeness = _likeness(first)
    alike = sorted(each.rank for each in (first, *others, *late) if _likeness(each) == likeness)
    if len(alike) > max(evidence.world_size / 2, 1):
        if named := _named_by_all(evidence, first, alike):
            return [named]
        found = _common_failure(evidence, first, alike)
    else:
        found = _first_failure(evidence, first, others, [r for r in alike if r != first.rank])
    return [_with_circumstances(found, evidence, first)]


def _meaning(rank: Rank, ended: Exit) -> tuple[str, FaultCategory, str]:
    """What to add to the summary, the category, and the advice."""
    uncaught = errors.fatal_error(rank)
    short = list(dict.fromkeys([*(uncaught.shortages if uncaught else ()), *rank.shortages]))
    signature = exits.signature_of(ended) or (
        errors.signature_of(uncaught) if ended.error_type and uncaught else None
    )
    signature = None if signatures.is_victim(signature) else signature
    if signature is signatures.named("cuda_out_of_memory") and (
        why := gpu_memory.explain(ended.message)
    ):
        return f" ({why.words})", "resource", why.advice
    if _is_out_of_memory(ended):
        return _lack_of_memory(rank)
    # A failed kernel prints why, and the next call into CUDA raises an error that does not say.
    printed = signatures.strongest(list(rank.printed))
    if printed and printed.role == "cause" and not signature and _FROM_CUDA.search(ended.message):
        said = errors.gist(rank.printed[printed.name])
        return f" (after printing {said!r})", printed.category, printed.advice
    if signature and signature.meaning:
        short = [signature.meaning, *short]
    is_known = signature is not None and signature.category not in ("resource", "unknown")
    if short and not is_known and not _PLAIN_ERRORS.fullmatch(ended.error_type):
        advice = signature.advice if signature else "The host's shortage is the likely cause."
        category = signature.category if signature and signature.is_setup else "resource"
        return f" ({'; '.join(short)})", category, advice
    if signature:
        return "", signature.category, signature.advice
    if ended.error_type:
        return (
            "",
            "code",
            f"Start with its traceback{f', at {ended.location}' * bool(ended.location)}.",
        )
    if ended.code in (-signal.SIGKILL, None):
        peak = (rank.part(Memory) or Memory()).peak
        used = f", while using {size(peak)}" if peak else ""
        return used, "unknown", "The usual senders are the kernel, for memory, and the scheduler."
    if ended.cause == "signal":
        return "", "unknown", "Native code crashed, or something signalled it. See its last output."
    return "", "code", "It left by itself. Its last output may say why."


def _lack_of_memory(rank: Rank) -> tuple[str, FaultCategory, str]:
    memory = rank.part(Memory) or Memory()
    used = f", while using {size(memory.peak)}" if memory.peak else ""
    if memory.children > memory.peak / 4:
        share = f"{used}, {size(memory.children)} of it in its child processes"
        return share, "resource", "Use fewer loader workers, or ask for more memory."
    return used, "resource", "The host ran out of memory. Use less, or ask for more."


def _with_circumstances(finding: Finding, evidence: Evidence, ended: Exit) -> Finding:
    """Of a lack of memory: a leak that led to it comes first, and the rank's state last."""
    on_device, failure = _is_on_device(ended), finding.details_as(Failure)
    if not (failure and (on_device or _is_out_of_memory(ended))):
        return finding
    found = circumstances(evidence, evidence.by_rank[ended.rank], on_device, bool(ended.error_type))
    summary = f"{found.leak} until it ran out, and " * bool(found.leak) + finding.summary
    summary = f"{summary.rstrip('.')}; {found.words}" if found.words else summary
    advice = found.advice if found.leak else f"{found.advice} {finding.advice}".lstrip()
    details = replace(found.facts, **msgspec.structs.asdict(failure))
    return replace(finding, summary=summary, advice=advice, details=details)


def _first_failure(
    evidence: Evidence, first: Exit, others: list[Exit], alike: list[int]
) -> Finding:
    rank = evidence.by_rank[first.rank]
    addition, category, advice = _meaning(rank, first)
    summary = f"{rank.name} {exits.describe(first)}{addition}"
    if exits.signature_of(first) is signatures.named(
        "gloo_sizes"
    ):  # Only a dump could name the odd rank.
        summary = f"ranks gave one collective unequal tensors, and on the smaller one {summary}"
        return Finding("collective_mismatch", "error", summary, advice, category)
    rivals = [
        other.rank
        for other in others
        if _is_vague(other) == _is_vague(first)
        and other.time - first.time - _slack(first)
        < (_SAME_HOST_MARGIN_S if other.host == first.host else _OTHER_HOST_MARGIN_S)
    ]
    # A rank that was stopped while it was still starting might have met the same error.
    starting = [
        each.rank
        for each in evidence.ended("stopped")
        if each.part(StepCount) and not each.has_begun
    ]
    if alike:
        summary += f" (so did {rank_list(alike)}, so the evidence does not single out one rank)"
        if unlike := [each for each in others if each.rank in rivals and each.rank not in alike]:
            summary += (
                f"; another, {evidence.by_rank[unlike[0].rank].name}, {exits.describe(unlike[0])}"
            )
    elif rivals:
        summary += f" (but {rank_list(rivals)} failed too, and the order is not certain)"
    elif starting and not rank.has_begun and first.error_type:
        summary += f" ({rank_list(starting)} had not got that far)"
    else:
        starting = []
    early = evidence.unheard and not rank.has_begun and first.error_type
    certain = not (alike or rivals or starting or early or _is_vague(first))
    details = Failure(first.cause, exits.detail(first), first.location)
    ranks = list(dict.fromkeys([first.rank, *alike, *rivals]))
    kind = "setup" if _is_setup(first, rank) else first.cause
    return Finding(kind, "error", summary, advice, category, ranks, certain, details)


def _named_by_all(evidence: Evidence, first: Exit, alike: list[int]) -> Finding | None:
    """Every rank but one fails alike, and their error speaks of that one."""
    rest = evidence.pick(evidence.by_rank.keys() - alike)
    mentioned = re.findall(r"(?:rank|process) (\d+)", first.message, re.IGNORECASE)
    if len(alike) + 1 < evidence.world_size or len(rest) != 1 or str(rest[0].rank) not in mentioned:
        return None
    summary = f"{rest[0].name} differs from all the others, each of which {exits.describe(first)}"
    advice = "Find what makes that rank different: its data, its files or its arguments."
    details = Failure(first.cause, exits.detail(first), first.location)
    return Finding(first.cause, "error", summary, advice, "code", [rest[0].rank], False, details)


def _common_failure(evidence: Evidence, first: Exit, alike: list[int]) -> Finding:
    addition, category, advice = _meaning(evidence.by_rank[first.rank], first)
    everyone = len(alike) == evidence.world_size
    who = "every rank" if everyone else f"each of {rank_list(alike)}"
    return Finding(
        "setup" if _is_setup(first, evidence.by_rank[first.rank]) else "common_failure",
        "error",
        f"{who} {exits.describe(first)}{addition}",
        f"No one rank or host is to blame. {advice}",
        category,
        certain=everyone,
        details=Failure("", exits.detail(first), first.location, rank_list(alike, 64)),
    )
