"""The training's own step numbers, and its trials, on real models and optimizers."""

import json
import subprocess
import sys

import pytest

from rankscope._base.job.identity import ASSIGNMENT_VARIABLE, Assignment
from support import ROOT, environment


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    assigned = Assignment("job", 0, "train", str(folder / "runs/node"), "", 0, "", 0)
    done = subprocess.run(
        [sys.executable, ROOT / "tests/support/training_shapes.py"],
        env=environment(
            **{ASSIGNMENT_VARIABLE: json.dumps(assigned)}, RANKSCOPE_DIR=folder / "runs"
        ),
        cwd=folder,
        capture_output=True,
        text=True,
        check=True,
    )
    assert "Traceback" not in done.stdout, done.stdout
    assert "rankscope:" not in done.stderr, done.stderr
    return {k: v for line in done.stdout.splitlines() for k, v in json.loads(line).items()}


@pytest.mark.parametrize(
    ("name", "trials", "next_step"),
    [
        ("sweep_in_a_function", 3, 5),
        ("sweep_with_fused_optimizers", 3, 5),
        ("sweep_built_beforehand", 2, 20),
        ("folds_that_reset_one_model", 2, 5),
        ("sweep_of_gans", 2, 5),
        ("new_optimizer_each_epoch", 1, 15),
        ("head_first_and_then_all", 1, 60),
        ("critic_joins_late", 1, 40),
        ("inner_loop_in_each_step", 1, 20),
        ("probe_between_epochs", 2, 20),
    ],
)
def test_a_new_model_is_a_new_trial_and_nothing_else_is(shapes, name, trials, next_step):
    assert (len(shapes[name]["trials"]), shapes[name]["next"]) == (trials, next_step)


@pytest.mark.parametrize(
    ("name", "source", "starts", "next_step"),
    [
        ("optimizer_restored", "optimizer", [80], 85),
        ("scheduler_restored", "scheduler", [80], 90),
        ("scheduler_stepped_for_each_process", "scheduler", [80], 90),
        ("scheduler_counts_epochs", "", [0], 50),
        ("rolled_back", "optimizer", [0, 10], 25),
        ("state_loaded_only_to_evaluate", "", [0], 20),
        ("given_from_1000", "given", [1000], 1012),
        ("given_tokens", "", [0], 12),
        ("given_epochs", "", [0], 12),
        ("given_within_each_epoch", "", [0], 12),
        ("given_after_a_rollback", "given", [100, 102], 108),
        ("resumes_from_its_own_file", "checkpoint", [10], 13),
        ("starts_from_a_strangers_file", "", [0], 3),
    ],
)
def test_where_the_number_comes_from(shapes, name, source, starts, next_step):
    found = shapes[name]
    assert (found["source"], found["starts"], found["next"]) == (source, starts, next_step)


def test_checkpoints_are_followed_through_renames_and_removals(shapes):
    assert shapes["saves_renames_and_rotates"]["saved"] == [["10.pt", 10], ["15.pt", 15]]
