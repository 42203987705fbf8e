"""Moving bytes between a host array and a dense range of the device, as fast as the link allows.

Arrays may have any strides, and move in C order. When a call returns, the transfer is over. These
are parts of commands, so the lock is held.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl

from memruntime.device import driver
from memruntime.device.slabs import HostSlab
from memruntime.host.workers import copy_host, pieces, share, usable_threads
from memruntime.layout.dtypes import BYTE, Array, as_bytes
from memruntime.locking import locked
from memruntime.storage.runtime import Runtime
from memruntime.storage.shortage import host_array

# Enqueues, without blocking, the transfer of some host bytes that start so far into the whole.
Move = Callable[[int, Array], list[cl.Event]]

Part = tuple[int, Array]

_DRIVER_THREADS = 3
_SHARED_CHUNKS = 8


def exchange(runtime: Runtime, block: Any, offset: int, array: Array, inward: bool) -> None:
    slab, paths = block.slab, runtime.device.paths
    if slab.host is not None:
        if type(slab) is not HostSlab:  # no command is ever queued on that
            runtime.drain()
        shared: Array = np.ndarray(array.shape, array.dtype, slab.host, block.offset + offset)
        if array.nbytes >= paths.large_bytes:
            _large_shared(runtime, block, offset, shared, array, inward)
        elif inward:
            shared[...] = array
        else:
            array[...] = shared
        slab.after = []
        return
    buffer, base = slab.place(block)
    base += offset
    queue, contiguous = runtime.device.queue, array.flags.c_contiguous
    enqueue = driver.write_buffer if inward else driver.read_buffer
    if paths.mapped_buffers and array.nbytes > paths.small_bytes and not slab.foreign:
        _by_mapping(runtime, buffer, base, array, inward)
    elif contiguous and not wants_pinning(runtime, array):
        enqueue(queue, buffer, as_bytes(array), base)
    else:

        def move(at: int, data: Array) -> list[cl.Event]:
            return [enqueue(queue, buffer, data, base + at, None, False)]

        own = _drivers_share(runtime, array.nbytes) if contiguous and not inward else 0
        array = as_bytes(array) if contiguous else array
        if own:
            rest = partial(enqueue, queue, buffer, array[-own:], base + array.size - own)
            in_parts(runtime, array[:-own], move, inward, meanwhile=rest)
        else:
            in_parts(runtime, array, move, inward)
    slab.after = []


def _drivers_share(runtime: Runtime, nbytes: int) -> int:
    """The driver downloads several times as fast as one of our threads, and needs no waking."""
    if nbytes > _SHARED_CHUNKS * runtime.device.paths.chunk_bytes:
        return 0
    threads = chunk_and_threads(runtime, nbytes)[1]
    return nbytes * _DRIVER_THREADS // (_DRIVER_THREADS + max(1, threads - 1))


def _large_shared(
    runtime: Runtime, block: Any, offset: int, shared: Array, array: Array, inward: bool
) -> None:
    device = runtime.device
    huge = array.nbytes >= 2 * device.streamer.from_bytes  # below that, threads alone do as well
    on_device = block.slab.address
    if huge and on_device and array.flags.c_contiguous and device.streamer.takes(array.nbytes):
        buffer, start = block.slab.place(block)
        try:
            events = device.streamer.exchange(buffer, start + offset, as_bytes(array), inward)
        finally:
            device.queue.finish()
        wait(events)
    else:
        copy_host(*((shared, array) if inward else (array, shared)), device.paths.large_bytes)


def _by_mapping(runtime: Runtime, buffer: Any, start: int, array: Array, inward: bool) -> None:
    """An integrated GPU's buffer is host memory, so a mapping copies nothing."""
    queue = runtime.device.queue
    flags = cl.map_flags.WRITE_INVALIDATE_REGION if inward else cl.map_flags.READ
    data, _ = driver.map_buffer(queue, buffer, flags, start, (array.nbytes,), BYTE)
    try:
        mapped: Array = np.ndarray(array.shape, array.dtype, data)
        ends = (mapped, array) if inward else (array, mapped)
        copy_host(*ends, runtime.device.paths.large_bytes)
    finally:
        data.base.release(queue).wait()


def in_parts(
    runtime: Runtime,
    array: Array,
    move: Move,
    inward: bool,
    limit: int | None = None,
    meanwhile: Callable[[], object] | None = None,
) -> None:
    """Hand `array` to `move` in parts: whole rows if it is 2D.

    With a `limit` on their bytes, they share something, so only one thread is in `move` at a time.
    This thread calls `meanwhile` once the others are at work.
    """
    events: list[cl.Event] = []  # dropping one would also wait, but with the GIL held
    try:
        if array.flags.c_contiguous and not (meanwhile or wants_pinning(runtime, array)):
            for at, part in _split(array, limit or array.nbytes):
                events += move(at, as_bytes(part))
        else:
            _staged(runtime, array, move, inward, limit, meanwhile, events)
        wait(events)
    except BaseException:  # a command whose event was lost must not touch the array later
        with contextlib.suppress(cl.Error):
            runtime.device.queue.finish()
        raise


def wants_pinning(runtime: Runtime, array: Array) -> bool:
    paths = runtime.device.paths
    if array.nbytes < paths.chunk_bytes or not paths.pinned_staging:
        return False  # for less, the driver's own staging wins
    return not any(pool.is_pinned(array) for pool in runtime.host_pools())


def chunk_and_threads(runtime: Runtime, nbytes: int) -> tuple[int, int]:
    """Each thread costs its waking, and each part a few hand-overs of the GIL."""
    most = runtime.device.paths.chunk_bytes
    chunks = nbytes // most
    threads = min(usable_threads(), max(4, min(2 * chunks, 7 + chunks // 3))) if chunks else 1
    return min(most, max(most // 8, -(-nbytes // threads))), threads


def _staged(
    runtime: Runtime,
    array: Array,
    move: Move,
    inward: bool,
    limit: int | None,
    meanwhile: Callable[[], object] | None,
    events: list[cl.Event],
) -> None:
    """Through a ring of two slots a thread: some are on their way while others are being copied."""
    chunk, threads = chunk_and_threads(runtime, array.nbytes + bool(meanwhile) * array.nbytes // 2)
    chunk = min(chunk, -(-array.nbytes // max(1, threads - 1))) if meanwhile else chunk
    parts = _split(array, min(chunk, limit or chunk))
    threads, queue = min(threads, len(parts) + bool(meanwhile)), runtime.device.queue
    shape = min(2 * threads, len(parts)), max(part.nbytes for _, part in parts)
    slots = host_array(
        runtime, shape, BYTE, shape[0] * shape[1] >= runtime.device.paths.pooled_bytes
    )
    if limit or runtime.device.paths.serial_enqueues:
        move = partial(locked, threading.RLock(), move)
    ring: deque[tuple[list[cl.Event], Array, Array]] = deque()
    unsent = deque(parts)

    def send(slot: Array, at: int, part: Array) -> None:
        events.extend(sent := move(at, slot[: part.nbytes]))
        ring.append((sent, slot, part))

    def upload(lane: int, drawn: Iterator[Part]) -> None:
        for at, part in drawn:
            sent, slot, _ = ring.popleft()
            wait(sent)
            np.ndarray(part.shape, part.dtype, slot)[...] = part
            send(slot, at, part)
            queue.flush()

    def download(lane: int, unused: Iterator[Part]) -> None:
        """A thread that finds the ring empty can go: whoever adds to it looks again."""
        try:
            if meanwhile and not lane:
                meanwhile()
            while arriving := _first_of(ring):
                sent, slot, part = arriving
                wait(sent)
                part[...] = np.ndarray(part.shape, part.dtype, slot)
                if following := _first_of(unsent):
                    send(slot, *following)
                    queue.flush()
        except BaseException:  # so that the others stop too
            unsent.clear()
            raise

    if inward:
        ring.extend(([], slot, slot) for slot in slots)
        share(upload, parts, threads)
        return
    for slot in slots:
        send(slot, *unsent.popleft())
    queue.flush()
    share(download, parts, threads)


def _first_of(items: deque[Any]) -> Any:
    try:
        return items.popleft()
    except IndexError:
        return None


def _split(array: Array, limit: int) -> list[Part]:
    if array.ndim == 2 and array.dtype == BYTE and array.flags.c_contiguous:
        limit = max(limit, array.shape[1])  # the rows of an image stay whole
    parts, at = [], 0
    for key in pieces(array.shape, array.itemsize, limit):
        part = array[key]
        parts.append((at, part))
        at += part.nbytes
    return parts


def wait(events: list[Any]) -> None:
    for event in reversed(events):
        event.wait()
