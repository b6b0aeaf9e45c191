"""Installed as a user would, outside the checkout."""

import shutil
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest

from support import ROOT, free_address, run, source


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The working tree as a git repository of its own."""
    folder = tmp_path_factory.mktemp("sources")
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Snapshot"]):
        run(["git", *command], cwd=folder)
    return folder


@contextmanager
def with_our_torch(venv):
    """It comes last on the path, so all else is still what pip installed."""
    link = next(venv.glob("lib/*/site-packages")) / "torch.pth"
    link.write_text(str(Path(find_spec("torch").origin).parents[1]))
    yield
    link.unlink()


def try_the_commands(venv, folder):
    def rankscope(*arguments):
        return run([venv / "bin/rankscope", *arguments], cwd=folder).stdout

    folder.mkdir()
    (folder / "job.py").write_text("import rankscope; print(rankscope.__file__)")
    assert rankscope("exec", venv / "bin/python", "job.py").startswith(str(venv))
    host, port = free_address().split(":")
    with with_our_torch(venv):
        place = (f"--master-addr={host}", f"--master-port={port}")
        assert rankscope("run", *place, "job.py").startswith(str(venv))
    assert "ranks: 1 finished" in rankscope("top", "--once")
    rankscope("report", "--html", "page.html")
    assert "job.py" in (folder / "page.html").read_text()


@pytest.mark.parametrize("kind", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_install_exports_without_torch_and_runs_with_it(sources, collector, tmp_path, kind):
    origin = f"git+file://{sources}"
    if kind == "wheel":
        run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, sources])
        [origin] = tmp_path.glob("*.whl")
    run([sys.executable, "-m", "venv", tmp_path / "venv"])
    programs = tmp_path / "venv/bin"
    script = source("""
        import importlib.util, pathlib
        assert importlib.util.find_spec("torch") is None
        assert pathlib.Path(rankscope.__file__).with_name("py.typed").exists()
        prof(abs, name="work")(1)
    """)
    run([programs / "pip", "--quiet", "install", "--no-compile", origin])
    run([programs / "python", "-c", script], cwd=tmp_path, **collector.env)
    assert collector.calls("work") == 1
    try_the_commands(tmp_path / "venv", tmp_path / "work")

    refused = run([programs / "rankscope", "run", "train.py"], check=False, cwd=tmp_path)
    assert refused.returncode == 2 and "pip install torch" in refused.stderr
