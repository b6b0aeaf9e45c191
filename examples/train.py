"""A small DDP training on the CPU that uses each part of rankscope.

rankscope run --standalone --nproc-per-node 2 --max-restarts 1 examples/train.py --crash-at 120
RANKSCOPE_DESTINATION=console torchrun --standalone --nproc-per-node 2 examples/train.py
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rankscope import Event, EventSource, TailLog, prof, put_metric, record, span

STEPS_PER_EPOCH = 50
BADLY_LABELLED_STEP = 85  # Its loss is a spike, one step wide.
TRUE_WEIGHTS = torch.linspace(-1, 1, 16).unsqueeze(1)


@prof
def load_batch(delay: float, corrupt: bool, noise: float) -> tuple[torch.Tensor, torch.Tensor]:
    time.sleep(delay)
    if corrupt:
        raise ValueError("sample 4711 has 15 features, expected 16")
    inputs = torch.randn(64, 16)
    return inputs, inputs @ TRUE_WEIGHTS + noise * torch.randn(64, 1)


@prof
def train_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, batch: tuple) -> float:
    inputs, targets = batch
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(model(inputs), targets)
    loss.backward()
    optimizer.step()
    return loss.item()


def train(options: argparse.Namespace, rank: int, progress: Path) -> None:
    torch.manual_seed(rank)
    layers = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))
    model = DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    unlucky = rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    for epoch in range(options.epochs):
        with span("epoch", number=epoch):
            for step in range(epoch * STEPS_PER_EPOCH, (epoch + 1) * STEPS_PER_EPOCH):
                noise = 2.0 if (rank, step) == (0, BADLY_LABELLED_STEP) else 0.1
                batch = load_batch(options.delay, unlucky and step == options.crash_at, noise)
                loss = train_step(model, optimizer, batch)
                put_metric("loss", loss)
                put_metric("samples_total", len(batch[0]))
            record(Event("epoch.end", EventSource.WORKER, metadata={"epoch": epoch, "loss": loss}))
        with progress.open("a") as file:
            print(f"INFO epoch {epoch} done, loss {loss:.4f}", file=file)
        if rank == 0:
            print(f"trained for {epoch + 1} of {options.epochs} epochs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--delay", type=float, default=0.01, help="seconds to load a batch")
    parser.add_argument("--crash-at", type=int, help="the step at which rank 1 fails, once")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    with tempfile.TemporaryDirectory() as folder:
        progress = Path(folder, "progress.log")
        # `rankscope run` exports all that is printed, so with a `dst` each line would go twice.
        with TailLog("trainer", {rank: progress}, dst=None):
            train(options, rank, progress)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
