"""The same trace on the pooled and naive allocators, and on pyopencl's MemoryPool."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from pyopencl import _cl

from memruntime.allocators.pool import Pool
from memruntime.allocators.pooled import PooledPool
from memruntime.allocators.replay import Progress, replay
from memruntime.allocators.stats import Stats
from memruntime.allocators.traces import Trace


class BinnedPool:
    """The books of pyopencl's MemoryPool, which keeps a freed block for its own bin of sizes.

    The bins are pyopencl's own, from a pool that has no allocator behind it.
    """

    def __init__(self) -> None:
        self._bins: Any = _cl._TestMemoryPool()
        self._held: Counter[int] = Counter()
        self.reserved = self.driver_allocations = 0

    def take(self, size: int) -> int:
        """The size of the block that serves the request."""
        rounded: int = self._bins.alloc_size(self._bins.bin_number(size))
        if self._held[rounded]:
            self._held[rounded] -= 1
        else:
            self.reserved += rounded
            self.driver_allocations += 1
        return rounded

    def give(self, rounded: int) -> None:
        self._held[rounded] += 1


def compare(
    trace: Trace, pooled: Stats | None, stage: Callable[[str], Progress]
) -> dict[str, Stats]:
    """Each policy's peaks and counts. `pooled` is the result of that replay, if it is known."""

    def run(pool: Pool) -> Stats:
        replay(trace, pool.take, pool.give, stage(pool.kind))
        return pool.stats()

    pooled, naive, binned = pooled or run(PooledPool()), run(Pool()), BinnedPool()
    replay(trace, binned.take, binned.give, stage("pyopencl"))
    theirs = Stats(
        peak_requested_bytes=naive.peak_requested_bytes,
        peak_reserved_bytes=binned.reserved,
        allocations=naive.allocations,
        driver_allocations=binned.driver_allocations,
    )
    return {"pooled": pooled, "naive": naive, "pyopencl": theirs}
