"""Making a fork wait for work that it must not interrupt.

A child that is forked while another thread imports a module hangs if it needs that module.
"""

import _thread
import logging  # noqa: F401 - Its fork hook blocks imports. Registered first, it runs after ours.
import os

_MAX_WAIT_S = 5


class ForkLock:
    """A reentrant lock that a fork waits for, up to a few seconds. The child can always take it."""

    def __init__(self) -> None:
        self._lock = _thread.RLock()
        self._forking_thread: int | None = None
        os.register_at_fork(
            before=self._hold, after_in_parent=self._release, after_in_child=self._in_child
        )

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exc_info: object) -> None:
        self._lock.release()

    def _hold(self) -> None:
        if self._lock.acquire(timeout=_MAX_WAIT_S):
            self._forking_thread = _thread.get_ident()

    def _release(self) -> bool:
        if held := self._forking_thread == _thread.get_ident():
            self._forking_thread = None
            self._lock.release()
        return held

    def _in_child(self) -> None:
        if not self._release():  # The thread that holds the lock does not exist in the child.
            self._lock, self._forking_thread = _thread.RLock(), None


# Hold this lock around any import that may run on a background thread.
importing = ForkLock()
