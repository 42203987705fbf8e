"""What keeps memory alive under a handle that was given to other code."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pyopencl as cl

if TYPE_CHECKING:
    from memruntime.runtime import Runtime


class Lease:
    """Hung on an exported object. The export lasts as long as this does."""

    def __init__(self, runtime: Runtime, *held: Any) -> None:
        self._runtime = runtime
        self.held = held

    def __del__(self) -> None:
        # This runs just before the handle is released, and until then no other thread may make a
        # sub-buffer of its range. No call follows the store, so no thread switch does either.
        device = self._runtime.device
        if device.paths.lone_sub_buffers and not device.refusal:
            self._runtime.budget.dropped_later[id(self.held)] = self.held


def leased(inner: Any, lease: Lease) -> Any:
    """A Python object of its own for the driver's object, so that its death can be seen."""
    handle: Any = cl.MemoryObject.from_int_ptr(inner.int_ptr)
    handle.memruntime_lease = lease
    return handle
