"""Large blocking transfers, on the program's own queue and by the library's fast paths.

pyopencl itself moves the first and the last few bytes. So it is pyopencl that checks the call,
waits for what comes before it, and makes the event.
"""

import contextlib
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from memruntime.device import driver
from memruntime.device.device import Device
from memruntime.device.paths import Paths
from memruntime.dropin.results import Results
from memruntime.errors import DeviceError, OutOfMemoryError, StateError
from memruntime.host import forking
from memruntime.host.copies import copy_host
from memruntime.host.workers import usable_threads
from memruntime.layout.dtypes import BYTE, Array
from memruntime.storage.runtime import Runtime
from memruntime.transfer import link
from memruntime.transfer.staging import Move

Triple = tuple[int, int, int]

_RANKS: dict[int, int] = {cl.mem_object_type.IMAGE2D: 2, cl.mem_object_type.IMAGE3D: 3}
_EARLY = (cl.profiling_info.QUEUED, cl.profiling_info.SUBMIT, cl.profiling_info.START)
_END = cl.profiling_info.END
_PROFILING = cl.command_queue_properties.PROFILING_ENABLE
_PROFILES_KEPT = 1 << 14
_UNMAP_SECONDS = 1
_NO_SERVICES: Any = None  # there are no tensors to serve


class _Inside(threading.local):
    active = False


inside = _Inside()  # the queues that are made meanwhile are ours, and use no array
_beginnings: OrderedDict[tuple[int, int], dict[Any, int]] = OrderedDict()  # by event and its end


def least_bytes() -> int:
    """Below this, no device has a faster path, unless its thresholds have been set by hand."""
    return 1 if os.environ.get("MEMRUNTIME_PATHS") else Paths.large_bytes


def as_ours(work: Callable[..., Any], *arguments: Any) -> Any:
    was = inside.active
    try:
        inside.active = True
        return work(*arguments)
    finally:
        inside.active = was


class Link:
    """One device's paths and pooled host memory."""

    def __init__(self, context: cl.Context, device: cl.Device) -> None:
        self.queue = cl.CommandQueue(context, device)
        opened = Device(None, self.queue, None, False)
        self.paths = opened.paths
        self._runtime = Runtime(opened, _NO_SERVICES, None, None, False, False)
        self._results = Results(self._runtime)

    @staticmethod
    def open(context: cl.Context, device: cl.Device) -> Link | None:
        try:
            made: Link = as_ours(Link, context, device)
        except cl.Error, DeviceError, OutOfMemoryError, StateError:
            return None
        return made

    def result(self, shape: tuple[int, ...], dtype: Any) -> Array:
        array: Array = as_ours(self._results.take, shape, dtype)
        return array

    @property
    def host_bytes(self) -> int:
        return self._runtime.host.reserved

    def trim(self) -> None:
        self._results.trim()

    def close(self) -> None:
        """A result that outlives this would otherwise keep the idle ones."""
        if not forking.inherited():
            self._runtime.host.close()

    def stages(self, data: Array, inward: bool = True) -> bool:
        return link.wants_pinning(self._runtime, data, inward)

    def fill(self, buffer: Any, host: Any) -> None:
        """A new buffer, which no queue knows of yet."""
        write = driver.write_buffer
        if not self.with_buffer(write, self.queue, buffer, host, 0, None, True):
            write(self.queue, buffer, host).wait()

    def with_buffer(
        self, plain: Any, queue: Any, buffer: Any, host: Any, at: int, wait_for: Any, inward: bool
    ) -> Any:
        """The event, or None with nothing done. `plain` is pyopencl's own function."""
        data = bytes_of(host, inward)
        if data is None or type(at) is not int or not isinstance(buffer, cl.MemoryObjectHolder):
            return None
        maps = self._maps(data, buffer, self.paths.mapped_buffers or self.paths.mapped_images)
        if not (maps or self.stages(data, inward)) or buffer.type != cl.mem_object_type.BUFFER:
            return None
        if not 0 <= at <= buffer.size - data.nbytes or buffer.flags & cl.mem_flags.USE_HOST_PTR:
            return None
        first = plain(queue, buffer, data[:1], at, wait_for)
        queue = _after(first, queue)
        if maps:
            mapped, _ = driver.map_buffer(queue, buffer, _map_flags(inward), at, data.shape, BYTE)
            self._copy_mapped(queue, mapped, mapped, data, inward)
        else:
            enqueue = driver.write_buffer if inward else driver.read_buffer

            def move(start: int, part: Array) -> list[cl.Event]:
                return [enqueue(queue, buffer, part, at + start, None, False)]

            self._staged(queue, data, move, inward)
        last = plain(queue, buffer, data[-1:], at + data.nbytes - 1)
        return _spanning(queue, first, last, buffer if maps else None)

    def with_image(
        self, plain: Any, queue: Any, image: Any, call: ImageCall, host: Any, inward: bool
    ) -> Any:
        data, box = bytes_of(host, inward), _box(image, call)
        if data is None or box is None or data.nbytes < box.nbytes:
            return None
        data = data[: box.nbytes]
        maps = self._maps(data, image, self.paths.mapped_images)
        if not (maps or self.stages(data, inward)) or image.flags & cl.mem_flags.USE_HOST_PTR:
            return None
        first = plain(queue, image, box.origin, (1, 1, 1), host, 0, 0, call.wait_for)
        queue = _after(first, queue)
        _, height, depth = box.region
        if maps:
            start, event, pitch, plane_pitch = driver.map_image(
                *(queue, image, _map_flags(inward), box.origin, box.region),
                *((1,), BYTE, "C", None, None, False),
            )
            event.wait()
            shape = depth, height, box.row_bytes
            mapped = np.lib.stride_tricks.as_strided(start, shape, (plane_pitch, pitch, 1))
            self._copy_mapped(queue, start, mapped, data.reshape(shape), inward)
        else:
            enqueue = driver.write_image if inward else driver.read_image

            def move(start: int, part: Array) -> list[cl.Event]:
                return [
                    enqueue(queue, image, origin, region, part[skip:], 0, 0, None, False)
                    for skip, origin, region in box.pieces(start, part.nbytes)
                ]

            plane = height * box.row_bytes
            unit = plane if plane <= self.paths.chunk_bytes else box.row_bytes
            self._staged(queue, data.reshape(-1, unit), move, inward)
        last = plain(queue, image, box.origin, (1, 1, 1), host)
        return _spanning(queue, first, last, image if maps else None)

    def _maps(self, data: Array, memory: Any, possible: bool) -> bool:
        """A mapping pays only by being copied on several cores."""
        if not possible or data.nbytes < 2 * self.paths.large_bytes or usable_threads() < 2:
            return False
        return not memory.map_count and driver.parent_of(memory) is None

    def _copy_mapped(self, queue: Any, held: Any, mapped: Array, data: Array, inward: bool) -> None:
        try:
            target, source = (mapped, data) if inward else (data, mapped)
            copy_host(target, source, self.paths.large_bytes)
        finally:
            held.base.release(queue)

    def _staged(self, queue: Any, data: Array, move: Move, inward: bool) -> None:
        def flushed(start: int, part: Array) -> list[cl.Event]:
            events = move(start, part)
            queue.flush()
            return events

        try:
            as_ours(link.in_parts, self._runtime, data, flushed, inward)
        except BaseException:  # a command whose event was lost must not touch the slots later
            with contextlib.suppress(cl.Error):
                queue.finish()
            raise


class ImageCall(NamedTuple):
    origin: Any
    region: Any
    pitches: tuple[Any, Any]
    wait_for: Any


class _Box(NamedTuple):
    origin: Triple
    region: Triple
    row_bytes: int

    @property
    def nbytes(self) -> int:
        return self.row_bytes * prod(self.region[1:])

    def pieces(self, start: int, nbytes: int) -> Iterator[tuple[int, Triple, Triple]]:
        """The boxes that these whole rows make, each with its offset from `start`."""
        (x, y, z), (width, height, _) = self.origin, self.region
        first, count, done = start // self.row_bytes, nbytes // self.row_bytes, 0
        while done < count:
            plane, row = divmod(first + done, height)
            rows = min(count - done, height - row)
            planes = (count - done) // height if rows == height else 1
            yield done * self.row_bytes, (x, y + row, z + plane), (width, rows, planes)
            done += rows * planes


def _box(image: Any, call: ImageCall) -> _Box | None:
    """None unless it lies within a 2D or 3D image, and is dense on the host."""
    if not isinstance(image, cl.Image) or image.type not in _RANKS:
        return None
    origin, region = _triple(call.origin, 0), _triple(call.region, 1)
    if origin is None or region is None:
        return None
    extent = image.width, image.height, image.depth or 1
    if not all(0 <= at < at + n <= end for at, n, end in zip(origin, region, extent, strict=True)):
        return None
    row_bytes = region[0] * image.element_size
    dense = _is_dense(call.pitches, row_bytes, region[1] * (_RANKS[image.type] == 3))
    return _Box(origin, region, row_bytes) if dense else None


def fills_exactly(host: Any, format: Any, shape: Any, pitches: Any) -> bool:
    """Whether `host` is all the texels of such an image, densely."""
    region, pitches = _triple(shape, 1), _triple(() if pitches is None else pitches, 0)
    if region is None or pitches is None or pitches[2] or len(shape) < 2:
        return False
    try:
        row_bytes = region[0] * format.itemsize
    except cl.Error, AttributeError:
        return False
    dense = _is_dense(pitches, row_bytes, region[1] * (len(shape) == 3))
    return dense and bool(host.nbytes == row_bytes * region[1] * region[2])


def _is_dense(pitches: Any, row_bytes: int, height: int) -> bool:
    wanted = row_bytes, row_bytes * height
    return all(isinstance(p, int) and p in (0, w) for p, w in zip(pitches, wanted, strict=False))


def _triple(numbers: Any, fill: int) -> Any:
    if not isinstance(numbers, tuple | list) or len(numbers) > 3:
        return None
    whole = all(isinstance(number, int | np.integer) for number in numbers)
    return (*map(int, numbers), fill, fill, fill)[:3] if whole else None


def bytes_of(host: Any, inward: bool) -> Array | None:
    """In the order of memory, as pyopencl takes them. None for what it would refuse."""
    try:
        view = memoryview(host)
        if view.readonly and not inward:
            return None
        if not isinstance(host, np.ndarray):
            return np.frombuffer(view, BYTE)
        # Its base stays the array, by which pinned memory is known.
        return np.ndarray(view.nbytes, BYTE, host if view.c_contiguous else host.T)
    except TypeError, ValueError, BufferError, AttributeError:
        return None


def _map_flags(inward: bool) -> Any:
    return cl.map_flags.WRITE_INVALIDATE_REGION if inward else cl.map_flags.READ


def _after(first: Any, queue: Any) -> Any:
    """The queue for the rest, once the host array is ours to read.

    A blocking write may return before its turn, while an earlier command has yet to fill the array.
    The program's own object warns after its `with` block, and in a map that warning crashes.
    """
    first.wait()
    known = getattr(queue, "memruntime_queue", None)
    return queue if known is None else known.handle


def _wait_until_unmapped(memory: Any) -> None:
    """PoCL 3.0 lowers the count only after it has let the next commands run."""
    deadline = time.monotonic() + _UNMAP_SECONDS  # another thread may have mapped it meanwhile
    while memory.map_count and time.monotonic() < deadline:
        time.sleep(1e-5)


def _spanning(queue: Any, first: Any, last: Any, mapped: Any) -> Any:
    """`last`, whose profile will say that it began when `first` did."""
    last.wait()  # a blocking write may return as soon as the driver has copied the bytes
    if mapped is not None:
        _wait_until_unmapped(mapped)
    if queue.properties & _PROFILING:
        with contextlib.suppress(cl.Error, KeyError):
            times = {name: first.get_profiling_info(name) for name in _EARLY}
            _beginnings[last.int_ptr, last.get_profiling_info(_END)] = times
            if len(_beginnings) > _PROFILES_KEPT:
                _beginnings.popitem(last=False)
    return last


def whole_profile(inner: Any) -> Any:
    """For `NannyEvent.get_profiling_info`. An event takes no attribute."""

    def get_profiling_info(self: Any, name: Any) -> Any:
        time = inner(self, name)
        if _beginnings and name in _EARLY:
            return _beginnings.get((self.int_ptr, inner(self, _END)), {}).get(name, time)
        return time

    return get_profiling_info
