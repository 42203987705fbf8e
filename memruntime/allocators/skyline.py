"""Skyline placement: fill the lowest valley with the best block that fits between its walls."""

from __future__ import annotations

import heapq
import math
import time
from bisect import bisect_left
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from memruntime.allocators.lifetimes import Ints, Lifetimes

# A wide valley offers only its first so many blocks, which keeps a step's cost bounded.
_WINDOW = 2048
_WALL = 1 << 63


def skyline_plans(blocks: Lifetimes, goal: int, deadline: float) -> Iterator[Ints]:
    """Yield a plan for each of four plain orders, then for variations on the best order so far.

    After the first, a plan is begun only if it should be ready by the deadline.
    """
    rng = np.random.default_rng(0)
    width, size = (blocks.end - blocks.first).astype(float), blocks.size.astype(float)
    longest = width + size / (2 * size.max())
    # Earliest first alternates a chain of layers between two levels, which is optimal.
    earliest = len(blocks.load) - blocks.first + longest / (2 * longest.max())
    plain = iter((width * size, earliest, size, longest))
    priority = best_priority = next(plain)
    best_excess, too_high = math.inf, np.zeros(len(blocks), np.bool_)
    while True:
        started = time.monotonic()
        offsets = _place(blocks, priority)
        duration = time.monotonic() - started
        yield offsets
        # Twice, to leave time for checking the plan.
        if time.monotonic() + 2 * duration > deadline:
            return
        excess = offsets + blocks.size - goal
        if excess.max() <= best_excess:
            best_priority, best_excess, too_high = priority, excess.max(), excess > 0
        promoted = too_high & (rng.random(len(blocks)) < rng.random())
        change = rng.normal(0, rng.uniform(0, 0.3), len(blocks)) + promoted * rng.exponential(2)
        priority = next(plain, np.clip(best_priority * np.exp(change), 1e-100, 1e100))


def _place(blocks: Lifetimes, priority: NDArray[np.float64]) -> Ints:
    """Return offsets, preferring blocks of high `priority`, which must be positive."""
    waiting = _WaitingBlocks(blocks, priority)
    skyline = _Skyline(len(blocks.load))
    firsts, ends = blocks.first.tolist(), blocks.end.tolist()
    sizes, alignments = blocks.size.tolist(), blocks.alignment.tolist()
    offsets = [0] * len(blocks)
    for _ in range(len(blocks)):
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
        self._heap: list[tuple[int, int, int]] = []
        self.set(0, 0, sections)

    def set(self, level: int, left: int, right: int) -> None:
        self._starting_at[left] = level, right
        self._ending_at[right] = level, left
        heapq.heappush(self._heap, (level, left, right))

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
            level, left, right = heapq.heappop(self._heap)
            if self._starting_at[left] == (level, right):
                return level, left, right


class _WaitingBlocks:
    """The blocks not yet placed, in order of birth."""

    def __init__(self, blocks: Lifetimes, priority: NDArray[np.float64]) -> None:
        self._blocks = blocks
        order = np.argsort(blocks.first, kind="stable")
        self._keep(order, priority[order])

    def _keep(self, order: Ints, priority: NDArray[np.float64]) -> None:
        self._order, self._priority, self._taken = order, priority, 0
        self._firsts = self._blocks.first[order].tolist()
        self._ends = self._blocks.end[order]

    def take_best(self, left: int, right: int) -> int | None:
        if self._taken > max(_WINDOW, len(self._order) // 4):
            waiting = self._priority > 0
            self._keep(self._order[waiting], self._priority[waiting])
        start, stop = bisect_left(self._firsts, left), bisect_left(self._firsts, right)
        while start < stop:
            window = slice(start, min(start + _WINDOW, stop))
            fitting = self._priority[window] * (self._ends[window] <= right)
            best = int(fitting.argmax())
            if fitting[best]:
                self._priority[start + best] = 0
                self._taken += 1
                return int(self._order[start + best])
            start = window.stop
        return None
