"""When the movable heap grows, and when its blocks move instead. `pooled.py` has the policy."""

from typing import Any

from memruntime.allocators.blocks import MOVABLE, Block, Slab
from memruntime.allocators.compaction import (
    MOVE_OVERHEAD,
    Clearing,
    candidates,
    cost,
    plan_clearing,
)
from memruntime.allocators.loops import REMEMBERED, SHORTEST_LAP, LoopWatch
from memruntime.allocators.moving import SHARED_SLAB, WORTH, MovingPool
from memruntime.allocators.slabset import Hole

SLACK = 1.02
SLACK_PER_LAP = 0.0125
ROOMY_LAP = 3  # from this one on, a loop's new slabs have room to spare
LAST_LAP = 7  # from this one on, blocks only move into new slabs
OVERTIME = 2000  # requests after that, and then nothing moves
HUGE_SHARE = 8  # a block is huge if this many make the peak
CREEP = 32  # a size that has just outgrown a slab gets this share on top

# What moves and swaps may cost.
MOVED_SHARE = 1 / 25  # of the bytes that were allocated
LOOKS_PER_REQUEST = 16  # at slabs and blocks, in search of moves
REQUESTS_PER_SWAP = 200
SWAPS_PER_PEAK = 6  # once the peak stands still, more would win nothing


class GrowingPool(MovingPool):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._loops = LoopWatch()
        self._swapped: set[int] = set()
        self._swaps = self._swaps_at_peak = self._peak_at_swap = self._looks = self._paid = 0

    def _swap(self, block: Block, hole: Hole) -> Hole:
        """Trade an empty slab for an exact one, if a huge block would leave a huge part unused."""
        heap, size, slab = self._movable, block.size, hole[1]
        if heap.peak_used > self._peak_at_swap + self._peak_at_swap // HUGE_SHARE:
            self._peak_at_swap, self._swaps_at_peak = heap.peak_used, 0
        if (
            self._swaps_at_peak >= SWAPS_PER_PEAK
            or HUGE_SHARE * min(size, slab.size - size) <= heap.peak_used
            or size <= self._shared_slab
            or size in self._swapped
            or self._loops.laps > 1
            or self._swaps > 4 + self.allocations // REQUESTS_PER_SWAP
        ):
            return hole
        if len(self._swapped) > REMEMBERED:
            self._swapped.clear()
        self._swapped.add(size)
        self._swaps += 1
        self._swaps_at_peak += 1
        self._drop(heap, slab)
        return heap.add(self._acquire_for(block, MOVABLE))

    def _make_hole(self, block: Block, step: int) -> Hole:
        heap, size = self._movable, block.size
        again = self._loops.missed(heap, size, self.allocations)
        laps, peak = self._loops.laps, max(heap.peak_used, heap.used + size)
        ceiling = max(heap.peak_held, int(peak * (SLACK + SLACK_PER_LAP * min(laps, LAST_LAP - 1))))
        wanted = max(size, self._shared_slab if heap.held else SHARED_SLAB)
        if again and (hole := self._rehouse(size, step, wanted, ceiling)):
            return hole
        creeping = any(size - 2 * size // CREEP < slab.size for slab in heap.empty)
        self._drop_empty(heap)
        if laps < LAST_LAP and (hole := self._move_instead(size, step, wanted, ceiling)):
            return hole
        if laps >= ROOMY_LAP and size * HUGE_SHARE < peak:
            wanted = max(wanted, min(size + peak // 16, ceiling - heap.held))
        elif creeping and not laps:
            wanted = max(wanted, min(size + size // CREEP, ceiling - heap.held))
        return heap.add(self._acquire_for(block, MOVABLE, wanted - wanted % self.alignment))

    def _rehouse(self, size: int, step: int, wanted: int, ceiling: int) -> Hole | None:
        """Give the blocks that are in a loop's way new slabs, which they will find next time."""
        heap, laps = self._movable, self._loops.laps
        if laps >= LAST_LAP + 1 + OVERTIME // max(self._loops.lap_length, SHORTEST_LAP):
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

    def _move_instead(self, size: int, step: int, wanted: int, ceiling: int) -> Hole | None:
        """Move blocks until `size` bytes have a hole, or `wanted` more are below the ceiling."""
        heap = self._movable
        while heap.held + wanted > ceiling:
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
            worth = WORTH if price < credit else 1
            if price >= worth * excess:
                continue
            clearing = plan_clearing(heap, run, self.alignment)
            room = clearing.room
            gain = min(excess, (wanted if slab.size >= size else slab.size) - room, wanted - room)
            if price < worth * gain and self.budget.allows(room):
                options.append((heap.held + room > ceiling, price / gain, price, clearing))
        if not options:
            return None
        *_, price, clearing = min(options, key=lambda option: option[:2])
        self._paid += price
        return clearing

    def _candidates(self, size: int, step: int, needed: int) -> list[tuple[Slab, list[Block]]]:
        """None at all once searching has taken its share of the time."""
        heap = self._movable
        if (
            heap.held - heap.used <= MOVE_OVERHEAD
            or (size <= MOVE_OVERHEAD and heap.held - heap.used < 2 * SHARED_SLAB)
            or self._looks > LOOKS_PER_REQUEST * (self.allocations + 1000)
            or not self.backing.may_move()
        ):
            return []
        found = list(candidates(heap, size, step, needed))
        self._looks += len(heap.blocks) + sum(len(heap.blocks[slab]) for slab, _ in found)
        return [(slab, run) for slab, run in found if run]

    def _reset_peaks(self) -> None:
        super()._reset_peaks()
        self._movable.reset_peaks()
