"""The books that every policy keeps. With no policy on top, this is the naive allocator.

Each request then gets a slab of its own, which goes back to the driver when the block is freed.

A free never blocks: it leaves the block in `_recent` or `_returned` with one atomic operation, and
whoever next holds the lock settles it. A request for exactly what was just freed is served from
those, mostly without the lock. Any other request first settles everything. So the live bytes can reach a
new peak only under the lock, and the fast path has no books to keep.
"""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

from memruntime.allocators.blocks import Block, Key, Slab, WholeBuffer
from memruntime.allocators.budget import Budget
from memruntime.allocators.stats import Stats, format_bytes
from memruntime.errors import ArgumentError, CorruptionError, OutOfMemoryError, StateError

# Slabs lie this far apart in one address space, so that holes of different slabs never touch.
SLAB_SPACING = 1 << 64

Create = Callable[[int, Hashable | None], Any]
Rescue = Callable[[Callable[[], Block], int], Block]
T = TypeVar("T")

_TWINS_SOUGHT = 4
_LARGEST_TWIN = 256 << 10  # larger blocks waste less if they are merged and placed anew
_NO_SLAB = Slab(0, 0, None)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Pool:
    """`create(size, image)` gets memory from the driver, or raises `OutOfMemoryError`.

    `rescue(retry, nbytes)` is called, outside the lock, when a request cannot be met.
    """

    kind = "naive"

    def __init__(
        self,
        create: Create = lambda size, image: None,
        *,
        alignment: int = 512,
        max_slab: int = 1 << 62,
        budget: Budget | None = None,
        guard: int = 0,
        rescue: Rescue | None = None,
    ) -> None:
        self.alignment = alignment
        self.max_slab = max_slab
        self.guard = guard
        self.budget = budget or Budget()
        self.slabs: dict[int, Slab] = {}
        self.live: dict[Block, None] = {}
        self.requested = self.reserved = 0
        self.peak_requested = self.peak_reserved = 0
        self.allocations = self.driver_allocations = 0
        self._create = create
        self._rescue = rescue
        self._addresses = itertools.count(SLAB_SPACING, SLAB_SPACING)
        self._recent: dict[Key, Block] = {}
        self._returned: deque[Block] = deque()
        self._caching = False
        self._refusal: str | None = None
        self._lock = self.budget.lock
        self._busy = False  # the lock's owner is in the middle of a change
        self.budget.join(self)

    def take(self, key: Key) -> Block:
        block = self._recent.pop(key, None)
        if block is None:
            block = self._take_twin(key) if self._returned else None
            if block is None:
                return self._take_new(key)
        self.allocations += 1
        block.name = None
        return block

    def give(self, block: Block) -> None:
        if not self._caching:
            self._returned.append(block)
            if self._lock.acquire(blocking=False):
                try:
                    self.settle()
                finally:
                    self._lock.release()
        elif self._recent.setdefault(block.key, block) is not block:
            self._returned.append(block)

    def settle(self) -> None:
        self._exclusively(self._drop_idle if self._refusal else bool)

    def trim(self) -> None:
        self._exclusively(self._drop_idle)

    def close(self, reason: str) -> None:
        """Refuse new requests, and return memory to the driver as it is freed."""
        self._refusal = reason
        self._caching = False
        self.trim()

    def freeze(self, reason: str) -> None:
        """As `close`, but touch neither the driver nor a lock: for the child of a fork."""
        self._refusal = reason
        self._caching = False
        self._recent = {}
        self._lock = threading.RLock()
        self._busy = True

    def reset_peaks(self) -> None:
        with self._lock:
            self.settle()
            self.peak_requested, self.peak_reserved = self.requested, self.reserved

    def contents(self) -> tuple[list[Slab], list[Block]]:
        """The slabs and the live blocks at one moment."""
        with self._lock:
            self.settle()
            return list(self.slabs.values()), list(self.live)

    def stats(self) -> Stats:
        slabs, blocks = self.contents()
        requested = sum(block.charged for block in blocks)
        occupied = sum(block.size for block in blocks)
        mirrors = sum(block.size for block in blocks if not block.charged)
        in_use = sum(slab.size for slab in {block.slab for block in blocks})
        reserved = sum(slab.size for slab in slabs)
        return Stats(
            requested_bytes=requested,
            reserved_bytes=reserved,
            peak_requested_bytes=self.peak_requested,
            peak_reserved_bytes=self.peak_reserved,
            allocations=self.allocations,
            driver_allocations=self.driver_allocations,
            rounding_bytes=occupied - mirrors - requested,
            mirror_bytes=mirrors,
            fragmented_bytes=in_use - occupied,
            idle_bytes=reserved - in_use,
            image_bytes=sum(slab.size for slab in slabs if slab.is_image),
            live_blocks=len(blocks),
        )

    def validate(self) -> None:
        """Check every invariant, and raise `CorruptionError` for the first that fails."""
        broken = self._exclusively(self._broken_invariants)
        if broken:
            raise CorruptionError(f"the {self.kind} pool is corrupt: {broken[0]}")

    def _take_twin(self, key: Key) -> Block | None:
        """`_recent` holds one block of each size. Any more of that size are among the returned."""
        with self._lock:
            returned = self._returned
            for _ in range(0 if self._busy or not self._caching else _TWINS_SOUGHT):
                if not returned:
                    break
                block = returned.pop()
                if block.key == key and block.size <= _LARGEST_TWIN:
                    return block
                returned.appendleft(block)
        return None

    def _take_new(self, key: Key) -> Block:
        charged, length, image = (key, key, None) if isinstance(key, int) else key
        if self._refusal:
            raise StateError(self._refusal)
        if length < 0:
            raise ArgumentError(f"cannot allocate {length} bytes; a size is 0 or more")
        if length > self.max_slab:
            raise OutOfMemoryError(
                f"cannot allocate {length} bytes: the device's largest allocation is "
                f"{self.max_slab} bytes ({format_bytes(self.max_slab)}); split the data"
            )
        size = min(image.size, self.max_slab) if isinstance(image, WholeBuffer) else length
        if length and image is None:
            size += self.guard + -(length + self.guard) % self.alignment
            if size > self.max_slab:
                size = self.max_slab

        try:
            return self._attempt(key, charged, length, size, image)
        except OutOfMemoryError:
            if self._rescue is None:
                raise
        return self._rescue(partial(self._attempt, key, charged, length, size, image), length)

    def _attempt(self, *request: Any) -> Block:
        block = self._exclusively(self._open, type(self)._place, *request)
        # None: this is a finaliser inside an allocation, so leave the policy's state alone.
        return block or self._open(Pool._place, *request)

    def _open(
        self,
        place: Callable[[Any, int, int, Hashable | None], tuple[Slab, int]],
        key: Key,
        charged: int,
        length: int,
        size: int,
        image: Hashable | None,
    ) -> Block:
        slab, offset = place(self, charged, size, image) if size else (_NO_SLAB, 0)
        block = Block(key, charged, length, slab, offset, size if size < slab.size else slab.size)
        self.live[block] = None
        self.allocations += 1
        self.requested += charged
        if self.requested > self.peak_requested:
            self.peak_requested = self.requested
        return block

    def _exclusively(self, change: Callable[..., T], *arguments: Any) -> T | None:
        """Settle the frees and then run `change`. Does nothing from inside another change."""
        with self._lock:
            if self._busy:
                return None
            try:
                self._busy = True
                self._settle_frees()
                return change(*arguments)
            except OutOfMemoryError:
                raise
            except BaseException:  # an interrupt can land between any two lines
                self._rebuild()
                raise
            finally:
                self._busy = False

    def _settle_frees(self) -> None:
        recent, returned = self._recent, self._returned
        while recent:
            try:
                returned.append(recent.popitem()[1])
            except KeyError:  # another thread took the last one
                break
        for _ in range(len(returned)):
            block = returned.popleft()
            if block.lent:  # its handle is being released just now
                returned.append(block)
                continue
            del self.live[block]
            self.requested -= block.charged
            block.handle = block.alias = None  # they must not outlive the range's next owner
            if block.size:
                self._vacate(block)

    def _acquire(self, size: int, image: Hashable | None = None) -> Slab:
        self.budget.check(size)
        slab = Slab(next(self._addresses), size, self._create(size, image), image)
        self.budget.check(size)  # a finaliser may have allocated meanwhile
        self.slabs[slab.address] = slab
        self.reserved += size
        self.driver_allocations += 1
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return slab

    def _release(self, slab: Slab) -> None:
        del self.slabs[slab.address]
        self.reserved -= slab.size

    def _acquire_unrounded(self, charged: int, size: int) -> Slab:
        """Rounding must not push a request that fits past the limit."""
        fits_only_exactly = charged and not self.guard and not self.budget.allows(size)
        return self._acquire(charged if fits_only_exactly else size)

    # What a policy overrides.

    def _place(self, charged: int, size: int, image: Hashable | None) -> tuple[Slab, int]:
        if image is None:
            return self._acquire_unrounded(charged, size), 0
        return self._acquire(size, image), 0

    def _vacate(self, block: Block) -> None:
        self._release(block.slab)

    def _drop_idle(self) -> None:
        pass

    def _rebuild(self) -> None:
        """Derive all other state from `live` and `slabs`."""
        in_use = {block.slab.address for block in list(self.live)}
        self.slabs = {address: self.slabs[address] for address in in_use if address}
        self.requested = sum(block.charged for block in list(self.live))
        self.reserved = sum(slab.size for slab in list(self.slabs.values()))

    def _broken_invariants(self) -> list[str]:
        blocks = sorted(self.live, key=lambda block: (block.slab.address, block.offset))
        placed = [block for block in blocks if block.size]
        holds = {
            "requested bytes do not add up": self.requested == sum(b.charged for b in blocks),
            "reserved bytes do not add up": self.reserved
            == sum(slab.size for slab in list(self.slabs.values())),
            "a peak is below the present": self.peak_requested >= self.requested
            and self.peak_reserved >= self.reserved,
            "the limit is exceeded": self.budget.allows(0),
            "a block is misaligned": all(b.offset % self.alignment == 0 for b in placed),
            "a block lies outside the slabs": all(
                b.slab.address in self.slabs and b.length <= b.size <= b.slab.size - b.offset
                for b in placed
            ),
            "two blocks overlap": all(
                a.slab is not b.slab or a.offset + a.size <= b.offset
                for a, b in itertools.pairwise(placed)
            ),
        }
        return [fault for fault, fine in holds.items() if not fine]
