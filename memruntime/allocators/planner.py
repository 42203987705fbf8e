"""The static planner: offsets in one arena for blocks whose lifetimes are known.

Skyline placement in a few orders gives a first plan. Given time, the tallest independent stretch
of the trace is then improved by turns: more orders, a search at the lower bound, and a search a
little below the best height so far.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from memruntime.allocators.lifetimes import Ints, Lifetimes
from memruntime.allocators.plan_search import MAX_BLOCKS, search_plans
from memruntime.allocators.skyline import skyline_plans
from memruntime.errors import ArgumentError, ArgumentTypeError, CorruptionError

MAX_TOTAL_BYTES = 1 << 60

# The quick setting counts work, not time, so that it is deterministic.
_QUICK_PLACEMENTS = 1500
_QUICK_MIN_ORDERS, _QUICK_MAX_ORDERS = 4, 24
_QUICK_MAX_PLACEMENTS = 400_000  # unless one order alone has more
# For more orders, the search at the bound, and the search below the best height.
_TIME_SHARES = (1, 6, 3)
_GROUP = 1024


@dataclass(frozen=True, eq=False)
class Plan:
    """Each block's offset, the arena's size, and the most bytes live at once."""

    offsets: Ints
    height: int
    lower_bound: int


def plan(
    lower: ArrayLike,
    upper: ArrayLike,
    size: ArrayLike,
    *,
    alignment: ArrayLike = 1,
    seconds: float | None = None,
    progress: Callable[[int, int], object] | None = None,
    placing: Callable[[int, int], object] | None = None,
) -> Plan:
    """Place blocks, each live over `[lower, upper)`, in as low an arena as can be found.

    `alignment` is one number, or one for each block. The height and the bound count sizes rounded
    up to the alignment that all blocks share. `seconds=None` is quick and deterministic. Otherwise
    the plan is improved until it meets the bound or the time is up, with calls to
    `progress(height, lower_bound)` on the way. The first placement is always completed, and a
    long one calls `placing(done, total)`.
    """
    if seconds is not None and not seconds >= 0:
        raise ArgumentError(f"seconds must be 0 or more, not {seconds}")
    deadline = time.monotonic() + (math.inf if seconds is None else seconds)
    lower, upper, size, alignment = _checked_columns(lower, upper, size, alignment)
    size = size + -size % np.gcd.reduce(alignment)
    used = size > 0
    blocks = Lifetimes.from_times(lower[used], upper[used], size[used], alignment[used])
    best = _first_plan(blocks, deadline, placing or (lambda done, total: None))
    if seconds is not None:
        _improve(blocks, best, deadline, progress or (lambda height, bound: None))
    offsets = np.zeros(len(size), np.int64)
    offsets[used] = best
    check_no_overlap(lower, upper, size, offsets)
    return Plan(offsets, blocks.height(best), blocks.lower_bound)


def check_no_overlap(lower: Ints, upper: Ints, size: Ints, offsets: Ints) -> None:
    """Raise CorruptionError if two blocks share a byte while both are live."""
    used = np.flatnonzero(size)
    by_address = used[np.argsort(offsets[used], kind="stable")]
    # Ranks count from 1. Rank 0 is always live, and closes the ring of live blocks.
    starts = [math.inf, *offsets[by_address].tolist()]
    stops = [-math.inf, *(offsets + size)[by_address].tolist()]
    below, above = [0] * len(starts), [0] * len(starts)
    live = _RankSet(len(starts))
    events = np.argsort(np.concatenate([upper[by_address], lower[by_address]]), kind="stable")
    for event in events.tolist():
        is_birth, rank = divmod(event, len(used))
        rank += 1
        if not is_birth:
            live.remove(rank)
            above[below[rank]], below[above[rank]] = above[rank], below[rank]
            continue
        under = below[rank] = live.add_above(rank)
        over = above[rank] = above[under]
        above[under] = below[over] = rank
        if stops[under] > starts[rank] or stops[rank] > starts[over]:
            index = by_address[rank - 1]
            other = by_address[(under if stops[under] > starts[rank] else over) - 1]
            raise CorruptionError(f"blocks {other} and {index} overlap at time {lower[index]}")


class _RankSet:
    """Holds 0 from the start. A flag for each group of ranks keeps every search short."""

    def __init__(self, count: int) -> None:
        self._ranks, self._groups = bytearray(count), bytearray(count // _GROUP + 1)
        self._ranks[0] = self._groups[0] = 1

    def add_above(self, rank: int) -> int:
        """Add a rank, and return the next lower one."""
        group = rank // _GROUP
        self._ranks[rank] = self._groups[group] = 1
        lower = self._ranks.rfind(1, group * _GROUP, rank)
        if lower < 0:
            lower = self._ranks.rfind(1, 0, (self._groups.rfind(1, 0, group) + 1) * _GROUP)
        return lower

    def remove(self, rank: int) -> None:
        group = rank // _GROUP
        self._ranks[rank] = 0
        self._groups[group] = self._ranks.find(1, group * _GROUP, (group + 1) * _GROUP) >= 0


def _checked_columns(
    lower: ArrayLike, upper: ArrayLike, size: ArrayLike, alignment: ArrayLike
) -> tuple[Ints, Ints, Ints, Ints]:
    size = _integers("size", size)
    if np.ndim(alignment) == 0:
        alignment = np.full(size.shape, alignment)
    lower, upper = _integers("lower", lower), _integers("upper", upper)
    alignment = _integers("alignment", alignment)
    if not len(lower) == len(upper) == len(size) == len(alignment):
        raise ArgumentError(
            f"lengths differ: {len(lower)} lower, {len(upper)} upper, {len(size)} size, "
            f"{len(alignment)} alignment"
        )
    for wrong, cause in (
        (size < 0, "size is negative"),
        (upper <= lower, "upper must be greater than lower"),
        (alignment < 1, "alignment must be at least 1"),
    ):
        if wrong.any():
            raise ArgumentError(f"block {wrong.argmax()}: {cause}")
    if size.sum(dtype=float) + alignment.sum(dtype=float) > MAX_TOTAL_BYTES:
        raise ArgumentError(f"the sizes add up to more than the limit of {MAX_TOTAL_BYTES:,} bytes")
    return lower, upper, size, alignment


def _integers(name: str, values: ArrayLike) -> Ints:
    column = np.asarray(values)
    if column.ndim != 1:
        raise ArgumentError(f"{name} must have one dimension, not the shape {column.shape}")
    if column.size and (column.dtype.kind not in "iu" or column.max() > np.iinfo(np.int64).max):
        raise ArgumentTypeError(f"{name} must hold integers that fit int64, not {column.dtype}")
    return column.astype(np.int64)


def _first_plan(blocks: Lifetimes, deadline: float, placing: Callable[[int, int], object]) -> Ints:
    if not len(blocks):
        return np.zeros(0, np.int64)
    orders = min(max(_QUICK_PLACEMENTS // len(blocks), _QUICK_MIN_ORDERS), _QUICK_MAX_ORDERS)
    orders = min(orders, max(_QUICK_MAX_PLACEMENTS // len(blocks), 1))
    placed = 0

    def advance(count: int) -> None:
        nonlocal placed
        placed += count
        placing(placed, orders * len(blocks))

    plans = []
    for offsets in itertools.islice(
        skyline_plans(blocks, blocks.lower_bound, deadline, advance), orders
    ):
        plans.append(offsets)
        if blocks.height(offsets) == blocks.lower_bound:
            break
    return min(plans, key=blocks.height)


def _improve(
    blocks: Lifetimes, offsets: Ints, deadline: float, progress: Callable[[int, int], object]
) -> None:
    """Lower `offsets` in place, always working on the stretch that sets the height."""
    bound = blocks.lower_bound
    stretch_of = blocks.stretch_numbers()
    improvers: dict[int, Iterator[Ints]] = {}
    while time.monotonic() < deadline and (height := blocks.height(offsets)) > bound:
        progress(height, bound)
        tallest = int(stretch_of[(offsets + blocks.size).argmax()])
        members = np.flatnonzero(stretch_of == tallest)
        if tallest not in improvers:
            improvers[tallest] = _best_plans(
                blocks.subset(members), offsets[members], bound, deadline
            )
        if (better := next(improvers[tallest], None)) is None:
            return
        offsets[members] = better
        if (better + blocks.size[members]).max() <= bound:
            del improvers[tallest]


def _best_plans(blocks: Lifetimes, best: Ints, bound: int, deadline: float) -> Iterator[Ints]:
    """Yield the best plan so far after each attempt, giving each method its share of time."""
    # Separate streams, so that the search at the bound does not depend on the clock's turns.
    bound_rng, rng = np.random.default_rng(0).spawn(2)

    def below_best() -> int:
        height = blocks.height(best)
        return height - 1 - int((height - 1 - bound) * rng.random() ** 2 / 2)

    methods: list[Iterator[Ints | None]] = [skyline_plans(blocks, bound, deadline)]
    if len(blocks) <= MAX_BLOCKS:
        methods.append(search_plans(blocks, lambda: bound, bound_rng, deadline))
        methods.append(search_plans(blocks, below_best, rng, deadline))
    spent = [0.0] * len(methods)
    while True:
        turn, started = spent.index(min(spent)), time.monotonic()
        try:
            offsets = next(methods[turn])
        except StopIteration:
            return
        spent[turn] += (time.monotonic() - started) / _TIME_SHARES[turn]
        if offsets is not None and blocks.height(offsets) < blocks.height(best):
            best = offsets
        yield best
