"""The model: what survives JSON and events, and which mistakes mypy catches."""

import math
import shutil
import sys

import pytest

from rankscope._diagnosis import detectors
from rankscope._diagnosis.verdict import diagnose
from rankscope._model import codec, events
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.finding import Details, Finding
from rankscope._model.nodes import NodeStatus, from_post, to_post
from rankscope._model.parts import Part, Parts
from rankscope._model.parts.errors import Error, Errors
from rankscope._model.parts.memory import MemoryGrowth
from rankscope._model.parts.progress import StepCount
from rankscope._probes.monitor import Monitor
from rankscope._probes.probe import Probe
from support import ROOT, run
from support.simulated import sent


def test_nan_and_a_file_name_with_bad_bytes_survive():
    error = Error("uncaught", "OSError", "no file \udc80", math.nan)
    [arrived] = sent(Rank(0, "a", parts=Parts([Errors([error])]))).errors
    assert arrived.message == error.message and math.isnan(arrived.time)


def test_a_part_that_cannot_be_read_costs_only_itself():
    parts = codec.from_plain(Parts, {"steps": {"count": 3}, "stack": {"frames": 1}, "new": {}})
    assert list(parts) == [StepCount(3)] and list(parts.invalid) == ["stack"]


def test_a_post_of_another_version_is_not_read():
    status = NodeStatus(1, [Rank(0, "a")])
    assert from_post(NodeStatus, to_post(status)) == status
    assert from_post(NodeStatus, '{"version": 3, "serial": 1}') is None


def test_a_finding_comes_back_from_its_event_even_if_its_details_were_cut():
    finding = Finding("memory_growth", "warning", "s", "a", details=MemoryGrowth(1, 2.0, 3))
    finding.includes = ("gpu_error", "1")
    attributes = events.of_finding(finding)
    assert events.to_finding(attributes) == finding
    del attributes["finding.evidence"]["bytes"]
    assert events.to_finding(attributes) == codec.replace(finding, details=Details())


def test_a_new_signal_needs_only_its_type_its_probe_and_its_detector(monkeypatch):
    class OpenFiles(Part):
        name = "open_files"
        count: int

    class OpenFilesProbe(Probe):
        def read(self, moment):
            return OpenFiles(900)

    def detect(evidence):
        return [
            Finding("descriptors", "warning", f"{part.count} files", "", ranks=[rank.rank])
            for rank, part in evidence.having(OpenFiles)
        ]

    monkeypatch.setattr(detectors, "OTHERS", [*detectors.OTHERS, detect])
    statuses = []
    Monitor([OpenFilesProbe()], statuses.append).report()
    [finding] = diagnose(Evidence([sent(Rank(3, "a", parts=sent(statuses[0]).parts))], 4))
    assert (finding.summary, finding.ranks, finding.hosts) == ("900 files", [3], ["a"])


@pytest.mark.slow
def test_mypy_catches_a_misspelt_field_from_the_probe_to_the_page(tmp_path):
    mistakes = {
        "_probes/stack.py": ("cpu_share=", "cpu_shore="),
        "_diagnosis/detectors/long_pause.py": (".cpu_share", ".cpu_shore"),
        "_diagnosis/verdict.py": ("noticed_at=evidence.at", "notised_at=evidence.at"),
        "_report/page/cards.py": ("finding.certain", "finding.certian"),
    }
    shutil.copytree(ROOT / "src", tmp_path / "src")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for name, (right, wrong) in mistakes.items():
        path = tmp_path / "src/rankscope" / name
        assert right in path.read_text()
        path.write_text(path.read_text().replace(right, wrong))
    said = run([sys.executable, "-m", "mypy"], cwd=tmp_path, check=False).stdout
    assert [name for name in mistakes if f"{name}:" in said] == list(mistakes)
