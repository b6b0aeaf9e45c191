"""Jobs that waste time in a known way, and healthy ones that look like them. The argument picks."""

import os
import queue
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.request import urlopen

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

RANK = int(os.environ["RANK"])


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 8), nn.Linear(8, 50)

    def forward(self, tokens):
        time.sleep(tokens.numel() * 1e-4)
        return self.head(self.embedding(tokens))

    @torch.no_grad()
    def generate(self, tokens, new):
        for _ in range(new):
            tokens = torch.cat([tokens, self(tokens[:, -8:])[:, -1:].argmax(-1)], 1)
        return tokens


class Rows(torch.utils.data.Dataset):
    def __init__(self, length, read_s=0.0):
        self.length, self.read_s = length, read_s

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.read_s)
        return torch.randint(50, (16,))


def open_archive(worker):
    time.sleep(0.5)


def count_words(seconds):
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        "a few words".title()


def batch(length=16):
    return torch.randint(50, (4, length))


def trainer():
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(Language())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(tokens):
        optimizer.zero_grad()
        model(tokens).square().mean().backward()
        optimizer.step()

    return step


def until_told(most=10**6):
    """Counts until the test makes the file `enough`. All ranks stop together."""
    for count in range(most):
        is_done = torch.tensor(Path("enough").exists(), dtype=torch.int32)
        if dist.is_initialized():
            dist.all_reduce(is_done)
        if is_done:
            return
        yield count


def every_rank():
    step = trainer()
    for _ in range(int(os.environ.get("STEPS", 100))):
        step(batch())
        count_words(float(os.environ.get("COUNT_S", 0.03)))


def one_rank():
    step = trainer()
    for _ in until_told(400):
        step(batch())
        count_words(0.04 * RANK)


def more_tokens():
    step = trainer()
    for _ in until_told(400):
        step(batch(32 + 128 * RANK))


def later():
    step = trainer()
    for count in until_told(900):
        step(batch(48))
        count_words(0.03 * (count > 300))


def epochs(loader, most=12):
    step = trainer()
    for _ in until_told(most):
        for tokens in loader():
            step(tokens)


def restarts():
    loader = DataLoader(Rows(40), 4, num_workers=1, worker_init_fn=open_archive)
    epochs(lambda: loader)


def spawned():
    loader = DataLoader(Rows(40, 0.01), 4, num_workers=1, multiprocessing_context="spawn")
    epochs(lambda: loader, 4)


def rebuilt():
    options = {"num_workers": 2, "worker_init_fn": open_archive, "persistent_workers": True}
    epochs(lambda: DataLoader(Rows(40), 4, **options))


def slow_rows():
    """Its workers start anew each epoch too, but that is not where the time goes."""
    loader = DataLoader(Rows(32, 0.06), 4, num_workers=2)
    epochs(lambda: loader, 8)


def prefetched():
    def read_shard():
        while True:
            time.sleep(0.04)
            ready.put(batch())

    step, ready = trainer(), queue.Queue(2)
    threading.Thread(target=read_shard, daemon=True).start()
    for _ in until_told(200):
        step(ready.get())


def compiled(function, inputs):
    step, function = trainer(), torch.compile(function, backend="eager", dynamic=False)
    for arguments in inputs:
        function(*arguments)
        step(batch())


def scale(values, factor):
    return values.sin() * factor


def reaches_limit():
    compiled(scale, ((torch.ones(4), count) for count in range(40)))


def few_lengths():
    compiled(scale, ((torch.ones(4 + count % 5), 2) for count in range(60)))


def pinned():
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    step = trainer()
    for _ in until_told(200):
        step(batch(2))
        until = time.thread_time() + 0.02
        while time.thread_time() < until:
            pass


def threads():
    torch.set_num_threads(4 * os.cpu_count())
    step, square = trainer(), torch.ones(700, 700)
    for _ in until_told(200):
        step(batch(2))
        (square @ square).tanh()


def on_a_stand_in_gpu():
    from support.fake_cuda import FakeCuda

    gpu, model, synchronize = FakeCuda(real_time=True).install(), Language(), time.sleep
    gpu.start()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(80):
        gpu.tensor(model(batch(2)).sum()).backward()
        optimizer.step()
        synchronize(0.06)
        count_words(0.02)
    assert not gpu.violations


def generation():
    dist.init_process_group("gloo")
    model = Language().eval()
    for _ in until_told(150):
        model.generate(batch(8), 5)
        count_words(float(os.environ.get("COUNT_S", 0)) * RANK)


def evaluation():
    dist.init_process_group("gloo")
    model, rows = Language(), Rows(2000)
    with torch.no_grad():
        for tokens in DataLoader(rows, 10, sampler=DistributedSampler(rows)):
            model(tokens), model(tokens.flip(1))


def features_first():
    frozen = Language()
    with torch.no_grad():
        for _ in range(150):
            frozen(batch())
    step = trainer()
    for _ in range(30):
        step(batch(64))


def traced():
    model = nn.Sequential(nn.Linear(4, 4))
    for _ in range(3):
        graph = torch.jit.trace(model, torch.ones(2, 4)).graph
        assert "aten::size" not in str(graph), graph
        for _ in range(10):
            model(torch.ones(2, 4))


def stuck_generation():
    model = Language()
    for count in range(100):
        model.generate(batch(8), 2)
        time.sleep(1000 * (count == 50))


def idle_server():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            model.generate(batch(8), 2)
            self.send_response(200)
            self.end_headers()

    def ask():
        for _ in range(30):
            urlopen(f"http://127.0.0.1:{server.server_port}").close()
        time.sleep(float(os.environ["IDLE_S"]))
        server.shutdown()

    model, server = Language(), ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    model.generate(batch(8), 2)
    threading.Thread(target=ask).start()
    server.serve_forever()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
        time.sleep(0.3)  # Exiting while a gloo thread still frees its last work can abort.
