"""Hot spots and iterations on a real GPU."""

import pytest

from support.jobs import FAULTY

pytestmark = pytest.mark.gpu

SETUP = """
import time, torch, job_device
model = torch.nn.Linear(8, 8).cuda()

def count_words():
    until = time.perf_counter() + 0.02
    while time.perf_counter() < until:
        pass
"""
TRAINING = """
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(150):
    (loss := model(torch.ones(4, 8, device="cuda")).sum()).backward()
    optimizer.step()
    job_device.occupy(0.06)
    loss.item()
    count_words()
"""
EVALUATION = """
model.register_forward_hook(lambda *_: job_device.occupy(0.03) and None)
with torch.no_grad():
    for _ in range(100):
        model(torch.ones(4, 8, device="cuda")).sum().item()
"""


def report_of(job, code):
    (script := job.folder / "train.py").write_text(SETUP + code)
    job.node(script, workers=1, PYTHONPATH=FAULTY.parent).printed()
    return job.report()


def test_a_wait_for_the_gpu_is_no_hot_spot(job):
    first = report_of(job, TRAINING)["hotspots"][0]
    assert first["function"] == "count_words" and first["share"] < 0.5


def test_a_loop_that_does_not_train_is_timed_on_the_gpus_clock(job):
    [step] = report_of(job, EVALUATION)["phases"]
    assert step["clock"] == "device" and step["forward_s"] > 0.025
