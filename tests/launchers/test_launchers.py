"""The real launchers, each with a healthy job, a crash, a hang and a straggler."""

import re
import tempfile

import pytest
import yaml

from support import BIN, ROOT, slurm
from support.jobs import outcomes
from support.launched import EXEC, FAULTS, JOBS, PYTHON, check, mpirun, variables

# Those that take long, or are large to install, are left to `make compat`.
on_request = pytest.mark.launchers


def faults(usual, marks=()):
    marked = [pytest.param(each, marks=marks if each == usual else on_request) for each in FAULTS]
    return pytest.mark.parametrize("fault", marked)


@faults("hang")
def test_mp_spawn(job, fault):
    job.start([*EXEC, PYTHON, JOBS / "with_spawn.py", fault, 1], **variables(fault))
    check(job, fault)


def test_mp_with_forks_and_a_rank_that_is_killed(job):
    job.start([*EXEC, PYTHON, JOBS / "with_spawn.py", "kill", 0, "fork", 0, 1], **variables())
    assert "killed by SIGKILL" in check(job, "kill", rank=0)["headlines"][0]


@faults("crash", pytest.mark.slow)
def test_accelerate(job, fault):
    given = variables(fault)
    meeting = [
        "--main_process_ip",
        given["MASTER_ADDR"],
        "--main_process_port",
        given["MASTER_PORT"],
    ]
    launch = [BIN / "accelerate", "launch", "--multi_gpu", "--num_processes=2", *meeting]
    job.start([*EXEC, *launch, JOBS / "with_accelerate.py", fault, 1], **given)
    check(job, fault)


@on_request
def test_accelerate_with_one_process_which_gets_no_rank(job):
    launch = [BIN / "accelerate", "launch", "--cpu"]
    job.start([*EXEC, *launch, JOBS / "with_accelerate.py", "crash", 0])
    check(job, "crash", rank=0, size=1)


@pytest.mark.parametrize(
    ("fault", "strategy"),
    [
        ("none", "ddp"),
        pytest.param("crash", "ddp", marks=on_request),
        pytest.param("hang", "ddp", marks=on_request),
        pytest.param("straggler", "ddp", marks=on_request),
        pytest.param("none", "ddp_spawn", marks=on_request),
    ],
)
def test_lightning(job, fault, strategy):
    agent = job.start(
        [*EXEC, PYTHON, JOBS / "with_lightning.py", fault, 1, strategy], **variables(fault)
    )
    report = check(job, fault)
    if fault == "none":
        values = {(each["name"], each["rank"]): each["value"] for each in report["metrics"]}
        assert values["trainer.val_loss", 0] == float(
            re.search(r"callback_metrics (\S+)", agent.stdout)[1]
        )
        assert values["trainer.learning_rate", 1] == 0.01 and ("trainer.train/loss", 1) in values
        spans = [span for span in job.telemetry().spans if span.name.startswith("trainer.")]
        assert sorted((span.all["job.rank"], span.name) for span in spans) == [
            (rank, f"trainer.{name}") for rank in (0, 1) for name in ("checkpoint", "evaluate")
        ]
        [saved] = agent.journal.parent.rglob("*.ckpt")
        assert b"rankscope" not in saved.read_bytes().lower().replace(bytes(job.folder), b"")


@faults("crash", pytest.mark.slow)
def test_open_mpi(job, networks, fault):
    job.start(
        [*networks.one(), *mpirun(2), *EXEC, PYTHON, JOBS / "plain.py", fault, 1],
        **variables(fault),
    )
    check(job, fault)


@on_request
def test_open_mpi_under_one_wrapper_which_is_not_told_how_a_rank_ended(job, networks):
    inside, launch = networks.one(), mpirun(2)
    agent = job.start(
        [*inside, *EXEC, *launch, PYTHON, JOBS / "plain.py", "kill", 1], **variables()
    )
    assert agent.wait() == 128 + 9
    assert outcomes(job.report()) == ["failed", ("failed", 1, "signal")]


@on_request
@pytest.mark.parametrize("fault", [*FAULTS, "kill"])
def test_slurm_with_the_manuals_script(job, networks, fault, tmp_path):
    script = tmp_path / "job.sbatch"
    script.write_text(re.sub(r".*--gpus.*\n", "", (ROOT / "examples/slurm.sbatch").read_text()))
    inside = networks.one_for_root()
    with slurm.cluster(tmp_path / "slurm", inside) as cluster:
        options = [
            "--wait",
            "--nodes=1",
            "--ntasks-per-node=2",
            "--output=err",
            "--open-mode=append",
        ]
        command = [*inside, "sbatch", *options, script, PYTHON, JOBS / "plain.py", fault, 1]
        agent = job.start(command, **variables(fault) | cluster)
        agent.journal = agent.journal.with_name("rankscope-runs")
        try:
            report = check(job, fault)
        finally:
            slurm.cancel_all(inside, cluster)
    assert fault == "straggler" or report["job_id"] == "1.0"


@on_request
@pytest.mark.parametrize("fault", FAULTS)
def test_ray_train(job, networks, fault):
    with tempfile.TemporaryDirectory() as short:  # For the paths of its sockets.
        given = variables(fault) | {"RAY_TMPDIR": short, "RAY_USAGE_STATS_ENABLED": 0}
        job.start(
            [*networks.one(), PYTHON, JOBS / "with_ray.py", fault, 1], RAY_DEDUP_LOGS=0, **given
        )
        check(job, fault)
        job.close()


@on_request
@pytest.mark.parametrize("fault", FAULTS)
def test_deepspeed(job, networks, fault):
    launch = [BIN / "deepspeed", "--num_gpus=2", "--no_local_rank", "--master_addr=127.0.0.1"]
    command = [*networks.one(), *EXEC, *launch, JOBS / "with_deepspeed.py", fault, 1]
    job.start(command, DS_ACCELERATOR="cpu", **variables(fault))
    check(job, fault)


@on_request
def test_the_manuals_kubernetes_command_on_two_nodes(job):
    manifest = list(yaml.safe_load_all((ROOT / "examples/kubernetes.yaml").read_text()))[1]
    [container] = manifest["spec"]["template"]["spec"]["containers"]
    nodes = next(each["value"] for each in container["env"] if each["name"] == "NODES")
    given = variables() | {"NODES": nodes, "RANKS_PER_NODE": 1}
    for index in range(manifest["spec"]["completions"]):
        command = [*container["command"], JOBS / "plain.py", "crash", 1]
        job.start(command, JOB_COMPLETION_INDEX=index, **given)
    assert [agent.wait() for agent in job.agents] == [1, 1]
    assert outcomes(job.report()) == ["failed", ("failed", 1, "exception")]
