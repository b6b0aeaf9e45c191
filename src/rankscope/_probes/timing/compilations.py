"""The time that `torch.compile` takes, from the records that torch keeps anyway."""

import re
import sys
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from rankscope._base.interpreter.short_names import plain_name, short_path
from rankscope._model.codec import replace
from rankscope._model.parts.wastes import Recompilations, Recompiled
from rankscope._probes.probe import Moment, Probe

_MAX_FUNCTIONS, _MAX_REPORTED, _MAX_GUARD = 1024, 4, 240
_STATIC = '"automatic_dynamic_shapes": false'
# torch puts the compilation's number before a guard, and may put a comment and a stack after it.
_AROUND_GUARD = re.compile(r"^\S+/\d+(_\d+)?: |\s+# .*|\n.*", re.DOTALL)

_Function = tuple[str, str, int]
"""Its name, file and first line."""


class _Compilation(NamedTuple):
    ended: float
    """By `perf_counter`, like a step's times."""
    seconds: float
    record: Any


class CompileProbe(Probe):
    name = "compile"

    def __init__(self) -> None:
        self.total_s = self.startup_s = 0.0
        self.recompilations = 0
        self._latest: Any = None
        self._unsettled: deque[_Compilation] = deque(maxlen=_MAX_FUNCTIONS)
        self._functions: dict[_Function, Recompiled | None] = {}
        self._numbered: dict[str, _Function] = {}
        self._part: Recompilations | None = None

    def poll(self, first_step_at: float | None) -> None:
        """torch keeps its last 64 records, which is far more than it can make between two reads."""
        records = getattr(sys.modules.get("torch._dynamo.utils"), "_compilation_metrics", None)
        if not records or records[-1] is self._latest:
            return
        new = list(takewhile(lambda each: each is not self._latest, list(records)[::-1]))
        self._latest, offset = new[0], time.perf_counter() - time.time()
        for record in reversed(new):
            if getattr(record, "end_time_us", None) and record.start_time_us:  # From torch 2.6.
                ended_at = record.end_time_us / 1e6
                seconds = ended_at - record.start_time_us / 1e6
                self.total_s += seconds
                self.startup_s += seconds * (ended_at <= (first_step_at or ended_at))
                self._unsettled.append(_Compilation(ended_at + offset, seconds, record))

    def settle(self, times: Sequence[float], per_step: int, first_count: int) -> float:
        """The compile time within a group of steps, whose transitions are at these times."""
        within_s = 0.0
        while self._unsettled and self._unsettled[0].ended < times[-1]:
            ended, seconds, record = self._unsettled.popleft()
            within_s += seconds * (ended >= times[0])
            if record.is_forward is not False and not record.is_runtime:
                step = first_count + (bisect_right(times, ended) - 1) // per_step
                self._note(record, seconds, step)
        return within_s

    def _function_of(self, record: Any) -> _Function | None:
        """The record of a compilation that torch has refused has only the function's number."""
        number = str(record.compile_id).rpartition("/")[0]
        if record.co_name and (number in self._numbered or len(self._numbered) < _MAX_FUNCTIONS):
            self._numbered[number] = record.co_name, record.co_filename, record.co_firstlineno
        return self._numbered.get(number)

    def _note(self, record: Any, seconds: float, step: int) -> None:
        if not (key := self._function_of(record)):
            return
        if key not in self._functions:
            if len(self._functions) < _MAX_FUNCTIONS:
                self._functions[key] = None
            return
        place, at = (plain_name(key[0]), short_path(key[1]), key[2]), record.end_time_us / 1e6
        known = self._functions[key] or Recompiled(*place, at - seconds, step, at, -1)
        guard = _AROUND_GUARD.sub("", getattr(record, "recompile_reason", None) or "")
        self.recompilations += 1
        self._functions[key] = replace(
            known,
            last_at=at,
            last_step=step,
            times=known.times + 1,
            seconds=round(known.seconds + seconds, 3),
            steps=known.steps + (step != known.last_step),
            guard=guard[:_MAX_GUARD] or known.guard,
            is_static=known.is_static or _STATIC in (record.dynamo_config or ""),
            has_hit_limit=known.has_hit_limit or _has_hit_limit(record),
        )
        found = filter(None, self._functions.values())
        ordered = sorted(found, key=lambda each: (not each.has_hit_limit, -each.seconds))
        self._part = Recompilations(ordered[:_MAX_REPORTED])

    def forget(self) -> None:
        """A new trial's model has to be compiled anew, and that is no waste."""
        self._functions, self._part = {}, None

    def read(self, moment: Moment) -> Recompilations | None:
        return self._part


def _has_hit_limit(record: Any) -> bool:
    failure = f"{record.fail_type} {record.fail_reason}".lower()
    return bool(re.search(r"(recompile|cache).?(size.?)?limit", failure))
