"""The driver has reported an error on a rank's GPU. That never fails a job, but can explain why."""

from collections.abc import Sequence

from rankscope._base.text import plural
from rankscope._diagnosis import errors
from rankscope._diagnosis.xids import advice_for, category_of, describe_xid
from rankscope._model.codec import replace
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.finding import Failure, FaultCategory, Finding, GpuFault
from rankscope._model.parts.gpu import Gpu

_MAX_FINDINGS = 8
_STALLED_S = 10.0
# An error this long before the job stopped is one that it had survived.
_RECENT_S = 60.0


def detect(evidence: Evidence) -> list[Finding]:
    gpus = evidence.having(Gpu)
    found = [each for rank, gpu in gpus if (each := _finding(evidence, rank, gpu, "hardware"))]
    # A kernel's fault may be another program's, or come from the teardown. So it counts only on a
    # rank that has failed or stalled.
    troubled = [
        (rank, gpu)
        for rank, gpu in gpus
        if rank.ending == "failed" or (rank.idle_s >= _STALLED_S and rank.ending != "finished")
    ]
    faults = filter(None, (_finding(evidence, rank, gpu, "code") for rank, gpu in troubled))
    found += [each for each in faults if _is_recent(each, evidence)]
    hosts = {rank.host for rank, gpu in troubled if gpu.unresponsive}
    return [*found, *map(_silent_driver, sorted(hosts))][:_MAX_FINDINGS]


def _finding(evidence: Evidence, rank: Rank, gpu: Gpu, category: FaultCategory) -> Finding | None:
    xids = {xid: at for xid, at in gpu.xids if category_of(xid) == category}
    if category == "code" and rank.ending not in (None, "failed"):  # Only from before it stalled.
        xids = {xid: at for xid, at in xids.items() if evidence.at - at >= _STALLED_S}
    troubles = {f"reported {describe_xid(xid)}": at for xid, at in xids.items()}
    ecc_errors, lost = (gpu.ecc_errors, gpu.lost) if category == "hardware" else (0, False)
    if ecc_errors:
        troubles[f"had {plural(ecc_errors, 'uncorrectable ECC error')}"] = gpu.ecc_error_at
    if lost:
        troubles["can no longer be reached"] = evidence.at
    if not troubles:
        return None
    # A contained memory error is counted as an ECC error too, and needs no reset.
    is_broken = lost or bool(ecc_errors and not xids)
    which = "the GPU" if gpu.index is None else f"GPU {gpu.index}"
    return Finding(
        "gpu_error",
        "warning",
        f"{which} of {rank.name} {', and '.join(troubles)}",
        advice_for(list(xids), rank.host, is_broken),
        category,
        [rank.rank],
        certain=True,
        details=GpuFault(gpu.uuid, list(xids), max(troubles.values()), ecc_errors, lost),
        key=f"{rank.rank} {category}",
    )


def _silent_driver(host: str) -> Finding:
    """One sick GPU can block the queries about all, so this names no rank."""
    summary = f"the GPU driver on host {host} has stopped answering"
    advice = "Look for Xid errors in that host's `dmesg`."
    return Finding("gpu_error", "warning", summary, advice, "hardware", key=host)


def _is_recent(error: Finding, evidence: Evidence) -> bool:
    stopped_at = evidence.at - max(rank.idle_s for rank in evidence.ranks)
    fault = error.details_as(GpuFault)
    return fault is not None and fault.last_at >= stopped_at - _RECENT_S


def _met_cuda_error(rank: Rank) -> bool:
    """CUDA reports a fault of the hardware in the same way as one of the program's."""
    error = errors.own_error(rank)
    texts = (rank.exit.message if rank.exit else "", error.message if error else "")
    return any("CUDA error" in text for text in (*texts, *rank.printed.values()))


def explain(cause: Finding, others: Sequence[Finding], evidence: Evidence) -> Finding:
    """Add to the cause of a crash or a hang the GPU error that came just before it, if any."""
    blamed = evidence.pick(cause.ranks[:1]) or evidence.ranks
    is_explained = cause.category in ("code", "resource") and not any(map(_met_cuda_error, blamed))
    if is_explained or cause.severity != "error" or cause.kind == "node_lost":
        return cause
    faults = [each for each in others if _is_recent(each, evidence)]
    # A rank that is named on good evidence stays named. Otherwise the GPU's error decides.
    suspects = cause.ranks[:1] if cause.certain and cause.ranks else cause.ranks
    faults = [error for error in faults if not suspects or error.ranks[0] in suspects]
    failure = cause.details_as(Failure) or Failure()
    if not faults or failure.gpu:
        return cause
    error, *rivals = [each for each in faults if each.category == faults[0].category]
    if not cause.ranks and rivals:
        return cause
    failure = replace(failure, gpu=error.details_as(GpuFault))
    explained = replace(
        cause,
        summary=f"{cause.summary}; {error.summary}",
        details=failure,
        includes=error.identity,
    )
    if error.category == "hardware" or cause.category == "unknown":
        explained = replace(explained, category=error.category, advice=error.advice)
    if rivals or cause.ranks[:1] == error.ranks:
        return explained
    return replace(
        explained,
        ranks=list(dict.fromkeys([*error.ranks, *cause.ranks])),
        hosts=list(dict.fromkeys([*error.hosts, *cause.hosts])),
        certain=False,
        details=replace(failure, cause="gpu_error", detail=error.summary),
    )
