"""Moving bytes between a host array and a dense range of the device, as fast as the link allows.

Arrays may have any strides, and move in C order. When a call returns, the transfer is over. These
are parts of commands, so the lock is held.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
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
# Only one thread is in it at a time.
Move = Callable[[int, Array], list[cl.Event]]

Part = tuple[int, Array]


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
    elif contiguous and array.nbytes < paths.large_bytes:
        enqueue(queue, buffer, as_bytes(array), base)
    else:
        in_parts(
            runtime,
            as_bytes(array) if contiguous else array,
            lambda at, data: [enqueue(queue, buffer, data, base + at, None, False)],
            inward,
        )
    slab.after = []


def _large_shared(
    runtime: Runtime, block: Any, offset: int, shared: Array, array: Array, inward: bool
) -> None:
    device = runtime.device
    huge = array.nbytes >= 2 * device.streamer.from_bytes  # below that, threads alone do as well
    on_device = block.slab.address
    if huge and on_device and array.flags.c_contiguous and device.streamer.takes(array.nbytes):
        buffer, start = block.slab.place(block)
        device.streamer.exchange(buffer, start + offset, as_bytes(shared), as_bytes(array), inward)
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
    runtime: Runtime, array: Array, move: Move, inward: bool, limit: int | None = None
) -> None:
    """Hand `array` to `move` in parts: whole rows if it is 2D, of at most `limit` bytes."""
    events: list[cl.Event] = []  # dropping one would also wait, but with the GIL held
    try:
        if array.flags.c_contiguous and not wants_pinning(runtime, array):
            for at, part in _split(array, limit or array.nbytes):
                events += move(at, as_bytes(part))
            wait(events)
        else:
            _staged(runtime, array, move, inward, limit)
    except BaseException:  # a command whose event was lost must not touch the array later
        with contextlib.suppress(cl.Error):
            runtime.device.queue.finish()
        raise


def wants_pinning(runtime: Runtime, array: Array) -> bool:
    paths = runtime.device.paths
    large = array.nbytes >= 2 * paths.chunk_bytes  # for less, the driver's own staging wins
    return large and paths.pinned_staging and not runtime.host.is_pinned(array)


def chunk_and_threads(runtime: Runtime, nbytes: int) -> tuple[int, int]:
    """Each part costs a few hand-overs of the GIL, so small transfers still use large ones."""
    most = runtime.device.paths.chunk_bytes
    threads = usable_threads() if nbytes >= 2 * most else 1
    return min(most, max(most // 2, nbytes // threads)), threads


def _staged(runtime: Runtime, array: Array, move: Move, inward: bool, limit: int | None) -> None:
    """Each thread copies through two slots: one is on its way while it works on the other."""
    chunk, threads = chunk_and_threads(runtime, array.nbytes)
    parts = _split(array, min(chunk, limit or chunk))
    threads = min(threads, len(parts))
    shape = threads, 2 if len(parts) > threads else 1, max(part.nbytes for _, part in parts)
    pooled = shape[0] * shape[1] * shape[2] >= runtime.device.paths.pooled_bytes
    slots, queue = host_array(runtime, shape, BYTE, pooled), runtime.device.queue
    turn = threading.RLock()  # PoCL 3 crashes if two threads enqueue on one buffer at once

    def job(lane: int, drawn: Iterator[Part]) -> None:
        in_flight: list[tuple[list[cl.Event], Array, Array]] = []

        def complete() -> None:
            events, staged, part = in_flight[0]
            wait(events)
            if not inward:
                part[...] = staged
            del in_flight[0]

        try:
            for count, (at, part) in enumerate(drawn):
                if len(in_flight) == shape[1]:
                    complete()
                slot = slots[lane, count % shape[1], : part.nbytes]
                staged: Array = np.ndarray(part.shape, part.dtype, slot)
                if inward:
                    staged[...] = part
                in_flight.append((locked(turn, move, at, slot), staged, part))
                queue.flush()
            while in_flight:
                complete()
        finally:
            wait([event for events, _, _ in in_flight for event in events])

    share(job, parts, threads)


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
