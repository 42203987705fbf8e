"""Rows for a plain pyopencl program under `install()`, beside the same program without it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from memruntime.dropin.installation import Installation, install
from memruntime.layout.dtypes import Array
from memruntime.tools.bench.loads import KIB, MIB, Load, vector
from memruntime.tools.bench.plain import cl
from memruntime.tools.bench.rows import Contest, Way, family
from memruntime.tools.bench.workbench import Workbench


def program(bench: Workbench, load: Load) -> Contest:
    """Upload, two operations with a temporary, and download. One peer is edited to use a pool."""
    host, context = bench.data(load), cl.Context([bench.manager.device])
    queue = cl.CommandQueue(context)  # alone in its context, as most programs' is
    pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))
    calls: list[Installation] = []

    def undo() -> None:
        while calls:
            calls.pop().undo()

    def way(prepare: Callable[[], object], allocator: Any = None) -> Way:
        def run() -> Array:
            array = cl.array.to_device(queue, host, allocator=allocator)
            return np.asarray((array + array - array).get())

        return Way(run, reset=lambda: (prepare(), run()))  # the run warms a new pool

    bench.row_end.callback(undo)
    return Contest(
        host,
        way(lambda: calls.extend(() if calls else [install()])),
        {"unmodified": way(undo), "MemoryPool": way(undo, pool)},
        moved_bytes=2 * load.nbytes,
    )


ROWS = family("install", program, dict.fromkeys([vector(4 * KIB), vector(64 * MIB)], ()))
