"""CI runs no benchmark, so this notices when a name that one of them imports has moved."""

import sys

from support import ROOT, run


def test_every_benchmark_can_be_imported():
    names = sorted(path.stem for path in (ROOT / "benchmarks").glob("*.py"))
    folders = f"{ROOT / 'tests'}:{ROOT / 'benchmarks'}"
    done = run([sys.executable, "-c", f"import {', '.join(names)}"], False, PYTHONPATH=folders)
    assert "slowdown" in names and done.returncode == 0, done.stderr
