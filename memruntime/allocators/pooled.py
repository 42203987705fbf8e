"""The pooled policy: best fit, and moves in place of growth.

- A request takes the smallest hole that holds it. Freed blocks merge with their
  neighbours. Small and large blocks share one heap, since any of them can be moved out of the way.
- With no such hole, the empty slabs are too small. They are released, and the pool grows by the
  request. Left alone, slabs are thus only traded for larger ones, and a loop settles.
- Before the heap grows past both its earlier peak and a little over its peak of live bytes, blocks
  are moved: out of a stretch that then holds the request, or out of sparse slabs that are then
  released. The room for the move counts, and moves are paid for out of the bytes allocated.
- A huge block in a slab far too large for it could not be moved later, for lack of room. So that
  slab, if it is empty, is swapped for an exact one, though only now and then.
- A request that misses again, with no new size or peak since, belongs to a loop. Each lap is given
  more slack. It goes to slabs for the blocks that were in the way, and soon the moves die out.
- Fixed blocks have heaps of their own, by size, so that a small one never pins a large slab.
- Whole buffers and images are kept by `BufferShelf` and `ImageShelf`.
"""

import itertools
from collections.abc import Hashable
from typing import Any

from memruntime.allocators.blocks import FIXED, MOVABLE, WHOLE, Block, Slab
from memruntime.allocators.buffers import BufferShelf, is_snug, roomy
from memruntime.allocators.compaction import step_of
from memruntime.allocators.growth import HUGE_SHARE, GrowingPool
from memruntime.allocators.images import ImageShelf
from memruntime.allocators.loops import NOTABLE_SHARE
from memruntime.allocators.moving import SHARED_SLAB
from memruntime.allocators.pool import Book, round_up
from memruntime.allocators.slabset import Hole, SlabSet
from memruntime.errors import OutOfMemoryError

MANY_SIZES = 32
SPARE_BYTES = 2 << 20
_NEVER_HUGE = SHARED_SLAB // 4
_EMPTIES_SOUGHT = 64


class PooledPool(GrowingPool):
    """With `whole`, every block gets a slab of about its own size."""

    kind = "pooled"

    def __init__(self, *args: Any, whole: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._caching = True
        self._whole = whole
        self._forget()

    def _forget(self) -> None:
        self._movable, self._paid = SlabSet(MOVABLE), 0
        self._splits = self._movable.blocks
        self._fixed: dict[int, SlabSet] = {}
        self._images, self._buffers = ImageShelf(), BufferShelf()
        self._detached: dict[Slab, SlabSet] = {}

    @property
    def _heaps(self) -> list[SlabSet]:
        return [self._movable, *self._fixed.values()]

    @property
    def _fixed_spread(self) -> int:
        """A fixed block pins at most this many times its size, or a shared slab."""
        return 16 if self.budget.limit is None else 4

    def _fixed_heap(self, size: int) -> SlabSet:
        bound = SHARED_SLAB
        while size > bound:
            bound *= self._fixed_spread
        return self._fixed.get(bound) or self._fixed.setdefault(bound, SlabSet(FIXED))

    def _place(self, block: Block, in_need: bool = False) -> None:
        key, heap, step, size = block.key, self._movable, 0, block.size
        if not isinstance(key, int):
            if key.image is not None:
                return self._place_image(block, key.image)
            if key.placement == WHOLE:
                return self._place_whole(block, in_need)
            if key.placement == FIXED:
                heap = self._fixed_heap(size)
            step = step_of(block, self.alignment)
        if self._whole:
            return self._place_whole(block, in_need)
        if size * NOTABLE_SHARE > heap.peak_used and size not in self._loops.sizes:
            self._loops.new_size(size, self.allocations)
        huge = heap.peak_used // HUGE_SHARE if heap is self._movable else self.max_slab
        if not step and heap.place(
            block, huge if huge > _NEVER_HUGE else _NEVER_HUGE, self.alignment
        ):
            return None
        hole = heap.best_fit(size, step) or self._beyond_spares(heap, block, step)
        if hole is None and in_need:
            hole = self._last_hole(heap, block, step)
            heap = self._heap_of(hole[1]) or heap
        elif hole is None:
            hole = self._miss(heap, block, step)
        elif heap is self._movable and not hole[1].used and not in_need:
            hole = self._swap(block, hole)
        start, block.slab = hole
        block.offset = round_up(start - block.slab.address, step or 1)
        return heap.occupy(block, start)

    def _beyond_spares(self, heap: SlabSet, block: Block, step: int) -> Hole | None:
        """Spares of many sizes save much time, so a few of them are worth a slab."""
        if len(self._spares) >= MANY_SIZES and self.budget.limit is None:
            spare = sum(size * len(blocks) for size, blocks in self._spares.items())
            if heap.held - heap.used + spare < SPARE_BYTES:
                return heap.add(self._acquire_for(block, MOVABLE, SHARED_SLAB))
        self._vacate_spares()
        return heap.best_fit(block.size, step)

    def _heap_of(self, slab: Slab) -> SlabSet | None:
        return next((heap for heap in self._heaps if slab in heap.blocks), None)

    def _last_hole(self, heap: SlabSet, block: Block, step: int) -> Hole:
        """An exact slab, or else a hole among fixed blocks, where this one will not move either."""
        try:
            return heap.add(self._acquire_for(block, heap.placement))
        except OutOfMemoryError:
            for other in self._fixed.values():
                if hole := other.best_fit(block.size, step):
                    return hole
            raise

    def _miss(self, heap: SlabSet, block: Block, step: int) -> Hole:
        size = block.size
        if hole := self._borrow_empty_slab(heap, size):
            return hole
        self._release_all(self._images.make_room(size))
        self._release_all(self._buffers.make_room(size))
        for other in self._fixed.values() if heap is self._movable else self._heaps:
            for slab in [slab for slab in other.empty if slab.size < size]:
                self._drop(other, slab)
        if heap is self._movable:
            return self._make_hole(block, step)
        least = SHARED_SLAB if self.budget.limit is None else SHARED_SLAB // 8
        shared = min(max(heap.held // 4, least), SHARED_SLAB)
        return heap.add(self._acquire_for(block, FIXED, round_up(shared, self.alignment)))

    def _borrow_empty_slab(self, heap: SlabSet, size: int) -> Hole | None:
        """From another heap, so that a loop over several of them does not trade slabs for ever."""
        largest = self.max_slab
        if heap is not self._movable:
            largest = self._fixed_spread * size if size > SHARED_SLAB else SHARED_SLAB
        fitting = [
            (slab, other)
            for other in self._heaps
            for slab in itertools.islice(other.empty, _EMPTIES_SOUGHT)
            if size <= slab.size <= largest
        ]
        if not fitting:
            return None
        slab, other = min(fitting, key=lambda pair: pair[0].size)
        other.remove(slab)
        return heap.add(slab)

    def _place_whole(self, block: Block, in_need: bool) -> None:
        slab = self._buffers.reuse(block.size)
        if slab is None:
            self._release_all(self._buffers.make_room(block.size))
            slab = self._acquire_for(block, WHOLE, 0 if in_need else roomy(block.size))
            self._buffers.admit(slab)
        block.slab = slab

    def _place_image(self, block: Block, image: Hashable) -> None:
        size = block.size = block.length
        wanted = block.charged or size
        slab = self._images.reuse(image, wanted)
        if slab is None:
            unused = sum(empty.size for heap in self._heaps for empty in heap.empty)
            self._release_all(self._images.make_room(unused, size, wanted, image))
            self._release_all(self._buffers.make_room(size))
            slab = self._acquire(size, WHOLE, image)
            self._images.admit(slab, wanted)
        block.slab = slab

    def _vacate(self, block: Block) -> None:
        slab = block.slab
        if slab in self._movable.blocks:
            self._movable.vacate(block, slab, block.offset)
        elif self._images.put(slab) or self._buffers.put(slab):
            pass
        elif slab in self._detached:
            self._detached.pop(slab).add(slab)
        elif heap := self._heap_of(slab):
            heap.vacate(block, slab, block.offset)
        else:
            self._release(slab)

    def _detach(self, block: Block) -> None:
        slab = block.slab
        if heap := self._heap_of(slab):
            if block.offset or slab.used > block.size or not is_snug(slab.size, block.size):
                return
            heap.remove(slab)
            self._detached[slab] = heap
        super()._detach(block)

    def _release_all(self, slabs: list[Slab]) -> None:
        while slabs:  # popping lets each one go before the pool grows
            self._release(slabs.pop())

    def _drop_idle(self) -> None:
        for heap in self._heaps:
            self._drop_empty(heap)
        self._release_all(self._images.clear())
        self._release_all(self._buffers.clear())

    def _books(self) -> list[Book]:
        return [self.live, *(book for heap in self._heaps for book in heap.blocks.values())]

    def _blocks_by_slab(self) -> dict[Slab, list[Block]]:
        blocks: dict[Slab, list[Block]] = {}
        for block in list(self.live):
            if block.slab.address:
                blocks.setdefault(block.slab, []).append(block)
        return blocks

    def _rebuild(self) -> None:
        super()._rebuild()
        self._forget()
        for slab, blocks in self._blocks_by_slab().items():
            if slab.placement != WHOLE and not self._whole:
                heap = self._fixed_heap(slab.size) if slab.placement == FIXED else self._movable
                heap.add(slab, blocks)

    def _broken_invariants(self) -> list[str]:
        broken, blocks = super()._broken_invariants(), self._blocks_by_slab()
        idle = {*self._images.idle, *self._buffers.idle}
        for heap in self._heaps:
            idle.update(heap.empty)
            if any(set(blocks.get(slab, ())) != set(held) for slab, held in heap.blocks.items()):
                broken.append("a slab does not list exactly its blocks")
            if heap.used != sum(block.size for held in heap.blocks.values() for block in held):
                broken.append("a heap's used bytes do not add up")
            if heap.size_at != dict(gap for slab in heap.blocks for gap in heap.gaps(slab)):
                broken.append("the holes are not exactly the merged gaps between the blocks")
        if idle != set(self.slabs.values()) - set(blocks):
            broken.append("the idle slabs are not exactly those with no block")
        return broken
