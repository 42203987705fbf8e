"""The same trace on the pooled and naive allocators, and on pyopencl's MemoryPool."""

from collections.abc import Callable

from memruntime.allocators.pool import Pool
from memruntime.allocators.pooled import PooledPool
from memruntime.allocators.replay import Progress, replay
from memruntime.allocators.stats import Stats
from memruntime.allocators.traces import Trace
from memruntime.tools.bins import BIN_BITS, DEFAULT_BITS, binned


def compare(
    trace: Trace, pooled: Stats | None, stage: Callable[[str], Progress]
) -> dict[str, Stats]:
    """Each policy's peaks and counts. `pooled` is the result of that replay, if it is known."""

    def run(pool: Pool) -> Stats:
        replay(trace, pool.take, pool.give, stage(pool.kind))
        return pool.stats()

    def theirs(reserved: int, blocks: int) -> Stats:
        return Stats(
            peak_requested_bytes=naive.peak_requested_bytes,
            peak_reserved_bytes=reserved,
            allocations=naive.allocations,
            driver_allocations=blocks,
        )

    pooled, naive = pooled or run(PooledPool()), run(Pool())
    held = {bits: binned(trace, bits) for bits in BIN_BITS}
    return {
        "pooled": pooled,
        "naive": naive,
        "pyopencl": theirs(*held[DEFAULT_BITS]),
        "pyopencl tuned": theirs(*min(held.values())),
    }
