"""What keeps memory alive under a handle that was given to other code."""

from __future__ import annotations

import sys
from collections import deque
from functools import partial
from typing import Any

import pyopencl as cl

_MAP_COUNT = cl.mem_info.MAP_COUNT
_still_mapped: deque[tuple[Any, Any]] = deque()


class Lease:
    """Hung on an exported object, to hold its `owner`. The export lasts as long as this does."""

    def __init__(self, owner: Any, inner: Any = None, claim: object = None) -> None:
        self.owner = owner
        self._inner = inner
        self._claim = claim

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        # An array from `map_to_host` holds the driver's object, but not the handle.
        if self._inner is not None and not is_finalizing() and self._inner.get_info(_MAP_COUNT):
            _still_mapped.append((self._inner, self.owner))


def release_unmapped() -> None:
    for _ in range(len(_still_mapped)):
        try:
            inner, owner = _still_mapped.popleft()
        except IndexError:  # another thread took it
            return
        if inner.get_info(_MAP_COUNT):
            _still_mapped.append((inner, owner))


def leased(inner: Any, owner: Any, claim: object = None) -> Any:
    """A Python object of its own for the driver's object, so that its death can be seen."""
    handle: Any = cl.MemoryObject.from_int_ptr(inner.int_ptr)
    handle.memruntime_lease = lease = Lease(owner, inner, claim)
    handle.get_sub_region = partial(_sub_region, inner, lease)
    return handle


def _sub_region(parent: Any, lease: Lease, *arguments: Any, **named: Any) -> Any:
    part = parent.get_sub_region(*arguments, **named)
    part.memruntime_parent_lease = lease
    return part
