"""The device's side of a pool: its slabs, the moves between them, and when they are really gone."""

import time
from collections import Counter
from collections.abc import Hashable
from typing import Any

import numpy as np

from memruntime.allocators.blocks import Slab
from memruntime.device import driver
from memruntime.device.slabs import HostSlab
from memruntime.errors import OutOfMemoryError
from memruntime.host.limits import return_freed_memory
from memruntime.layout.dtypes import BYTE
from memruntime.storage.runtime import Runtime

_FREED_KEPT, _FREED_SHARE = 2 << 20, 32  # at least this, or this share of the pools
_BYTES_A_SECOND = 16e9  # so that returning memory costs about what its first touch did


class DeviceBacking:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._device = runtime.device
        self._releases = runtime.device.memory.releases
        self._account = object()
        self._freed: Counter[int] = Counter()  # sizes that the C library may still hold
        self._freed_bytes = 0
        self._worth_returning: float = _FREED_KEPT

    @property
    def lingering(self) -> int:
        return self._releases.lingering.get(self._account, 0)

    def create(self, size: int, image: Hashable | None) -> Slab:
        if self._freed[size]:
            self._count_freed(size, -1)
        elif self._freed_bytes:
            self._return_freed()
        return self._device.memory.create(size, image)

    def release(self, slab: Any) -> None:
        if slab.after != [] and not self._runtime.drained:  # first, in case of an interrupt
            self._releases.hold(slab.host, self._account, slab.size)
        slab.discard()
        if self._device.memory.on_host:
            self._count_freed(slab.size, 1)

    @driver.translated
    def collect(self, wait: bool) -> None:
        (self._releases.wait if wait else self._releases.collect)()
        self._device.memory.sub_buffers.collect()

    def may_move(self) -> bool:
        return not (self._runtime.depth or self._device.refusal)

    @driver.translated
    def move(self, block: Any, slab: Any, offset: int) -> None:
        old, nbytes = block.slab, self._extent(block)
        self._runtime.drained = False
        old.recall_handles()
        target, to = slab.span(offset, nbytes)
        if isinstance(old, HostSlab):
            driver.write_buffer(self._device.queue, target, old.host, to)
        else:
            source, of = old.span(block.offset, nbytes)
            self._device.streamer.copy_buffer(target, to, source, of, nbytes)

    @driver.translated
    def to_host(self, block: Any) -> Slab:
        try:
            data = np.empty(self._extent(block), BYTE)
        except MemoryError:
            raise OutOfMemoryError("the host has no room for a move either") from None
        buffer, start = block.slab.span(block.offset, data.nbytes)
        driver.read_buffer(self._device.queue, buffer, data, start)
        block.slab.recall_handles()
        self._runtime.stranded = True
        stand_in = HostSlab(data)
        stand_in.size = block.size
        return stand_in

    def _count_freed(self, size: int, count: int) -> None:
        self._freed[size] += count
        self._freed_bytes += size * count

    def _return_freed(self) -> None:
        """Before growing by a size that the C library is not known to have at hand."""
        budget = self._runtime.budget
        kept = max(self._worth_returning, budget.reserved // _FREED_SHARE)
        if budget.limit is not None:
            kept = min(kept, max(_FREED_KEPT, budget.limit // 8))
        if self._freed_bytes - self.lingering > kept:
            return_freed_memory()
            self._freed.clear()
            self._freed_bytes, start = self.lingering, time.thread_time()
            return_freed_memory()  # again, to time its walk through the program's own holes
            self._worth_returning = max(_FREED_KEPT, (time.thread_time() - start) * _BYTES_A_SECOND)

    def _extent(self, block: Any) -> int:
        return int(block.size if self._runtime.debug else block.length)
