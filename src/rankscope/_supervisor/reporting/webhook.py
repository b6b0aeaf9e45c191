"""Posting findings to `RANKSCOPE_WEBHOOK_URL`. The URL is a secret, so no message repeats it."""

import json
import os
import re
import socket
import subprocess
import threading
from contextlib import suppress
from typing import Any

from rankscope._base.errors import Guard, warn_once
from rankscope._base.system.helpers import start_helper
from rankscope._base.system.threads import start_thread

_SENDER = os.path.join(os.path.dirname(__file__), "webhook_sender.py")
_HAND_OVER_S = 2.0
# What Slack and Discord would turn into a mention or a link.
_MARKUP = re.compile(r"(?<=<)(?=[!@#]|\w+:)|(?<=@)(?=everyone|here|channel)")


class Webhook:
    """Hands findings to a sender process, which can go on retrying after the job has exited."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._link: socket.socket | None = None
        self._waiting = 0
        self._is_failing = False
        self._lock = threading.RLock()

    def start(self) -> None:
        """Call this early, since a job that is out of memory may be unable to start a process."""
        with Guard("starting to post to the webhook"), self._lock:
            if self._link is None:
                link, theirs = socket.socketpair()
                with theirs:
                    arguments = ["-I", "-S", _SENDER, str(theirs.fileno())]
                    sender = start_helper(arguments, [theirs.fileno()])
                link.settimeout(_HAND_OVER_S)
                link.sendall(f"{json.dumps(self._url)}\n".encode(), socket.MSG_NOSIGNAL)
                self._link = link
                start_thread("webhook", lambda: self._listen(link, sender))

    def post(self, text: str, fields: dict[str, Any]) -> None:
        body = json.dumps({"text": _MARKUP.sub("\u200b", text), **fields})
        self.start()
        with Guard("posting a finding to the webhook"), self._lock:
            if self._link:
                self._link.sendall(f"{body}\n".encode(), socket.MSG_NOSIGNAL)
                self._waiting += 1

    def is_idle(self) -> bool:
        """Return whether to stop waiting: everything is posted, or the webhook is down."""
        return self._waiting <= 0 or self._is_failing

    def close(self) -> None:
        """Tell the sender to exit once it has nothing left to post."""
        with suppress(OSError):
            if link := self._link:
                link.shutdown(socket.SHUT_WR)

    def _listen(self, link: socket.socket, sender: "subprocess.Popen[bytes]") -> None:
        unread = b""
        with link, suppress(OSError):
            while data := _receive(link):
                *replies, unread = (unread + data).split(b"\n")
                for reply in replies:
                    self._hear(*json.loads(reply))
        with self._lock:
            if self._waiting > 0:
                warn_once("the webhook's sender was killed, so some findings are not posted")
            self._link, self._waiting = None, 0
        sender.wait()

    def _hear(self, problem: str, will_retry: bool) -> None:
        if problem:
            outlook = "; retrying" if will_retry else ""
            said = f"cannot post a finding to the webhook ({problem}){outlook}"
            warn_once(said, key=("webhook", will_retry))
        with self._lock:
            self._waiting -= not will_retry
            self._is_failing = will_retry


def _receive(link: socket.socket) -> bytes:
    """Block until data arrives. The socket's timeout is meant only for sending."""
    while True:
        with suppress(TimeoutError):
            return link.recv(4096)
