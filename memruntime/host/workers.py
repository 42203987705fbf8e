"""The library's own threads, and work that they share with the caller."""

import _imp
import _thread
import atexit
import gc
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from queue import SimpleQueue
from typing import Any

from memruntime.host.limits import usable_cores
from memruntime.locking import locked

MAX_THREADS = 12  # more only contend for the GIL and the memory bus
_SECONDS_TO_BEGIN = 1

Job = Callable[[Iterator[Any]], None]
Inbox = SimpleQueue[Callable[[], None] | None]

_inboxes: list[Inbox] = []
_served: list[Inbox] = []
_living: set[Any] = set()  # a lock that each thread holds until it ends


def usable_threads() -> int:
    return min(usable_cores(), MAX_THREADS)


class Work:
    """`job(items)` on several helpers, each drawing from one list, as the caller can too."""

    def __init__(self, job: Job, items: list[Any], helpers: int) -> None:
        self.failures: list[BaseException] = []
        self._job: Job | None = job
        self._pending = deque(items)
        self._busy = [threading.RLock() for _ in range(helpers)]

    def start(self) -> None:
        for lane, inbox in enumerate(grow(_inboxes, len(self._busy))):
            inbox.put(partial(self._help, lane))

    def draw(self) -> Iterator[Any]:
        while True:
            try:
                item = self._pending.popleft()
            except IndexError:
                return
            yield item

    def stop(self) -> None:
        """Leave what nobody has begun, and wait for the rest, whatever interrupts."""
        interrupts: list[BaseException] = []
        while True:
            try:
                self._pending.clear()
                for lock in self._busy:
                    locked(lock, bool)
                break
            except BaseException as error:  # a helper is at most one item from done
                interrupts[:] = [error]
        self._job = None  # a late helper must not keep the caller's arrays alive
        if interrupts:
            raise interrupts.pop()

    def _help(self, lane: int) -> None:
        """No signal reaches this thread, so `with` is safe here."""
        with _no_collection, self._busy[lane]:
            try:
                if self._pending and self._job:  # one that wakes late need not be waited for
                    self._job(self.draw())
            except BaseException as error:
                self._pending.clear()
                self.failures.append(error)


class _NoCollection:
    """A finaliser on a helper could wait for a lock that the caller holds while it waits for it.

    So no collection starts while a helper works. Only helpers, which are never interrupted, put it
    off, and they do so by its threshold, which leaves `gc.enable` and `gc.disable` to the program.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._helpers = self._threshold = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._helpers:
                self._threshold = gc.get_threshold()[0]
                gc.set_threshold(0)
            self._helpers += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._helpers -= 1
            if not self._helpers:
                self._restore()

    def after_fork(self) -> None:
        if self._helpers:
            self._restore()

    def _restore(self) -> None:
        if not gc.get_threshold()[0]:  # or else the program has set its own meanwhile
            gc.set_threshold(self._threshold)


_no_collection = _NoCollection()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_no_collection.after_fork)
    os.register_at_fork(after_in_child=_living.clear)


class _Sheltered(Work):
    """One item, which the caller does only if a thread of its own is held up, as by a finaliser."""

    def __init__(self, work: Callable[[], Any], results: list[Any]) -> None:
        begun = threading.Lock()  # a SimpleQueue can miss its timeout after a signal
        begun.acquire()

        def job(items: Iterator[Any]) -> None:
            for item in items:
                begun.release()
                results.append(item())

        super().__init__(job, [work], 1)
        self._begun = begun

    def run(self) -> None:
        """Do it now, this thread included. However it ends, none is at an item afterwards."""
        try:
            self.start()
            if self._job:
                self._job(self.draw())
        finally:
            try:
                self.stop()
            except BaseException:  # it may have struck before that began
                self.stop()
                raise
        if self.failures:
            raise self.failures.pop()

    def start(self) -> None:
        if _spawn(partial(self._help, 0)):
            self._begun.acquire(timeout=_SECONDS_TO_BEGIN)

    def stop(self) -> None:
        """The work may take any time, so repeated interrupts get through."""
        self._pending.clear()
        locked(self._busy[0], bool)


def sheltered(work: Callable[[], Any]) -> Any:
    """`work()` where no signal reaches it, for others' code that one could leave holding a lock."""
    if threading.current_thread() is not threading.main_thread() or sys.is_finalizing():
        return work()
    if _imp.lock_held():  # an interrupted import leaves it with this thread, so no other can import
        return work()
    results: list[Any] = []
    _Sheltered(work, results).run()
    return results[0]


def new_thread() -> Inbox | None:
    """A thread that runs what is put in its inbox. None with no memory for it, or at exit."""
    inbox: Inbox = SimpleQueue()
    _served.append(inbox)
    if _spawn(partial(_serve, inbox)):
        return inbox
    _served.remove(inbox)
    return None


def grow(team: list[Inbox], count: int) -> list[Inbox]:
    """That many of the team, or as many as can be had."""
    while len(team) < count and (inbox := new_thread()):
        team.append(inbox)
    return team[:count]


def _spawn(work: Callable[[], None]) -> bool:
    """`Thread.start` would wait for the thread, where a finaliser may wait for the caller's lock."""
    try:
        _thread.start_new_thread(_live, (threading.RLock(), work))
    except RuntimeError:
        return False
    return True


def _live(alive: threading.RLock, work: Callable[[], None]) -> None:
    with alive:
        _living.add(alive)
        work()
        _living.discard(alive)


def _serve(inbox: Inbox) -> None:
    while (task := inbox.get()) is not None:
        task()
        del task


@atexit.register
def _end_threads() -> None:
    """Python would end them wherever they are, which aborts the process if that is in C++."""
    for inbox in _served:
        inbox.put(None)
    for alive in list(_living):
        locked(alive, bool)
