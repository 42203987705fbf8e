"""Copies too large for a CPU's cache, on all its cores and with stores that bypass the cache.

`memcpy` does that only for hundreds of megabytes, and on one core. The kernel is twice as fast, but
has to be built, so it is used once enough has been copied the slow way to have paid for that.
"""

import mmap
import struct
from typing import Any

import pyopencl as cl

from memruntime.device import driver
from memruntime.device.kernels import Builtins, KernelStock, enqueue, source_beside
from memruntime.device.paths import Paths
from memruntime.errors import BuildError
from memruntime.host.limits import compiler_has_room
from memruntime.layout.dtypes import BYTE, Array

SOURCE = source_beside(__file__)

_PLAN = struct.Struct("3q")
_RUN = 256 << 10


class Streamer:
    def __init__(self, queue: cl.CommandQueue, builtins: Builtins, paths: Paths) -> None:
        self.from_bytes: float = paths.stream_bytes if paths.streamed_copies else float("inf")
        self._queue = queue
        self._builtins = builtins
        self._unpaid = paths.stream_after_bytes
        self._kernels: KernelStock | None = None

    def takes(self, nbytes: int) -> bool:
        """Whether to stream a copy of `from_bytes` or more."""
        if self._kernels is None:
            self._unpaid -= nbytes
            try:
                if self._unpaid < 0 and compiler_has_room():
                    self._kernels = self._builtins.get(SOURCE, "stream", f"-DRUN={_RUN}")
            except BuildError:  # plain copies must work without a compiler
                self.from_bytes = float("inf")
        return self._kernels is not None

    def copy_buffer(self, target: Any, to: int, source: Any, of: int, nbytes: int) -> None:
        """A copy on the device, streamed if that pays."""
        if nbytes >= self.from_bytes and self.takes(nbytes):
            self.copy(target, to, source, of, nbytes)
        else:
            driver.copy_buffer(self._queue, source, target, nbytes, of, to)

    def copy(self, target: Any, to: int, source: Any, of: int, nbytes: int) -> cl.Event:
        assert self._kernels is not None
        plan = _PLAN.pack(of, to, nbytes)
        grid = (-(-nbytes // _RUN),), (1,), None
        return enqueue(self._queue, self._kernels.bind(grid, (source, target), plan))

    def exchange(
        self, buffer: Any, start: int, data: Array, inward: bool, after: Any = None
    ) -> list[cl.Event]:
        """Enqueue a copy from host bytes or to them. The last event keeps them alive."""
        # Intel's runtime would copy host memory that is not aligned, so the ends go apart.
        queue, flags = self._queue, cl.mem_flags
        first = min(-data.ctypes.data % mmap.PAGESIZE, len(data) - 1)
        last = len(data) - 1 - (len(data) - 1 - first) % mmap.PAGESIZE
        events = [driver.move_row(queue, buffer, data[: first or 1], start, inward, after)]
        if first < last:
            access = flags.READ_ONLY if inward else flags.READ_WRITE
            host = driver.create_buffer(
                queue.context, access | flags.USE_HOST_PTR, 0, data[first:last]
            )
            if inward:
                self.copy(buffer, start + first, host, 0, last - first)
            else:
                self.copy(host, 0, buffer, start + first, last - first)
                # Only a mapping makes it certain that the host's bytes are the buffer's.
                mapped, _ = driver.map_buffer(
                    queue, host, cl.map_flags.READ, 0, (last - first,), BYTE, is_blocking=False
                )
                mapped.base.release(queue)
        return [*events, driver.move_row(queue, buffer, data[last:], start + last, inward, None)]
