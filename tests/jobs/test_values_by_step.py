"""Under a launcher, each value gets the step that it was put in."""

import rankscope
from rankscope._base import names

TRAIN = """
import time, torch, torch.distributed as dist, rankscope
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(765):
    loss = model(torch.ones(4)).sum() * 0 + step
    rankscope.put_metric("before", step)
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        model(torch.ones(4))
    rankscope.put_metric("after", step, attributes={"split": "val"})
dist.destroy_process_group()
time.sleep(0.3)  # Exiting while a gloo thread still frees its last work can abort the process.
"""


def test_765_steps_give_765_rows_for_each_rank(job):
    (script := job.folder / "train.py").write_text(TRAIN)
    (agent := job.node(script)).printed()
    run = rankscope.read_run(agent.journal)
    wanted = [(rank, step, step) for rank in (0, 1) for step in range(765)]
    for name in ("loss", "before", "after"):
        assert [(row["rank"], row["step"], row["value"]) for row in run.metrics(name)] == wanted
    steps = list(run.steps())
    assert [(row["rank"], row["step"], row[names.LOSS]) for row in steps] == wanted
    for row in (each for each in steps if each["step"]):
        assert abs(sum(row[f"{phase}_s"] for phase in names.PHASES) - row["duration_s"]) < 1e-5
