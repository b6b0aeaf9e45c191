"""What a batch's shapes say of its samples and tokens, and how ranks' rates make the job's."""

from types import SimpleNamespace

import pytest
import torch

from rankscope._base import names
from rankscope._probes.throughput import sizes
from rankscope._report.reading.series import Reading
from rankscope._report.reading.throughput import ThroughputTotals


def ids(*shape):
    return torch.zeros(shape, dtype=torch.long)


@pytest.mark.parametrize(
    ("batch", "declared", "size"),
    [
        ((torch.ones(8, 3, 4, 4), ids(8)), 8, (8, None)),
        ((torch.ones(5, 3), ids(5)), 8, (5, None)),
        ({"input_ids": ids(4, 16), "labels": ids(4, 16)}, 4, (4, 64)),
        ({"chosen_input_ids": ids(4, 16), "rejected_input_ids": ids(4, 8)}, 4, (4, 96)),
        ((ids(4, 16), ids(4, 16)), None, (4, 64)),
        ({"input_ids": ids(1, 90), "position_ids": ids(1, 90)}, 6, (6, 90)),
        ({"input_ids": ids(1, 90), "position_ids": ids(1, 90)}, None, (None, 90)),
        ({"input_ids": ids(35, 20)}, 20, (20, 700)),
        ({"x": torch.ones(900, 7), "edge_index": ids(2, 3000), "y": ids(32)}, 32, (32, None)),
        ((ids(8, 26), torch.ones(8, 13)), 8, (8, None)),
        (["some", "texts"], 2, (2, None)),
        (torch.ones(64), None, (None, None)),
    ],
    ids=[
        *("images", "a last batch", "text", "pairs", "unnamed", "packed", "packed, with no loader"),
        *("sequence first", "graphs", "categories", "no tensors", "one vector"),
    ],
)
def test_a_batch_shows_its_size(batch, declared, size):
    assert sizes.of_batch(batch, declared) == size


@pytest.mark.parametrize(("has_encoder", "tokens"), [(False, 6 * 20), (True, 6 * 30)])
def test_generation_counts_its_new_tokens(has_encoder, tokens):
    model = SimpleNamespace(config=SimpleNamespace(is_encoder_decoder=has_encoder))
    assert sizes.of_generated(model, ((), {"input_ids": ids(2, 10)}), ids(6, 30)) == (6, tokens)


def job_of(ranks, **more):
    totals = ThroughputTotals()
    values = {names.SAMPLES: 800, names.TRAINING_TIME: 10.0} | more
    for rank in range(ranks):
        readings = [Reading(name, "gauge", "", {}, 0, False, v) for name, v in values.items()]
        totals.add(0, rank, None, readings)
    return totals.result()


def test_ranks_that_share_a_model_count_once():
    found = job_of(8, **{names.DATA_PARALLEL_SIZE: 2})
    assert (found.samples_per_s, found.tokens_per_s) == (160, None)
    assert {each.samples_per_s for each in found.ranks} == {80}


@pytest.mark.parametrize(("stepped_s", "rates"), [(12.0, [80, 80]), (10.0, [80, 66.667])])
def test_waiting_for_a_peers_evaluation_does_not_lower_a_ranks_rate(stepped_s, rates):
    totals = ThroughputTotals()
    for rank, (training_s, all_s) in enumerate([(10.0, stepped_s), (12.0, 12.0)]):
        steps = Reading(names.STEP_DURATION, "histogram", "s", {}, 0, False)
        steps.histogram = steps.histogram._replace(sum=all_s)
        values = {names.SAMPLES: 800, names.TRAINING_TIME: training_s}
        readings = [Reading(name, "counter", "", {}, 0, False, v) for name, v in values.items()]
        totals.add(0, rank, None, [steps, *readings])
    assert [each.samples_per_s for each in totals.result().ranks] == rates


def test_with_an_unknown_layout_the_job_has_the_trainers_figure_or_none():
    assert job_of(8).samples_per_s is None
    assert job_of(8, **{"trainer.train_samples_per_second": 300}).samples_per_s == 300
