import os
import random
import stat
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rankscope
from rankscope._base import errors
from rankscope._base.job.identity import Identity
from rankscope._base.records import Log, Point, Snapshot
from rankscope._export.journal import frames, layout
from rankscope._export.journal.layout import Category
from rankscope._export.journal.retention import enforce_cap
from rankscope._export.journal.writer import Writer
from rankscope._export.otlp.encoding import Encoder
from support import cli, python, until, warnings_in
from support.telemetry import dumped


def numbers(telemetry):
    return [log.attributes["n"] for log in telemetry.logs]


@pytest.fixture
def journal(tmp_path):
    """A finished process's journal of ten events."""
    python("for n in range(10): event('e', n=n)", RANKSCOPE_DIR=tmp_path / "j")
    return tmp_path / "j"


@pytest.mark.parametrize("trials", [10, pytest.param(50, marks=pytest.mark.slow)])
def test_sigkill_at_random_moments_loses_no_event_whose_record_returned(
    tmp_path, spawn, collector, trials
):
    draw, returned = random.Random(3), {}
    for trial in range(trials):
        process = spawn(
            f"""
            for n in range(10**9):
                event("e", trial={trial}, n=n)
                os.write(1, b"%d\\n" % n)
            """,
            RANKSCOPE_DIR=tmp_path,
        )
        seen = [process.stdout.readline() for _ in range(draw.randrange(1, 400))]
        process.kill()
        returned[trial] = int([*seen, *process.stdout][-1])
    cli("replay", tmp_path, **collector.env)
    delivered = {(log.attributes["trial"], log.attributes["n"]) for log in collector.logs}
    assert len(delivered) == len(collector.logs)
    assert {(trial, n) for trial, last in returned.items() for n in range(last + 1)} <= delivered


def test_a_killed_process_leaves_its_metrics_of_the_last_second(tmp_path, spawn, collector):
    process = spawn(
        "put_metric('seen_total', 7); print('recorded'); time.sleep(600)",
        RANKSCOPE_DIR=tmp_path,
        OTEL_METRIC_EXPORT_INTERVAL=3_600_000,
    )
    process.stdout.readline()
    until(lambda: dumped(tmp_path).points if [*tmp_path.glob("*.rsj")] else None)
    cli("replay", tmp_path, **collector.env)
    assert not collector.points  # While the writer lives, its own export is still to come.
    process.kill()
    process.wait()
    cli("replay", tmp_path, **collector.env)
    assert "nothing to send" in cli("replay", tmp_path, **collector.env).stdout
    assert [(point.name, point.value) for point in collector.points] == [("seen_total", 7)]


def test_prof_never_writes_from_the_calling_thread(tmp_path, monkeypatch):
    rankscope.configure(directory=tmp_path)
    writers, append = set(), Writer.append

    def noting(*args):
        writers.add(threading.current_thread())
        append(*args)

    monkeypatch.setattr(Writer, "append", noting)
    sampled, always = rankscope.prof(abs), rankscope.prof(abs, span=True)
    for _ in range(20_000):
        always(sampled(1))
    assert rankscope.flush(60)
    assert writers and threading.current_thread() not in writers


def test_files_are_private_and_hold_no_exporter_headers(tmp_path, collector):
    headers = {"OTEL_EXPORTER_OTLP_HEADERS": "authorization=Bearer%20s3cr3t-value"}
    script = "os.umask(0); event('e', env=dict(os.environ)); put_metric('m', 1)"
    python(script, RANKSCOPE_DIR=tmp_path / "j", **headers, **collector.env)
    assert collector.requests[0].headers["authorization"] == "Bearer s3cr3t-value"
    for path in (tmp_path / "j", *(tmp_path / "j").iterdir()):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
        assert path.is_dir() or b"s3cr3t" not in path.read_bytes()


def test_the_cap_takes_old_lines_first_and_counts_them(tmp_path):
    (log := tmp_path / "a.log").write_text(
        "ERROR early\n" + "".join(f"line {n:060}\n" for n in range(100_000))
    )
    script = f"""
        event("rankscope.job.start"), event("ordinary")
        rankscope.TailLog("t", {{0: {str(log)!r}}}, None).start().stop()
        assert not rankscope.flush(60)
    """
    result = python(script, RANKSCOPE_DIR=tmp_path / "j", RANKSCOPE_DIR_MAX_MB=4)
    assert sum(path.stat().st_size for path in (tmp_path / "j").iterdir()) <= 4 * 2**20 + 4096
    kept = dumped(tmp_path / "j")
    bodies = [log.body for log in kept.logs]
    assert {"rankscope.job.start", "ordinary", "ERROR early", f"line {99_999:060}"} <= {*bodies}
    lost = 100_003 - len(bodies)
    assert kept.total("rankscope.dropped", {"signal": "logs", "reason": "journal_full"}) == lost
    assert warnings_in(result.stderr) == [f"rankscope: dropped {lost:,} log records (journal_full)"]


def test_the_cap_takes_delivered_events_before_lines_that_are_unsent(tmp_path, collector):
    journal = {"RANKSCOPE_DIR": tmp_path / "j", "RANKSCOPE_DIR_MAX_MB": 4}
    python("[event('sent', text='x' * 1000) for _ in range(1200)]", **journal)
    cli("replay", tmp_path / "j", **collector.env)
    (log := tmp_path / "a.log").write_text("".join(f"line {n:0900}\n" for n in range(2500)))
    tail = f"rankscope.TailLog('t', {{0: {str(log)!r}}}, None).start().stop()"
    assert python(tail, **journal).stderr == ""
    kept = dumped(tmp_path / "j")
    assert (
        len(kept.logs) - len(kept.events("sent")) == 2500
        and len(kept.events("sent")) + len(kept.spans) < 2400
    )


def test_a_week_of_snapshots_fits_and_still_spans_the_week(tmp_path):
    """The default cap and eight ranks' snapshots of 20 kB, both scaled down by a thousand."""
    writer, week_ns = Writer(str(tmp_path), 2**20).open(), 7 * 86_400 * 10**9
    writer.append(Category.LIFECYCLE, b"start", 1)
    for time_ns in range(1, week_ns, 5 * 10**9):
        writer.append(Category.METRICS, bytes(8 * 20 - 24), 1, time_ns)
    writer.maintain()
    errors.take_dropped()
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 2**20
    found = layout.streams(str(tmp_path))
    assert (writer.name, Category.LIFECYCLE) in found
    times = [
        frame.time_ns
        for segment in found[writer.name, Category.METRICS]
        for frame in read(segment.path)
    ]
    assert times[-1] > 0.999 * week_ns and times[0] < 0.5 * week_ns


def read(path):
    with open(path, "rb") as file:
        return list(frames.scan(file.fileno()))


@pytest.mark.parametrize("command", ["dump", "replay"])
def test_damage_and_foreign_files_cost_only_themselves(journal, collector, command):
    [segment] = journal.glob("*.events.*.rsj")
    found, data = read(segment), bytearray(segment.read_bytes())
    data[found[2].start + 5] ^= 0xFF
    data[found[5].end - 3] ^= 0xFF
    segment.write_bytes(data[:-10])
    (journal / "notes.txt").write_text("mine")
    (journal / "fake.events.000000.rsj").write_text("this is no journal, whatever its name")
    os.mkfifo(journal / "pipe.events.000000.rsj")
    said = cli(command, journal, **collector.env).stderr
    assert numbers(dumped(journal) if command == "dump" else collector) == [0, 1, 3, 4, 6, 7, 8]
    for complaint in ("damaged data", "notes.txt", "is not a journal segment", "pipe.events"):
        assert complaint in said


@pytest.mark.parametrize("command", ["dump", "replay", "report"])
def test_a_newer_format_is_refused_by_name(journal, collector, command):
    [segment] = journal.glob("*.events.*.rsj")
    newer = frames.FILE_HEADER[:-2] + struct.pack("<H", 99)
    segment.write_bytes(newer + segment.read_bytes()[len(newer) :])
    result = cli(command, journal, check=False, **collector.env)
    assert result.returncode == 2 and "journal format 99" in result.stderr


edits = st.tuples(st.integers(0, 10**6), st.integers(0, 40), st.binary(max_size=40))


@given(st.lists(st.binary(max_size=200), min_size=1, max_size=12), edits)
def test_an_edit_anywhere_costs_only_the_frames_it_touches(tmp_path_factory, payloads, edit):
    packed = [frames.pack(payload, 1, number) for number, payload in enumerate(payloads)]
    body = b"".join(packed)
    start, removed, inserted = edit[0] % len(body), *edit[1:]
    path = tmp_path_factory.getbasetemp() / "edited"
    path.write_bytes(frames.FILE_HEADER + body[:start] + inserted + body[start + removed :])
    survivors = {f.time_ns: f.payload for f in read(path) if isinstance(f, frames.Frame)}
    assert survivors.items() <= dict(enumerate(payloads)).items()
    offset = 0
    for number, frame in enumerate(packed):
        if offset + len(frame) <= start or (offset >= start + removed and offset > start):
            assert number in survivors
        offset += len(frame)


TROUBLES = {
    # The kernel refuses the write, as on a full disk. Python ignores the SIGXFSZ.
    "full": "import resource, sys; sys.dont_write_bytecode = True; "  # It would be cut off.
    "resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))",
    "deleted": "import shutil; shutil.rmtree(os.environ['RANKSCOPE_DIR'])",
}


@pytest.mark.parametrize("trouble", TROUBLES)
def test_a_directory_that_fails_mid_run_gives_one_warning_and_direct_export(
    tmp_path, collector, trouble
):
    script = f"""
        event("e", n=0)
        assert rankscope.flush(60)
        {TROUBLES[trouble]}
        for n in range(1, 50):
            event("e", n=n)
        put_metric("seen_total", 1)
    """
    result = python(
        script, RANKSCOPE_DIR=tmp_path / "j", RANKSCOPE_SHUTDOWN_TIMEOUT=60, **collector.env
    )
    assert sorted(numbers(collector)) == list(range(50))
    assert collector.total("seen_total") == 1
    assert sum("exporting directly" in line for line in warnings_in(result.stderr)) == 1


@pytest.mark.parametrize("directory", ["/proc/read-only", "/dev/null/journal"])
def test_an_unwritable_directory_gives_one_warning_and_direct_export(collector, directory):
    result = python("event('e', n=1)", RANKSCOPE_DIR=directory, **collector.env)
    [warning] = result.stderr.splitlines()
    assert directory in warning and numbers(collector) == [1]


def test_old_metrics_are_never_batched_with_live_ones(tmp_path, collector):
    writer, encoder, now = (
        Writer(str(tmp_path), 2**30).open(),
        Encoder(Identity({})),
        time.time_ns(),
    )
    for age_s in (7200, 7195, 3600, 3595, 5, 0):
        snapshot = Snapshot(now - age_s * 10**9, [Point("age", "gauge", "s", {}, 0, age_s)])
        writer.append(Category.METRICS, *encoder.encode("metrics", [snapshot])[0], snapshot.time_ns)
    batches = []
    collector.answer = lambda request: batches.append(len(collector.points))
    cli("replay", tmp_path, **collector.env)
    assert batches == [0, 2, 4]
    assert [point.value for point in collector.points] == [7200, 7195, 3600, 3595, 5, 0]


def test_a_repeat_is_byte_identical_even_from_another_shipper_after_more_was_written(
    tmp_path, collector
):
    writer, encoder = Writer(str(tmp_path), 2**30).open(), Encoder(Identity({}))

    def append(n):
        writer.append(Category.EVENTS, *encoder.encode("logs", [Log(1, 9, "e", {"n": n})])[0])

    append(0), append(1)
    collector.answer = lambda request: 503
    assert cli("replay", tmp_path, "--timeout=0", check=False, **collector.env).returncode == 1
    append(2)
    collector.answer = lambda request: None
    cli("replay", tmp_path, **collector.env)
    assert collector.requests[0].body == collector.requests[-2].body
    assert numbers(collector) == [0, 1, 2]


def test_two_shippers_on_one_directory_do_not_double_send(tmp_path, collector):
    python("for n in range(3000): event('e', n=n, pad='x' * 5000)", RANKSCOPE_DIR=tmp_path)
    collector.answer = lambda request: time.sleep(0.05)  # Slow enough for the three to overlap.
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: cli("replay", tmp_path, **collector.env), range(3)))
    assert numbers(collector) == list(range(3000))
    assert len(collector.spans) == 3000


def test_replay_all_sends_everything_again(journal, collector):
    assert cli("replay", journal, **collector.env).stdout == "sent 20 items\n"
    cli("replay", journal, "--all", **collector.env)
    assert numbers(collector) == [*range(10)] * 2


def test_replay_shows_a_progress_bar_on_a_terminal(journal, collector):
    script = f"""
        import pty
        sys.exit(pty.spawn([sys.executable, "-m", "rankscope", "replay", {str(journal)!r}]))
    """
    assert "━" in python(script, TERM="xterm", PYTHONIOENCODING="utf-8", **collector.env).stdout


def test_replay_with_no_endpoint_says_what_to_set(journal):
    result = cli("replay", journal, check=False)
    assert result.returncode == 2 and "OTEL_EXPORTER_OTLP_ENDPOINT" in result.stderr


def test_a_fork_in_the_middle_of_a_send_does_not_keep_the_segment_locked(
    tmp_path, spawn, collector
):
    """libc's own `fork` runs none of Python's hooks, so the child keeps every descriptor."""
    script = """
        import ctypes
        libc = ctypes.PyDLL(None)
        event("e", n=0), input()
        if libc.fork() == 0:
            libc.pause()
        print("forked"), input()
        event("e", n=1)
        print(rankscope.flush(30)), input()
    """
    sending, forked = threading.Event(), threading.Event()

    def hold(request):
        sending.set(), forked.wait(90)

    collector.answer = hold
    process = spawn(script, RANKSCOPE_DIR=tmp_path, **collector.env)
    assert sending.wait(90)
    print(file=process.stdin, flush=True)
    assert process.stdout.readline() == "forked\n"
    forked.set()
    print(file=process.stdin, flush=True)
    assert (process.stdout.readline(), numbers(collector)) == ("True\n", [0, 1])


def test_a_process_ships_for_itself_and_the_dead_and_its_fork_for_itself_alone(journal, collector):
    living = Writer(str(journal), 2**30).open()
    living.append(
        Category.EVENTS, *Encoder(Identity({})).encode("logs", [Log(1, 9, "e", {"n": -1})])[0]
    )
    script = f"""
        if os.environ.get("FORK"):
            rankscope.configure("console"), event("parent")
            if os.fork():
                os.wait(), os._exit(0)
        rankscope.configure(endpoint={collector.url!r}, directory={str(journal)!r})
        event("e", n=10)
        assert rankscope.flush(60)
    """
    python(script, FORK=1)
    assert numbers(collector) == [10]
    python(script)
    assert sorted(numbers(collector)) == [*range(11), 10]


def test_a_dead_writers_last_file_goes_with_its_last_segment(journal):
    [lock] = journal.glob("*.lock")
    enforce_cap(str(journal), 0)
    errors.take_dropped()
    assert not lock.exists() and not [*journal.glob("[!.]*")]
