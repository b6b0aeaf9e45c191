"""The probes on a stand-in for a CUDA build of torch. None of this needs, or proves, a GPU."""

import http.server
import pickle
import socketserver
import sys
import threading
from types import ModuleType, SimpleNamespace

import pytest

from rankscope._instruments.accelerator import DeviceUsage
from rankscope._model.parts.collectives import Collectives
from rankscope._probes import collectives
from rankscope._probes.cuda_graphs import CudaGraphProbe
from rankscope._probes.nccl_dump import ask_server
from rankscope._probes.probe import Moment
from support import until
from support.simulated import Recorder

STALLED, ABNORMAL = Moment(5.0), Moment(5.0, requested=True)


class CudaBuild:
    """A dump of entries asks CUDA about those that have not retired, and CUDA may hang."""

    def __init__(self):
        self.recorder = Recorder({"0": [0, 1]}).train()
        self.cuda_answers, self.queries_with_the_gil, self.queries = threading.Event(), 0, 0
        self.reads = 0

    def _dump(self, with_entries):
        dump = self.recorder.dump if with_entries else {"pg_status": self.recorder.status}
        return pickle.dumps(dump)

    def _dump_nccl_trace(self, with_entries, with_frames, only_active):
        self.queries_with_the_gil += with_entries
        self.reads += 1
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


class Group:
    enqueued = 0

    def _get_sequence_number_for_group(self):
        return self.enqueued


def graph_class(*more):
    methods = dict.fromkeys(("replay", "capture_begin", "capture_end", *more), lambda self: None)
    return type("Graph", (), methods)


@pytest.fixture
def cuda(monkeypatch):
    build, torch = CudaBuild(), ModuleType("torch")
    torch.__version__, torch._C = "2.13.0+cu130", SimpleNamespace(_distributed_c10d=build)
    torch.version = SimpleNamespace(hip=None)
    graphs, generic = ModuleType("torch.cuda.graphs"), ModuleType("torch.accelerator.graphs")
    graphs.CUDAGraph, generic.Graph = graph_class("capture_end_pre"), graph_class()
    world = SimpleNamespace(pg_group_ranks={}, pg_names={}, pg_map={})
    c10d = SimpleNamespace(is_initialized=lambda: True, _world=world)

    def make_group(ranks=(0, 1), backend="nccl"):
        group = Group()
        world.pg_group_ranks, world.pg_names = {group: list(ranks)}, {group: "0"}
        world.pg_map = {group: (backend, None)}
        return group

    for module in (torch, graphs, generic):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(sys.modules, "torch.distributed.distributed_c10d", c10d)
    monkeypatch.setattr("rankscope._instruments.accelerator.usage", DeviceUsage())
    build.torch, build.c10d, build.make_group, build.group = torch, c10d, make_group, make_group()
    build.graphs, build.probe = CudaGraphProbe(), collectives.CollectivesProbe()
    build.graph, build.generic_graph = graphs.CUDAGraph(), generic.Graph()
    yield build
    build.cuda_answers.set()


PENDING, IDLE = (Collectives(pending=each, on_device=True) for each in (True, False))


def test_a_dump_that_hangs_in_cuda_blocks_no_probe_and_is_asked_for_once(cuda):
    cuda.recorder.call(stage="queued")
    before = cuda.probe.progress()
    assert cuda.probe.read(STALLED) == PENDING and cuda.queries == 0
    assert [cuda.probe.read(ABNORMAL) for _ in range(3)] == [PENDING] * 3
    assert cuda.probe.progress() == before and until(lambda: cuda.queries) == 1
    cuda.cuda_answers.set()
    assert until(lambda: cuda.probe.read(ABNORMAL).oldest) == ("nccl:0:0", 6)
    assert (cuda.queries, cuda.queries_with_the_gil) == (1, 0)


def test_entries_are_never_read_with_the_gil_even_if_the_counters_show_nothing_pending(cuda):
    cuda.recorder.timing = True
    cuda.recorder.train().call(stage="queued"), cuda.cuda_answers.set(), cuda.probe.progress()
    assert cuda.probe.read(Moment(0.0, failing=True, ending=True)) == IDLE and cuda.queries == 0
    assert until(lambda: cuda.probe.read(ABNORMAL).oldest) == ("nccl:0:0", 11)
    assert cuda.queries_with_the_gil == 0


@pytest.mark.parametrize(
    ("kind", "end"),
    [("graph", "capture_end"), ("graph", "capture_end_pre"), ("generic_graph", "capture_end")],
)
def test_cuda_is_left_alone_during_a_capture_and_a_replay_is_progress(cuda, kind, end):
    cuda.cuda_answers.set(), cuda.recorder.call(stage="queued"), cuda.probe.progress()
    (graph := getattr(cuda, kind)).capture_begin()
    assert cuda.probe.read(ABNORMAL) == PENDING and cuda.queries == 0
    getattr(graph, end)(), graph.replay(), graph.replay()
    assert until(lambda: cuda.probe.read(ABNORMAL).oldest) and cuda.graphs.progress() == 2


def test_on_rocm_progress_is_seen_without_reading_the_recorder(cuda):
    cuda.torch.version.hip = "7.0"
    before = cuda.probe.progress()
    assert cuda.probe.progress() == before
    cuda.group.enqueued += 1
    assert cuda.probe.progress() > before and cuda.reads == 0


def test_a_group_that_takes_an_old_name_has_its_own_members_and_no_history(cuda):
    cuda.cuda_answers.set(), cuda.probe.progress()
    cuda.make_group(ranks=(0, 2))
    cuda.recorder.groups = {"destroyed": [], "0": [0, 2]}
    cuda.recorder.call(stage="queued"), cuda.probe.progress()
    [group] = until(lambda: cuda.probe.read(ABNORMAL).groups).values()
    assert group.ranks == [0, 2] and len(group.recent) == 1


@pytest.mark.parametrize("switch", ["backend", "variable", "torchcomms"])
def test_a_backend_that_has_no_recorder_is_told_of(cuda, monkeypatch, switch):
    cuda.make_group(backend="cpu:gloo,cuda:nccl2" if switch == "backend" else "nccl")
    cuda.c10d._nccl2_options = None
    cuda.c10d._use_torchcomms_enabled = lambda: switch == "torchcomms"
    monkeypatch.setenv("TORCH_DIST_USE_NCCL2", str(int(switch == "variable")))
    cuda.probe.progress()
    expected = "torchcomms" if switch == "torchcomms" else "nccl2"
    assert cuda.probe.read(STALLED).unrecorded == expected


def test_counters_that_a_batch_sets_back_are_progress(cuda):
    before = cuda.probe.progress()
    cuda.recorder.batch()
    assert cuda.probe.progress() > before and cuda.probe.read(Moment(0.0)) == IDLE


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
