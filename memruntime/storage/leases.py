"""What keeps memory alive under a handle that was given to other code."""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from functools import partial
from typing import Any

import pyopencl as cl

from memruntime.allocators.blocks import Block

_MAP_COUNT = cl.mem_info.MAP_COUNT
_still_mapped: deque[Lease] = deque()


class Lease:
    """Hung on an exported object, to hold its `owner`. The export lasts as long as this does."""

    def __init__(
        self, owner: Any, inner: Any = None, block: Block | None = None, claim: object = None
    ) -> None:
        self.owner = owner
        self._inner = inner
        self._claim = claim
        self._block = block if block and block.slab.memory.factory.lone_sub_buffers else None
        if self._block is not None:
            self._block.lent += 1

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        # An array from `map_to_host` holds the driver's object, but not the handle.
        if self._inner is not None and not is_finalizing() and self._inner.get_info(_MAP_COUNT):
            _still_mapped.append(Lease(self.owner, self._inner, self._block))
        # The handle is released right after this. With no call in between, no thread can switch in
        # and make a sub-buffer that overlaps it.
        self.owner = self._inner = None
        if self._block is not None:
            self._block.lent -= 1


def release_unmapped() -> None:
    """Each lease that is dropped looks again whether its memory is mapped."""
    for _ in range(len(_still_mapped)):
        with contextlib.suppress(IndexError):  # another thread took it
            _still_mapped.popleft()


def leased(inner: Any, owner: Any, block: Block | None, claim: object = None) -> Any:
    """A Python object of its own for the driver's object, so that its death can be seen."""
    handle: Any = cl.MemoryObject.from_int_ptr(inner.int_ptr)
    handle.memruntime_lease = lease = Lease(owner, inner, block, claim)
    handle.get_sub_region = partial(_sub_region, lease)
    return handle


def _sub_region(lease: Lease, *arguments: Any, **named: Any) -> Any:
    part = lease._inner.get_sub_region(*arguments, **named)
    part.memruntime_parent_lease = lease
    return part
