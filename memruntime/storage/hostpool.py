"""Pooled host memory: already touched, and page-locked for a discrete GPU.

Each array has pages of its own, so one that the caller keeps holds about its own size.
"""

import contextlib
import functools
import mmap
import sys
import threading
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from numpy.lib.array_utils import byte_bounds

from memruntime.allocators.blocks import NoBacking, Slab
from memruntime.allocators.budget import Budget
from memruntime.allocators.pooled import PooledPool
from memruntime.device.device import Device
from memruntime.device.pinning import pin_pages
from memruntime.errors import OutOfMemoryError
from memruntime.host import forking
from memruntime.host.limits import memory_limit
from memruntime.layout.dtypes import BYTE, Array, DType
from memruntime.layout.spans import Spans
from memruntime.locking import locked

SHARE_OF_RAM = 8


@functools.cache
def host_budget() -> Budget:
    """One cap on results and staging, for all the managers of the process."""
    return Budget(memory_limit() // SHARE_OF_RAM)


class Pinned(NamedTuple):
    """Addresses of the caller's own that are page-locked while `lock` lives."""

    start: int
    stop: int
    lock: object


class _Pages(mmap.mmap):
    """The base of the arrays that are handed out, so that they outlive the driver's objects."""

    pinned_for: object = None


class _PagesSlab(Slab):
    """Private pages: the driver's own pinned memory would stay shared with the child of a fork."""

    __slots__ = ("lock", "pages")

    def __init__(self, size: int) -> None:
        self.lock: object = None
        super().__init__(size)
        try:
            if sys.platform == "win32":
                self.pages = _Pages(-1, size)
            else:
                self.pages = _Pages(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise OutOfMemoryError(f"the host refused ({error})") from None
        with contextlib.suppress(OSError, AttributeError):  # a system without them
            self.pages.madvise(mmap.MADV_HUGEPAGE)  # type: ignore[attr-defined,unused-ignore]

    def __del__(self) -> None:
        if getattr(self, "lock", None) is not None:
            self.pages.pinned_for = None


class _PagesBacking(NoBacking):
    def __init__(self, device: Device, epoch: object) -> None:
        self._paths = device.paths
        self._queue = device.new_queue() if device.paths.pinned_staging else None
        self._context = device.context
        self._epoch = epoch

    def create(self, size: int, image: Hashable | None) -> Slab:
        slab = _PagesSlab(size)
        if self._queue is not None:
            try:
                slab.lock = pin_pages(self._queue, self._paths, slab.pages)
            except cl.Error as error:
                raise OutOfMemoryError(f"the driver refused to pin memory ({error})") from None
            slab.pages.pinned_for = self._epoch
        return slab

    def may_move(self) -> bool:
        return False


# Not `weakref.finalize`, which keeps a block for ever if it is interrupted.
_lent: dict[int, tuple[weakref.ref[Array], PooledPool, Any]] = {}  # by the reference's id


def _take_back(watch: weakref.ref[Array], lent: Any = _lent) -> None:
    if entry := lent.pop(id(watch), None):
        entry[1].give(entry[2])


class HostPool:
    """With a `cap` it has a budget of its own."""

    def __init__(self, device: Device, lock: threading.RLock, cap: int | None = None) -> None:
        self.pinned: Spans[Pinned] = Spans()
        self.cap = cap
        self.ring: Array | None = None  # kept from one staged transfer to the next
        self._device = device
        self._lock = lock  # always taken before the pool's own, even from a finaliser
        self._budget = None if cap is None else Budget(cap, lock)
        self._pool: PooledPool | None = None
        self._epoch = object()  # marks the pages that are pinned for this pool
        self._retired: list[PooledPool] = []

    @property
    def reserved(self) -> int:
        return sum(pool.reserved for pool in (self._pool, *self._retired) if pool is not None)

    @property
    def spare(self) -> int:
        """What its cap leaves."""
        if self._pool is not None:
            locked(self._lock, self._pool.settle)
        return (self._budget or host_budget()).spare

    def take(self, nbytes: int, shape: Any = None, dtype: DType = BYTE) -> Array:
        """An array that is the caller's for good. Raises `OutOfMemoryError` past the cap."""
        pool = self._pool or locked(self._lock, self._open)
        block: Any = locked(self._lock, pool.take, nbytes)
        array: Array = np.ndarray(nbytes if shape is None else shape, dtype, block.slab.pages)
        # Every view of the array has it as its base, so it is the last to go.
        watch = weakref.ref(array, _take_back)
        _lent[id(watch)] = watch, pool, block
        return array

    def is_surely_pinned(self, array: Array) -> bool:
        """Only our own pages. NVIDIA silently fails to lock a file's, or any that it has already."""
        root: Any = array.base
        while isinstance(root, np.ndarray):
            root = root.base
        return isinstance(root, _Pages) and root.pinned_for is self._epoch

    def is_pinned(self, array: Array) -> bool:
        if self.is_surely_pinned(array):
            return True
        if not self.pinned.classes:
            return False
        start, stop = byte_bounds(array)
        return any(
            p.start <= start and stop <= p.stop for p in self.pinned.overlapping(start, stop)
        )

    def recover_lost(self) -> None:
        for watch, _, _ in list(_lent.values()):
            if watch() is None:
                _take_back(watch)
        if (pool := self._pool) is not None:
            locked(self._lock, pool.recover_lost)

    def trim(self) -> None:
        self.ring = None
        locked(self._lock, self._trim)

    def close(self) -> None:
        self._retire()
        self.trim()

    def forked(self, child: bool) -> None:
        if child:
            for pool in (self._budget or host_budget()).pools:
                pool.freeze(forking.REFUSAL)
                forking.keep_for_ever(pool)
        elif self._device.paths.pinned_staging:
            # Before Linux 5.9 the parent's next write moves it off the pages that were pinned.
            self._retire()

    def _trim(self) -> None:
        while self._retired:
            self._retired.pop().close("retired")
        if self._pool is not None:
            self._pool.trim(compact=False)

    def _retire(self) -> None:
        pool, self._pool, self._epoch = self._pool, None, object()
        self.pinned, self.ring = Spans(), None
        if pool is not None:
            self._retired.append(pool)

    def _open(self) -> PooledPool:
        if self._pool is None:
            self._trim()
            self._pool = PooledPool(
                _PagesBacking(self._device, self._epoch),
                alignment=mmap.PAGESIZE,
                max_slab=self._device.max_allocation,
                budget=self._budget or host_budget(),
                whole=True,
            )
        return self._pool
