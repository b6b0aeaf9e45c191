"""Delivering one signal's requests: when to retry, when to split, and when to give up."""

import random
import time

from rankscope._base.errors import count_dropped, warn_once
from rankscope._base.masking.masker import Masker
from rankscope._base.records import Encoded
from rankscope._export.otlp.messages import halve
from rankscope._export.otlp.targets import Target
from rankscope._export.otlp.transport import Outcome, Transport

_FIRST_BACKOFF_S = 0.25
_MAX_BACKOFF_S = 30.0
_MAX_RETRY_AFTER_S = 3600.0
# Warn only after this many failures, so that a collector's restart goes unmentioned.
_QUIET_FAILURES = 3


def connect(target: Target) -> Transport:
    if target.protocol == "grpc":
        from rankscope._export.otlp.over_grpc import GrpcTransport

        return GrpcTransport(target)
    from rankscope._export.otlp.over_http import HttpTransport

    return HttpTransport(target)


class PendingRequest:
    """A request to deliver. If it has to be split, it remembers which pieces have arrived."""

    def __init__(self, payload: bytes, count: int) -> None:
        self.pieces = [Encoded(payload, count)]

    @property
    def remaining(self) -> int:
        return sum(piece.items for piece in self.pieces)


class Sender:
    def __init__(self, target: Target) -> None:
        self.locked_out = False
        self.problem = ""
        self._signal = target.signal
        self._where = Masker().mask(target.endpoint.removesuffix(f"/v1/{target.signal}"))
        self._transport = connect(target)
        # Drawing from the global generator would change a seeded job's results.
        self._jitter = random.Random()
        self._failures = 0
        self._backoff_ends = self._retry_after_ends = 0.0

    def pause(self) -> float:
        """Return the seconds until the next try is due."""
        return max(self._backoff_ends, self._retry_after_ends, now := time.monotonic()) - now

    def hurry(self) -> None:
        """Cancel our own back-off. A delay that the server asked for still applies."""
        self._failures = min(self._failures, 1)
        self._backoff_ends = 0.0

    def deliver(self, request: PendingRequest) -> bool:
        """Try once. Return True if the request was accepted, or refused for good and counted."""
        while request.pieces:
            piece = request.pieces[0]
            reply = self._transport.send(piece.payload)
            self.locked_out = reply.outcome is Outcome.LOCKED_OUT
            if self.locked_out or reply.outcome is Outcome.LATER:
                self._back_off(reply.detail, reply.retry_after)
                return False
            self._failures, self.problem = 0, ""
            if reply.outcome is Outcome.TOO_LARGE and piece.items > 1:
                request.pieces[:1] = halve(self._signal, piece)
                continue
            del request.pieces[0]
            if lost := reply.rejected if reply.outcome is Outcome.ACCEPTED else piece.items:
                count_dropped(self._signal, "refused", min(max(lost, 0), piece.items))
                warn_once(
                    f"{self._where} refused some {self._signal}: {reply.detail}",
                    key=("refused", self._signal),
                )
        return True

    def _back_off(self, detail: str, retry_after: float | None) -> None:
        self._failures += 1
        self.problem = f"cannot send to {self._where}: {detail}"
        if self.locked_out or self._failures > _QUIET_FAILURES:
            warn_once(f"{self.problem} (try `rankscope doctor`)", key=("unreachable", self._where))
        now = time.monotonic()
        backoff = min(_FIRST_BACKOFF_S * 2 ** min(self._failures - 1, 16), _MAX_BACKOFF_S)
        self._backoff_ends = now + backoff * self._jitter.uniform(0.5, 1.0)
        if retry_after is not None:
            self._retry_after_ends = now + min(retry_after, _MAX_RETRY_AFTER_S)

    def close(self) -> None:
        self._transport.close()
