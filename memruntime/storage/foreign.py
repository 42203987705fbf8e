"""Finding out whose memory a raw buffer or image is."""

from typing import Any

import pyopencl as cl

from memruntime.device import driver
from memruntime.storage.runtime import Runtime


def lease_on(memory: Any, runtime: Runtime) -> Any:
    """That of the export which this is, if any. Another object for one of ours gets it too."""
    lease = getattr(memory, "memruntime_lease", None)
    if lease is None and (known := runtime.exported.get(memory.int_ptr)):
        lease = next(filter(None, (each() for each in list(known.values()))), None)
        if lease is not None:
            memory.memruntime_lease = lease
    return lease


def root_of(memory: Any) -> tuple[Any, int]:
    """The whole buffer or image that it is part of, and where in that it starts."""
    if isinstance(memory, cl.Image):
        return memory, 0
    if (lease := getattr(memory, "memruntime_lease", None)) is not None:
        return lease.block.slab.buffer, lease.block.offset + lease.start
    parent = driver.parent_of(memory)
    return (memory, 0) if parent is None else (parent, memory.offset)
