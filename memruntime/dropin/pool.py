"""The buffers behind one context's arrays on one device.

Each array has a whole buffer of exactly its size, made as pyopencl would make it, since a program
can see a buffer's size, flags and parent. Nothing here takes a lock or waits: a buffer that is in
any doubt goes back to the driver, which is what pyopencl would have done with it.
"""

import contextlib
import sys
from collections import OrderedDict, deque
from functools import partial
from typing import Any

import pyopencl as cl

from memruntime.allocators.buffers import REMEMBERED_SIZES
from memruntime.dropin.accounts import Account, retry_with_room
from memruntime.dropin.queues import Queues, unfinished
from memruntime.host import forking

_READ_WRITE = cl.mem_flags.READ_WRITE
_MAP_COUNT, _REFERENCES = cl.mem_info.MAP_COUNT, cl.mem_info.REFERENCE_COUNT
# Markers cost microseconds, so small buffers wait for theirs in batches.
_BATCH_BYTES, _BATCH_PER_QUEUE = 1 << 20, 16


class Driver:
    """All that a pool asks of pyopencl, bound before any hook, since it keeps its own books."""

    __slots__ = ("address", "blank", "info", "init", "share")

    def __init__(self) -> None:
        self.blank: Any = partial(cl.Buffer.__new__, cl.Buffer)
        self.init: Any = cl.Buffer.__init__
        self.address: Any = vars(cl.MemoryObjectHolder)["int_ptr"].fget
        self.share: Any = cl.MemoryObject.from_int_ptr  # another object for the same buffer
        self.info: Any = cl.MemoryObjectHolder.get_info


_PYOPENCL = Driver()


class Books:
    """What a watcher asks of one of pyopencl's pools. Here each size is a bin of its own."""

    managed_bytes = active_blocks = 0  # each buffer holds this object, so none need be counted
    bin_number = alloc_size = int


class _Cached:
    """Counts as reserved for as long as it lives."""

    __slots__ = ("account", "address", "books", "buffer", "nbytes")

    account: Account
    address: int
    books: Books
    buffer: Any
    nbytes: int

    def __del__(self) -> None:
        try:
            self.account.reserved -= self.nbytes
            self.books.managed_bytes -= self.nbytes
        except AttributeError:  # it was never charged
            pass


class Loan:
    """Hung on the program's object for a buffer, which comes back when this goes."""

    __slots__ = ("cached", "pool", "reusable", "shown")

    cached: _Cached
    pool: Pool
    reusable: bool  # not once it has been cut: NVIDIA crashes on sub-buffers that overlap
    shown: bool  # its address was read, so other code may have retained it

    def released(self) -> None:
        """The program's own reference is gone early, so the count would hide somebody else's."""
        self.reusable &= not self.shown

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        try:
            pool, cached = self.pool, self.cached
        except AttributeError:  # interrupted
            return
        nbytes, account, buffer = cached.nbytes, cached.account, cached.buffer
        account.requested -= nbytes
        account.live -= 1
        info = pool.driver.info
        if not (self.reusable and pool.open) or is_finalizing() or info(buffer, _MAP_COUNT):
            return
        if self.shown and info(buffer, _REFERENCES) > 2:  # ours, and the dying object's
            return
        if pool.queues.ordered:
            pool.idle.setdefault(nbytes, []).append(cached)
        else:
            pool.hold_back(cached)


class Pool:
    def __init__(
        self, context: cl.Context, account: Account, queues: Queues, driver: Any = _PYOPENCL
    ) -> None:
        self.driver = driver
        self.context = context
        self.account = account
        self.queues = queues
        self.books = Books()
        self.open = True
        self.link: Any = None  # for large transfers, from the first one on
        self.idle: OrderedDict[int, list[_Cached]] = OrderedDict()  # by size
        self._freed: list[_Cached] = []
        self._freed_bytes = 0
        self._waiting: deque[tuple[list[cl.Event], list[_Cached]]] = deque()
        self._evicted: deque[int] = deque(maxlen=REMEMBERED_SIZES)
        self._maybe_evicted: set[int] = set()  # those and some older ones, to spare most searches
        account.join(self)

    def lend(self, nbytes: int) -> Any:
        idle, account = self.idle.get(nbytes), self.account
        if not idle and self._waiting:
            self._collect()
            idle = self.idle.get(nbytes)
        loan = Loan()
        loan.pool, loan.reusable, loan.shown = self, True, False
        try:
            loan.cached = cached = idle.pop() if idle else self._create(nbytes)
        except IndexError:  # another thread took it
            return self.lend(nbytes)
        if cached.address:
            account.requested += nbytes
            account.live += 1
            account.allocations += 1
            if account.requested > account.peak_requested:
                account.peak_requested = account.requested
        else:
            cached.address = self.driver.address(cached.buffer)
        buffer = self.driver.share(cached.address)
        buffer.memruntime_loan = loan
        return buffer

    def _create(self, nbytes: int) -> _Cached:
        cached, account, driver = _Cached(), self.account, self.driver
        cached.buffer = buffer = driver.blank()
        try:
            driver.init(buffer, self.context, _READ_WRITE, nbytes)
        except cl.Error as error:
            again = partial(driver.init, buffer, self.context, _READ_WRITE, nbytes)
            retry_with_room([account], error, again)
        cached.nbytes, cached.address, self.queues.in_use = nbytes, 0, True
        if nbytes in self._maybe_evicted:
            self._count_miss(nbytes)
        account.charge(nbytes)
        cached.account, cached.books = account, self.books
        self.books.managed_bytes += nbytes
        return cached

    def _count_miss(self, nbytes: int) -> None:
        """A size that was evicted too early earns the pool more room."""
        try:
            self._evicted.remove(nbytes)
        except ValueError:
            return
        self.account.missed += nbytes

    def hold_back(self, cached: _Cached) -> None:
        self._freed.append(cached)
        self._freed_bytes += cached.nbytes
        enough = _BATCH_PER_QUEUE * len(self.queues.known)
        if self._freed_bytes >= _BATCH_BYTES or len(self._freed) >= enough:
            batch, self._freed, self._freed_bytes = self._freed, [], 0
            if not forking.inherited():
                with contextlib.suppress(cl.Error):
                    self._waiting.append((self.queues.fence(), batch))

    def _collect(self) -> None:
        if not self.queues.dropped_are_done():
            return
        with contextlib.suppress(IndexError):
            while not unfinished((oldest := self._waiting.popleft())[0]):
                for cached in oldest[1]:
                    self.idle.setdefault(cached.nbytes, []).append(cached)
            self._waiting.appendleft(oldest)

    def evict(self) -> bool:
        """The size that has been idle longest, or else what is still waiting."""
        try:
            nbytes, victims = self.idle.popitem(False)
            if len(victims) > 1:
                self.idle[nbytes] = victims
                self.idle.move_to_end(nbytes, last=False)
                victims = [victims.pop()]
        except IndexError:
            return True
        except KeyError:
            try:
                victims = self._waiting.popleft()[1]
            except IndexError:
                victims, self._freed, self._freed_bytes = self._freed, [], 0
                if not victims:
                    return False
        for cached in victims:
            self._evicted.append(cached.nbytes)
            self._maybe_evicted.add(cached.nbytes)
        if len(self._maybe_evicted) > 4 * REMEMBERED_SIZES:
            self._maybe_evicted = set(self._evicted)
        return True

    def close(self) -> None:
        self.open, link, self.link = False, self.link, None
        if link:
            link.close()
        while self.evict():
            pass
