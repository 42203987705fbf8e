"""One device's books and limit, for all the memory that a pyopencl program has on it.

Each count changes in one statement that makes no call, so neither a thread nor a finaliser can
come between its read and its write.
"""

import gc
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import pyopencl as cl

from memruntime.allocators.buffers import HEADROOM, LOOP_HEADROOM
from memruntime.allocators.stats import Stats, format_bytes
from memruntime.device import driver
from memruntime.errors import OutOfMemoryError

_GRACE_BYTES = 4 << 20
_FAILURE = cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE
_SHORTAGES = _FAILURE, cl.status_code.OUT_OF_HOST_MEMORY, cl.status_code.OUT_OF_RESOURCES
_ErrorRecord: Any = cl._cl._ErrorRecord


class DeviceMemoryError(OutOfMemoryError, cl.MemoryError):
    """Caught by a program that knows only pyopencl, and by one that knows us."""

    __str__ = cl.MemoryError.__str__


def out_of_memory(routine: str, message: str) -> DeviceMemoryError:
    return DeviceMemoryError(_ErrorRecord(routine, _FAILURE, message))


class Cache(Protocol):
    def evict(self) -> bool:
        """Give some idle memory back to the driver. False if there is none."""


class Charge:
    """Counts as live for as long as it lives."""

    __slots__ = ("account", "image_bytes", "nbytes")

    account: Account
    image_bytes: int
    nbytes: int

    def __del__(self) -> None:
        try:
            account = self.account
        except AttributeError:  # it was refused
            return
        account.reserved -= self.nbytes
        account.requested -= self.nbytes
        account.images -= self.image_bytes
        account.live -= 1


class Account:
    def __init__(self, device: cl.Device, limit: int | None) -> None:
        self.device = device
        self.limit = limit
        self.caches: list[weakref.ref[Cache]] = []
        self.requested = self.reserved = self.images = self.live = 0
        self.peak_requested = self.peak_reserved = self.allocations = self.driver_allocations = 0
        self.missed = 0  # bytes that were evicted and then wanted, for which the caches may grow
        self._plenty = device.global_mem_size // 2  # beyond this, nothing is kept idle at growth

    def charge(self, nbytes: int) -> None:
        """For new memory from the driver. Idle buffers make way, and at the limit it raises."""
        self.reserved += nbytes
        self.requested += nbytes
        try:
            if self.reserved > self.requested and self.reserved > _GRACE_BYTES:
                # No `min` or `max`: each call is a noticeable part of a small allocation.
                peak = (
                    self.peak_requested if self.peak_requested > self.requested else self.requested
                )
                earned, ample = HEADROOM * peak + self.missed, LOOP_HEADROOM * peak
                worthwhile = (earned if earned < ample else ample) + _GRACE_BYTES
                most = worthwhile if worthwhile < self._plenty else self._plenty
                if self.reserved > most:
                    self.shrink(most)
            if self.limit is not None and self.reserved > self.limit:
                self._meet_limit(self.limit, nbytes)
        except BaseException:
            self.reserved -= nbytes
            self.requested -= nbytes
            raise
        self.live += 1
        self.allocations += 1
        self.driver_allocations += 1
        if self.requested > self.peak_requested:
            self.peak_requested = self.requested
        if self.reserved > self.peak_reserved:
            self.peak_reserved = self.reserved

    def hold(self, nbytes: int, image_bytes: int = 0) -> Charge:
        """For memory that no cache keeps."""
        held = Charge()
        held.nbytes, held.image_bytes = nbytes, image_bytes
        self.charge(nbytes)
        self.images += image_bytes
        held.account = self
        return held

    def join(self, cache: Cache) -> None:
        self.caches.append(weakref.ref(cache, self.caches.remove))

    def shrink(self, most: float) -> None:
        for reference in self.caches[:]:
            cache = reference()
            while cache is not None and self.reserved > most and cache.evict():
                pass

    def stats(self) -> Stats:
        return Stats(
            requested_bytes=self.requested,
            reserved_bytes=self.reserved,
            peak_requested_bytes=self.peak_requested,
            peak_reserved_bytes=self.peak_reserved,
            allocations=self.allocations,
            driver_allocations=self.driver_allocations,
            idle_bytes=self.reserved - self.requested,
            image_bytes=self.images,
            live_blocks=self.live,
            fixed_bytes=self.requested,
            fixed_reserved_bytes=self.reserved - self.images,
        )

    def _meet_limit(self, limit: int, nbytes: int) -> None:
        if nbytes <= limit:
            self.shrink(limit)
            if self.reserved > limit:
                gc.collect()
                self.shrink(limit)
        if self.reserved > limit:
            raise out_of_memory(
                "allocation",
                f"cannot allocate {nbytes} bytes ({format_bytes(nbytes)}) on {self.device.name}: "
                f"{format_bytes(self.requested - nbytes)} is live in {self.live} blocks, and "
                f"memruntime's limit is {format_bytes(limit)}. Raise the limit, release memory or "
                "work in smaller pieces",
            )


def retry_with_room(accounts: list[Account], error: cl.Error, retry: Callable[[], Any]) -> Any:
    """Try again with no idle memory in the way, if the driver may have failed for lack of memory."""
    if driver.code_of(error) not in _SHORTAGES or isinstance(error, DeviceMemoryError):
        raise error
    for account in accounts:
        account.shrink(0)
    try:
        return retry()
    except cl.MemoryError as again:
        live = format_bytes(sum(account.requested for account in accounts))
        message = f"the driver has no memory left, with {live} live. Release some, or work in "
        raise out_of_memory(again.routine, message + "smaller pieces") from again
