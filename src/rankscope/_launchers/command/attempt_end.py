"""Deciding from the ranks' exits when an attempt is over, why, and which ranks were stopped."""

import signal
from collections.abc import Sequence
from typing import NamedTuple

from rankscope._launchers.command.ranks import TrackedProcess

SIGNAL_HOLDS_S = 600.0
"""A failure counts as a cancellation if the command was told to stop at most this long before."""
# A rank can also die of the signal a moment before the parent's message about it arrives.
_SIGNAL_LAG_S = 0.5
_STOP_CODES = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP, -signal.SIGQUIT)
# After a failure, the attempt is over once the remaining ranks have been idle for this long.
_IDLE_S = 1.0
# On a single node the wait is longer, so that a launcher under the command can stop them first.
_IDLE_UNDER_LAUNCHER_S = 10.0
# When all known ranks have ended, those that have not registered yet get this long to do so.
_LATE_RANKS_S = 3.0


class AttemptContext(NamedTuple):
    """The facts, other than the ranks' exits, that bear on the end of an attempt."""

    signalled_at: float | None = None
    """When the command was last told to stop."""
    command_code: int | None = None
    """The command's exit code, once it has exited."""
    failing_elsewhere: bool = False
    has_peers: bool = False
    expects_more: bool = False
    """Some of this node's ranks have not registered yet."""
    least_idle_s: float = 0.0
    """The shortest time without progress among the ranks that still run."""


class EndDetector:
    def __init__(self) -> None:
        self.failed_at: float | None = None
        """When a rank, the command or another node was first seen to fail."""
        self._reason: str | None = None
        self._failed_elsewhere = False
        self._first_to_fail: set[int] = set()
        self._all_ended_at: float | None = None

    def is_over(self, ranks: Sequence[TrackedProcess], context: AttemptContext, now: float) -> bool:
        command_runs = context.command_code is None
        if self.failed_at is None:
            self._look_for_failure(ranks, context, now)
        if all(each.has_ended for each in ranks):
            self._all_ended_at = now if self._all_ended_at is None else self._all_ended_at
            waits = context.expects_more and command_runs
            return not waits or now - self._all_ended_at >= _LATE_RANKS_S
        self._all_ended_at = None
        if self.failed_at is None:
            return False
        waited = now - self.failed_at
        if self.reason(context, now) == "cancelled":  # The ranks may be saving a checkpoint.
            return not command_runs and waited >= _IDLE_S
        if context.has_peers and all(each.has_joined for each in ranks) and waited >= _IDLE_S:
            return True  # The group has lost a rank, even if the ranks here still make progress.
        patience = _IDLE_UNDER_LAUNCHER_S if command_runs and not context.has_peers else _IDLE_S
        return context.least_idle_s >= patience and waited >= patience / 2

    def _look_for_failure(
        self, ranks: Sequence[TrackedProcess], context: AttemptContext, now: float
    ) -> None:
        failed = [each for each in ranks if each.has_failed]
        if failed or context.failing_elsewhere or context.command_code:
            self.failed_at = now
            self._reason = "failed" if failed or context.failing_elsewhere else "error"
            # A launcher may already have stopped the others, so those that it signalled come last.
            by_itself = [each for each in failed if each.code not in _STOP_CODES]
            self._failed_elsewhere = context.failing_elsewhere and not by_itself
            if not self._failed_elsewhere:
                self._first_to_fail = {each.key for each in by_itself or failed}

    def reason(self, context: AttemptContext, now: float) -> str | None:
        """Return `failed`, `cancelled`, `error` if only the command failed, or None for success."""
        at, since = context.signalled_at, now if self.failed_at is None else self.failed_at
        was_signalled = at is not None and since - SIGNAL_HOLDS_S <= at <= since + _SIGNAL_LAG_S
        return "cancelled" if was_signalled and not self._failed_elsewhere else self._reason

    def stopped(self, ranks: Sequence[TrackedProcess]) -> list[int]:
        """Return the keys of the ranks that outlived the first failure, and were then signalled.

        A rank that still runs counts too.
        """
        if self.failed_at is None:
            return []
        later = [each for each in ranks if each.key not in self._first_to_fail]
        return [each.key for each in later if each.code in (None, -signal.SIGKILL, *_STOP_CODES)]
