"""Values by step: from `put_metric`, through the journal, to `read_run` and `rankscope metrics`."""

import csv
import io
import json
import math
import os
import pty
import re
import subprocess
import sys
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rankscope
from rankscope import put_metric
from rankscope._base.errors import warned
from rankscope._model.values import Columns
from support import ROOT, cli, environment, python, run, source


@pytest.fixture
def recorded(tmp_path):
    """Call it to end the recording and open it."""
    rankscope.configure(directory=str(tmp_path))
    return lambda: rankscope.shutdown() and rankscope.read_run(tmp_path)


def pairs(rows):
    return [(row["step"], row["value"]) for row in rows]


def test_every_value_of_each_rank_comes_back_exact_and_in_order(tmp_path):
    code = """
        for step in range(30_000):
            put_metric("loss", int(os.environ["RANK"]) + 1 / (step + 1), step=step)
    """
    for rank in (1, 0):
        python(
            code,
            RANKSCOPE_DIR=tmp_path,
            RANK=rank,
            WORLD_SIZE=2,
            TORCHELASTIC_RUN_ID="a",
            MASTER_ADDR="h",
            MASTER_PORT=1,
        )
    found = rankscope.read_run(tmp_path)
    wanted = [(rank, n, rank + 1 / (n + 1)) for rank in (0, 1) for n in range(30_000)]
    assert [(row["rank"], row["step"], row["value"]) for row in found.metrics()] == wanted
    assert [(row["rank"], row["step"], row["loss"]) for row in found.steps()] == wanted
    tracemalloc.start()
    try:
        assert sum(1 for _ in found.metrics("loss")) == 60_000
        assert tracemalloc.get_traced_memory()[1] < 3 * 2**20  # The rows would take over 20 MB.
    finally:
        tracemalloc.stop()


def test_values_that_are_not_finite_keep_their_place(recorded):
    values = [math.nan, 1.0, 2, math.inf, -math.inf, 0.1]
    for step, value in enumerate(values):
        put_metric("loss", value, step=step)
    assert repr(pairs(recorded().metrics("loss"))) == repr(list(enumerate(map(float, values))))


def test_attributes_are_columns_and_never_replace_a_field(recorded):
    put_metric("loss", 1.0, step=5, attributes={"split": "val", "step": "mine"})
    put_metric("loss", 2.0, step=5), put_metric("loss", 4.0, step=5), put_metric("rank", 9, step=5)
    found = recorded()
    first = next(found.metrics("loss"))
    assert (first["step"], first["attribute.step"], first["split"]) == (5, "mine", "val")
    [row] = found.steps()
    assert (row["loss"], row["loss{split=val,step=mine}"], row["metric.rank"]) == (3, 1, 9)


def test_a_step_that_comes_again_gets_a_row_of_its_own(recorded):
    for value, step in enumerate([0, 1, 2, 1, 2]):
        put_metric("loss", value, step=step)
    assert [(row["step"], row["loss"]) for row in recorded().steps()] == [
        (0, 0), (1, 1), (2, 2), (1, 3), (2, 4)
    ]  # fmt: skip


@pytest.mark.parametrize("step", [-1, 1.5, "3", True, 2**70, math.nan])
def test_a_bad_step_is_warned_of_and_the_value_is_kept(recorded, step):
    put_metric("loss", 1.0, step=0), put_metric("loss", 2.0, step=step)
    assert ("step", "loss") in warned
    assert pairs(recorded().metrics("loss")) == [(0, 1.0), (None, 2.0)]


def test_beyond_the_rate_the_extremes_are_kept_and_marked(recorded):
    for n in range(400_000):
        put_metric("x", {300_001: 99.0, 300_002: math.nan, 350_000: -5.0}.get(n, 1.0), step=0)
    rows = list(recorded().metrics("x"))
    assert 100_000 < len(rows) < 200_000 and "too fast" in str(warned)
    assert "extremes_only" not in rows[95_000] and rows[-1]["extremes_only"]
    assert repr([row["value"] for row in rows if row["value"] != 1]) == "[99.0, nan, -5.0]"


def test_counters_and_histograms_have_a_row_for_each_export(recorded):
    for took in (10, 30):
        put_metric("reads.count", 2), put_metric("read.ms", took), rankscope.flush()
    found = recorded()
    assert pairs(found.metrics("reads.count")) == [(None, 2), (None, 4)]
    assert pairs(found.metrics("read.ms")) == [(None, 10), (None, 30)]


def test_single_values_stay_in_the_journal_and_are_not_owed_to_the_collector(tmp_path, collector):
    variables = {"RANKSCOPE_DIR": tmp_path, "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
    python("for n in range(100): put_metric('loss', n, step=n)", **variables)
    [point] = collector.latest("loss")
    assert (point.value, point.attributes) == (99, {"metric.group": "torchelastic"})
    assert "nothing to send" in cli("replay", tmp_path, **variables).stdout
    assert "rankscope.values" not in cli("dump", tmp_path).stdout


def test_at_the_cap_the_oldest_values_go_first_and_the_reader_says_so(tmp_path):
    code = """
        event("first")
        for n in range(200_000):
            put_metric("loss", 1.0, step=n)
            n % 2000 or rankscope.flush()
    """
    python(code, RANKSCOPE_DIR=tmp_path, RANKSCOPE_DIR_MAX_MB=2)
    result = cli("metrics", tmp_path, "--csv")
    steps = [int(row["step"]) for row in csv.DictReader(io.StringIO(result.stdout))]
    assert steps == list(range(steps[0], 200_000)) and 0 < steps[0] < 160_000
    assert "RANKSCOPE_DIR_MAX_MB" in result.stderr and "first" in cli("logs", tmp_path).stdout


def test_in_csv_a_users_text_stays_text_and_secrets_are_masked(recorded, tmp_path):
    texts = ["=1+1", "+1", "-2+3", "@SUM(A1)", " \t=cmd|' /C calc'!A0", "\uff1d1"]
    for text in texts:
        put_metric(text, -1.5, step=0, attributes={text: text})
    put_metric("plain", math.nan, attributes={"note": 'a;=1,"b"\nc', "url": "hf_" + "aB3" * 12})
    recorded()
    header, *rows = csv.reader(io.StringIO(cli("metrics", tmp_path, "--csv").stdout))
    rows.sort(key=lambda row: row[0] == "plain")
    rows = [row for row in rows if not row[0].startswith("rankscope.")]
    assert [row[:2] for row in rows[:-1]] == [[f"'{text}", "-1.5"] for text in texts]
    cells = [cell for row in (header, *rows) for cell in (row[0], *row[2:])]
    assert not [cell for cell in cells if re.match(r"\s*[-=+@\uff1d]", cell)]
    assert [rows[-1][header.index(key)] for key in ("note", "url")] == ['a;=1,"b"\nc', "***"]
    printed = json.loads(cli("metrics", tmp_path, "--json").stdout, parse_constant=pytest.fail)
    values = {row["name"]: row["value"] for row in printed}
    assert [values[name] for name in (*texts, "plain")] == [-1.5] * len(texts) + ["nan"]


def test_a_wrong_name_or_folder_is_explained(recorded, tmp_path):
    put_metric("accuracy", 1.0), recorded()
    result = cli("metrics", tmp_path, "--name", "acuracy", check=False)
    assert result.returncode == 2 and "similar are accuracy" in result.stderr
    with pytest.raises(FileNotFoundError, match="is not a directory"):
        rankscope.read_run(tmp_path / "missing")


@pytest.mark.parametrize("name", ["format-1", "format-1-findings"])
def test_a_journal_of_an_earlier_release_opens_whole_without_torch_or_pandas(name):
    path = ROOT / "tests/journals" / name
    code = f"""
        import json
        run = rankscope.read_run({str(path)!r})
        print(json.dumps([run.findings, list(run.metrics()), list(run.logs()), list(run.steps())]))
        assert not {{"torch", "pandas", "numpy"}} & sys.modules.keys()
    """
    findings, rows, logs, steps = json.loads(python(code).stdout)
    report = json.loads(cli("report", path, "--json").stdout)
    assert findings == report["findings"] != [] and steps == []
    last = {(row["name"], row["rank"]): row["value"] for row in rows}
    assert {(each["name"], each["rank"]) for each in report["metrics"]} <= last.keys()
    assert sum(row["text"].count("\n") + 1 for row in logs) == cli("logs", path).stdout.count("\n")


def test_the_stored_sample_of_values_opens_whole():
    run = rankscope.read_run(ROOT / "tests/journals/format-1-values")
    losses = [(row["step"], str(row["value"])) for row in run.metrics("loss")]
    assert losses == [(step, "nan" if step == 7 else str(1 / (step + 1))) for step in range(50)]
    accuracies = [(row["split"], row["value"]) for row in run.metrics("accuracy")]
    assert accuracies == [("val", step / 50) for step in range(50)]


@given(
    st.lists(st.tuples(st.floats(), st.floats(), st.integers(-(2**63), 2**63 - 1))),
    st.integers(1, 40),
)
def test_packed_columns_come_back_whole_or_not_at_all(rows, cut):
    columns = Columns(*(tuple(row[at] for row in rows) for at in range(3)), 7, [])
    assert repr(Columns.unpack(columns.pack())) == repr(columns)
    assert Columns.unpack(columns.pack()[:-cut]) is None


def said_on_a_terminal(code, **variables):
    screen, line = pty.openpty()
    command = [sys.executable, "-c", source(code)]
    subprocess.run(command, env=environment(**variables), stderr=line, check=True, timeout=60)
    os.write(line, b".")
    with open(screen, "rb", buffering=0) as shown, open(line, "wb"):
        text = b""
        while not text.endswith(b"."):
            text += shown.read(4096)
    return text.decode()


def test_the_library_alone_gives_one_hint_and_only_to_a_person(tmp_path):
    code = """
        put_metric("a", 1), rankscope.shutdown(), prof(lambda: 0)(), event("b")
        if not os.fork():
            put_metric("a", 1), os._exit(0)
        os.wait()
    """
    assert said_on_a_terminal(code).count("nothing is being recorded") == 1
    assert python(code).stderr == ""
    for chosen in ({"RANKSCOPE_DESTINATION": "null"}, {"RANKSCOPE_DIR": tmp_path}, {"RANK": 1}):
        assert said_on_a_terminal(code, **chosen) == "."
    assert said_on_a_terminal("rankscope.configure('null'); put_metric('a', 1)") == "."


EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)


@pytest.mark.parametrize("code", EXAMPLES, ids=range(len(EXAMPLES)))
def test_each_example_of_the_api_runs_as_it_stands(code, tmp_path):
    (tmp_path / "example.py").write_text(code)
    assert run([sys.executable, "example.py"], cwd=tmp_path).stderr == ""
