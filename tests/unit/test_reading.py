"""Adding up a journal's series, and reading py-spy's output."""

import json

import pytest

from rankscope._base import names
from rankscope._export.journal.layout import Category
from rankscope._report.reading.runs import RunFinder
from rankscope._report.reading.series import SeriesTotals
from rankscope._supervisor.workers import py_spy
from support.written import worker


@pytest.mark.parametrize("delta", [False, True])
def test_totals_are_the_same_under_either_temporality_and_a_copy_is_apart(tmp_path, delta):
    writing = worker(tmp_path, "job", 0, delta=delta)
    for at, value in enumerate((1.0, 2.0, 4.0)):
        writing.registry.record(names.STEPS, "counter", 1, {}, "{step}")
        writing.registry.record(names.STEP_DURATION, "histogram", value, {}, "s")
        writing.export(at)
    writing.close()
    [process] = RunFinder([str(tmp_path)]).find()[0].processes()
    *earlier, last = process.frames(Category.METRICS)

    def state(totals):
        found = {reading.name: reading for reading in totals.readings}
        timed = found[names.STEP_DURATION].histogram
        return found[names.STEPS].value, timed.total, timed.sum, timed.max

    (totals := SeriesTotals()).add(earlier)
    (later := totals.copy()).add([last])
    assert (state(totals), state(later)) == ((2, 2, 3.0, 2.0), (3, 3, 7.0, 4.0))


def frame(name, file, line=0):
    place = {"filename": f"/job/{file}", "short_filename": file, "line": line}
    return place | {"name": name, "module": None if file.endswith(".py") else f"/job/{file}"}


def install_py_spy(folder, monkeypatch, output):
    (folder / "py-spy").write_text(f"#!/bin/sh\necho '{output}'\n")
    (folder / "py-spy").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))


def test_py_spy_gives_the_main_threads_frames_outermost_first(tmp_path, monkeypatch):
    main = [frame("read", "libc.so"), frame("load", "io.c", 7), frame("step", "train.py", 3)]
    threads = [
        {"os_thread_id": 41, "thread_name": None, "frames": [*main, frame("main", "libc.so")]},
        {"os_thread_id": 42, "thread_name": "other", "frames": [frame("poll", "libc.so")]},
    ]
    install_py_spy(tmp_path, monkeypatch, json.dumps(threads))
    assert py_spy.native_stack(41) == ["[native] load (io.c:7)", "[native] read (libc.so)"]
    assert py_spy.python_stack(41)[1] == ("/job/train.py", 3, "step")


@pytest.mark.parametrize("output", ["", "Permission denied", "[]", "[{}]"])
def test_py_spy_that_cannot_trace_gives_no_frames(tmp_path, monkeypatch, output):
    install_py_spy(tmp_path, monkeypatch, output)
    assert py_spy.native_stack(41) == py_spy.python_stack(41) == []
