"""Keeping the images of a Storage in step with its bytes.

A mirror is an image of a dense range of the Storage. Some run of its rows may be *stale* (the bytes
changed elsewhere) or *dirty* (only the image has them), never both, and no two dirty mirrors overlap.
Data moves only when a command needs a side that is behind. A texture that has no buffer yet is simply
dirty all over. Where the driver lets an image alias the buffer, it is not tracked at all.

Memory that is exported can change at any time, so every command assumes that it did, and brings it up
to date afterwards.

All of this runs under the device's lock.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyopencl as cl

from memruntime.allocators.blocks import Block, Request
from memruntime.device.device import join_queues
from memruntime.device.formats import Format
from memruntime.errors import ExportError, StateError
from memruntime.host import forking
from memruntime.storage.mirrors import Claim, Mirror, Rows, image_request
from memruntime.transfer.imagekernels import Rect

if TYPE_CHECKING:
    from memruntime.storage.allocator import Allocator


@dataclass(eq=False)
class Exposure:
    """Memory that code outside the library can reach, for as long as `alive()` is not None."""

    alive: Callable[[], object]
    start: int
    stop: int
    mirror: Mirror | None = None  # None: the buffer
    queue: cl.CommandQueue | None = None  # another queue that uses it
    host: bool = False  # the host reads it directly, with no command to wait for


class Tracker:
    """Owns the memory of a Storage that has images or exports. Exported handles keep it alive."""

    __slots__ = (
        "__weakref__",
        "_behind",
        "_by_key",
        "_depth",
        "_longest",
        "_ordered",
        "_prune_at",
        "allocator",
        "block",
        "dead",
        "exposures",
        "foreign",
        "home",
        "mapped",
        "nbytes",
        "owns_block",
        "read_only",
    )

    def __init__(self, allocator: Allocator, nbytes: int, block: Block | None) -> None:
        self.allocator = allocator
        self.nbytes = nbytes
        self.block = block
        self.owns_block = True
        self.home: Mirror | None = None  # the image that the Storage began as
        self.foreign: list[Any] = []  # the caller's own objects, if it began as one of those
        self.read_only = False
        self.mapped = False
        self.exposures: list[Exposure] = []
        self._by_key: dict[tuple[int, Rect, Format], Mirror] = {}
        self._ordered: list[Mirror] = []  # by start, without the aliased ones
        self._longest = 0
        self._prune_at = nbytes  # bytes of new mirrors until the next look for unviewed ones
        self._depth = 0
        self._behind = False  # bringing the exposures up to date failed
        self.dead = False

    def __del__(self) -> None:
        self.dead = True  # in a cycle, another finaliser may still come to use us
        device = self.allocator.device
        if self.exposures and not forking.inherited():
            for exposure in self.exposures:
                if exposure.queue is not None:
                    try:
                        join_queues(device.queue, exposure.queue)
                    except cl.Error:
                        exposure.queue.finish()
        if self.foreign and any(kept.flags & cl.mem_flags.USE_HOST_PTR for kept in self.foreign):
            device.parking.park(self.foreign)  # queued commands may use their host memory
        for mirror in self._by_key.values():
            self._discard(mirror)
        if self.block is not None and self.owns_block:
            self.allocator.give(self.block)

    def begin_as(self, mirror: Mirror, request: Request | None = None) -> None:
        """Make an image the Storage's only memory: the mirror's own, or else one from the pool."""
        if request is not None:
            mirror.block = block = self.allocator.take(request)
            mirror.image = block.slab.memory
        mirror.dirty = 0, mirror.whole[3]
        self.home = self._by_key[0, mirror.whole, mirror.format] = mirror
        self._ordered.append(mirror)
        self._longest = self.nbytes

    def need_block(self) -> Block:
        if self.block is None:
            block = self.allocator.take(Request(0, self.nbytes))
            if self.block is None:
                self.block = block
            else:  # a finaliser inside the allocation got there first
                self.allocator.give(block)
        return self.block

    def mirror(self, format: Format, start: int, width: int, height: int) -> Claim:
        mirror = Mirror(format, start, Rect(0, 0, width, height))
        known = self._by_key.get((start, mirror.whole, format))
        if known is not None:
            return known.claim()
        block, memory = self.need_block(), self.allocator.device.memory
        nbytes, request = mirror.stop - start, image_request(format, width, height, charged=0)
        if self._prune_at < nbytes:
            self.prune()
        if (
            not self.foreign
            and not format.padded
            and memory.can_alias(width, format.texel_bytes, start)
        ):
            mirror.image, mirror.aliased = memory.alias(block, start, nbytes, request.image), True
        else:
            mirror.block = self.allocator.take(request)
            mirror.image = mirror.block.slab.memory
            mirror.stale = 0, height
        known = self._by_key.get((start, mirror.whole, format))
        if known is not None:  # a finaliser inside the allocation got there first
            self._discard(mirror)
            return known.claim()
        claim = mirror.claim()
        self._register(mirror)
        self._prune_at -= nbytes
        self.allocator.runtime.mirrored.add(self)
        return claim

    def prune(self) -> None:
        """Return the images that no view claims."""
        if self._depth or self.mapped or self.dead:
            return
        self.begin()  # also keeps a flush that runs out of memory from pruning again
        try:
            for key, mirror in list(self._by_key.items()):
                if mirror is not self.home and mirror.claimed() is None:
                    self._flush(mirror)
                    del self._by_key[key]
                    self._ordered = [kept for kept in self._ordered if kept is not mirror]
                    self._discard(mirror)
        finally:
            self.end()
        self._prune_at = 2 * self.nbytes + sum(m.stop - m.start for m in self._by_key.values())

    def begin(self) -> None:
        """Start a command. Calls nest, since a command can have several views of one Storage."""
        if self.mapped:
            raise StateError("this Storage is mapped to the host; use it after that `with` block")
        if self.exposures and not self._depth:
            if self._behind:
                self._update_exposures()
            for exposure in self.exposures:
                if exposure.queue is not None:
                    join_queues(self.allocator.device.queue, exposure.queue)
                self.wrote(exposure.start, exposure.stop, exposure.mirror)
            self.exposures = [e for e in self.exposures if e.alive() is not None]
        self._depth += 1

    def end(self) -> None:
        self._depth -= 1
        if self.exposures and not self._depth:
            self._update_exposures()

    def _update_exposures(self) -> None:
        queue = self.allocator.device.queue
        self._behind = True
        self._depth += 1
        try:
            for exposure in self.exposures:
                self.prepare(exposure.start, exposure.stop, exposure.mirror, write=True)
                if exposure.queue is not None:
                    join_queues(exposure.queue, queue)
                if exposure.host:
                    queue.finish()
        finally:
            self._depth -= 1
        self._behind = False

    def expose(self, exposure: Exposure) -> None:
        """Call between `begin` and `end`."""
        for other in self.exposures:
            overlaps = other.start < exposure.stop and exposure.start < other.stop
            if overlaps and other.mirror is not exposure.mirror:
                raise ExportError(
                    "these bytes are already exported as another buffer or image, and two raw "
                    "handles cannot be kept in step; drop the other one, or export a .copy()"
                )
        if exposure.mirror is None:
            self.need_block()
        self.prepare(exposure.start, exposure.stop, exposure.mirror, write=True)
        self.exposures.append(exposure)

    def prepare(
        self, start: int, stop: int, mirror: Mirror | None, write: bool, replace: bool = False
    ) -> None:
        """Make the bytes [start, stop) current in `mirror`, or else in the buffer.

        `replace` promises that all of them are about to be written, so that none needs to move.
        """
        if mirror is None or mirror.aliased:
            self._flush_others(start, stop, None, write, replace)
            return
        if mirror.stale and not (replace and _within(mirror.bytes_of(mirror.stale), start, stop)):
            self._refresh(mirror, mirror.stale)
        if write and not mirror.dirty:
            self._flush_others(mirror.start, mirror.stop, (start, stop), write, replace)

    def wrote(self, start: int, stop: int, mirror: Mirror | None) -> None:
        for other in self._overlapping(start, stop):
            if other is mirror:
                other.stale, other.dirty = None, other.widened(other.dirty, start, stop)
            else:  # what it alone had was either flushed or has just been replaced
                other.stale, other.dirty = other.widened(other.stale, start, stop), None

    def abandon(self, start: int, stop: int, mirror: Mirror | None) -> None:
        """A write failed part of the way. Whatever the bytes now are, all views must agree on them."""
        if mirror is not None and mirror.dirty:
            self.wrote(start, stop, mirror)
            return
        for other in self._overlapping(start, stop):
            if other.dirty:  # it was never flushed, so it has the bytes from before
                other.dirty = other.widened(other.dirty, start, stop)
            else:
                other.stale = other.widened(other.stale, start, stop)

    def _flush_others(
        self, start: int, stop: int, written: Rows | None, write: bool, replace: bool
    ) -> None:
        for other in self._overlapping(start, stop):
            if other.dirty:
                newer = other.bytes_of(other.dirty)
                if replace and _within(newer, *(written or (start, stop))):
                    continue
                if write or (newer[0] < stop and start < newer[1]):
                    self._flush(other)

    def _flush(self, mirror: Mirror) -> None:
        if mirror.dirty:
            start, stop = mirror.bytes_of(mirror.dirty)
            rect = mirror.rect_of(mirror.dirty)
            self.allocator.images.to_buffer(mirror, rect, self.need_block(), start)
            mirror.dirty = None
            traffic = self.allocator.device.traffic
            traffic.syncs_to_buffer += 1
            traffic.synced_bytes += stop - start

    def _refresh(self, mirror: Mirror, rows: Rows) -> None:
        start, stop = mirror.bytes_of(rows)
        self._flush_others(start, stop, None, write=False, replace=False)
        self.allocator.images.from_buffer(mirror, mirror.rect_of(rows), self.need_block(), start)
        mirror.stale = None
        traffic = self.allocator.device.traffic
        traffic.syncs_to_image += 1
        traffic.synced_bytes += stop - start

    def _overlapping(self, start: int, stop: int) -> list[Mirror]:
        mirrors = self._ordered
        if len(mirrors) == 1:
            return mirrors if mirrors[0].start < stop and start < mirrors[0].stop else []
        if len(mirrors) > 4:
            first = bisect_left(mirrors, start - self._longest, key=_start)
            mirrors = mirrors[first : bisect_left(mirrors, stop, key=_start)]
        return [mirror for mirror in mirrors if mirror.start < stop and start < mirror.stop]

    def _register(self, mirror: Mirror) -> None:
        self._by_key[mirror.start, mirror.whole, mirror.format] = mirror
        if not mirror.aliased:
            insort(self._ordered, mirror, key=_start)
            self._longest = max(self._longest, mirror.stop - mirror.start)

    def _discard(self, mirror: Mirror) -> None:
        block, mirror.block, mirror.image = mirror.block, None, None
        if block is not None:
            self.allocator.give(block)


def _start(mirror: Mirror) -> int:
    return mirror.start


def _within(inner: tuple[int, int], start: int, stop: int) -> bool:
    return start <= inner[0] and inner[1] <= stop
