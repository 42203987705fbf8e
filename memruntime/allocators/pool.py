"""The books that every policy keeps. With no policy on top, this is the naive allocator.

Each request then gets a slab of its own, which goes back to the driver when the block is freed.

A free never blocks: it leaves the block in `_recent` or `_returned` with one atomic operation, and
whoever next holds the lock settles it. A request for exactly what was just freed is served from
those, mostly without the lock. Any other request first settles everything. So the live bytes can
reach a new peak only under the lock, and the fast path has no books to keep.

Settling a small block only makes its range a spare, for the next request that rounds to the same
size. The policy hears of spares before it places a large block, grows, or is looked at.

The truth is `slabs`, `live` and each block's place, and each changes in one line. After an
interrupt, everything else is derived from them again. One that falls between the pool and a block's
owner leaves a block that only the books refer to, which `recover_lost` finds by just that.
"""

import itertools
import sys
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable
from functools import partial
from operator import sub
from typing import Any

from memruntime.allocators.blocks import (
    MOVABLE,
    SLAB_SPACING,
    WHOLE,
    Backing,
    Block,
    Key,
    NoBacking,
    Placement,
    Request,
    Slab,
)
from memruntime.allocators.budget import Budget
from memruntime.allocators.stats import Stats, format_bytes
from memruntime.errors import ArgumentError, CorruptionError, OutOfMemoryError, StateError
from memruntime.locking import if_free, locked

Rescue = Callable[[Callable[[], Block], int], Block]
Book = dict[Block, None]

_LARGEST_SPARE = 64 << 10  # larger blocks waste less if they are merged and placed anew
_NO_SLAB = Slab(0)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Pool:
    """`rescue(retry, nbytes)` is called, outside the lock, when a request cannot be met."""

    kind = "naive"
    # With over 30 names in an instance's dict, CPython reads every one of them more slowly.
    __slots__ = (
        *("__dict__", "__weakref__", "allocations", "alignment", "guard", "live", "lock"),
        *("max_slab", "peak_requested", "requested", "_busy", "_caching", "_damaged", "_pinned"),
        *("_recent", "_refusal", "_returned", "_spares", "_splits", "uncharged"),
    )

    def __init__(
        self,
        backing: Backing | None = None,
        *,
        alignment: int = 512,
        max_slab: int = 1 << 62,
        budget: Budget | None = None,
        guard: int = 0,
        rescue: Rescue | None = None,
    ) -> None:
        self.backing: Backing = NoBacking() if backing is None else backing
        self.alignment = alignment
        self.max_slab = max_slab
        self.guard = guard
        self.budget = budget or Budget()
        self.slabs: dict[int, Slab] = {}
        self.live: dict[Block, None] = {}
        self.stranded: list[Block] = []  # on the host, after a move that could not be finished
        self.requested = self.held = 0
        self.uncharged = 0  # of the live bytes: scratch, mirrors and the padding of images
        self.peak_requested = self.peak_reserved = 0
        self.allocations = self.driver_allocations = self.moves = self.moved_bytes = 0
        self.on_move: Callable[[Block, int], object] | None = None  # also gets the reserved bytes
        self._rescue = rescue
        self._addresses = itertools.count(SLAB_SPACING, SLAB_SPACING)
        self._recent: dict[Key, Block] = {}
        self._returned: deque[Block] = deque()
        self._pinned: deque[Block] = deque()  # freed, but still in use
        self._spares: defaultdict[int, list[Block]] = defaultdict(list)  # by size; still in `live`
        self._splits: dict[Slab, dict[Block, None]] = {}  # the slabs that can have spares
        self._caching = False
        self._refusal: str | None = None
        self.lock = self.budget.lock
        self._busy = False  # the lock's owner is in the middle of a change
        self._damaged = False  # a change was cut short
        self.budget.join(self)

    @property
    def reserved(self) -> int:
        return self.held + self.backing.lingering

    def take(self, key: Key) -> Block:
        block = self._recent.pop(key, None)
        if block is None:
            try:
                return locked(self.lock, self._serve, key)
            except OutOfMemoryError:
                length = key if isinstance(key, int) else key.length
                if self._rescue is None or length > self.max_slab:
                    raise
            return self._rescue(partial(locked, self.lock, self._serve, key), length)
        self.allocations += 1
        block.name = None
        return block

    def give(self, block: Block) -> None:
        if block.pins or not self._caching:
            self._give_uncached(block)
        elif self._recent.setdefault(block.key, block) is not block:
            self._returned.append(block)

    def settle(self) -> None:
        self._exclusively(self._drop_idle if self._refusal else bool)

    def trim(self, compact: bool = True) -> None:
        """Release idle slabs, and with `compact` those that moves on the device can empty."""
        self._exclusively(self._drop_idle)
        if compact and not self._refusal:
            self._exclusively(self._compact)

    def recover_lost(self) -> None:
        """Free the blocks that nobody is left to give back."""
        if getattr(sys, "_is_gil_enabled", lambda: True)():  # or else counts are not exact
            self._exclusively(self._recover_lost)

    def detach(self, block: Block) -> bool:
        """Leave a block its slab until it is freed, if it is alone in one of about its size."""
        if block.slab.address and not block.has_slab:
            self._exclusively(self._detach, block)
        return block.has_slab

    def restore(self) -> None:
        """Bring the stranded blocks back, or raise `OutOfMemoryError`."""
        self._exclusively(self._restore)
        if self.stranded:
            raise OutOfMemoryError("the blocks that are being moved are still on the host")

    def shrink(self, enough: Callable[[], bool], move: bool) -> None:
        """Release memory for another pool's request, until `enough()`."""
        self._exclusively(self._shrink, enough, move and not self._refusal)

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
        self.lock = threading.RLock()
        self._busy = True

    def reset_peaks(self) -> None:
        self._exclusively(self._reset_peaks)

    def contents(self) -> tuple[list[Slab], list[Block]]:
        """The slabs and the live blocks at one moment."""

        def look() -> tuple[list[Slab], list[Block]]:
            self.settle()
            return list(self.slabs.values()), list(self.live)

        return locked(self.lock, look)

    def stats(self) -> Stats:
        return locked(self.lock, self._stats)

    def validate(self) -> None:
        """Check every invariant, and raise `CorruptionError` for the first that fails."""
        broken = self._exclusively(self._broken_invariants)
        if broken:
            raise CorruptionError(f"the {self.kind} pool is corrupt: {broken[0]}")

    def _stats(self) -> Stats:
        self.settle()
        self._exclusively(self.backing.collect, False)
        slabs, live = list(self.slabs.values()), list(self.live)
        blocks = [block for block in live if block.slab.address]
        requested = sum(block.charged for block in blocks)
        occupied = sum(block.size for block in blocks)
        mirrors = sum(block.size for block in blocks if not block.charged)
        in_use = sum(slab.size for slab in {block.slab for block in blocks})
        reserved = sum(slab.size for slab in slabs) + self.backing.lingering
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
            live_blocks=len(live),
            moves=self.moves,
            moved_bytes=self.moved_bytes,
            fixed_bytes=sum(block.charged or block.length for block in blocks if block.is_fixed),
            fixed_reserved_bytes=sum(
                slab.size for slab in slabs if slab.placement != MOVABLE and not slab.is_image
            ),
        )

    def _give_uncached(self, block: Block) -> None:
        (self._pinned if block.pins else self._returned).append(block)
        if not self._caching:
            if_free(self.lock, self.settle)

    def _serve(self, key: Key) -> Block:
        """The lock is held. This is `_change` written out, as all sizes that change come here."""
        if self._refusal:
            raise StateError(self._refusal)
        if isinstance(key, int):
            charged = length = key
        else:
            charged, length = key.charged, key.length
        size = length + self.guard
        size += -size % self.alignment
        if length <= 0 or size > self.max_slab:
            size = self._odd_size(length)
        if self._busy:
            return self._serve_finaliser(Block(key, charged, length, _NO_SLAB, 0, size))
        try:
            self._busy = True
            small = size <= _LARGEST_SPARE and key is length
            self._settle_frees(small)
            if small and (spares := self._spares.get(size)):
                block = spares.pop()
                block.key = block.charged = block.length = length
                block.name = None
            else:
                if self.stranded and self.backing.may_move():  # before their room is given away
                    self._restore()
                block = Block(key, charged, length, _NO_SLAB, 0, size)
                try:
                    if size:
                        self._place(block)
                except OutOfMemoryError:
                    if not self._place_in_need(block):
                        raise
                self.live[block] = None
            self.allocations += 1
            self.requested += charged
            if key is not length:
                self.uncharged += length - charged
            if self.requested > self.peak_requested:
                self.peak_requested = self.requested
            return block
        except OutOfMemoryError:
            self._busy = False  # see `locking`
            raise
        except BaseException:  # an interrupt can land between any two lines
            self._damaged = True
            self._repair()
            raise
        finally:
            self._busy = False

    def _serve_finaliser(self, block: Block) -> Block:
        """It runs inside another change, so it gets a slab of its own behind the policy's back."""
        if block.size:
            Pool._place(self, block)
        self.live[block] = None
        self.allocations += 1
        self.requested += block.charged
        self.uncharged += block.length - block.charged
        self.peak_requested = max(self.peak_requested, self.requested)
        return block

    def _odd_size(self, length: int) -> int:
        if length < 0:
            raise ArgumentError(f"cannot allocate {length} bytes; a size is 0 or more")
        if length > self.max_slab:
            raise OutOfMemoryError(
                f"cannot allocate {length} bytes: the device's largest allocation is "
                f"{self.max_slab} bytes ({format_bytes(self.max_slab)}); split the data"
            )
        return length and self.max_slab

    def _exclusively[T](self, change: Callable[..., T], *arguments: Any) -> T | None:
        """Settle the frees and then run `change`. Does nothing from inside another change."""
        return locked(self.lock, self._change, change, arguments)

    def _change[T](self, change: Callable[..., T], arguments: tuple[Any, ...]) -> T | None:
        if self._busy:
            return None
        try:
            self._busy = True
            self._settle_frees()
            return change(*arguments)
        except OutOfMemoryError:
            self._busy = False  # see `locking`
            raise
        except BaseException:
            self._damaged = True
            self._repair()
            raise
        finally:
            self._busy = False

    def _repair(self) -> None:
        self._rebuild()
        self._damaged = False

    def _recover_lost(self) -> None:
        """Weak references would not do: the collector clears them before an owner's finaliser runs."""
        entries = Counter(itertools.chain(*map(list, (*self._books(), self._pinned))))
        entries[Block(0, 0, 0, _NO_SLAB, 0, 0)] = 0  # shows the count of one with no owner
        *others, none = map(sub, map(sys.getrefcount, entries), entries.values(), strict=True)
        pinned = set(self._pinned)
        for block, count in zip(entries, others, strict=False):
            if count == none:
                block.pins = 0
                if block not in pinned:
                    self._returned.append(block)
        self._settle_frees()

    def _settle_frees(self, keep_spares: bool = False) -> None:
        if self._damaged:
            self._repair()
        recent, returned = self._recent, self._returned
        if self._pinned:
            for _ in range(len(self._pinned)):
                (self._pinned if self._pinned[0].pins else returned).append(self._pinned.popleft())
        while recent or returned:
            try:
                block = recent.popitem()[1] if recent else returned.popleft()
            except KeyError:  # another thread took the last one
                continue
            self.requested -= block.charged
            if block.length is not block.charged:
                self.uncharged -= block.length - block.charged
            if keep_spares and block.size <= _LARGEST_SPARE and block.slab in self._splits:
                self._spares[block.size].append(block)
                continue
            del self.live[block]
            if block.slab.address:
                self._vacate(block)
            elif block.size:
                self.stranded.remove(block)
        if not keep_spares and self._spares:
            self._vacate_spares()

    def _vacate_spares(self) -> None:
        for spares in self._spares.values():
            while spares:
                del self.live[(block := spares.pop())]
                self._vacate(block)
        self._spares.clear()

    def _place_in_need(self, block: Block) -> bool:
        """Drop every cache of the budget's pools, and then move blocks, until the request fits."""

        def placed() -> bool:
            if block.slab is _NO_SLAB:
                try:
                    self._place(block, True)
                except OutOfMemoryError:
                    return False
            return True

        self._vacate_spares()
        pools, limit = self.budget.pools, self.budget.limit
        for pool in pools:
            pool.settle()
        if limit is not None and sum(pool.requested for pool in pools) + block.length > limit:
            return False
        for move in (False, True):
            for pool in pools:
                if pool is not self and not placed():
                    pool.shrink(placed, move)
            if not placed():
                self._shrink(placed, move, block)
        return placed()

    def _acquire(self, size: int, placement: Placement, image: Hashable | None = None) -> Slab:
        backing, budget, address = self.backing, self.budget, next(self._addresses)
        if backing.lingering:
            backing.collect(False)
        budget.clear_for(size)
        if backing.lingering and self.reserved + size > self.peak_reserved:
            backing.collect(True)
        try:
            slab = self.slabs[address] = backing.create(size, image)
        except OutOfMemoryError:
            if not budget.collect(True):
                raise
            slab = self.slabs[address] = backing.create(size, image)
        slab.address, slab.placement = address, placement
        self.held += size
        self.driver_allocations += 1
        if not budget.allows(0):  # a finaliser allocated meanwhile
            self._release(slab)
            raise OutOfMemoryError("the limit is reached")
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return slab

    def _acquire_for(self, block: Block, placement: Placement, roomy: int = 0) -> Slab:
        """A slab of `roomy` bytes if they can be had. Rounding must not make a request fail."""
        least = block.size if self.guard or not block.charged else block.length
        for size in (min(roomy, self.max_slab), block.size):
            if size >= block.size and size > least:
                try:
                    return self._acquire(size, placement)
                except OutOfMemoryError:
                    pass
        slab = self._acquire(least, placement)
        block.size = least
        return slab

    def _release(self, slab: Slab) -> None:
        self.held -= slab.size
        self.backing.release(self.slabs.pop(slab.address))

    # What a policy overrides.

    def _place(self, block: Block, in_need: bool = False) -> None:
        """Set the block's slab and offset. `in_need`, take no more than it must have."""
        key = block.key
        if isinstance(key, int):
            block.slab = self._acquire_for(block, MOVABLE)
        elif key.image is None:
            block.slab = self._acquire_for(block, key.placement)
        else:
            block.size = block.length
            block.slab = self._acquire(block.size, WHOLE, key.image)

    def _vacate(self, block: Block) -> None:
        self._release(block.slab)

    def _detach(self, block: Block) -> None:
        block.key = Request(block.charged, block.length, None, WHOLE)  # as the warm path sees it
        block.slab.placement = WHOLE

    def _books(self) -> list[Book]:
        """All that list live blocks."""
        return [self.live]

    def _reset_peaks(self) -> None:
        self.peak_requested, self.peak_reserved = self.requested, self.reserved

    def _drop_idle(self) -> None:
        pass

    def _compact(self) -> None:
        pass

    def _shrink(self, enough: Callable[[], bool], move: bool, wanted: Block | None = None) -> None:
        self._drop_idle()

    def _restore(self) -> None:
        pass

    def _rebuild(self) -> None:
        """Derive all other state from `live` and `slabs`, and release the slabs with no block."""
        for spare in itertools.chain(*self._spares.values()):
            self.live.pop(spare, None)
        self._spares.clear()
        slabs = list(self.slabs.items())  # first, since a finaliser may add a slab and its block
        blocks = list(self.live)
        self.stranded[:] = [block for block in blocks if block.size and not block.slab.address]
        in_use = {block.slab for block in blocks}
        for address, slab in slabs:
            if slab not in in_use:
                self.backing.release(self.slabs.pop(address))
        self.requested = sum(block.charged for block in list(self.live))
        self.uncharged = sum(block.length - block.charged for block in list(self.live))
        self.held = sum(slab.size for slab in list(self.slabs.values()))
        self.peak_requested = max(self.peak_requested, self.requested)
        self.peak_reserved = max(self.peak_reserved, self.reserved)

    def _broken_invariants(self) -> list[str]:
        blocks = sorted(self.live, key=lambda block: (block.slab.address, block.offset))
        placed = [block for block in blocks if block.slab.address]
        holds = {
            "requested bytes do not add up": self.requested == sum(b.charged for b in blocks),
            "uncharged bytes do not add up": self.uncharged
            == sum(b.length - b.charged for b in blocks),
            "reserved bytes do not add up": self.held
            == sum(slab.size for slab in list(self.slabs.values())),
            "a peak is below the present": self.peak_requested >= self.requested
            and self.peak_reserved >= self.held,
            "the limit is exceeded": self.budget.allows(0),
            "a block is misaligned": all(
                b.offset % self.alignment == 0 == b.offset % (b.alignment or 1) for b in placed
            ),
            "a block lies outside the slabs": all(
                b.slab.address in self.slabs and b.length <= b.size <= b.slab.size - b.offset
                for b in placed
            ),
            "two blocks overlap": all(
                a.slab is not b.slab or a.offset + a.size <= b.offset
                for a, b in itertools.pairwise(placed)
            ),
            "the stranded blocks are not exactly those on the host": set(self.stranded)
            == {b for b in blocks if b.size and not b.slab.address},
        }
        return [fault for fault, fine in holds.items() if not fine]
