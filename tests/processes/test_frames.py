"""Looking at a running thread's stack, in a process that is full of garbage."""

import gc
import sys
import threading

import pytest

from rankscope._base.interpreter import frames
from support import python

# Each collection frees an object whose finalizer lets the main thread go on to its next stack.
LOOKED_AT = """
    import gc, threading
    from rankscope._base.interpreter import stacks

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
                print(*(name for _, _, name in stacks.training_frames()))
                gc.collect()
        finally:
            done.append(True)
            go.release()

    done = []
    gc.set_threshold(90)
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
        before, code, me = gc.isenabled(), sys._getframe().f_code, threading.get_ident()
        assert code in [frame.f_code for frame in frames.stack(me)]
        assert frames.locals_in(me, code, "switch", id) == [id(switch)]
        assert gc.isenabled() == before
        with pytest.raises(TypeError):
            frames.locals_in(me, code, "switch", len)
        assert gc.isenabled() == before
    finally:
        gc.enable()


FREED_ON_RETURN = """
    from rankscope._base.interpreter import frames

    alive, late, main = set(), 0, threading.get_ident()

    class Guard:
        def __init__(self):
            alive.add(id(self))

        def __del__(self):
            alive.discard(id(self))

    def guarded(argument):
        guard = Guard()
        time.sleep(0)

    def look():
        for _ in range(3000):
            found = frames.stack(main), frames.innermost_code()
            found += (frames.locals_in(main, guarded.__code__, "argument", id),)
            seen.append(bool(found[2]))
            time.sleep(0)  # The job's function returns while we keep what we found.

    seen = []
    sys.setswitchinterval(1e-6)
    (thread := threading.Thread(target=look)).start()
    while thread.is_alive():
        guarded(1)
        late += len(alive)
    print(late, any(seen))
"""


def test_a_functions_locals_end_with_it_though_its_frame_is_being_looked_at():
    assert python(FREED_ON_RETURN).stdout == "0 True\n"
