"""The decisions of `rankscope exec`, step by step, with no process and no sleep."""

import json
import signal
from collections import defaultdict
from types import SimpleNamespace

import pytest

from rankscope._base.job.launch import Place
from rankscope._launchers.command import plan as plans
from rankscope._launchers.command.controller import CommandController
from rankscope._launchers.command.peers import Peers
from rankscope._launchers.command.process_table import ProcessTable
from rankscope._launchers.command.rendezvous import TaskRendezvous, remove_task_files
from rankscope._model import codec, messages
from rankscope._model.command import (
    GroupFormed,
    JobAssigned,
    LookUpLeader,
    PublishLeader,
    RankAssigned,
    Register,
    Stage,
)
from rankscope._model.command_parent import SupervisorArguments
from rankscope._model.job_key import JobKey
from rankscope._model.messages import Status
from rankscope._model.nodes import JobStatus
from rankscope._model.parts import Parts
from rankscope._model.parts.progress import StepCount
from rankscope._supervisor.workers.status_server import Inbox
from support import loopback

COMMAND = 1
MASTER = "127.0.0.1:29500"


class FakeInbox(Inbox):
    def __init__(self):
        super().__init__()
        self.told = []

    def tell(self, message):
        self.told.append(message)


class FakeServer:
    def __init__(self):
        self.inboxes = defaultdict(FakeInbox)

    def inbox(self, key):
        return self.inboxes[key]

    def forget(self, key):
        self.inboxes.pop(key, None)


class FakeProcess:
    running, zombie_code = True, None

    def is_running(self):
        return self.running

    def exit_code(self):
        return self.zombie_code

    def true_exit_code(self, code):
        return code

    def end_if_sigterm_waits(self, pid, latest):
        pass


class FakeAttempt:
    def __init__(self, place):
        self.place, self.workers, self.endings = place, {}, {}
        self.codes = self.reason = self.stopped = None
        self.idle_s = 0
        self.reporter = SimpleNamespace(verdict=None)
        self.supervisor = SimpleNamespace(
            job=JobStatus(nodes_heard=place.nodes),
            judged_here=False,
            idle_clock=SimpleNamespace(monotonic=float),
        )

    @property
    def ranks(self):
        return {worker.rank: key for key, worker in self.workers.items()}

    def add_worker(self, key, rank, local_rank):
        self.workers[key] = SimpleNamespace(rank=rank, idle_s=lambda now: self.idle_s)

    def remove_worker(self, key):
        del self.workers[key]

    def assignment(self, key):
        return self.workers[key].rank

    def traceparent(self, key):
        return ""

    def watch(self, processes):
        pass

    def begin_teardown(self, stop_signal, alive, reason):
        self.stopped = list(alive)

    def end(self, codes, reason, overran):
        self.codes, self.reason = codes, reason
        self.endings = {key: "finished" if code == 0 else "failed" for key, code in codes.items()}


class FakeJob:
    def __init__(self):
        self.attempts, self.key, self.outcome = [], None, None

    def rename(self, job_id):
        pass

    def start(self, key, is_first):
        self.key = self.key or key

    def begin_attempt(self, place, *rest):
        self.attempts.append(FakeAttempt(place))
        return self.attempts[-1]

    def end(self, status, error, settle_s):
        self.outcome = (status, error)

    def abandon(self):
        self.outcome = "abandoned"


class FakeTask:
    """One `rankscope exec`, whose processes and clock the test moves."""

    def __init__(self, root, place):
        plan = plans.make(["train"], "train", place)
        plan = plan._replace(pid=COMMAND, root=str(root), master=MASTER)
        self.now, self.job, self.server = 100.0, FakeJob(), FakeServer()
        self.attempts = self.job.attempts
        self.table = ProcessTable(self.server, lambda pid: FakeProcess())
        self.peers = Peers(plan, start=TaskRendezvous.step, wait=lambda condition: None)
        self.controller = CommandController(plan, self.job, self.table, self.peers, None, 60)
        self.register(COMMAND, Stage.STARTED, place)

    def register(self, key, stage, place, spawned=None):
        self.controller.register(Register(key, stage, place, spawned), key, self.now)
        self.advance()

    def join(self, key, rank, size):
        self.register(key, Stage.JOINED, Place(rank, None, None, size))

    def train(self, key):
        self.server.inbox(key).latest = Status(key, parts=Parts([StepCount(1)]))
        self.advance()

    def exit(self, key, code):
        if key == COMMAND:
            self.controller.note_command_exit(code)
        else:
            self.table.note_exit(key, code)
        self.advance()

    def advance(self, seconds=0.01):
        self.now += seconds
        if self.peers.rendezvous:
            self.peers.rendezvous.step()
        self.table.find_exits(self.now)
        self.controller.step(self.now)

    def finish(self):
        assert self.controller.is_done
        self.controller.finish(self.now)
        return self.job.outcome


@pytest.fixture
def task(tmp_path):
    return FakeTask(tmp_path, Place())


@pytest.fixture
def two_ranks(task):
    task.join(10, 0, 2)
    task.join(11, 1, 2)
    return task


def scheduled(root, number):
    return FakeTask(root, Place(number, 0, None, 2))


# Which processes are ranks


def test_an_attempt_begins_once_all_ranks_have_joined_and_their_parent_is_no_rank(task):
    task.join(10, 0, 2)
    assert task.attempts == []
    task.join(11, 1, 2)
    assert [attempt.ranks for attempt in task.attempts] == [{0: 10, 1: 11}]
    assert task.server.inbox(11).told == [RankAssigned(1, "")]
    assert task.server.inbox(COMMAND).told == [JobAssigned(task.job.key.job_id, 0)]


def test_a_rank_that_is_late_is_waited_for_and_then_added_to_the_running_attempt(task):
    task.join(10, 0, 2)
    task.advance(29)
    assert task.attempts == []
    task.advance(2)
    assert task.attempts[0].ranks == {0: 10}
    task.join(11, 1, 2)
    assert [attempt.ranks for attempt in task.attempts] == [{0: 10, 1: 11}]


def test_an_optimizer_makes_a_rank_only_once_it_has_stepped(task):
    task.register(COMMAND, Stage.TRAINING, Place(0, 0, 0, 1))
    task.advance(100)
    assert task.attempts == []
    task.train(COMMAND)
    assert task.attempts[0].ranks == {0: COMMAND}


def test_a_script_that_trains_alone_and_then_starts_a_group_has_two_attempts(task):
    task.register(COMMAND, Stage.TRAINING, Place(0, 0, 0, 1))
    task.train(COMMAND)
    task.join(10, 0, 2)
    task.join(11, 1, 2)
    alone, group = task.attempts
    assert (alone.codes, alone.reason) == ({COMMAND: 0}, None)
    assert (group.place.attempt, group.ranks) == (1, {0: 10, 1: 11})


def test_a_command_with_no_ranks_has_no_attempt_and_explains_its_own_failure(task):
    task.exit(COMMAND, 5)
    assert (task.attempts, task.finish()) == ([], ("failed", "the command exited with code 5"))


def test_a_torchrun_agent_gets_the_jobs_id_once_and_reports_the_job_itself(task):
    job_id = task.peers.own_key.job_id
    assert [task.controller.hand_over_to_agent(key) for key in (10, 11)] == [job_id, None]
    task.exit(COMMAND, 0)
    assert task.finish() == "abandoned"


# When an attempt is over


def test_an_attempt_succeeds_when_its_last_rank_exits(two_ranks):
    [attempt] = two_ranks.attempts
    two_ranks.exit(10, 0)
    two_ranks.advance(100)
    assert attempt.codes is None
    two_ranks.exit(11, 0)
    assert (attempt.codes, attempt.reason) == ({10: 0, 11: 0}, None)
    assert not two_ranks.controller.is_done
    two_ranks.exit(COMMAND, 0)
    assert two_ranks.finish() == ("succeeded", "")


def test_after_a_failure_an_attempt_lasts_while_the_other_rank_makes_progress(two_ranks):
    [attempt] = two_ranks.attempts
    two_ranks.exit(11, 1)
    two_ranks.advance(100)
    assert attempt.codes is None
    attempt.idle_s = 10
    two_ranks.advance()
    assert (attempt.codes, attempt.reason, attempt.stopped) == ({10: None, 11: 1}, "failed", [10])


def test_a_retry_by_the_script_is_a_second_attempt(two_ranks):
    two_ranks.exit(11, 1)
    two_ranks.exit(10, -signal.SIGTERM)
    two_ranks.join(20, 0, 2)
    two_ranks.join(21, 1, 2)
    first, second = two_ranks.attempts
    assert (first.reason, first.stopped, second.ranks) == ("failed", [10], {0: 20, 1: 21})


def test_exits_that_follow_a_signal_to_the_command_are_a_cancellation(two_ranks):
    two_ranks.controller.note_signal(signal.SIGTERM, two_ranks.now)
    for key in (10, 11, COMMAND):
        two_ranks.exit(key, -signal.SIGTERM)
    assert (two_ranks.attempts[0].reason, two_ranks.finish()) == ("cancelled", ("cancelled", ""))


def test_an_exit_code_comes_from_the_kernel_or_else_the_parent_or_else_the_last_status(task):
    for key in (10, 11, 12):
        task.join(key, key - 10, 3)
    for key in (10, 11, 12):
        task.table.handles[key].running = False
        task.server.inbox(key).latest = Status(key, exit_status=7)
    task.table.handles[10].zombie_code = 3
    task.advance()
    task.exit(11, 4)
    assert task.attempts[0].codes is None
    task.advance(1)
    assert task.attempts[0].codes == {10: 3, 11: 4, 12: 7}


def test_a_failure_on_another_node_ends_the_attempt_here(tmp_path):
    (leader := scheduled(tmp_path, 0)).join(COMMAND, 0, 2)
    [attempt] = leader.attempts
    attempt.supervisor.job.failing = True
    leader.advance()
    assert attempt.codes is None
    leader.advance(1.5)
    assert (attempt.reason, attempt.stopped) == ("failed", [COMMAND])


# How tasks find each other


def test_tasks_that_share_a_folder_take_the_leaders_id(tmp_path):
    (follower := scheduled(tmp_path, 1)).join(COMMAND, 1, 2)
    assert follower.attempts == []
    (leader := scheduled(tmp_path, 0)).join(COMMAND, 0, 2)
    follower.advance()
    assert follower.job.key == leader.job.key == leader.peers.own_key
    assert [each.attempts[0].place[1:3] for each in (leader, follower)] == [(0, 2), (1, 2)]


def test_a_follower_ignores_the_heartbeat_of_an_earlier_run_and_then_goes_on_alone(tmp_path):
    scheduled(tmp_path, 0)
    (follower := scheduled(tmp_path, 1)).join(COMMAND, 1, 2)
    follower.advance(59)
    assert follower.attempts == []
    follower.advance(2)
    assert follower.job.key == follower.peers.own_key


def test_a_task_that_is_still_preparing_stands_in_for_its_rank_until_that_joins(tmp_path):
    leader, follower = scheduled(tmp_path, 0), scheduled(tmp_path, 1)
    leader.join(COMMAND, 0, 2)
    leader.advance()
    follower.advance()
    assert follower.attempts[0].ranks == {1: COMMAND}
    follower.join(10, 1, 2)
    assert [attempt.ranks for attempt in follower.attempts] == [{1: 10}]


def test_tasks_with_no_shared_folder_meet_through_the_groups_store(tmp_path):
    leader, follower = scheduled(tmp_path / "a", 0), scheduled(tmp_path / "b", 1)
    formed = GroupFormed(COMMAND, loopback())
    leader.join(COMMAND, 0, 2)
    follower.join(COMMAND, 1, 2)
    published = leader.controller.note_group_formed(formed, leader.now)
    assert isinstance(published, PublishLeader)
    assert follower.controller.note_group_formed(formed, follower.now) == LookUpLeader()
    follower.peers.note_leader(messages.for_worker(codec.to_json(published)).address)
    follower.advance()
    assert follower.job.key == leader.job.key
    follower.peers.rendezvous.store.set("key", "text")
    assert leader.peers.rendezvous.store.get(["key"]) == {"key": "text"}


def test_tasks_that_each_make_a_group_of_one_are_separate_jobs(tmp_path):
    tasks = [scheduled(tmp_path, number) for number in (0, 1)]
    for each in tasks:
        each.join(COMMAND, 0, 1)
    assert [each.attempts[0].place.nodes for each in tasks] == [1, 1]
    assert tasks[0].job.key != tasks[1].job.key


def test_a_second_command_in_one_scheduler_step_gets_another_id(tmp_path):
    def run_pair():
        pair = [TaskRendezvous(n == 0, tmp_path, "", JobKey.new(), "5.0") for n in (1, 0)]
        for each in pair * 2:
            each.step()
        [job_id] = {each.key.job_id for each in pair}
        return job_id

    assert run_pair() == "5.0"
    second = run_pair()
    assert second.startswith("5.0-")
    remove_task_files(tmp_path, removed=[], kept=[second])
    assert list(tmp_path.glob(".tasks/*/leader"))
    remove_task_files(tmp_path, removed=[second], kept=[])
    assert list(tmp_path.iterdir()) == []


# The parent's messages


def test_the_supervisor_reads_the_plan_as_the_parent_wrote_it_even_with_bad_bytes():
    plan = plans.make(["python", "caf\udce9.py"], "caf\udce9", Place(1, 0, None, 2))
    given = SupervisorArguments(plan, 3, 4, {"stdout": (5, 6)})
    assert codec.from_json(SupervisorArguments, json.dumps(given)) == given
