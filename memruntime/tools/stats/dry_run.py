"""What a plain pyopencl program would hold under `memruntime run`, with no device."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np

from memruntime.allocators.history import History
from memruntime.allocators.replay import Progress, replay
from memruntime.allocators.stats import Stats
from memruntime.allocators.traces import Trace
from memruntime.dropin.accounts import Account
from memruntime.dropin.pool import Pool
from memruntime.dropin.queues import Queues
from memruntime.tools.stats.accounts import ARRAYS, UNPOOLED


class _Buffer:
    def __init__(self, account: Account, nbytes: int, pooled: bool) -> None:
        account.charge(nbytes)
        self.account, self.nbytes, self.pooled = account, nbytes, pooled

    def __del__(self) -> None:
        self.account.reserved -= self.nbytes


class _DryPool(Pool):
    """Buffers that are only sizes. When to evict, and which, is left to the real pool and account."""

    def take(self, nbytes: int, pooled: bool) -> Any:
        account = self.account
        if pooled and self.idle.get(nbytes):
            account.requested += nbytes
            account.peak_requested = max(account.peak_requested, account.requested)
            account.allocations += 1
            return self.idle[nbytes].pop()
        if pooled:
            self.count_miss(nbytes)
        return _Buffer(account, nbytes, pooled)

    def give(self, buffer: Any) -> None:
        self.account.requested -= buffer.nbytes
        if buffer.pooled:
            self.idle.setdefault(buffer.nbytes, []).append(buffer)


def dry_run(trace: Trace, history: History, progress: Progress) -> Stats | str:
    """The figures, or why there are none. Only arrays that name no allocator are pooled."""
    kinds = np.array([site.kind for site in history.sites], str)
    if not set(kinds) <= {ARRAYS, *UNPOOLED}:
        return "the program has pools of its own, which that leaves as they are"
    dropped = kinds[history.earlier.dropped.site_allocations > 0] if history.earlier else kinds[:0]
    if ARRAYS in dropped and (dropped != ARRAYS).any():
        return "the run was too long to keep track of which allocations were arrays"
    listed = dict(zip(history.lower.tolist(), kinds[history.site] == ARRAYS, strict=True))
    otherwise = ARRAYS in dropped
    pooled = (listed.get(time, otherwise) for time in np.sort(trace.lower).tolist())
    nowhere: Any = SimpleNamespace(global_mem_size=1 << 64)  # as both context and device
    pool = _DryPool(nowhere, Account(nowhere, None), Queues())
    replay(trace, lambda nbytes: pool.take(nbytes, next(pooled)), pool.give, progress)
    return pool.account.stats()
