"""The pooled policy: best fit in one class of slabs.

- A request takes the start of the smallest hole that holds it. Freed blocks merge with their
  neighbours. Separate pools for small and large blocks waste more.
- With no such hole, every empty slab is too small. They are all released, and only then does the pool
  grow, by the request or by `MIN_SLAB`. Slabs are thus only ever traded for a larger one, so a loop of
  fixed shapes soon stops reaching the driver.
- An empty slab that dwarfs the request is left whole and a new one is made, since one small block that
  lives long would pin it for good. Under a limit, a slab that is much of it is spared more readily.
- Images are whole slabs, kept by `ImageShelf`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable
from typing import Any

from memruntime.allocators.blocks import Block, Slab
from memruntime.allocators.holes import Holes
from memruntime.allocators.images import ImageShelf
from memruntime.allocators.pool import SLAB_SPACING, Pool
from memruntime.errors import OutOfMemoryError

MIN_SLAB = 1 << 20
DWARFS = 32


class PooledPool(Pool):
    kind = "pooled"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._caching = True
        self._holes = Holes()
        self._empty: dict[int, Slab] = {}
        self._shelf = ImageShelf()

    def _place(self, charged: int, size: int, image: Hashable | None) -> tuple[Slab, int]:
        if image is not None:
            return self._place_image(charged or size, size, image), 0
        start = self._holes.best_fit(size)
        if start is None:
            self._release_empty_slabs()
            self._release_all(self._shelf.make_room(size))
            start = self._grow(charged, size)
        elif start in self._empty and self._is_worth_sparing(self._empty[start], size):
            with contextlib.suppress(OutOfMemoryError):
                start = self._grow(charged, size)
        self._empty.pop(start, None)
        self._holes.carve(start, size)
        offset = start % SLAB_SPACING
        return self.slabs[start - offset], offset

    def _is_worth_sparing(self, slab: Slab, size: int) -> bool:
        limit = self.budget.limit
        ratio = 4 if limit is not None and slab.size > limit // 2 else DWARFS
        return slab.size > ratio * max(size, MIN_SLAB // 2)

    def _grow(self, charged: int, size: int) -> int:
        roomy = min(MIN_SLAB, self.max_slab)
        if size < roomy and self.budget.allows(roomy):
            slab = self._acquire(roomy)
        else:
            slab = self._acquire_unrounded(charged, size)
        slab.splittable = True
        self._holes.add(slab.address, slab.size)
        return slab.address

    def _place_image(self, wanted: int, size: int, image: Hashable) -> Slab:
        slab = self._shelf.reuse(image, wanted)
        if slab is None:
            unused = sum(empty.size for empty in self._empty.values())
            self._release_all(self._shelf.make_room(unused, size, wanted, image))
            slab = self._acquire(size, image)
            self._shelf.admit(slab, wanted)
        return slab

    def _vacate(self, block: Block) -> None:
        slab = block.slab
        if slab.splittable:
            if self._holes.add(slab.address + block.offset, block.size) == slab.size:
                self._empty[slab.address] = slab
        elif not self._shelf.put(slab):
            self._release(slab)

    def _release_empty_slabs(self) -> None:
        while self._empty:
            address, slab = self._empty.popitem()
            self._holes.remove(address)
            self._release(slab)

    def _release_all(self, slabs: list[Slab]) -> None:
        while slabs:  # popping lets each one go before the pool grows
            self._release(slabs.pop())

    def _drop_idle(self) -> None:
        self._release_empty_slabs()
        self._release_all(self._shelf.clear())

    def _gaps(self) -> dict[int, int]:
        """The holes as they follow from the live blocks."""
        ends = {a: a for a, slab in list(self.slabs.items()) if slab.splittable}
        gaps = {}
        for block in sorted(self.live, key=lambda block: block.offset):
            address = block.slab.address
            if address in ends:
                gaps[ends[address]] = address + block.offset - ends[address]
                ends[address] = address + block.offset + block.size
        for address, end in ends.items():
            gaps[end] = address + self.slabs[address].size - end
        return {start: size for start, size in gaps.items() if size}

    def _rebuild(self) -> None:
        super()._rebuild()
        self._holes, self._empty, self._shelf = Holes(), {}, ImageShelf()
        for start, size in self._gaps().items():
            self._holes.add(start, size)

    def _broken_invariants(self) -> list[str]:
        broken = super()._broken_invariants()
        if self._holes.size_at != self._gaps():
            broken.append("the holes are not exactly the merged gaps between the blocks")
        unused = set(self.slabs.values()) - {block.slab for block in list(self.live)}
        if unused != {*self._empty.values(), *self._shelf.idle}:
            broken.append("the idle slabs are not exactly those with no block")
        return broken
