"""What was allocated, when and by whom, for traces and reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from memruntime.allocators.lifetimes import Ints
from memruntime.allocators.stacks import Site
from memruntime.allocators.traces import Trace

SIZE_CLASSES = 256 * 4 ** np.arange(28)  # the largest size of each


class Moves(NamedTuple):
    """A row for each move, in order of time."""

    time: Ints
    row: Ints  # the block's, in its History
    offset: Ints
    slab: Ints
    slab_size: Ints
    reserved: Ints  # by the pool, while both places were held


class Stays(NamedTuple):
    """A row for each stretch of time that a block spent in one place."""

    row: Ints
    lower: Ints
    upper: Ints
    offset: Ints
    slab: Ints
    slab_size: Ints


class Outline(NamedTuple):
    """The requested and reserved bytes, from each time on."""

    time: Ints
    ns: Ints
    requested: Ints
    reserved: Ints


class Dropped(NamedTuple):
    """The totals of the blocks that a long run's history no longer lists."""

    site_allocations: Ints  # for each of its sites
    site_bytes: Ints
    class_allocations: Ints  # for each of `SIZE_CLASSES`
    class_bytes: Ints


class Earlier(NamedTuple):
    """Before the time `until`, only the largest blocks and those live at a peak are listed."""

    until: int
    outline: Outline
    dropped: Dropped


@dataclass(frozen=True, eq=False)
class History:
    """A column for each fact, and a row for each block in order of birth.

    Time counts allocations, frees and moves. A block that is still live has `end` as its `upper`.
    `offset`, `slab` and `slab_size` say where it began, and `moves` where it went from there.
    """

    end: int
    lower: Ints
    upper: Ints
    requested: Ints  # 0 for the library's own use
    size: Ints  # with rounding
    offset: Ints
    slab: Ints  # a number that no other slab has
    slab_size: Ints
    image: Ints  # 0 or 1
    reserved_at_lower: Ints  # by the pool, just after the allocation
    reserved_at_upper: Ints
    ns_at_lower: Ints  # by the process's clock. In a replay each event takes a microsecond
    ns_at_upper: Ints
    site: Ints  # an index into `sites`
    sites: Sequence[Site]
    names: Sequence[str]
    moves: Moves
    earlier: Earlier | None = None

    def __len__(self) -> int:
        return len(self.lower)

    def live_at(self, time: int) -> Ints:
        return np.flatnonzero((self.lower <= time) & (time < self.upper))

    def stays(self) -> Stays:
        moves = self.moves
        row = np.concatenate([np.arange(len(self)), moves.row])
        lower = np.concatenate([self.lower, moves.time])
        order = np.lexsort((lower, row))
        row, lower = row[order], lower[order]
        upper, moved_on = self.upper[row], np.flatnonzero(row[1:] == row[:-1])
        upper[moved_on] = lower[moved_on + 1]
        places = (
            np.concatenate([getattr(self, name), getattr(moves, name)])[order]
            for name in ("offset", "slab", "slab_size")
        )
        return Stays(row, lower, upper, *places)

    def stays_at(self, time: int) -> Stays:
        stays = self.stays()
        return Stays(*(column[(stays.lower <= time) & (time < stays.upper)] for column in stays))

    def callers_rows(self) -> Ints:
        """The blocks that are neither scratch memory nor mirrors."""
        return np.flatnonzero((self.requested > 0) | (self.size == 0))

    def held(self) -> Ints:
        """The bytes that each block counts for. Scratch counts for the line that caused it."""
        return np.where(self.requested, self.requested, self.size)

    def largest_rows(self, count: int) -> Ints:
        """By bytes times lifetime, in order of birth."""
        area = (self.upper - self.lower) * self.size.astype(float)
        return np.sort(np.argsort(-area, kind="stable")[:count])

    def outline(self) -> Outline:
        """Of the whole run, what was dropped included."""
        times, requested, reserved = self.timeline()
        known = np.concatenate([self.lower, self.upper])
        order = np.argsort(known, kind="stable")
        clock = np.concatenate([self.ns_at_lower, self.ns_at_upper])[order]
        ns = clock[np.searchsorted(known[order], times)]  # a move is timed by the next event
        listed = Outline(times, ns, requested, reserved)
        if self.earlier is None:
            return listed
        later = times >= self.earlier.until
        pairs = zip(self.earlier.outline, listed, strict=True)
        return Outline(*(np.concatenate([old, new[later]]) for old, new in pairs))

    def timeline(self) -> tuple[Ints, Ints, Ints]:
        """The time of each event, and the requested and reserved bytes just after it."""
        freed, moves = self.upper < self.end, self.moves
        times = np.concatenate([self.lower, self.upper[freed], moves.time])
        changes = np.concatenate([self.requested, -self.requested[freed], np.zeros_like(moves.row)])
        reserved = np.concatenate(
            [self.reserved_at_lower, self.reserved_at_upper[freed], moves.reserved]
        )
        order = np.argsort(times, kind="stable")
        return times[order], np.cumsum(changes[order]), reserved[order]

    def peaks(self) -> list[tuple[int, int]]:
        """The time and reserved bytes when most was live, and when the largest pool was fullest."""
        times, requested, reserved = self.timeline()
        events = requested.argmax(), np.where(reserved == reserved.max(), requested, -1).argmax()
        return [(int(times[event]), int(reserved[event])) for event in events]

    def as_trace(self) -> Trace:
        """The caller's own allocations, at the sizes asked for."""
        return trace_of(self.callers_rows(), self.names, self.lower, self.upper, self.requested)


def by_size_class(sizes: Ints) -> tuple[Ints, Ints]:
    """How many sizes each of `SIZE_CLASSES` has, and their sum."""
    return tally(np.searchsorted(SIZE_CLASSES, sizes), sizes, len(SIZE_CLASSES))


def tally(groups: Ints, sizes: Ints, count: int) -> tuple[Ints, Ints]:
    sums: Ints = np.zeros(count, np.int64)
    np.add.at(sums, groups, sizes)
    return np.bincount(groups, minlength=count), sums


def coarsened(outline: Outline, points: int) -> Outline:
    """At most `points`. Each is the highest of its stretch of time, so no peak is lost."""
    if len(outline.time) <= points:
        return outline
    stretch = outline.time >> int(outline.time[-1] // points).bit_length()
    starts = np.flatnonzero(np.diff(stretch, prepend=-1))
    highest = (np.maximum.reduceat(column, starts) for column in outline[2:])
    return Outline(outline.time[starts], outline.ns[starts], *highest)


def trace_of(rows: Ints, names: Sequence[str], lower: Ints, upper: Ints, size: Ints) -> Trace:
    ids = [f"{names[row]} #{row}" if names[row] else str(row) for row in rows.tolist()]
    return Trace(ids, lower[rows], upper[rows], size[rows])
