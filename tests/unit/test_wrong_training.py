"""The detectors for a job that trains wrongly, on simulated ranks."""

import pytest

from rankscope._diagnosis.verdict import diagnose
from rankscope._model.codec import replace
from rankscope._model.parts.data import DataSample, DataSamples
from rankscope._model.parts.replicas import PeerGroup
from rankscope._model.parts.spikes import Spike, Spikes
from support.replicas import checks, environment, replica
from support.simulated import evidence, sent

ALL = range(16)


def job(size=3, **odd):
    """Healthy ranks, with those given as `rank1=...` in their places."""
    return [sent(odd.get(f"rank{number}") or replica(number, size)) for number in range(size)]


def found(ranks, **known):
    return diagnose(evidence(ranks, **known))


def test_healthy_replicas_give_no_finding():
    assert found(job(24)) == found(job(24), final=True) == []


def test_one_parameter_on_one_rank_is_named_with_its_steps():
    [finding] = found(job(rank2=replica(2, 3, found=checks(100))))
    assert finding.summary == (
        "rank 2 on host node0 differs from the other replicas in `layers.3.weight`, "
        "since a step from 96 to 127"
    )
    assert (finding.ranks, finding.certain, finding.category) == ([2], True, "hardware")
    assert (finding.severity, finding.step) == ("warning", 96)


def test_of_two_replicas_neither_is_blamed():
    [finding] = found(job(2, rank1=replica(1, 2, found=checks(100))))
    assert (finding.ranks, finding.certain, finding.category) == ([], False, "unknown")


def test_the_odd_one_is_not_named_until_every_replica_has_been_heard():
    heard = job(5, rank2=replica(2, 5, found=checks(100)))[:3]
    assert found(heard, world_size=5) == []
    [finding] = found(heard, world_size=5, final=True)
    assert finding.ranks == []


def test_ranks_that_check_at_different_rates_are_compared_where_they_meet():
    [finding] = found(job(rank1=replica(1, 3, found=checks(40, every=16))))
    assert finding.ranks == [1] and finding.summary.endswith("after 64 steps")


def test_a_finding_outlasts_the_checks_that_it_rests_on():
    earlier = found(job(rank2=replica(2, 3, found=checks(100))))
    assert found(job(), open_findings=earlier, final=True) == earlier


@pytest.mark.parametrize(
    "odd",
    [
        replica(1, 3, found=checks(100, until=150)),
        replica(1, 3, found=[c._replace(collectives=0) for c in checks(100)]),
        replica(1, 3, found=checks(100), group=PeerGroup(2, 3)),
        replica(1, 3, found=checks(100), model=1),
        replace(replica(1, 3, found=checks(100)), role="critic"),
    ],
    ids=["equal again", "at another point", "another group", "another model", "another role"],
)
def test_what_is_not_comparable_is_not_compared(odd):
    assert found(job(rank1=odd), final=True) == []


def test_two_worlds_with_the_same_ranks_are_not_compared():
    assert found([replica(n, 2, found=checks(0, by=n // 2)) for n in range(4)], final=True) == []


@pytest.mark.parametrize(("differs_from", "causes"), [(0, []), (1, ["outside"])])
def test_a_parameter_outside_the_wrapper_counts_only_if_it_began_equal(differs_from, causes):
    ranks = [replica(n, 2, found=checks(differs_from, by=n), coverage="outside") for n in (0, 1)]
    assert [each.details.cause for each in found(ranks)] == causes


def unsynced(**state):
    state = {"unsynced_by": "no_sync", "unsynced_s": 11.0} | state
    return [replica(n, 2, found=checks(1, places=ALL, by=n), **state) for n in (0, 1)]


def test_local_sgd_is_given_time_to_average_and_clears_the_finding_when_it_does():
    assert found(unsynced(unsynced_s=3.0)) == found(unsynced(is_rewritten=True)) == []
    [finding] = found(unsynced())
    assert "since step 0: a step's last forward pass ran under `no_sync()`" in finding.summary
    assert found(unsynced(is_rewritten=True), open_findings=[finding]) == []


def test_unequal_learning_rates_are_given_as_the_cause():
    [finding] = found(job(rank0=replica(0, 3, found=checks(100, places=ALL, rates=(0.1,)))))
    assert finding.ranks == [0] and finding.summary.endswith("rates differ (0.01 and 0.1)")


def reading(hashes):
    group = PeerGroup(1, len(hashes))
    parts = (DataSamples(group, [DataSample(0, *each)]) for each in hashes)
    return [replica(number, len(hashes), part) for number, part in enumerate(parts)]


@pytest.mark.parametrize(
    ("hashes", "certain"),
    [
        ([(1, 1, 1), (1, 1, 1)], [True]),
        ([(1, 0, 0), (1, 0, 0)], [False]),
        ([(1, 1, 7), (2, 2, 7)], [False]),
        ([(1, 1, 7), (1, 2, 7)], []),
        ([(1, 1, 0), (2, 2, 0)], []),
    ],
    ids=["all equal", "dropout", "own noise", "each takes a part", "no whole batch"],
)
def test_equal_data_is_judged_by_inputs_losses_and_batches(hashes, certain):
    assert [each.certain for each in found(reading(hashes))] == certain


def test_data_that_is_split_by_the_local_rank_is_told_as_such():
    [finding] = found(reading([(number % 8 + 1,) * 3 for number in range(16)]))
    assert finding.summary.startswith("ranks 0, 8 train on the same batches, and so do 7 more")
    assert finding.details.wasted_share == 0.5 and "global rank" in finding.advice


def with_odd_host(**changes):
    parts = (environment(n, 24, **(changes if n // 8 == 1 else {})) for n in range(24))
    return [replica(number, 24, part) for number, part in enumerate(parts)]


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ({"versions": {"driver": "535.1"}}, "driver is 535.1 on ranks 8-15 on host node1, and 580"),
        ({"variables": {"NCCL_P2P_DISABLE": "1"}}, "is 1 on ranks 8-15 on host node1, and not set"),
        ({"arguments": {"--lr": "0.1"}}, "--lr is 0.1 on"),
        ({"arguments": {"--resume": "last.pt"}}, "--resume is last.pt on"),
        ({"files": {"module3.py": "ff"}}, "module3.py on ranks 8-15 on host node1 is not the same"),
        ({"script": "old.py"}, "the script is old.py on"),
        ({"optimizer": {"optimizer.lr": "0.1"}}, "optimizer.lr is 0.1 on"),
    ],
)
def test_the_odd_host_and_its_difference_are_named(changes, told):
    [finding] = found(with_odd_host(**changes))
    assert told in finding.summary
    assert (finding.hosts, finding.ranks) == (["node1"], list(range(8, 16)))


@pytest.mark.parametrize(
    "changes",
    [
        {"versions": {"python": "3.11.9", "lightning": "2.5"}},
        {"variables": {"NCCL_SOCKET_IFNAME": "eth1", "NCCL_DEBUG": "INFO"}},
        {"arguments": {"--machine_rank": "1", "--output-dir": "elsewhere"}},
        {"files": {"only_imported_here.py": "ff"}},
        {"script": "stage2.py", "arguments": {"--lr": "1"}, "group": PeerGroup(2, 8)},
        {"optimizer": {"optimizer.lr": "0.1"}, "group": None},
    ],
)
def test_what_hosts_and_stages_may_differ_in_is_no_mismatch(changes):
    assert found(with_odd_host(**changes)) == []


def spiking(*spikes, judged=400):
    """Each rank's spike is its step, its first loss and how many steps it stays high, or None."""
    parts = (
        Spikes(judged, [Spike(each[0], 5.0, 2.0, 0.1, each[1], each[1], each[2])] if each else [])
        for each in spikes
    )
    return [replica(number, len(spikes), part) for number, part in enumerate(parts)]


def test_a_spike_that_began_on_one_rank_names_it():
    [finding] = found(spiking((301, 9, 5), (300, 40, 6), (301, 8, 5)))
    assert finding.summary == (
        "the loss rose from 2 to 40 at step 300, first on rank 1 on host node0, "
        "and has not recovered yet"
    )
    assert (finding.ranks, finding.certain) == ([1], True)


def test_the_first_rank_over_the_limit_in_a_shared_rise_is_not_blamed():
    [finding] = found(spiking((301, 2.6, 5), (300, 2.4, 6), (301, 2.5, 5)))
    assert finding.ranks == [] and "on every rank" in finding.summary


def test_a_spike_is_not_told_before_every_rank_has_judged_its_step():
    assert found(spiking(None, (300, 40, 6), None, judged=299)) == []


def test_one_hard_batch_counts_only_if_it_moves_the_whole_jobs_loss():
    assert found(spiking((300, 40, 1), *[None] * 63)) == []
    assert [each.ranks for each in found(spiking((300, 40, 1), None))] == [[0]]
