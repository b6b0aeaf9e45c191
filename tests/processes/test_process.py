"""Exit, signals, forks and secrets, on real processes."""

import signal
import sys
from itertools import product

import psutil
import pytest

import rankscope
from rankscope._base.errors import Guard
from support import PROTOCOLS, free_address, python, quick_among, run, source, until, warnings_in
from support.telemetry import dumped

# A loaded machine must not turn a slow delivery into a failed test.
PATIENT = {"RANKSCOPE_SHUTDOWN_TIMEOUT": 60, "OTEL_METRIC_EXPORT_INTERVAL": 3_600_000}
MODES = ("journal", "direct")


@pytest.fixture(params=MODES)
def mode(request, tmp_path):
    return {"RANKSCOPE_DIR": tmp_path / "journal"} if request.param == "journal" else {}


@pytest.mark.parametrize(
    ("protocol", "mode", "collector_is"),
    quick_among(
        product(PROTOCOLS, MODES, ("refusing", "silent")),
        ("http/protobuf", "journal", "silent"),
        ("http/protobuf", "direct", "refusing"),
        ("grpc", "direct", "silent"),
    ),
    indirect=["protocol", "mode"],
)
def test_exit_waits_for_one_deadline_in_all(silent_url, protocol, mode, collector_is):
    """Adds up the waits that exit asks for, which no load on this machine can inflate."""
    script = """
        from rankscope._base.system import threads

        class Clock:
            monotonic, perf_counter = time.monotonic, time.perf_counter

            def sleep(seconds):
                if threading.current_thread() is threading.main_thread():
                    print(seconds, flush=True)
                time.sleep(seconds)

        threads.time = Clock
        with rankscope.span("s"):
            event("e"), put_metric("m", 1)
        sys.exit(3)
    """
    url = silent_url if collector_is == "silent" else f"http://{free_address()}"
    result = python(
        script,
        check=False,
        OTEL_EXPORTER_OTLP_ENDPOINT=url,
        OTEL_EXPORTER_OTLP_PROTOCOL=protocol,
        OTEL_EXPORTER_OTLP_TIMEOUT=3600,  # So that waiting for the network would hang the test.
        **mode,
    )
    assert result.returncode == 3
    assert 0 < sum(map(float, result.stdout.split())) <= 2.5
    last_words = warnings_in(result.stderr)[-1]
    assert ("rankscope replay" if mode else "1 log record (shutdown)") in last_words


def test_flush_and_shutdown_give_up_on_a_silent_port_and_say_so(silent_url, protocol, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "3600")
    rankscope.configure(endpoint=silent_url, protocol=protocol)
    rankscope.put_metric("m", 1)
    assert rankscope.flush(0.5) is False
    assert rankscope.shutdown(0.1) is False


@pytest.mark.parametrize("mode", quick_among(MODES, "direct"), indirect=True)
def test_memory_stays_flat_against_a_silent_collector_and_the_loss_is_counted(silent_url, mode):
    script = """
        import psutil
        work = prof(abs)

        def burst():
            for n in range(12_000):
                event("e", text=str(n) * 1000)
            for n in range(500_000):
                work(n), put_metric("m", n)
            return psutil.Process().memory_info().rss

        sizes = [burst() for _ in range(4)]
        assert sizes[-1] - sizes[1] < 15e6, sizes
    """
    result = python(
        script, OTEL_EXPORTER_OTLP_ENDPOINT=silent_url, RANKSCOPE_SHUTDOWN_TIMEOUT=0.1, **mode
    )
    assert ("rankscope replay" if mode else "(queue_full)") in result.stderr


RECORD_AND_WAIT = """
        for n in range(3000):
            event("e"), put_metric("seen_total", 1)
        with rankscope.span("open"):
            print("ready")
            {wait}
"""


def assert_all_arrived(collector):
    assert (len(collector.events("e")), collector.total("seen_total")) == (3000, 3000)


@pytest.mark.parametrize("wait", ["time.sleep(600)", "while True: prof(abs)(1)"])
def test_sigterm_delivers_everything_and_the_process_dies_of_it(spawn, collector, mode, wait):
    process = spawn(RECORD_AND_WAIT.format(wait=wait), **PATIENT, **mode, **collector.env)
    process.stdout.readline()
    process.terminate()
    assert process.wait() == -signal.SIGTERM
    assert_all_arrived(collector)
    [closed] = [span for span in collector.spans if span.name == "open"]
    assert closed.attributes["rankscope.unfinished"] is True


def test_sigterm_while_blocked_in_a_collective(spawn, collector, tmp_path):
    join = f"""
        import torch, torch.distributed as dist
        store = "file://{tmp_path}/store"
        dist.init_process_group("gloo", store, rank=int(os.environ["RANK"]), world_size=2)
    """
    spawn(join + "    time.sleep(600)", RANK=1)
    wait = "work = dist.all_reduce(torch.ones(1), async_op=True); print('waiting'); work.wait()"
    process = spawn(join + RECORD_AND_WAIT.format(wait=wait), RANK=0, **PATIENT, **collector.env)
    until(lambda: process.stdout.readline() == "waiting\n")
    until(lambda: psutil.Process(process.pid).status() == "sleeping" and collector.logs)
    process.terminate()
    assert process.wait() == -signal.SIGTERM
    assert_all_arrived(collector)


@pytest.mark.parametrize(
    ("installed", "ending", "status"),
    [
        ("before", "sys.exit(7)", 7),
        ("before", "signal.signal(15, signal.SIG_DFL), os.kill(os.getpid(), 15)", -15),
        ("after", "sys.exit(7)", 7),
        ("after", "os._exit(8)", 8),
    ],
)
def test_the_applications_handler_still_runs(spawn, collector, installed, ending, status):
    script = f"""
        {"event('first')" if installed == "after" else ""}
        previous = signal.signal(signal.SIGTERM, lambda *_: (print("handled"), {ending}))
        assert previous is signal.SIG_DFL
    """
    # Python leaves a signal that comes just before a sleep unhandled until that sleep is over.
    script += RECORD_AND_WAIT.format(wait="while True: time.sleep(0.1)")
    process = spawn(script, **PATIENT, **collector.env)
    process.stdout.readline()
    process.terminate()
    assert (process.wait(), process.stdout.read()) == (status, "handled\n")
    assert_all_arrived(collector)


def test_a_handler_that_carries_on_is_not_killed(collector):
    script = """
        import asyncio
        event("first")

        async def main():
            stop = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
            os.kill(os.getpid(), signal.SIGTERM)
            await stop.wait()

        asyncio.run(main())
        event("survived")
    """
    python(script, **PATIENT, **collector.env)
    assert collector.events("survived")


@pytest.mark.parametrize(("switch", "caught"), [("1", True), ("0", False)])
def test_the_switch_leaves_signals_alone(tmp_path, switch, caught):
    script = "event('e'); import _signal; print(_signal.set_wakeup_fd(-1) != -1)"
    assert (
        python(script, RANKSCOPE_DIR=tmp_path, RANKSCOPE_HANDLE_SIGNALS=switch).stdout
        == f"{caught}\n"
    )


def test_terminating_a_child_at_once_never_kills_the_parent(tmp_path):
    script = """
        event("parent")
        for _ in range(100):
            if (pid := os.fork()) == 0:
                time.sleep(600)
            os.kill(pid, signal.SIGTERM)
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGTERM
    """
    python(script, RANKSCOPE_DIR=tmp_path)


@pytest.mark.parametrize(
    ("protocol", "mode", "start_method"),
    quick_among(
        product(PROTOCOLS, MODES, ("fork", "spawn")),
        ("http/protobuf", "journal", "spawn"),
        ("grpc", "direct", "fork"),
    ),
    indirect=["protocol", "mode"],
)
def test_a_dataloaders_workers_give_exact_counts(
    collectors, protocol, mode, tmp_path, start_method
):
    sink = collectors(protocol).start()
    (script := tmp_path / "load.py").write_text(
        source(f"""
            import torch

            class Items(torch.utils.data.Dataset):
                def __len__(self):
                    return 40

                @prof
                def __getitem__(self, index):
                    event("item", index=index)
                    return index

            if __name__ == "__main__":
                for index in range(10):
                    Items()[index]
                assert rankscope.flush(60)
                loader = torch.utils.data.DataLoader(
                    Items(), num_workers=2, multiprocessing_context={start_method!r}
                )
                assert sum(loader) == sum(range(40))
        """)
    )
    result = run([sys.executable, script], **PATIENT, **mode, **sink.env)
    assert not warnings_in(result.stderr)
    counts = [point.value for point in sink.latest("rankscope.prof.calls")]
    assert (sorted(counts), len(sink.events("item"))) == ([10, 20, 20], 50)


@pytest.mark.parametrize(
    ("protocol", "mode", "forks"),
    [
        ("http/protobuf", "journal", 40),
        ("grpc", "direct", 40),
        *quick_among(product(PROTOCOLS, MODES, [200])),
    ],
    indirect=["protocol", "mode"],
)
def test_forks_under_threaded_load_neither_deadlock_nor_miscount(collectors, protocol, mode, forks):
    sink = collectors(protocol).start()
    script = f"""
        work, stop = prof(abs, name="work"), threading.Event()

        def load():
            while not stop.wait(0.002):
                with rankscope.span("load"):
                    put_metric("load", 1.0), event("load")

        threads = [threading.Thread(target=load, daemon=True) for _ in range(3)]
        for n in range(10):
            work(n)
        for thread in threads:
            thread.start()
        for n in range({forks}):
            if (pid := os.fork()) == 0:
                work(n), event("child")
                os._exit(5)
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 5
        stop.set()
    """
    python(script, **PATIENT, **mode, **sink.env)
    assert (sink.calls("work"), len(sink.events("child"))) == (10 + forks, forks)


def test_a_root_handler_at_debug_does_not_feed_back(collector, tmp_path):
    script = f"""
        import logging
        path = {str(tmp_path / "root.log")!r}
        handlers = [rankscope.events.get_logging_handler("otlp"), logging.FileHandler(path)]
        logging.basicConfig(level=logging.DEBUG, handlers=handlers, format="%(message)s")
        with rankscope.TailLog("t", {{0: path}}, None):
            logging.info("once")
            for _ in range(5):
                assert rankscope.flush(60)
    """
    python(script, **PATIENT, **collector.env)
    assert [log.body for log in collector.logs] == ["once", "once"]


def test_torchs_signal_exception_passes_through_guards():
    from torch.distributed.elastic.multiprocessing import SignalException

    with pytest.raises(SignalException), Guard("anything"):
        raise SignalException("got SIGTERM", signal.SIGTERM)


@pytest.mark.slow
def test_a_seeded_training_gives_bit_identical_losses_on_and_off(collector, tmp_path):
    script = """
        import random, numpy, torch
        random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
        nn = torch.nn
        model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 1))
        optimizer = torch.optim.Adam(model.parameters())

        @prof
        def step():
            noise = random.random() + numpy.random.rand()
            loss = (model(torch.randn(16, 8)) - noise).square().mean()
            optimizer.zero_grad(), loss.backward(), optimizer.step()
            put_metric("loss", loss), event("step", loss=loss)
            return loss.item()

        for n in range(100):
            print(step().hex())
            if n % 10 == 0:
                rankscope.flush(60)
    """
    off = python(script).stdout
    assert python(script, **PATIENT, **collector.env).stdout == off
    assert python(script, RANKSCOPE_DIR=tmp_path, **PATIENT, **collector.env).stdout == off
    assert len(collector.events("step")) == 200 and len(set(off.split())) == 100


LEAK = """
    said = f"{{os.environ['HF_TOKEN']}} https://ann:hunter2@host/x?api_key=k3y&page=2 ticket-4711"
    said += " " + os.environ["TOKENIZERS_PARALLELISM"]
    with open({log!r}, "w") as file:
        print(said, file=file)
    with rankscope.TailLog("t", {{0: {log!r}}}, sys.stdout):
        try:
            with rankscope.span("s", said=said):
                event("e", nested={{"said": [said]}})
                put_metric("m", 1, attributes={{"said": said}})
                raise ValueError(said)
        except ValueError:
            pass
"""


@pytest.mark.parametrize("masking", [True, False])
def test_secrets_are_masked_in_exported_and_journalled_text(collector, tmp_path, masking):
    result = python(
        LEAK.format(log=str(tmp_path / "a.log")),
        HF_TOKEN="hf_abcdefgh",
        TOKENIZERS_PARALLELISM="disabled",
        RANKSCOPE_SECRET_PATTERN=r"ticket-\d+",
        RANKSCOPE_MASK_SECRETS=int(masking),
        RANKSCOPE_DIR=tmp_path / "j",
        **PATIENT,
        **collector.env,
    )
    stored = b"".join(path.read_bytes() for path in (tmp_path / "j").iterdir())
    for data in (stored, b"".join(request.body for request in collector.requests)):
        for secret in (b"hf_abcdefgh", b"hunter2", b"k3y", b"ticket-4711"):
            assert (secret in data) != masking
        assert (b"*** https://***@host/x?api_key=***&page=2 *** disabled" in data) == masking
    assert "hunter2" in result.stdout


def test_what_the_jobs_own_signal_handler_raises_reaches_the_job(tmp_path):
    script = """
        def ring(*_):
            raise TimeoutError

        event("first")
        signal.signal(signal.SIGALRM, ring)
        for _ in range(50):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.003)
                while True:
                    event("e")
            except TimeoutError:
                pass
    """
    assert "journal" not in python(script, RANKSCOPE_DIR=tmp_path).stderr


def test_sigterm_ends_a_process_that_is_inside_a_log_handler_with_something_to_report(
    spawn, silent_url
):
    script = """
        import logging

        class Slow(logging.Handler):
            def emit(self, record):
                print("ready"), time.sleep(600)

        logging.getLogger().addHandler(Slow())
        event("e"), logging.error("holding the handler's lock")
    """
    process = spawn(script, OTEL_EXPORTER_OTLP_ENDPOINT=silent_url, RANKSCOPE_SHUTDOWN_TIMEOUT=0.1)
    process.stdout.readline()
    process.terminate()
    assert process.wait() == -signal.SIGTERM


def test_a_stalled_console_neither_holds_nor_aborts_exit(spawn, tmp_path):
    (log := tmp_path / "a.log").write_text("line\n" * 100_000)
    start = f"rankscope.TailLog('t', {{0: {str(log)!r}}}, sys.stdout).start()"
    settings = {"RANKSCOPE_DIR": tmp_path / "j", "RANKSCOPE_SHUTDOWN_TIMEOUT": 0.2}
    assert spawn(start, **settings).wait() == 0


def test_a_slow_exit_handler_does_not_use_up_the_deadline(tmp_path):
    script = """
        import atexit
        atexit.register(lambda: (time.sleep(2.1), put_metric("late_total", 1)))
        event("e")
    """
    python(script, RANKSCOPE_DIR=tmp_path)
    assert dumped(tmp_path).total("late_total") == 1


def test_sigterm_is_watched_even_if_the_first_use_was_on_another_thread(collector):
    script = """
        (thread := threading.Thread(target=event, args=("first",))).start(), thread.join()
        event("last"), os.kill(os.getpid(), signal.SIGTERM)
    """
    assert python(script, check=False, **PATIENT, **collector.env).returncode == -signal.SIGTERM
    assert collector.events("last")


def test_a_secret_that_is_set_after_start_up_is_masked(captured, monkeypatch):
    monkeypatch.setenv("LATE_TOKEN", "arrived-late")
    rankscope.record(rankscope.Event("e", "WORKER", metadata={"said": "it is arrived-late"}))
    assert captured.events[0].attributes["said"] == "it is ***"


def test_a_fork_while_another_thread_first_touches_rankscope_does_not_hang():
    script = """
        importing = threading.Event()

        class Slow:
            def find_spec(name, path, target):
                if name == "rankscope._instruments.tail.lines":
                    importing.set(), time.sleep(0.3)

        sys.meta_path.insert(0, Slow)
        threading.Thread(target=lambda: rankscope.TailLog).start()
        importing.wait()
        if (pid := os.fork()) == 0:
            signal.alarm(60), rankscope.TailLog, os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
    """
    python(script)


def test_a_child_can_start_even_if_the_fork_gave_up_waiting_for_another_thread(tmp_path):
    script = """
        from rankscope._base.system import forks
        forks._PATIENCE_S, held = 0.01, threading.Event()

        def hold():
            with forks.importing, rankscope._telemetry.runtime._lock:
                held.set(), time.sleep(600)

        threading.Thread(target=hold, daemon=True).start()
        held.wait()
        if (pid := os.fork()) == 0:
            signal.alarm(60), rankscope.TailLog, event("child"), os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
    """
    python(script, RANKSCOPE_DIR=tmp_path)
    assert dumped(tmp_path).events("child")
