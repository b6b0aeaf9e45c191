"""The job's final status under `rankscope exec`, and which task prints the verdict."""

from rankscope._base.console import say
from rankscope._diagnosis.exits import signal_name
from rankscope._launchers.command.attempt import CommandAttempt, CommandState
from rankscope._launchers.command.attempt_end import SIGNAL_HOLDS_S
from rankscope._model.command_parent import Task
from rankscope._supervisor.job import Job

# How long to wait for the verdict, and how long if no other task has been heard and nothing failed.
_SETTLE_S, _LONE_SETTLE_S = 4.0, 1.0
# On a single node the command usually exits soon after its ranks, and prints the verdict then.
_EARLY_VERDICT_AFTER_S = 10.0
_NO_RANKS = (
    "no rank was seen, so only the command's output was recorded. A rank is a Python, with "
    "rankscope installed, that joins a process group, makes an optimizer or is given RANK."
)


def _prints_verdict(last: CommandAttempt) -> bool:
    """Node 0 prints it. So does a node that failed, and could not get the verdict from node 0."""
    verdict = last.attempt.reporter.verdict
    failed_alone = last.supervisor.judged_here and verdict and verdict.status == "failed"
    return last.place.node_rank == 0 or bool(failed_alone)


def print_verdict_early(job: Job, last: CommandAttempt, now: float) -> bool:
    """Print a failure while the command still runs, since a scheduler may kill us before its end.

    Returns False if it is too early to tell.
    """
    verdict = last.attempt.reporter.verdict
    if not verdict or (last.place.nodes == 1 and now - last.ended_at <= _EARLY_VERDICT_AFTER_S):
        return False
    if verdict.status == "failed" and _prints_verdict(last):
        say(job.exporter.masker.mask_now(f"attempt {last.place.attempt}: {verdict.summary}"))
    return True


def end_job(
    job: Job, task: Task, command: CommandState, last: CommandAttempt | None, now: float
) -> None:
    code, signalled_at = command.exit_code or 0, command.signalled_at
    was_signalled = signalled_at is not None and now - signalled_at < SIGNAL_HOLDS_S
    if was_signalled and not (last and last.end_reason == "failed"):
        status = "cancelled"
    else:
        status = "failed" if code else "succeeded"
    ranks_explain = last is not None and set(last.attempt.endings.values()) != {"finished"}
    how = f"was killed by {signal_name(code)}" if code < 0 else f"exited with code {code}"
    error = f"the command {how}" if status == "failed" and not ranks_explain else ""
    hears_others = last is not None and last.supervisor.job.nodes_heard > 1
    job.end(status, error, _SETTLE_S if hears_others or ranks_explain else _LONE_SETTLE_S)
    job.is_quiet = not (_prints_verdict(last) if last else task.number == 0)
    if last is None and not job.is_quiet:
        say(_NO_RANKS)
    elif last and last.place.nodes > 1 and last.supervisor.judged_here:
        last.warn_about_unseen_ranks()
