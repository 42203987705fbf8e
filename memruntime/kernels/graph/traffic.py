"""One run's traffic with the host: its inputs, its downloads, and the transfers under way."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from memruntime.allocator import Allocator
from memruntime.allocators.blocks import WHOLE, Request
from memruntime.allocators.pool import round_up
from memruntime.host import arrays
from memruntime.host.copies import copy_pairs, pieces
from memruntime.host.workers import usable_threads
from memruntime.kernels import batch
from memruntime.kernels.batch import Spec
from memruntime.layout.dtypes import BYTE, Array, as_bytes
from memruntime.layout.layout import Layout, layout_of
from memruntime.storage.shortage import host_array
from memruntime.storage.storage import View
from memruntime.transfer import asynchronous, copying
from memruntime.transfer.handle import Stage

_LARGEST_GATHERED = 8  # times `large_bytes`: the link has threads enough for a larger array
_MOST_GATHERED = 128  # likewise, for all of a run's arrays


class Run:
    """A run that is `waited` for can use the caller's arrays until it ends. Another takes copies."""

    def __init__(self, allocator: Allocator, inputs: dict[Hashable, Any], waited: bool) -> None:
        self.inputs = inputs
        self.stages: list[Stage] = []
        self.downloads: dict[Hashable, Array] = {}
        self._allocator, self._runtime, self._waited = allocator, allocator.runtime, waited
        self._paths = paths = allocator.device.paths
        self._copied: set[Hashable] = set()
        if paths.side_queues if not waited else paths.pinned_staging and len(inputs) > 1:
            self._copy_inputs()

    def upload(self, id: Hashable, target: View, spec: Spec) -> None:
        source = self.inputs[id]
        if isinstance(spec, tuple):
            batch.send(target, spec, source)
        elif id in self._copied and self._overlaps(source.nbytes):
            staging = self._own_buffer(target.layout)
            self.stages += asynchronous.start(staging, source, inward=True, overlap=True)
            copying.copy(target, staging)
        elif id in self._copied or (self._waited and self._is_pinned(source)):
            self.stages += asynchronous.start(target, source, inward=True, overlap=False)
        else:
            copying.copy(target, source)

    def download(self, id: Hashable, source: View, whole: Layout, start: int | None = None) -> None:
        """All of a result, or its bytes from `start` on."""
        if id not in self.downloads:
            pooled = whole.nbytes >= self._paths.pooled_bytes
            self.downloads[id] = host_array(self._runtime, whole.shape, whole.dtype, pooled)
        target, layout = self.downloads[id], source.layout
        if start is not None:
            target = np.ndarray(layout.shape, layout.dtype, as_bytes(target), start)
        if self._waited and not self._is_pinned(target):
            copying.copy(target, source)
            return
        overlap = self._overlaps(target.nbytes)
        if overlap:
            source, in_graph = self._own_buffer(layout), source
            copying.copy(source, in_graph)
        self.stages += asynchronous.start(source, target, inward=False, overlap=overlap)

    def _overlaps(self, nbytes: int) -> bool:
        return not self._waited and self._paths.side_queues and nbytes >= self._paths.pooled_bytes

    def _own_buffer(self, like: Layout) -> View:
        """Outside the arena, so that it can be filled or emptied while another run works there."""
        storage = self._allocator.storage(Request(0, like.nbytes, placement=WHOLE), like.nbytes)
        return View(storage, layout_of(like.shape, like.dtype))

    def _is_pinned(self, data: Any) -> bool:
        pins = self._paths.pinned_staging and type(data) is np.ndarray
        return pins and self._runtime.host.is_pinned(data)

    def _copy_inputs(self) -> None:
        """Side by side into pooled memory, on all threads, though each may be too small for them."""
        paths, starts, total = self._paths, {}, 0
        for id, data in self.inputs.items():
            if type(data) is not np.ndarray or not data.size:
                continue
            mid_sized = paths.small_bytes < data.nbytes <= _LARGEST_GATHERED * paths.large_bytes
            wanted = not self._waited or (mid_sized and not self._is_pinned(data))
            if wanted and total + data.nbytes <= _MOST_GATHERED * paths.large_bytes:
                starts[id], total = total, total + round_up(data.nbytes, 64)
        if not starts or (self._waited and (len(starts) < 2 or total < paths.large_bytes)):
            return
        # Few distinct sizes, so that changing photos do not keep growing the pool.
        size = round_up(total, max(1, 1 << total.bit_length() >> 3))
        pooled = host_array(self._runtime, (size,), BYTE, size >= paths.pooled_bytes)
        pairs = []
        for id, start in starts.items():
            data = self.inputs[id]
            own = self.inputs[id] = np.ndarray(
                data.shape, data.dtype.newbyteorder("="), pooled, start
            )
            if data.dtype.names:
                arrays.assign(own, data)
                continue
            keys = pieces(data.shape, data.itemsize, max(paths.chunk_bytes // 2, total // 64))
            pairs += [(own[key], data[key]) for key in keys]
        copy_pairs(pairs, min(usable_threads(), len(pairs), 1 + total // paths.pooled_bytes))
        self._copied.update(starts)
