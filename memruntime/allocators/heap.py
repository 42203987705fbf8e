"""Slabs that are split into blocks: holes merge with their neighbours and are found by best fit."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from operator import attrgetter

from memruntime.allocators.blocks import SLAB_SPACING, Block, Placement, Slab


class Heap:
    """Only the distinct sizes are kept sorted, so the cost does not grow with the number of holes.

    A size stays listed after its last hole is gone, since it tends to come back.
    """

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.blocks: dict[Slab, dict[Block, None]] = {}
        self.empty: dict[Slab, None] = {}
        self.size_at: dict[int, int] = {}  # of each hole, by its address
        self._start_before: dict[int, int] = {}
        self._by_size: dict[int, dict[int, Slab]] = {}
        self._sizes: list[int] = []

    def add(self, slab: Slab, blocks: Iterable[Block] = ()) -> None:
        self.blocks[slab] = dict.fromkeys(blocks)
        slab.placement = self.placement
        slab.used = sum(block.size for block in self.blocks[slab])
        if not slab.used:
            self.empty[slab] = None
        for start, size in self.gaps(slab):
            self.open(slab, start, size)

    def remove(self, slab: Slab) -> None:
        for start, _ in self.gaps(slab):
            self.close(start)
        del self.blocks[slab]
        self.empty.pop(slab, None)

    def in_order(self, slab: Slab) -> list[Block]:
        return sorted(self.blocks[slab], key=attrgetter("offset"))

    def gaps(self, slab: Slab) -> Iterator[tuple[int, int]]:
        """The address and size of a slab's holes, as they follow from its blocks."""
        end = 0
        for block in self.in_order(slab):
            if block.offset > end:
                yield slab.address + end, block.offset - end
            end = block.offset + block.size
        if slab.size > end:
            yield slab.address + end, slab.size - end

    def best_fit(self, size: int, step: int = 0) -> tuple[int, Slab] | None:
        """The smallest hole that holds `size` bytes at an offset that is a multiple of `step`."""
        sizes = self._sizes
        index = bisect_left(sizes, size)
        while index < len(sizes):
            holes = self._by_size[sizes[index]]
            if not holes:
                del self._by_size[sizes.pop(index)]
                continue
            start, slab = hole = holes.popitem()  # `reversed` would pass every deleted entry
            holes[start] = slab
            if not step or -(start % SLAB_SPACING) % step + size <= sizes[index]:
                return hole
            index += 1
        return None

    def occupy(self, block: Block, start: int) -> None:
        """Take a block's range out of the hole at `start`."""
        slab = block.slab
        if not slab.used:
            del self.empty[slab]
        slab.used += block.size
        self.blocks[slab][block] = None
        self.carve(slab, start, slab.address + block.offset, block.size)

    def carve(self, slab: Slab, start: int, address: int, size: int) -> None:
        rest = start + self.close(start) - address - size
        if address > start:
            self.open(slab, start, address - start)
        if rest:
            self.open(slab, address + size, rest)

    def vacate(self, block: Block) -> None:
        slab, size = block.slab, block.size
        del self.blocks[slab][block]
        slab.used -= size
        if not slab.used:
            self.empty[slab] = None
        start = slab.address + block.offset
        if start + size in self.size_at:
            size += self.close(start + size)
        if start in self._start_before:
            start = self._start_before[start]
            size += self.close(start)
        self.open(slab, start, size)

    def open(self, slab: Slab, start: int, size: int) -> None:
        self.size_at[start] = size
        self._start_before[start + size] = start
        if size in self._by_size:
            self._by_size[size][start] = slab
            return
        if len(self._sizes) > 2 * len(self.size_at) + 256:
            self._by_size = {size: holes for size, holes in self._by_size.items() if holes}
            self._sizes = sorted(self._by_size)
        self._by_size[size] = {start: slab}
        insort(self._sizes, size)

    def close(self, start: int) -> int:
        size = self.size_at.pop(start)
        del self._start_before[start + size], self._by_size[size][start]
        return size
