"""Applying `OTEL_TRACES_SAMPLER`, which decides which traces are exported."""

from collections.abc import Callable

from rankscope._base.settings import Settings

Sampler = Callable[[int, bool | None], bool]
"""It takes a trace id, and whether the parent span was sampled (None if there is no parent)."""


def sampler_for(settings: Settings) -> Sampler | None:
    if settings.sampler is None:
        return None
    from opentelemetry.sdk.trace.sampling import Decision, TraceIdRatioBased

    name = settings.sampler.removeprefix("parentbased_")
    follows_parent = name != settings.sampler
    stock = TraceIdRatioBased(
        {"always_on": 1.0, "always_off": 0.0}.get(name, settings.sample_ratio)
    )

    def is_sampled(trace_id: int, parent_sampled: bool | None) -> bool:
        if follows_parent and parent_sampled is not None:
            return parent_sampled
        return stock.should_sample(None, trace_id, "").decision is Decision.RECORD_AND_SAMPLE

    return is_sampled
