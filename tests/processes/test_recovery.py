"""With the library alone: nothing is lost in silence, and no part stays down."""

import errno
import json
import os
import signal
import sys

import pytest

import rankscope
from rankscope import Event, EventSource
from rankscope._export.journal import layout
from support import cli, python, run, source, until, warnings_in
from support.telemetry import dumped

PATIENT = {"RANKSCOPE_SHUTDOWN_TIMEOUT": 60}


def record(n):
    rankscope.record(Event("e", EventSource.WORKER, metadata={"n": n}))


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_persistent_loader_workers_lose_nothing(collector, tmp_path, start_method):
    (script := tmp_path / "load.py").write_text(
        source(f"""
            import torch

            class Items(torch.utils.data.Dataset):
                def __len__(self):
                    return 200

                @prof(name="item")
                def __getitem__(self, index):
                    return index

            if __name__ == "__main__":
                loader = torch.utils.data.DataLoader(
                    Items(), 10, num_workers=2, persistent_workers=True,
                    multiprocessing_context={start_method!r},
                )
                for epoch in range(3):
                    assert len(list(loader)) == 20
        """)
    )
    result = run([sys.executable, script], **PATIENT, **collector.env)
    assert (collector.calls("item"), result.stderr) == (600, "")


def test_exec_loses_nothing(collector):
    python("put_metric('seen_total', 2); os.execvp('true', ['true'])", **PATIENT, **collector.env)
    assert collector.total("seen_total") == 2


@pytest.mark.parametrize("first", ["event('first')", ""])
@pytest.mark.parametrize("closed", [True, False])
def test_sigterm_ends_a_blocked_process_whose_event_loop_handled_signals(collector, first, closed):
    script = f"""
        import asyncio, ctypes
        {first}
        loop = asyncio.new_event_loop()
        loop.add_signal_handler(signal.SIGUSR1, loop.stop)
        put_metric("seen_total", 1)
        loop.call_later(0.01, os.kill, os.getpid(), signal.SIGUSR1)
        loop.run_forever()
        {"loop.close()" * closed}
        libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM)).start()
        libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)
    """
    assert python(script, check=False, **PATIENT, **collector.env).returncode == -signal.SIGTERM
    assert collector.total("seen_total") == 1


def test_resetting_the_sigterm_handler_leaks_nothing(tmp_path):
    script = """
        def resources():
            return len(os.listdir("/proc/self/fd")), threading.active_count()

        def reset():
            signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, print))
            rankscope.flush(60), event("e"), rankscope.flush(60)

        reset()
        before = resources()
        for _ in range(50):
            reset()
        assert resources() == before, (before, resources())
        os.kill(os.getpid(), signal.SIGTERM)
    """
    assert python(script, check=False, RANKSCOPE_DIR=tmp_path).returncode == -signal.SIGTERM


def test_a_fork_does_not_list_the_journal(tmp_path, collector):
    script = """
        event("parent")
        assert rankscope.flush(60)
        if os.fork() == 0:
            sys.addaudithook(
                lambda name, args: name in ("os.listdir", "os.scandir")
                and args[0] == os.environ["RANKSCOPE_DIR"]
                and print("listed")
            )
            event("child"), put_metric("m", 1)
            assert rankscope.flush(60)
            os._exit(0)
        assert os.wait()[1] == 0
    """
    assert python(script, RANKSCOPE_DIR=tmp_path, PYTHONUNBUFFERED=1, **collector.env).stdout == ""
    assert collector.events("child")


def test_a_slow_secret_pattern_never_holds_the_jobs_thread_or_the_gil(collector):
    """The pattern takes a second to give up on this text. The job must be done before it has."""
    script = """
        endless = "a" * 60 + "!"
        event("first", said=endless)
        for n in range(100):
            event("later", said=f"ticket-{n}")
        print('recorded', file=sys.stderr)
    """
    pattern = {"RANKSCOPE_SECRET_PATTERN": r"(a|aa)+$|ticket-\d+"}
    result = python(script, **pattern, **PATIENT, **collector.env)
    assert result.stderr.index("recorded") < result.stderr.index("pattern is too slow")
    assert "secret_pattern_timeout" in result.stderr
    assert [log.attributes["said"] for log in collector.logs] == ["***"] * 101
    assert not any(b"ticket-" in request.body for request in collector.requests)


@pytest.mark.parametrize("failures", [1, 5])
def test_the_journal_is_written_again_after_an_error(tmp_path, monkeypatch, caplog, failures):
    rankscope.configure(directory=tmp_path)
    record(0)
    left, write = [errno.EIO] * failures, os.write

    def failing(descriptor, data):
        if left and data.startswith(b"\xf5RSF"):
            raise OSError(left.pop(), "Input/output error")
        return write(descriptor, data)

    monkeypatch.setattr(os, "write", failing)
    record(1), record(2)
    until(lambda: rankscope.flush(60))
    record(3)
    rankscope.shutdown(60)
    assert [log.attributes["n"] for log in dumped(tmp_path).logs] == [0, 1, 2, 3]
    assert len(caplog.records) == 1
    assert not json.loads(cli("report", tmp_path, "--json").stdout)["incomplete"]


def test_the_shipper_and_a_tailer_outlast_a_want_of_descriptors(tmp_path, collector):
    script = f"""
        import resource
        from rankscope import TailLog
        event("first")
        assert rankscope.flush(60)
        file = open({str(tmp_path / "a.log")!r}, "w", buffering=1)
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        tail = TailLog("t", {{0: file.name}}, None).start()
        event("during"), print("a line", file=file)
        assert not rankscope.flush(1)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        tail.stop()
    """
    python(script, RANKSCOPE_DIR=tmp_path / "j", **PATIENT, **collector.env)
    assert {"first", "during", "a line"} <= {log.body for log in collector.logs}


def test_a_web_page_is_no_delivery(tmp_path, collector):
    page = (200, {"content-type": "text/html"}, b"\n<!DOCTYPE html><title>Sign in</title>")
    collector.answer = lambda request: page
    said = warnings_in(python("event('e')", RANKSCOPE_DIR=tmp_path, **collector.env).stderr)
    assert "a web page" in said[0] and "rankscope replay" in said[-1]
    collector.answer = lambda request: (200, {"content-type": "application/json"}, b"{}")
    assert cli("replay", tmp_path, **collector.env).stdout == "sent 2 items\n"


def test_metrics_are_kept_when_the_wall_clock_steps_back(tmp_path, spawn, collector):
    script = """
        put_metric("seen_total", 1)
        assert rankscope.flush(60)
        real = time.time_ns
        time.time_ns = lambda: real() - 3600 * 10**9
        put_metric("seen_total", 1)
        print("recorded"), time.sleep(600)
    """
    process = spawn(script, RANKSCOPE_DIR=tmp_path, OTEL_METRIC_EXPORT_INTERVAL=3_600_000)
    process.stdout.readline()
    until(lambda: dumped(tmp_path).total("seen_total") == 2)
    process.kill(), process.wait()
    cli("replay", tmp_path, **collector.env)
    in_time = sorted(collector.points, key=lambda point: point.raw.time_unix_nano)
    assert [point.value for point in in_time] == [1, 2]


def test_the_shipper_keeps_only_the_name_of_a_dead_writer(tmp_path):
    python("event('e')", RANKSCOPE_DIR=tmp_path)
    [writer] = {name for name, _ in layout.streams(str(tmp_path))}
    skipped = {writer, "evicted long ago"}
    assert (layout.streams(str(tmp_path), skipped=skipped), skipped) == ({}, {writer})
