"""The little that pyopencl must do differently for our buffers. For all others nothing changes.

It is put in place when the first buffer is handed out, and not at import.
"""

from __future__ import annotations

import functools
from typing import Any

import pyopencl as cl

from memruntime.device import driver
from memruntime.errors import ArgumentError
from memruntime.interop.leases import Lease
from memruntime.locking import locked


@functools.cache
def hook_buffers() -> None:
    """`release()` frees the block, and a part keeps it. Buffers cannot be subclassed for that."""
    buffer: Any = cl.Buffer
    release, get_item, get_sub_region = buffer.release, buffer.__getitem__, buffer.get_sub_region

    def released(self: Any) -> None:
        release(self)
        vars(self).pop("memruntime_lease", None)

    def sliced(self: Any, key: Any) -> Any:
        if not hasattr(self, "memruntime_lease") or not isinstance(key, slice):
            return get_item(self, key)
        start, stop, step = key.indices(self.size)
        return _part(self, start, stop - start) if step == 1 else get_item(self, key)

    def sub_region(self: Any, origin: Any, size: Any, *flags: Any, **named: Any) -> Any:
        if not hasattr(self, "memruntime_lease"):
            return get_sub_region(self, origin, size, *flags, **named)
        return _part(self, origin, size)

    buffer.release, buffer.__getitem__, buffer.get_sub_region = released, sliced, sub_region


@functools.cache
def hook_arrays() -> None:
    """Tells a buffer's lease of each queue that an array over it is made on, or moved to."""
    import pyopencl.array

    array: Any = pyopencl.array.Array
    array.queue, array.base_data = _Observed("queue"), _Observed("base_data")
    add_event = array.add_event

    def added(self: Any, event: Any) -> None:
        add_event(self, event)
        lease = getattr(self.base_data, "memruntime_lease", None)
        if lease is not None and not isinstance(event, cl.UserEvent):
            lease.use_on(event.command_queue)

    array.add_event = added


class _Observed:
    """With no `__get__`, reading the attribute costs what it did."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __set__(self, array: Any, value: Any) -> None:
        attributes = array.__dict__
        attributes[self._name] = value
        lease = getattr(attributes.get("base_data"), "memruntime_lease", None)
        if lease is not None and (queue := attributes.get("queue")) is not None:
            lease.use_on(queue)


def _part(whole: Any, start: int, nbytes: int) -> Any:
    parent: Lease = whole.memruntime_lease
    storage, block = parent.storage, parent.block
    runtime = storage.allocator.runtime
    alignment = runtime.device.memory.alignment
    if start < 0 or nbytes < 1 or start + nbytes > whole.size or start % alignment:
        raise ArgumentError(
            f"cannot cut {nbytes} bytes at {start} from a buffer of {whole.size}; a part is not "
            f"empty, lies within it, and starts at a multiple of {alignment}"
        )
    lease = Lease(storage, block, parent.start + start)
    lease.parent, lease.queues = parent, parent.queues

    @driver.translated
    def cut() -> Any:
        handle = block.slab.lend(block, lease.start, nbytes, lease)
        return handle or block.slab.new_range(block.offset + lease.start, nbytes)

    return lease.wrap(locked(runtime.lock, cut))
