"""Moving bytes between a host array and a dense range of the device, as fast as the link allows."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyopencl as cl

from memruntime.allocators.blocks import Block
from memruntime.device import driver
from memruntime.device.device import Device
from memruntime.device.memory import locate
from memruntime.host.workers import copy_host, pieces, share, usable_threads
from memruntime.layout.dtypes import BYTE, Array, DType, as_bytes
from memruntime.storage.hostpool import HostPool

# Enqueues, without blocking, the transfer of some host bytes that start so far into the whole.
# Only one thread is in it at a time.
Move = Callable[[int, Array], cl.Event]

Part = tuple[int, Array]


class Link:
    """Arrays may have any strides, and move in C order. When a call returns, the transfer is over.

    Call with the device's lock held.
    """

    def __init__(self, device: Device, host: HostPool, queue: cl.CommandQueue) -> None:
        self.queue = queue
        self.host = host
        self._paths = device.paths
        self._streamer = device.streamer
        self._finish = device.finish if queue is device.queue else queue.finish

    def result(self, shape: tuple[int, ...], dtype: DType, nbytes: int) -> Array:
        """A new array to download into."""
        if nbytes < self._paths.pooled_bytes:
            return np.empty(shape, dtype)
        return self.host.empty(shape, dtype)

    def write(self, block: Block, offset: int, array: Array) -> None:
        memory, base = block.slab.memory, block.offset + offset
        if memory.host is None:
            self._by_queue(driver.write_buffer, self.send, block, offset, array)
            return
        self._finish()
        target: Array = np.ndarray(array.shape, array.dtype, memory.host, base)
        if array.nbytes < self._paths.large_bytes:
            target[...] = array
        else:
            self._large_shared(block, offset, target, array, inward=True)

    def read(self, block: Block, offset: int, array: Array) -> None:
        memory, base = block.slab.memory, block.offset + offset
        if memory.host is None:
            self._by_queue(driver.read_buffer, self.receive, block, offset, array)
            return
        self._finish()
        source: Array = np.ndarray(array.shape, array.dtype, memory.host, base)
        if array.nbytes < self._paths.large_bytes:
            array[...] = source
        else:
            self._large_shared(block, offset, source, array, inward=False)

    def _large_shared(
        self, block: Block, offset: int, shared: Array, array: Array, inward: bool
    ) -> None:
        streamer = self._streamer
        huge = array.nbytes >= 2 * streamer.from_bytes  # below that, threads alone do as well
        if (
            huge
            and array.flags.c_contiguous
            and not np.may_share_memory(array, shared)
            and streamer.takes(array.nbytes)
        ):
            buffer, start = locate(block)
            streamer.exchange(buffer, start + offset, as_bytes(shared), as_bytes(array), inward)
        else:
            copy_host(*((shared, array) if inward else (array, shared)), self._paths.large_bytes)

    def _by_queue(
        self, enqueue: Any, in_parts: Any, block: Block, offset: int, array: Array
    ) -> None:
        buffer, base = locate(block)
        base += offset
        queue, contiguous = self.queue, array.flags.c_contiguous
        if contiguous and array.nbytes < self._paths.large_bytes:
            enqueue(queue, buffer, as_bytes(array), base)
        else:
            in_parts(
                as_bytes(array) if contiguous else array,
                lambda at, data: enqueue(queue, buffer, data, base + at, None, False),
            )

    def send(self, array: Array, move: Move, limit: int | None = None) -> None:
        """Hand `array` to `move` in parts: whole rows if it is 2D, of at most `limit` bytes."""
        with self._settled_on_failure():
            self._transfer(array, move, limit, self._send_parts)

    def receive(self, array: Array, move: Move, limit: int | None = None) -> None:
        with self._settled_on_failure():
            self._transfer(array, move, limit, self._receive_parts)

    @contextlib.contextmanager
    def _settled_on_failure(self) -> Iterator[None]:
        """A command whose event was lost on the way must not touch the caller's array later."""
        try:
            yield
        except BaseException:
            with contextlib.suppress(cl.Error):
                self._finish()
            raise

    def _transfer(
        self,
        array: Array,
        move: Move,
        limit: int | None,
        staged: Callable[[Move, Array, Iterator[Part]], None],
    ) -> None:
        paths = self._paths
        large = array.nbytes >= 2 * paths.chunk_bytes  # for less, the driver's own staging wins
        wants_pinning = large and paths.pinned_staging and not self.host.is_pinned(array)
        if array.flags.c_contiguous and not wants_pinning:
            events = []
            try:
                for at, part in _split(array, limit or array.nbytes):
                    events.append(move(at, as_bytes(part)))
            finally:
                _wait(events)
            return
        threads = usable_threads() if large else 1
        # Each part costs a few hand-overs of the GIL, so small transfers still use large ones.
        chunk = min(paths.chunk_bytes, max(paths.chunk_bytes // 2, array.nbytes // threads))
        parts = _split(array, min(chunk, limit or chunk))
        threads = min(threads, len(parts))
        shape = threads, 2 if len(parts) > threads else 1, max(part.nbytes for _, part in parts)
        slots = self.result(shape, BYTE, shape[0] * shape[1] * shape[2])
        move = _serialised(move)
        share(lambda lane, drawn: staged(move, slots[lane], drawn), parts, threads)

    def _send_parts(self, move: Move, slots: Array, parts: Iterator[Part]) -> None:
        """Fill one slot while the other is on its way."""
        in_flight: list[cl.Event] = []
        try:
            for turn, (at, part) in enumerate(parts):
                if len(in_flight) == len(slots):
                    in_flight.pop(0).wait()
                slot = slots[turn % len(slots), : part.nbytes]
                np.ndarray(part.shape, part.dtype, slot)[...] = part
                in_flight.append(move(at, slot))
                self.queue.flush()
        finally:
            _wait(in_flight)

    def _receive_parts(self, move: Move, slots: Array, parts: Iterator[Part]) -> None:
        """Empty one slot while the other is on its way."""
        in_flight: list[tuple[cl.Event, Array, Array]] = []

        def deliver() -> None:
            event, slot, part = in_flight.pop(0)
            event.wait()
            part[...] = np.ndarray(part.shape, part.dtype, slot)

        try:
            for turn, (at, part) in enumerate(parts):
                slot = slots[turn % len(slots), : part.nbytes]
                in_flight.append((move(at, slot), slot, part))
                self.queue.flush()
                if len(in_flight) == len(slots):
                    deliver()
            while in_flight:
                deliver()
        finally:
            _wait([event for event, _, _ in in_flight])


def _serialised(move: Move) -> Move:
    """PoCL 3 crashes if two threads enqueue on one buffer at once."""
    turn = threading.Lock()

    def alone(at: int, data: Array) -> cl.Event:
        with turn:
            return move(at, data)

    return alone


def _split(array: Array, limit: int) -> list[Part]:
    if array.ndim == 2 and array.dtype == BYTE and array.flags.c_contiguous:
        limit = max(limit, array.shape[1])  # the rows of an image stay whole
    parts, at = [], 0
    for key in pieces(array.shape, array.itemsize, limit):
        part = array[key]
        parts.append((at, part))
        at += part.nbytes
    return parts


def _wait(events: list[Any]) -> None:
    """Dropping such an event would also wait, but with the GIL held."""
    for event in reversed(events):
        event.wait()
