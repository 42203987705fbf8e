"""Skyline placement: fill the lowest valley with the best block that fits between its walls."""

import heapq
import math
import time
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from memruntime.allocators.lifetimes import Ints, Lifetimes

# A wide valley offers only its first so many blocks, which keeps a step's cost bounded.
_WINDOW = 2048
# Up to here a loop in Python is quicker than calling NumPy.
_FEW = 24
# Blocks are passed over this many at a time where none of them ends soon enough.
_CHUNK = 256
# A trace this long gets time for few orders, so they are first tried on samples.
_LONG_TRACE, _SAMPLE = 50_000, 4000
_PROGRESS_BLOCKS = 1 << 12
_WALL = 1 << 63

Priority = NDArray[np.float64]


def skyline_plans(
    blocks: Lifetimes, goal: int, deadline: float, advance: Callable[[int], object] | None = None
) -> Iterator[Ints]:
    """Yield a plan for each of four plain orders, then for variations on the best order so far.

    After the first, a plan is begun only if it should be ready by the deadline. `advance(count)`
    is told now and then of further blocks placed.
    """
    rng = np.random.default_rng(0)
    width, size = (blocks.end - blocks.first).astype(float), blocks.size.astype(float)
    longest = width + size / (2 * size.max())
    # Earliest first alternates a chain of layers between two levels, which is optimal.
    earliest = len(blocks.load) - blocks.first + longest / (2 * longest.max())
    plain = iter(_likeliest_first(blocks, [width * size, earliest, size, longest]))
    priority = best_priority = next(plain)
    best_excess, too_high = math.inf, np.zeros(len(blocks), np.bool_)
    while True:
        started = time.monotonic()
        offsets = _place(blocks, priority, advance)
        duration = time.monotonic() - started
        yield offsets
        # Twice, to leave time for checking the plan.
        if time.monotonic() + 2 * duration > deadline:
            return
        excess = offsets + blocks.size - goal
        if excess.max() <= best_excess:
            best_priority, best_excess, too_high = priority, int(excess.max()), excess > 0
        promoted = too_high & (rng.random(len(blocks)) < rng.random())
        change = rng.normal(0, rng.uniform(0, 0.3), len(blocks)) + promoted * rng.exponential(2)
        priority = next(plain, np.clip(best_priority * np.exp(change), 1e-100, 1e100))


def _likeliest_first(blocks: Lifetimes, orders: list[Priority]) -> list[Priority]:
    """By how well they place the blocks born near the fullest moment, and some from all over."""
    if len(blocks) < _LONG_TRACE:
        return orders
    by_distance = np.argsort(abs(blocks.first - blocks.load.argmax()), kind="stable")
    excess = np.zeros(len(orders))
    for members in (by_distance[:_SAMPLE], by_distance[:: len(blocks) // _SAMPLE]):
        sample = blocks.subset(members)
        heights = [sample.height(_place(sample, order[members], None)) for order in orders]
        excess += np.array(heights) / sample.lower_bound
    return [orders[index] for index in excess.argsort(kind="stable")]


def _place(blocks: Lifetimes, priority: Priority, advance: Callable[[int], object] | None) -> Ints:
    """Return offsets, preferring blocks of high `priority`, which must be positive."""
    waiting = _WaitingBlocks(blocks, priority)
    skyline = _Skyline(len(blocks.load))
    # Unlike lists, these keep a block's numbers where its neighbours' are, in the cache.
    firsts, ends, sizes, alignments = (
        column.data for column in (blocks.first, blocks.end, blocks.size, blocks.alignment)
    )
    offsets = [0] * len(blocks)
    for count in range(1, len(blocks) + 1):
        if advance and not count % _PROGRESS_BLOCKS:
            advance(_PROGRESS_BLOCKS)
        level, left, right = skyline.pop_lowest()
        while (block := waiting.take_best(left, right)) is None:
            skyline.fill(left, right)
            level, left, right = skyline.pop_lowest()
        offsets[block] = level + -level % alignments[block]
        first, end = firsts[block], ends[block]
        if left < first:
            skyline.set(level, left, first)
        if end < right:
            skyline.set(level, end, right)
        skyline.merge(offsets[block] + sizes[block], first, end)
    return np.array(offsets, np.int64)


class _Skyline:
    """Level runs of sections, each known by both of its ends."""

    def __init__(self, sections: int) -> None:
        self._starting_at = [(_WALL, 0)] * (sections + 1)
        self._ending_at = [(_WALL, 0)] * (sections + 1)
        self._heap: list[int] = []  # level and left in one number, which compares quickly
        self._span = sections + 1
        self.set(0, 0, sections)

    def set(self, level: int, left: int, right: int) -> None:
        self._starting_at[left] = level, right
        self._ending_at[right] = level, left
        heapq.heappush(self._heap, level * self._span + left)

    def merge(self, level: int, left: int, right: int) -> None:
        """Set a run, joined to the neighbours at its level."""
        if self._ending_at[left][0] == level:
            self._starting_at[left] = _WALL, 0
            left = self._ending_at[left][1]
        if self._starting_at[right][0] == level:
            joint, right = right, self._starting_at[right][1]
            self._starting_at[joint] = _WALL, 0
        self.set(level, left, right)

    def fill(self, left: int, right: int) -> None:
        """Give up a valley, as far as its lower wall."""
        self.merge(min(self._ending_at[left][0], self._starting_at[right][0]), left, right)

    def pop_lowest(self) -> tuple[int, int, int]:
        while True:
            level, left = divmod(heapq.heappop(self._heap), self._span)
            now, right = self._starting_at[left]
            if now == level:
                return level, left, right


class _WaitingBlocks:
    """The blocks not yet placed, in order of birth. One that is taken ends after every section."""

    def __init__(self, blocks: Lifetimes, priority: Priority) -> None:
        self._blocks, self._never = blocks, len(blocks.load) + 1
        order = np.argsort(blocks.first, kind="stable")
        self._keep(order, priority[order])

    def _keep(self, order: Ints, priority: Priority) -> None:
        self._order, self._priority, self._ends = order, priority, self._blocks.end[order]
        self._until_compaction = max(_WINDOW, len(order) // 4)
        self._born_before = np.searchsorted(self._blocks.first[order], np.arange(self._never)).data
        self._end_of, self._priority_of = self._ends.data, priority.data
        self._soonest_end = np.zeros(len(order) // _CHUNK + 1, np.int64)  # of a chunk, at least

    def take_best(self, left: int, right: int) -> int | None:
        if self._until_compaction < 0:
            waiting = self._ends < self._never
            self._keep(self._order[waiting], self._priority[waiting])
        start, stop = self._born_before[left], self._born_before[right]
        best = None
        if stop - start > _FEW:
            best = self._best_of_many(start, stop, right)
        else:
            highest, end_of, priority_of = 0.0, self._end_of, self._priority_of
            for index in range(start, stop):
                if end_of[index] <= right and priority_of[index] > highest:
                    best, highest = index, priority_of[index]
        if best is None:
            return None
        self._end_of[best] = self._never
        self._until_compaction -= 1
        return self._order.item(best)

    def _best_of_many(self, start: int, stop: int, right: int) -> int | None:
        """From the first window in which any block fits."""
        while True:
            window = slice(start, min(start + _WINDOW, stop))
            fitting = self._priority[window] * (self._ends[window] <= right)
            best = int(fitting.argmax())
            if fitting[best]:
                return start + best
            start = window.stop
            chunk = self._first_fitting_chunk(start, stop, right) if start < stop else None
            if chunk is None:
                return None
            start += max(0, chunk * _CHUNK - start) // _WINDOW * _WINDOW

    def _first_fitting_chunk(self, start: int, stop: int, right: int) -> int | None:
        first = start // _CHUNK
        hopeful = self._soonest_end[first : (stop - 1) // _CHUNK + 1] <= right
        for chunk in first + hopeful.nonzero()[0]:
            self._soonest_end[chunk] = self._ends[chunk * _CHUNK :][:_CHUNK].min()
            if self._soonest_end[chunk] <= right:
                return int(chunk)
        return None
