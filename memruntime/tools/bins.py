"""What pyopencl's MemoryPool holds for a trace. It keeps a freed block for its own bin of sizes."""

from typing import Any

import numpy as np
from pyopencl import _cl

from memruntime.allocators.traces import Trace

DEFAULT_BITS = 4
BIN_BITS = 0, 1, 2, 3, 6, 8, DEFAULT_BITS  # the settings of `leading_bits_in_bin_id` to try


def binned(trace: Trace, bits: int) -> tuple[int, int]:
    """The bytes and the blocks. Each bin ends up with as many as it ever had in use at once."""
    pool: Any = _cl._TestMemoryPool(bits)  # its own bins, with no allocator behind them
    sizes, size_of_row = np.unique(trace.size, return_inverse=True)
    rounded = [pool.alloc_size(pool.bin_number(size)) for size in sizes.tolist()]
    bin_sizes, bin_of_size = np.unique(np.array(rounded, np.uint64), return_inverse=True)
    bins = np.tile(bin_of_size[size_of_row], 2)
    order = np.lexsort((np.concatenate([trace.upper, trace.lower]), bins))
    in_use = np.where(order < len(size_of_row), -1, 1).cumsum()  # at one time, frees come first
    most = np.zeros(len(bin_sizes), np.int64)
    np.maximum.at(most, bins[order], in_use)
    blocks = most.tolist()
    return sum(map(int.__mul__, bin_sizes.tolist(), blocks, strict=True)), sum(blocks)
