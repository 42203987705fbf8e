"""Logs of allocations and of transfers, whose memory is bounded for a run of any length.

Each event is one atomic append, so none needs a lock. A block is known by the time of its birth.
Now and then the ledger drops the blocks that died long ago, and adds them to its totals. It keeps
those that were live at a peak, so whatever a report says of peaks, lines and sizes stays exact.
"""

import itertools
import json
import struct
import threading
import zlib
from array import array
from collections import deque
from collections.abc import Hashable
from dataclasses import replace
from time import perf_counter_ns
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from memruntime.allocators.history import (
    Dropped,
    Earlier,
    History,
    Moves,
    Outline,
    by_size_class,
    coarsened,
    tally,
    trace_of,
)
from memruntime.allocators.lifetimes import Ints
from memruntime.allocators.stacks import Site
from memruntime.allocators.traces import MAX_ROWS, MAX_VALUE, Trace
from memruntime.locking import if_free, locked

Mask = NDArray[np.bool_]

RECENT = 25_000  # the frees and moves that are always listed

_BIRTH = (
    *("lower", "ns_at_lower", "site", "requested", "size"),
    *("offset", "slab", "slab_size", "image", "reserved_at_lower"),
)
_DEATH = ("lower", "upper", "ns_at_upper", "reserved_at_upper")
NUMBER_COLUMNS = (*_BIRTH, *_DEATH[1:])

# Several times quicker than `array.extend`.
_birth, _death = (struct.Struct(f"{len(row)}q").pack for row in (_BIRTH, _DEATH))
_LARGEST_KEPT = 2000
_OUTLINE_POINTS = 4000
_MAX_PACKED_BYTES = 16 << 20
_RECENT_TRANSFERS = 20_000


class Ledger:
    """With `recent=None` it drops nothing."""

    def __init__(self, recent: int | None = RECENT) -> None:
        self._recent = recent or 0
        self._clock = itertools.count()
        self._births, self._deaths, self._moves = array("q"), array("q"), array("q")
        self._live: dict[Hashable, int] = {}
        self._sites: dict[int, Site] = {}  # by id
        self._names: dict[int, str] = {}
        self._earlier: Earlier | None = None
        self._packed: _Packed | None = _Packed()
        self._thin_at = 4 * recent if recent else MAX_VALUE  # a time
        self._lock = threading.RLock()  # for those who read the logs
        self._reading = False

    def born(
        self,
        block: Hashable,
        site: Site,
        requested: int,
        size: int,
        offset: int,
        slab: int,
        slab_size: int,
        image: bool,
        reserved: int,
    ) -> None:
        where, ns = id(site), perf_counter_ns()
        self._sites[where] = site
        now = next(self._clock)
        self._births.frombytes(
            _birth(now, ns, where, requested, size, offset, slab, slab_size, image, reserved)
        )
        self._live[block] = now
        if now > self._thin_at:
            if_free(self._lock, self._thin_unless_reading)

    def dying(self, block: Hashable, name: str | None = None) -> tuple[int, int] | None:
        """Before its memory can be used again. `died` takes the result, once that is free."""
        if (born := self._live.pop(block, None)) is None:
            return None
        if name:
            self._names[born] = name
        return born, next(self._clock)

    def died(self, times: tuple[int, int] | None, reserved: int) -> None:
        if times:
            self._deaths.frombytes(_death(times[0], times[1], perf_counter_ns(), reserved))

    def moved(self, block: Hashable, *facts: int) -> None:
        """`facts` are offset, slab, slab_size and reserved."""
        if (born := self._live.get(block)) is not None:
            self._moves.extend((next(self._clock), born, *facts))

    def history(self) -> History:
        return locked(self._lock, self._named_history)

    def whole_trace(self) -> Trace | None:
        """Every allocation of the caller's, or None if there were too many to keep."""
        return locked(self._lock, self._whole_trace)

    def _named_history(self) -> History:
        reading = self._reading
        try:
            self._reading = True  # a finaliser may allocate meanwhile
            live = {now: getattr(block, "name", None) for block, now in self._live.copy().items()}
            history, names = self._history(*self._logs()), live | self._names
            return replace(history, names=[str(names.get(t) or "") for t in history.lower.tolist()])
        finally:
            self._reading = reading

    def _whole_trace(self) -> Trace | None:
        history, packed = self._named_history(), self._packed
        if history.earlier is None:
            return history.as_trace()
        return None if packed is None else packed.with_history(history)

    def _logs(self) -> tuple[Ints, Ints, Ints]:
        # In this order, every event has its birth and every birth its site, whatever threads do.
        moves, deaths = _rows(self._moves, len(Moves._fields)), _rows(self._deaths, len(_DEATH))
        return _rows(self._births, len(_BIRTH)), deaths, moves

    def _history(self, births: Ints, deaths: Ints, moved: Ints) -> History:
        sites, end = self._sites.copy(), next(self._clock)
        columns = dict(zip(_BIRTH, births[np.argsort(births[:, 0], kind="stable")].T, strict=True))
        lower = columns["lower"]
        freed = np.searchsorted(lower, deaths[:, 0])
        for index, if_live in enumerate((end, perf_counter_ns(), 0), 1):
            columns[_DEATH[index]] = np.full(len(lower), if_live, np.int64)
            columns[_DEATH[index]][freed] = deaths[:, index]
        ids = np.array(list(sites), np.int64)
        by_id = np.argsort(ids)
        columns["site"] = by_id[np.searchsorted(ids[by_id], columns["site"])]
        moves = Moves(*moved[_among(moved[:, 1], lower)].T)
        moves = moves._replace(row=np.searchsorted(lower, moves.row))
        in_time = moves.time < columns["upper"][moves.row]  # another thread may have just freed it
        earlier = self._earlier
        if earlier is not None:  # sites only ever join the end of the list
            counts, sums = (np.pad(old, (0, len(ids) - len(old))) for old in earlier.dropped[:2])
            earlier = earlier._replace(dropped=Dropped(counts, sums, *earlier.dropped[2:]))
        return History(
            end=end,
            sites=list(sites.values()),
            names=(),
            moves=Moves(*(column[in_time] for column in moves)),
            earlier=earlier,
            **columns,
        )

    def _thin_unless_reading(self) -> None:
        if not self._reading:
            try:
                self._reading = True
                self._thin()
            finally:
                self._reading = False

    def _thin(self) -> None:
        births, deaths, moves = self._logs()
        history = self._history(births, deaths, moves)
        endings = np.sort(np.concatenate([deaths[:, 1], moves[:, 0]]))
        if len(endings) <= self._recent:
            self._thin_at = history.end + max(2 * self._recent, len(history))
            return
        until = max(int(endings[-self._recent]), history.earlier.until if history.earlier else 0)
        peaks = [time for time, _ in history.peaks()]
        kept = history.upper >= until
        kept[history.largest_rows(min(_LARGEST_KEPT, self._recent))] = True
        for time in peaks:
            kept |= (history.lower <= time) & (time <= history.upper)
        gone, earlier = np.flatnonzero(~kept), _earlier(history, ~kept, until)
        placing = _moves_needed(history, kept, until, peaks)
        born, names = history.lower[kept], self._names.copy()
        lost = {now: str(names[now]) for now in names.keys() & history.lower[gone].tolist()}
        packed = None if self._packed is None else self._packed.plus(history, gone, lost)
        logs = [
            array("q", log[_among(log[:, 0], wanted)].tobytes())
            for log, wanted in ((births, born), (deaths, born), (moves, placing))
        ]
        # No call comes between these, so neither does an interrupt or another thread.
        self._births[: births.size], self._deaths[: deaths.size], self._moves[: moves.size] = logs
        self._earlier, self._packed = earlier, packed
        self._thin_at = history.end + 2 * max(self._recent, len(born))
        for now in lost:
            del self._names[now]


def _moves_needed(history: History, kept: Mask, until: int, peaks: list[int]) -> Ints:
    """The times of those that say where a block was at a peak, or lately."""
    if not len(history.moves.time):
        return history.moves.time
    stays = history.stays()
    needed = stays.upper >= until
    for time in peaks:
        needed |= (stays.lower <= time) & (time < stays.upper)
    return np.sort(stays.lower[needed & kept[stays.row]])


def _earlier(history: History, gone: Mask, until: int) -> Earlier:
    callers = history.callers_rows()
    totals = (
        *tally(history.site[gone], history.held()[gone], len(history.sites)),
        *by_size_class(history.requested[callers[gone[callers]]]),
    )
    before: Any = history.earlier.dropped if history.earlier else (0,) * len(totals)
    whole = history.outline()
    outline = Outline(*(column[whole.time < until] for column in whole))
    dropped = Dropped(*(old + new for old, new in zip(before, totals, strict=True)))
    return Earlier(until, coarsened(outline, _OUTLINE_POINTS), dropped)


class _Packed(NamedTuple):
    """The lifetimes and sizes of dropped blocks, compressed. A loop's come to almost nothing."""

    chunks: tuple[tuple[bytes, bytes], ...] = ()
    rows: int = 0
    nbytes: int = 0

    def plus(self, history: History, gone: Ints, names: dict[int, str]) -> _Packed | None:
        rows = gone[_among(gone, history.callers_rows())]
        lower = history.lower[rows]
        columns = np.diff(lower, prepend=0), history.upper[rows] - lower, history.requested[rows]
        numbers = zlib.compress(np.stack(columns).tobytes(), 1)
        texts = zlib.compress(json.dumps(names).encode(), 1)
        nbytes = self.nbytes + len(numbers) + len(texts)
        if nbytes > _MAX_PACKED_BYTES or self.rows + len(history) > MAX_ROWS:
            return None
        return _Packed((*self.chunks, (numbers, texts)), self.rows + len(rows), nbytes)

    def with_history(self, history: History) -> Trace | None:
        rows = history.callers_rows()
        if self.rows + len(rows) > MAX_ROWS:
            return None
        parts = [np.stack([history.lower[rows], history.upper[rows], history.requested[rows]])]
        names = dict(zip(history.lower.tolist(), history.names, strict=True))
        for numbers, texts in self.chunks:
            steps, lives, sizes = np.frombuffer(zlib.decompress(numbers), np.int64).reshape(3, -1)
            parts.append(np.stack([steps.cumsum(), steps.cumsum() + lives, sizes]))
            names |= {int(now): name for now, name in json.loads(zlib.decompress(texts)).items()}
        table = np.concatenate(parts, axis=1)
        table = table[:, np.argsort(table[0], kind="stable")]
        ordered = [names.get(now, "") for now in table[0].tolist()]
        return trace_of(np.arange(len(ordered)), ordered, *table)


class Transfers(NamedTuple):
    """The count and bytes of each site's transfers, and the time and bytes of the latest."""

    sites: list[Site]
    counts: list[int]
    nbytes: list[int]
    recent: list[tuple[int, int, int]]  # ns, an index into `sites`, bytes


class TransferLog:
    def __init__(self) -> None:
        self._totals: dict[int, tuple[Site, list[int]]] = {}  # by the site's id
        self._recent: deque[tuple[int, int, int]] = deque(maxlen=_RECENT_TRANSFERS)
        self.also: TransferLog | None = None

    def add(self, site: Site, nbytes: int) -> None:
        _, totals = self._totals.get(id(site)) or self._totals.setdefault(id(site), (site, [0, 0]))
        totals[0] += 1
        totals[1] += nbytes
        self._recent.append((perf_counter_ns(), id(site), nbytes))
        if self.also is not None:
            self.also.add(site, nbytes)

    def transfers(self) -> Transfers:
        recent, totals = self._recent.copy(), self._totals.copy()
        index = {key: number for number, key in enumerate(totals)}
        return Transfers(
            [site for site, _ in totals.values()],
            [sums[0] for _, sums in totals.values()],
            [int(sums[1]) for _, sums in totals.values()],
            [(ns, index[key], int(nbytes)) for ns, key, nbytes in recent],
        )


def _among(values: Ints, ordered: Ints) -> Mask:
    """As `np.isin`, which would sort them again."""
    found: Mask = np.append(ordered, -1)[np.searchsorted(ordered, values)] == values
    return found


def _rows(log: array[int], width: int) -> Ints:
    # NumPy gets a copy, since an array that lends its buffer cannot grow.
    return np.frombuffer(log[:], np.int64).reshape(-1, width)
