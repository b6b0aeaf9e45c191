"""Posts findings to the webhook in their order, and retries. It is run as a script.

It reads lines of JSON from a socket: first the URL, which must not show in `ps`, then each body.
After each try it writes back what went wrong, if anything, and whether it will try again.
"""

import json
import socket
import sys
import threading
import time
import urllib.request
from contextlib import suppress
from http.client import InvalidURL
from queue import SimpleQueue
from typing import NamedTuple
from urllib.error import HTTPError

_TIMEOUT_S = 10.0
_RETRY_FOR_S = 300.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 15.0
_TEMPORARY_STATUSES = (408, 425, 429)


class PostFailure(NamedTuple):
    problem: str
    is_temporary: bool
    retry_after_s: float = 0.0


def _try(url: str, body: bytes) -> PostFailure | None:
    try:
        request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
        urllib.request.urlopen(request, timeout=_TIMEOUT_S).close()
    except HTTPError as error:
        asked = error.headers.get("Retry-After", "")
        is_temporary = error.code >= 500 or error.code in _TEMPORARY_STATUSES
        return PostFailure(
            f"HTTP {error.code}", is_temporary, float(asked) if asked.isdecimal() else 0.0
        )
    except Exception as error:
        reason = getattr(error, "reason", error)
        return PostFailure(
            type(reason).__name__, not isinstance(reason, ValueError | InvalidURL | str)
        )
    return None


def _deliver(url: str, body: bytes, give_up_at: float, link: socket.socket) -> None:
    pause = _FIRST_PAUSE_S
    while True:
        failure, left = _try(url, body), give_up_at - time.monotonic()
        will_retry = bool(failure and failure.is_temporary and left > 0)
        with suppress(OSError):  # The supervisor may have ended.
            reply = json.dumps([failure.problem if failure else "", will_retry])
            link.send(f"{reply}\n".encode(), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        if not (failure and will_retry):
            return
        time.sleep(min(max(pause, failure.retry_after_s), left))
        pause = min(2 * pause, _LONGEST_PAUSE_S)


def main(link: socket.socket) -> None:
    link.setblocking(True)
    lines = link.makefile("rb")
    url = json.loads(lines.readline())
    waiting: SimpleQueue[tuple[bytes, float] | None] = SimpleQueue()

    def receive() -> None:
        with suppress(OSError):
            for line in lines:
                waiting.put((line.rstrip(), time.monotonic() + _RETRY_FOR_S))
        waiting.put(None)

    threading.Thread(target=receive).start()
    while post := waiting.get():
        _deliver(url, *post, link)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
