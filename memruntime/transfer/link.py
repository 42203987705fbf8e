"""Moving bytes between a host array and a dense range of the device, as fast as the link allows.

Arrays may have any strides, and move in C order. When any call but `start` returns, the transfer is
over. These are parts of commands, so the lock is held.
"""

import contextlib
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl

from memruntime.device import driver
from memruntime.device.device import Device
from memruntime.device.slabs import HostSlab
from memruntime.host.copies import copy_host
from memruntime.layout.dtypes import BYTE, Array, as_bytes
from memruntime.storage.runtime import Runtime
from memruntime.transfer.staging import Move, parts_of, staged, wait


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
    elif contiguous and not wants_pinning(runtime, array, inward):
        enqueue(queue, buffer, as_bytes(array), base)
    else:
        move = partial(_move_part, enqueue, queue, buffer, base)
        in_parts(runtime, as_bytes(array) if contiguous else array, move, inward)
    slab.after = []


def start(
    device: Device, block: Any, offset: int, array: Array, inward: bool, after: Any = None
) -> list[cl.Event]:
    """Only enqueue it, behind the events `after`. The array is contiguous."""
    buffer, base = block.slab.place(block)
    data, base, streamer = as_bytes(array), base + offset, device.streamer
    if data.nbytes >= streamer.from_bytes and streamer.takes(data.nbytes):  # on every core
        return streamer.exchange(buffer, base, data, inward, after)
    if block.slab.host is not None and np.may_share_memory(block.slab.host, data):
        return [driver.move_row(device.queue, buffer, data, base, inward, after)]
    enqueue = driver.write_buffer if inward else driver.read_buffer
    return [enqueue(device.queue, buffer, data, base, after, False)]


def _move_part(
    enqueue: Any, queue: cl.CommandQueue, buffer: Any, base: int, at: int, data: Array
) -> list[cl.Event]:
    return [enqueue(queue, buffer, data, base + at, None, False)]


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
    flags = map_flags(inward)
    data, _ = driver.map_buffer(queue, buffer, flags, start, (array.nbytes,), BYTE)
    try:
        mapped: Array = np.ndarray(array.shape, array.dtype, data)
        ends = (mapped, array) if inward else (array, mapped)
        copy_host(*ends, runtime.device.paths.large_bytes)
    finally:
        data.base.release(queue).wait()


def map_flags(inward: bool) -> int:
    """Not INVALIDATE, with which an interrupt would leave bytes that are neither old nor new."""
    return cl.map_flags.WRITE if inward else cl.map_flags.READ


def in_parts(
    runtime: Runtime, array: Array, move: Move, inward: bool, limit: int | None = None
) -> None:
    """Hand `array` to `move` in parts: whole rows if it is 2D, of at most `limit` bytes."""
    events: list[cl.Event] = []  # dropping one would also wait, but with the GIL held
    try:
        if not array.flags.c_contiguous or wants_pinning(runtime, array, inward):
            staged(runtime, array, move, inward, limit)
            return
        for at, _, key in parts_of(array.shape, array.dtype, limit or array.nbytes, True):
            events += move(at, as_bytes(array[key]))
        wait(events)
    except BaseException:  # a command whose event was lost must not touch the array later
        with contextlib.suppress(cl.Error):
            runtime.device.queue.finish()
        raise


def wants_pinning(runtime: Runtime, array: Array, inward: bool = True) -> bool:
    paths, spill = runtime.device.paths, runtime.spill
    if array.nbytes < (1 if inward else 2) * paths.chunk_bytes or not paths.pinned_staging:
        return False  # for less, the driver's own staging wins
    return not (runtime.host.is_pinned(array) or (spill and spill.pool.is_pinned(array)))
