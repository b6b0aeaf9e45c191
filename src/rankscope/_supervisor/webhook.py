"""Posting findings to `RANKSCOPE_WEBHOOK_URL`. The URL is a secret, so no message repeats it."""

import json
import re
import urllib.request
from queue import SimpleQueue
from typing import Any
from urllib.error import HTTPError

from rankscope._base.errors import warn_once
from rankscope._base.threads import start_thread

_TIMEOUT_S = 10
_MAX_WAITING = 100
# What Slack and Discord would turn into a mention or a link.
_MARKUP = re.compile(r"(?<=<)(?=[!@#]|\w+:)|(?<=@)(?=everyone|here|channel)")


class Webhook:
    """Each finding is tried once, on a thread of its own."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._waiting: SimpleQueue[bytes | None] = SimpleQueue()
        self._posted = self._tried = 0
        self._is_dead = False
        start_thread("webhook", self._run)

    def post(self, text: str, fields: dict[str, Any]) -> None:
        if self._posted - self._tried >= _MAX_WAITING:
            warn_once("the webhook is too slow, so some findings are not posted")
            return
        self._posted += 1
        self._waiting.put(json.dumps({"text": _MARKUP.sub("\u200b", text), **fields}).encode())

    def is_idle(self) -> bool:
        """One that has failed before is not waited for."""
        return self._tried >= self._posted or self._is_dead

    def close(self) -> None:
        self._waiting.put(None)

    def _run(self) -> None:
        while (body := self._waiting.get()) is not None:
            try:
                request = urllib.request.Request(
                    self._url, body, {"Content-Type": "application/json"}
                )
                urllib.request.urlopen(request, timeout=_TIMEOUT_S).close()
                self._is_dead = False
            except Exception as error:
                self._is_dead = True
                reason = getattr(error, "reason", error)
                said = (
                    f"HTTP {error.code}" if isinstance(error, HTTPError) else type(reason).__name__
                )
                warn_once(f"cannot post a finding to the webhook ({said})", key="webhook")
            self._tried += 1
