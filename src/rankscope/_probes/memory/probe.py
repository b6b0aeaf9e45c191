"""Taking a census when the supervisor asks for one, in the rank or in a worker of its loader."""

import mmap
import os
import struct
import sys
from contextlib import suppress
from typing import Any

from rankscope._base import names
from rankscope._base.interpreter import patching
from rankscope._base.text import plural, seconds
from rankscope._instruments import eventlog
from rankscope._model import codec
from rankscope._model.messages import CensusRequest
from rankscope._model.parts.memory import Census
from rankscope._probes.memory.census import Look
from rankscope._probes.memory.edges import Edges
from rankscope._probes.probe import Moment, Probe

# The memory that a rank shares with its forks has the request's serial and seconds, then a result.
_REQUEST = struct.Struct("<Id")
_SHARED_BYTES = 2**14


class CensusProbe(Probe):
    name = "census"

    def __init__(self, edges: Edges) -> None:
        self._edges = edges
        self._look: Look | None = None
        self._at_steps = True
        self._result: Census | None = None
        self._told = self._served = 0
        self._shared: mmap.mmap | None = None
        self._sharing_pid = 0
        os.register_at_fork(after_in_child=self._in_child)

    def request(self, request: CensusRequest) -> None:
        self._look = self._result = None
        if self._shared:
            self._shared[:] = bytes(_SHARED_BYTES)
        if request.in_loader and self._shared:
            _REQUEST.pack_into(self._shared, 0, request.serial, request.seconds)
        elif not request.in_loader:
            self._look = Look(request.serial, request.seconds, in_loader=False)
            self._at_steps = self._edges.are_steps()
            self._edges.call_at_next(self._advance, self._at_steps)

    def _advance(self) -> None:
        look, self._look = self._look, None  # One that raises is not tried again.
        if look and not (result := look.advance()):
            self._look = self._look or look
            self._edges.call_at_next(self._advance, self._at_steps)
        elif look:
            self._result = result

    def read(self, moment: Moment) -> Census | None:
        if self._sharing_pid != os.getpid():
            self._shared, self._sharing_pid = mmap.mmap(-1, _SHARED_BYTES), os.getpid()
        if self._shared and self._shared[_REQUEST.size] and (result := self._loaders_result()):
            self._result, self._shared[:] = result, bytes(_SHARED_BYTES)
        if (result := self._result) and result.serial != self._told:
            self._told = result.serial
            where = "a loader worker" if result.in_loader else "the rank"
            body = f"looked for what grows in {where} over {plural(result.steps, 'step')}, "
            body += f"which paused it for {seconds(result.paused_s)}"
            eventlog.emit(names.WORKER_CENSUS, {}, codec.to_plain(result), body=body)
        return result

    def _loaders_result(self) -> Census | None:
        with suppress(ValueError, codec.Invalid):  # It is being written.
            return codec.from_json(Census, (self._shared or b"")[_REQUEST.size :].rstrip(b"\0"))
        return None

    # In a forked worker of a loader

    def _in_child(self) -> None:
        self._look = self._result = None
        fetchers = sys.modules.get("torch.utils.data._utils.fetch")
        for name in ("_MapDatasetFetcher", "_IterableDatasetFetcher"):
            if self._shared and (fetcher := getattr(fetchers, name, None)):
                patching.observe(fetcher, "fetch", before=self._before_fetch)

    def _before_fetch(self, *args: Any, **kwargs: Any) -> None:
        if not self._shared:
            return
        serial, duration = _REQUEST.unpack_from(self._shared)
        if not serial:
            self._look = None
            return
        worker = sys.modules["torch"].utils.data.get_worker_info()
        if serial != self._served and worker and worker.id == 0:
            self._served, self._look = serial, Look(serial, duration, in_loader=True)
        look, self._look = self._look, None
        if look and not (result := look.advance()):
            self._look = look
        elif look and len(text := codec.to_json(result).encode()) < _SHARED_BYTES - _REQUEST.size:
            self._shared[_REQUEST.size : _REQUEST.size + len(text)] = text
