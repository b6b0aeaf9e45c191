"""Sends and receives, counted for each peer. gloo's flight recorder does not see them."""

from collections import Counter, deque
from collections.abc import Callable
from types import ModuleType
from typing import Any
from weakref import WeakSet

from rankscope._base.interpreter import dynamo, patching
from rankscope._instruments import prof
from rankscope._model.parts import Part
from rankscope._model.parts.collectives import (
    Transfer,
    TransferCount,
    Transfers,
    TransferTensor,
    TransferTensors,
)
from rankscope._probes.probe import Moment, Probe

_FEATURE = "verdicts on sends and receives"
_MAX_PEERS = 64
_MAX_TENSORS, _MAX_SENT_EARLY = 16, 64

_Operation = tuple[str, str, int]
"""`send` or `recv`, the group's name, and the peer's rank in the group."""


class TransfersProbe(Probe):
    name, counts = "p2p", "training"

    def __init__(self, steps_done: Callable[[], int]) -> None:
        self._steps_done = steps_done
        self._total = self._step = 0
        self._counts: Counter[_Operation] = Counter()
        self._last: deque[tuple[_Operation, Any]] = deque(maxlen=4)
        self._successions: set[tuple[_Operation | None, _Operation]] = set()
        self._usual = False
        self.on_tensor: Callable[[str, int, Any], None] = lambda kind, peer, tensor: None
        self.upstream: int | None = None
        """In a pipeline, the stage before: the peer for which it waits first in a step."""
        self._ranks: dict[str, list[int]] = {}
        self._known: WeakSet[Any] = WeakSet()
        patching.when_imported("torch.distributed.distributed_c10d", self._hook)

    def _hook(self, c10d: ModuleType) -> None:
        self._c10d = c10d
        for name in ("send", "recv", "recv_anysource"):
            if original := patching.find(c10d.ProcessGroup, name, _FEATURE):
                setattr(c10d.ProcessGroup, name, self._counted(name, original))

    def _counted(self, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        # A plain function, which `torch.compile` can trace through and wrapt's wrapper it cannot.
        def counted(group: Any, *args: Any, **kwargs: Any) -> Any:
            if not prof.compiling() and len(args) > 1:
                peer = -1 if name == "recv_anysource" else args[1]
                dynamo.eagerly(self._note, name[:4], group, peer, args[0])
            try:
                return original(group, *args, **kwargs)
            except BaseException as error:
                patching.set_traceback(error, error.__traceback__ and error.__traceback__.tb_next)
                raise

        return dynamo.never_compiled(patching.as_pybind_method(counted, original))

    def _note(self, kind: str, group: Any, peer: int, tensors: Any) -> None:
        name = self._c10d._world.pg_names.get(group)
        if name is None:
            return
        if group not in self._known:
            self._add_group(group, name)
        if (step := self._steps_done()) != self._step:
            self._step = step
            self.upstream = self._global(name, peer) if kind == "recv" else None
        operation = (kind, name, peer)
        succession = (self._last[-1][0] if self._last else None, operation)
        self._usual = succession in self._successions
        if not self._usual and len(self._successions) < 4_096:
            self._successions.add(succession)
        self._counts[operation] += 1
        self._last.append((operation, tensors[0].shape))
        self._total += 1
        self.on_tensor(kind, self._global(name, peer), tensors[0])

    def _add_group(self, group: Any, name: str) -> None:
        """It may have the name of a group that was destroyed, whose counts then mean nothing."""
        self._known.add(group)
        self._counts = Counter({key: n for key, n in self._counts.items() if key[1] != name})
        self._last = deque((each for each in self._last if each[0][1] != name), self._last.maxlen)
        self._ranks[name] = self._c10d.get_process_group_ranks(group)

    def progress(self) -> int:
        return self._total

    def _global(self, name: str, peer: int) -> int:
        return self._ranks[name][peer] if peer >= 0 else -1

    def read(self, moment: Moment) -> Transfers | None:
        if not (self._last and (moment.idle_s or moment.in_detail)):
            return None
        counts, last = Counter(dict(self._counts)), list(self._last)
        latest_first = [operation for operation, _ in reversed(last)] + list(counts)
        peers = list(dict.fromkeys(operation[1:] for operation in latest_first))[:_MAX_PEERS]
        return Transfers(
            [
                TransferCount(n, self._global(n, p), counts["send", n, p], counts["recv", n, p])
                for n, p in peers
            ],
            [Transfer(kind, self._global(n, p), list(shape)) for (kind, n, p), shape in last],
            self._usual,
        )


class TransferTensorsProbe(Probe):
    """gloo aborts a rank that is sent more than it expects, so each new kind is reported first."""

    name = "p2p tensors"

    def __init__(self, transfers: TransfersProbe, send_now: Callable[[Part], None]) -> None:
        transfers.on_tensor, self._send_now = self._note, send_now
        self._seen: dict[object, TransferTensor] = {}
        self._sent_early = 0

    def _note(self, kind: str, peer: int, tensor: Any) -> None:
        if (key := (kind, peer, tensor.shape, tensor.dtype)) in self._seen:
            return
        dtype, size = (
            str(tensor.dtype).removeprefix("torch."),
            tensor.numel() * tensor.element_size(),
        )
        new = TransferTensor(kind, peer, tuple(map(int, tensor.shape)), dtype, int(size))
        self._seen = dict([*self._seen.items(), (key, new)][-_MAX_TENSORS:])
        if self._sent_early < _MAX_SENT_EARLY:
            self._sent_early += 1
            self._send_now(TransferTensors(list(self._seen.values())))

    def read(self, moment: Moment) -> TransferTensors | None:
        return TransferTensors(list(self._seen.values())) if self._seen else None
