"""Slabs that are split into blocks: holes merge with their neighbours and are found by best fit."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from operator import attrgetter

from memruntime.allocators.blocks import Block, Placement, Slab

Hole = tuple[int, Slab]  # its address, and where it is


class SlabSet:
    """Only the distinct sizes are kept sorted, so the cost does not grow with the number of holes.

    A size stays listed for a while after its last hole is gone, since it tends to come back.
    """

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.blocks: dict[Slab, dict[Block, None]] = {}
        self.empty: dict[Slab, None] = {}
        self.size_at: dict[int, int] = {}  # of each hole, by its address
        self.held = self.used = self.peak_held = self.peak_used = 0
        self.turnover = 0  # the bytes of all blocks that have left
        self._start_before: dict[int, int] = {}
        self._by_size: dict[int, dict[int, Slab]] = {}
        self._sizes: list[int] = []

    def add(self, slab: Slab, blocks: Iterable[Block] = ()) -> Hole:
        self.blocks[slab] = dict.fromkeys(blocks)
        slab.placement = self.placement
        slab.used = sum(block.size for block in self.blocks[slab])
        self.used += slab.used
        self.held += slab.size
        self.peak_held = max(self.peak_held, self.held)
        if not slab.used:
            self.empty[slab] = None
        for start, size in self.gaps(slab):
            self.open(slab, start, size)
        return slab.address, slab

    def remove(self, slab: Slab) -> None:
        for start, _ in self.gaps(slab):
            self.close(start)
        del self.blocks[slab]
        self.empty.pop(slab, None)
        self.used -= slab.used
        self.held -= slab.size

    def reset_peaks(self) -> None:
        self.peak_held, self.peak_used = self.held, self.used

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

    def holes_beside(self, blocks: Iterable[Block]) -> dict[int, int]:
        starts: list[int] = []
        for block in blocks:
            address = block.slab.address + block.offset
            starts += self._start_before.get(address, 0), address + block.size
        return {start: self.size_at[start] for start in starts if start in self.size_at}

    def best_fit(self, size: int, step: int = 0) -> Hole | None:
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
            if not step or (slab.address - start) % step + size <= sizes[index]:
                return hole
            index += 1
        return None

    def occupy(self, block: Block, start: int) -> None:
        """Take a block's range out of the hole at `start`."""
        slab, size = block.slab, block.size
        if not slab.used:
            del self.empty[slab]
        self.blocks[slab][block] = None
        slab.used += size
        self.used += size
        if self.used > self.peak_used:
            self.peak_used = self.used
        self.carve(slab, start, slab.address + block.offset, size)

    def place(self, block: Block, huge: int, alignment: int) -> bool:
        """`best_fit` and `occupy` in one. It declines to cut an empty slab into two huge parts.

        A large block keeps to an edge of its slab, so that moving small ones can free all the rest.
        """
        size, sizes, by_size = block.size, self._sizes, self._by_size
        index = bisect_left(sizes, size)
        while index < len(sizes):
            room = sizes[index]
            if holes := by_size[room]:
                break
            del by_size[room], sizes[index]
        else:
            return False
        start, slab = holes.popitem()
        if not slab.used:
            if size > huge < room - size:
                holes[start] = slab
                return False
            del self.empty[slab]
        offset = start - slab.address
        at_end = 2 * size > huge and 0 < offset == slab.size - room and not room % alignment
        block.slab, block.offset = slab, offset + room - size if at_end else offset
        self.blocks[slab][block] = None
        slab.used += size
        used = self.used = self.used + size
        if used > self.peak_used:
            self.peak_used = used
        del self.size_at[start]
        if at_end:
            del self._start_before[start + room]
            if room > size:
                self.open(slab, start, room - size)
        elif room > size:
            self.open(slab, start + size, room - size)
        else:
            del self._start_before[start + size]
        return True

    def vacate(self, block: Block, slab: Slab, offset: int) -> None:
        size = block.size
        del self.blocks[slab][block]
        slab.used -= size
        self.used -= size
        self.turnover += size
        if not slab.used:
            self.empty[slab] = None
        self.merge(slab, slab.address + offset, size)

    def carve(self, slab: Slab, start: int, address: int, size: int) -> None:
        rest = start + self.close(start) - address - size
        if address > start:
            self.open(slab, start, address - start)
        if rest:
            self.open(slab, address + size, rest)

    def merge(self, slab: Slab, start: int, size: int) -> None:
        """Free a range. `open` overwrites what the neighbours have at the far ends."""
        end = start + size
        if after := self.size_at.pop(end, 0):
            del self._by_size[after][end]
        if before := self._start_before.pop(start, 0):
            del self._by_size[start - before][before]
            start = before
        self.open(slab, start, end + after - start)

    def open(self, slab: Slab, start: int, size: int) -> None:
        self.size_at[start] = size
        self._start_before[start + size] = start
        holes = self._by_size.get(size)
        if holes is not None:
            holes[start] = slab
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
