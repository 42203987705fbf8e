"""Moving bytes between a host array and a dense range of the device, as fast as the link allows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyopencl as cl

from memruntime import driver
from memruntime.allocators.blocks import Block
from memruntime.device import Device
from memruntime.dtypes import BYTE, Array, DType, as_bytes
from memruntime.hostpool import HostPool
from memruntime.workers import copy_host, pieces, share, usable_threads

# Enqueues, without blocking, the transfer of some host bytes that start so far into the whole.
Move = Callable[[int, Array], cl.Event]

Part = tuple[int, Array]


class Link:
    """Arrays may have any strides, and move in C order. When a call returns, the transfer is over."""

    def __init__(self, device: Device, host: HostPool, queue: cl.CommandQueue) -> None:
        self.queue = queue
        self.host = host
        self._paths = device.paths
        self._finish = device.finish if queue is device.queue else queue.finish

    def result(self, shape: tuple[int, ...], dtype: DType, nbytes: int) -> Array:
        """A new array to download into."""
        if nbytes < self._paths.pooled_bytes:
            return np.empty(shape, dtype)
        return self.host.empty(shape, dtype)

    def write(self, block: Block, offset: int, array: Array) -> None:
        memory, queue = block.slab.memory, self.queue
        base = block.offset + offset
        if memory.host is not None:
            self._finish()
            target: Array = np.ndarray(array.shape, array.dtype, memory.host, base)
            copy_host(target, array, self._paths.large_bytes)
        elif array.nbytes < self._paths.large_bytes and array.flags.c_contiguous:
            driver.write_buffer(queue, memory.buffer, as_bytes(array), base)
        else:
            self.send(
                _flattened(array),
                lambda at, data: driver.write_buffer(
                    queue, memory.buffer, data, base + at, None, False
                ),
            )

    def read(self, block: Block, offset: int, array: Array) -> None:
        memory, queue = block.slab.memory, self.queue
        base = block.offset + offset
        if memory.host is not None:
            self._finish()
            source: Array = np.ndarray(array.shape, array.dtype, memory.host, base)
            copy_host(array, source, self._paths.large_bytes)
        elif array.nbytes < self._paths.large_bytes and array.flags.c_contiguous:
            driver.read_buffer(queue, memory.buffer, as_bytes(array), base)
        else:
            self.receive(
                _flattened(array),
                lambda at, data: driver.read_buffer(
                    queue, memory.buffer, data, base + at, None, False
                ),
            )

    def send(self, array: Array, move: Move, limit: int | None = None) -> None:
        """Hand `array` to `move` in parts: whole rows if it is 2D, of at most `limit` bytes."""
        self._transfer(array, move, limit, self._send_parts)

    def receive(self, array: Array, move: Move, limit: int | None = None) -> None:
        self._transfer(array, move, limit, self._receive_parts)

    def _transfer(
        self,
        array: Array,
        move: Move,
        limit: int | None,
        staged: Callable[[Move, Array, Iterator[Part]], None],
    ) -> None:
        paths = self._paths
        large = array.nbytes >= paths.large_bytes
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


def _flattened(array: Array) -> Array:
    return as_bytes(array) if array.flags.c_contiguous else array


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
