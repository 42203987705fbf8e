"""A record of every allocation of a pool, for traces and reports."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from memruntime.allocators.blocks import SLAB_SPACING, Block, Key, Source
from memruntime.allocators.lifetimes import Ints
from memruntime.allocators.pool import Pool
from memruntime.allocators.traces import Trace
from memruntime.locking import locked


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
    site: Ints  # an index into `sites`
    sites: Sequence[str]
    names: Sequence[str]
    moves: Moves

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
        rows = self.callers_rows()
        ids = [f"{self.names[row]} #{row}" if self.names[row] else str(row) for row in rows]
        return Trace(ids, self.lower[rows], self.upper[rows], self.requested[rows])


_BIRTH = (
    "lower",
    "requested",
    "size",
    "offset",
    "slab",
    "slab_size",
    "image",
    "reserved_at_lower",
    "site",
)
NUMBER_COLUMNS = (*_BIRTH, "upper", "reserved_at_upper")


class Recorder:
    """Wraps a pool. `site()` names the line that is allocating.

    Each event is one atomic append to a log, so a free needs no lock. A block is
    known by the time of its birth, and a site by that of its first block.
    """

    def __init__(self, source: Source, pool: Pool, site: Callable[[], str] = str) -> None:
        self._source = source
        self._pool = pool
        self._site = site
        self._clock = itertools.count()
        self._births = array("q")
        self._deaths = array("q")
        self._live: dict[Block, int] = {}
        self._sites: dict[str, int] = {}
        self._names: dict[int, str] = {}
        self._moves = array("q")
        # Not a method: the pool must not keep its recorder, and thus itself, alive.
        pool.on_move = partial(_log_move, self._moves, self._live, self._clock)

    def take(self, key: Key) -> Block:
        block = self._source.take(key)
        locked(self._pool.lock, self._log_birth, block, self._site())  # so that it misses no move
        return block

    def _log_birth(self, block: Block, site: str) -> None:
        now, slab = next(self._clock), block.slab
        self._births.extend(
            (
                now,
                block.charged,
                block.size,
                block.offset,
                slab.address // SLAB_SPACING,
                slab.size,
                slab.is_image,
                self._pool.reserved,
                self._sites.setdefault(site, now),
            )
        )
        self._live[block] = now

    def give(self, block: Block) -> None:
        born, now = self._live.pop(block), next(self._clock)
        if block.name:
            self._names[born] = block.name
        self._source.give(block)
        self._deaths.extend((born, now, self._pool.reserved))

    def settle(self) -> None:
        self._source.settle()

    def history(self) -> History:
        # In this order, every event has its birth and every birth its site, whatever threads do.
        moves = Moves(*_rows(self._moves, len(Moves._fields)).T)
        born, died, reserved = _rows(self._deaths, 3).T
        births = _rows(self._births, len(_BIRTH))
        sites = {first: site for site, first in self._sites.copy().items()}
        end = next(self._clock)
        columns = dict(zip(_BIRTH, births[np.argsort(births[:, 0])].T, strict=True))
        freed = np.searchsorted(columns["lower"], born)
        for name, values, if_live in (("upper", died, end), ("reserved_at_upper", reserved, 0)):
            columns[name] = np.full(len(births), if_live, np.int64)
            columns[name][freed] = values
        firsts, columns["site"] = np.unique(columns["site"], return_inverse=True)
        names = {time: block.name for block, time in self._live.copy().items()} | self._names
        moves = moves._replace(row=np.searchsorted(columns["lower"], moves.row))
        in_time = moves.time < columns["upper"][moves.row]  # another thread may have just freed it
        return History(
            moves=Moves(*(column[in_time] for column in moves)),
            end=end,
            sites=[sites[first] for first in firsts.tolist()],
            names=[str(names.get(time) or "") for time in columns["lower"].tolist()],
            **columns,
        )


def _log_move(
    log: array[int], live: dict[Block, int], clock: Iterator[int], block: Block, reserved: int
) -> None:
    if (born := live.get(block)) is not None:
        slab = block.slab
        number = slab.address // SLAB_SPACING
        log.extend((next(clock), born, block.offset, number, slab.size, reserved))


def _rows(log: array[int], width: int) -> Ints:
    # NumPy gets a copy, since an array that lends its buffer cannot grow.
    return np.frombuffer(log[:], np.int64).reshape(-1, width)
