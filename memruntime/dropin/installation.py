"""`install()`, and what it knows of the program's devices, contexts and queues."""

import contextlib
import dataclasses
import gc
import os
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import pyopencl as cl

from memruntime.allocators.stats import Stats
from memruntime.device.caches import avoid_unwritable_caches
from memruntime.dropin import hooks, transfers, watching
from memruntime.dropin.accounts import Account, Charge, retry_with_room
from memruntime.dropin.pool import Pool
from memruntime.dropin.queues import PROPERTIES, Queue, Queues, queue_info, unfinished
from memruntime.dropin.transfers import Link
from memruntime.errors import ArgumentError
from memruntime.host import forking
from memruntime.locking import locked
from memruntime.sizes import parse_size

Limit = int | float | str | None

_ON_DEVICE = 1 << 2  # a queue for kernels to enqueue on, which macOS's pyopencl does not name
_CONTEXT, _DEVICE = cl.command_queue_info.CONTEXT, cl.command_queue_info.DEVICE
_queue_at = cl.CommandQueue.from_int_ptr  # before our hook
_lock = threading.RLock()
_current: _Installed | None = None


def install(limit: Limit = None) -> Installation:
    """Give every pyopencl array in the process a pool, and large transfers the fast paths.

    `limit` caps what the program holds on each device: bytes, a size, or a share such as "80%".
    """
    what = "limit"
    if limit is None and _current is None:
        limit, what = os.environ.get("MEMRUNTIME_LIMIT") or None, "MEMRUNTIME_LIMIT"
    if limit is not None:
        parse_size(limit, 1, what)

    def begin() -> Installation:
        global _current
        _current = _current or _Installed()
        return Installation(_current, limit)

    return locked(_lock, begin)


class Installation:
    """One call of `install()`. pyopencl is restored when every one of them has been undone."""

    def __init__(self, installed: _Installed, limit: Limit) -> None:
        self._installed = installed
        installed.calls[self] = limit
        installed.apply_limit()

    def stats(self, device: cl.Device | None = None) -> Stats:
        """The figures of `device`, which can be left out if the program has used only one."""
        accounts = list(self._installed.accounts.values())
        used = [a for a in accounts if (a.allocations if device is None else a.device == device)]
        if len(used) > 1:
            names = ", ".join(account.device.name for account in used)
            raise ArgumentError(f"the program has used several devices ({names}); pass one")
        if not used:
            return Stats()
        links = [pool.link for pool in list(self._installed.pools.values()) if pool.account in used]
        host_bytes = sum(link.host_bytes for link in links if link)
        return dataclasses.replace(used[0].stats(), host_bytes=host_bytes)

    def trim(self) -> None:
        """Give the idle buffers back to the driver, and the cached host memory to the system."""
        for pool in list(self._installed.pools.values()):
            pool.account.shrink(0)
            if pool.link:
                pool.link.trim()

    def undo(self) -> None:
        """The arrays that exist stay valid. With another call in force, its limit comes back."""

        def end() -> None:
            global _current
            installed = self._installed
            installed.calls.pop(self, None)
            installed.apply_limit()
            if not installed.calls and installed.active:
                _current = None
                installed.close()

        locked(_lock, end)

    def __enter__(self) -> Installation:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


class _Installed(watching.Observer):
    """The program's own objects keep the pools alive, so a context that it drops is released."""

    def __init__(self) -> None:
        avoid_unwritable_caches()
        self.active = True
        self.observer: watching.Observer = self
        self.calls: dict[Installation, Limit] = {}
        self.accounts: dict[int, Account] = {}  # by device
        self.pools: weakref.WeakValueDictionary[tuple[int, int], Pool] = (
            weakref.WeakValueDictionary()
        )
        self._first_pools: weakref.WeakValueDictionary[int, Pool] = weakref.WeakValueDictionary()
        self._queues: weakref.WeakValueDictionary[int, Queues] = weakref.WeakValueDictionary()
        self._unwatch = watching.watch(self)
        self._patches = hooks.hook(self)
        for queue in _existing(cl.CommandQueue):
            # It may have left its `with` block, or on Intel's runtime have outlived its context.
            with warnings.catch_warnings(), contextlib.suppress(cl.Error):
                warnings.simplefilter("ignore")
                self.queue(queue)
        gated = [event.context for event in unfinished(_existing(cl.UserEvent))]
        for context in _existing(cl.Context):
            self.context_made(context)
            if context in gated:
                self.user_event_made(context)

    def close(self) -> None:
        self.active = False
        self._patches.undo()
        self._unwatch()
        for pool in list(self.pools.values()):
            pool.close()
        for owner in _existing(cl.CommandQueue, cl.Context):
            for name in "memruntime_queue", "memruntime_pool":
                vars(owner).pop(name, None)

    def apply_limit(self) -> None:
        """The latest call that named a limit sets it."""
        limit = next((each for each in reversed(self.calls.values()) if each is not None), None)
        for account in list(self.accounts.values()):
            whole = account.device.global_mem_size
            account.limit = None if limit is None else parse_size(limit, whole, "limit")
            if account.limit is not None:
                account.shrink(account.limit)

    def created(self, kind: str, nbytes: int, context: cl.Context, pool: Any) -> Charge | None:
        # By address, since the driver gives a new object each time it is asked for a context.
        ours = self._first_pools.get(context.int_ptr) or self.pool(context)
        if ours is None:
            return None
        return ours.account.hold(nbytes, nbytes if kind == watching.IMAGE else 0)

    def refused(self, error: cl.Error, retry: Callable[[], Any]) -> Any:
        if not self.active:
            raise error
        return retry_with_room(list(self.accounts.values()), error, retry)

    def context_made(self, context: Any) -> None:
        """Not at `install()`: a program may fork before it starts OpenCL."""
        if self._follows():
            forking.starting_opencl()

    def user_event_made(self, context: Any) -> None:
        if pool := self.pool(context):
            pool.queues.gate()

    def queue(self, queue: Any) -> Queue | None:
        known: Queue | None = getattr(queue, "memruntime_queue", None)
        if known is None and isinstance(queue, cl.CommandQueue) and self._follows():
            known = locked(_lock, self._meet, queue)
        return known

    def pool(self, owner: Any) -> Pool | None:
        """Of a queue, or of a context's first device."""
        pool: Pool | None = getattr(owner, "memruntime_pool", None)
        if pool is not None and pool.open:
            return pool
        if isinstance(owner, cl.Context) and self._follows():
            pool = self._first_pools.get(owner.int_ptr)
            if pool is None:
                pool = locked(_lock, self._pool, owner, owner.devices[0])
                self._first_pools[owner.int_ptr] = pool
            vars(owner)["memruntime_pool"] = pool
            return pool
        known = self.queue(owner)
        return known.pool if known is not None and known.pool.open else None

    def link(self, owner: Any) -> Link | None:
        pool = self.pool(owner)
        if pool is None or forking.inherited():
            return None
        if pool.link is None:
            pool.link = Link.open(pool.context, pool.account.device) or False
        link: Link | None = pool.link or None
        return link

    def _follows(self) -> bool:
        return self.active and not transfers.inside.active and not forking.inherited()

    def _meet(self, queue: Any) -> Queue | None:
        if queue_info(queue, PROPERTIES) & _ON_DEVICE:
            return None
        pool = self._pool(queue_info(queue, _CONTEXT), queue_info(queue, _DEVICE))
        known = pool.queues.find(address := queue.int_ptr)
        if known is None:  # with an object of its own: the program's warns after its `with` block
            pool.queues.add(known := Queue(_queue_at(address), pool.queues, pool))
        queue.memruntime_queue, queue.memruntime_pool = known, pool
        return known

    def _pool(self, context: Any, device: cl.Device) -> Pool:
        pool = self.pools.get((context.int_ptr, device.int_ptr))
        if pool is None:
            if device.int_ptr not in self.accounts:
                self.accounts[device.int_ptr] = Account(device, None)
                self.apply_limit()
            queues = self._queues.setdefault(context.int_ptr, Queues())
            # Not the program's object, which holds the pool.
            own = transfers.as_ours(cl.Context.from_int_ptr, context.int_ptr)
            pool = Pool(own, self.accounts[device.int_ptr], queues)
            self.pools[context.int_ptr, device.int_ptr] = pool
        return pool


def _existing(*classes: type) -> list[Any]:
    """By `type`, since `isinstance` would wake every lazy proxy in the process."""
    return [each for each in gc.get_objects() if issubclass(type(each), classes)]
