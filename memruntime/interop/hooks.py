"""The little that pyopencl must do differently for our buffers. For all others nothing changes.

It is put in place when the first buffer is handed out, and not at import.
"""

import functools
import weakref
from typing import Any

import pyopencl as cl

from memruntime.device import driver
from memruntime.errors import ArgumentError, ExportError
from memruntime.interop.leases import Lease
from memruntime.interop.patches import Patches
from memruntime.locking import locked


@functools.cache
def hook_buffers() -> None:
    """`release()` frees the block, and a part keeps it. Buffers cannot be subclassed for that."""
    wrap = Patches().wrap
    wrap(cl.MemoryObject, "release", _releasing)
    wrap(cl.Buffer, "__getitem__", _slicing, innermost=True)
    wrap(cl.Buffer, "get_sub_region", _cutting, innermost=True)
    wrap(cl, "enqueue_map_buffer", keeping_under_maps)


def keeping_under_maps(inner: Any) -> Any:
    """A mapped array keeps what hangs on its buffer. The map count would tell, but rusticl's is 0."""

    def enqueue_map_buffer(queue: Any, buf: Any, *args: Any, **named: Any) -> Any:
        result = inner(queue, buf, *args, **named)
        if kept := list(getattr(buf, "__dict__", {}).values()):
            weakref.finalize(result[0], kept.clear).atexit = False
        return result

    return enqueue_map_buffer


def _releasing(inner: Any) -> Any:
    def release(self: Any) -> None:
        inner(self)
        if isinstance(self, cl.Buffer) and vars(self).pop("memruntime_lease", None):
            vars(self)["memruntime_released"] = True

    return release


def _slicing(inner: Any) -> Any:
    def sliced(self: Any, key: Any) -> Any:
        if not hasattr(self, "memruntime_lease") or not isinstance(key, slice):
            return inner(self, key)
        start, stop, step = key.indices(self.size)
        return _part(self, start, stop - start) if step == 1 else inner(self, key)

    return sliced


def _cutting(inner: Any) -> Any:
    def sub_region(self: Any, origin: Any, size: Any, *flags: Any, **named: Any) -> Any:
        if not hasattr(self, "memruntime_lease"):
            return inner(self, origin, size, *flags, **named)
        return _part(self, origin, size)

    return sub_region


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
    if not runtime.device.memory.sub_buffers.may_overlap and driver.parent_of(whole) is not None:
        raise ExportError(
            "this buffer is itself a part, and on this driver two parts must not overlap; "
            "slice the tensor instead, or export a .copy()"
        )
    lease = Lease(storage, block, parent.start + start)
    lease.parent, lease.queues = parent, parent.queues

    @driver.translated
    def cut() -> Any:
        handle = block.slab.lend(block, lease.start, nbytes, lease)
        return handle or block.slab.new_range(block.offset + lease.start, nbytes)

    return lease.wrap(locked(runtime.lock, cut))
