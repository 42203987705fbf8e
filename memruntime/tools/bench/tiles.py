"""A host array through a light kernel and back, a tile at a time."""

from functools import partial

import numpy as np

from memruntime.tensor import Tensor
from memruntime.tiles.mapping import map_tiles
from memruntime.tools.bench.loads import GIB, MIB, Load, vector
from memruntime.tools.bench.plain import cl
from memruntime.tools.bench.rows import Contest, Way, family
from memruntime.tools.bench.targets import DISCRETE_GPU, faster
from memruntime.tools.bench.workbench import Workbench

_PLAIN_PIECE = 64 * MIB


def through_kernel(bench: Workbench, load: Load, pinned: bool) -> Contest:
    """The plain loop always has ordinary arrays."""
    manager, queue, kernel = bench.manager, bench.queue, bench.plain.kernel("twice")
    host = bench.data(load)
    source, out, plain_out = host, np.empty_like(host), np.empty_like(host)
    if pinned:
        source, out = (manager.pinned_empty(load.shape, load.dtype) for _ in range(2))
        source[...] = host

    def twice(tile: Tensor) -> Tensor:
        result = manager.empty_like(tile)
        bench.program.twice(tile.size, tile, result)
        return result

    def plain_loop() -> None:
        nbytes = min(_PLAIN_PIECE, host.nbytes)
        given, result = (bench.plain.pool.allocate(nbytes) for _ in range(2))
        step = nbytes // host.itemsize
        for start in range(0, host.size, step):
            piece = host[start : start + step]
            cl.enqueue_copy(queue, given, piece)
            kernel(queue, piece.shape, None, given, result)
            cl.enqueue_copy(queue, plain_out[start : start + step], result)

    return Contest(
        lambda: host * 2,
        Way(lambda: map_tiles(twice, source, out=out, managers=manager)),
        Way.into(plain_out, plain_loop),
        moved_bytes=load.nbytes,
        batch=1,
    )


ROWS = [
    *family(
        "tiles",
        partial(through_kernel, pinned=False),
        {vector(64 * MIB): (), vector(GIB): (faster(2.5, DISCRETE_GPU),)},
    ),
    *family(
        "tiles/pinned",
        partial(through_kernel, pinned=True),
        {vector(GIB): (faster(6, DISCRETE_GPU),)},
    ),
]
