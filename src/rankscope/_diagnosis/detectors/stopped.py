"""The job was ended from outside, by a signal to its launcher or by the scheduler."""

import signal

from rankscope._diagnosis.exits import signal_name
from rankscope._model.evidence import Evidence, Stop, StopReason
from rankscope._model.finding import Failure, Finding

_REASONS: dict[StopReason | None, tuple[str, str]] = {
    "time_limit": (
        "it reached the scheduler's time limit",
        "Ask for more time, or save checkpoints and resume. If it was idle by then, it had hung.",
    ),
    "preemption": ("it was preempted", "Resume from the last checkpoint."),
    "requeue": ("the scheduler requeued it", "Check that it resumes from its last checkpoint."),
    "cancelled": ("it was cancelled", "`sacct -j ID -o state%30` says who cancelled it."),
}
_WARNING_SIGNAL = (
    "Schedulers send this before a time limit or a preemption, and torchrun ends on it. To save a "
    "checkpoint first, send that signal to the workers alone, and handle it there."
)
_SIGNALS: dict[int | None, str] = {
    signal.SIGINT: "Someone pressed Ctrl-C, or the parent of `mp.spawn`'s workers has died.",
    signal.SIGHUP: "Its terminal was closed. Use `tmux` or `setsid`, as `nohup` is not enough.",
    signal.SIGUSR1: _WARNING_SIGNAL,
    signal.SIGUSR2: _WARNING_SIGNAL,
}
_OTHERWISE = "No rank is to blame. Ask the scheduler why: a time limit, a preemption or a cancel."


def detect(evidence: Evidence) -> list[Finding]:
    signals = (rank.cancelled_by for rank in evidence.ranks if rank.cancelled_by is not None)
    stop = evidence.stop or next(map(Stop, signals), None)
    if not (evidence.final and stop and "cancelled" in evidence.stop_reasons):
        return []
    return [finding_of(stop)]


def finding_of(stop: Stop) -> Finding:
    by_signal = f" by {signal_name(-stop.signal)}" if stop.signal else ""
    reason, advice = _REASONS.get(stop.reason) or ("", _SIGNALS.get(stop.signal, _OTHERWISE))
    summary = f"the job was stopped from outside{by_signal}{': ' if reason else ''}{reason}"
    return Finding("stopped", "error", summary, advice, certain=True, details=Failure("stopped"))
