"""The router sends no token to one rank's expert, whose shortcut drops the exchange from its graph.
That rank leaves out an all-to-all of the backward pass, and goes on to reduce its gradients."""

import small_job as job
import torch
import torch.distributed as dist
from small_job import FAULTY, RANK, WIDTH, WORLD
from torch import nn

CASE = {
    "ranks": 4,
    "blame": "faulty",
    "says": [r"all_?-?to_?-?all|all_?-?reduce|expert_without_tokens\.py"],
    "source": "https://github.com/NVIDIA-NeMo/Automodel/pull/3680",
}


def swap(rows, sent, received):
    arrived = rows.new_empty(sum(received), WIDTH)
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent)
    return arrived


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, sent, received):
        ctx.way_back = received, sent
        return swap(rows, sent, received)

    @staticmethod
    def backward(ctx, gradient):
        return swap(gradient, *ctx.way_back), None, None


def mixture(expert, tokens, sent):
    received = [sent[RANK]] * WORLD
    mine = Exchange.apply(tokens, sent, received)
    answers = expert(mine) if len(mine) else expert(tokens[:0])
    return tokens + Exchange.apply(answers, received, sent)


job.start()
stem, expert = nn.Linear(WIDTH, WIDTH), job.network()
optimizer = job.sgd(nn.ModuleList([stem, expert]))
for index in range(200):
    sent = [2] * WORLD
    if index == 40:
        sent[FAULTY], sent[FAULTY - 1] = 0, 4
    job.compute()
    mixture(expert, stem(job.batch()), sent).square().mean().backward()
    for parameter in stem.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()
    optimizer.zero_grad()
job.finish()
