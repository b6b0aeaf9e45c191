import deepspeed
import fault
import torch

deepspeed.init_distributed("gloo")
model = torch.nn.Linear(8, 1)
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.01),
    config={"train_micro_batch_size_per_gpu": 4},
)
for step in range(fault.STEPS):
    fault.load(torch.distributed.get_rank(), step)
    engine.backward(engine(torch.randn(4, 8)).square().mean())
    engine.step()
torch.distributed.barrier()
