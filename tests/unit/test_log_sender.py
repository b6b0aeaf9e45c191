"""The patch of `logging.Handler.format`, and the spool that its records go through."""

import dataclasses
import inspect
import io
import json
import logging
import os
import pickle
import sys
import threading
import traceback
from types import FunctionType, SimpleNamespace

import pytest

from rankscope._base import errors
from rankscope._base.system.spool import SpoolReader, SpoolWriter
from rankscope._probes.log_records import LogSender

ORIGINAL = logging.Handler.format


@pytest.fixture
def spool():
    writer = SpoolWriter()
    reader = SpoolReader(os.dup(writer.descriptor))
    yield writer, reader
    writer.close(), reader.close()


@pytest.fixture
def sent(spool, monkeypatch):
    """Gives the records that have been sent since it was last called."""
    monkeypatch.setattr(logging.Handler, "format", ORIGINAL)
    LogSender().channel = SimpleNamespace(records=spool[0])
    return lambda: [json.loads(line) for batch in spool[1].batches() for line in batch]


def logger(*handlers):
    made = logging.Logger("own")
    made.handlers = list(handlers)
    return made


def test_the_patched_method_passes_for_the_original(sent):
    patched = logging.Handler.format
    assert patched is not ORIGINAL and type(patched) is FunctionType
    assert inspect.signature(patched, follow_wrapped=False).parameters.keys() == {"self", "record"}
    assert (patched.__qualname__, patched.__doc__) == (ORIGINAL.__qualname__, ORIGINAL.__doc__)
    assert pickle.loads(pickle.dumps(patched)) is patched

    class Loud(logging.StreamHandler):
        def format(self, record):
            return super().format(record=record).upper()

    record = logging.makeLogRecord({"msg": "hello"})
    assert Loud().format(record) == "HELLO" and sent()[0]["message"] == "hello"
    unpatched = logging.makeLogRecord({"msg": "hello"})
    ORIGINAL(logging.Handler(), unpatched)
    assert vars(pickle.loads(pickle.dumps(record))).keys() == vars(unpatched).keys()


def test_a_formatters_error_comes_through_untouched(sent):
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        pass

    def fail(record):
        raise Frozen

    (handler := logging.Handler()).setFormatter(SimpleNamespace(format=fail))
    frames = []
    for method in (ORIGINAL, logging.Handler.format):
        with pytest.raises(Frozen) as raised:
            method(handler, logging.makeLogRecord({}))
        frames.append([frame.filename for frame in traceback.extract_tb(raised.tb)])
    assert frames[0] == frames[1] or sys.version_info < (3, 11)


def test_odd_records_are_kept_and_raise_no_warning(sent, tmp_path):
    class Unprintable(Exception):
        def __str__(self):
            raise TypeError

    (loop := []).append(loop)
    log = logger(logging.FileHandler(tmp_path / "own.log", errors="replace"))
    log.info("x" * 100_000)
    log.info('"\udc80\n', extra={"loop": loop, "nan": float("nan"), "on": True, 1: 2, "lr": 0.5})
    log.error("failed", exc_info=Unprintable())
    (handler := logging.Handler()).setFormatter(SimpleNamespace(format=str))
    assert handler.format("no record") == "no record"
    long, odd, failed = sent()
    assert (len(long["message"]), odd["message"]) == (100_000, '"\udc80\n')
    assert [odd["fields"][name] for name in ("loop", "on", "lr")] == ["<list>", True, 0.5]
    assert failed["fields"]["exception.type"] == "Unprintable"
    assert not errors.warned and not errors.take_dropped()


def test_threads_and_forks_send_each_record_once_with_nobody_reading(sent, tmp_path):
    with (tmp_path / "other.log").open("w") as file:
        log = logger(logging.FileHandler(tmp_path / "own.log"), logging.StreamHandler(file))

        def burst(name):
            for number in range(5000):
                log.info("%s %d", name, number)

        if (child := os.fork()) == 0:
            burst("c"), os._exit(0)
        threads = [threading.Thread(target=burst, args=name) for name in "ab"]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        os.waitpid(child, 0)
    expected = [f"{name} {number}" for name in "abc" for number in range(5000)]
    assert sorted(record["message"] for record in sent()) == sorted(expected)


def test_a_record_for_a_console_brings_its_printed_text(sent):
    logger(logging.StreamHandler(io.StringIO())).warning("shown")
    assert [(each["message"], each["text"]) for each in sent()] == [("shown", "shown")]


def test_nothing_is_written_to_a_file_that_has_taken_the_spools_descriptor(spool, tmp_path):
    writer = spool[0]
    assert writer.write("first", 2**22)
    with (tmp_path / "theirs").open("wb") as theirs:
        os.dup2(theirs.fileno(), writer.descriptor)
        assert not writer.write("second", 2**22)
        os.close(writer.descriptor)
    assert (tmp_path / "theirs").read_bytes() == b""


def test_a_spool_is_bounded_and_has_room_again_once_it_is_read(spool):
    writer, reader = spool
    taken = 0
    while writer.write("x" * 1000, 2**22):
        taken += 1
    assert sum(map(len, reader.batches())) == taken >= 4000
    assert os.fstat(writer.descriptor).st_blocks * 512 < 2**22
    assert writer.write("more", 2**22) and reader.has_writers()
    writer.close()
    assert not reader.has_writers() and not writer.write("late", 2**22)
