"""Looking at a running thread's stack, in a process that is full of garbage."""

import gc
import sys

import pytest

from rankscope._base import frames
from support import python

# Each collection frees an object whose finalizer lets the main thread go on to its next stack.
LOOKED_AT = """
    import gc, threading
    from rankscope._base import stacks

    arrived, go = threading.Lock(), threading.Lock()
    arrived.acquire(), go.acquire()

    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            go.release(), arrived.acquire()

    def narrow(depth):
        narrow(depth - 1) if depth else (arrived.release(), go.acquire())

    def wide(depth, a=None, b=None):
        c = d = e = {}
        wide(depth - 1, c, d) if depth else (arrived.release(), go.acquire())

    def look():
        arrived.acquire()
        try:
            for _ in range(20):
                gc.collect()
                Garbage()
                print(*(name for _, _, name in stacks.frames_from(stacks.main_frame(), None)))
                gc.collect()
        finally:
            done.append(True)
            go.release()

    done = []
    gc.set_threshold(40)
    threading.Thread(target=look).start()
    while not done:
        narrow(99)
        done or wide(99)
"""


def test_a_finalizer_that_gives_up_the_gil_does_not_crash_the_job():
    result = python(LOOKED_AT)
    whole = [["<module>", *[name] * 100] for name in ("narrow", "wide")]
    assert [line.split() for line in result.stdout.splitlines()] == whole * 10, result.stderr


@pytest.mark.parametrize("switch", [gc.enable, gc.disable])
def test_the_collector_is_left_as_the_job_set_it(switch):
    try:
        switch()
        before, here = gc.isenabled(), sys._getframe()
        assert frames.outward(here, 2) == [here, here.f_back]
        assert frames.local(here, "switch") is switch and gc.isenabled() == before
        with pytest.raises(AttributeError):
            frames.outward("no frame")
        assert gc.isenabled() == before
    finally:
        gc.enable()
