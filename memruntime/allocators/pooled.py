"""The pooled policy: best fit, and moves in place of growth.

- A request takes the start of the smallest hole that holds it. Freed blocks merge with their
  neighbours. Small and large blocks share one heap, since any of them can be moved out of the way.
- With no such hole, the empty slabs are too small. They are released, and the pool grows by the
  request. Left alone, slabs are thus only traded for larger ones, and a loop settles.
- Before the heap grows past both its earlier peak and `SLACK` times its peak of live bytes, blocks
  are moved: out of a stretch that then holds the request, or out of sparse slabs that are then
  released. The room for the move counts, and moves are paid for out of the bytes allocated.
- A request that misses again, with the same bytes live, belongs to a loop. Each time it is given
  more slack, so the moves die out.
- A huge block in a slab far too large for it could not be moved later, for lack of room. So that
  slab, if it is empty, is swapped for an exact one, though only now and then.
- Fixed blocks have heaps of their own, by size, so that a small one never pins a large slab.
- Whole buffers and images are kept by `BufferShelf` and `ImageShelf`.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable
from typing import Any

from memruntime.allocators.blocks import FIXED, MOVABLE, WHOLE, Block, Slab
from memruntime.allocators.buffers import BufferShelf, is_snug, roomy
from memruntime.allocators.compaction import (
    MOVE_OVERHEAD,
    Clearing,
    candidates,
    cost,
    plan_clearing,
    step_of,
)
from memruntime.allocators.heap import Heap, Hole
from memruntime.allocators.images import ImageShelf
from memruntime.allocators.moving import SHARED_SLAB, WORTH, MovingPool
from memruntime.allocators.pool import round_up
from memruntime.errors import OutOfMemoryError

SLACK = 1.02
SLACK_PER_REPEAT = 0.02
MOVED_SHARE = 1 / 25  # of the bytes that were allocated
LOOKS_PER_REQUEST = 16  # at slabs and blocks, in search of moves
REQUESTS_PER_SWAP = 200
HUGE_SHARE = 10  # a block is huge if this many make the peak
CREEP = 32  # a size that has just outgrown a slab gets this share on top
FIXED_SPREAD = 16  # a fixed block pins at most this many times its size, or a shared slab
REMEMBERED_MISSES = 4096
_EMPTIES_SOUGHT = 64


class PooledPool(MovingPool):
    """With `whole`, every block gets a slab of about its own size."""

    kind = "pooled"

    def __init__(self, *args: Any, whole: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._caching = True
        self._whole = whole
        self._misses: dict[tuple[int, int], int] = {}  # by the size and the bytes that were live
        self._swapped: set[int] = set()
        self._swaps = self._looks = 0
        self._forget()

    def _forget(self) -> None:
        self._movable, self._paid = Heap(MOVABLE), 0
        self._splits = self._movable.blocks
        self._fixed: dict[int, Heap] = {}
        self._images, self._buffers = ImageShelf(), BufferShelf()
        self._detached: dict[Slab, Heap] = {}

    @property
    def _heaps(self) -> list[Heap]:
        return [self._movable, *self._fixed.values()]

    def _fixed_heap(self, size: int) -> Heap:
        bound = SHARED_SLAB
        while size > bound:
            bound *= FIXED_SPREAD
        return self._fixed.get(bound) or self._fixed.setdefault(bound, Heap(FIXED))

    def _place(self, block: Block, in_need: bool = False) -> None:
        key, heap, step = block.key, self._movable, 0
        if not isinstance(key, int):
            if key.image is not None:
                return self._place_image(block, key.image)
            if key.placement == WHOLE:
                return self._place_whole(block, in_need)
            if key.placement == FIXED:
                heap = self._fixed_heap(block.size)
            step = step_of(block, self.alignment)
        if self._whole:
            return self._place_whole(block, in_need)
        hole = heap.best_fit(block.size, step)
        if hole is None and self._spares:
            self._vacate_spares()
            hole = heap.best_fit(block.size, step)
        if hole is None:
            hole = self._last_hole(heap, block, step) if in_need else self._miss(heap, block, step)
        elif not hole[1].used and heap is self._movable and not in_need:
            hole = self._swap(block, hole)
        start, slab = hole
        block.slab, block.offset = slab, start - slab.address
        if step:
            block.offset += -block.offset % step
        if slab.placement != heap.placement or in_need:
            heap = self._heap_of(slab) or heap
        return heap.occupy(block, start)

    def _heap_of(self, slab: Slab) -> Heap | None:
        return next((heap for heap in self._heaps if slab in heap.blocks), None)

    def _last_hole(self, heap: Heap, block: Block, step: int) -> Hole:
        """An exact slab, or else a hole among fixed blocks, where this one will not move either."""
        try:
            return heap.add(self._acquire_for(block, heap.placement))
        except OutOfMemoryError:
            for other in self._fixed.values():
                if hole := other.best_fit(block.size, step):
                    return hole
            raise

    def _swap(self, block: Block, hole: Hole) -> Hole:
        heap, size, slab = self._movable, block.size, hole[1]
        if (
            HUGE_SHARE * min(size, slab.size - size) <= heap.peak_used
            or size <= self._shared_slab
            or size in self._swapped
            or self._swaps > 4 + self.allocations // REQUESTS_PER_SWAP
        ):
            return hole
        self._swaps += 1
        if len(self._swapped) < REMEMBERED_MISSES:
            self._swapped.add(size)
        self._drop(heap, slab)
        return heap.add(self._acquire_for(block, MOVABLE))

    def _miss(self, heap: Heap, block: Block, step: int) -> Hole:
        size = block.size
        if hole := self._borrow_empty_slab(heap, size):
            return hole
        creeping = any(size - size // 16 < slab.size for slab in heap.empty)
        for each in self._heaps:
            for slab in [slab for slab in each.empty if slab.size < size]:
                self._drop(each, slab)
        self._release_all(self._images.make_room(size))
        self._release_all(self._buffers.make_room(size))
        wanted = max(size, self._shared_slab)
        if heap is not self._movable:
            self._drop_empty(self._movable) if size > SHARED_SLAB else None
            wanted = max(size, min(SHARED_SLAB, round_up(heap.held // 4, self.alignment)), wanted)
        else:
            repeats = self._count_miss(size)
            slack = SLACK + SLACK_PER_REPEAT * repeats
            ceiling = max(heap.peak_held, int(slack * max(heap.peak_used, heap.used + size)))
            if hole := self._move_instead(size, step, wanted, ceiling):
                return hole
            if creeping and not repeats:
                spare = min(size // CREEP, ceiling - heap.held - size)
                wanted = max(wanted, size + spare - spare % self.alignment)
        return heap.add(self._acquire_for(block, heap.placement, wanted))

    def _borrow_empty_slab(self, heap: Heap, size: int) -> Hole | None:
        """From another heap, so that a loop over several of them does not trade slabs for ever."""
        largest = self.max_slab
        if heap is not self._movable:
            largest = FIXED_SPREAD * size if size > SHARED_SLAB else SHARED_SLAB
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

    def _count_miss(self, size: int) -> int:
        """How often this request has missed before, with the same bytes live."""
        situation = size, self._movable.used
        repeats = self._misses.pop(situation, 0)
        self._misses[situation] = repeats + 1
        if len(self._misses) > REMEMBERED_MISSES:
            self._misses = dict(itertools.islice(self._misses.items(), REMEMBERED_MISSES // 2, None))
        return repeats

    def _move_instead(self, size: int, step: int, wanted: int, ceiling: int) -> Hole | None:
        """Move blocks until `size` bytes have a hole, or `wanted` more are below the ceiling."""
        heap = self._movable
        while heap.held + wanted > ceiling and self.backing.may_move():
            clearing = self._best_clearing(size, step, wanted, ceiling)
            if clearing is None:
                break
            cleared = self._clear(clearing)
            if hole := heap.best_fit(size, step):
                return hole
            self._drop_empty(heap)
            if not cleared:
                break
            ceiling = max(ceiling, heap.peak_held)
        return None

    def _best_clearing(self, size: int, step: int, wanted: int, ceiling: int) -> Clearing | None:
        """The one that copies least for each byte by which it lowers the new peak."""
        heap = self._movable
        excess = heap.held + wanted - ceiling
        if heap.held - heap.used <= MOVE_OVERHEAD or self._looks > LOOKS_PER_REQUEST * (
            self.allocations + 1000
        ):
            return None
        self._looks += len(heap.blocks)
        allocated = heap.turnover + heap.used + MOVE_OVERHEAD * self.allocations
        credit = MOVED_SHARE * allocated + heap.peak_used // 2 - self._paid
        options = []
        for slab, run in candidates(heap, size, step, excess):
            self._looks += len(heap.blocks[slab])
            price = cost(run)
            if not run or price > min(credit, WORTH * excess):
                continue
            clearing = plan_clearing(heap, run, self.alignment)
            gain = min(excess, (wanted if slab.size >= size else slab.size) - clearing.room)
            overshoots = heap.held + clearing.room > ceiling
            if overshoots:
                gain = min(gain, wanted - clearing.room)
            if price < WORTH * gain and self.budget.allows(clearing.room):
                options.append((overshoots, price / gain, price, clearing))
        if not options:
            return None
        *_, price, clearing = min(options, key=lambda option: option[:2])
        self._paid += price
        return clearing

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

    def _reset_peaks(self) -> None:
        super()._reset_peaks()
        self._movable.peak_held, self._movable.peak_used = self._movable.held, self._movable.used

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
