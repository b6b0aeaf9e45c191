"""The checkpoints that a worker saves and loads: where they are, and after which step."""

import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from rankscope._base import names
from rankscope._base.interpreter import patching
from rankscope._base.job import identity
from rankscope._export.journal import directories
from rankscope._model import codec
from rankscope._model.parts.progress import Checkpoint, Checkpoints
from rankscope._probes.probe import Moment, Probe
from rankscope._probes.training.numbers import StepNumbers
from rankscope._telemetry import runtime

_MAX_KEPT, _MAX_FILES, _MAX_INDEXED, _MAX_SEARCHED = 8, 8, 128, 1_000


def _holds_state(saved: Any, depth: int = 3) -> bool:
    """Whether this has a model or an optimizer in it. Jobs also save samples and features."""
    if not isinstance(saved, Mapping):
        if isinstance(saved, list | tuple) and depth:
            return any(_holds_state(each, depth - 1) for each in saved[:8])
        return hasattr(type(saved), "state_dict")
    for index, (key, value) in enumerate(saved.items()):
        if key == "param_groups" or (isinstance(key, str) and key.endswith(("weight", "bias"))):
            return True
        if depth and index < 32 and _holds_state(value, depth - 1):
            return True
    return hasattr(saved, "_metadata")


def _path_of(file: Any) -> str | None:
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    return os.path.abspath(os.fsdecode(name)) if isinstance(name, str | os.PathLike) else None


def _stamp(path: str) -> str | None:
    """Identifies a file's content. It survives a rename, and holds no name."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return f"{status.st_size}-{status.st_mtime_ns}"


class _Index:
    """The step of each file that this script has saved lately. It is never worth an error."""

    def _file(self) -> Path | None:
        if not ((assigned := identity.assignment()) and assigned.directory):
            return None
        name = hashlib.blake2b(os.fsencode(assigned.service_name), digest_size=8).hexdigest()
        return directories.root_of(assigned.directory) / directories.CHECKPOINT_INDEX / name

    def read(self) -> dict[str, int]:
        with suppress(OSError, ValueError, codec.Invalid):
            if file := self._file():
                return codec.from_json(dict[str, int], file.read_text())
        return {}

    def add(self, steps: Mapping[str, int]) -> None:
        with suppress(OSError):
            if file := self._file():
                known = list((self.read() | dict(steps)).items())[-_MAX_INDEXED:]
                directories.make(file.parent, is_all_ours=True)
                (draft := file.with_suffix(f".{os.getpid()}")).write_text(
                    codec.to_json(dict(known))
                )
                draft.replace(file)


@dataclass
class _Saved:
    count: int
    stamps: dict[str, str]
    """By path, for the files of one checkpoint."""

    def path(self) -> str:
        """Its folder, if it has several files and they are not just thrown into the working one."""
        first, *others = self.stamps
        folder = os.path.commonpath([os.path.dirname(each) for each in self.stamps])
        is_folder = first.endswith(".metadata") or (others and not os.getcwd().startswith(folder))
        return folder if is_folder else first


def _find_again(path: str, stamp: str) -> str | None:
    """Jobs save under a temporary name, of the file or of its folder, and then rename that."""
    if (found := _stamp(path)) is not None:
        return path if found == stamp else None
    old = Path(path)
    folder, pattern = (
        (old.parent, "*") if old.parent.is_dir() else (old.parent.parent, f"*/{old.name}")
    )
    with suppress(OSError, ValueError):
        others = zip(range(_MAX_SEARCHED), folder.glob(pattern), strict=False)
        return next((str(each) for _, each in others if _stamp(str(each)) == stamp), None)
    return None


class CheckpointProbe(Probe):
    """Files are looked at only on the job's own threads, just after the job has used them.

    On the monitor's thread, a file system that hangs would make the worker look frozen.
    """

    name = "checkpoints"

    def __init__(
        self,
        numbers: StepNumbers,
        count: Callable[[], int],
        call_at: Callable[[int, Callable[[], None]], None],
    ) -> None:
        self._numbers, self._count, self._call_at = numbers, count, call_at
        self._index, self._saved = _Index(), list[_Saved]()
        self._part: Checkpoints | None = None
        self._has_loaded = self._is_saving_state = False
        self._count_at_start = 0
        """Of the latest distributed save, which may end on another thread, many steps later."""

    def hook(self) -> None:
        patching.when_imported("torch.serialization", self._hook_torch)
        patching.when_imported("safetensors.torch", self._hook_safetensors)
        patching.when_imported("torch.distributed.checkpoint.filesystem", self._hook_distributed)
        for package in ("lightning.pytorch", "pytorch_lightning"):
            patching.when_imported(f"{package}.trainer.trainer", self._hook_lightning)

    def _hook_torch(self, module: ModuleType) -> None:
        def before_saving(saved: Any, *args: Any, **kwargs: Any) -> None:
            self._is_saving_state = _holds_state(saved)

        def after_writing(result: None, writer: Any, error: Any = None, *rest: Any) -> None:
            if self._is_saving_state and not error:
                self._note_saved(getattr(writer, "name", None) or getattr(writer, "buffer", None))

        def before_opening(file: Any, mode: str) -> None:
            if "r" in mode:
                self._note_loaded(file)

        patching.observe(module, "_save", before=before_saving)
        patching.observe(module, "_open_file_like", before=before_opening)
        for name in ("_open_zipfile_writer_file", "_open_zipfile_writer_buffer"):
            if writer := patching.find(module, name, "checkpoint in the advice"):
                patching.observe(writer, "__exit__", after=after_writing)

    def _hook_safetensors(self, module: ModuleType) -> None:
        def after_saving(
            result: None, tensors: Any, filename: Any, *args: Any, **more: Any
        ) -> None:
            if _holds_state(tensors):
                self._note_saved(filename)

        def before_loading(filename: Any, *args: Any, **kwargs: Any) -> None:
            self._note_loaded(filename)

        patching.observe(module, "save_file", after=after_saving)
        patching.observe(module, "load_file", before=before_loading)

    def _hook_distributed(self, module: ModuleType) -> None:
        def on_start(*args: Any, **kwargs: Any) -> None:
            self._count_at_start = self._count()

        def after_finishing(result: None, writer: Any, *args: Any, **kwargs: Any) -> None:
            self._note_saved(os.path.join(writer.path, ".metadata"), self._count_at_start)

        def before_reading(reader: Any, *args: Any, **kwargs: Any) -> None:
            self._note_loaded(os.path.join(reader.path, ".metadata"))

        writer = getattr(module, "_FileSystemWriter", module.FileSystemWriter)
        patching.observe(writer, "__init__", before=on_start)
        patching.observe(writer, "reset", before=on_start)
        patching.observe(writer, "finish", after=after_finishing)
        patching.observe(module.FileSystemReader, "read_metadata", before=before_reading)

    def _hook_lightning(self, module: ModuleType) -> None:
        """Lightning gives `torch.save` a buffer, and writes the file itself."""

        def after_saving(
            result: None, trainer: Any, filepath: Any, *args: Any, **more: Any
        ) -> None:
            if trainer.is_global_zero:
                self._note_saved(filepath)

        patching.observe(module.Trainer, "save_checkpoint", after=after_saving)

    def _note_loaded(self, file: Any) -> None:
        """Once steps have begun, a job that loads a checkpoint may only want to evaluate it."""
        if not (path := _path_of(file)) or self._count() > 1:  # DCP takes one step to make a state.
            return
        self._has_loaded, count = True, self._count()
        if (stamp := _stamp(path)) and (step := self._index.read().get(stamp)):
            latest = self._numbers.latest
            if latest.source != "checkpoint" or step > latest.first_step:  # The other is a teacher.
                self._numbers.resume(count, step, "checkpoint")
                self._remember([_Saved(count, {path: stamp})])

    def _note_saved(self, file: Any, count: int | None = None) -> None:
        count = self._count() if count is None else count
        if not (count and (path := _path_of(file)) and (stamp := _stamp(path))):
            return
        is_new = not self._saved or self._saved[-1].count != count
        stamps = {} if is_new else self._saved[-1].stamps
        if len(stamps) >= _MAX_FILES:
            return
        older = self._saved if is_new else self._saved[:-1]
        self._remember(
            [*(s for s in older if path not in s.stamps), _Saved(count, stamps | {path: stamp})]
        )
        if is_new:
            self._call_at(self._count() + 1, self._look_again)
            if pipeline := runtime.started():
                pipeline.registry.record(names.CHECKPOINTS, "counter", 1, {}, "{checkpoint}")
        self._add_to_index(stamp, count)

    def _add_to_index(self, stamp: str, count: int) -> None:
        numbers = self._numbers
        if not (self._has_loaded or numbers.latest.source or numbers.latest.first_count):
            numbers.resume(0, 0, "fresh")  # A job that saves in this way would also load in it.
        is_known = numbers.latest.source or not identity.is_restart()
        if is_known and not identity.place_in_job().get(names.RANK):
            self._index.add({stamp: numbers.numbering.number(count - 1) + 1})

    def _look_again(self) -> None:
        """A step after a save, the job has renamed the new files and removed the old ones."""
        found = []
        for saved in self._saved:
            moved = ((_find_again(path, stamp), stamp) for path, stamp in saved.stamps.items())
            if left := {path: stamp for path, stamp in moved if path}:
                found.append(_Saved(saved.count, left))
        self._remember(found)

    def _remember(self, saved: list[_Saved]) -> None:
        self._saved = saved[-_MAX_KEPT:]
        self._part = Checkpoints([Checkpoint(each.path(), each.count) for each in self._saved])

    def read(self, moment: Moment) -> Checkpoints | None:
        return self._part
