"""usage: unpooled.py MODULE [ARGS...]. Runs it with a driver buffer of exact size for each block.

Oclgrind checks accesses against the bounds of a whole buffer, so it sees no overrun within a slab.
"""

import runpy
import sys

from memruntime.allocators.pool import Pool
from memruntime.storage.allocator import POOLS


class ExactPool(Pool):
    def _open(self, place, key, charged, length, size, image):
        return super()._open(place, key, charged, length, size if self.guard else length, image)


POOLS["pooled"] = ExactPool
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
