"""Finding the logs and dumps among the paths given, and what their names say."""

import bz2
import gzip
import io
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Literal, NamedTuple, cast

from rankscope._explain import Unreadable

MAX_FILES = 50_000
READ_ERRORS = (OSError, EOFError, lzma.LZMAError, zlib.error)
_OPENERS: dict[bytes, Callable[[IO[bytes]], io.BufferedIOBase]] = {
    b"\x1f\x8b": lambda file: gzip.GzipFile(fileobj=file),
    b"BZh9": bz2.BZ2File,
    b"\xfd7zXZ": lzma.LZMAFile,
}
# In a folder, these are no logs, though they may quote errors.
_NOT_LOGS = re.compile(r"\.(py|pyc|sh|sbatch|slurm|md|ipynb|ya?ml|toml|html|csv|rsj|lock|sent)$")
_CONTROLS = bytes(set(range(1, 32)) - set(b"\a\b\t\n\v\f\r\x1b"))
_TORCHRUN_FILE = re.compile(r"(.*)/attempt_(\d+)/(\d+)/std(?:out|err)\.log")
_RANK = re.compile(r"(?<![a-z])(?<!node_)(?<!local_)rank[-_.]?(\d{1,6})(?!\d)", re.IGNORECASE)
_JOB_ID = re.compile(r"^slurm-(\d+)|\.[oe](\d+)$|^(?!worker-).*?[-_.](\d{4,})\.(?:out|err)")

Kind = Literal["log", "dump", "empty", "binary", "UTF-16"]


class Input(NamedTuple):
    name: str
    """As the user gave it. `-` is standard input."""
    is_named: bool
    """The user named this very file, and not a folder that holds it."""

    @property
    def size(self) -> int:
        return 0 if self.name == "-" else os.path.getsize(self.name)


class FileOrigin(NamedTuple):
    """Whose output a file holds, as far as its path says."""

    node: str
    """Files that have the same one come from the same node."""
    rank: int | None = None
    local_rank: int | None = None
    attempt: int = 0
    job: int = 0
    """The scheduler's id. One folder often has the logs of several jobs."""


def find(paths: Sequence[str]) -> list[Input]:
    found: list[Input] = []
    for path in paths:
        if path != "-" and not os.path.exists(path):
            raise Unreadable(f"{path} does not exist")
        if not os.path.isdir(path):
            found.append(Input(path, is_named=True))
            continue
        for folder, inner, files in os.walk(path):
            inner[:] = sorted(name for name in inner if not name.startswith("."))
            logs = (Path(folder, name) for name in sorted(files) if not _NOT_LOGS.search(name))
            found += [Input(str(each), is_named=False) for each in logs if each.is_file()]
            if len(found) > MAX_FILES:
                raise Unreadable(f"{path} holds over {MAX_FILES:,} files; name the logs themselves")
    return list({os.path.realpath(each.name): each for each in found}.values())


@contextmanager
def opened(name: str) -> Iterator[tuple[io.BufferedReader, io.BufferedReader]]:
    """The content, unpacked if need be, and the file itself."""
    with open(sys.stdin.fileno() if name == "-" else name, "rb", closefd=name != "-") as file:
        start = file.peek(8)
        unpack = next(
            (opener for magic, opener in _OPENERS.items() if start.startswith(magic)), None
        )
        yield (cast(io.BufferedReader, unpack(file)) if unpack else file), file


def kind_of(start: bytes) -> Kind:
    """By a file's first bytes. A log may hold runs of NUL, where NFS has lost data."""
    if not start:
        return "empty"
    is_pickle = start[0] == 0x80 and start[1:2] in (b"\2", b"\3", b"\4", b"\5")
    is_json = start.lstrip().startswith(b"{") and re.match(
        rb'\s*\{\s*"(entries|version|pg_config|pg_status|comm_lib_version|nccl_\w+)"', start
    )
    if is_pickle or is_json:
        return "dump"
    if start.startswith((b"\xff\xfe", b"\xfe\xff")):
        return "UTF-16"
    controls = len(start) - len(start.translate(None, _CONTROLS))
    return "binary" if controls > len(start) / 50 + 1 else "log"


def origins(names: Sequence[str]) -> dict[str, FileOrigin]:
    """A rank in a file's name counts only beside a file whose name differs in just that number."""
    found = {name: _origin(name) for name in names}
    ranks: dict[str, set[int | None]] = {}
    for name, origin in found.items():
        ranks.setdefault(re.sub(r"\d+", "", name), set()).add(origin.rank)
    return {
        name: origin if len(ranks[re.sub(r"\d+", "", name)]) > 1 else origin._replace(rank=None)
        for name, origin in found.items()
    }


def _origin(name: str) -> FileOrigin:
    name = re.sub(r"\.(gz|bz2|xz)$", "", name)
    if match := _TORCHRUN_FILE.fullmatch(os.path.abspath(name)):
        return FileOrigin(match[1], local_rank=int(match[3]), attempt=int(match[2]))
    ranks = _RANK.findall("/".join(Path(name).parts[-2:]))
    job = _JOB_ID.search(os.path.basename(name))
    node = re.sub(r"\.(out|err|stdout|stderr)$", "", name)
    job_id = int(next(filter(None, job.groups()))) if job else 0
    return FileOrigin(node, int(ranks[-1]) if ranks else None, job=job_id)
