"""Inside the process of `memruntime stats --run`: watching the program, and saving what it did.

A device that the program used through pyopencl gets one snapshot, of everything on it. Where only
managers were used, each of their allocators gets its own.
"""

import dataclasses
import gc
import itertools
import os
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyopencl as cl
import pyopencl.tools

import memruntime.dropin.installation  # noqa: F401 - its pool must bind `cl.Buffer` before the watch
from memruntime.allocator import Allocator, observers
from memruntime.allocators import snapshot
from memruntime.allocators.ledger import Ledger
from memruntime.allocators.stacks import skip_launcher
from memruntime.allocators.traces import write_trace
from memruntime.device.caches import avoid_unwritable_caches
from memruntime.device.identity import describe
from memruntime.dropin import watching
from memruntime.errors import Error, FileError
from memruntime.interop.patches import Patches
from memruntime.tools.stats.accounts import Account

_DEVICES = cl.context_info.DEVICES
_FROM_C = "from_int_ptr"


def start(folder: str, process: int, traces: bool) -> Callable[[], bool]:
    """Gives the function that saves the records, and says whether it could.

    It makes no OpenCL call, so the program may still fork, or choose its drivers.
    """
    avoid_unwritable_caches()
    if os.getpid() != process:  # the child of a fork
        return lambda: False
    patches, watcher = Patches(), _Watcher(Path(folder), traces)
    observers.append(watcher.add)
    watching.watch(watcher)
    skip_launcher()
    for cls, name in (cl.Context, "__init__"), (cl.Context, _FROM_C), (cl.CommandQueue, _FROM_C):
        patches.wrap(cls, name, watcher.meeting_context)
    for pool in (pyopencl.tools.MemoryPool, getattr(pyopencl.tools, "SVMPool", None)):
        for name in ("free_held", "stop_holding") if pool else ():
            patches.wrap(pool, name, watcher.shrinking)
    return watcher.finish


class _Watched:
    """An allocator's books. Holding the allocator itself would keep its idle memory reserved."""

    def __init__(self, allocator: Allocator, account: Account) -> None:
        pool = self._pool = allocator.pool
        self.allocator = weakref.ref(allocator, lambda _: pool.trim())
        self.account = account
        self.runtime = allocator.runtime
        self.recorder = allocator.recorder
        self._source = allocator.source
        self.holder = self.recorder and account.join(pool, self.recorder)

    def observe(self) -> snapshot.Snapshot:
        try:
            self._source.settle()
        except Error as error:  # debug mode checks the last guards here
            print(f"{type(error).__name__}: {error}", file=sys.stderr)
        stats = dataclasses.replace(self._pool.stats(), host_bytes=self.runtime.host.reserved)
        traffic = dataclasses.asdict(self.runtime.traffic)
        return snapshot.observe(self._pool, stats, self.runtime.device.name, traffic, self.recorder)


class _Watcher(watching.Observer):
    def __init__(self, folder: Path, traces: bool) -> None:
        self._folder = folder
        self._traces = traces
        self._process = os.getpid()
        self._numbers = itertools.count()
        self._watched: dict[int, _Watched] = {}
        self._accounts: dict[tuple[int, ...], Account] = {}  # by the addresses of their devices
        self._by_context: dict[int, Account] = {}  # by address: the devices are slow to ask for
        self._saved: list[tuple[int, Account]] = []  # the allocators that are in the accounts too
        self._unsaved = False

    def created(self, kind: str, nbytes: int, context: cl.Context, pool: Any) -> object:
        return self._account(context).created(kind, nbytes, pool)

    def moved(self, context: cl.Context, direction: str, nbytes: int) -> None:
        self._account(context).moved(direction, nbytes)

    def refused(self, error: cl.Error, retry: Callable[[], Any]) -> Any:
        """The memory may be that of a pool which only its account still holds."""
        if not any([account.let_go() for account in list(self._accounts.values())]):  # noqa: C419
            raise error
        return retry()

    def shrinking(self, inner: Any) -> Any:
        def shrink(pool: Any) -> None:
            inner(pool)
            for account in list(self._accounts.values()):
                account.pool_shrank(pool)

        return shrink

    def meeting_context(self, inner: Any) -> Any:
        """A new one may have the address of one that is gone."""

        def meet(*arguments: Any, **named: Any) -> Any:
            made = inner(*arguments, **named)
            self._by_context.clear()
            return made

        return meet

    def _account(self, context: Any) -> Account:
        """Memory belongs to a context, so one with several devices has an account of its own."""
        if account := self._by_context.get(context.int_ptr):
            return account
        devices = context.get_info(_DEVICES)
        key = (devices[0].int_ptr,) if len(devices) == 1 else tuple(d.int_ptr for d in devices)
        if key not in self._accounts:
            name = " + ".join(describe(device) for device in devices)
            self._accounts.setdefault(key, Account(name, devices))
        self._by_context[context.int_ptr] = account = self._accounts[key]
        return account

    def add(self, allocator: Allocator) -> None:
        if os.getpid() != self._process:
            return
        for number, watched in self._watched.copy().items():
            if watched.allocator() is None and self._watched.pop(number, None) is watched:
                self._close(number, watched)  # and let go of its context
                if watched.holder:
                    watched.holder.pool = None
        account = self._account(allocator.device.context)
        self._watched[next(self._numbers)] = _Watched(allocator, account)

    def _close(self, number: int, watched: _Watched) -> None:
        found, account = watched.observe(), watched.account
        if watched.recorder is not None:
            last = all(other.runtime is not watched.runtime for other in self._watched.values())
            account.add(found.stats, found.traffic if last else None)
            self._saved.append((number, account))
        if watched.recorder is None or not account.used_directly:
            self._save(number, found, watched.recorder.ledger if watched.recorder else None)

    def finish(self) -> bool:
        gc.collect()
        while self._watched:
            number = next(iter(self._watched))
            self._close(number, self._watched.pop(number))
        for number, account in self._saved:
            if account.used_directly:
                self._path(number).unlink(missing_ok=True)
        for account in list(self._accounts.values()):
            if account.used_directly:
                self._save(next(self._numbers), account.snapshot(), account.ledger)
        return not self._unsaved

    def _path(self, number: int) -> Path:
        return self._folder / f"{number:09}.json"

    def _save(self, number: int, found: snapshot.Snapshot, ledger: Ledger | None) -> None:
        """A full disk is no reason to stop the script."""
        try:
            snapshot.save(snapshot.as_data(found), self._path(number))
            thinned = found.history is not None and found.history.earlier is not None
            if self._traces and thinned and ledger and (trace := ledger.whole_trace()):
                write_trace(self._path(number).with_suffix(".csv"), trace)
        except FileError:
            self._unsaved = True
