"""Making journal directories that are private to the user and ignored by git."""

import os
from contextlib import suppress
from pathlib import Path

from rankscope._export.journal.layout import DEFAULT_ROOT

GITIGNORE = ".gitignore"
CHECKPOINT_INDEX = ".checkpoints"
"""The folder, under a journal's root, that tells a later attempt the step of each saved file."""
_HEADER = "# Written by rankscope.\n"
# A directory that the user named may also hold their own files, which git must still see.
_OUR_FILES = "/.gitignore\n/.checked\n/*.rsj\n/*.rsj.sent\n/*_*_????????.lock\n"


def make(directory: str | Path, is_all_ours: bool = False) -> None:
    path = Path(directory).absolute()
    os.makedirs(path, mode=0o700, exist_ok=True)
    with suppress(OSError):
        if root := next((p for p in (path, path.parent) if p.name == DEFAULT_ROOT), None):
            _ignore(root, "*\n")
        elif any((each / ".git").exists() for each in path.resolve().parents):
            _ignore(path, "*\n" if is_all_ours else _OUR_FILES)


def root_of(journal: str) -> Path:
    """The folder that also holds the journals of the job's earlier and later launches."""
    near = Path(journal).parents
    return next((each for each in list(near)[:2] if each.name == DEFAULT_ROOT), near[0])


def _ignore(directory: Path, patterns: str) -> None:
    """Write a `.gitignore`. Raise `FileExistsError` if the directory already has one."""
    with open(directory / GITIGNORE, "x") as file:
        file.write(_HEADER + patterns)


def is_our_gitignore(path: Path) -> bool:
    return path.name == GITIGNORE and path.read_bytes().startswith(_HEADER.encode())
