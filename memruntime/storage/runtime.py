"""What a manager's allocators and tensors share, and what happens when memory runs out.

It refers to them only weakly. With no cycles, dropping the last tensor returns the memory at once.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pyopencl as cl

from memruntime.allocators.blocks import Block
from memruntime.allocators.budget import Budget
from memruntime.allocators.stats import format_bytes
from memruntime.device import driver
from memruntime.device.device import Device
from memruntime.errors import OutOfMemoryError
from memruntime.host import forking
from memruntime.storage.hostpool import HostPool
from memruntime.transfer.imagekernels import ImageKernels
from memruntime.transfer.link import Link

if TYPE_CHECKING:
    from memruntime.storage.allocator import Allocator
    from memruntime.storage.coherence import Tracker

_CLOSED = "the manager is closed; download results before close(), or make a new MemoryManager"
_HOLDERS_SHOWN = 5


class Runtime:
    def __init__(self, device: Device, limit: int | None, debug: bool, record: bool) -> None:
        self.device = device
        self.debug = debug
        self.record = record
        self.budget = Budget(limit, device.lock)
        self.host = HostPool(device)
        self.link = Link(device, self.host, device.queue)
        self.image_kernels = ImageKernels(device)
        self.allocators: weakref.WeakValueDictionary[str, Allocator] = weakref.WeakValueDictionary()
        self.mirrored: weakref.WeakSet[Tracker] = weakref.WeakSet()  # may hold unviewed images
        self.adopted: weakref.WeakValueDictionary[int, Tracker] = weakref.WeakValueDictionary()
        self.manager: Callable[[], Any] = lambda: None
        forking.watchers.add(self)

    def finish(self) -> None:
        self.device.check_open()
        try:
            self.device.finish()
        except cl.Error as error:
            raise driver.translate(error) from error

    def drop_unviewed_images(self) -> None:
        try:
            with self.device.lock:
                for tracker in list(self.mirrored):
                    tracker.prune()
        except cl.Error as error:
            raise driver.translate(error) from error

    def rescue(self, retry: Callable[[], Block], nbytes: int) -> Block:
        """Drop the caches and retry; then collect garbage too. Raises with the numbers."""
        for collect in (False, True):
            if collect:
                gc.collect()
                self.drop_unviewed_images()
            for allocator in list(self.allocators.values()):
                allocator.source.settle()
                allocator.pool.trim()
            self.host.trim()
            self.finish()  # a driver frees memory only after the commands that use it
            try:
                return retry()
            except OutOfMemoryError as error:
                cause = str(error)
        raise OutOfMemoryError(self._explain(nbytes, cause))

    def close(self) -> None:
        if self.device.refusal:
            return
        try:
            self.finish()
            for allocator in list(self.allocators.values()):
                allocator.source.settle()
        finally:
            self.device.refusal = _CLOSED
            for pool in self.budget.pools:
                pool.close(_CLOSED)
            self.host.close()
            self.device.parking.close()

    def before_fork(self) -> None:
        """At the child's exit, Intel's runtime would wait for ever for what was still queued."""
        with contextlib.suppress(cl.Error):
            self.device.finish()

    def forked(self, child: bool) -> None:
        self.host.forked(child)
        if child:
            self.device.refusal = forking.REFUSAL
            self.device.lock = threading.RLock()  # its owner may be a thread that is gone
            forking.keep_for_ever((self, self.budget.pools))
            for pool in self.budget.pools:
                pool.freeze(forking.REFUSAL)

    def _explain(self, nbytes: int, cause: str) -> str:
        holders = [
            (block.length, allocator.label(block))
            for allocator in list(self.allocators.values())
            for block in allocator.pool.contents()[1]
        ]
        largest = ", ".join(
            f"{format_bytes(size)}{label}"
            for size, label in sorted(holders)[: -_HOLDERS_SHOWN - 1 : -1]
        )
        limit = self.budget.limit
        bound = self.device.cl.global_mem_size if limit is None else limit
        return (
            f"cannot allocate {nbytes} bytes ({format_bytes(nbytes)}): {cause}. "
            f"{format_bytes(sum(size for size, _ in holders))} is live in {len(holders)} blocks, "
            f"and {format_bytes(self.budget.reserved)} is reserved, of "
            f"{'a device' if limit is None else 'a limit'} of {format_bytes(bound)}. "
            f"Largest holders: {largest or 'none'}. "
            f"Release tensors{'' if limit is None else ', raise limit='} or work in smaller pieces"
        )


@atexit.register
def _finish_work_in_flight() -> None:
    """A driver can crash if its library is unloaded under a running kernel."""
    for watcher in list(forking.watchers):
        if isinstance(watcher, Runtime):
            watcher.device.parking.close()
