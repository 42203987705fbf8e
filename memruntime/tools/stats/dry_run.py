"""What a plain pyopencl program would hold under `memruntime run`, with no device."""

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

# The real pool and account decide everything, over buffers that are only names.
_NO_DRIVER = SimpleNamespace(
    blank=object,
    init=lambda *_: None,
    address=id,
    share=lambda _: SimpleNamespace(),
    info=lambda *_: 0,
)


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
    account = Account(nowhere, None)
    pool = Pool(nowhere, account, Queues(), _NO_DRIVER)

    def take(nbytes: int) -> object:
        return pool.lend(nbytes) if next(pooled) else account.hold(nbytes)

    replay(trace, take, lambda dropped: None, progress)
    return account.stats()
