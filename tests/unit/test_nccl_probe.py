"""The probes on a stand-in for a CUDA build of torch. None of this needs, or proves, a GPU."""

import http.server
import pickle
import socketserver
import sys
import threading
from types import ModuleType, SimpleNamespace

import pytest

from rankscope._probes import collectives
from rankscope._probes.cuda_graphs import CudaGraphs
from rankscope._probes.nccl_dump import ask_server
from rankscope._probes.probe import Moment
from support import until
from support.simulated import Recorder

STALLED, ABNORMAL = Moment(5.0, True), Moment(5.0, True, requested=True)


class CudaBuild:
    """A dump of entries asks CUDA about those that are pending, and CUDA may hang."""

    def __init__(self):
        self.recorder = Recorder({"0": [0, 1]}).train()
        self.cuda_answers, self.queries_with_the_gil, self.queries = threading.Event(), 0, 0

    def _dump(self, with_entries):
        dump = self.recorder.dump if with_entries else {"pg_status": self.recorder.status}
        return pickle.dumps(dump)

    def _dump_nccl_trace(self, with_entries, with_frames, only_active):
        self.queries_with_the_gil += with_entries and not self.recorder.entries[-1]["retired"]
        return self._dump(with_entries)

    def _WorkerServer(self, path):
        build = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                build.queries += 1
                build.cuda_answers.wait()
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n" + build._dump(True))

        server = socketserver.UnixStreamServer(path, Handler)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server


@pytest.fixture
def cuda(monkeypatch):
    build, torch, graphs = CudaBuild(), ModuleType("torch"), ModuleType("torch.cuda.graphs")
    torch.__version__, torch._C = "2.13.0+cu130", SimpleNamespace(_distributed_c10d=build)
    methods = dict.fromkeys(("replay", "capture_begin", "capture_end"), lambda self: None)
    graphs.CUDAGraph = type("CUDAGraph", (), methods)
    world = SimpleNamespace(default_pg=0, pg_group_ranks={0: [0, 1]}, pg_names={0: "0"})
    c10d = SimpleNamespace(is_initialized=lambda: True, _world=world)
    for name, module in (("", torch), (".cuda.graphs", graphs)):
        monkeypatch.setitem(sys.modules, f"torch{name}", module)
    monkeypatch.setitem(sys.modules, "torch.distributed.distributed_c10d", c10d)
    build.graphs, build.graph = CudaGraphs(), graphs.CUDAGraph()
    build.probe = collectives.FlightRecorder(build.graphs.is_capturing)
    yield build
    build.cuda_answers.set()


def test_a_dump_that_hangs_in_cuda_blocks_no_probe_and_is_asked_for_once(cuda):
    cuda.recorder.call(stage="queued")
    before = cuda.probe.progress()
    assert cuda.probe.read(STALLED) == {"pending": True} and cuda.queries == 0
    assert [cuda.probe.read(ABNORMAL) for _ in range(3)] == [{"pending": True}] * 3
    assert cuda.probe.progress() == before and until(lambda: cuda.queries) == 1
    cuda.cuda_answers.set()
    assert until(lambda: cuda.probe.read(ABNORMAL).get("oldest")) == ("nccl:0:0", 6)
    assert (cuda.queries, cuda.queries_with_the_gil) == (1, 0)


def test_a_rank_with_nothing_pending_gives_its_entries_at_once(cuda):
    cuda.probe.progress()
    assert cuda.probe.read(STALLED)["last"] == ("nccl:0:0", 5) and cuda.queries == 0


def test_cuda_is_left_alone_during_a_capture_and_a_replay_is_progress(cuda):
    cuda.cuda_answers.set(), cuda.recorder.call(stage="queued"), cuda.probe.progress()
    cuda.graph.capture_begin()
    assert cuda.probe.read(ABNORMAL) == {"pending": True} and cuda.queries == 0
    cuda.graph.capture_end(), cuda.graph.replay(), cuda.graph.replay()
    assert until(lambda: cuda.probe.read(ABNORMAL).get("oldest")) and cuda.graphs.progress() == 2


def test_counters_that_a_batch_sets_back_are_progress(cuda):
    before = cuda.probe.progress()
    cuda.recorder.batch()
    assert cuda.probe.progress() > before and cuda.probe.read(Moment(0.0)) == {"pending": False}


@pytest.mark.parametrize(
    ("version", "given", "expected"),
    [
        ("2.4.1", {}, {"TORCH_NCCL_TRACE_BUFFER_SIZE": "2000"}),
        ("2.10.0a0+git1", {}, {"TORCH_FR_BUFFER_SIZE": "2000"}),
        ("2.9.1", {"TORCH_NCCL_TRACE_BUFFER_SIZE": "0"}, {}),
        ("2.11.0", {}, {}),
    ],
)
def test_the_recorder_is_turned_on_unless_the_user_chose(monkeypatch, version, given, expected):
    monkeypatch.setattr("os.environ", variables := dict(given))
    collectives.turn_recorder_on(SimpleNamespace(__version__=version))
    assert variables == given | expected


def test_the_real_torch_answers_on_its_control_plane():
    import torch

    assert ask_server(torch._C._distributed_c10d, "ping") == b"pong"
