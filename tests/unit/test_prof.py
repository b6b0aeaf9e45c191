import asyncio
import functools
import inspect
import random
import sys
import threading
import time
import types
import weakref

import pytest
from opentelemetry import trace

import rankscope
from rankscope import metrics, prof, span
from rankscope._base.histogram import Histogram
from rankscope._instruments import sites
from rankscope._telemetry.sorting import ascending
from rankscope.testing import capture
from support import python


def calls(captured, name, outcome="success"):
    wanted = {"prof.function": name, "prof.outcome": outcome}.items()
    series = [m for m in captured.metrics if m.name == "rankscope.prof.calls"]
    return sum(m.value for m in series if wanted <= m.attributes.items())


def seconds(captured, name):
    return captured.metric("rankscope.prof.duration", {"prof.function": name}).value


def past_first_calls(function):
    for _ in range(sites.FIRST_CALLS):
        function()


@prof
def top_level(a: int, b: int = 2) -> int:
    """Adds."""
    return a + b


def test_a_call_is_counted_timed_and_traced(captured):
    assert top_level(1, b=3) == 4
    counter = captured.metric("rankscope.prof.calls")
    assert counter.attributes == {
        "prof.function": "test_prof.top_level",
        "metric.group": "torchelastic",
        "prof.outcome": "success",
    }
    duration = captured.metric("rankscope.prof.duration")
    assert (counter.value, duration.count, duration.unit) == (1, 1, "s")
    assert [span.name for span in captured.spans] == ["test_prof.top_level"]


@pytest.mark.parametrize("size", [1, 255, 256, 2048])
def test_durations_fall_into_the_same_buckets_with_and_without_numpy(size, monkeypatch):
    import numpy  # noqa: F401

    draw = random.Random(size).lognormvariate
    durations = [0.0, *(draw(-9, 2) for _ in range(size - 1))]
    with_numpy, without = Histogram(), Histogram()
    with_numpy.add(ascending(durations))
    monkeypatch.setitem(sys.modules, "numpy", None)
    without.add(ascending(durations))
    assert with_numpy.read() == without.read() and without.count == size


def test_the_wrapper_looks_like_the_function():
    assert (top_level.__name__, top_level.__doc__) == ("top_level", "Adds.")
    assert str(inspect.signature(top_level)) == "(a: int, b: int = 2) -> int"


def test_methods_of_every_kind(captured):
    class Model:
        @prof(name="method")
        def method(self):
            return self

        @prof(name="class")
        @classmethod
        def above_class(cls):
            return cls

        @classmethod
        @prof(name="class")
        def below_class(cls):
            return cls

        @prof(name="static")
        @staticmethod
        def static(x):
            return x

        @prof(name="property")
        @property
        def size(self):
            return 7

        @prof(name="cached")
        @functools.cached_property
        def cached(self):
            return 8

    model = Model()
    assert model.method() is model
    assert model.above_class() is Model.below_class() is Model
    assert (model.static(1), model.size, model.cached, model.cached) == (1, 7, 8, 8)
    counts = [calls(captured, name) for name in ("method", "class", "static", "property", "cached")]
    assert counts == [1, 2, 1, 1, 1]


def test_callables_that_are_not_functions(captured):
    cached = prof(functools.lru_cache(abs), name="cached")
    assert (prof(functools.partial(divmod, 7))(2), cached(-1), cached(-1)) == ((3, 1), 1, 1)
    assert cached.cache_info().hits == 1
    assert calls(captured, "builtins.divmod") == 1


def test_set_up_mistakes_raise():
    with pytest.raises(TypeError, match="name="):
        prof("load")
    with pytest.raises(ValueError, match="True and False"):
        prof(span="always")


def test_lazy_functions_that_work_and_then_raise_are_failures_with_their_real_duration(captured):
    @prof(name="coroutine")
    async def coroutine():
        await asyncio.sleep(0.03)
        raise KeyError

    @prof(name="generator")
    def generator():
        yield time.sleep(0.03)
        raise KeyError

    @prof(name="async generator")
    async def async_generator():
        yield await asyncio.sleep(0.03)
        raise KeyError

    async def consume():
        return [item async for item in async_generator()]

    assert inspect.iscoroutinefunction(coroutine)
    assert inspect.isgeneratorfunction(generator)
    assert inspect.isasyncgenfunction(async_generator)
    for use in (
        lambda: asyncio.run(coroutine()),
        lambda: [*generator()],
        lambda: asyncio.run(consume()),
    ):
        with pytest.raises(KeyError):
            use()
    for name in ("coroutine", "generator", "async generator"):
        assert (calls(captured, name), calls(captured, name, "failure")) == (0, 1)
        assert seconds(captured, name) >= 0.029


def test_the_generator_protocol_is_forwarded(captured):
    seen = []

    @prof(name="g")
    def generator():
        try:
            seen.append((yield 1))
            yield 2
        except KeyError:
            yield "caught"
        finally:
            seen.append("closed")
        return "result"

    running = generator()
    assert (next(running), running.send("sent"), running.throw(KeyError())) == (1, 2, "caught")
    with pytest.raises(StopIteration) as stop:
        next(running)
    assert stop.value.value == "result"
    early = generator()
    next(early)
    early.close()
    assert seen == ["sent", "closed", "closed"]
    assert (calls(captured, "g"), calls(captured, "g", "failure")) == (2, 0)


def test_the_async_generator_protocol_is_forwarded_even_at_loop_shutdown(captured, caplog):
    seen, kept = [], []

    @prof(name="g")
    async def generator():
        try:
            seen.append((yield 1))
            yield 2
        except KeyError:
            yield "caught"
        finally:
            await asyncio.sleep(0)
            seen.append("closed")

    async def main():
        kept.append(running := generator())
        return await anext(running), await running.asend("sent"), await running.athrow(KeyError())

    assert asyncio.run(main()) == (1, 2, "caught")
    assert seen == ["sent", "closed"]
    assert calls(captured, "g") == 1
    assert not caplog.records


def test_a_generator_keeps_neither_its_items_nor_its_span_while_suspended(captured):
    class Batch:
        pass

    @prof
    def batches():
        while True:
            yield Batch()

    running = batches()
    reference = weakref.ref(next(running))
    assert reference() is None
    assert not trace.get_current_span().is_recording()


def test_a_generator_based_coroutine_stays_awaitable(captured):
    @prof
    @types.coroutine
    def legacy():
        yield
        return 3

    async def main():
        return await legacy()

    assert asyncio.run(main()) == 3


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (KeyboardInterrupt(), "failure"),
        (SystemExit(3), "failure"),
        (asyncio.CancelledError(), "failure"),
        (SystemExit(0), "success"),
        (SystemExit(), "success"),
    ],
)
def test_every_way_out_is_counted(captured, error, outcome):
    @prof(name="f")
    def leave():
        raise error

    for _ in range(20):
        with pytest.raises(type(error)) as caught:
            leave()
        assert caught.value is error
    counter = captured.metric("rankscope.prof.calls")
    assert (counter.value, counter.attributes["prof.outcome"]) == (20, outcome)
    expected_type = type(error).__name__ if outcome == "failure" else None
    assert counter.attributes.get("error.type") == expected_type


def test_eight_threads_make_a_million_calls_and_exactly_a_million_are_exported(collector):
    rankscope.configure(endpoint=collector.url)
    work = prof(lambda: None, name="work")
    threads = [threading.Thread(target=lambda: [work() for _ in range(125_000)]) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert rankscope.flush(60)
    assert collector.calls("work") == collector.total("rankscope.prof.duration") == 1_000_000
    assert 5 <= len(collector.spans) < 60


def test_a_sampled_call_shows_its_nested_calls_up_to_a_limit(captured):
    inner = prof(lambda: None, name="inner")
    past_first_calls(inner)
    prof(lambda: [inner() for _ in range(10_000)], name="outer")()
    [outer] = [span for span in captured.spans if span.name == "outer"]
    nested = [s for s in captured.spans if s.attributes["rankscope.sampled_as"] == "nested"]
    assert len(nested) == sites.NESTED_SPANS
    assert {(span.trace_id, span.parent_id) for span in nested} == {(outer.trace_id, outer.span_id)}


def test_concurrent_tasks_keep_their_own_parents(captured):
    @prof(name="leaf", span=True)
    async def leaf():
        await asyncio.sleep(0)

    async def branch(name):
        with span(name):
            await leaf()

    async def main():
        await asyncio.gather(branch("a"), branch("b"))

    asyncio.run(main())
    names = {span.span_id: span.name for span in captured.spans}
    assert sorted(names[s.parent_id] for s in captured.spans if s.name == "leaf") == ["a", "b"]


def test_failures_get_spans_long_after_the_first_calls_but_not_without_end(captured):
    divide = prof(lambda by=1: 1 / by, name="divide")
    past_first_calls(divide)
    for _ in range(100):
        with pytest.raises(ZeroDivisionError):
            divide(0)
    failed = [s for s in captured.spans if s.attributes["rankscope.sampled_as"] == "failure"]
    assert len(failed) == sites.BURST
    assert failed[0].error == "ZeroDivisionError: division by zero"


def test_a_slow_call_gets_a_span_and_an_exemplar_that_leads_to_it(collector):
    rankscope.configure(endpoint=collector.url)
    wait = prof(time.sleep, name="wait")
    for _ in range(200):
        wait(0)
    wait(0.5)
    assert rankscope.flush(60)
    [point] = collector.latest("rankscope.prof.duration")
    exemplar = max(point.raw.exemplars, key=lambda exemplar: exemplar.as_double)
    [slow] = [span for span in collector.spans if span.span_id == exemplar.span_id.hex()]
    assert slow.trace_id == exemplar.trace_id.hex()
    assert slow.attributes["rankscope.sampled_as"] == "slow"
    assert slow.raw.end_time_unix_nano - slow.raw.start_time_unix_nano >= 0.5e9


def test_the_span_argument_overrides_sampling(captured):
    always, never = prof(abs, name="always", span=True), prof(abs, name="never", span=False)
    with span("block", step=3, name="x"):
        for _ in range(300):
            always(never(1))
    names = [span.name for span in captured.spans]
    assert (names.count("always"), names.count("never")) == (300, 0)
    assert {"step": 3, "name": "x"}.items() <= captured.spans[-1].attributes.items()
    assert calls(captured, "never") == 300


def test_a_full_trace_is_continued_in_linked_traces(collector):
    rankscope.configure(endpoint=collector.url)
    with span("root"):
        for _ in range(10_050):
            with span("step"):
                pass
    assert rankscope.flush(60)
    [root] = [span for span in collector.spans if span.name == "root"]
    outside = [span for span in collector.spans if span.trace_id != root.trace_id]
    assert len(collector.spans) - len(outside) == 10_000
    assert {span.raw.links[0].span_id.hex() for span in outside} == {root.span_id}


def test_the_current_span_is_an_opentelemetry_span(captured):
    with span("block"):
        trace.get_current_span().set_attribute("batch", 4)
        trace.get_current_span().add_event("halfway")
    assert (captured.spans[0].attributes["batch"], captured.spans[0].events) == (4, ["halfway"])


def test_functions_decorated_earlier_follow_the_configuration():
    work = prof(lambda: None, name="work")
    work()
    with capture() as first:
        work()
        with capture() as second:
            work(), work()
        work()
    work()
    assert (calls(first, "work"), calls(second, "work")) == (2, 2)


def test_a_function_that_configures_is_itself_counted(collector):
    prof(lambda: rankscope.configure(endpoint=collector.url), name="main")()
    assert rankscope.flush(60)
    assert collector.calls("main") == 1


def test_endless_names_share_an_overflow_name(captured, monkeypatch, caplog):
    monkeypatch.setattr(sites, "_sites", {})
    monkeypatch.setattr(sites, "MAX_FUNCTIONS", 10)
    for step in range(50):
        with span(f"step {step}"):
            pass
    assert calls(captured, "otel.metric.overflow") == 40
    assert len(caplog.records) == 1


@pytest.mark.swallows("metric handler Broken")
def test_a_handler_that_raises_is_contained_and_reported_once(caplog):
    class Broken(metrics.MetricHandler):
        def emit(self, metric_data):
            raise RuntimeError("disk on fire")

    metrics.configure(Broken())
    assert [top_level(1) for _ in range(3)] == [3, 3, 3]
    [warning] = caplog.messages
    assert "Broken" in warning and "disk on fire" in warning


def test_seeding_gives_distinct_ids_and_leaves_the_random_sequence_alone(protocol, collectors):
    sink = collectors(protocol).start()
    script = """
        import random
        random.seed(0)
        for _ in range(3):
            with rankscope.span("step"):
                event("e")
            assert rankscope.flush(60)
        print(random.random())
    """
    drawn = {float(python(script, **sink.env).stdout) for _ in range(2)}
    assert drawn == {random.Random(0).random()}
    assert len({span.trace_id for span in sink.spans}) == 6


def test_torch_compile_with_fullgraph_compiles_and_times_from_outside_only():
    python("""
        from rankscope.testing import capture

        @prof(name="inner", device=True)
        def inner(x):
            with rankscope.span("block"):
                return x.sin()

        @prof(name="items")
        def items(x):
            yield x

        import torch

        def compiled(fn):
            return torch.compile(fn, fullgraph=True, backend="eager")

        x = torch.ones(3)
        with capture() as captured:
            outer = prof(compiled(lambda x: inner(x) + next(items(x))), name="outer")
            for _ in range(10):
                assert torch.equal(outer(x), x.sin() + x)
            for power in range(12):  # More than the variants that one code object may have.
                scope = {}
                exec(f"def f(x): return x ** {power}", scope)
                assert torch.equal(compiled(prof(scope["f"]))(x + 1), (x + 1) ** power)
        assert captured.metric("rankscope.prof.calls").value == 10
        assert captured.metric("rankscope.prof.calls").attributes["prof.function"] == "outer"

        def breaks_the_graph(x):
            put_metric("inside", 1.5)
            return x + 1

        with capture() as captured:
            step = torch.compile(prof(breaks_the_graph), backend="eager")
            for _ in range(20):
                assert torch.equal(step(x), x + 1)
        assert captured.metric("inside.distribution").count == 20
    """)


def test_span_as_a_decorator_times_coroutines_and_generators_as_they_run(captured):
    @rankscope.span("waits", size=2)
    async def waits():
        await asyncio.sleep(0.05)
        rankscope.prof(abs, name="inner")(1)

    @rankscope.span("yields")
    def yields():
        time.sleep(0.05)
        yield 1

    asyncio.run(waits())
    assert list(yields()) == [1]
    spans = {span.name: span for span in captured.spans}
    assert all(spans[name].end_ns - spans[name].start_ns >= 45e6 for name in ("waits", "yields"))
    assert (spans["waits"].attributes["size"], spans["inner"].parent_id) == (
        2,
        spans["waits"].span_id,
    )
