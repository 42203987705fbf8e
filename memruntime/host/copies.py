"""Large host copies, shared out among threads. NumPy releases the GIL while it copies.

Threads that wake together take the GIL in turn, each with cold caches, and lose tens of microseconds
at every turn. So a helper needs it only to begin and to end, and all else is left to the caller.
"""

from collections.abc import Callable
from itertools import starmap
from operator import length_hint, setitem
from queue import SimpleQueue
from typing import Any

import numpy as np

from memruntime.host.workers import Inbox, grow, usable_threads
from memruntime.layout.dtypes import Array

_inboxes: list[Inbox] = []


class _Errand:
    """One copy, made by whichever thread first runs it.

    No Python code runs from its start to its report, so no signal or finaliser can come between.
    """

    __slots__ = ("_copies", "_steps", "unbegun", "unreported")

    def __init__(self, copies: Copies, place: int, target: Array, source: Array) -> None:
        self._copies = copies
        self.unbegun, self.unreported = iter([(target, ..., source)]), iter([place])
        copy = starmap(setitem, self.unbegun)
        self._steps = map(copies.reports.put, zip(copy, self.unreported, strict=False))

    def run(self) -> None:
        try:
            next(self._steps, None)
        except Exception as error:
            if error.__traceback__ and error.__traceback__.tb_next:
                raise  # from a signal's handler, and not from NumPy
            self._copies.failures.append(error)
            self._copies.reports.put((None, next(self.unreported, 0)))


class Copies:
    """Those that one caller has under way, each at a numbered place. Get it from `with_copies`."""

    def __init__(self, helpers: int) -> None:
        self.reports: SimpleQueue[tuple[Any, int]] = SimpleQueue()
        self.failures: list[BaseException] = []
        self.errands: dict[int, _Errand] = {}
        self._inboxes = grow(_inboxes, helpers)

    def start(self, place: int, target: Array, source: Array, here: bool = False) -> None:
        """`target[...] = source`, for equal shapes. A place always gets the same helper."""
        self.errands[place] = errand = _Errand(self, place, target, source)
        if here or not self._inboxes:
            errand.run()
        else:
            self._inboxes[place % len(self._inboxes)].put(errand.run)

    def next_done(self) -> int:
        """The place of one that has ended. A helper may be held up, so only one begun is awaited."""
        if all(length_hint(errand.unbegun) for errand in self.errands.values()):
            next(reversed(self.errands.values())).run()
        place = self.reports.get()[1]
        self.errands.pop(place).run()  # which now only lets go of the arrays
        if self.failures:
            raise self.failures.pop()
        return place

    def finish(self) -> None:
        """Help, and wait for the rest, whatever interrupts."""
        while True:
            try:
                self._finish()
                break
            except BaseException as error:
                self.failures[:] = [error]
        self.errands.clear()
        del self.failures[:-1]
        if self.failures:
            raise self.failures.pop()  # a name for it would be a cycle that holds the arrays

    def _finish(self) -> None:
        for errand in reversed(self.errands.values()):
            errand.run()
        for errand in self.errands.values():
            while length_hint(errand.unreported):
                self.reports.get()
            errand.run()  # a late helper must not keep the caller's arrays alive


def with_copies(helpers: int, work: Callable[[Copies], None]) -> None:
    """However it ends, no copy is under way afterwards."""
    copies = Copies(helpers)
    try:
        work(copies)
    finally:
        try:
            copies.finish()
        except BaseException:  # it may have struck before that began
            copies.finish()
            raise


def copy_pairs(pairs: list[tuple[Array, Array]], threads: int) -> None:
    """Each is a target and a source. The caller's thread is one of the `threads`."""

    def start(copies: Copies) -> None:
        for place, pair in enumerate(pairs):
            copies.start(place, *pair)

    with_copies(threads - 1, start)


def copy_host(target: Array, source: Array, large_bytes: int) -> None:
    """`target[...] = source` for equal shapes, on every core if it is large."""
    if target.nbytes < large_bytes or np.may_share_memory(target, source):
        target[...] = source
        return
    threads = min(usable_threads(), 2 * target.nbytes // max(large_bytes, 1))
    # Few, large parts: memcpy bypasses the cache only for those.
    parts = pieces(target.shape, target.itemsize, -(-target.nbytes // threads) + large_bytes // 8)
    copy_pairs([(target[part], source[part]) for part in parts], threads)


def pieces(shape: tuple[int, ...], itemsize: int, limit: int) -> list[tuple[Any, ...]]:
    """Indices that cut an array, in C order, into parts of at most `limit` bytes or one element."""
    axis, below = len(shape), itemsize
    while axis and below * shape[axis - 1] <= limit:
        axis -= 1
        below *= shape[axis]
    if not axis:
        return [(...,)]
    length = shape[axis - 1]
    count = -(-length // max(1, limit // below))
    step = -(-length // count)
    cuts = [slice(start, start + step) for start in range(0, length, step)]
    return [(*outer, cut) for outer in np.ndindex(shape[: axis - 1]) for cut in cuts]
