"""Holding a lock so that no interrupt can leave it held.

`with lock:` is not enough: CPython looks for signals between taking it and entering the block.
And a loop that ends in an `if` can be left past its `finally`; a test finds such loops.
"""

import threading
from collections.abc import Callable
from typing import Any


def locked[T](lock: threading.RLock, work: Callable[..., T], *arguments: Any) -> T:
    """`work(*arguments)` under a re-entrant lock. No signal is looked for before either call on it."""
    try:
        lock.acquire()
        return work(*arguments)
    finally:
        try:  # noqa: SIM105 - entering a context manager would look for signals
            lock.release()
        except RuntimeError:  # interrupted while it waited
            pass


def if_free(lock: threading.RLock, work: Callable[..., object], *arguments: Any) -> None:
    """As `locked`, but it does nothing if another thread has the lock."""
    try:
        if lock.acquire(blocking=False):
            work(*arguments)
    finally:
        try:  # noqa: SIM105
            lock.release()
        except RuntimeError:
            pass
