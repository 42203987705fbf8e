"""Planning which blocks to move, and where. Nothing here changes a heap for good."""

import heapq
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from memruntime.allocators.blocks import Block, Slab
from memruntime.allocators.slabset import Hole, SlabSet

MOVE_OVERHEAD = 32 << 10  # the bytes that could be copied in the time that one call takes
CANDIDATES = 6


class Clearing(NamedTuple):
    """Where a run of neighbouring blocks would go."""

    housed: list[tuple[Block, Hole]]  # to be moved in this order
    homeless: list[Block]  # they need new slabs

    @property
    def room(self) -> int:
        return sum(block.size for block in self.homeless)


def cost(blocks: Collection[Block]) -> int:
    return sum(block.size for block in blocks) + MOVE_OVERHEAD * len(blocks)


def step_of(block: Block, alignment: int) -> int:
    """What its offset is a multiple of, or 0 if the pool's alignment sees to that."""
    return math.lcm(block.alignment, alignment)


def cost_per_byte(heap: SlabSet, slab: Slab, needed: int) -> float:
    """Of emptying a slab, for each of the `needed` bytes that this wins."""
    price = slab.used + MOVE_OVERHEAD * len(heap.blocks[slab])
    return price / max(min(needed, slab.size - slab.used), 1)


def cheapest_run(heap: SlabSet, slab: Slab, size: int, step: int) -> list[Block]:
    """The neighbours whose leaving opens a hole of `size` bytes with the least copying, if any."""
    blocks = heap.in_order(slab)
    ends = [0, *(block.offset + block.size for block in blocks)]
    starts = [*(block.offset for block in blocks), slab.size]
    best, first, price = (math.inf, 0, 0), 0, 0
    for last, block in enumerate(blocks, 1):
        if block.pins:
            first, price = last, 0
            continue
        price += block.size + MOVE_OVERHEAD
        while first < last and starts[last] - ends[first] - -ends[first] % (step or 1) >= size:
            best = min(best, (price, first, last))
            price -= blocks[first].size + MOVE_OVERHEAD
            first += 1
    return blocks[best[1] : best[2]]


def candidates(
    heap: SlabSet, size: int, step: int, needed: int
) -> Iterator[tuple[Slab, list[Block]]]:
    """The sparsest slabs, each with what to move: enough to hold `size` bytes, or else everything.

    The list is empty where pins are in the way.
    """
    sparse = [slab for slab in heap.blocks if 0 < slab.used < slab.size]
    for large in (False, True):
        slabs = (slab for slab in sparse if (slab.size >= size) == large)
        for slab in heapq.nsmallest(CANDIDATES, slabs, lambda s: cost_per_byte(heap, s, needed)):
            if large:
                yield slab, cheapest_run(heap, slab, size, step)
            else:
                yield slab, [] if is_pinned(heap, slab) else heap.in_order(slab)


def is_pinned(heap: SlabSet, slab: Slab) -> bool:
    return any(block.pins for block in heap.blocks[slab])


def plan_clearing(heap: SlabSet, run: list[Block], alignment: int) -> Clearing:
    """Fit a run of blocks, largest first, into the holes that do not touch it."""
    touching = heap.holes_beside(run)
    for start in touching:
        heap.close(start)
    clearing, taken = Clearing([], []), []
    for block in sorted(run, key=lambda block: -block.size):
        step = step_of(block, alignment)
        hole = heap.best_fit(block.size, step)
        if hole is None or block.size % alignment:  # one cut to fit a limit would misalign the next
            clearing.homeless.append(block)
            continue
        start, slab = hole
        address = start + (slab.address - start) % (step or 1)
        heap.carve(slab, start, address, block.size)
        taken.append((slab, address, block.size))
        clearing.housed.append((block, hole))
    for place in taken:
        heap.merge(*place)
    for start, size in touching.items():
        heap.open(run[0].slab, start, size)
    return clearing
