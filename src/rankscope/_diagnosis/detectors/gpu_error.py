"""The driver has reported an error on a rank's GPU. That never fails a job, but can explain why."""

from collections.abc import Sequence
from dataclasses import replace

from rankscope._base.text import plural
from rankscope._diagnosis.evidence import Evidence, Rank
from rankscope._diagnosis.finding import FaultCategory, Finding
from rankscope._diagnosis.xids import advice_for, category_of, describe_xid

_MAX_FINDINGS = 8
_STALLED_S = 10.0
# An error this long before the job stopped is one that it had survived.
_RECENT_S = 60.0


def detect(evidence: Evidence) -> list[Finding]:
    ranks = [rank for rank in evidence.by_rank.values() if rank.parts.get("gpu")]
    found = [each for rank in ranks if (each := _finding(evidence, rank, "hardware"))]
    # A kernel's fault may be another program's, or come of the teardown.
    stricken = [
        rank
        for rank in ranks
        if rank.ending == "failed" or (rank.idle_s >= _STALLED_S and rank.ending != "finished")
    ]
    faults = filter(None, (_finding(evidence, rank, "code") for rank in stricken))
    found += [each for each in faults if _is_recent(each, evidence)]
    hosts = {rank.host for rank in stricken if rank.parts["gpu"].get("unresponsive")}
    return [*found, *map(_silent_driver, sorted(hosts))][:_MAX_FINDINGS]


def _finding(evidence: Evidence, rank: Rank, category: FaultCategory) -> Finding | None:
    gpu = rank.parts["gpu"]
    xids = {xid: at for xid, at in gpu.get("xids", ()) if category_of(xid) == category}
    if category == "code" and rank.ending not in (None, "failed"):  # Only from before it stalled.
        xids = {xid: at for xid, at in xids.items() if evidence.at - at >= _STALLED_S}
    troubles = {f"reported {describe_xid(xid)}": at for xid, at in xids.items()}
    facts = {"uuid": gpu["uuid"], "xids": list(xids)}
    if category == "hardware":
        if count := gpu.get("ecc_errors"):
            troubles[f"had {plural(count, 'uncorrectable ECC error')}"] = gpu["ecc_error_at"]
        if gpu.get("lost"):
            troubles["can no longer be reached"] = evidence.at
        facts |= {"ecc_errors": count or 0, "lost": bool(gpu.get("lost"))}
    if not troubles:
        return None
    # A contained memory error is counted as an ECC error too, and needs no reset.
    is_broken = bool(facts.get("lost") or (facts.get("ecc_errors") and not xids))
    which = f"GPU {gpu['index']}" if "index" in gpu else "the GPU"
    return Finding(
        "gpu_error",
        "warning",
        f"{which} of {rank.name} {', and '.join(troubles)}",
        advice_for(list(xids), rank.host, is_broken),
        category,
        [rank.rank],
        True,
        facts | {"last_at": max(troubles.values())},
        f"{rank.rank} {category}",
    )


def _silent_driver(host: str) -> Finding:
    """One sick GPU can block the queries about all, so this names no rank."""
    summary = f"the GPU driver on host {host} has stopped answering"
    advice = "Look for Xid errors in that host's `dmesg`."
    return Finding("gpu_error", "warning", summary, advice, "hardware", key=host)


def _is_recent(error: Finding, evidence: Evidence) -> bool:
    stopped_at = evidence.at - max(rank.idle_s for rank in evidence.ranks)
    return bool(error.evidence["last_at"] >= stopped_at - _RECENT_S)


def explain(cause: Finding, others: Sequence[Finding], evidence: Evidence) -> Finding:
    """The cause of a crash or a hang, with the GPU's error that came just before it."""
    is_explained = cause.category in ("code", "resource") and "CUDA error" not in cause.summary
    if is_explained or cause.severity != "error" or cause.kind == "node_lost":
        return cause
    errors = [f for f in others if f.kind == "gpu_error" and f.ranks and _is_recent(f, evidence)]
    # A rank that is named on good evidence stays named. Otherwise the GPU's error decides.
    suspects = cause.ranks[:1] if cause.certain and cause.ranks else cause.ranks
    errors = [error for error in errors if not suspects or error.ranks[0] in suspects]
    if not errors or "gpu" in cause.evidence:
        return cause
    error, *rivals = [each for each in errors if each.category == errors[0].category]
    if not cause.ranks and rivals:
        return cause
    explained = replace(
        cause,
        summary=f"{cause.summary}; {error.summary}",
        evidence=cause.evidence | {"gpu": error.evidence},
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
        evidence=explained.evidence | {"cause": "gpu_error", "detail": error.summary},
    )
