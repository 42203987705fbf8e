"""A transfer through a ring of temporary slots, which helpers fill or empty.

The caller's thread makes every call to the driver. After other work each Python call costs
microseconds, so what can be is planned only once.
"""

import functools
from collections import deque
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from memruntime.host.copies import Copies, pieces, with_copies
from memruntime.host.workers import usable_threads
from memruntime.layout.dtypes import BYTE, Array
from memruntime.storage.runtime import Runtime
from memruntime.storage.shortage import host_array

# Enqueues, without blocking, the transfer of some host bytes that start so far into the whole.
Move = Callable[[int, Array], list[cl.Event]]

Part = tuple[int, int, Any]  # where it starts in the whole, its bytes, and its index in the array

_ONE_ROUND = 6  # chunks. Beyond, two parts for a thread let the link work while it copies


class _Plan(NamedTuple):
    parts: list[Part]
    helpers: int
    slots: range  # where each starts. There are up to two for a thread
    own: Part | None  # the one that the caller copies, if it has no others to hand out by then


def _chunk_and_threads(nbytes: int, most: int, usable: int) -> tuple[int, int]:
    """Each thread costs its waking, and each part two hand-overs of the GIL."""
    threads = min(usable, 2 + 3 * nbytes // (2 * most)) if 2 * nbytes > most else 1
    rounds = 1 if nbytes <= _ONE_ROUND * most else 2
    return min(most, -(-nbytes // (rounds * threads))), threads


def parts_of(shape: tuple[int, ...], dtype: Any, limit: int, dense: bool) -> list[Part]:
    if (whole := prod(shape) * dtype.itemsize) <= limit:
        return [(0, whole, (...,))]
    if dense and len(shape) == 2 and dtype == BYTE:
        limit = max(limit, shape[1])  # the rows of an image stay whole
    parts, at, like = [], 0, np.broadcast_to(False, shape)
    for key in pieces(shape, dtype.itemsize, limit):
        parts.append((at, nbytes := like[key].size * dtype.itemsize, key))
        at += nbytes
    return parts


@functools.lru_cache(maxsize=64)
def _plan(
    shape: tuple[int, ...], dtype: Any, dense: bool, limit: int | None, most: int, usable: int
) -> _Plan:
    chunk, threads = _chunk_and_threads(prod(shape) * dtype.itemsize, most, usable)
    parts = parts_of(shape, dtype, min(chunk, limit or chunk), dense)
    step = max(nbytes for _, nbytes, _ in parts)
    slots = range(0, step * min(2 * threads, len(parts)), step)
    if len(parts) <= min(threads + 2, usable):  # whole rows may have made it one or two more
        return _Plan(parts, len(parts) - 1, slots, parts[-1])
    return _Plan(parts, threads if threads > 1 else 0, slots, None)


def staged(runtime: Runtime, array: Array, move: Move, inward: bool, limit: int | None) -> None:
    """No part has more than `limit` bytes."""
    paths, host, dense = runtime.device.paths, runtime.host, array.flags.c_contiguous
    plan = _plan(array.shape, array.dtype, dense, limit, paths.chunk_bytes, usable_threads())
    memory, host.ring = host.ring, None  # a finaliser's transfer must not get it too
    if memory is None or memory.size < plan.slots.stop:
        memory, most = None, 2 * (plan.helpers + 1) * paths.chunk_bytes
        nbytes = max(plan.slots.stop, min(1 << (plan.slots.stop - 1).bit_length(), most))
        memory = host_array(runtime, (nbytes,), BYTE, nbytes >= paths.pooled_bytes)
    ring = _Ring(plan, array, memory, move, runtime.device.queue)
    with_copies(plan.helpers, ring.upload if inward else ring.download)
    host.ring = memory


class _Ring:
    """A slot goes back and forth between a helper and the link."""

    def __init__(self, plan: _Plan, array: Array, memory: Array, move: Move, queue: Any) -> None:
        self._plan, self._array, self._memory = plan, array, memory
        self._move, self._queue = move, queue
        self._parts: dict[int, Part] = {}  # by slot
        self._on_link: deque[tuple[list[cl.Event], int]] = deque()

    def upload(self, copies: Copies) -> None:
        count = len(self._plan.slots)
        # Some slots stay on the link, so that the oldest has been sent when it is needed.
        at_once = count if count == len(self._plan.parts) else count - max(1, count // 4)
        self._on_link.extend(([], slot) for slot in range(count))
        for part in self._plan.parts:
            while len(copies.errands) >= at_once or not copies.reports.empty():
                self._enqueue(copies.next_done())
            self._parts[slot := self._next_off_link()] = part
            own, staged = self._arrays(slot)
            copies.start(slot, staged, own, part is self._plan.own)
        while copies.errands:
            self._enqueue(copies.next_done())
        while self._on_link:
            self._next_off_link()

    def download(self, copies: Copies) -> None:
        unsent, free = deque(self._plan.parts), deque(range(len(self._plan.slots)))
        while unsent or self._on_link:
            if unsent and (free or not self._on_link or not copies.reports.empty()):
                slot = free.popleft() if free else copies.next_done()
                self._parts[slot] = unsent.popleft()
                self._enqueue(slot)
            else:
                slot = self._next_off_link()
                copies.start(slot, *self._arrays(slot), self._parts[slot] is self._plan.own)

    def _arrays(self, slot: int) -> tuple[Array, Array]:
        """The part of the caller's array, and its like in the slot."""
        own = self._array[self._parts[slot][2]]
        return own, np.ndarray(own.shape, own.dtype, self._memory, self._plan.slots[slot])

    def _enqueue(self, slot: int) -> None:
        (at, nbytes, _), start = self._parts[slot], self._plan.slots[slot]
        self._on_link.append((self._move(at, self._memory[start : start + nbytes]), slot))
        self._queue.flush()

    def _next_off_link(self) -> int:
        events, slot = self._on_link.popleft()
        wait(events)
        return slot


def wait(events: list[Any]) -> None:
    for event in reversed(events):
        event.wait()
