"""Memory that the caller made, or another manager did."""

from __future__ import annotations

from typing import Any

import pyopencl as cl

from memruntime.device import driver


def root_of(memory: Any) -> tuple[Any, int]:
    """The whole buffer or image that it is part of, and where in that it starts."""
    if isinstance(memory, cl.Image):
        return memory, 0
    if (lease := getattr(memory, "memruntime_lease", None)) is not None:
        return lease.block.slab.buffer, lease.block.offset + lease.start
    parent = driver.parent_of(memory)
    return (memory, 0) if parent is None else (parent, memory.offset)
