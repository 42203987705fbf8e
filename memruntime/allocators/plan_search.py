"""A depth-first search for offsets that fit a given capacity.

Plans are built from the bottom up. Each step takes a block that lies in a valley of the skyline
and either places it there, or rules that it must rest on a block yet to be placed. A branch dies
when the unplaced blocks of some section no longer fit above its floor. The failure is explained
by lower bounds on those blocks, and decisions that did not raise them are undone without trying
their alternative. Runs are short and randomised, and later ones go first to the sections and
blocks that failed. Explanations are approximate, so giving up proves nothing.
"""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from memruntime.allocators.lifetimes import Ints, Lifetimes

Mask = NDArray[np.bool_]

# Memory grows with the square of the count, and far fewer steps fit in any budget.
MAX_BLOCKS = 2000

_PLACED = 1 << 62
_BLAMELESS = -1
_FAILURES_PER_RUN = 100
_MEMORY_OF_FAILURES = 0.8


def search_plans(
    blocks: Lifetimes, capacity: Callable[[], int], rng: np.random.Generator, deadline: float
) -> Iterator[Ints | None]:
    """Make run after run, yielding offsets that fit `capacity()`, or None where a run fails."""
    search = _Search(blocks)
    for length in _luby_sequence():
        search.section_failures *= _MEMORY_OF_FAILURES
        search.block_failures *= _MEMORY_OF_FAILURES
        run = _Run(search, capacity(), search.draw_taste(rng))
        yield run.solve(length * _FAILURES_PER_RUN, deadline)


class _Search:
    """What the runs share: which blocks meet where, and where earlier runs failed."""

    def __init__(self, blocks: Lifetimes) -> None:
        self.blocks = blocks
        sections = np.arange(len(blocks.load))
        self.covers = (blocks.first <= sections[:, None]) & (sections[:, None] < blocks.end)
        self.meets = (blocks.first[:, None] < blocks.end) & (blocks.first < blocks.end[:, None])
        np.fill_diagonal(self.meets, False)
        section_of_member, self.members = np.nonzero(self.covers)
        self.member_starts = np.searchsorted(section_of_member, sections)
        self.section_failures = np.zeros(len(sections))
        self.block_failures = np.zeros(len(blocks))

    def draw_taste(self, rng: np.random.Generator) -> _Taste:
        blocks = self.blocks
        by_size = rng.uniform(0, 0.5)
        priority = (
            (1 - by_size) * np.log(blocks.end - blocks.first)
            + by_size * np.log(blocks.size)
            + rng.uniform(0, 2) * self.block_failures / (1 + self.block_failures.max())
            + rng.normal(0, 0.15, len(blocks))
        )
        return _Taste(priority, flush_bonus=rng.uniform(0, 2), lowest_first=rng.random() < 0.5)


@dataclass(frozen=True)
class _Taste:
    """How one run chooses. No single taste suits every trace."""

    priority: NDArray[np.float64]
    flush_bonus: float
    lowest_first: bool


@dataclass(frozen=True)
class _Step:
    """The state before a change, and the blocks whose bounds the change relied on."""

    lowest: Ints
    floating: Mask
    neighbours: Mask
    placed: int | None = None
    earlier_blame: Ints | None = None


class _Run:
    """One descent with backtracking.

    `lowest` is each block's least possible offset, and `floating` marks those that must rest on
    a block yet to be placed. Both are replaced, never changed, so that steps can hold them.
    A blame gives, for each block, the least offset that a failure depends on.
    """

    def __init__(self, search: _Search, capacity: int, taste: _Taste) -> None:
        self._search, self._capacity, self._taste = search, capacity, taste
        blocks = self._blocks = search.blocks
        self._lowest = np.zeros(len(blocks), np.int64)
        self._floating = np.zeros(len(blocks), np.bool_)
        self._offsets = np.zeros(len(blocks), np.int64)
        self._unplaced = len(blocks)
        self._highest_floor = capacity - blocks.load
        self._crossing_into = self._count_by_section(blocks.first + 1, blocks.end)
        self._focus = int(search.section_failures.argmax())
        self._steps: list[_Step] = []

    def solve(self, failures: int, deadline: float) -> Ints | None:
        while self._unplaced:
            blame = self._advance()
            if blame is not None:
                failures -= 1
                if failures < 0 or not self._backtrack(blame):
                    return None
            if time.monotonic() > deadline:
                return None
        return self._offsets

    def _advance(self) -> Ints | None:
        """Take one step, or return the blame for a dead end."""
        search, blocks, lowest = self._search, self._blocks, self._lowest
        floor = np.minimum.reduceat(lowest[search.members], search.member_starts)
        slack = np.where(floor < _PLACED, self._highest_floor - floor, _PLACED)
        tightest = int(slack.argmin())
        if slack[tightest] < 0:
            return self._blame_section(tightest)
        plateau = np.zeros(len(floor), np.int64)
        (floor[1:] != floor[:-1]).cumsum(out=plateau[1:])
        in_valley = (floor[blocks.first] == lowest) & (lowest < _PLACED)
        in_valley &= plateau[blocks.first] == plateau[blocks.end - 1]
        stranded = in_valley & self._floating
        if stranded.any():
            return self._lift_stranded(int(stranded.argmax()))
        candidates = in_valley.nonzero()[0]
        section = self._choose_section(candidates, floor, slack)
        self._place(self._choose_block(candidates[search.covers[section, candidates]], floor))
        return None

    def _blame_section(self, section: int) -> Ints:
        guilty = self._search.covers[section] & (self._lowest < _PLACED)
        self._search.section_failures[section] += 1
        self._search.block_failures += guilty
        self._focus = section
        blame: Ints = np.where(guilty, self._highest_floor[section] + 1, _BLAMELESS)
        return blame

    def _choose_section(self, candidates: Ints, floor: Ints, slack: Ints) -> int:
        weight = 1 + self._search.section_failures
        choices = self._count_by_section(
            self._blocks.first[candidates], self._blocks.end[candidates]
        )
        # Parts that no unplaced block joins are independent: finish one before the next.
        part = (self._crossing_into == 0).cumsum()
        if floor[self._focus] == _PLACED:
            self._focus = int((weight * (choices > 0)).argmax())
        if self._taste.lowest_first:
            cost = floor + 1 / weight
        else:
            # A section with slack may also be left empty, which branches further.
            cost = (choices + 2 * (slack > 0) + floor / self._capacity) / weight
        return int(np.where((choices > 0) & (part == part[self._focus]), cost, np.inf).argmin())

    def _choose_block(self, candidates: Ints, floor: Ints) -> int:
        """Prefer blocks that reach the valley's walls and end level with them."""
        if len(candidates) == 1:
            return int(candidates[0])
        level = self._lowest[candidates]
        top = level + self._blocks.size[candidates]
        walled = np.concatenate(([_PLACED], floor, [_PLACED]))
        left = walled[self._blocks.first[candidates]]
        right = walled[self._blocks.end[candidates] + 1]
        flush = (left != level).astype(np.int64) + (right != level) + (left == top) + (right == top)
        score = self._taste.priority[candidates] + self._taste.flush_bonus * flush
        return int(candidates[score.argmax()])

    def _place(self, block: int) -> None:
        neighbours = self._search.meets[block]
        self._steps.append(_Step(self._lowest, self._floating, neighbours, placed=block))
        self._offsets[block] = self._lowest[block]
        top = self._offsets[block] + self._blocks.size[block]
        above = top + -top % self._blocks.alignment
        resting = neighbours & (self._lowest <= above)
        self._lowest = np.where(resting, above, self._lowest)
        self._lowest[block] = _PLACED
        self._floating = self._floating & ~resting
        self._count_placed(block, 1)

    def _count_placed(self, block: int, change: int) -> None:
        first, end = self._blocks.first[block], self._blocks.end[block]
        self._highest_floor[first:end] += change * self._blocks.size[block]
        self._crossing_into[first + 1 : end] -= change
        self._unplaced -= change

    def _lift_stranded(self, block: int) -> Ints | None:
        """Raise a floating block that has nothing below it, with the floating ones it leans on."""
        blocks, floating = self._blocks, self._floating
        span, grown = None, (blocks.first[block], blocks.end[block])
        while span != grown:
            span = grown
            nearby = (blocks.first < span[1]) & (span[0] < blocks.end)
            group = nearby & floating
            grown = blocks.first[group].min(), blocks.end[group].max()
        lowest = np.maximum(self._lowest, group * self._lowest_top(nearby & ~floating))
        lowest[block] = max(lowest[block], self._lowest_top(self._search.meets[block]))
        self._steps.append(_Step(self._lowest, floating, nearby))
        self._lowest = lowest
        highest = self._capacity - blocks.size
        too_high = group & (lowest > highest)
        return np.where(too_high, highest + 1, _BLAMELESS) if too_high.any() else None

    def _backtrack(self, blame: Ints) -> bool:
        """Undo steps up to a placement that shares the blame, and take its alternative."""
        while self._steps:
            step = self._steps.pop()
            self._lowest, self._floating = step.lowest, step.floating
            if step.placed is not None:
                self._count_placed(step.placed, -1)
            raised = blame > step.lowest
            if not raised.any():
                continue
            if step.placed is None:
                blame = self._blame_before_lift(step, blame, raised)
                continue
            level = step.lowest[step.placed]
            blame = np.where(raised, np.minimum(step.lowest, level), blame)
            blame[step.placed] = level
            if self._float(step.placed, blame):
                return True
        return False

    def _blame_before_lift(self, step: _Step, blame: Ints, raised: Mask) -> Ints:
        # The lift holds only while no blamed neighbour could have served as a lower support.
        no_support = blame[raised].max() - self._blocks.size
        if step.earlier_blame is not None:
            blame = np.maximum(blame, step.earlier_blame)
        involved = step.neighbours & (blame != _BLAMELESS)
        return np.minimum(step.lowest, np.where(involved, np.maximum(blame, no_support), blame))

    def _float(self, block: int, blame: Ints) -> bool:
        """Rule out the block's present level, for its identical twins too."""
        blocks, neighbours = self._blocks, self._search.meets[block]
        support = self._lowest_top(neighbours)
        if support + blocks.size[block] > self._capacity:
            return False
        twins = self._lowest == self._lowest[block]
        for column in (blocks.first, blocks.end, blocks.size, blocks.alignment):
            twins &= column == column[block]
        self._steps.append(_Step(self._lowest, self._floating, neighbours, earlier_blame=blame))
        self._lowest = np.where(twins, support, self._lowest)
        self._floating = self._floating | twins
        return True

    def _lowest_top(self, among: Mask) -> int:
        return int((self._lowest + self._blocks.size)[among].min(initial=self._capacity))

    def _count_by_section(self, first: Ints, end: Ints) -> Ints:
        edges = len(self._blocks.load) + 1
        change = np.bincount(first, minlength=edges) - np.bincount(end, minlength=edges)
        return change[:-1].cumsum()


def _luby_sequence() -> Iterator[int]:
    """1, 1, 2, 1, 1, 2, 4, ...: run lengths that are near the best for any spread of run times."""
    for count in itertools.count(1):
        yield from (1 << power for power in range((count & -count).bit_length()))
