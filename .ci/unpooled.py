"""usage: unpooled.py MODULE [ARGS...]. Runs it with a driver buffer of exact size for each block.

Oclgrind checks accesses against the bounds of a whole buffer, so it sees no overrun within a slab.
"""

import runpy
import sys

from memruntime.allocators.pool import Pool
from memruntime.storage.heap import POOLS


class ExactPool(Pool):
    def _place(self, block, in_need=False):
        block.size = block.size if self.guard else block.length
        super()._place(block, in_need)


POOLS["pooled"] = ExactPool
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
