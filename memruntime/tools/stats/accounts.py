"""All that a program holds on one device: pyopencl's objects and pools, and our allocators."""

import contextlib
import itertools
from collections import Counter
from dataclasses import fields
from functools import partial
from sys import getrefcount, is_finalizing
from typing import Any

from pyopencl.array import Array

from memruntime.allocators.ledger import Ledger, TransferLog
from memruntime.allocators.recorder import Book, Recorder
from memruntime.allocators.snapshot import Snapshot, slabs_at
from memruntime.allocators.stacks import Kind, current_site
from memruntime.allocators.stats import Stats
from memruntime.dropin import watching
from memruntime.reports.findings import PYOPENCL, parts
from memruntime.storage.recorded_traffic import DIRECTIONS
from memruntime.storage.traffic import Traffic

_KINDS = {
    watching.BUFFER: "buffers",
    watching.IMAGE: "images",
    watching.SVM: "SVM blocks",
    watching.POOLED: "pyopencl pools",
}
ARRAYS = "arrays"  # those that name no allocator, which `memruntime run` would pool
UNPOOLED = [_KINDS[kind] for kind in (watching.BUFFER, watching.IMAGE, watching.SVM)]
_ARRAY_INIT = Array.__init__.__code__
_FIELDS = {
    watching.UPLOAD: "uploaded_bytes",
    watching.DOWNLOAD: "downloaded_bytes",
    watching.COPY: "copied_bytes",
}
_SUMMED: tuple[str, ...] = ("allocations", "driver_allocations", "moves", "moved_bytes")
_SLABS_APART = 1 << 36  # the numbers of one allocator's slabs from the next one's
_POLLED = 4  # pools at each event, in turn


class Holder:
    """A pool of either library, which can shrink with no event. `held` is as it was last seen."""

    __slots__ = ("held", "pool", "theirs")

    def __init__(self, pool: Any, theirs: bool) -> None:
        self.pool, self.theirs, self.held = pool, theirs, 0


def _references(holder: Holder) -> int:
    pool = holder.pool
    return getrefcount(pool)


_ONLY_OURS = _references(Holder(object(), True))  # as `poll` counts them


def _kind_of_buffer(hook: Any) -> str:
    """`hook` is the frame that announced it. Under `install()` that is an array's own."""
    if (caller := hook.f_back) is not None and caller.f_code is _ARRAY_INIT:
        for_array = caller.f_locals["allocator"] is None
    else:
        for_array = hook.f_code is getattr(Array.__init__, "__code__", None)
    return ARRAYS if for_array else _KINDS[watching.BUFFER]


_LABELS: dict[str, Kind] = {**_KINDS, watching.BUFFER: _kind_of_buffer}


class _Life:
    """Hung on the program's object, so that the account hears of its end."""

    __slots__ = ("account", "released")

    account: Account
    released: int

    def __del__(self, is_finalizing: Any = is_finalizing) -> None:
        try:
            account = self.account
        except AttributeError:  # interrupted
            return
        if not is_finalizing():
            account.reserved -= self.released
            times = account.ledger.dying(id(self))
            account.ledger.died(times, account.poll() if account.holders else account.reserved)


class Account:
    def __init__(self, name: str, devices: Any) -> None:
        self.name = name
        self.ledger = Ledger()
        self.used_directly = False  # by pyopencl, and not only through managers
        self._devices = devices  # so that no others get their addresses
        self._transfers = TransferLog()
        self._totals: Counter[str] = Counter()  # fields of Stats
        self._traffic: Counter[str] = Counter()
        self._slabs = itertools.count()
        self._first_slabs = itertools.count(_SLABS_APART, _SLABS_APART)
        self.reserved = self._allocations = self._reused = self._turn = 0
        self.holders: list[Holder] = []
        self._their_pools: dict[int, Holder] = {}

    def created(self, kind: str, nbytes: int, pool: Any) -> object:
        self.used_directly = True
        self._allocations += 1
        if pool is None:
            size, holder = nbytes, None
            self.reserved += size
        else:
            size = pool.alloc_size(pool.bin_number(nbytes))
            holder = self._their_pools.get(id(pool)) or self._meet(pool)
            if (held := pool.managed_bytes) == holder.held:
                self._reused += 1
            else:
                self._set(holder, held)
        life, site, image = _Life(), current_site(_LABELS[kind], 3), kind == watching.IMAGE
        life.released, life.account = 0 if holder else size, self
        reserved = self.poll() if len(self.holders) > (holder is not None) else self.reserved
        self.ledger.born(id(life), site, nbytes, size, 0, next(self._slabs), size, image, reserved)
        return life

    def moved(self, direction: str, nbytes: int) -> None:
        field = _FIELDS[direction]
        self.used_directly = True
        self._traffic[field] += nbytes
        self.poll()
        self._transfers.add(current_site(DIRECTIONS[field], 3), nbytes)

    def pool_shrank(self, pool: Any) -> None:
        if holder := self._their_pools.get(id(pool)):
            self._set(holder, pool.managed_bytes)

    def poll(self, everything: bool = False) -> int:
        """The reserved bytes. pyopencl's pools take no weak reference, so each is let go of here."""
        due = self.holders[:] if everything else self.holders
        if len(due) > _POLLED and not everything:
            self._turn = (self._turn + _POLLED) % len(due)
            due = due[self._turn : self._turn + _POLLED]
        for holder in due:
            pool = holder.pool
            if not holder.theirs:
                held = 0 if pool is None else pool.reserved
            elif pool is not None and (getrefcount(pool) > _ONLY_OURS or pool.active_blocks):
                held = pool.managed_bytes
            else:
                self._their_pools.pop(id(pool), None)
                held, pool, holder.pool = 0, None, None
            if held != holder.held:
                self._set(holder, held)
            if pool is None:
                with contextlib.suppress(ValueError):  # another thread did
                    self.holders.remove(holder)
        return self.reserved

    def _meet(self, pool: Any) -> Holder:
        holder = self._their_pools[id(pool)] = Holder(pool, True)
        self.holders.append(holder)
        return holder

    def _set(self, holder: Holder, held: int) -> None:
        self.reserved += held - holder.held
        holder.held = held

    def join(self, pool: Any, recorder: Recorder) -> Holder:
        """Enter an allocator's blocks here too, until the result's `pool` is set to None."""
        self.holders.append(holder := Holder(pool, False))
        book = Book(self.ledger, next(self._first_slabs), partial(self._reserved_with, holder))
        recorder.shared[:] = [book]
        if recorder.transfers is not None:
            recorder.transfers.also = self._transfers
        return holder

    def _reserved_with(self, holder: Holder, held: int) -> int:
        if held != holder.held and holder.pool is not None:
            self._set(holder, held)
        return self.poll() if len(self.holders) > 1 else self.reserved

    def let_go(self) -> bool:
        """Whether any memory went with the pools that the program has dropped."""
        return self.reserved > self.poll(everything=True)

    def add(self, stats: Stats, traffic: dict[str, int] | None) -> None:
        """The last figures of an allocator that joined. A manager's last one brings its own."""
        for name in _SUMMED + ("host_bytes",) * (traffic is not None):
            self._totals[name] += getattr(stats, name)
        self._traffic.update(traffic)

    def snapshot(self) -> Snapshot:
        reserved, history = self.poll(everything=True), self.ledger.history()
        _, requested, held = history.timeline()
        live, slabs = history.live_at(history.end - 1), slabs_at(history, history.end - 1)
        own = Counter(
            allocations=self._allocations, driver_allocations=self._allocations - self._reused
        )
        stats = Stats(
            peak_requested_bytes=int(requested.max(initial=0)),
            peak_reserved_bytes=int(held.max(initial=0)),
            image_bytes=int(history.size[live] @ history.image[live]),
            live_blocks=len(live),
            **parts(slabs, reserved),
            **(self._totals + own),
        )
        traffic = {field.name: self._traffic[field.name] for field in fields(Traffic)}
        transfers = self._transfers.transfers()
        return Snapshot(self.name, PYOPENCL, None, stats, traffic, slabs, history, transfers)
