"""A transfer through a ring of temporary slots, which several threads fill or empty.

After other work, each Python call here costs microseconds, so what can be is planned only once.
"""

from __future__ import annotations

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import numpy as np
import pyopencl as cl

from memruntime.host.workers import pieces, share, usable_threads
from memruntime.layout.dtypes import BYTE, Array
from memruntime.locking import locked
from memruntime.storage.runtime import Runtime
from memruntime.storage.shortage import host_array

# Enqueues, without blocking, the transfer of some host bytes that start so far into the whole.
Move = Callable[[int, Array], list[cl.Event]]

Part = tuple[int, int, Any]  # where it starts in the whole, its bytes, and its index in the array


def chunk_and_threads(nbytes: int, most: int, usable: int) -> tuple[int, int]:
    """Each thread costs its waking, and each part a few hand-overs of the GIL."""
    chunks = nbytes // most
    threads = min(usable, max(4, min(2 * chunks, 7 + chunks // 3))) if chunks else 1
    return min(most, -(-nbytes // threads)), threads


def parts_of(shape: tuple[int, ...], dtype: Any, limit: int, dense: bool) -> list[Part]:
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
) -> tuple[list[Part], int, range]:
    """The parts, the threads, and where each slot starts. There are up to two for a thread."""
    chunk, threads = chunk_and_threads(prod(shape) * dtype.itemsize, most, usable)
    parts = parts_of(shape, dtype, min(chunk, limit or chunk), dense)
    step = max(nbytes for _, nbytes, _ in parts)
    return parts, min(threads, len(parts)), range(0, step * min(2 * threads, len(parts)), step)


def staged(runtime: Runtime, array: Array, move: Move, inward: bool, limit: int | None) -> None:
    """With a `limit` on their bytes, parts share something, and `move` has one at a time."""
    paths, queue, host = runtime.device.paths, runtime.device.queue, runtime.host
    parts, threads, slots = _plan(
        array.shape,
        array.dtype,
        array.flags.c_contiguous,
        limit,
        paths.chunk_bytes,
        usable_threads(),
    )
    memory, host.ring = host.ring, None  # a finaliser's transfer must not get it too
    if memory is None or memory.size < slots.stop:
        memory, nbytes = (
            None,
            min(1 << (slots.stop - 1).bit_length(), 2 * threads * paths.chunk_bytes),
        )
        nbytes = max(nbytes, slots.stop)
        memory = host_array(runtime, (nbytes,), BYTE, nbytes >= paths.pooled_bytes)
    if limit or paths.serial_enqueues:
        move = functools.partial(locked, threading.RLock(), move)
    ring: deque[tuple[list[cl.Event], int, Any]] = deque()
    unsent = deque(parts)

    def upload(lane: int, drawn: Iterator[Part]) -> None:
        for at, nbytes, key in drawn:
            sent, slot, _ = ring.popleft()
            wait(sent)
            part = array[key]
            np.ndarray(part.shape, part.dtype, memory, slot)[...] = part
            ring.append((move(at, memory[slot : slot + nbytes]), slot, key))
            queue.flush()

    def fetch(slot: int) -> None:
        try:
            at, nbytes, key = unsent.popleft()
        except IndexError:
            return
        ring.append((move(at, memory[slot : slot + nbytes]), slot, key))
        queue.flush()

    def download(lane: int, unused: Iterator[Part]) -> None:
        """A thread that finds the ring empty can go: whoever adds to it looks again."""
        try:
            while True:
                try:
                    sent, slot, key = ring.popleft()
                except IndexError:
                    return
                wait(sent)
                part = array[key]
                part[...] = np.ndarray(part.shape, part.dtype, memory, slot)
                fetch(slot)
        except BaseException:  # so that the others stop too
            unsent.clear()
            raise

    for slot in slots:
        if inward:
            ring.append(([], slot, None))
        else:
            fetch(slot)
    share(upload if inward else download, parts, threads)
    for sent, _, _ in ring:
        wait(sent)
    host.ring = memory


def wait(events: list[Any]) -> None:
    for event in reversed(events):
        event.wait()
