import itertools
import time

import numpy as np
import pytest

from memruntime.allocators import planner, skyline
from memruntime.allocators.planner import check_no_overlap, plan
from memruntime.errors import ArgumentError, ArgumentTypeError, CorruptionError

# Never used up: these plans stop at the bound.
AMPLE_SECONDS = 120


def scattered(count, seed):
    rng = np.random.default_rng(seed)
    lower = rng.integers(-count, count, count)
    return lower, lower + rng.integers(1, 30, count), rng.integers(0, 200, count)


def cut_square(count, seed, side=1024):
    """Blocks that tile a square, so that the best height is its side."""
    rng = np.random.default_rng(seed)
    pieces = [(0, side, side)]
    while len(pieces) < count:
        weights = np.sqrt([(upper - lower - 1) * (size - 1) for lower, upper, size in pieces])
        lower, upper, size = pieces.pop(rng.choice(len(pieces), p=weights / weights.sum()))
        if rng.random() < 0.5:
            cut = rng.integers(lower + 1, upper)
            pieces += [(lower, cut, size), (cut, upper, size)]
        else:
            cut = rng.integers(1, size)
            pieces += [(lower, upper, cut), (lower, upper, size - cut)]
    return np.array(pieces).T


def overlaps(lower, upper, size, offsets):
    in_time = (lower[:, None] < upper) & (lower < upper[:, None])
    tops = offsets + size
    in_space = np.maximum.outer(offsets, offsets) < np.minimum.outer(tops, tops)
    return np.triu(in_time & in_space, 1).any()


def assert_sound(result, lower, upper, size, alignment=1):
    assert not overlaps(lower, upper, size, result.offsets)
    assert (result.offsets >= 0).all() and not (result.offsets % alignment).any()
    size = size + -size % np.gcd.reduce(alignment, axis=None)
    assert result.height == (result.offsets + size).max()
    assert result.lower_bound == max(size[(lower <= t) & (t < upper)].sum() for t in lower)


@pytest.fixture
def ticking_clock(monkeypatch):
    """A clock that gains a millisecond at every look, so that budgets count work."""
    ticks = itertools.count()
    monkeypatch.setattr(time, "monotonic", lambda: next(ticks) / 1000)


@pytest.mark.parametrize("seconds", [None, 0, 0.5])
@pytest.mark.parametrize("alignment", [1, 48, "mixed"])
@pytest.mark.parametrize("count", [1, 2, 7, 40, 150])
def test_plans_are_sound(ticking_clock, count, alignment, seconds):
    blocks = scattered(count, seed=count)
    if alignment == "mixed":
        alignment = np.random.default_rng(0).choice([2, 8, 64], count)
    assert_sound(plan(*blocks, alignment=alignment, seconds=seconds), *blocks, alignment)


def test_nothing_to_place():
    assert plan([], [], []).height == 0
    assert plan([0, 0], [1, 1], [0, 0], seconds=AMPLE_SECONDS).offsets.tolist() == [0, 0]


def test_a_block_is_dead_at_its_upper_time():
    assert plan([0, 1], [1, 2], [8, 8]).height == 8


def test_the_quick_plan_is_deterministic():
    blocks = cut_square(150, seed=1)
    assert np.array_equal(plan(*blocks).offsets, plan(*blocks).offsets)


@pytest.mark.parametrize("count", [10, 6000])
def test_the_quick_plan_of_a_chain_is_optimal(count):
    step = np.arange(count)
    result = plan(step, step + 2, np.random.default_rng(0).integers(1, 10**6, count))
    assert result.height == result.lower_bound


@pytest.mark.parametrize("seed", range(3))
def test_passing_over_chunks_changes_no_plan(monkeypatch, seed):
    lower, upper, size = scattered(300, seed)
    blocks = lower, lower + (upper - lower) * 9, size
    for name, value in {"_WINDOW": 5, "_FEW": 2, "_CHUNK": 2}.items():
        monkeypatch.setattr(skyline, name, value)
    result = plan(*blocks)
    assert_sound(result, *blocks)
    monkeypatch.setattr(skyline._WaitingBlocks, "_first_fitting_chunk", lambda *arguments: 0)
    monkeypatch.setattr(skyline, "_FEW", 0)
    assert np.array_equal(plan(*blocks).offsets, result.offsets)


def test_a_long_trace_is_placed_once_in_the_order_that_suits_it():
    step, calls = np.arange(210_000), []
    size = np.random.default_rng(0).integers(1, 10**6, len(step))
    result = plan(step, step + 2, size, placing=lambda *call: calls.append(call))
    assert result.height == result.lower_bound
    assert len(calls) > 10 and calls == sorted(calls)
    assert 0.9 * len(step) < calls[-1][0] <= calls[-1][1] == len(step)


@pytest.mark.parametrize("seed", range(3))
def test_the_search_finds_a_perfect_packing_that_the_quick_plan_misses(seed):
    blocks = cut_square(150, seed)
    assert plan(*blocks).height > 1024
    result = plan(*blocks, seconds=AMPLE_SECONDS)
    assert_sound(result, *blocks)
    assert result.height == 1024


def test_independent_stretches_all_reach_the_bound():
    blocks = np.hstack([cut_square(150, 0), cut_square(150, 1) + np.array([[1024], [1024], [0]])])
    heights = []
    result = plan(*blocks, seconds=AMPLE_SECONDS, progress=lambda height, _: heights.append(height))
    assert_sound(result, *blocks)
    assert result.height == 1024
    assert heights == sorted(heights, reverse=True) and heights[-1] > 1024


@pytest.mark.parametrize("search_limit", [0, 100])
def test_the_budget_ends_a_search_for_an_unreachable_bound(
    ticking_clock, monkeypatch, search_limit
):
    monkeypatch.setattr(planner, "MAX_BLOCKS", search_limit)
    result = plan([0] * 4, [1] * 4, [1] * 4, alignment=[1, 8, 8, 8], seconds=0.5)
    assert (result.lower_bound, result.height) == (4, 17)


@pytest.mark.parametrize("group", [2, 1024])
def test_the_overlap_check_agrees_with_comparing_all_pairs(monkeypatch, group):
    monkeypatch.setattr(planner, "_GROUP", group)
    rng = np.random.default_rng(0)
    verdicts = set()
    for _ in range(500):
        lower, duration, size, offsets = rng.integers(0, [[6], [3], [4], [8]], (4, 6))
        blocks = lower, lower + duration + 1, size, offsets
        verdicts.add(wrong := overlaps(*blocks))
        if wrong:
            with pytest.raises(CorruptionError, match="overlap"):
                check_no_overlap(*blocks)
        else:
            check_no_overlap(*blocks)
    assert len(verdicts) == 2


def test_every_plan_is_checked(monkeypatch):
    monkeypatch.setattr(skyline, "_place", lambda blocks, *_: np.zeros(len(blocks), np.int64))
    with pytest.raises(CorruptionError):
        plan([0, 0], [1, 1], [8, 8])


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"size": [8, -1]}, ArgumentError, "block 1: size is negative"),
        ({"upper": [0, 2]}, ArgumentError, "block 0: upper"),
        ({"size": [8]}, ArgumentError, "lengths differ"),
        ({"size": 8}, ArgumentError, "one dimension"),
        ({"size": [2**62, 2**62]}, ArgumentError, "limit"),
        ({"size": [1.5, 2]}, ArgumentTypeError, "integers"),
        ({"alignment": 0}, ArgumentError, "alignment"),
        ({"seconds": float("nan")}, ArgumentError, "seconds"),
    ],
)
def test_bad_arguments(change, error, cause):
    with pytest.raises(error, match=cause):
        plan(**{"lower": [0, 1], "upper": [2, 2], "size": [8, 8], **change})
