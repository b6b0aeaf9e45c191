"""Making attempts of the ranks that speak up under one command, and a job of those attempts."""

import math
import signal
import time
from collections.abc import Collection
from typing import Any

from rankscope._base.console import say
from rankscope._base.errors import warn, warn_once
from rankscope._base.job import launch
from rankscope._base.system.threads import Deadline
from rankscope._base.text import plural
from rankscope._diagnosis.exits import signal_name
from rankscope._launchers.command.ending import Ending, Surroundings
from rankscope._launchers.command.meeting import Meeting
from rankscope._launchers.command.members import Members
from rankscope._launchers.command.plan import Plan
from rankscope._launchers.command.roster import Claim, Lineup, line_up, place_node
from rankscope._model.messages import Instructions
from rankscope._model.nodes import Placement
from rankscope._model.parts.progress import StepCount
from rankscope._supervisor.attempt import Attempt
from rankscope._supervisor.job import Job
from rankscope._supervisor.nodes.exchange import NoExchange
from rankscope._supervisor.output.streams import Streams
from rankscope._supervisor.reporting.timeline import JobKey
from rankscope._supervisor.workers.status_server import StatusServer

# How long a task that has to give its account waits to find the leader, and then for the verdict.
_MEETING_S, _SETTLE_S, _LONE_SETTLE_S = 1.5, 4.0, 1.0
_GATHERING_S = 30.0
_UNHEARD_AFTER_S = 10.0
_NO_RANKS = (
    "no rank was seen, so only the command's output was recorded. A rank is a Python, with "
    "rankscope installed, that joins a process group, makes an optimizer or is given RANK."
)
_ADVICE = (
    "Give them one RANKSCOPE_DIR on a shared file system, or pass all their folders to `report`."
)


class Observer:
    def __init__(
        self, plan: Plan, job: Job, server: StatusServer, streams: Streams, hang_timeout: float
    ) -> None:
        self.members = Members(server)
        self.signalled_at: float | None = None
        self.command_code: int | None = None
        self._had_agent = False
        self.meeting: Meeting | None = None
        self.attempt: Attempt | None = None
        """While it runs."""
        self._plan, self._job, self._shared = plan, job, (server, streams)
        self._patience = min(hang_timeout / 2, _GATHERING_S) or _GATHERING_S
        self._key_patience = hang_timeout or math.inf
        self._own_key = JobKey.new(plan.job_id)
        self._ranks: dict[int, Claim] = {}
        self._ending, self._is_guess, self._last_reason = Ending(), False, ""
        self._last: Attempt | None = None
        self._count, self._ended_at, self._has_told = 0, 0.0, True
        self._store_host, self._introduced, self._gave_up = "", False, False
        if plan.task[1] > 1 and (plan.master or launch.launchers_job_id()):
            self._meet(plan.task[0], plan.master)

    def _meet(self, node_rank: int, master: str) -> Meeting:
        if self.meeting is None:
            is_task = self._plan.task[1] > 1
            named = launch.launchers_job_id() if is_task else None
            self.meeting = Meeting(node_rank == 0, self._plan.root, master, self._own_key, named)
        return self.meeting

    @property
    def in_use(self) -> set[int]:
        return {claim.key for claim in self._ranks.values()}

    @property
    def knows_job_id(self) -> bool:
        return self.meeting is None or self.meeting.key is not None

    @property
    def is_done(self) -> bool:
        return self.command_code is not None and self.attempt is None

    def note_signal(self, number: int, key: int) -> None:
        self.signalled_at = time.monotonic()
        status = self._shared[0].inbox(key).latest
        if self.attempt and number == signal.SIGTERM and status and status.sigterm_pipe:
            self._begin_teardown(self.attempt, self.signalled_at, number)  # It is about to die.

    def hand_over(self, key: int) -> str | None:
        """To a torchrun agent. Returns the id for its job, if the lines so far are that job's."""
        if claim := self.members.claims.get(key):
            self.members.forget(claim)
        is_first, self._had_agent = not (self._had_agent or self._count or self.meeting), True
        proposed, self._own_key = self._own_key.job_id, JobKey.new()
        return proposed if is_first else None

    def step(self, now: float) -> None:
        if self.meeting and self.meeting.key:
            self._job.rename(self.meeting.key.job_id)
        claims = list(self.members.claims.values())
        if self.attempt and self._is_superseded(claims):
            self._end(now, {claim.key: claim.code or 0 for claim in self._ranks.values()})
        if self.attempt is None:
            self._begin_if_due(now)
        if self.attempt:
            self._admit(line_up(list(self.members.claims.values()), self._plan.task))
            self._follow(self.attempt, now)
        self._report_unfollowed()
        self._introduce()
        self._tell_verdict(now)

    # The start of an attempt

    def _is_superseded(self, claims: list[Claim]) -> bool:
        """What looked like a rank has gone on to start, or to join, a group of another size."""
        assert self.attempt
        size, is_guess = self.attempt.place.world_size, self._is_guess
        return is_guess and any(c.kind == "joined" and c.place.world_size != size for c in claims)

    def _steps(self, claim: Claim) -> int:
        status = self.members.inbox(claim).latest
        return part.count if status and (part := status.parts.get(StepCount)) else 0

    def _shows_a_job(self, claim: Claim) -> bool:
        status = self.members.inbox(claim).latest
        if claim.is_left_over or (self._had_agent and claim.kind == "first"):
            return False
        if claim.kind == "joined" or self._steps(claim):
            return True
        if self._count:  # What is left of a failed attempt is no new one.
            return False
        if self.command_code is not None or (claim.has_failed and claim.kind != "first"):
            return True
        is_task = self.meeting is not None and self.meeting.ranks_are_tasks
        return is_task or bool(status and status.has_begun and claim.place.rank is not None)

    def _begin_if_due(self, now: float) -> None:
        task = self._plan.task
        lineup = line_up(list(self.members.claims.values()), task)
        claims = list(lineup.ranks.values())
        if not any(map(self._shows_a_job, claims)):
            return
        has_ended = self.command_code is not None or any(claim.has_ended for claim in claims)
        waited = now - max(claim.at for claim in claims)
        if self._plan.is_one_rank and claims[0].kind == "joined":
            task = (min(lineup.ranks), lineup.world_size)
        node = place_node(lineup, task, math.inf if has_ended else now)
        if node is None and not (has_ended or waited >= self._patience):
            return
        node_rank, nodes = node or task
        key = self._own_key
        if nodes > 1:
            meeting = self._meet(node_rank, next((c.master for c in claims if c.master), ""))
            if has_ended or meeting.leads:
                Deadline(_MEETING_S).wait(lambda: meeting.table is not None)
            elif not (meeting.key or self._gave_up or waited >= self._key_patience):
                return
            key = meeting.settle()
            if nodes == lineup.world_size:
                meeting.announce_ranks_are_tasks()
        elif self.meeting:  # The tasks are separate jobs, as in a sweep.
            key, self.meeting = JobKey.new(), None
        self._begin(key, Placement(self._count, node_rank, nodes, lineup.world_size), lineup)

    def _begin(self, key: JobKey, place: Placement, lineup: Lineup) -> None:
        leads = place.node_rank == 0
        self._job.start(key, leads)
        exchange = self.meeting.exchange(place.attempt) if self.meeting else NoExchange()
        self.attempt = self._job.begin_attempt(
            place, sorted(lineup.ranks), exchange, leads, self._shared
        )
        self._count, self._ending = self._count + 1, Ending()
        self._is_guess = all(claim.kind != "joined" for claim in lineup.ranks.values())
        self._admit(lineup)
        for other in self.members.claims.keys() - self.in_use:  # Such as the ranks' parent.
            inbox = self._shared[0].inbox(other)
            inbox.output.attributes = place.attributes()
            inbox.tell(Instructions(job=(key.job_id, place.attempt)))

    def _admit(self, lineup: Lineup) -> None:
        attempt, in_use = self.attempt, self.in_use
        assert attempt
        new = {
            rank: claim
            for rank, claim in sorted(lineup.ranks.items())
            if claim.key not in in_use and (rank not in self._ranks or self._stands_in(rank))
        }
        if not new or lineup.world_size != attempt.place.world_size:
            return
        for rank in new.keys() & self._ranks.keys():
            attempt.remove_worker(self._ranks[rank].key)
        self._ranks |= new
        for rank, claim in new.items():
            local_rank = claim.place.local_rank
            attempt.add_worker(
                claim.key, rank, rank - min(self._ranks) if local_rank is None else local_rank
            )
            self.members.inbox(claim).tell(Instructions(**self.news_for(claim.key)))
        attempt.watch({claim.key: self.members.processes[claim.key] for claim in new.values()})

    def _stands_in(self, rank: int) -> bool:
        holder = self._ranks[rank]
        return holder.kind != "joined" and not self._steps(holder) and self._ending.began_at is None

    def _report_unfollowed(self) -> None:
        """Several trainings side by side all give the same rank, and only one can have it."""
        for claim in list(self.members.claims.values()) if self.attempt else ():
            if claim.key not in self.in_use and claim.has_ended and self._steps(claim):
                ended = "finished" if claim.code == 0 else "failed"
                warn(f"process {claim.key} trained beside the ranks, unwatched, and has {ended}")
                self.members.forget(claim)

    def news_for(self, key: int) -> dict[str, Any]:
        if self.attempt and key in self.attempt.workers:
            return {"variables": self.attempt.variables(key)}
        return {}

    # Tasks that share no folder

    def note_formed(self, key: int, store_host: str) -> dict[str, Any]:
        self._store_host = store_host
        self._gave_up |= not store_host
        if claim := self.members.claims.get(key):
            claim.formed_at = time.monotonic()
            if self.meeting is None and self._plan.task[1] > 1 and claim.place.world_size != 1:
                self._meet(self._plan.task[0], claim.master)
        return self._introduction()

    def _introduction(self) -> dict[str, Any]:
        meeting = self.meeting
        if self._introduced or not (meeting and self._store_host):
            return {}
        self._introduced = True
        if meeting.leads:
            Deadline(_MEETING_S).wait(lambda: meeting.key is not None)
            return {"publish": meeting.invitation(self._store_host)}
        return {} if meeting.table else {"look_up": True}

    def _introduce(self) -> None:
        formed = (c for c in self.members.claims.values() if c.formed_at and not c.has_ended)
        if (claim := next(formed, None)) and (message := self._introduction()):
            self.members.inbox(claim).tell(Instructions(**message))

    def note_leader(self, invitation: str | None) -> None:
        if self.meeting and invitation:
            self.meeting.accept(invitation, self._store_host)
        self._gave_up = True

    def _say_what_is_unseen(self, attempt: Attempt) -> None:
        place, supervisor = attempt.place, attempt.supervisor
        assert supervisor
        if place.nodes == 1 and (unseen := place.world_size - len(self._ranks)):
            problem = (
                f"{plural(unseen, 'rank')} of {place.world_size} did not start under this command"
            )
            warn_once(f"{problem}, and cannot be seen from here", "unseen")
        elif self.meeting and self.meeting.table is None:
            warn_once(f"cannot hear the job's other tasks, so this one sees only itself. {_ADVICE}")
        elif place.node_rank == 0 and (unheard := place.nodes - supervisor.job.nodes_heard) > 0:
            problem = f"cannot hear {unheard} of the job's {place.nodes} tasks, or see their ranks"
            warn_once(f"{problem}. {_ADVICE}", "unheard")

    # The end of an attempt

    def _surroundings(self, attempt: Attempt) -> Surroundings:
        place, supervisor = attempt.place, attempt.supervisor
        assert supervisor
        running = [attempt.workers[c.key] for c in self._ranks.values() if not c.has_ended]
        # Tasks that train in no group may be the trials of a sweep, which fail one by one.
        is_apart = all(c.kind != "joined" and self._steps(c) for c in self._ranks.values())
        return Surroundings(
            self.signalled_at,
            self.command_code,
            supervisor.job.failing and not is_apart and self._ending.began_at is None,
            place.nodes > 1,
            len(self._ranks) < place.world_size // place.nodes,
            min(
                (worker.idle_s(supervisor.idle_clock.monotonic()) for worker in running),
                default=0.0,
            ),
        )

    def _begin_teardown(
        self, attempt: Attempt, now: float, stop_signal: int = 0, alive: Collection[int] = ()
    ) -> None:
        """Every task, this one too, ends its attempt on hearing of a failure."""
        reason = self._ending.reason(self._surroundings(attempt), now)
        attempt.begin_teardown(stop_signal, alive, "failed" if reason == "error" else reason)

    def _follow(self, attempt: Attempt, now: float) -> None:
        claims, was_troubled = list(self._ranks.values()), self._ending.began_at is not None
        formed = [claim.formed_at for claim in claims if claim.formed_at]
        if formed and now - min(formed) > _UNHEARD_AFTER_S + 3 * attempt.place.nodes / 100:
            self._say_what_is_unseen(attempt)
        is_over = self._ending.is_over(claims, self._surroundings(attempt), now)
        if self._ending.began_at is not None and not was_troubled:
            self._begin_teardown(attempt, now)
        if is_over:
            self._end(now, {claim.key: claim.code for claim in claims})

    def _end(self, now: float, codes: dict[int, int | None]) -> None:
        attempt, claims = self.attempt, list(self._ranks.values())
        assert attempt
        if meeting := self.meeting:
            Deadline(_MEETING_S).wait(lambda: meeting.table is not None)
        reason = self._ending.reason(self._surroundings(attempt), now)
        self._begin_teardown(attempt, now, alive=self._ending.stopped(claims))
        attempt.end(codes, reason, overran=True)
        for claim in claims:
            if claim.has_ended or reason:
                self.members.forget(claim)
        for claim in self.members.claims.values():
            claim.is_left_over = claim.kind != "joined"
        self.attempt, self._last, self._ranks = None, attempt, {}
        self._ended_at, self._has_told, self._last_reason = now, False, reason or ""

    def _is_spokesman(self) -> bool:
        last = self._last
        if last is None or last.supervisor is None:
            return self._plan.task[0] == 0
        verdict = last.reporter.verdict
        failed_alone = last.supervisor.judged_here and verdict and verdict.status == "failed"
        return last.place.node_rank == 0 or bool(failed_alone)

    def _tell_verdict(self, now: float) -> None:
        """The command runs on, and a scheduler may kill us before it ends."""
        last = self._last
        if self._has_told or not last or not (verdict := last.reporter.verdict) or self.is_done:
            return
        if last.place.nodes > 1 or now - self._ended_at > _UNHEARD_AFTER_S:
            self._has_told = True
            if verdict.status == "failed" and self._is_spokesman():
                say(
                    self._job.exporter.masker.mask_now(
                        f"attempt {last.place.attempt}: {verdict.summary}"
                    )
                )

    def finish(self, now: float) -> None:
        job, code, last = self._job, self.command_code, self._last
        if self._had_agent and last is None:
            job.abandon()
            return
        how = (
            f"was killed by {signal_name(code)}"
            if code and code < 0
            else f"exited with code {code}"
        )
        is_explained = last is not None and set(last.endings.values()) != {"finished"}
        was_signalled = self.signalled_at is not None and now - self.signalled_at < 600
        status = (
            "cancelled"
            if was_signalled and self._last_reason != "failed"
            else "failed"
            if code
            else "succeeded"
        )
        error = f"the command {how}" if status == "failed" and not is_explained else ""
        job.start(self.meeting.settle() if self.meeting else self._own_key, self._plan.task[0] == 0)
        hears = last and last.supervisor and last.supervisor.job.nodes_heard > 1
        job.end(status, error, _SETTLE_S if hears or is_explained else _LONE_SETTLE_S)
        job.is_quiet = not self._is_spokesman()
        if last is None and not job.is_quiet:
            say(_NO_RANKS)
        elif last and last.place.nodes > 1 and last.supervisor and last.supervisor.judged_here:
            self._ranks = {}
            self._say_what_is_unseen(last)
