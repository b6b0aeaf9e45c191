"""Reading the files of torch's flight recorder, pickled or JSON, without running their code."""

import io
import json
import os
import pickle
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, NoReturn

import msgspec
import psutil

from rankscope._base.errors import describe
from rankscope._explain import Unreadable
from rankscope._model.finding import Citation
from rankscope._model.parts.collectives import Collectives
from rankscope._probes.flight_recorder import read_entries

MAX_BYTES = 2**28


class _Frame(msgspec.Struct):
    filename: str
    line: int
    name: str


class _Entry(msgspec.Struct):
    """The fields that we read. Older releases of torch lack some."""

    process_group: tuple[str, str]
    profiling_name: str
    state: str
    retired: bool = False
    pg_id: int = 0
    collective_seq_id: int | None = None
    seq_id: int = 0
    p2p_seq_id: int = 0
    is_p2p: bool = False
    input_sizes: list[list[int]] = []
    input_dtypes: list[str] = []
    frames: list[_Frame] | None = None
    duration_ms: float | msgspec.UnsetType = msgspec.UNSET


class _Status(msgspec.Struct):
    last_enqueued_collective: int = -1
    last_started_collective: int = -1
    last_completed_collective: int = -1


class _Config(msgspec.Struct):
    ranks: str | list[int] = "[]"


class _Dump(msgspec.Struct):
    version: str
    entries: list[_Entry] = []
    pg_config: dict[str, _Config] = {}
    pg_status: dict[str, _Status] = {}


class RankDump(NamedTuple):
    rank: int
    collectives: Collectives
    world_size: int
    """At least this many ranks, by the groups' members."""
    citation: Citation


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and a dump holds only data")


@contextmanager
def _memory_limit(more_bytes: int) -> Iterator[None]:
    """One damaged byte can make a pickle ask for gigabytes. It then gets a MemoryError."""
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    wanted = psutil.Process().memory_info().vms + more_bytes
    with suppress(ValueError, OSError):  # The limit is lower already, or this system has none.
        resource.setrlimit(resource.RLIMIT_AS, (wanted if soft < 0 else min(wanted, soft), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def _load(data: bytes) -> _Dump:
    plain = _PlainData(io.BytesIO(data)).load() if data[0] == 0x80 else json.loads(data)
    return msgspec.convert(plain, _Dump, strict=False)  # In JSON, the counters are strings.


def read(name: str, file: io.BufferedReader) -> RankDump:
    if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
        raise Unreadable(f"{name} is over {MAX_BYTES // 2**20} MiB, too large for a dump")
    try:
        with _memory_limit(2**28 + 100 * len(data)):
            dump = _load(data)
        groups = {
            group: [int(n) for n in re.findall(r"\d{1,6}", str(config.ranks))]
            for group, config in dump.pg_config.items()
        }
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise Unreadable(f"{name} is not a flight-recorder dump: {describe(error)}") from None
    if not (numbers := re.findall(r"\d{1,6}", os.path.basename(name))):
        raise Unreadable(f"{name} is a dump, but its name must end in its rank, as in trace_3")
    for entry in dump.entries:
        if entry.collective_seq_id is None:
            entry.collective_seq_id = entry.seq_id
    backend = "gloo" if any(e.profiling_name.startswith("gloo") for e in dump.entries) else "nccl"
    part = read_entries(backend, msgspec.to_builtins(dump), groups)
    part.on_device = backend == "nccl"
    size = max((max(ranks, default=0) for ranks in groups.values()), default=0) + 1
    return RankDump(int(numbers[-1]), part, size, Citation(name, 0, _describe(part)))


def _describe(part: Collectives) -> str:
    if part.transfers:
        return f"pending: {part.transfers[0].kind} with rank {part.transfers[0].peer}"
    which = part.oldest or part.last
    if not (which and (found := part.find(which))):
        return "nothing is pending"
    words = f"{found.op} #{found.seq} of group {part.groups[which.group].label}"
    return f"first pending: {words}" if part.oldest else f"nothing is pending; last: {words}"
