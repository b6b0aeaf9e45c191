"""The Prometheus alert rules."""

from vocabulary import (
    DROPPED,
    HOST,
    HUNG,
    JOB,
    JOB_ATTEMPT,
    JOB_HUNG,
    METRIC_NAME,
    NONFINITE,
    RANK,
    SILENCE,
    STRAGGLING,
    UP,
    fresh,
)

from rankscope._base import names


def _grew(counter: str) -> str:
    """`increase` alone misses a counter that is born above zero."""
    return f"increase({counter}[10m]) > 0 or ({counter} unless {counter} offset 10m)"


def _rule(name: str, severity: str, expression: str, summary: str) -> dict[str, object]:
    for label in (JOB, RANK, HOST, METRIC_NAME, names.SIGNAL, names.REASON):
        summary = summary.replace(f"<{label}>", f"{{{{ $labels.{label} }}}}")
    return {
        "alert": name,
        "expr": expression,
        "labels": {"severity": severity},
        "annotations": {"summary": summary},
    }


def rules() -> dict[str, object]:
    by_rank, who = f"max by ({JOB}, {RANK}, {HOST})", f"Rank <{RANK}> of job <{JOB}> on <{HOST}>"
    vanished = f"last_over_time({UP}[15m]) == 1 unless last_over_time({UP}[2m])"
    restarts = (
        f"max by ({JOB}) (max_over_time({JOB_ATTEMPT}[1h]))"
        f" - min by ({JOB}) (min_over_time({JOB_ATTEMPT}[1h]))"
    )
    hung = f"{by_rank} ({fresh(HUNG)} == 1) or on ({JOB}) max by ({JOB}) ({fresh(JOB_HUNG)} == 1)"
    found = [
        _rule(
            "RankSilent",
            "critical",
            f"{by_rank} (({vanished}) or {fresh(SILENCE)} > 120)",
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
            "RestartLoop",
            "critical",
            f"{restarts} >= 3",
            f"Job <{JOB}> has restarted {{{{ $value }}}} times in an hour.",
        ),
        _rule(
            "NonFiniteMetric",
            "critical",
            f"count by ({JOB}, {METRIC_NAME}) ({_grew(NONFINITE)})",
            f"<{METRIC_NAME}> of job <{JOB}> is NaN or infinite on {{{{ $value }}}} ranks.",
        ),
        _rule(
            "Straggler",
            "warning",
            f"{by_rank} ({fresh(STRAGGLING)} == 1)",
            f"{who} keeps the others waiting.",
        ),
        _rule(
            "TelemetryDropped",
            "warning",
            f"sum by ({JOB}, {names.SIGNAL}, {names.REASON}) ({_grew(DROPPED)})",
            f"Job <{JOB}> is dropping <{names.SIGNAL}>: <{names.REASON}>.",
        ),
    ]
    return {"groups": [{"name": "rankscope", "rules": found}]}
