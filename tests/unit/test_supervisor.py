"""Supervisors driven step by step, with a passed-in clock, fake workers and no process."""

import signal
from types import SimpleNamespace

import pytest

from rankscope._base import names
from rankscope._base.masking.masker import Masker
from rankscope._base.records import NO_SPAN
from rankscope._model import codec, messages
from rankscope._model.evidence import Rank
from rankscope._model.nodes import Placement
from rankscope._model.parts.collectives import Collectives
from rankscope._model.parts.progress import StepCount
from rankscope._model.parts.stack import Stack
from rankscope._probes.monitor import Monitor
from rankscope._probes.probe import Probe
from rankscope._supervisor.nodes.exchange import NoExchange
from rankscope._supervisor.reporting.timeline import (
    MAX_TRACED_NODES,
    span_quota,
    traces_node,
    traces_workers,
)
from rankscope._supervisor.supervisor import Policy, Supervisor
from rankscope._supervisor.workers.memory import memory_limit, oom_kills
from rankscope._supervisor.workers.status_server import Inbox
from rankscope._supervisor.workers.worker import Teardown, WatchedWorker
from support.simulated import Recorder, sent
from support.tokens import tokens


class Clock:
    now = 100.0

    def monotonic(self):
        return self.now

    time = monotonic


class FakeWorker(Probe):
    """The probes and processes of a worker, behind a real monitor."""

    name, counts = "steps", "training"

    def __init__(self, rank, size, clock):
        self.state, self.steps, self.pid, self.kills, self.details = "training", 0, 1, [], 0
        self.inbox, self.size = Inbox(pid=1), size
        self.inbox.tell = lambda request: self.monitor.request_dump()
        self.watched = WatchedWorker(rank, rank, f"host{rank}", NO_SPAN, self.inbox)
        self.watched.attach(self, clock.now)
        recorder = Probe()
        recorder.name, recorder.read = "collectives", self._collectives
        self.batches, work = 0, Probe()
        work.name, work.counts, work.progress = "work", "work", lambda: self.batches
        self.monitor = Monitor([self, recorder, work], self._send, clock=clock.monotonic)
        self.signals = []

    def _send(self, message):
        self.inbox.statuses.append(sent(message))

    def _collectives(self, moment):
        if not moment.in_detail:
            return Collectives(pending=self.state == "waiting", on_device=True)
        self.details += 1
        recorder = Recorder({"0": list(range(self.size))}).train()
        return (recorder.call(stage="queued") if self.state == "waiting" else recorder).part()

    def progress(self):
        if self.state == "broken":
            raise OSError("Too many open files")
        return self.steps

    def read(self, moment):
        return StepCount(self.steps)

    def advance(self):
        self.steps += self.state in ("training", "broken")
        self.batches += self.state == "evaluating"
        if self.state not in ("frozen", "stopped") and not self.kills:
            self.monitor.report()

    def is_running(self):
        return not self.kills

    def kill(self, pid=None):
        self.kills.append(pid)

    def is_stopped(self, pid):
        return self.state == "stopped"

    def signal_if_caught(self, pid, number):
        self.signals.append(number)

    end_if_sigterm_waits = lambda *_: None  # noqa: E731
    true_exit_code = lambda self, code: code  # noqa: E731
    memory = lambda self: None  # noqa: E731
    native_stack = lambda self, pid: []  # noqa: E731


class Reporter:
    def __init__(self):
        self.began, self.ended, self.gauges, self.verdict = [], [], {}, None

    def finding_began(self, finding, final):
        self.began.append(finding)

    def finding_ended(self, finding, final):
        self.ended.append(finding)

    def gauge(self, name, value, attributes, unit=""):
        self.gauges[(name, *attributes.values())] = value

    def show(self, job):
        self.job = job

    def mask(self, value):
        return value

    def attempt_ended(self, verdict):
        self.verdict = verdict


class Link:
    def __init__(self, store):
        self.store, self.connected = store, True

    def post(self, key, message):
        self.store |= {key: message} if self.connected else {}

    def read(self, keys):
        return {k: self.store[k] for k in keys if self.connected and k in self.store}


def blamed(node):
    culprit = node.said.verdict.culprit
    return culprit.rank, culprit.host, culprit.cause


class Cluster:
    """One rank on each node."""

    def __init__(self, size=3, hang_timeout=60, fails_on_hang=False):
        self.clock, self.nodes, store = Clock(), [], {}
        for rank in range(size):
            worker = FakeWorker(rank, size, self.clock)
            link, reporter = Link(store) if size > 1 else NoExchange(), Reporter()
            policy, place = Policy(hang_timeout, fails_on_hang), Placement(0, rank, size, size)
            supervisor = Supervisor(
                place, [worker.watched], link, reporter, policy, self.clock, bool, tuple
            )
            self.nodes.append(
                SimpleNamespace(
                    worker=worker, link=link, said=reporter, supervisor=supervisor, up=True
                )
            )
        self.said = self.nodes[0].said
        self.run(10)

    def run(self, seconds, *states):
        for node, state in zip(self.nodes, states, strict=False):
            node.worker.state = state
        for _ in range(int(seconds / messages.INTERVAL_S)):
            self.clock.now += messages.INTERVAL_S
            for node in reversed(self.nodes):
                if node.up and not node.supervisor.done:
                    node.worker.advance(), node.supervisor.step()
        return self

    @property
    def dumped(self):
        return [node.worker.details > 0 for node in self.nodes]

    def end(self, index, code, reason):
        node = self.nodes[index]
        now = node.supervisor.idle_clock.monotonic()
        rank, _ = node.worker.watched.conclude(code, Teardown(now), now)
        node.supervisor.end([rank], reason)


def test_a_hang_is_found_at_the_timeout_once_and_every_node_hears_of_it():
    cluster = Cluster().run(59, "waiting", "idle", "waiting")
    assert cluster.said.began == []
    cluster.run(300)
    assert [(f.kind, f.ranks, f.hosts) for f in cluster.said.began] == [("hang", [1], ["host1"])]
    hung = [node.said.gauges[names.WORKER_HUNG, n] for n, node in enumerate(cluster.nodes)]
    assert hung == [0, 1, 0] and not any(node.worker.kills for node in cluster.nodes)


def test_pauses_just_under_the_timeout_never_add_up_to_a_hang():
    cluster = Cluster()
    for _ in range(10):
        cluster.run(58, "idle", "waiting", "waiting").run(1, "training", "training", "training")
    assert cluster.said.began == []
    assert [
        finding.kind for finding in cluster.run(65, "idle", "waiting", "waiting").said.began
    ] == ["hang"]


def test_a_hang_ends_only_when_progress_lasts():
    cluster = Cluster().run(70, "waiting", "idle", "waiting")
    assert cluster.run(2, "training", "training", "training").said.ended == []
    assert len(cluster.run(4).said.ended) == 1 and cluster.said.gauges[(names.JOB_HUNG,)] == 0


def test_a_timeout_of_zero_takes_no_dump_and_raises_no_alarm():
    cluster = Cluster(hang_timeout=0).run(600, "waiting", "idle", "waiting")
    assert cluster.said.began == [] and not any(node.worker.details for node in cluster.nodes)


def test_what_a_node_posts_is_masked_in_every_part():
    cluster, token = Cluster(size=2), tokens()["GitHub"]
    node = cluster.nodes[1]
    masked = Masker().mask_data
    node.said.mask = lambda rank: codec.from_plain(Rank, masked(codec.to_plain(rank)))
    node.worker.watched._fetched.stack = Stack([f"/{token}/a.py:1 in f"])
    cluster.run(5, "waiting", "frozen")
    assert "/***/a.py" in node.link.store["1"] and token not in repr(node.link.store)


@pytest.mark.swallows("the steps probe")
def test_a_probe_that_fails_says_so_is_not_read_as_a_hang_and_recovers():
    cluster = Cluster(size=1).run(300, "broken")
    assert [(f.kind, f.severity) for f in cluster.said.began] == [("not_observed", "info")]
    assert "Too many open files" in cluster.said.began[0].summary
    assert len(cluster.run(10, "training").said.ended) == 1
    assert cluster.run(65, "idle").said.began[-1].kind == "hang"


def test_if_asked_every_node_ends_its_workers_and_the_culprit_stays_on_record():
    cluster = Cluster(fails_on_hang=True).run(70, "waiting", "idle", "waiting")
    assert [node.worker.kills for node in cluster.nodes] == [[None]] * 3
    for index in range(3):
        cluster.end(index, -signal.SIGKILL, "hang")
    for node in cluster.run(3).nodes:
        assert (node.said.verdict.status, blamed(node)) == (
            "failed",
            (1, "host1", "hang"),
        )


def test_a_node_that_vanishes_is_named():
    cluster = Cluster()
    cluster.nodes[2].up = False
    cluster.run(6, "waiting", "waiting")
    for index in (0, 1):
        cluster.nodes[index].worker.watched.output.add(["gloo: Connection closed by peer"])
        cluster.end(index, 1, "failed")
    assert blamed(cluster.run(20)) == (2, "host2", "node_lost")


def test_a_node_that_is_cut_off_raises_its_own_alarm_and_blames_nobody():
    cluster = Cluster()
    cluster.nodes[1].link.connected = False
    [finding] = cluster.run(70, "waiting", "waiting", "waiting").nodes[1].said.began
    assert finding.ranks == [] and "no word from 2 ranks" in finding.summary


@pytest.mark.parametrize("state", ["training", "waiting"])
def test_a_node_that_was_cut_off_ends_its_own_findings_once_it_is_back(state):
    cluster = Cluster()
    node = cluster.nodes[1]
    node.link.connected = False
    [finding] = cluster.run(70, "waiting", "waiting", "waiting").nodes[1].said.began
    node.link.connected = True
    cluster.run(10, state, state, state)
    assert [each.identity for each in node.said.ended] == [finding.identity]
    assert node.said.gauges[(names.JOB_HUNG,)] == (state == "waiting")


def test_a_node_that_goes_silent_with_no_ranks_posted_does_not_stop_the_leader():
    cluster = Cluster()
    node = cluster.nodes[2]
    node.supervisor.remove(node.worker.watched)
    cluster.run(1)
    node.up = False
    [finding] = cluster.run(70, "waiting", "idle").said.began
    assert (finding.kind, finding.ranks) == ("hang", [1])


def test_an_evaluation_that_outlasts_the_timeout_is_no_hang_and_nobody_is_dumped():
    cluster = Cluster(fails_on_hang=True).run(600, "evaluating", "waiting", "waiting")
    assert cluster.said.began == [] and cluster.dumped == [False] * 3
    assert cluster.run(70, "idle").said.began[-1].ranks == [0]


@pytest.mark.parametrize("state", ["idle", "frozen"])
def test_nothing_costly_is_taken_from_a_rank_before_it_has_been_idle_for_the_timeout(state):
    cluster = Cluster().run(58, "waiting", state, "waiting")
    assert not cluster.dumped[1] and cluster.nodes[1].worker.signals == []
    cluster.run(4)
    assert cluster.nodes[1].worker.signals if state == "frozen" else cluster.dumped[1]


def test_a_slow_collective_brings_about_one_dump_and_not_one_in_each_step():
    cluster = Cluster().run(8, *["waiting"] * 3).run(1, *["training"] * 3)
    before = [node.worker.details for node in cluster.nodes]
    for _ in range(5):
        cluster.run(8, *["waiting"] * 3).run(1, *["training"] * 3)
    assert [node.worker.details for node in cluster.nodes] == before


def test_ranks_that_wait_while_the_others_train_on_are_dumped():
    assert Cluster().run(25, "training", "waiting", "waiting").dumped == [False, True, True]


def test_time_in_which_the_supervisors_did_not_run_either_is_not_idle_time():
    cluster = Cluster(fails_on_hang=True).run(1, "idle", "waiting", "waiting")
    cluster.clock.now += 3600
    assert cluster.run(10).said.began == [] and cluster.dumped == [False] * 3
    assert cluster.run(55).said.began[-1].kind == "hang"


def test_a_job_that_is_stopped_without_its_supervisors_goes_on_unharmed():
    cluster = Cluster(fails_on_hang=True).run(600, *["stopped"] * 3)
    cluster.run(3, "frozen", "stopped", "waiting").run(5, "idle", "idle", "waiting")
    assert cluster.said.began == [] and not any(node.worker.kills for node in cluster.nodes)


@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "memory.events")),
        ("0::/outside", ".", ("memory.max", "memory.current", "memory.events")),
        (
            "4:memory:/job",
            "memory/job",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "memory.oom_control"),
        ),
    ],
)
def test_the_limit_and_the_oom_counter_of_either_cgroup_version(
    tmp_path, membership, folder, files
):
    assert oom_kills(tmp_path) is None
    texts = (
        "1000\n",
        "900\n",
        "oom_kill_disable 0\noom_kill 2\n",
        "inactive_file 50\ntotal_inactive_file 50\n",
    )
    paths = [f"sys/fs/cgroup/{folder}/{file}" for file in (*files, "memory.stat")]
    for path, text in (("proc/self/cgroup", membership), *zip(paths, texts, strict=True)):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert (oom_kills(tmp_path), memory_limit(tmp_path)) == (2, (1000, 150))


@pytest.mark.parametrize("nodes", [1, 8, 128, 312, 313, 1250, 12_500])
def test_an_attempts_spans_stay_near_ten_thousand_at_any_size(nodes):
    places = [Placement(0, node, nodes, 8 * nodes) for node in range(nodes)]
    spans = sum(6 * traces_node(p) + 8 * (2 * traces_workers(p) + span_quota(p)) for p in places)
    assert min(nodes, MAX_TRACED_NODES) * 6 <= spans <= 10_000


def test_a_dump_is_asked_for_early_only_if_every_rank_waits():
    assert Cluster().run(15, "waiting", "idle", "waiting").dumped == [False] * 3
    assert Cluster().run(6, *["waiting"] * 3).dumped == [True] * 3
