"""The table of operators, against torch's own sums of the same trace."""

import json
import time

import pytest
import torch

from rankscope._report.operators import Operator, summarize


def summary(trace, steps):
    facts = {"first_step": 0, "step_s": [1.0] * steps, "ended_at": time.time()}
    return summarize({"rankscope": facts} | trace)


def profiled(tmp_path, lengths):
    model = torch.nn.TransformerEncoderLayer(32, 2, 64)
    with torch.profiler.profile(record_shapes=True) as profiler:
        for length in lengths:
            model(torch.ones(length, 32)).sum().backward()
    profiler.export_chrome_trace(str(path := tmp_path / "trace.json"))
    return profiler, summary(json.loads(path.read_text()), len(lengths))


def test_each_operators_own_time_is_torchs(tmp_path):
    profiler, found = profiled(tmp_path, [16, 16])
    averages = profiler.key_averages()
    assert len(averages) > 30
    for each in averages:
        own_s = sum(s for operator, s in found.host_s.items() if operator.name == each.key)
        assert 2e6 * own_s == pytest.approx(each.self_cpu_time_total, abs=1), each.key


def test_lengths_that_vary_share_a_row(tmp_path):
    _, found = profiled(tmp_path, [17, 18, 19])
    assert [op.shapes for op in found.host_s if op.name == "aten::relu"] == [((None, 64),)]


def test_a_kernel_is_charged_to_the_operator_that_launched_it_or_else_stands_alone():
    def event(category, name, start, took, **arguments):
        return {
            "ph": "X",
            "cat": category,
            "name": name,
            "tid": 1,
            "ts": start,
            "dur": took,
            "args": arguments,
        }

    events = [
        event("cpu_op", "aten::mm", 0, 10, **{"External id": 7, "Input Dims": [[2, 3], []]}),
        event("kernel", "gemm", 500, 300, **{"External id": 7}),
        event("gpu_user_annotation", "step", 500, 900, **{"External id": 7}),
        event("kernel", "in_a_graph", 900, 100),
    ]
    assert summary({"traceEvents": events}, 1).device_s == pytest.approx(
        {Operator("aten::mm", ((2, 3),)): 300e-6, Operator("in_a_graph", ()): 100e-6}
    )
