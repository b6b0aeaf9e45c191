"""Works behind a long kernel, and prints whether that still ran after each kind of call."""

import json

import job_device
import torch
import torch.distributed as dist

from rankscope import prof, put_metric

dist.init_process_group(job_device.select())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1).cuda())
optimizer, batch = torch.optim.SGD(model.parameters(), 0.01), torch.ones(4, 8).cuda()
types = (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64)
values = {str(kind).removeprefix("torch."): torch.tensor([3], dtype=kind).cuda() for kind in types}


def step():
    model(batch).square().mean().backward()
    optimizer.step()


def metrics():
    for name, value in values.items():
        put_metric(name, value)


@prof(device=True, name="kernel")
def timed():
    job_device.occupy(0.05)


def goes_on(call):
    torch.cuda.synchronize()
    _, ended = job_device.occupy(2)
    for _ in range(10):
        call()
    return not ended.query()


went_on = {"metrics": goes_on(metrics), "timed": goes_on(timed)}
for _ in range(10):  # torch itself waits as it loads each kernel, and as DDP sorts its buckets.
    step()
went_on["step"] = goes_on(step)
torch.cuda.synchronize()
timed()
print(json.dumps({"went_on": went_on, "uuid": str(torch.cuda.get_device_properties().uuid)}))
dist.destroy_process_group()
