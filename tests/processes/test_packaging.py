"""Installed as a user would, outside the checkout and with no torch."""

import shutil
import sys

import pytest

from support import ROOT, run, source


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


def test_a_wheel_and_a_git_url_both_export_without_torch(sources, collector, tmp_path):
    run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, sources])
    run([sys.executable, "-m", "venv", tmp_path / "venv"])
    programs = tmp_path / "venv/bin"
    script = source("""
        import importlib.util, pathlib
        assert importlib.util.find_spec("torch") is None
        assert pathlib.Path(rankscope.__file__).with_name("py.typed").exists()
        prof(abs, name="work")(1)
    """)
    for count, origin in enumerate((*tmp_path.glob("*.whl"), f"git+file://{sources}"), 1):
        pip = [programs / "pip", "--quiet"]
        run([*pip, "uninstall", "--yes", "rankscope"])
        run([*pip, "install", "--no-compile", origin])
        run([programs / "python", "-c", script], cwd=tmp_path, **collector.env)
        assert collector.calls("work") == count

    refused = run([programs / "rankscope", "run", "train.py"], check=False, cwd=tmp_path)
    assert refused.returncode == 2 and "pip install torch" in refused.stderr
    page = tmp_path / "report.html"
    report = run(
        [programs / "rankscope", "report", ROOT / "tests/journals/format-1", "--html", page]
    )
    assert "raised ValueError" in report.stdout and "raised ValueError" in page.read_text()
