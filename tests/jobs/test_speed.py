"""Why real jobs are slow: their lines, their known wastes, and loops that do not train."""

import json

import pytest

from rankscope._base import names
from support import browser, cli
from support.jobs import FAULTY, fresh_job

SLOW = FAULTY.with_name("slow_job.py")
slow = pytest.mark.slow


def finished(job, case, workers=1, **variables):
    agent = job.node(SLOW, case, workers=workers, **variables)
    assert agent.wait() == 0, agent.stderr
    return job.report()


def once_said(job, case, words, workers=1, **variables):
    """The finding with these words. The job ends as soon as it has been printed."""
    agent = job.node(SLOW, case, workers=workers, **variables)
    agent.wait_for(words)
    (agent.journal.parent / "enough").touch()
    assert agent.wait() == 0, agent.stderr
    return next(each for each in job.report()["findings"] if words in each["summary"])


def test_a_slow_line_is_in_every_view_and_at_the_collector(job):
    report = finished(job, "every_rank", workers=2, COUNT_S=0.06)
    first, journal = report["hotspots"][0], job.agents[0].journal
    assert (first["function"], first["file"]) == ("count_words", "slow_job.py")
    assert first["phase"] == "other" and first["share"] > 0.4
    for command in (["report"], ["top", "--once"]):
        assert " in count_words" in cli(*command, journal).stdout

    rates, training_s = report["throughput"], report["time"]["spent_s"]["training"]
    assert rates["samples_per_s"] == pytest.approx(2 * 4 * 100 / training_s, rel=0.1)
    assert rates["tokens_per_s"] == pytest.approx(16 * rates["samples_per_s"], rel=0.01)

    telemetry = job.telemetry()
    hot = {each.attributes[names.CODE_FUNCTION] for each in telemetry.latest(names.HOTSPOT_SHARE)}
    assert "count_words" in hot and telemetry.total(names.SAMPLES) == 2 * 4 * 99


@slow
def test_compare_names_the_line_that_grew(job):
    finished(job, "every_rank", COUNT_S=0.06)
    with fresh_job() as before:
        finished(before, "every_rank", COUNT_S=0, STEPS=300)
        compared = json.loads(cli("compare", *before.journals, *job.journals, "--json").stdout)
    [line] = (each for each in compared["changes"] if each["kind"] == "line")
    assert line["name"].endswith(" in count_words") and line["verdict"] == "worse"


@slow
def test_the_flame_graph_zooms_and_follows_the_picked_rank(job):
    once_said(job, "one_rank", " in count_words", workers=2)
    with browser.chromium() as chromium:
        path = browser.write_page(job.folder / "page.html", *job.journals)
        tab = browser.Tab(chromium, path, **browser.DESKTOP)
        flame = tab.page.locator("#flame")
        bar = flame.locator("button", has_text="count_words").first
        assert bar.bounding_box()["width"] < 0.6 * flame.bounding_box()["width"]
        bar.click()
        assert bar.bounding_box()["width"] == flame.bounding_box()["width"]
        flame.locator("button", has_text="a step").click()
        tab.page.locator("#hotspots input").fill("0")
        assert "Rank 0" in flame.inner_text() and "waiting for other ranks" in flame.inner_text()
        assert "count_words" not in flame.inner_text() and not tab.problems


def test_workers_that_start_anew_each_epoch(job):
    found = once_said(job, "restarts", "starts its workers anew")
    assert "persistent_workers=True" in found["advice"] and found["evidence"]["restart_s"] > 0.49
    report = job.report()
    assert report["hotspots"][0]["function"] == "open_archive"
    assert not any("more workers" in each["advice"] for each in report["findings"])


def test_a_function_that_reaches_the_compilers_limit(job):
    report = finished(job, "reaches_limit")
    [found] = (each for each in report["findings"] if each["kind"] == "recompilation")
    facts, spent = found["evidence"], report["time"]["spent_s"]
    assert (facts["function"], facts["guard"]) == ("scale", "factor == 7")
    assert (facts["recompilations"], facts["has_hit_limit"]) == (7, True)
    assert spent["compile"] > found["cost_s"] > 0
    assert sum(spent.values()) == pytest.approx(report["time"]["wall_s"])


def test_a_loop_of_generate_is_timed_and_has_stragglers(job):
    found = once_said(job, "generation", " in count_words", workers=2, COUNT_S=0.06)
    assert (found["kind"], found["ranks"]) == ("straggler", [1])
    report = job.report()
    assert report["time"]["goodput"] > 0
    assert all(each["forward_s"] > 5 * 32e-4 for each in report["phases"])
    rates = report["throughput"]
    assert rates["tokens_per_s"] == pytest.approx(5 * rates["samples_per_s"], rel=0.01)


@slow
@pytest.mark.parametrize(
    ("case", "workers", "words", "cure"),
    [
        ("more_tokens", 2, "more tokens: 640 a step against 128", "Balance"),
        ("later", 1, " in count_words", "grows"),
        ("spawned", 1, "starts its workers anew", "persistent_workers"),
        ("rebuilt", 1, "starts its workers anew", "Make it once"),
        ("slow_rows", 1, "__getitem__", "more workers"),
        ("prefetched", 1, "read_shard", "queue"),
        ("pinned", 2, "pinned to 1 core", "taskset"),
        ("threads", 2, "threads for ranks 0-1", "OMP_NUM_THREADS"),
    ],
)
def test_each_waste_is_named_with_its_cure(job, case, workers, words, cure):
    assert cure in once_said(job, case, words, workers)["advice"]


@slow
def test_a_few_padded_lengths_are_no_waste(job):
    assert finished(job, "few_lengths")["findings"] == []


@slow
def test_an_evaluation_has_an_iteration_for_each_batch(job):
    report = finished(job, "evaluation", workers=2)
    assert job.telemetry().total(names.STEPS) == 2 * 99  # The model is found in the first.
    assert report["throughput"]["samples_per_s"] == pytest.approx(
        sum(each["samples_per_s"] for each in report["throughput"]["ranks"]), rel=0.01
    )


@slow
def test_the_stages_of_a_pipeline_do_not_count_its_batch_twice(job):
    agent = job.node(SLOW.with_name("timed_job.py"), "--parallel=pipeline", "--steps=30")
    assert agent.wait() == 0, agent.stderr
    report = job.report()
    assert list(report["throughput"]) == ["ranks"] and report["findings"] == []


@slow
def test_tracing_a_model_that_is_timed_records_nothing_of_ours(job):
    assert finished(job, "traced")["findings"] == []


def test_iterations_before_training_are_start_up(job):
    report = finished(job, "features_first")
    [steps] = (each for each in report["functions"] if each["function"] == "(optimizer step)")
    assert steps["calls"] == 29 and report["time"]["spent_s"]["startup"] > 150 * 64e-4
    rates = report["throughput"]
    assert rates["tokens_per_s"] == pytest.approx(64 * rates["samples_per_s"], rel=0.01)


@slow
def test_a_lone_generation_loop_that_stops_has_hung(job):
    limits = {"RANKSCOPE_HANG_TIMEOUT": 3, "RANKSCOPE_ON_HANG": "fail"}
    assert job.node(SLOW, "stuck_generation", workers=1, **limits).wait() != 0
    assert "in stuck_generation" in job.report()["headlines"][0]


@slow
def test_a_server_with_no_requests_has_not(job):
    limits = {"RANKSCOPE_HANG_TIMEOUT": 3, "RANKSCOPE_ON_HANG": "fail"}
    report = finished(job, "idle_server", IDLE_S=7, **limits)
    assert report["findings"] == [] and job.telemetry().total(names.STEPS) == 30


@slow
def test_a_wait_for_the_device_is_no_hot_spot(job):
    report = finished(job, "on_a_stand_in_gpu", PYTHONPATH=SLOW.parents[1])
    assert report["hotspots"][0]["function"] == "count_words"
    assert sum(each["share"] for each in report["hotspots"]) < 0.6
