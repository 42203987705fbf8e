"""The static planner: offsets in one arena for blocks whose lifetimes are known."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from memruntime.allocators.lifetimes import Ints, Lifetimes
from memruntime.allocators.skyline import place_on_skyline
from memruntime.errors import CorruptionError


@dataclass(frozen=True, eq=False)
class Plan:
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
) -> Plan:
    """Place blocks, each live over `[lower, upper)`, so that none overlap."""
    lower, upper, size = (np.asarray(column, np.int64) for column in (lower, upper, size))
    alignment = np.broadcast_to(np.asarray(alignment, np.int64), size.shape)
    size = size + -size % np.gcd.reduce(alignment)
    used = size > 0
    blocks = Lifetimes.from_times(lower[used], upper[used], size[used], alignment[used])
    width, weight = (blocks.end - blocks.first).astype(float), blocks.size.astype(float)
    tries = (place_on_skyline(blocks, priority) for priority in (width, weight, width * weight))
    best = min(tries, key=blocks.height)
    offsets = np.zeros(len(size), np.int64)
    offsets[used] = best
    check_no_overlap(lower, upper, size, offsets)
    return Plan(offsets, blocks.height(best), blocks.lower_bound)


def check_no_overlap(lower: Ints, upper: Ints, size: Ints, offsets: Ints) -> None:
    """Raise CorruptionError if two blocks share a byte while both are live."""
    used = np.flatnonzero(size)
    times = np.concatenate([upper[used], lower[used]])
    born = np.arange(len(times)) >= len(used)
    block = np.tile(used, 2)
    # Ties go by address, so that the list mostly changes at its cheap end.
    events = np.lexsort((np.where(born, offsets[block], -offsets[block]), born, times))
    starts, stops = offsets.tolist(), (offsets + size).tolist()
    live_starts: list[int] = []
    live: list[int] = []
    for index, is_birth in zip(block[events].tolist(), born[events].tolist(), strict=True):
        at = bisect_left(live_starts, starts[index])
        if not is_birth:
            del live_starts[at], live[at]
            continue
        for other in live[max(at - 1, 0) : at + 1]:
            if starts[other] < stops[index] and starts[index] < stops[other]:
                raise CorruptionError(f"blocks {other} and {index} overlap at time {lower[index]}")
        live_starts.insert(at, starts[index])
        live.insert(at, index)
