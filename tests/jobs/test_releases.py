"""What a release made public keeps working. tests/releases holds what that release itself gave."""

import json

from support import ROOT
from support.surface import surface

RELEASES = ROOT / "tests/releases"


def test_every_public_name_still_takes_its_arguments():
    now = surface()
    for name, before in json.loads((RELEASES / "0.1.0.json").read_text()).items():
        assert name in now
        if before is not None:
            kept, added = now[name][: len(before)], now[name][len(before) :]
            assert kept == before and all(each.endswith("=") for each in added), name


def keys_of(value, path):
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, path)}
    inner = value.items() if isinstance(value, dict) else ()
    return {path}.union(*(keys_of(item, f"{path}.{key}") for key, item in inner))


def names_given(job):
    """The names, kinds and attribute keys of the program's telemetry, and the report's keys."""
    agent = job.node("--max-restarts=1", RELEASES / "program.py", workers=1, static=True)
    assert agent.wait() == 0
    telemetry = job.telemetry()
    items = [(f"event {each.name}", each) for each in telemetry.logs if each.name]
    items += [(f"{each.kind} {each.name} [{each.unit}]", each) for each in telemetry.points]
    items += [(f"span {each.name.partition(' (')[0]}", each) for each in telemetry.spans]
    found = {f"{label}: {key}" for label, each in items for key in ("", *each.attributes)}
    found |= {f"resource: {key}" for _, each in items for key in each.resource}
    return found | keys_of(job.report(), "report")


def test_a_program_of_the_first_release_gives_all_that_it_gave_then(job):
    assert set((RELEASES / "program.txt").read_text().splitlines()) - names_given(job) == set()
    assert [e.attributes["password"] for e in job.telemetry().events("saved")] == ["***"] * 2
