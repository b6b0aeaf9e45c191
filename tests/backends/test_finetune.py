"""The Hugging Face example, from its Trainer's log to the report and a real Prometheus."""

import ast
import re
import subprocess
import sys
from contextlib import suppress

import pytest

from support import ROOT, backend, cli
from support.launched import EXEC
from support.prometheus import Prometheus

SCRIPT = ROOT / "examples/finetune.py"
DOWNLOAD = """
import sys, huggingface_hub
huggingface_hub.snapshot_download(sys.argv[1], allow_patterns=["*.json", "*.txt", "*.safetensors"])
"""


def download_model():
    """Apart from the job, so that a hub that stalls is not taken for a hang."""
    model = re.search(r'^MODEL = "(.*)"', SCRIPT.read_text(), re.M)[1]
    for _ in range(3):
        with suppress(subprocess.SubprocessError):
            return subprocess.run([sys.executable, "-c", DOWNLOAD, model], check=True, timeout=60)
    pytest.fail(f"the hub did not give {model} in three tries")


@pytest.mark.slow
def test_an_unchanged_fine_tune_shows_its_loss_in_the_report_and_in_prometheus(job, tmp_path):
    backend("prometheus")
    download_model()
    agent = job.start([*EXEC, sys.executable, SCRIPT], HF_HUB_OFFLINE=1)
    assert agent.wait() == 0
    logged = [
        ast.literal_eval(each) for each in re.findall(r"\{'(?:eval_)?loss'.*\}", agent.stdout)
    ]
    losses = [float(each["loss"]) for each in logged if "loss" in each]
    assert len(losses) == 6 and losses[-1] < losses[0] / 2

    values = {each["name"]: each["value"] for each in job.report()["metrics"]}
    assert values["trainer.loss"] == pytest.approx(losses[-1], rel=0.01)
    assert values["trainer.eval_loss"] == pytest.approx(float(logged[-1]["eval_loss"]), rel=0.01)
    assert values["rankscope.steps"] == values["trainer.global_step"] == 30
    assert "trainer.learning_rate" in cli("report", agent.journal).stdout

    telemetry = job.telemetry()
    pauses = [
        (s.name, s.attributes["trainer.global_step"])
        for s in telemetry.spans
        if "trainer" in s.name
    ]
    assert pauses == [
        ("trainer.evaluate", 15),
        ("trainer.evaluate", 30),
        ("trainer.checkpoint", 30),
    ]
    prometheus = Prometheus(tmp_path)
    try:
        prometheus.load(telemetry.points)
        [point] = telemetry.latest("trainer.loss")
        [(labels, loss)] = prometheus.query("trainer_loss", point.raw.time_unix_nano / 1e9 + 0.01)
        assert (labels["job_rank"], loss) == ("0", values["trainer.loss"])
    finally:
        prometheus.process.kill()
