"""`explain` on flight-recorder dumps, and with the user's own signatures."""

import json
import os
import pickle

import pytest

from rankscope._diagnosis import signatures
from rankscope._explain import Unreadable
from rankscope._supervisor import own_signatures
from support.explained import explained
from support.logs import lost_peer, raised, timed_out
from support.simulated import Recorder


def dumps(waiting, present=range(4), encode=pickle.dumps):
    found = {}
    for rank in present:
        recorder = Recorder({"0": [0, 1, 2, 3]}).train()
        dump = (recorder.call(stage="queued") if rank in waiting else recorder).dump
        found[f"trace_{rank}"] = encode(
            {"version": "2.9", "pg_config": {"0": {"ranks": "[0, 1, 2, 3]"}}} | dump
        )
    return found


@pytest.mark.parametrize("encode", [pickle.dumps, json.dumps])
def test_the_rank_that_has_nothing_pending_is_named(encode):
    [finding] = explained(**dumps([0, 1, 3], encode=encode)).findings
    assert (finding.ranks, finding.certain) == ([2], True)
    assert (
        finding.citations[0].file.endswith("trace_0")
        and "all_reduce #6" in finding.citations[0].text
    )


def test_the_one_rank_that_left_no_dump_is_only_suspected():
    [finding] = explained(**dumps([0, 1, 2], present=range(3))).findings
    assert (finding.ranks, finding.certain) == ([3], False)


def test_with_most_dumps_missing_no_rank_is_named():
    assert explained(**dumps([0], present=[0])).findings[0].ranks == []


def test_dumps_with_nothing_pending_show_no_failure():
    found = explained(**dumps([]))
    assert (found.status, found.findings) == ("unknown", [])


def test_dumps_settle_what_the_log_leaves_open_and_an_error_in_the_log_comes_first():
    assert explained(**dumps([0, 1, 3]), **{"a.log": timed_out(0, 6)}).findings[0].ranks == [2]
    found = explained(**dumps([0, 1, 3]), **{"a.log": raised(2) + timed_out(0, 6)})
    assert (found.findings[0].kind, found.findings[0].ranks) == ("exception", [2])


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(Unreadable, match="holds only data"):
        explained(trace_0=pickle.dumps(Maker()))
    assert not (tmp_path / "made").exists()


def test_a_pickle_that_asks_for_gigabytes_is_refused():
    with pytest.raises(Unreadable, match="MemoryError"):
        explained(trace_0=b"\x80\x02}r\xff\xff\xff\x3f.")


@pytest.mark.parametrize("cut", [3, 40, -1])
def test_a_dump_that_was_cut_short_is_left_out(cut):
    files = dumps([0, 1, 3])
    found = explained(**files | {"trace_0": files["trace_0"][:cut]})
    assert found.findings[0].ranks[0] in (0, 2) and not found.findings[0].certain
    assert "left out" in found.notes[0]


OWN = """
# Ours
[[signature]]
name = "store"
role = "lost_peer"
phrases = ["blob store went away"]
advice = "Look at the other ranks."

[[signature]]
name = "quota"
category = "resource"
phrases = "CUDA out of memory"
advice = "Ask for the large queue."
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(text):
        (tmp_path / "own.toml").write_text(text)
        monkeypatch.setenv("RANKSCOPE_SIGNATURES", str(tmp_path / "own.toml"))
        own_signatures.load()

    yield load
    signatures.use([])


def test_the_users_signatures_come_first(load):
    load("\ufeff" + OWN.replace("\n", "\r\n"))
    log = raised(0, "OSError: blob store went away") + raised(1, "RuntimeError: CUDA out of memory")
    [finding] = explained(log + lost_peer(2)).findings
    assert (finding.ranks, finding.certain, finding.advice) == (
        [1],
        True,
        "Ask for the large queue.",
    )


@pytest.mark.parametrize(
    ("right", "wrong", "said"),
    [
        ('"resource"', '"money"', "line 11: .*'money'"),
        ("category", "catgory", "line 11: .*catgory"),
        ('advice = "Ask for the large queue."', "", "line 9: .*advice"),
        ('["blob store went away"]', '[""]', "line 6"),
        ('role = "lost_peer"', 'beside = "("', "line 5: .*regular expression"),
        ('"quota"', "quota", "line 10"),
        ("[[signature]]", "[[signatures]]", r"line 3: .*\[\[signature\]\]"),
    ],
)
def test_a_bad_file_gets_its_line_and_the_cause(load, right, wrong, said):
    with pytest.raises(own_signatures.BadSignatures, match=said):
        load(OWN.replace(right, wrong))
