"""Rows for `concat`. The first axis of each load counts the inputs."""

import functools
from math import prod
from typing import Any

import numpy as np

from memruntime.kernels.ops.concat import concat
from memruntime.layout.dtypes import Array
from memruntime.tools.bench.loads import TEXTURE, Load
from memruntime.tools.bench.peers import Peer
from memruntime.tools.bench.plain import COPY, FLOAT4, KERNEL, Plain, cl
from memruntime.tools.bench.rows import Contest, Row, Way
from memruntime.tools.bench.targets import Target, within
from memruntime.tools.bench.workbench import Workbench


def _plain_joins(plain: Plain, pieces: Array, each: Load, whole: Load, axis: int) -> dict[str, Way]:
    """One driver copy for each input, or one launch."""
    queue, sources = plain.queue, [plain.holding(each, piece).memory for piece in pieces]
    places = [_place(each, axis, index, len(pieces)) for index in range(len(pieces))]
    image = plain.empty(whole) if whole.is_texture else None  # reused, as no pool holds images
    if image:
        kernel, size = plain.kernel("move_image", np.int32, np.int32), places[0]["region"]
        scalars = [place["dest_origin"] for place in places]
    else:
        kernel, size = plain.kernel("place", *[np.int32] * 3), (each.nbytes // FLOAT4,)
        run = size[0] // prod(each.shape[:axis])
        scalars = [(index * run, run, len(pieces) * run) for index in range(len(pieces))]

    def by_copies() -> Any:
        out = image or plain.empty(whole)
        for source, place in zip(sources, places, strict=True):
            cl.enqueue_copy(queue, out.memory, source, **place)
        return out

    def by_kernel() -> Any:
        out = image or plain.empty(whole)
        for source, where in zip(sources, scalars, strict=True):
            kernel(queue, size, None, source, out.memory, *where)
        return out

    return {COPY: Way(by_copies), KERNEL: Way(by_kernel)}


def _place(each: Load, axis: int, index: int, count: int) -> dict[str, Any]:
    if each.is_texture:
        height, width, _ = each.shape
        corner = (index * width, 0) if axis else (0, index * height)
        return {"src_origin": (0, 0), "dest_origin": corner, "region": (width, height)}
    rows = prod(each.shape[:axis])
    run = each.nbytes // rows
    if rows == 1:
        return {"byte_count": run, "dst_offset": index * run}
    return {
        "src_origin": (0, 0),
        "dst_origin": (index * run, 0),
        "region": (run, rows),
        "dst_pitches": (count * run,),
    }


def join(axis: int, bench: Workbench, load: Load) -> Contest:
    pieces, each = bench.data(load), load.with_shape(load.shape[1:])
    expected = np.concatenate(list(pieces), axis)
    tensors = [bench.holding(each, piece) for piece in pieces]

    def peer_way(peer: Peer) -> Way:
        arrays, concatenate = list(map(peer.upload, pieces)), peer.module.concatenate
        return Way(lambda: concatenate(arrays, axis))

    return Contest(
        expected,
        Way(lambda: concat(tensors, axis, load.scope)),
        _plain_joins(bench.plain, pieces, each, load.with_shape(expected.shape), axis),
        bench.copy_limit(load.nbytes),
        None if load.is_texture else peer_way,
        load.nbytes,
    )


def _row(load: Load, axis: int, *targets: Target) -> Row:
    build = functools.partial(join, axis)
    return Row(f"concat/axis{axis}/{load.name}", build, load, targets)


_LARGE = Load("256MiB", (4, 256, 256, 256))
_MANY = Load("64x32x32", (64, 32, 32))
_PIXELS = Load("rgba-f32/64MiB", (4, 1024, 1024, 4))
_NEAR_A_COPY = within(1.2)

ROWS = [
    *(_row(_LARGE, axis, _NEAR_A_COPY) for axis in (0, 2)),
    _row(_PIXELS, 2, _NEAR_A_COPY),
    _row(_PIXELS.in_scope(TEXTURE), 1),
    _row(_MANY, 1),
    _row(Load("2x4KiB", (2, 32, 32)), 1),
]
