"""The things that `overhead.py` compares. Each runs in a process of its own, started from here.

A subject sets itself up and returns the work to measure, which includes delivering its data.
"""

import itertools
import logging
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

Work = Callable[[int], None]
SUBJECTS: dict[str, Callable[[], Work]] = {}
STEPS = itertools.count()
LINE = "2026-01-01 10:00:00,123 INFO train: epoch 3 step {:>8} loss 0.2513 lr 3.0e-04 throughput 1234.5 samples/s\n"
# Words that masking must look at twice, and a path that is as long as a token.
WORDY_LINE = (
    "2026-01-01 10:00:00,123 INFO iteration {0:>8} | consumed tokens: {0}096 | tokens/s: 1234.5 | "
    "key: layers.{0}.attn | lm loss: 2.5E+00 | saved /data/checkpoints/run7/step_{0}\n"
)


def subject(name: str) -> Callable:
    return lambda setup: SUBJECTS.setdefault(name, setup)


def nothing(x: object) -> object:
    return x


def calling(function: Callable, finish: Callable[[], object] = bool) -> Work:
    def work(count: int) -> None:
        for _ in range(count):
            function(1)
        finish()

    return work


def metadata() -> dict:
    return {"step": (step := next(STEPS)), "loss": 1 / (step + 1), "phase": "train"}


def deliver() -> None:
    import rankscope

    assert rankscope.flush(300)


@subject("floor")
def _() -> Work:
    def wrapper(*args: object, **kwargs: object) -> object:
        start = time.perf_counter()
        result = nothing(*args, **kwargs)
        time.perf_counter() - start
        return result

    return calling(wrapper)


@subject("torch prof")
def _() -> Work:
    from torch.distributed.elastic.metrics import prof

    return calling(prof(nothing))


@subject("rankscope prof")
def _() -> Work:
    import torch.compiler  # noqa: F401 - As in any job, and as for torch's own `prof`.

    from rankscope import prof

    return calling(prof(nothing), deliver)


@subject("rankscope prof, many functions")
def _() -> Work:
    from rankscope import prof

    functions = [prof(nothing, name=f"f{n}") for n in range(int(os.environ["FUNCTIONS"]))]

    def work(count: int) -> None:
        for _ in range(max(count // len(functions), 1)):
            for function in functions:
                function(1)
        deliver()

    return work


@subject("prometheus_client")
def _() -> Work:
    from prometheus_client import Histogram

    return calling(Histogram("duration", "").time()(nothing))


@subject("SDK counter and histogram")
def _() -> Work:
    from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

    provider = MeterProvider([PeriodicExportingMetricReader(OTLPMetricExporter())])
    meter, labels = provider.get_meter("bench"), {"function": "nothing", "group": "bench"}
    calls, duration = meter.create_counter("calls"), meter.create_histogram("duration")

    def wrapper(x: object) -> None:
        start = time.perf_counter()
        nothing(x)
        duration.record(time.perf_counter() - start, labels)
        calls.add(1, labels)

    return calling(wrapper, provider.force_flush)


@subject("Logfire span")
def _() -> Work:
    import logfire

    logfire.configure(send_to_logfire=False, console=False, inspect_arguments=False)
    return calling(logfire.instrument(extract_args=False)(nothing), logfire.force_flush)


def putting(
    put_metric: Callable, finish: Callable[[], object] = bool, value: object = 0.25
) -> Work:
    def work(count: int) -> None:
        for _ in range(count):
            put_metric("loss", value)
        finish()

    return work


@subject("torch put_metric")
def _() -> Work:
    from torch.distributed.elastic.metrics import put_metric

    return putting(put_metric)


@subject("rankscope put_metric")
def _() -> Work:
    from rankscope import put_metric

    return putting(put_metric, deliver)


@subject("rankscope put_metric, tensor")
def _() -> Work:
    import torch

    from rankscope import put_metric

    loss = torch.full((4,), 0.25, requires_grad=True).mean()
    return putting(put_metric, deliver, loss)


@subject("torch record")
def _() -> Work:
    from torch.distributed.elastic import events

    handler = events.get_logging_handler("console")
    assert isinstance(handler, logging.StreamHandler)
    handler.setStream(open(os.devnull, "w"))  # noqa: SIM115
    source = events.EventSource.WORKER
    return calling(lambda _: events.record(events.Event("e", source, 0, metadata()), "console"))


@subject("rankscope record")
def _() -> Work:
    from rankscope import Event, EventSource, record

    return calling(lambda _: record(Event("e", EventSource.WORKER, 0, metadata())), deliver)


def tailing(tail_log: Callable, dst: object, finish: Callable[[], object]) -> Work:
    """The files are written beforehand, by `overhead.py`."""

    def work(count: int) -> None:
        paths = sorted(Path(os.environ["LOGS"]).iterdir()) if count > 1 else []
        tail = tail_log("t", dict(enumerate(map(str, paths))), dst).start()
        tail.stop()
        finish()

    return work


@subject("torch TailLog")
def _() -> Work:
    from torch.distributed.elastic.multiprocessing.tail_log import TailLog

    return tailing(TailLog, open(os.devnull, "w"), bool)


@subject("rankscope TailLog")
def _() -> Work:
    from rankscope import TailLog, configure

    configure()
    return tailing(TailLog, open(os.devnull, "w"), deliver)


@subject("SDK Logger.emit")
def _() -> Work:
    from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter
    from opentelemetry.sdk.logs import LoggerProvider
    from opentelemetry.sdk.logs.export import BatchLogRecordProcessor

    provider = LoggerProvider()
    provider.add_log_record_processor(
        BatchLogRecordProcessor(OTLPLogExporter(), max_queue_size=10**6)
    )
    logger = provider.get_logger("bench")
    labels = {"job.local_rank": 0, "log.file.path": os.environ["LOGS"] + "/0.log"}

    def work(count: int) -> None:
        for number in range(count if count > 1 else 0):
            logger.emit(body=LINE.format(number), attributes=labels)
        provider.force_flush()

    return work


def main(name: str, count: int) -> None:
    """Prints the CPU seconds of all threads for each unit of work."""
    work = SUBJECTS[name]()
    work(1)
    start = time.process_time()
    work(count)
    print((time.process_time() - start) / count)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
