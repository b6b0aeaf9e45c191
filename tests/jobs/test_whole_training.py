"""Resumes, trials and roles in real jobs, and what the page draws of them."""

import json

import pytest

from support import ROOT, cli
from support.browser import DESKTOP, Tab, chromium, traces, write_page

SUPPORT = ROOT / "tests/support"


def by_step(job):
    """The first curve's traces and labelled lines, and the page's text."""
    with chromium() as browser:
        tab = Tab(browser, write_page(job.folder / "page.html", *job.journals), **DESKTOP)
        tab.page.select_option("[data-view=axis]", "step")
        figure = tab.page.locator("#curves figure").first
        marks = figure.locator(".plot").evaluate("it => it.layout.shapes.map(s => [s.x0, s.x1])")
        found = traces(figure), marks, tab.page.inner_text("body")
        assert tab.problems == []
        return found


def test_a_restart_goes_on_from_the_step_of_its_checkpoint(job):
    agent = job.node("--max-restarts=1", SUPPORT / "requeued_job.py", 90, "70!", STEP_S=0.02)
    assert agent.wait() == 0, agent.stderr
    report, log = job.report(), (agent.journal.parent / "own.jsonl").read_text().splitlines()
    steps = [(a["first_step"], a["last_step"], a["steps_from"]) for a in report["attempts"]]
    assert steps == [(0, 69, "fresh"), (40, 89, "checkpoint")]
    assert report["findings"][0]["step"] == 70
    spent = report["time"]["spent_s"]
    done = sum(json.loads(line)["what"] == "step" for line in log)
    assert done == 120
    assert 0 < spent["repeated"] < spent["training"]
    top = cli("top", agent.journal).stdout
    assert "step 90" in top
    compared = json.loads(cli("compare", agent.journal, agent.journal, "--json").stdout)
    assert "loss at steps 80-89" in [each["name"] for each in compared["changes"]]
    lines, marks, text = by_step(job)
    assert [x for x in lines["rank 1"]["x"] if x is not None] == [*range(70), *range(40, 90)]
    assert marks == [[40, 70], [40, 40]]
    assert "40-89" in text and "Save a checkpoint about every" in text


def test_each_model_of_a_sweep_is_judged_and_drawn_alone(job):
    agent = job.node(SUPPORT / "sweeping_job.py")
    assert agent.wait() == 0, agent.stderr
    report = job.report()
    assert [(each["trial"], each["steps"]) for each in report["trials"]] == [
        (0, 30),
        (1, 40),
        (2, 50),
    ]
    [finding] = report["findings"]
    facts = [finding[name] for name in ("kind", "trial", "step", "ranks")]
    assert facts == ["nonfinite", 1, 25, [1]]
    assert finding["summary"].endswith("(trial 1)") and "finite again" not in finding["summary"]
    assert "1-20.pt, saved after 20 steps" in finding["advice"]
    lines, _, _ = by_step(job)
    ends = {name: max(x for x in line["x"] if x is not None) for name, line in lines.items()}
    assert ends == {"trial 0": 29, "trial 1": 25, "trial 2": 49}


@pytest.mark.slow
def test_steps_that_cannot_be_known_are_said_to_count_from_the_attempt(job):
    agent = job.node("--max-restarts=1", SUPPORT / "sweeping_job.py", "restarts")
    assert agent.wait() == 0, agent.stderr
    report = job.report()
    assert report["findings"][-1]["summary"].endswith("(steps count from this attempt)")
    assert report["attempts"][1]["steps_from"] == "attempt"
    assert report["time"]["spent_s"]["repeated"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["hugging_face", "lightning"])
def test_a_trainer_that_resumes_at_80_has_its_nan_at_90(job, trainer):
    agent = job.node("--max-restarts=1", SUPPORT / "resuming_trainer.py", trainer, workers=1)
    assert agent.wait() == 0, agent.stderr
    report = job.report()
    [nan] = [each for each in report["findings"] if each["kind"] == "nonfinite"]
    assert nan["step"] == 90 and "step 90" in nan["summary"]
    assert "saved after 80 steps" in nan["advice"]
    assert [(a["first_step"], a["last_step"]) for a in report["attempts"]] == [(0, 84), (80, 109)]
