"""One run's traffic with the host. On a discrete GPU it does not wait for each transfer."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import pyopencl as cl

from memruntime.allocators.pool import round_up
from memruntime.device import driver
from memruntime.device.memory import locate
from memruntime.host.arrays import as_raw
from memruntime.host.workers import share, usable_threads
from memruntime.layout.dtypes import BYTE, Array, as_bytes
from memruntime.storage.runtime import Runtime
from memruntime.tensor import Tensor
from memruntime.transfer import copying

_LARGEST_STAGED = 8  # times `large_bytes`: the link has threads enough for a larger array
_MOST_STAGED = 128  # likewise, for all of a run's arrays


class Transit:
    """`inputs` and `results` are by id. A result that is there already is to be filled."""

    __slots__ = ("_events", "_runtime", "inputs", "results")

    def __init__(
        self, runtime: Runtime, inputs: dict[Hashable, Any], results: dict[Hashable, Any]
    ) -> None:
        self.inputs = inputs
        self.results = results
        self._runtime = runtime
        self._events: list[cl.Event] = []
        if runtime.device.paths.pinned_staging and len(inputs) > 1:
            self._pin_inputs()

    def upload(self, target: Tensor, source: Any, by_way_of: Tensor | None = None) -> None:
        """`by_way_of` is a buffer as large as a texture `target`."""
        block = (target if by_way_of is None else by_way_of).storage._block
        if block is None or not self._is_pinned(source):
            target.copy_from(source)
            return
        device, (buffer, start) = self._runtime.device, locate(block)
        data = as_bytes(source)
        self._events.append(driver.write_buffer(device.queue, buffer, data, start, None, False))
        device.queue.flush()
        device.traffic.uploaded_bytes += source.nbytes
        if by_way_of is not None:
            target.copy_from(by_way_of)

    def download(self, target: Any, source: Tensor) -> None:
        layout, block = source.layout, source.storage._block
        if block is None or not layout.contiguous or not self._is_pinned(target):
            copying.copy(target, source)
            return
        device, (buffer, start) = self._runtime.device, locate(block)
        data, start = as_bytes(target), start + layout.offset
        self._events.append(driver.read_buffer(device.queue, buffer, data, start, None, False))
        device.traffic.downloaded_bytes += layout.nbytes

    def finish(self) -> None:
        while self._events:
            self._events.pop().wait()

    def _is_pinned(self, data: Any) -> bool:
        return (
            type(data) is np.ndarray
            and self._runtime.host.is_pinned(data)
            and data.flags.c_contiguous
            and data.size > 0
        )

    def _pin_inputs(self) -> None:
        """Arrays that are each too small for threads are copied to pinned memory side by side."""
        paths, host = self._runtime.device.paths, self._runtime.host
        starts, total = {}, 0
        for id, data in self.inputs.items():
            if (
                type(data) is np.ndarray
                and paths.small_bytes < data.nbytes <= _LARGEST_STAGED * paths.large_bytes
                and total + data.nbytes <= _MOST_STAGED * paths.large_bytes
                and not host.is_pinned(data)
            ):
                starts[id] = total
                total += round_up(data.nbytes, 64)
        if len(starts) < 2 or total < paths.large_bytes:
            return
        # Few distinct sizes, so that changing photos do not keep growing the pool.
        pinned = host.empty((1 << (total - 1).bit_length(),), BYTE)
        if not host.is_pinned(pinned):
            return
        pairs = []
        for id, start in starts.items():
            data = self.inputs[id]
            self.inputs[id] = np.ndarray(data.shape, data.dtype, pinned, start)
            pairs.append((self.inputs[id], data))
        share(_copy_pairs, pairs, min(usable_threads(), len(pairs)))


def _copy_pairs(lane: int, pairs: Iterator[tuple[Array, Array]]) -> None:
    for target, source in pairs:
        as_raw(target)[...] = as_raw(source)
