"""Page-locking host memory. OpenCL has no call for it, and each vendor honours another idiom."""

import contextlib
from typing import Any

import numpy as np
import pyopencl as cl

from memruntime.device import driver
from memruntime.device.paths import Paths


def pin_pages(queue: cl.CommandQueue, paths: Paths, pages: Any) -> object:
    """Lock contiguous memory, which may be read-only, until the result is dropped.

    This waits for `queue`, so give it one that has no other work. No command may use the result.
    """
    # pyopencl asks for a writable buffer unless the device is to only read it.
    access = cl.mem_flags.READ_ONLY if memoryview(pages).readonly else cl.mem_flags.READ_WRITE
    buffer = driver.create_buffer(queue.context, access | cl.mem_flags.USE_HOST_PTR, 0, pages)
    if paths.pin_by_mapping:
        return _Mapped(queue, buffer)
    # On NVIDIA a map would lock them too, but also take as much memory on the device.
    driver.migrate(queue, [buffer], cl.mem_migration_flags.HOST).wait()
    return buffer


class _Mapped:
    """AMD's driver takes a pointer for pinned only while some part of its buffer is mapped."""

    _map: Any = None

    def __init__(self, queue: cl.CommandQueue, buffer: cl.Buffer) -> None:
        self._buffer = buffer  # it holds the pages, which must outlive the unmap
        self._map = driver.map_buffer(queue, buffer, cl.map_flags.READ, 0, (1,), np.uint8)[0].base

    def __del__(self) -> None:
        if self._map is not None:
            with contextlib.suppress(cl.Error):
                self._map.release().wait()
