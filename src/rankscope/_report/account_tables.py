"""The tables about the whole job: what its time was lost to, its trials and its roles."""

from rankscope._base.text import plural, rank_list, seconds
from rankscope._report.report import Report
from rankscope._report.tables import Table

_MAX_TRIALS = 20
_LEAST_SHARE = 0.005


def _costs(report: Report) -> Table:
    """Left out for a job of one attempt, whose line of goodput says as much."""
    found = [each for each in report.costs if each.lost_s >= _LEAST_SHARE * report.duration_s]
    has_gpus = any(each.gpu_hours for each in found)
    rows = [
        [
            each.cause.replace("_", " "),
            f"{each.times:,}" if each.times else "",
            seconds(each.lost_s),
            f"{hours:,.0f}" if hours >= 100 else f"{hours:.3g}",
        ]
        for each in (found if len(report.attempts) > 1 or has_gpus else ())
        for hours in [each.gpu_hours if has_gpus else each.rank_hours]
    ]
    columns = ("cause", ">times", ">lost", ">GPU hours" if has_gpus else ">rank hours")
    return Table("Time lost, by cause", columns, rows)


def _trials(report: Report) -> Table:
    rows = []
    for each in report.trials[-_MAX_TRIALS:]:
        own = (f for f in report.findings if f.attempt == each.attempt and not f.was_replaced)
        kinds = dict.fromkeys(f.kind.replace("_", " ") for f in own if (f.trial or 0) == each.trial)
        began = seconds(max(each.started_at - report.started_at, 0))
        rows.append(
            [str(each.attempt), str(each.trial), began, f"{each.steps:,}", ", ".join(kinds)]
        )
    columns = (">attempt", ">trial", ">began after", ">steps", "findings")
    return Table("Trials", columns, rows, len(report.trials) - len(rows))


def _roles(report: Report) -> Table:
    rows = [
        [
            each.role,
            rank_list(each.ranks),
            "" if each.busy_share is None else f"{each.busy_share:.0%}",
            seconds(each.waited_for_s) if each.waited_for_s else "",
        ]
        for each in report.roles
    ]
    return Table("Roles", ("role", "ranks", ">busy", ">others waited for it"), rows)


def tables(report: Report) -> list[Table]:
    return [_costs(report), _trials(report), _roles(report)]


def advice(report: Report) -> list[str]:
    if not (found := report.checkpoint_advice):
        return []
    return [
        f"Save a checkpoint about every {seconds(found.best_every_s)} of training "
        f"({plural(found.best_every_steps, 'step')}); the job has averaged "
        f"{seconds(found.saves_every_s)}. A save takes {seconds(found.save_s)}, and it was "
        f"interrupted every {seconds(found.between_interruptions_s)}"
        f" ({plural(found.interruptions, 'time')} so far)."
    ]
