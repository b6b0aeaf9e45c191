"""The supervisor of one command, or of one worker that has called `watch()`. It runs as a script.

It has a session of its own, so that it outlives whatever kills the command, and can tell of it.
"""

import json
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from rankscope._base import names, settings
from rankscope._base.errors import Guard
from rankscope._base.job import identity
from rankscope._base.masking import secrets
from rankscope._base.system.threads import Deadline, start_thread
from rankscope._launchers.command.observer import Observer
from rankscope._launchers.command.plan import DIED_OF_SIGTERM, Plan
from rankscope._supervisor.job import Job
from rankscope._supervisor.output.pipes import CONSOLES, Pipe
from rankscope._supervisor.output.streams import Streams
from rankscope._supervisor.workers.status_server import Notice, StatusServer, answer
from rankscope._telemetry import runtime

_PAUSE_S, _SHORT_PAUSE_S = 0.25, 0.02
# Lines wait this long for the id on which the tasks are agreeing.
_JOB_ID_S = 30.0
# Ranks that outlive the command are watched on, and its parent is not kept waiting for them.
_ORPHANS_S = 3.0

News = Notice | dict[str, int] | None


class Supervision:
    def __init__(self, plan: Plan, link: socket.socket, listener: socket.socket) -> None:
        self._plan, self._link = plan, link
        self._news: SimpleQueue[News] = SimpleQueue()
        self._server = StatusServer(self._add_patterns, listener, on_news=self._news.put)
        self._streams = Streams(self._server, None)
        self._command_ended_at: float | None = None

    def _add_patterns(self, patterns: Any) -> None:
        if pipeline := runtime.started():
            pipeline.masker.add_patterns(patterns)

    def relay(self, pipes: dict[str, Pipe]) -> None:
        source = self._server.inbox(self._plan.pid).output
        if pipes:
            self._streams.relay({(source, name): pipe for name, pipe in pipes.items()})
        try:
            self._link.send(b"ready")
        except OSError:
            if self._plan.is_watch:  # It has stopped waiting, and will tell us nothing.
                sys.exit()

    def _open_job(self) -> Job | None:
        plan = self._plan
        identity.become("agent")
        secrets.learn(secrets.in_arguments(plan.command))
        pipeline = runtime.apply(settings.Options(directory=plan.journal, handle_signals=False))
        if pipeline is None:
            return None
        known = {names.JOB_ID: plan.job_id}
        if not identity.service_named_in_environment():
            known[names.SERVICE_NAME] = plan.service_name
        pipeline.describe_process(known)
        shown = plan.report_on if os.path.isdir(plan.journal) else ""
        return Job.on(pipeline, plan.command, plan.journal, shown)

    def _hear_workers(self) -> None:
        while True:
            self._server.wait(1.0)
            self._server.poll()

    def _hear_parent(self) -> None:
        with suppress(OSError):
            while message := self._link.recv(256):
                self._news.put(json.loads(message))
        if not self._plan.is_watch:  # Killed, and the command with it, unless that had ended.
            self._news.put({"exit": -signal.SIGKILL})

    def run(self) -> None:
        if (job := self._open_job()) is None:
            return
        plan, began = self._plan, time.monotonic()
        observer = Observer(plan, job, self._server, self._streams, settings.hang_timeout())
        first = {"kind": "first", "place": plan.place}
        command = observer.members.claim(plan.pid, plan.pid, first, set())
        self._command = observer.members.processes[plan.pid]
        start_thread("workers", self._hear_workers)
        start_thread("parent", self._hear_parent)
        pause = 0.0
        while not observer.is_done:
            with Guard("watching the command"):
                replies = self._take_news(observer, pause)
                now = time.monotonic()
                is_awaiting = observer.members.look(now)
                is_followed = plan.pid in observer.members.claims and not command.has_ended
                if plan.is_watch and not is_followed:  # It has ended, or its attempt has.
                    self._note_command_exit(observer, 1 if command.code is None else command.code)
                pause = _SHORT_PAUSE_S if is_awaiting or not observer.knows_job_id else _PAUSE_S
                try:
                    observer.step(now)
                finally:
                    for reply in replies:
                        reply()
                if observer.knows_job_id or now - began > _JOB_ID_S:
                    self._streams.exporter = job.exporter
                if self._command_ended_at and now - self._command_ended_at > _ORPHANS_S:
                    self._tell_parent(b"leave")
        shown = self._streams.finish()
        Deadline(2.0, lambda: self._streams.progress).wait(shown)
        with Guard("recording the end of the job"):
            observer.finish(time.monotonic())
        Deadline(float("inf")).wait(shown)
        self._server.close()

    def _tell_parent(self, word: bytes) -> None:
        with suppress(OSError):
            self._link.send(word, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def _note_command_exit(self, observer: Observer, code: int) -> None:
        if observer.command_code is not None:
            return
        if self._command.true_exit_code(code) != code:
            code = -signal.SIGTERM
            self._tell_parent(DIED_OF_SIGTERM)
        observer.command_code, self._command_ended_at = code, time.monotonic()
        observer.members.note_exit(self._plan.pid, code)

    def _take_news(self, observer: Observer, pause: float) -> list[Any]:
        """Returns the replies, to be sent once the observer has taken its step."""
        batch: list[News] = []
        with suppress(Empty):
            batch.append(self._news.get(timeout=pause))
            self._server.poll()
            while True:
                batch.append(self._news.get_nowait())
        replies = []
        for news in sorted(batch, key=lambda each: not isinstance(each, Notice)):
            if isinstance(news, Notice):
                replies.append(self._take_notice(observer, news))
            elif news and "signal" in news:
                observer.note_signal(news["signal"], self._plan.pid)
            elif news:
                self._note_command_exit(observer, news["exit"])
        return replies

    def _take_notice(self, observer: Observer, notice: Notice) -> Any:
        message, key = notice.message, notice.message["key"]
        kind, reply = message["notice"], {}
        passed: dict[int, int] = {}
        pipes: list[Pipe] = []
        inodes = dict(zip(CONSOLES.values(), map(tuple, message.get("streams", ())), strict=False))
        if kind == "claim":
            claim = observer.members.claim(key, notice.pid, message, observer.in_use)
            source = observer.members.inbox(claim).output
            for number, inode in inodes.items():
                if pipe := self._streams.add_beside(inode, source):
                    passed[number] = pipe.writer
                    pipes.append(pipe)
        elif kind == "exit":
            observer.members.note_exit(key, message["code"])
        elif kind == "formed":
            reply = observer.note_formed(key, message["store"][0])
        elif kind == "leader":
            observer.note_leader(message["found"])
        elif kind == "agent":  # It gets the console back, so that no line is exported twice.
            reply = {"job_id": observer.hand_over(key)}
            passed = {
                n: c for n, inode in inodes.items() if (c := self._streams.console_behind(inode))
            }
            Deadline(1.0).wait(self._streams.sync())

        def send() -> None:
            with notice.line as line:
                answer(
                    line,
                    reply | observer.news_for(key) | {"streams": list(passed)},
                    list(passed.values()),
                )
            for each in pipes:
                each.close_writer()

        return send


def main(descriptor: int) -> socket.socket:
    with open(descriptor) as file:
        file.seek(0)
        fields, link, listener, ends = json.load(file)
    plan, link = Plan(*fields), socket.socket(fileno=link)
    if plan.is_watch and os.fork():  # A child would be in the way of `os.wait`, and Ray kills them.
        os._exit(0)
    supervision = Supervision(plan, link, socket.socket(fileno=listener))
    supervision.relay({name: Pipe(CONSOLES[name], pair) for name, pair in ends.items()})
    supervision.run()
    return link


if __name__ == "__main__":
    parents_link = main(
        int(sys.argv[1])
    )  # It stays open through the last flush, as the parent waits.
