"""Exporting the hottest lines as gauges, and the whole profile as an event."""

import time

from rankscope._base import names
from rankscope._base.records import DEBUG, Attributes
from rankscope._base.system.threads import Pacer
from rankscope._base.text import plural
from rankscope._model import codec
from rankscope._model.parts.hotspots import CodeLine, Hotspots
from rankscope._probes.hotspots.totals import StackTotals
from rankscope._telemetry.pipeline import Pipeline

# A series lasts as long as its process, so only a function that is clearly hot gets one.
_MAX_SERIES, _LEAST_SHARE, _LEAST_SAMPLES = 32, 0.1, 32
# Each profile holds all that came before, so the time between two doubles, up to an hour.
_FIRST_PROFILE_S, _LONGEST_GAP_S = 8.0, 3600.0


class HotspotExport:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._series: dict[object, Attributes] = {}
        self._shares: dict[object, float] = {}
        self._gap_s, self._due = _FIRST_PROFILE_S, time.monotonic() + _FIRST_PROFILE_S
        self._samples_sent = 0

    def shares(self, recent: Hotspots) -> None:
        """A series keeps the line at which it was first seen, though the costliest may change."""
        if recent.samples < _LEAST_SAMPLES:
            return
        shares: dict[object, float] = dict.fromkeys(self._series, 0.0)
        for spot in recent.top:
            key = spot.identity, spot.phase
            if key not in shares and spot.share >= _LEAST_SHARE and len(shares) < _MAX_SERIES:
                place = {names.CODE_FUNCTION: spot.name, names.CODE_FILE: spot.file}
                labels = place | {names.CODE_LINE: spot.line, names.PHASE: spot.phase}
                self._series[key] = self._pipeline.cleaner.attributes(labels)
            if key in self._series:
                shares[key] = round(spot.share, 2)
        for each, share in shares.items():
            if share != self._shares.get(each):
                labels = self._series[each]
                self._pipeline.registry.record(names.HOTSPOT_SHARE, "gauge", share, labels)
        self._shares = shares

    def profile(self, totals: StackTotals, is_last: bool) -> None:
        if totals.samples == self._samples_sent or not (is_last or time.monotonic() >= self._due):
            return
        self._samples_sent, self._gap_s = totals.samples, min(2 * self._gap_s, _LONGEST_GAP_S)
        self._due = time.monotonic() + self._gap_s
        pipeline, yield_gil = self._pipeline, Pacer()
        yield_gil.hurried = is_last

        def clean(frame: CodeLine) -> CodeLine:
            yield_gil()
            text = pipeline.cleaner.text
            return CodeLine(text(frame.function), text(frame.file), frame.line)

        facts: Attributes = {names.STACKS: codec.to_json(totals.profile(clean))}
        body = f"a profile of {plural(totals.samples, 'sample')}"
        span = pipeline.tracer.current()
        pipeline.send_event(names.WORKER_STACKS, time.time_ns(), DEBUG, body, facts, span)
