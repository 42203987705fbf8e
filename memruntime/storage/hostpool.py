"""Pooled host memory for results and staging: already touched, and page-locked for a discrete GPU."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import sys
import weakref
from collections.abc import Hashable
from math import prod
from typing import Any

import numpy as np
import pyopencl as cl

from memruntime.allocators.budget import Budget
from memruntime.allocators.pooled import PooledPool
from memruntime.device import driver
from memruntime.device.device import Device
from memruntime.errors import OutOfMemoryError
from memruntime.host import forking
from memruntime.layout.dtypes import Array, DType

SHARE_OF_RAM = 8


@functools.cache
def host_budget() -> Budget:
    """One cap for all the managers of the process."""
    if hasattr(os, "sysconf"):
        ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        import psutil

        ram = psutil.virtual_memory().total
    return Budget(ram // SHARE_OF_RAM)


class _Pages(mmap.mmap):
    """The base of the arrays that are handed out, so that they outlive the driver's objects."""

    pinned_for: object = None


class _HostSlab:
    """Private pages: the driver's own pinned memory would stay shared with the child of a fork."""

    def __init__(self, size: int) -> None:
        self._pin: Any = None
        try:
            if sys.platform == "win32":
                self.pages = _Pages(-1, size)
            else:
                self.pages = _Pages(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise OutOfMemoryError(f"the host refused ({error})") from None
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # a kernel without them
                self.pages.madvise(mmap.MADV_HUGEPAGE)

    def pin(self, queue: cl.CommandQueue, owner: object) -> None:
        """The pages stay locked while a buffer over them lives. No command ever uses it."""
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
        try:
            self._pin = driver.create_buffer(queue.context, flags, 0, self.pages)
            # Mapping would lock them too, but also take as much memory on the device.
            driver.migrate(queue, [self._pin], cl.mem_migration_flags.HOST).wait()
        except cl.Error as error:
            raise OutOfMemoryError(f"the driver refused to pin memory ({error})") from None
        self.pages.pinned_for = owner

    def __del__(self) -> None:
        if self._pin is not None:
            self.pages.pinned_for = None


class HostPool:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._pool: PooledPool | None = None
        self._epoch = object()  # marks the pages that are pinned for this pool
        self._retired: list[PooledPool] = []

    @property
    def reserved(self) -> int:
        return 0 if self._pool is None else self._pool.reserved

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """A pooled array, or an ordinary one past the cap. It is the caller's for good."""
        nbytes = prod(shape) * dtype.itemsize
        try:
            with self._device.lock:  # always before the pool's own, even from a finaliser
                pool = self._pool or self._open()
                block = pool.take(nbytes) if nbytes else None
        except OutOfMemoryError:
            block = None
        if block is None:
            return np.empty(shape, dtype)
        array: Array = np.ndarray(shape, dtype, block.slab.memory.pages, block.offset)
        # Every view of the array has it as its base, so it is the last to go.
        weakref.finalize(array, pool.give, block).atexit = False
        return array

    def is_pinned(self, array: Array) -> bool:
        root: Any = array.base
        while isinstance(root, np.ndarray):
            root = root.base
        return isinstance(root, _Pages) and root.pinned_for is self._epoch

    def trim(self) -> None:
        with self._device.lock:
            while self._retired:
                self._retired.pop().close("retired")
            if self._pool is not None:
                self._pool.trim()

    def close(self) -> None:
        self._retire()
        self.trim()

    def forked(self, child: bool) -> None:
        if child:
            for pool in host_budget().pools:
                pool.freeze(forking.REFUSAL)
                forking.keep_for_ever(pool)
        elif self._device.paths.pinned_staging:
            # Before Linux 5.9 the parent's next write moves it off the pages that were pinned.
            self._retire()

    def _retire(self) -> None:
        pool, self._pool, self._epoch = self._pool, None, object()
        if pool is not None:
            self._retired.append(pool)

    def _open(self) -> PooledPool:
        self.trim()
        device, epoch = self._device, self._epoch
        # A queue of its own, so that pinning does not wait for the caller's work.
        queue = cl.CommandQueue(device.context, device.cl) if device.paths.pinned_staging else None

        def create(size: int, image: Hashable | None) -> _HostSlab:
            slab = _HostSlab(size)
            if queue is not None:
                slab.pin(queue, epoch)
            return slab

        self._pool = PooledPool(
            create, alignment=mmap.PAGESIZE, max_slab=device.max_allocation, budget=host_budget()
        )
        return self._pool
