"""A pool that can move the blocks of its heap. `GrowingPool` decides when that is worth it.

When memory has run out, cost no longer matters. Slabs are then traded for exact ones, sparsest
first: on the device while there is room, and after that through the host. Around a pinned block,
whose slab must stay, the others are slid together.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from memruntime.allocators.blocks import MOVABLE, Block, Slab
from memruntime.allocators.compaction import (
    MOVE_OVERHEAD,
    Clearing,
    cheapest_run,
    cost,
    cost_per_byte,
    is_pinned,
    plan_clearing,
    step_of,
)
from memruntime.allocators.pool import Pool, round_up
from memruntime.allocators.slabset import Hole, SlabSet
from memruntime.errors import OutOfMemoryError

WORTH = 32  # at most this many bytes are copied to win one, unless memory has run out
SHARED_SLAB = 1 << 20  # smaller blocks share a slab


class MovingPool(Pool):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._movable = SlabSet(MOVABLE)

    def _drop(self, heap: SlabSet, slab: Slab) -> None:
        heap.remove(slab)
        self._release(slab)

    def _drop_empty(self, heap: SlabSet) -> None:
        while heap.empty:
            self._drop(heap, heap.empty.popitem()[0])

    def _move(self, block: Block, hole: Hole) -> None:
        heap, (start, slab) = self._movable, hole
        source, old_offset, offset = block.slab, block.offset, start - slab.address
        offset += -offset % (step_of(block, self.alignment) or 1)
        if block.pins and source.address:
            raise OutOfMemoryError("a finaliser pinned a block that was about to move")
        self.backing.move(block, slab, offset)
        block.slab, block.offset = slab, offset
        if source is slab:  # its old range may touch the hole
            heap.carve(slab, start, slab.address + offset, block.size)
            heap.merge(slab, slab.address + old_offset, block.size)
        else:
            if source.address:
                heap.vacate(block, source, old_offset)
            heap.occupy(block, start)
        self.moves += 1
        self.moved_bytes += block.size if self.guard else block.length
        if self.on_move:
            self.on_move(block, self.reserved)

    def _strand(self, block: Block) -> None:
        if block.pins:
            raise OutOfMemoryError("a finaliser pinned a block that was about to move")
        slab, offset, stand_in = block.slab, block.offset, self.backing.to_host(block)
        self.stranded.append(block)
        self.moves += 1
        block.slab, block.offset = stand_in, 0
        self._movable.vacate(block, slab, offset)

    def _move_to_new_slabs(self, blocks: list[Block]) -> None:
        """Exact ones. A large block gets its own, which is then free as soon as the block is."""
        groups: list[list[Block]] = []
        filled = 0
        for block in sorted(blocks, key=lambda block: (not block.alignment, -block.size)):
            filled += block.size
            if not groups or block.alignment or filled > min(self._shared_slab, self.max_slab):
                groups.append([])
                filled = block.size
            groups[-1].append(block)
        for group in groups:
            slab = self._acquire(sum(block.size for block in group), MOVABLE)
            start, _ = self._movable.add(slab)
            for block in group:
                self._move(block, (start, slab))
                start += block.size

    @property
    def _shared_slab(self) -> int:
        """The size of a slab for small blocks: little beside the whole heap."""
        share = round_up(self._movable.peak_used // 128, self.alignment)
        return min(max(share, round_up(SHARED_SLAB // 8, self.alignment)), SHARED_SLAB)

    def _clear(self, clearing: Clearing, through_host: bool = False) -> bool:
        """False if there was no room for all of it. Every block has a place all the same."""
        try:
            for block, hole in clearing.housed:
                self._move(block, hole)
            if through_host:
                for block in clearing.homeless:
                    self._strand(block)
            else:
                self._move_to_new_slabs(clearing.homeless)
        except OutOfMemoryError:
            return False
        return True

    def _restore(self) -> None:
        try:
            self._house_stranded()
        finally:
            self.stranded[:] = [block for block in self.stranded if not block.slab.address]

    def _house_stranded(self) -> None:
        for block in sorted(self.stranded, key=lambda block: -block.size):
            hole = self._movable.best_fit(block.size, step_of(block, self.alignment))
            if hole:
                self._move(block, hole)
        homeless = [block for block in self.stranded if not block.slab.address]
        if homeless:
            self._drop_idle()
            self._move_to_new_slabs(homeless)

    def _compact(self) -> None:
        heap = self._movable
        for slab in self._sparsest_first() if self.backing.may_move() else ():
            waste = slab.size - slab.used
            worth = waste > MOVE_OVERHEAD and cost(heap.blocks[slab]) <= WORTH * waste
            if worth and not is_pinned(heap, slab):
                self._trade(slab, False)
        self._drop_empty(heap)
        heap.reset_peaks()

    def _shrink(self, enough: Callable[[], bool], move: bool, wanted: Block | None = None) -> None:
        self._drop_idle()
        heap = self._movable
        if not (move and heap.size_at and self.backing.may_move()) or enough():
            return
        for through_host in (False, True):
            for slab in self._sparsest_first():
                if slab not in heap.blocks or not heap.size_at:
                    continue
                if is_pinned(heap, slab):
                    changed = self._gather_holes(slab, through_host, wanted)
                else:
                    changed = self._trade(slab, through_host)
                self._drop_empty(heap)
                if changed and enough():
                    return

    def _sparsest_first(self) -> list[Slab]:
        heap = self._movable
        return sorted(heap.blocks, key=lambda slab: cost_per_byte(heap, slab, slab.size))

    def _trade(self, slab: Slab, through_host: bool) -> bool:
        """Empty a slab into other holes and exact new slabs, and release it."""
        heap = self._movable
        clearing = plan_clearing(heap, heap.in_order(slab), self.alignment)
        if clearing.homeless and slab.used == slab.size:
            return False
        if not through_host and not self.budget.allows(clearing.room):
            return False
        if self._clear(clearing, through_host):
            self._drop(heap, slab)
        if through_host:
            self._restore()
        return True

    def _gather_holes(self, slab: Slab, through_host: bool, wanted: Block | None) -> bool:
        """Open a hole for a request in a slab that is pinned."""
        heap, moves = self._movable, self.moves
        if through_host and slab.used < slab.size:
            self._slide(slab)
        if wanted and slab.size >= wanted.size:
            run = cheapest_run(heap, slab, wanted.size, step_of(wanted, self.alignment))
            clearing = plan_clearing(heap, run, self.alignment)
            if self.budget.allows(clearing.room):
                self._clear(clearing)
        return self.moves > moves

    def _slide(self, slab: Slab) -> None:
        """Towards offset 0, as far as the pinned blocks let each go."""
        end = 0
        with contextlib.suppress(OutOfMemoryError):
            for block in self._movable.in_order(slab):
                offset = round_up(end, step_of(block, self.alignment) or 1)
                if offset < block.offset and not block.pins:
                    if offset + block.size > block.offset:
                        self._strand(block)
                    self._move(block, (slab.address + end, slab))
                    self.stranded[:] = [each for each in self.stranded if each is not block]
                end = block.offset + block.size
        self._restore()
