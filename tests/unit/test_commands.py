"""`top`, `logs` and `runs` on journals with known contents, and every command on bad folders."""

import json
import os
import random
import shutil
import time
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from rankscope._base import names
from rankscope._cli.choice import Choice
from rankscope._export.journal import frames, layout, reader
from rankscope._export.journal.layout import Category, Segment
from rankscope._report.live.job import LiveJob
from rankscope._report.live.view import View
from rankscope._report.logs.entries import LogEntry
from rankscope._report.logs.folding import Folding
from support import ROOT, written
from support.written import command, finish, supervisor, train, trained_run, worker

READERS = ("report", "top", "stacks", "logs", "compare", "runs", "dump", "replay")


def messages(result):
    return [line.split(maxsplit=5)[5] for line in result.lines]


# Reading a stream


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 40_000)), max_size=8), st.randoms())
def test_a_stream_reads_the_same_from_its_end_and_as_it_grows(tmp_path_factory, snapshots, draw):
    segment = Segment(str(tmp_path_factory.mktemp("stream")), "w", Category.METRICS, 0)
    Path(layout.lock_path(segment.directory, "w")).touch()  # Alive, on another host.
    wanted = [
        [bytes([n, part]) * size for part in range(parts)]
        for n, (parts, size) in enumerate(snapshots)
    ]
    data = b"".join(frames.pack(p, 1, n) for n, parts in enumerate(wanted) for p in parts)
    data, follower, followed = frames.FILE_HEADER + data, reader.StreamReader(), []
    for end in (*sorted(draw.randrange(len(data)) for _ in range(3)), len(data)):
        Path(segment.path).write_bytes(data[:end])
        while found := follower.read([segment], 10_000):
            followed += [frame.payload for frame in found]
    assert followed == [payload for parts in wanted for payload in parts]
    assert [[f.payload for _, f in each] for each in reader.snapshots([segment])] == wanted[::-1]


# logs


@pytest.fixture
def talkative(tmp_path):
    for node, ranks in enumerate(((0, 1), (2, 3))):
        agent = supervisor(tmp_path / f"node{node}", "job", ranks, 4)
        for rank in ranks:  # A later rank's lines are older, and written later.
            agent.lines(rank, ["loading", f"[rank{rank}]: ready"], 2 - rank / 10, 0, 2 + rank / 10)
        agent.lines(ranks[0], [f"step {node}\x1b[2J\r[bold]x[/]\u202e"], 3 + node, attempt=node)
        finish(agent, 9)
    each = worker(tmp_path / "node1", "job", 3)
    each.event("epoch.end", {"epoch": 2, "note": "two words", names.RANK: "three"}, 5)
    each.close()
    return tmp_path


def test_logs_come_in_order_of_time_across_nodes_and_stay_text(capsys, talkative):
    result = command(capsys, "logs", talkative, "--grep", "ready|step|epoch=2")
    assert messages(result) == [
        *(f"[rank{rank}]: ready" for rank in (3, 2, 1, 0)),
        *(rf"step {node}\x1b[2J\r[bold]x[/]\u202e" for node in (0, 1)),
        '{epoch=2 note="two words"} epoch.end',
    ]
    assert result.lines[0].split()[2:5] == ["a0", "r3", "-"]


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ("--rank 1", 2),
        ("--rank 0,2-3 --rank 1 --grep loading", 4),
        ("--rank 2-99999999999 --attempt 0", 4),
        ("--attempt 1", 1),
        ("--grep (?i)LOADING$", 4),
        ("--level warn", 0),
    ],
)
def test_logs_are_filtered(capsys, talkative, options, count):
    result = command(capsys, "logs", talkative, *options.split())
    assert (len(result.lines), "nothing that matches" in result.err) == (count, not count)


@pytest.mark.parametrize(
    "option", ["--rank=3-1", "--rank=x", "--level=loud", "--grep=(", "--attempt=-1"]
)
def test_a_bad_filter_is_refused_by_name(capsys, talkative, option):
    result = command(capsys, "logs", talkative, option)
    assert result.status == 2 and f"argument {option.partition('=')[0]}: " in result.err


def test_merge_folds_a_line_that_differs_at_most_in_the_ranks_own_number(capsys, talkative):
    result = command(capsys, "logs", talkative, "--merge", "--grep", "loading|ready")
    assert [line.split()[3] for line in result.lines] == ["r0-3"] * 2
    assert messages(result) == ["loading", "[rank*]: ready"]


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from(["a", "rank 1", "rank 2", "rank *"]))))
def test_folding_loses_and_invents_no_line(said):
    folding = Folding()
    entries = [LogEntry(n, 0, rank, "", 0, text) for n, (rank, text) in enumerate(said)]
    folds = [fold for entry in entries for fold in folding.add(entry)] + [*folding.release(1e9)]

    def plain(rank, text):
        return rank, text.replace("*", str(rank))

    unfolded = Counter(plain(rank, fold.text) for fold in folds for rank in fold.ranks)
    assert unfolded == Counter(plain(*each) for each in said)


def test_logs_of_an_older_journal_tell_each_hang_and_its_level(capsys):
    result = command(capsys, "logs", ROOT / "tests/journals/format-1", "--level", "error")
    assert sum("no progress for" in line for line in result.lines) == 1
    assert {line.split()[4] for line in result.lines} == {"ERROR"}


# top


def rows_of(text):
    lines = text.splitlines()
    first = next(n for n, line in enumerate(lines) if line.split()[:2] == ["rank", "host"])
    return [line.split() for line in lines[first + 1 :] if line.split()[0].isdigit()]


@pytest.fixture
def large(tmp_path):
    """A running job of 320 ranks, of which a few are in trouble."""
    gauges = {
        300: {names.WORKER_SILENCE: 40},
        290: {names.COLLECTIVE_LAG: 0.03},
        77: {names.COLLECTIVE_LAG: 0.02, names.GPU_UTILIZATION: 0.41, names.GPU_MEMORY: 2**35},
        9: {names.COLLECTIVE_LAG: 0.002},
    }
    alive = []
    for node in range(40):
        ranks, folder = range(node * 8, node * 8 + 8), tmp_path / f"node{node}"
        alive.append(agent := supervisor(folder, "large", ranks, 320, f"[red]n{node}\x1b"))
        for rank in ranks:
            for name, value in ({names.WORKER_UP: 1} | gauges.get(rank, {})).items():
                agent.registry.record(name, "gauge", value, {names.RANK: rank})
            if rank in (0, 1, 2, *gauges):
                alive.append(each := worker(folder, "large", rank))
                train(each, rank, exports=2)
        agent.export(10)
    yield alive
    for each in alive:
        each.close()


def test_top_puts_the_worst_ranks_first(capsys, tmp_path, large):
    result = command(capsys, "top", tmp_path)
    rows = rows_of(result.out)
    assert result.lines[0].startswith("job large running") and "320 ranks on 40" in result.out
    assert [row[0] for row in rows[:5]] == ["300", "290", "77", "0", "1"]
    assert rows[0][1:4] == [r"[red]n37\x1b", "silent", "40"]
    assert rows[2][-3:] == ["41%", "32.0", "GiB"]
    assert "ranks: 1 silent, 319 running" in result.lines and len(result.lines) < 50


@pytest.mark.parametrize(("width", "height"), [(40, 12), (80, 24), (200, 60)])
def test_top_fits_its_terminal_and_keeps_the_worst_rank(tmp_path, large, width, height):
    job = LiveJob((chosen := Choice([str(tmp_path)])).run)
    job.update(chosen.run)
    lines = View(job, Console(width=width)).draw(height, "keys").plain.split("\n")
    assert len(lines) <= height and max(map(len, lines)) <= width
    assert any("300" in line and "silent" in line for line in lines)


@pytest.mark.parametrize("delta", [False, True])
def test_top_keeps_up_with_new_steps_new_nodes_and_the_end(tmp_path, delta):
    agents = [supervisor(tmp_path / "a", "job", [0], 2)]
    each = worker(tmp_path / "a", "job", 0, delta=delta, max_bytes=2**21)
    at = train(each, 0)
    job = LiveJob((chosen := Choice([str(tmp_path)])).run)

    def screen():
        job.update(chosen.again())
        return View(job, Console(width=200)).draw(40).plain

    assert "step 240" in screen() and "1 whose node's journal is not here" in screen()
    agents.append(supervisor(tmp_path / "b", "job", [1], 2))
    at = train(each, 1, data_s=0.42, start=at)
    [first, second] = rows_of(screen())
    assert (first[3], second[0]) == ("480", "1")
    assert 450 < float(first[4]) < 550  # Milliseconds a step of late, and not since the start.
    stale = {names.METRIC_NAME: names.LOSS, names.METRIC_VALUE: "nan"}
    each.registry.record(names.STALE, "gauge", 1, stale)
    each.export(at + 60)
    assert "loss nan" in screen() and (delta or " 60 s " in screen())
    each.close()
    for agent in agents:
        finish(agent, at + 61)
    assert "job job succeeded" in screen() and not job.is_running


def test_stacks_names_the_hosts_of_a_job_that_runs_elsewhere(capsys, tmp_path):
    agent = supervisor(tmp_path, "job", [0, 1], host="far")
    result = command(capsys, "stacks", tmp_path)
    assert result.status == 2 and "job job runs on far, and this is" in result.err
    finish(agent, 1)
    assert "job job has ended" in command(capsys, "stacks", tmp_path).err


# runs, and the newest of them


@pytest.fixture
def root(tmp_path, monkeypatch):
    """Three runs, the last on two nodes, in folders whose names are in no useful order."""
    monkeypatch.chdir(tmp_path)
    root = tmp_path / "rankscope-runs"
    for at, (job_id, folders) in enumerate((("old", "z"), ("middle", "m"), ("new", "ay"))):
        for rank, folder in enumerate(folders):
            agent = supervisor(root / folder, job_id, [rank], len(folders), at=at)
            agent.lines(rank, [f"from {job_id}"], at)
            finish(agent, at + 60)
    return root


def listed(capsys, *roots):
    return [run["job_id"] for run in json.loads(command(capsys, "runs", "--json", *roots).out)]


def test_runs_lists_each_job_once(capsys, root):
    rows = [line.split() for line in command(capsys, "runs").lines[1:]]
    assert [(*row[:2], *row[4:7]) for row in rows] == [
        (job_id, "succeeded", "60", "s", size)
        for job_id, size in (("old", "1"), ("middle", "1"), ("new", "2"))
    ]


@pytest.mark.parametrize("name", ["report", "top", "logs", "dump"])
def test_a_command_takes_the_newest_run_or_a_jobs_id(capsys, root, monkeypatch, tmp_path, name):
    def jobs_in(*arguments):
        out = command(capsys, name, *arguments).out
        return [each for each in ("old", "middle", "new") if f" {each}" in out]

    assert (jobs_in(), jobs_in("old"), jobs_in(root / "m")) == (["new"], ["old"], ["middle"])
    assert (
        "nor a job in rankscope-runs; there is old, middle, new" in command(capsys, name, "x").err
    )
    monkeypatch.setenv("RANKSCOPE_DIR", str(root / "z"))
    assert jobs_in() == ["old"]


def test_the_newest_run_is_all_of_its_nodes(capsys, root, collector, monkeypatch):
    assert messages(command(capsys, "logs", "--grep", "from")) == ["from new"] * 2
    for name, value in collector.env.items():
        monkeypatch.setenv(name, value)
    assert command(capsys, "replay").out == "sent 10 items\n"


def test_pruning_removes_only_old_journals(capsys, root):
    (notes := root / "m/uv.lock").write_text("mine")
    assert command(capsys, "runs", "--prune").status == 2
    assert "would remove 2 of 3" in command(capsys, "runs", "--prune", "--keep=1", "--dry-run").out
    assert "removed 0 of 3" in command(capsys, "runs", "--prune", "--older-than=1").out
    for path in root.glob("[za]/*"):
        os.utime(path, (time.time() - 2 * 86_400,) * 2)
    os.renames(root / "z", root / "outer/z")  # As where `exec` has started torchrun.
    for name in (".checked", f"{layout.unique_label()}.lock"):
        (root / "outer" / name).touch()
    command(capsys, "runs", "--prune", "--older-than=1")
    assert listed(capsys) == ["middle", "new"] and not (root / "outer").exists()
    command(capsys, "runs", "--prune", "--keep=1")
    assert listed(capsys) == ["new"] and list((root / "m").iterdir()) == [notes]


def test_pruning_spares_what_runs_is_unsent_or_lies_elsewhere(capsys, root, collector, monkeypatch):
    running = supervisor(root / "r", "running", [0], at=-9)
    (root / "link").symlink_to(trained_run(root.parent / "kept", "linked", exports=1))
    with monkeypatch.context() as patch:
        for name, value in collector.env.items():
            patch.setenv(name, value)
        assert "removed 0 of 5" in command(capsys, "runs", "--prune", "--keep=0").out
        command(capsys, "replay", root / "z", root / "a")  # Of `new`, only one node's.
    result = command(capsys, "runs", "--prune", "--keep=0")
    assert listed(capsys) == ["running", "linked", "new"]  # `middle` never had an endpoint.
    assert "spared running: it is running" in result.lines and "KiB is unsent" in result.out
    command(capsys, "runs", "--prune", "--keep=0", "--unsent")
    assert listed(capsys) == ["running", "linked"]
    running.close()


def test_jobs_that_share_a_folder_are_listed_and_pruned_apart(capsys, tmp_path):
    for at, job_id in enumerate("ab"):
        each = written.Process(tmp_path, {names.JOB_ID: job_id})
        each.event(f"from.{job_id}", {}, at)
        each.close()
    assert messages(command(capsys, "logs", tmp_path)) == ["from.b"]
    assert messages(command(capsys, "logs", tmp_path, "--job=a")) == ["from.a"]
    command(capsys, "runs", tmp_path, "--prune", "--keep=1")
    assert listed(capsys, tmp_path) == ["b"]


# Folders that are not as they should be


@pytest.fixture
def every_command(capsys, collector, monkeypatch):
    for name, value in collector.env.items():
        monkeypatch.setenv(name, value)

    def results(folder):
        given = [] if folder is None else [folder]
        return {n: command(capsys, n, *given * (1 + (n == "compare"))) for n in READERS}

    return results


def test_a_missing_or_empty_folder_is_named(every_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, said in (
        (None, f"{tmp_path}/rankscope-runs is not a directory"),
        (tmp_path / "gone", "gone is not a directory"),
        (tmp_path, f"no journal in {tmp_path}"),
    ):
        for name, result in every_command(folder).items():
            assert (result.status, result.out) == (2, "") and said in result.err, name


@pytest.mark.parametrize(
    "content", [b"", frames.FILE_HEADER, b"not a journal at all, by any means"]
)
def test_a_journal_with_nothing_readable_says_so(every_command, tmp_path, content):
    for category in ("lifecycle", "lines", "metrics"):
        (tmp_path / f"w.{category}.000000.rsj").write_bytes(content)
    results = every_command(tmp_path)
    assert "unreadable" in results.pop("runs").out
    assert results.pop("replay").out == "nothing to send\n"
    for name, result in results.items():
        assert "no readable record" in result.err and result.status == 2 * (name != "dump"), name


def test_a_newer_format_is_refused_by_name_and_hides_no_other_run(every_command, root, capsys):
    (folder := root / "future").mkdir()
    (folder / "w.lifecycle.000000.rsj").write_bytes(frames.FILE_HEADER[:-2] + b"\x09\x00")
    for name, result in every_command(folder).items():
        assert result.status == 2 and "upgrade rankscope" in result.err, name
    command(capsys, "runs", "--prune", "--keep=1", "--unsent")
    assert listed(capsys) == ["new"] and any(folder.iterdir())


def damage(folder, draw):
    for path in sorted(folder.rglob("*.rsj")):
        data, how = bytearray(path.read_bytes()), draw.random()
        if how < 0.15:
            path.unlink()
            continue
        if how < 0.4:
            del data[draw.randrange(len(data)) :]
        for _ in range(draw.randrange(6) if data else 0):
            data[draw.randrange(len(data))] ^= 0xFF
        path.write_bytes(data)


@pytest.mark.parametrize("seed", range(6))
def test_a_damaged_journal_gives_what_can_be_read(every_command, tmp_path, caplog, seed):
    folder = shutil.copytree(ROOT / "tests/journals/format-1", tmp_path / "copy")
    damage(folder, random.Random(seed))
    results = every_command(folder)
    assert "has ended" in results.pop("stacks").err
    for name, result in results.items():
        assert result.status == 0 and (result.out or "has no line" in result.err), name
    assert len(results["runs"].lines) == 2
    assert "skipped damaged data" in caplog.text


def test_a_record_that_is_still_being_written_is_no_damage(every_command, tmp_path, caplog):
    agent = supervisor(tmp_path, "job", [0])
    train(each := worker(tmp_path, "job", 0), 0, exports=2)
    for path in tmp_path.glob("*.rsj"):
        path.write_bytes(path.read_bytes() + frames.pack(b"half a record", 1, 1)[:-4])
    results = every_command(tmp_path)
    del results["stacks"]
    assert all(result.status == 0 and result.out for result in results.values())
    assert "step 40" in results["top"].out and caplog.text == ""
    agent.close(), each.close()
