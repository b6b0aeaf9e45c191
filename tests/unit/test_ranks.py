"""Telling ranks from other processes, and their ends, with no process at all."""

import json
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankscope._base.job import launch
from rankscope._base.job.launch import Place
from rankscope._instruments.tail.json_lines import parse_record
from rankscope._launchers.command.attempt_end import AttemptContext, EndDetector
from rankscope._launchers.command.ranks import TrackedProcess, assign_ranks, place_node
from rankscope._model.command import Stage
from rankscope._model.command_parent import Task
from rankscope._supervisor.nodes.stores import RemoteStore, ServedStore
from support import loopback

SRUN = "SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_NODEID=1 SLURM_NTASKS=8 SLURM_STEP_ID=0"


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        (SRUN, (5, 1, 1, 8)),
        (f"{SRUN} LOCAL_RANK=1", (5, 1, 1, 8)),
        (f"{SRUN} RANK=11 LOCAL_RANK=3 WORLD_SIZE=16", (11, 3, None, 16)),
        (f"{SRUN} OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4", (2, None, None, 4)),
        ("PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1", (3, 1, None, 4)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 ENVIRONMENT=BATCH", (0, None, None, 1)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_ID=4294967290", (0, None, None, 1)),
        ("SLURM_NTASKS=8", (None, None, None, None)),
        ("LOCAL_RANK=1 NODE_RANK=0 WORLD_SIZE=2", (1, 1, 0, 2)),
        ("LOCAL_RANK=1 NODE_RANK=1 WORLD_SIZE=4", (None, 1, 1, 4)),
    ],
)
def test_each_launchers_variables_give_the_place(monkeypatch, variables, place):
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("="))
    assert launch.place() == place


def keys(rank_map):
    return {rank: each.key for rank, each in rank_map.ranks.items()}


def test_a_spawned_process_that_has_not_joined_takes_its_rank_from_a_sibling_that_has():
    parent, late = (
        TrackedProcess(1, Stage.TRAINING, Place(0, 0, 0, 1)),
        TrackedProcess(2, Stage.NUMBERED, Place(local_rank=0), 2),
    )
    rank_map = assign_ranks(
        [parent, late, TrackedProcess(3, Stage.JOINED, Place(5, 1, None, 8), 2)], Task(0, 1)
    )
    assert (keys(rank_map), rank_map.world_size) == ({4: 2, 5: 3}, 8)


def test_a_node_is_placed_by_its_block_of_ranks_once_no_more_can_come():
    processes = [
        TrackedProcess(rank, Stage.JOINED, Place(rank, None, None, 6), formed_at=10)
        for rank in (4, 5)
    ]
    assert place_node(assign_ranks(processes, Task(0, 1)), Task(0, 1), now=10.5) is None
    assert place_node(assign_ranks(processes, Task(0, 1)), Task(0, 1), now=13) == (2, 3)
    assert place_node(assign_ranks(processes, Task(1, 3)), Task(1, 3), now=10) == (1, 3)


NUMBER = st.none() | st.integers(0, 5)


@given(
    st.lists(st.tuples(st.sampled_from(Stage), NUMBER, NUMBER, NUMBER), max_size=6),
    st.sampled_from([Task(0, 1), Task(1, 2)]),
)
def test_whatever_is_stated_no_process_has_two_ranks_and_none_is_out_of_range(stated, task):
    processes = [
        TrackedProcess(key, kind, Place(rank, local, None, size), registered_at=key)
        for key, (kind, rank, local, size) in enumerate(stated)
    ]
    rank_map = assign_ranks(processes, task)
    assert len(set(keys(rank_map).values())) == len(rank_map.ranks)
    assert all(0 <= rank < rank_map.world_size for rank in rank_map.ranks)


def ended(*codes):
    return [
        TrackedProcess(key, has_ended=code != "runs", code=None if code == "runs" else code)
        for key, code in enumerate(codes)
    ]


@pytest.mark.parametrize(
    ("first", "last", "stopped"),
    [
        (("runs", -9), (-15, -9), [0]),
        ((-15, -9), (-15, -9), [0]),
        (("runs", 1), (-9, 1), [0]),
        (("runs", -15), (1, -15), []),
    ],
)
def test_only_ranks_that_were_signalled_after_the_first_failure_were_stopped(first, last, stopped):
    ending = EndDetector()
    ending.is_over(ended(*first), AttemptContext(), 0)
    assert ending.is_over(ended(*last), AttemptContext(), 1)
    assert (ending.stopped(ended(*last)), ending.reason(AttemptContext(), 1)) == (stopped, "failed")


def test_a_failure_elsewhere_ends_an_attempt_whose_ranks_stand_still_or_are_in_the_group():
    ending, around = EndDetector(), AttemptContext(failing_elsewhere=True, has_peers=True)
    assert not any(ending.is_over(ended("runs"), around, now) for now in (0, 100))
    assert ending.is_over([TrackedProcess(0, Stage.JOINED)], around, 100)
    assert ending.is_over(ended("runs"), around._replace(least_idle_s=2), 101)
    assert ending.reason(around._replace(signalled_at=100), 101) == "failed"


@pytest.mark.parametrize(
    ("signalled_at", "reason"), [(999, "cancelled"), (0, "failed"), (1003, "failed")]
)
def test_a_signal_explains_only_the_failures_that_soon_follow_it(signalled_at, reason):
    (ending := EndDetector()).is_over(ended(1), AttemptContext(), 1000)
    assert ending.reason(AttemptContext(signalled_at), 1003) == reason


def test_the_leaders_store_serves_only_those_with_its_token_and_outlasts_junk():
    (served := ServedStore()).listen(host := loopback())
    with socket.create_connection((host, served.port)) as stray:
        stray.sendall(b"GET / HTTP/1.0\r\n\r\n")
    with pytest.raises(ConnectionError):
        RemoteStore(host, served.port, "0" * 32).set("a", "wrong")
    (remote := RemoteStore(host, served.port, served.token)).set("b", "line\nbreak")
    assert remote.get(["a", "b"]) == {"b": "line\nbreak"}


JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["error", "Warn", "e", "high"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["level", "msg"]), inner),
)


@given(st.dictionaries(st.sampled_from(["level", "msg", "step"]), JSON), st.integers(1, 400))
def test_a_json_line_has_a_severity_only_if_it_is_whole_and_states_one(fields, length):
    line = json.dumps(fields)
    severity = (
        {"error": 17, "Warn": 13}.get(str(fields.get("level"))) if length >= len(line) else None
    )
    assert parse_record(line[:length]) == (severity and (severity, fields))
