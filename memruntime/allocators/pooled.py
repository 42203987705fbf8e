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
from memruntime.allocators.loops import NOTABLE_SHARE, REMEMBERED, LoopWatch
from memruntime.allocators.moving import SHARED_SLAB, WORTH, MovingPool
from memruntime.allocators.pool import round_up
from memruntime.errors import OutOfMemoryError

SLACK = 1.02
SLACK_PER_LAP = 0.01
LAST_LAP = 6
FILL = 1.115
MOVED_SHARE = 1 / 25  # of the bytes that were allocated
LOOKS_PER_REQUEST = 16  # at slabs and blocks, in search of moves
REQUESTS_PER_SWAP = 200
HUGE_SHARE = 10  # a block is huge if this many make the peak
CREEP = 32  # a size that has just outgrown a slab gets this share on top
FIXED_SPREAD = 16  # a fixed block pins at most this many times its size, or a shared slab
_EMPTIES_SOUGHT = 64


class PooledPool(MovingPool):
    """With `whole`, every block gets a slab of about its own size."""

    kind = "pooled"

    def __init__(self, *args: Any, whole: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._caching = True
        self._whole = whole
        self._loops = LoopWatch()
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
        if block.size * NOTABLE_SHARE > heap.peak_used and block.size not in self._loops.sizes:
            self._loops.new_size(block.size)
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
        if len(self._swapped) < REMEMBERED:
            self._swapped.add(size)
        self._drop(heap, slab)
        return heap.add(self._acquire_for(block, MOVABLE))

    def _miss(self, heap: Heap, block: Block, step: int) -> Hole:
        size = block.size
        if hole := self._borrow_empty_slab(heap, size):
            return hole
        self._release_all(self._images.make_room(size))
        self._release_all(self._buffers.make_room(size))
        for other in self._fixed.values() if heap is self._movable else self._heaps:
            for slab in [slab for slab in other.empty if slab.size < size]:
                self._drop(other, slab)
        if heap is not self._movable:
            shared = min(max(heap.held // 4, SHARED_SLAB // 8), SHARED_SLAB)
            return heap.add(self._acquire_for(block, FIXED, round_up(shared, self.alignment)))
        again = self._loops.missed(heap, size, self.allocations)
        laps, wanted = self._loops.laps, max(size, self._shared_slab)
        peak = max(heap.peak_used, heap.used + size)
        allowed = int(peak * (SLACK + SLACK_PER_LAP * min(laps, LAST_LAP)))
        ceiling = max(heap.peak_held, allowed)
        if again and (hole := self._rehouse(size, step, wanted, ceiling)):
            return hole
        creeping = any(size - 2 * size // CREEP < slab.size for slab in heap.empty)
        self._drop_empty(heap)
        if laps < LAST_LAP and (hole := self._move_instead(size, step, wanted, ceiling)):
            return hole
        if laps > 1:
            wanted = max(wanted, min(ceiling, int(peak * FILL)) - heap.held)
        elif creeping and not laps:
            wanted = max(wanted, min(size + size // CREEP, ceiling - heap.held))
        return heap.add(self._acquire_for(block, MOVABLE, wanted - wanted % self.alignment))

    def _rehouse(self, size: int, step: int, wanted: int, ceiling: int) -> Hole | None:
        """Give the blocks that are in a loop's way new slabs, which they will find next time."""
        heap, laps = self._movable, self._loops.laps
        if laps >= LAST_LAP + 3 or not self.backing.may_move():
            return None
        runs = [run for slab, run in self._candidates(size, step, size) if slab.size >= size]
        run = min(runs, key=cost, default=[])
        room = sum(block.size for block in run)
        growth = wanted - sum(slab.size for slab in heap.empty)
        if not 0 < room < growth or cost(run) > WORTH * wanted or not self.budget.allows(room):
            return None
        if heap.held + room > ceiling and laps < LAST_LAP:
            return None
        self._clear(Clearing([], run))
        return heap.best_fit(size, step)

    def _candidates(self, size: int, step: int, needed: int) -> list[tuple[Slab, list[Block]]]:
        """None at all once searching has taken its share of the time."""
        heap = self._movable
        if heap.held - heap.used <= MOVE_OVERHEAD:
            return []
        if self._looks > LOOKS_PER_REQUEST * (self.allocations + 1000):
            return []
        found = list(candidates(heap, size, step, needed))
        self._looks += len(heap.blocks) + sum(len(heap.blocks[slab]) for slab, _ in found)
        return [(slab, run) for slab, run in found if run]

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
        allocated = heap.turnover + heap.used + MOVE_OVERHEAD * self.allocations
        credit = MOVED_SHARE * allocated + 2 * heap.peak_used - self._paid
        options = []
        for slab, run in self._candidates(size, step, excess):
            price = cost(run)
            if price > WORTH * excess:
                continue
            clearing = plan_clearing(heap, run, self.alignment)
            gain = min(excess, (wanted if slab.size >= size else slab.size) - clearing.room)
            overshoots = heap.held + clearing.room > ceiling
            if overshoots:
                gain = min(gain, wanted - clearing.room)
            if price < (WORTH if price < credit else 1) * gain and self.budget.allows(clearing.room):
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
