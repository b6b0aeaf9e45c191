"""The worker's code, versions and settings, to be compared among ranks and between runs."""

import os
import shlex
import sys
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from rankscope._base import names
from rankscope._base.interpreter import patching
from rankscope._base.job import identity
from rankscope._base.records import INFO
from rankscope._base.values import shorten
from rankscope._instruments import accelerator
from rankscope._model.codec import replace
from rankscope._model.parts.environment import Environment
from rankscope._probes.correctness.layout import Layout, data_parallel_ranks, peer_group
from rankscope._probes.probe import Moment, Probe
from rankscope._probes.timing import tracker
from rankscope._probes.timing.steps import StepProbe
from rankscope._telemetry import runtime
from rankscope._telemetry.pipeline import Pipeline

_LIBRARIES = "torch numpy triton transformers accelerate deepspeed lightning pytorch_lightning"
_OPTIMIZER_KEYS = "lr betas eps weight_decay momentum nesterov dampening amsgrad alpha maximize"
_DRIVERS = ("/sys/module/nvidia/version", "/sys/module/amdgpu/version")
_SENT_FOR_S = 60.0
_MAX_SETTINGS, _MAX_VALUE = 48, 120


def _versions() -> dict[str, str]:
    """Those of what the job has imported. A lazy module's `__getattr__` is not triggered."""
    found = {"python": sys.version.split()[0]}
    for name in _LIBRARIES.split():
        if version := getattr(sys.modules.get(name), "__dict__", {}).get("__version__"):
            found[name] = str(version)
    for path in _DRIVERS:
        with suppress(OSError):
            found["driver"] = Path(path).read_text(errors="replace").strip()
    return found | accelerator.toolkit_versions()


def options_in(arguments: Sequence[str]) -> dict[str, str]:
    """Each option with its values. `--a=1`, `--a 1` and Hydra's `a=1` are all understood."""
    found: dict[str, list[str]] = {}
    option = None
    for word in arguments:
        is_option = word.startswith("-") and word.lstrip("-")[:1].isalpha()
        name, equals, value = word.partition("=")
        if equals and (is_option or option is None or found[option]):
            found[name], option = [value], None
        elif is_option:
            found[option := word] = []
        else:
            found.setdefault(option or f"argument {len(found) + 1}", []).append(word)
    return {name: " ".join(values) or "set" for name, values in found.items()}


def _own_files(folder: str, before: float) -> Iterator[tuple[str, str]]:
    """A file that has changed since the process began may not be what the process runs."""
    modules = (getattr(each, "__dict__", {}) for each in list(sys.modules.values()))
    files = {file for each in modules if isinstance(file := each.get("__file__"), str)}
    own = (file for file in files if file.startswith(folder + os.sep))
    near_first = sorted((f for f in own if "-packages/" not in f), key=lambda f: (f.count("/"), f))
    for path in map(Path, near_first[:_MAX_SETTINGS]):
        with suppress(OSError):
            if path.suffix == ".py" and path.stat().st_mtime < before:
                yield os.path.relpath(path, folder), f"{zlib.crc32(path.read_bytes()):08x}"


def _optimizer_settings(optimizer: Any) -> dict[str, str]:
    found = {"optimizer": type(optimizer).__name__}
    for key in _OPTIMIZER_KEYS.split():
        values = (group.get(key) for group in optimizer.param_groups)
        numbers = [each if isinstance(each, tuple | list) else [each] for each in values]
        plain = [n for n in numbers if all(isinstance(each, int | float) for each in n)]
        if texts := dict.fromkeys("/".join(f"{each:g}" for each in n) for n in plain):
            found[f"optimizer.{key}"] = ", ".join(texts)
    return found


class EnvironmentProbe(Probe):
    """It reads on the job's thread, at points that all ranks pass, and hashes files on its own."""

    name = "settings"

    def __init__(self, steps: StepProbe, layout: Layout) -> None:
        self._layout, self._started_at = layout, time.time()
        self._arguments = sys.argv[1:]
        self._taken: Environment | None = None
        self._ready: Environment | None = None
        self._ready_at = 0.0
        self._is_training = False
        patching.when_imported("torch.distributed.distributed_c10d", self._hook)
        tracker.current.before_backward.add(self._on_training)
        steps.call_at(1, self._on_training)  # If backward passes are not watched.

    def _hook(self, c10d: ModuleType) -> None:
        patching.observe(c10d, "init_process_group", before=self._on_joining)

    def _on_joining(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_training:
            self._taken = self._take()

    def _on_training(self, *_: Any) -> None:
        tracker.current.before_backward.discard(self._on_training)
        if not self._is_training:
            self._is_training = True
            self._taken = self._take()

    def _take(self) -> Environment:
        prefixes = ("NCCL_", "TORCH_NCCL_")
        variables = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
        script = getattr(sys.modules["__main__"], "__file__", None) or ""
        found = Environment(self._is_training, script, _versions(), variables, {})
        self._arguments = sys.argv[1:]
        if self._is_training:
            ranks = next(filter(None, map(data_parallel_ranks, self._layout.models())), None)
            found.group = peer_group(ranks) if ranks else None
            if optimizer := self._layout.optimizer_of(next(self._layout.trained(), None)):
                found.optimizer = _optimizer_settings(optimizer)
        return found

    def read(self, moment: Moment) -> Environment | None:
        if self._taken and (pipeline := runtime.started()):
            taken, self._taken = self._taken, None
            self._ready, self._ready_at = self._completed(taken, pipeline), time.monotonic()
            if taken.is_training and not identity.place_in_job().get(names.LOCAL_RANK):
                _record(self._ready, pipeline)
        age_s = time.monotonic() - self._ready_at
        return (
            replace(self._ready, age_s=int(age_s)) if self._ready and age_s < _SENT_FOR_S else None
        )

    def _completed(self, found: Environment, pipeline: Pipeline) -> Environment:
        def masked(settings: dict[str, str]) -> dict[str, str]:
            """Before it is cut short, and with its name, by which a secret may be known."""
            pairs = sorted(settings.items())[:_MAX_SETTINGS]
            texts = (mask(f"{name}={value}").partition("=") for name, value in pairs)
            return {shorten(name, _MAX_VALUE): shorten(text, _MAX_VALUE) for name, _, text in texts}

        mask, place = pipeline.masker.mask_now, identity.place_in_job()
        folder, found.script = os.path.split(os.path.abspath(found.script or "-"))
        found.arguments = masked(options_in(shlex.split(pipeline.masker.command(self._arguments))))
        found.variables = masked(found.variables)
        found.files = dict(_own_files(folder, self._started_at))
        keys = (names.RANK, names.LOCAL_RANK, names.NODE_RANK)
        found.places = [place[key] for key in keys if key in place]
        return found


def _record(found: Environment, pipeline: Pipeline) -> None:
    """One event for each node. The command line is in the job's own event."""
    body = ", ".join(f"{name} {version}" for name, version in found.versions.items())
    facts = {f"{name}.version": version for name, version in found.versions.items()}
    files = {f"file.{name}": digest for name, digest in found.files.items()}
    settings = found.variables | found.optimizer | files
    facts |= {names.SETTING_PREFIX + name: value for name, value in settings.items()}
    span = pipeline.tracer.current()
    pipeline.send_event(names.WORKER_VERSIONS, time.time_ns(), INFO, body, facts, span)
