"""Ways to step an optimizer, and to compile. For each it prints what a run must not change.

Under rankscope it also prints how many steps were counted.
"""

import gc
import hashlib
import inspect
import json
import os
import pickle
import sys
import time

import job_device
import torch
import torch.distributed as dist
from job_device import DEVICE
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.optim import ZeroRedundancyOptimizer

STEPS = 6
BACKEND = os.environ.get("BACKEND", "aot_eager")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 1))

    def forward(self, batch):
        return self.layers(batch)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def loss_of(model, batch=None):
    return model(torch.randn(4, 8) if batch is None else batch).square().mean()


def train(model, update):
    for batch in torch.utils.data.DataLoader(torch.randn(STEPS * 4, 8), 4):
        loss_of(model, batch).backward()
        update()


def compiled(function):
    return torch.compile(function, backend=BACKEND)


def plain(model):
    """Slow enough to be found, so that its class is wrapped in all that follows."""
    hook = model.register_forward_hook(lambda *_: time.sleep(0.1))
    train(model, sgd(model).step)
    hook.remove()


def compiled_model(model):
    train(compiled(model), sgd(model).step)


def compiled_in_place(model):
    model.compile(backend=BACKEND, fullgraph=True)
    train(model, sgd(model).step)


def compiled_loss(model):
    optimizer, loss = sgd(model), torch.compile(loss_of, backend=BACKEND, fullgraph=True)
    for _ in range(STEPS):
        loss(model, torch.randn(4, 8)).backward()
        optimizer.step()


def compiled_around_ddp(model):
    train(compiled(nn.parallel.DistributedDataParallel(model)), sgd(model).step)


def compiled_optimizer(model):
    optimizer = torch.optim.Adam(model.parameters())
    train(model, compiled(lambda: optimizer.step()))


def compiled_step_method(model):
    train(model, compiled(sgd(model).step))


def compiled_whole_step(model):
    optimizer = sgd(model)

    @compiled
    def step(batch):
        loss = loss_of(model, batch)
        loss.backward()
        dist.all_reduce(loss.detach())
        optimizer.step()

    for _ in range(STEPS):
        step(torch.randn(4, 8))


def one_group_at_a_time(model):
    """As DeepSpeed's ZeRO does."""
    optimizer = torch.optim.SGD([{"params": [p]} for p in model.parameters()], 0.1)
    groups = optimizer.param_groups

    def update():
        for group in groups:
            optimizer.param_groups = [group]
            optimizer.step()

    train(model, update)


def in_backward(model):
    model.layers[1] = nn.Sequential(*(nn.Linear(8, 8) for _ in range(40)))
    optimizers = {p: torch.optim.SGD([p], 0.1) for p in model.parameters()}
    hooks = [
        p.register_post_accumulate_grad_hook(lambda p: optimizers[p].step()) for p in optimizers
    ]
    train(model, bool)
    optimizers.clear(), [hook.remove() for hook in hooks]


def two_optimizers(model):
    first, second = sgd(model.layers[0]), sgd(model.layers[2])
    for _ in range(STEPS):
        for optimizer in (first, second):
            loss_of(model).backward()
            optimizer.step()


def sharded_optimizer(model):
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1).step)


def subclass(model):
    class Mine(torch.optim.SGD):
        def step(self):
            super().step()

    train(model, Mine(model.parameters(), 0.1).step)


def closure(model):
    optimizer = torch.optim.LBFGS(model.parameters(), 0.01, max_iter=3)
    for _ in range(STEPS):
        optimizer.step(lambda: (loss := loss_of(model), loss.backward())[0])


def accumulation(model):
    optimizer = sgd(model)
    train(model, lambda: (loss_of(model).backward(), optimizer.step()))


def overflow(model, fused=False):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=fused)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**127, backoff_factor=2.0**-40)
    for _ in range(STEPS):
        optimizer.zero_grad()
        scaler.scale(1e20 * loss_of(model)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**127


def fused_overflow(model):
    overflow(model, fused=True)


def scripted_and_traced(model):
    assert torch.fx.symbolic_trace(pickle.loads(pickle.dumps(model))).graph.nodes
    train(torch.jit.script(model), sgd(model).step)


def own_call(model):
    class Outer(torch.nn.Module):
        def __call__(self, batch, scale=2):
            return super().__call__(batch) * scale

        def forward(self, batch):
            return batch @ model.layers[0].weight

    outer, written, batch = Outer(), Outer.__call__, torch.ones(2, 8)
    while "rankscope._base.state" in sys.modules and Outer.__call__ is written:
        outer(batch)
    assert str(inspect.signature(outer)) == "(batch, scale=2)"
    train(torch.compile(outer, backend="aot_eager", fullgraph=True), sgd(model).step)


def unusual_roots(model):
    class Two(torch.autograd.Function):
        @staticmethod
        def forward(context, loss):
            context.set_materialize_grads(False)
            return loss + 1, loss * 2

        @staticmethod
        def backward(context, unused, gradient):
            return gradient * 2

    optimizer = sgd(model)
    for _ in range(STEPS):
        second_output = model(torch.randn(4, 8)).mean(1).unbind()[1]
        for root in (second_output, second_output, Two.apply(second_output)[1]):
            root.backward(retain_graph=True)
        optimizer.step()


def graph_of_a_whole_step(model):
    optimizer, batch, graph = sgd(model), torch.randn(4, 8), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize(), loss_of(model, batch).backward(), optimizer.step()
    optimizer.zero_grad()
    with torch.cuda.graph(graph):
        loss_of(model, batch).backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        time.sleep(3)  # Long enough to be taken for a stall, and looked into.
        optimizer.step()
    for _ in range(STEPS - 1):
        graph.replay()


def graphed_model(model):
    train(torch.cuda.make_graphed_callables(model, (torch.randn(4, 8),)), sgd(model).step)


def compiled_to_graphs(model):
    optimizer = sgd(model)
    fast = torch.compile(model, mode="reduce-overhead")
    train(fast, lambda: (optimizer.step(), optimizer.zero_grad()))


def counted():
    worker = sys.modules.get("rankscope._probes.worker")
    probes = worker.current._probes if worker else ()
    return next((probe.progress() for probe in probes if probe.name == "steps"), 0)


CASES = [
    *(plain, compiled_model, compiled_in_place, compiled_loss, compiled_around_ddp),
    *(compiled_optimizer, compiled_step_method, compiled_whole_step),
    *(one_group_at_a_time, in_backward, two_optimizers, sharded_optimizer, subclass, closure),
    *(accumulation, overflow, fused_overflow, scripted_and_traced, own_call),
    unusual_roots,
]
ON_A_GPU = [graph_of_a_whole_step, graphed_model, compiled_to_graphs]

if __name__ == "__main__":
    job_device.start()
    for case in CASES + ON_A_GPU * (DEVICE == "cuda"):
        torch.manual_seed(0), torch._dynamo.reset(), counters.clear(), gc.collect()
        model, before = Model(), counted()
        case(model)
        weights = b"".join(p.detach().cpu().numpy().tobytes() for p in model.parameters())
        same = {
            "weights": hashlib.sha256(weights).hexdigest()[:16],
            "graphs": counters["stats"]["unique_graphs"],
            "breaks": sum(counters["graph_break"].values()),
        }
        print(json.dumps({"case": case.__name__, "same": same, "steps": counted() - before}))
    dist.destroy_process_group()
