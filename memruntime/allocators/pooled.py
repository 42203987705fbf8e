"""The pooled policy: best fit."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable
from typing import Any

from memruntime.allocators.blocks import FIXED, MOVABLE, WHOLE, Block, Slab
from memruntime.allocators.buffers import BufferShelf, is_snug, roomy
from memruntime.allocators.heap import Heap
from memruntime.allocators.images import ImageShelf
from memruntime.allocators.pool import Pool
from memruntime.errors import OutOfMemoryError

MIN_SLAB = 1 << 20
DWARFS = 32


class PooledPool(Pool):
    """With `whole`, every block gets a slab of about its own size."""

    kind = "pooled"

    def __init__(self, *args: Any, whole: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._caching = True
        self._whole = whole
        self._forget()

    def _forget(self) -> None:
        self._movable, self._fixed = Heap(MOVABLE), Heap(FIXED)
        self._images, self._buffers = ImageShelf(), BufferShelf()
        self._detached: dict[Slab, Heap] = {}

    def _place(self, block: Block) -> None:
        key, heap, step = block.key, self._movable, 0
        if not isinstance(key, int):
            if key.image is not None:
                return self._place_image(block, key.image)
            if key.placement == WHOLE:
                return self._place_whole(block)
            if key.placement == FIXED:
                heap = self._fixed
            step = math.lcm(key.alignment, self.alignment)
        if self._whole:
            return self._place_whole(block)
        hole = heap.best_fit(block.size, step)
        if hole is None:
            self._release_empty_slabs()
            self._release_all(self._images.make_room(block.size))
            self._release_all(self._buffers.make_room(block.size))
            hole = self._grow(heap, block)
        elif not hole[1].used and hole[1].size > DWARFS * max(block.size, MIN_SLAB // 2):
            with contextlib.suppress(OutOfMemoryError):
                hole = self._grow(heap, block)
        start, block.slab = hole
        block.offset = start - block.slab.address
        if step:
            block.offset += -block.offset % step
        return heap.occupy(block, start)

    def _grow(self, heap: Heap, block: Block) -> tuple[int, Slab]:
        slab = self._acquire_for(block, heap.placement, MIN_SLAB)
        heap.add(slab)
        return slab.address, slab

    def _place_whole(self, block: Block) -> None:
        slab = self._buffers.reuse(block.size)
        if slab is None:
            self._release_all(self._buffers.make_room(block.size))
            slab = self._acquire_for(block, WHOLE, roomy(block.size))
            self._buffers.admit(slab)
        block.slab = slab

    def _place_image(self, block: Block, image: Hashable) -> None:
        size = block.size = block.length
        wanted = block.charged or size
        slab = self._images.reuse(image, wanted)
        if slab is None:
            unused = sum(empty.size for empty in (*self._movable.empty, *self._fixed.empty))
            self._release_all(self._images.make_room(unused, size, wanted, image))
            self._release_all(self._buffers.make_room(size))
            slab = self._acquire(size, WHOLE, image)
            self._images.admit(slab, wanted)
        block.slab = slab

    def _vacate(self, block: Block) -> None:
        slab = block.slab
        if slab in self._movable.blocks:
            self._movable.vacate(block)
        elif slab in self._fixed.blocks:
            self._fixed.vacate(block)
        elif slab in self._detached:
            self._detached.pop(slab).add(slab)
        elif not (self._images.put(slab) or self._buffers.put(slab)):
            self._release(slab)

    def _detach(self, block: Block) -> None:
        slab = block.slab
        heap = self._fixed if slab.placement == FIXED else self._movable
        if slab in heap.blocks:
            if block.offset or slab.used > block.size or not is_snug(slab.size, block.size):
                return
            heap.remove(slab)
            self._detached[slab] = heap
        super()._detach(block)

    def _release_empty_slabs(self) -> None:
        for heap in (self._movable, self._fixed):
            for slab in list(heap.empty):
                heap.remove(slab)
                self._release(slab)

    def _release_all(self, slabs: list[Slab]) -> None:
        while slabs:  # popping lets each one go before the pool grows
            self._release(slabs.pop())

    def _drop_idle(self) -> None:
        self._release_empty_slabs()
        self._release_all(self._images.clear())
        self._release_all(self._buffers.clear())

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
                (self._fixed if slab.placement == FIXED else self._movable).add(slab, blocks)

    def _broken_invariants(self) -> list[str]:
        broken, blocks = super()._broken_invariants(), self._blocks_by_slab()
        for heap in (self._movable, self._fixed):
            if any(set(blocks.get(slab, ())) != set(held) for slab, held in heap.blocks.items()):
                broken.append("a slab does not list exactly its blocks")
            if heap.size_at != dict(gap for slab in heap.blocks for gap in heap.gaps(slab)):
                broken.append("the holes are not exactly the merged gaps between the blocks")
        idle = {*self._movable.empty, *self._fixed.empty, *self._images.idle, *self._buffers.idle}
        if idle != set(self.slabs.values()) - set(blocks):
            broken.append("the idle slabs are not exactly those with no block")
        return broken
