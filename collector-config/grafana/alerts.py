"""The Prometheus alert rules."""

import vocabulary as v
from vocabulary import HOST, JOB, METRIC_NAME, RANK, fresh

from rankscope._base import names


def _grew(counter: str) -> str:
    return f"{v.growth(counter, '10m')} > 0"


def _other_findings() -> dict[str, object]:
    """Those of any kind that has no alert of its own. A stall of any kind has `JobHung`."""
    kinds = f'{v.FINDING_KIND}!~"straggler|nonfinite"'
    warnings, errors = (
        fresh(f'{v.FINDINGS}{{{kinds}, {v.SEVERITY}="{each}"}}') for each in ("warning", "error")
    )
    found = f"{warnings} or {errors} unless on ({JOB}) {fresh(v.JOB_HUNG)} == 1"
    return _rule(
        "Finding",
        f'{{{{ if eq $labels.{v.SEVERITY} "error" }}}}critical{{{{ else }}}}warning{{{{ end }}}}',
        f"max by ({JOB}, {v.FINDING_KIND}, {v.SEVERITY}) ({found}) > 0",
        f"Job <{JOB}> has a finding of kind <{v.FINDING_KIND}>. `rankscope report` tells more.",
    )


def _rule(name: str, severity: str, expression: str, summary: str) -> dict[str, object]:
    for label in (JOB, RANK, HOST, METRIC_NAME, v.FINDING_KIND, v.GPU, names.SIGNAL, names.REASON):
        summary = summary.replace(f"<{label}>", f"{{{{ $labels.{label} }}}}")
    return {
        "alert": name,
        "expr": expression,
        "labels": {"severity": severity},
        "annotations": {"summary": summary},
    }


def rules() -> dict[str, object]:
    by_rank, who = f"max by ({JOB}, {RANK}, {HOST})", f"Rank <{RANK}> of job <{JOB}> on <{HOST}>"
    vanished = f"last_over_time({v.UP}[15m]) == 1 unless last_over_time({v.UP}[2m])"
    # A job that is under an hour old began at 0, though that attempt may not have been exported.
    attempt = f"max by ({JOB}) (max_over_time({v.JOB_ATTEMPT}[1h]))"
    before = f"max by ({JOB}) (max_over_time({v.JOB_ATTEMPT}[1d] offset 1h))"
    restarts = f"({attempt} - {before} or {attempt})"
    state = f"max by ({JOB}) (last_over_time({v.STATE}[5m]))"
    goodput = f"quantile by ({JOB}) (0.5, {fresh(v.GOODPUT)})"
    by_gpu = f"max by ({JOB}, {RANK}, {HOST}, {v.GPU}"
    gpu = f"<{v.GPU}>, of rank <{RANK}> of job <{JOB}> on <{HOST}>,"
    uncorrected = f'{v.GPU_ERRORS}{{{v.ERROR_TYPE}="uncorrected"}}'
    # A busy GPU is at its power cap as a matter of course.
    throttled = f'{v.GPU_THROTTLED}{{{names.REASON}!="power cap"}}'
    # Where a supervisor watches, it tells a scaler's routine overflow from a job that diverged.
    diverged = fresh(f'{v.FINDINGS}{{{v.FINDING_KIND}="nonfinite"}}')
    unconfirmed = f"{fresh(v.STATE)} unless on ({JOB}) {diverged} > 0"
    hung = (
        f"{by_rank} ({fresh(v.HUNG)} == 1) or on ({JOB}) max by ({JOB}) ({fresh(v.JOB_HUNG)} == 1)"
    )
    found = [
        _rule(
            "RankSilent",
            "critical",
            f"{by_rank} (({vanished}) or {fresh(v.SILENCE)} > 120)",
            f"{who} has been silent for two minutes.",
        ),
        _rule(
            "JobHung",
            "critical",
            hung,
            f"Job <{JOB}> makes no progress."
            f"{{{{ if $labels.{RANK} }}}} It waits for rank <{RANK}> on <{HOST}>.{{{{ end }}}}",
        ),
        _rule(
            "JobFailed",
            "critical",
            f"{state} == {names.JOB_STATES['failed']}",
            f"Job <{JOB}> has failed.",
        ),
        _other_findings(),
        _rule(
            "LowGoodput",
            "warning",
            f"{goodput} < 0.5 and on ({JOB}) {v.STATE} offset 30m",
            f"Job <{JOB}> has spent {{{{ $value | humanizePercentage }}}} of its time on training.",
        ),
        _rule(
            "GpuMemoryError",
            "critical",
            f"{by_gpu}) ({_grew(uncorrected)})",
            f"{gpu} has an uncorrected ECC error.",
        ),
        _rule(
            "GpuThrottled",
            "warning",
            f"{by_gpu}, {names.REASON}) (avg_over_time({throttled}[2m])) > 0.5",
            f"{gpu} is throttled: <{names.REASON}>.",
        ),
        _rule(
            "RestartLoop",
            "critical",
            f"{restarts} >= 3",
            f"Job <{JOB}> has restarted {{{{ $value }}}} times in an hour.",
        ),
        _rule(
            "NonFiniteMetric",
            "critical",
            f"count by ({JOB}, {METRIC_NAME}) ({_grew(v.NONFINITE)}) "
            f"unless on ({JOB}) ({unconfirmed})",
            f"<{METRIC_NAME}> of job <{JOB}> is NaN or infinite on {{{{ $value }}}} ranks.",
        ),
        _rule(
            "Straggler",
            "warning",
            f"{by_rank} ({fresh(v.STRAGGLING)} == 1)",
            f"{who} keeps the others waiting.",
        ),
        _rule(
            "TelemetryDropped",
            "warning",
            f"sum by ({JOB}, {names.SIGNAL}, {names.REASON}) ({_grew(v.DROPPED)})",
            f"Job <{JOB}> is dropping <{names.SIGNAL}>: <{names.REASON}>.",
        ),
    ]
    return {"groups": [{"name": "rankscope", "rules": found}]}
