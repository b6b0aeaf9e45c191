"""The same calls on installed torch and on rankscope, and the two other event dialects."""

import dataclasses
import inspect
import io
import logging
from types import SimpleNamespace
from unittest import mock

import pytest

import rankscope
from rankscope.compat import tensorplay, torchelastic
from support import python, until

OURS = SimpleNamespace(events=rankscope.events, metrics=rankscope.metrics, tail=rankscope.tail_log)


@pytest.fixture
def theirs(monkeypatch):
    from torch.distributed.elastic import events, metrics
    from torch.distributed.elastic.multiprocessing import tail_log

    monkeypatch.setattr(metrics.api, "_metrics_map", {})
    monkeypatch.setattr(metrics.api, "_default_metrics_handler", metrics.NullMetricHandler())
    metrics.MetricStream = metrics.api.MetricStream
    return SimpleNamespace(events=events, metrics=metrics, tail=tail_log)


def test_every_public_name_of_torch_is_here_with_its_parameters(theirs):
    exported = {
        "events": [*theirs.events.api.__all__, "record", "construct_and_record_rdzv_event"],
        "metrics": [*theirs.metrics.api.__all__, "initialize_metrics"],
        "tail": theirs.tail.__all__,
    }
    for module, names in exported.items():
        for name in names:
            original, ours = (getattr(getattr(side, module), name) for side in (theirs, OURS))
            wanted = list(inspect.signature(original).parameters)
            assert list(inspect.signature(ours).parameters)[: len(wanted)] == wanted, name


def test_events_serialize_byte_for_byte_and_read_each_other(theirs):
    def build(events):
        metadata = {"s": "é\n", "i": 1, "f": 0.5, "b": True, "n": None}
        return [
            events.Event("e", events.EventSource.AGENT),
            events.Event("e", events.EventSource.WORKER, 12, metadata),
            events.RdzvEvent("n", "run", "m", "host", 7, events.NodeState.FAILED, rank=1),
        ]

    for original, ours in zip(build(theirs.events), build(OURS.events), strict=True):
        assert str(ours) == ours.serialize() == original.serialize()
        assert dataclasses.asdict(ours) == dataclasses.asdict(original)
        assert type(ours).deserialize(original.serialize()) == ours
        assert type(ours).deserialize(ours) is ours


def test_construct_and_record_builds_the_same_event(theirs):
    def construct(events, handler):
        with (
            mock.patch.object(events, "get_logging_handler", return_value=handler),
            mock.patch.object(events, "record_rdzv_event") as recorded,
        ):
            try:
                raise ValueError("lost")
            except ValueError:
                state = events.NodeState.FAILED
                events.construct_and_record_rdzv_event("run", "m", state, hostname="h", rank=2)
        return [call.args[0].serialize() for call in recorded.call_args_list]

    [built] = construct(OURS.events, logging.StreamHandler())
    assert [built] == construct(theirs.events, logging.StreamHandler())
    assert "test_dialects.py:construct" in built and "ValueError: lost" in built
    assert construct(OURS.events, logging.NullHandler()) == []


def test_a_patched_logging_handler_gets_the_serialized_event():
    handler = logging.StreamHandler(stream := io.StringIO())
    event = rankscope.Event("e", rankscope.EventSource.AGENT)
    with mock.patch.object(OURS.events, "get_logging_handler", return_value=handler):
        logger = OURS.events._get_or_create_logger("mine")
        assert (logger.handlers, logger.propagate) == ([handler], False)
        assert OURS.events._get_or_create_logger("mine") is logger
        rankscope.record(event, "mine")
    assert stream.getvalue() == f"{event}\n"


def plain_function():
    pass


def test_a_metric_handler_receives_what_torch_would_give_it(theirs, captured):
    def received_through(metrics):
        seen = []

        class Keep(metrics.MetricHandler):
            def emit(self, data):
                seen.append(
                    (
                        data.group_name,
                        data.name,
                        type(data.value) if ".ms" in data.name else data.value,
                    )
                )

        class Model:
            @metrics.prof(group="g")
            def fail(self):
                raise KeyError

        metrics.configure(Keep())
        metrics.configure(metrics.NullMetricHandler(), group="quiet")
        metrics.prof(plain_function)()
        with pytest.raises(KeyError):
            Model().fail()
        metrics.put_metric("a", 1)
        metrics.put_metric("hidden", 1, "quiet")
        metrics.getStream("s").add_value("b", 2)
        with pytest.warns(FutureWarning):
            metrics.publish_metric("p", "c", 3)
        with pytest.warns(FutureWarning):
            metrics.profile("old")(plain_function)()
        return seen

    seen = received_through(OURS.metrics)
    assert seen == received_through(theirs.metrics)
    assert len(seen) == 9
    assert captured.metrics == []


def test_the_console_metric_handlers_print_alike(theirs, capsys):
    for metrics in (theirs.metrics, OURS.metrics):
        metrics.ConsoleMetricHandler().emit(metrics.MetricData(1.5, "g", "n", 2))
    assert capsys.readouterr().out == "[1.5][g]: n=2\n" * 2


def test_tail_log_writes_the_same_text(theirs, tmp_path):
    files = {index: str(tmp_path / f"{index}.log") for index in range(3)}
    for index in (0, 1):
        (tmp_path / f"{index}.log").write_text(f"keep {index}\nskip\nkeep é\n")

    def text_from(module):
        dst = io.StringIO()
        tail = module.TailLog("w", files, dst, {1: "one>"}, 0.01, lambda line: "keep" in line)
        assert tail.start() is tail and not tail.stopped()
        until(lambda: dst.getvalue().count("\n") == 4)
        tail.stop()
        assert tail.stopped()
        return sorted(dst.getvalue().splitlines())

    assert text_from(OURS.tail) == text_from(theirs.tail)


def test_an_event_is_a_log_record_and_a_span_event(theirs, captured):
    events = theirs.events
    rankscope.record(events.Event("alone", events.EventSource.AGENT, metadata={"state": "FAILED"}))
    rankscope.record(events.Event("discarded", events.EventSource.AGENT), "null")
    with rankscope.span("block"):
        OURS.events.construct_and_record_rdzv_event(
            "run", "joined", OURS.events.NodeState.INIT, "n"
        )
    alone, joined = captured.events
    own_span, block = captured.spans
    assert (alone.severity, alone.span_id) == ("ERROR", own_span.span_id)
    assert alone.attributes == {"state": "FAILED", "event.source": "AGENT", "event.name": "alone"}
    assert (own_span.name, own_span.events, own_span.start_ns) == (
        "alone",
        ["alone"],
        own_span.end_ns,
    )
    assert (joined.body, joined.span_id) == ("joined", block.span_id)
    assert {"job.run_id": "run", "rdzv.node_state": "INIT"}.items() <= joined.attributes.items()
    assert block.events == ["test_dialects.py:n"]


def test_the_logging_handler_leads_to_the_destination(captured):
    logger = OURS.events._get_or_create_logger("console")
    logger.info(rankscope.Event("serialized", rankscope.EventSource.AGENT).serialize())
    logger.error("plain")
    found = [(log.event_name, log.body, log.severity) for log in captured.logs]
    assert found == [("serialized", "serialized", "INFO"), ("", "plain", "ERROR")]


def test_instrument_torch_exports_what_goes_through_torch_and_leaves_its_handlers(collector):
    result = python(
        """
        from torch.distributed.elastic import metrics
        from torch.distributed.elastic.events import *
        from torch.distributed.elastic.events import construct_and_record_rdzv_event, record

        rankscope.instrument_torch()
        rankscope.instrument_torch()
        metrics.configure(metrics.ConsoleMetricHandler())
        record(Event("to_null", EventSource.WORKER, metadata={"step": 3}))
        construct_and_record_rdzv_event("run", "joined", NodeState.RUNNING, "join", "host")
        metrics.prof(abs)(1)
        """,
        LOGLEVEL="ERROR",
        **collector.env,
    )
    assert [(log.name, log.body) for log in collector.logs] == [
        ("to_null", "to_null"),
        ("<string>:join", "joined"),
    ]
    assert collector.logs[0].attributes["step"] == 3
    assert collector.total("builtins.abs.success") == 1
    assert collector.latest("builtins.abs.duration.ms")[0].kind == "exponential_histogram"
    assert "builtins.abs.success=1" in result.stdout


def test_torchelastic_dialect(captured, monkeypatch, capsys):
    monkeypatch.setattr(torchelastic, "_handlers", {})
    torchelastic.configure(torchelastic.ConsoleEventHandler(), "loud")
    torchelastic.record_event(event := torchelastic.Event("shown", "loud", timestamp=5))
    torchelastic.record("exported", metadata={"a": 1})
    torchelastic.configure(torchelastic.NullEventHandler())
    torchelastic.record("discarded")
    assert (capsys.readouterr().out, event.metadata) == ("[5] loud:shown\n", {})
    [log] = captured.events
    assert log.attributes == {"a": 1, "event.type": "torchelastic", "event.name": "exported"}


def test_tensorplay_dialect(captured, monkeypatch):
    monkeypatch.setattr(tensorplay, "_handlers", {})
    source, unhealthy = tensorplay.EventSource.RDZV, tensorplay.NodeState.UNHEALTHY
    tensorplay.record(tensorplay.Event(source, "old", {"a": 1}, 1_700_000_000_000))
    tensorplay.record(tensorplay.Event(name="new", source=source, timestamp=0))
    tensorplay.record(tensorplay.Event(source, "discarded"), "unheard of")
    tensorplay.construct_and_record_rdzv_event(unhealthy, "run", "slow", rank=3)
    tensorplay.register_event_handler("rdzv_logger", handler := mock.Mock())
    tensorplay.construct_and_record_rdzv_event(unhealthy, "run", "handled")
    old, new, rendezvous = captured.events
    assert (old.event_name, old.time_ns, new.event_name) == ("old", 17 * 10**17, "new")
    assert (rendezvous.body, rendezvous.severity) == ("slow", "WARN")
    assert {"rdzv.rank": 3, "rdzv.rendezvous_id": "run"}.items() <= rendezvous.attributes.items()
    assert tensorplay.get_logging_handler("rdzv_logger") is handler
    assert handler.record.call_args.args[0].message == "handled"
