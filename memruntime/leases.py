"""What keeps memory alive under a handle that was given to other code."""

from __future__ import annotations

from typing import Any

import pyopencl as cl

from memruntime.allocators.blocks import Block


class Lease:
    """Hung on an exported object. The export lasts as long as this does.

    `block` is given where a sub-buffer of it must never overlap another.
    """

    def __init__(self, block: Block | None, *held: Any) -> None:
        self._block = block
        self.held = held
        if block is not None:
            block.lent += 1

    def __del__(self) -> None:
        # The handle is released right after this. With no call in between, no thread can switch in.
        self.held = ()
        if self._block is not None:
            self._block.lent -= 1


def leased(inner: Any, lease: Lease) -> Any:
    """A Python object of its own for the driver's object, so that its death can be seen."""
    handle: Any = cl.MemoryObject.from_int_ptr(inner.int_ptr)
    handle.memruntime_lease = lease
    return handle
