"""Late imports, kept apart from forks.

A child that is forked while another thread imports a module hangs if it needs that module.
"""

import _thread
import logging  # noqa: F401 - First, so that its fork hook, which blocks imports, runs last.
import os

# Held around an import that may run on any thread at any time.
lock = _thread.RLock()
_held_for_fork: set[int] = set()


def _before_fork() -> None:
    if lock.acquire(timeout=5):
        _held_for_fork.add(_thread.get_ident())


def _after_fork() -> None:
    if _thread.get_ident() in _held_for_fork:
        _held_for_fork.remove(_thread.get_ident())
        lock.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
