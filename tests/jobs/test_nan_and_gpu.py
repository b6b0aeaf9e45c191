"""One real job, on stand-ins for CUDA and the driver, that diverges and then loses a GPU."""

from uuid import UUID

from support import QUICK_IMPORTS, ROOT, until
from support.fake_nvml import FakeNvml
from support.jobs import outcomes


def test_a_nans_origin_and_a_gpus_error_are_named_live_and_in_the_report(job):
    # NVML numbers them the other way round.
    uuids = [f"GPU-{UUID(int=0xABC0 + device)}" for device in (2, 1, 0)]
    driver = FakeNvml(job.folder / "driver", uuids)
    script = ROOT / "tests/support/diverging_job.py"
    path = f"{driver.folder}:{ROOT / 'tests'}:{QUICK_IMPORTS}"
    agent = job.node(script, workers=3, PYTHONPATH=path)
    agent.wait_for("the loss became nan at step 7 on rank 1 on host")
    until(lambda: driver.is_listening(0))
    driver.set(0, xids=[48])
    agent.wait_for("reported Xid 48")
    (agent.journal.parent / "break").touch()
    assert agent.wait() == 1 and "VIOLATION" not in agent.stderr

    report = job.report()
    assert outcomes(report) == ["failed", ("failed", 2, "exception")]
    found = {each["kind"]: each for each in report["findings"]}
    crash, gpu, nan = (found[kind] for kind in ("exception", "gpu_error", "nonfinite"))
    assert crash["category"] == "hardware" and crash["summary"].endswith(gpu["summary"])
    assert gpu["summary"].startswith("GPU 0 of rank 2")
    assert (nan["ranks"], nan["certain"], nan["severity"]) == ([1], True, "warning")
    assert nan["summary"].endswith("and later on ranks 0, 2; it began in the forward pass")
    last_lines = agent.stderr.rpartition(" failed\n")[2]
    assert len(report["headlines"]) == 2 and all(h in last_lines for h in report["headlines"])
    values = {(each["name"], each["rank"]): each for each in report["metrics"]}
    for rank in range(3):
        assert values["rankscope.loss", rank]["nonfinite"] == "nan"
        assert values["train_loss", rank]["nonfinite"] == "nan"
        assert values["hw.temperature", rank]["value"] == 64
