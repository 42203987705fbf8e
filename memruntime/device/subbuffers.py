"""Buffers over ranges of a slab, and all that drivers get wrong about them.

- NVIDIA crashes when it releases one of two overlapping sub-buffers. There, a new one first drops
  those that it would overlap, and is refused if one of those cannot be dropped.
- PoCL 7 aborts if its own thread makes the last release of one, so the host always does.
"""

import contextlib
import weakref
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable
from typing import Any

import pyopencl as cl

from memruntime.device import driver
from memruntime.device.paths import Paths

Make = Callable[[int, int], Any]


class Ranges:
    """Keeps the buffers of ranges that do not overlap. `known` has (length, buffer) by start."""

    __slots__ = ("_lent", "_starts", "known")

    def __init__(self) -> None:
        self.known: dict[int, tuple[int, Any]] = {}
        self._starts: list[int] = []
        self._lent: dict[int, weakref.WeakSet[Any]] = {}

    def add(self, start: int, nbytes: int, make: Make, dropping: Callable[[], None]) -> Any:
        """None if a range that it overlaps is lent."""
        starts, known = self._starts, self.known
        if len(starts) != len(known):  # after an interrupt
            starts[:] = sorted(known)
        first, last = bisect_left(starts, start), bisect_left(starts, start + nbytes)
        first -= first > 0 and starts[first - 1] + known[starts[first - 1]][0] > start
        if first < last:
            if self._lent and any(self._lent.get(each) for each in starts[first:last]):
                return None
            dropping()
            for each in starts[first:last]:
                del known[each]
                self._lent.pop(each, None)
            del starts[first:last]
        known[start] = nbytes, make(start, nbytes)
        insort(starts, start)
        return known[start][1]

    def lend(self, start: int, borrower: object) -> None:
        """The buffer at `start` is not dropped while `borrower` lives."""
        self._lent.setdefault(start, weakref.WeakSet()).add(borrower)


class SubBuffers:
    """One device's rules. Where `may_overlap` is false, a slab has one `Ranges` for all."""

    def __init__(self, paths: Paths) -> None:
        self.may_overlap = not paths.lone_sub_buffers
        copies = paths.sub_buffer_image_copies or paths.shared_ranges or not paths.images
        self.may_be_lent = self.may_overlap and copies  # to code that knows of none of this
        self._host_frees = paths.host_frees_sub_buffers
        self._last_references: deque[Any] = deque()

    def create(self, parent: Any, start: int, nbytes: int) -> Any:
        buffer = driver.create_sub_buffer(parent, start, nbytes)
        if self._host_frees:
            buffer.last_reference = _LastReference(buffer, self._last_references)
            self.collect()
        return buffer

    def collect(self) -> None:
        with contextlib.suppress(IndexError):
            while (oldest := self._last_references.popleft()).reference_count == 1:
                pass
            self._last_references.appendleft(oldest)


class _LastReference:
    """When a sub-buffer goes, another reference to it waits until the driver has none left."""

    def __init__(self, buffer: Any, waiting: deque[Any]) -> None:
        self._reference = cl.Buffer.from_int_ptr(buffer.int_ptr)
        self._waiting = waiting

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError):  # interrupted in __init__
            self._waiting.append(self._reference)
