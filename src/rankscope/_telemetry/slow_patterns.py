"""Applying the user's secret patterns in the background, when they are too slow for the job."""

from collections.abc import Callable, Sequence
from typing import Any

from rankscope._base.masking.masker import PATIENT_S, Masker
from rankscope._base.records import Lines, Log, Signal, Span
from rankscope._export.queued import Queued


def mask_log(masker: Masker, item: Log | Lines, limit_s: float) -> Log | Lines:
    def mask(value: Any) -> Any:
        return masker.apply_patterns(value, limit_s)

    if isinstance(item, Lines):
        return item._replace(bodies=mask([*item.bodies]), attributes=mask(item.attributes))
    return item._replace(
        body=mask(item.body), attributes=mask(item.attributes), event_name=mask(item.event_name)
    )


class MaskingQueue(Queued):
    def __init__(
        self,
        masker: Masker,
        send_log: Callable[[Log | Lines], None],
        send_spans: Callable[[Sequence[Span]], None],
    ) -> None:
        self._masker, self._send_log, self._send_spans = masker, send_log, send_spans
        super().__init__("masking", ("logs", "traces"))

    def deliver(self, signal: Signal, batch: list[Any]) -> None:
        # Items are removed one by one, so that at exit only the unsent ones count as dropped.
        while batch:
            if signal == "logs":
                self._send_log(mask_log(self._masker, batch[0], PATIENT_S))
            else:
                self._send_spans([self._mask_span(batch[0])])
            del batch[0]
            self.queues[signal].progress += 1

    def _mask_span(self, span: Span) -> Span:
        def mask(value: Any) -> Any:
            return self._masker.apply_patterns(value, PATIENT_S)

        return span._replace(
            name=span.name if span.lifecycle else mask(span.name),
            attributes=mask(span.attributes),
            events=[
                e._replace(name=mask(e.name), attributes=mask(e.attributes)) for e in span.events
            ],
            error=mask(span.error),
        )
