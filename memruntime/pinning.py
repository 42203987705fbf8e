"""Page-locking host memory, so that a discrete GPU reads and writes it with no copy in between."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyopencl as cl

from memruntime import driver
from memruntime.dtypes import Array


class Pinner:
    def __init__(self, queue: cl.CommandQueue) -> None:
        self._context = queue.context
        # A queue of its own, so that pinning does not wait for the caller's work.
        self._queue = cl.CommandQueue(self._context, queue.device)

    def pin(self, memory: Any) -> Any:
        """The pages stay locked while the result lives. No command ever uses it."""
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
        buffer = driver.create_buffer(self._context, flags, 0, memory)
        # Mapping would lock the pages too, but also take as much memory on the device.
        driver.migrate(self._queue, [buffer], cl.mem_migration_flags.HOST).wait()
        return buffer


def root_of(array: Array) -> Any:
    """What owns the array's memory."""
    root: Any = array
    while isinstance(root, np.ndarray) and root.base is not None:
        root = root.base
    return root


def can_pin_in_place(array: Array) -> bool:
    """Only NumPy's own heap memory: not a file, nor what another library may have locked."""
    root = root_of(array)
    return isinstance(root, np.ndarray) and root.flags.owndata and array.flags.writeable
