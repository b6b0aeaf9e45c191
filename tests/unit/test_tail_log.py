import io
import os
import random
import threading
import traceback

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rankscope
from rankscope import TailLog
from rankscope._export import queued as base
from rankscope._instruments.tail import lines, stream
from rankscope._instruments.tail.grouping import Grouper
from rankscope.tail_log import tail_logfile
from support import python, until


class Tailed:
    """A file that is being tailed. Each `write` is read before the next is made."""

    def __init__(self, path, captured, **options):
        self.path, self.captured, self.dst = path, captured, options.pop("dst", io.StringIO())
        self.tail = TailLog("t", {0: path}, self.dst, interval_sec=0.005, **options).start()

    def write(self, *pieces):
        for piece in pieces:
            with self.path.open("ab") as file:
                file.write(piece)
            assert rankscope.flush(60)
        return self

    @property
    def bodies(self):
        return [log.body for log in self.captured.logs]

    def finish(self):
        self.tail.stop()
        return self.bodies


@pytest.fixture
def tailed(tmp_path, captured, monkeypatch):
    monkeypatch.setattr(stream, "QUIET_S", 3600)
    return lambda **options: Tailed(tmp_path / "stdout.log", captured, **options)


def test_a_line_appended_just_before_stop_is_delivered_with_its_attributes(tmp_path, captured):
    path, dst = tmp_path / "stderr.log", io.StringIO()
    with TailLog("t", {3: path, 4: tmp_path / "never"}, dst, interval_sec=3600) as tail:
        path.write_text("last\n")
    assert tail.stopped()
    assert dst.getvalue() == "[t3]:last\n"
    [log] = captured.logs
    assert (log.body, log.severity) == ("last", "")
    assert log.attributes == {
        "job.local_rank": 3,
        "log.file.path": str(path),
        "log.iostream": "stderr",
    }


def test_a_line_written_in_pieces_is_one_line_and_the_filter_sees_it_once(tailed):
    seen = []
    log = tailed(log_line_filter=lambda line: seen.append(line) or "loss" in line)
    assert log.write(b"loss=", b"0.5\n", b"noise\n").finish() == ["loss=0.5"]
    assert seen == ["loss=0.5\n", "noise\n"]
    assert log.dst.getvalue() == "[t0]:loss=0.5\n"


def test_a_last_line_with_no_end_is_delivered_at_stop(tailed):
    log = tailed().write(b"a\nunfinished")
    assert log.bodies == ["a"]
    assert log.finish() == ["a", "unfinished"]
    assert log.dst.getvalue() == "[t0]:a\n[t0]:unfinished\n"


def test_a_last_line_with_no_end_is_delivered_after_a_quiet_spell(tailed, monkeypatch):
    log = tailed().write(b"waiting \xe2")
    monkeypatch.setattr(stream, "QUIET_S", 0)
    until(lambda: log.bodies == ["waiting "])
    assert log.write(b"\x82\xac\n", b"next", b"\n").finish() == ["waiting ", "€", "next"]


def test_a_character_written_in_pieces(tailed):
    assert tailed().write(b"\xe2", b"\x82\xac\n").finish() == ["€"]


def test_bad_bytes_a_bom_and_crlf(tailed):
    log = tailed().write(b"\xef\xbb", b"\xbffirst\r", b"\n\xff\na\0b\r\n\r\nlater\n")
    assert log.finish() == ["first", "\ufffd", "a\ufffdb", "", "later"]


def test_an_ascii_only_dst_gets_escapes_and_one_warning(tailed, caplog):
    log = tailed(dst=io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert log.write("€\n".encode(), "é\n".encode(), b"ok\n").finish() == ["€", "é", "ok"]
    assert log.dst.buffer.getvalue() == b"[t0]:\\u20ac\n[t0]:\\xe9\n[t0]:ok\n"
    assert len(caplog.records) == 1


def test_a_closed_dst_gets_one_warning_and_export_carries_on(tailed, caplog):
    log = tailed()
    log.dst.close()
    assert log.write(b"a\n", b"b\n").finish() == ["a", "b"]
    assert len(caplog.records) == 1


def test_a_progress_bar_is_one_record_of_its_final_state(tailed):
    assert tailed().write(b"\r1%", b"\r2%", b"\r3%\n", b"1\r2\r").finish() == ["3%", "2"]


def test_a_long_running_bar_gives_throttled_updates_and_is_never_cut(tailed, monkeypatch):
    log = tailed().write(b"".join(b"\r%d" % n for n in range(50_000)))
    assert log.bodies == []
    monkeypatch.setattr(stream, "QUIET_S", 0)
    until(lambda: log.bodies == ["49999"])
    assert log.write(b"\rdone\n").finish() == ["49999", "done"]


def test_colour_is_removed_from_the_record_and_kept_for_dst(tailed):
    log = tailed().write(b"\x1b[1;31mERROR\x1b[0m \x1b]0;title\x07x\n")
    assert log.finish() == ["ERROR x"]
    assert log.captured.logs[0].severity == "ERROR"
    assert log.dst.getvalue() == "[t0]:\x1b[1;31mERROR\x1b[0m \x1b]0;title\x07x\n"


def chained_traceback():
    try:
        try:
            try:
                raise KeyError("a")
            except KeyError as error:
                raise OSError("b") from error
        except OSError:
            int("c")
    except ValueError:
        return traceback.format_exc().rstrip("\n")


@pytest.mark.parametrize("prefix", ["", "[rank1]: "])
def test_a_traceback_is_one_error_record(tailed, prefix):
    text = "\n".join(prefix + line for line in chained_traceback().split("\n"))
    log = tailed().write(f"before\n{text}\n{text}\nafter\n".encode())
    assert log.finish() == ["before", text, text, "after"]
    assert [record.severity for record in log.captured.logs] == ["", "ERROR", "ERROR", ""]


def test_a_real_crash_dump_is_one_fatal_record(tailed):
    crash = python("import faulthandler; faulthandler.enable(); faulthandler._sigsegv()", False)
    log = tailed().write(crash.stderr.encode(), b"after\n")
    assert log.finish() == [crash.stderr.rstrip("\n"), "after"]
    assert log.captured.logs[0].severity == "FATAL"


@pytest.mark.parametrize(
    ("line", "severity"),
    [
        ("no ERROR found in shard", ""),
        ("12:00:01 no ERROR found", ""),
        ("set the level to DEBUG for more", ""),
        ("2026-01-02 12:00:01,123 loader ERROR shard lost", "ERROR"),
        ("node1:42:42 [0] NCCL WARN Cuda failure", "WARN"),
        ("loader ERROR: shard lost", "ERROR"),
        ('{"level": "warning", "msg": "an ERROR was retried"}', "WARN"),
        ("WARNING:root:x", "WARN"),
        ("E1225 10:00:00.1 123 a.py:1] x", "ERROR"),
        ("[rank0]:[W1225 10:00:00.123456789 socket.cpp:1] x", "WARN"),
        ("node:12:34 [0] NCCL WARN x", "WARN"),
        ("node:12:34 [0] NCCL INFO x", "INFO"),
        ("2026-01-01 10:00:00,1 - app - CRITICAL - x", "FATAL"),
        ("[INFO] no ERROR found", "INFO"),
        ("a.py:3: UserWarning: x", "WARN"),
        ("NCCL_DEBUG=INFO is set", ""),
        ("training error is 0.1", ""),
    ],
)
def test_severity_is_read_from_the_line(tailed, line, severity):
    log = tailed().write(line.encode() + b"\n")
    assert log.captured.logs[0].severity == severity


def test_truncation_rotation_and_replacement_are_followed_with_nothing_repeated(tailed, tmp_path):
    log = tailed().write(b"one\n")
    log.path.write_bytes(b"longer than before\n")
    assert rankscope.flush(60)
    log.path.write_bytes(b"two\n")
    assert rankscope.flush(60)
    with log.path.open("ab", buffering=0) as old:
        log.path.rename(tmp_path / "rotated")
        old.write(b"late\n")
    log.write(b"new\n")
    (tmp_path / "copy").write_bytes(b"new\nappended to a copy\n")
    os.replace(tmp_path / "copy", log.path)
    expected = ["one", "longer than before", "two", "late", "new", "appended to a copy"]
    assert log.finish() == expected


def test_truncation_under_a_writer_that_does_not_append(tailed):
    log = tailed()
    with log.path.open("wb", buffering=0) as writer:
        writer.write(b"x" * 999 + b"\n")
        assert rankscope.flush(60)
        os.truncate(log.path, 0)
        writer.write(b"after\n")
    assert log.finish() == ["x" * 999, "after"]


def test_500_mb_with_no_line_end_is_cut_and_marked_in_flat_memory(tmp_path):
    path = tmp_path / "endless.log"
    with path.open("wb") as file:
        file.write(b"start")
        file.seek(500 * 10**6)
        file.write(b"\nnext\n")
    python(f"""
        import tracemalloc
        from rankscope.testing import capture
        with capture() as captured:
            tracemalloc.start()
            rankscope.TailLog("t", {{0: {str(path)!r}}}, None).start().stop()
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
        first, second = captured.logs
        assert first.body.startswith("start") and first.body.endswith("cut at 64 KiB]")
        assert second.body == "next"
    """)


@pytest.mark.parametrize("journal", [pytest.param(False, marks=pytest.mark.slow), True])
def test_200_000_lines_at_once_all_arrive_in_order(tmp_path, collector, journal):
    expected = [f"line {number}" for number in range(200_000)]
    (tmp_path / "burst.log").write_text("\n".join(expected) + "\n")
    rankscope.configure(endpoint=collector.url, directory=tmp_path / "j" if journal else None)
    TailLog("t", {0: tmp_path / "burst.log"}, None).start().stop()
    assert rankscope.flush(200)
    assert [log.body for log in collector.logs] == expected
    times = [log.raw.time_unix_nano for log in collector.logs]
    assert times == sorted(set(times))


def test_a_stalled_collector_never_delays_dst_and_the_burst_waits_in_the_file(
    tmp_path, collector, monkeypatch
):
    monkeypatch.setitem(base.QUEUE_BYTES, "logs", 2**20)
    released, dst, path = threading.Event(), io.StringIO(), tmp_path / "burst.log"
    collector.answer = lambda request: released.wait() and None
    rankscope.configure(endpoint=collector.url)
    path.write_text("".join(f"{number:050}\n" for number in range(60_000)))
    TailLog("t", {0: path}, dst, log_line_filter=lambda line: int(line) % 2).start().stop()
    assert dst.getvalue().count("\n") == 30_000
    path.unlink()
    released.set()
    assert rankscope.flush(200)
    assert [int(log.body) for log in collector.logs] == list(range(1, 60_000, 2))


def test_tail_logfile_with_no_filter_writes_every_line(tmp_path):
    (path := tmp_path / "a.log").write_text("a\nb\n")
    finished, dst = threading.Event(), io.StringIO()
    finished.set()
    tail_logfile(">", str(path), dst, finished, 0.1)
    assert dst.getvalue() == ">a\n>b\n"


@pytest.mark.parametrize("exporting", [False, True])
def test_start_with_no_stop_drains_and_exits(tmp_path, collector, exporting):
    path = str(tmp_path / "a.log")
    script = f"""
        rankscope.TailLog("t", {{0: {path!r}}}, sys.stdout, interval_sec=3600).start()
        with open({path!r}, "w") as file:
            file.write("last words")
    """
    result = python(script, RANKSCOPE_SHUTDOWN_TIMEOUT=60, **collector.env if exporting else {})
    assert result.stdout == "[t0]:last words\n"
    assert [log.body for log in collector.logs] == ["last words"] * exporting


def test_one_thread_serves_every_file_and_one_failure_spares_the_rest(tmp_path, captured, caplog):
    files = {index: tmp_path / f"{index}.log" for index in range(50)}
    for index in range(1, 50):
        files[index].write_text(f"{index}\n")
    files[0].mkdir()
    with TailLog("many", files, None):
        assert sum("tail-many" in thread.name for thread in threading._active.values()) == 1
    assert sorted(int(log.body) for log in captured.logs) == list(range(1, 50))
    [failure] = caplog.records
    assert failure.name == "rankscope.tail_log" and "is a directory" in failure.getMessage()


def read_in_chunks(data, cuts):
    splitter, grouper, records = lines.LineSplitter(), Grouper(), []
    for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True):
        head, first, last = splitter.feed(chunk := data[start:end])
        records += zip(*grouper.feed(head + lines.decode_block(chunk[first:last])), strict=True)
    for found in (grouper.feed(splitter.flush(final=True)), grouper.flush()):
        records += zip(*found, strict=True)
    return records


pieces = st.one_of(
    st.binary(max_size=8),
    st.sampled_from([b"\n", b"\n", b"\r", b"\r\n", "€".encode(), b"\xef\xbb\xbf", b"x" * 40_000]),
    st.sampled_from([b"Traceback (most recent call last):\n", b"  File\n", b"ERROR ", b"E0101 1"]),
)


@given(st.lists(pieces, max_size=30).map(b"".join), st.integers())
def test_any_bytes_in_any_chunking_give_the_same_records(data, seed):
    draw = random.Random(seed)
    cuts = sorted(draw.sample(range(len(data) + 1), min(len(data), draw.randrange(60))))
    assert read_in_chunks(data, cuts) == read_in_chunks(data, [])
