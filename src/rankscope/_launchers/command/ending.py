"""When an attempt is over, and which ranks were stopped, told from their exits alone."""

import signal
from collections.abc import Sequence
from typing import NamedTuple

from rankscope._launchers.command.roster import Claim

_ASKED_TO_STOP = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP, -signal.SIGQUIT)
# A signal to the command explains the ends that come within this, or just before we hear of it.
_SIGNAL_HOLDS_S, _SIGNAL_LAG_S = 600.0, 0.5
# After a failure, a rank that makes no progress for this long is waiting in vain. A launcher under
# the command stops it first, and other tasks' launchers are waiting for our account.
_IDLE_S, _IDLE_UNDER_LAUNCHER_S = 1.0, 10.0
_LATECOMERS_S = 3.0


class Surroundings(NamedTuple):
    signalled_at: float | None = None
    """When the command was last told to stop."""
    command_code: int | None = None
    failing_elsewhere: bool = False
    has_peers: bool = False
    expects_more: bool = False
    """Some of this node's ranks have not spoken up."""
    least_idle_s: float = 0.0
    """Among the ranks that still run."""


class Ending:
    def __init__(self) -> None:
        self.began_at: float | None = None
        """When the first trouble was seen."""
        self._reason: str | None = None
        self._first_out: set[int] = set()
        self._all_out_at: float | None = None

    def is_over(self, claims: Sequence[Claim], around: Surroundings, now: float) -> bool:
        if self.began_at is None:
            self._look_for_trouble(claims, around, now)
        if all(claim.has_ended for claim in claims):
            self._all_out_at = now if self._all_out_at is None else self._all_out_at
            waits = around.expects_more and around.command_code is None
            return not waits or now - self._all_out_at >= _LATECOMERS_S
        self._all_out_at = None
        if self.began_at is None or self.reason(around, now) == "cancelled":
            return (
                self.began_at is not None
                and around.command_code is not None
                and now - self.began_at >= _IDLE_S
            )
        in_group = around.has_peers and all(claim.kind == "joined" for claim in claims)
        if in_group and now - self.began_at >= _IDLE_S:  # Even one that goes on has lost a peer.
            return True
        alone = not around.has_peers and around.command_code is None
        patience = _IDLE_UNDER_LAUNCHER_S if alone else _IDLE_S
        return around.least_idle_s >= patience and now - self.began_at >= patience / 2

    def _look_for_trouble(self, claims: Sequence[Claim], around: Surroundings, now: float) -> None:
        failed = [claim for claim in claims if claim.has_failed]
        if failed or around.failing_elsewhere or around.command_code:
            self.began_at = now
            self._reason = "failed" if failed or around.failing_elsewhere else "error"
            # A launcher can stop the others before we have seen the first one go.
            own = [claim for claim in failed if claim.code not in _ASKED_TO_STOP]
            self._first_out = {c.key for c in own or (() if around.failing_elsewhere else failed)}
            if around.failing_elsewhere and not own:
                self._reason = "elsewhere"

    def reason(self, around: Surroundings, now: float) -> str | None:
        """As `Attempt.end` takes it."""
        if self._reason == "elsewhere":
            return "failed"
        since = now if self.began_at is None else self.began_at
        at = around.signalled_at
        if at is not None and since - _SIGNAL_HOLDS_S <= at <= since + _SIGNAL_LAG_S:
            return "cancelled"
        return self._reason

    def stopped(self, claims: Sequence[Claim]) -> list[int]:
        """Those that were alive at the first trouble, and did not then end by themselves."""
        by_others = (None, -signal.SIGKILL, *_ASKED_TO_STOP)
        later = [claim for claim in claims if claim.key not in self._first_out]
        return [c.key for c in later if c.code in by_others] if self.began_at is not None else []
