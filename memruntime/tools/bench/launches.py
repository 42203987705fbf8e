"""Rows for running the caller's own kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from memruntime.manager import MemoryManager
from memruntime.tools.bench.loads import KIB, MIB, Load, rgba, vector
from memruntime.tools.bench.peers import Peer
from memruntime.tools.bench.plain import PlainBuffer, cl, kernel_source
from memruntime.tools.bench.rows import Contest, Row, Way, family
from memruntime.tools.bench.targets import CPU, FLAT, faster
from memruntime.tools.bench.workbench import Series, Workbench, unseen_shapes
from memruntime.transfer.copying import copy

_GROUP = 64
_CROWD = Load("", (5000, 16))


def _plain_scale(bench: Workbench) -> Any:
    return bench.plain.kernel("scale", np.float32, np.int32)


def launch(bench: Workbench, load: Load) -> Contest:
    host, queue = bench.data(load), bench.queue
    source, out = bench.holding(load, host), bench.empty(load)
    plain_source, plain_out = bench.plain.holding(load, host), bench.plain.empty(load)
    of, to, size, count = plain_source.memory, plain_out.memory, out.extent, host.size
    if load.is_texture:
        ours, plain = bench.program.scale_image, bench.plain.kernel("scale_image", np.float32)
        jobs = lambda: ours(size, source, out, 2.0), lambda: plain(queue, size, None, of, to, 2.0)
    else:
        ours, plain, size = bench.program.scale, _plain_scale(bench), host.shape
        jobs = (
            lambda: ours(size, source, out, 2.0, count),
            lambda: plain(queue, size, None, of, to, 2.0, count),
        )

    def peer_way(peer: Peer) -> Way:
        array, result, multiply = peer.upload(host), peer.blank(load), peer.module.multiply
        return Way(lambda: multiply(array, 2.0, out=result))

    return Contest(
        host * 2,
        Way.into(out, jobs[0]),
        Way.into(plain_out, jobs[1]),
        bench.copy_limit(load.nbytes),
        None if load.is_texture else peer_way,
        load.nbytes,
    )


def launch_unseen(bench: Workbench, load: Load) -> Contest:
    """pyopencl rounds the size up to one fixed work-group, so that PoCL compiles only once."""
    host, sizes, queue = bench.data(load), unseen_shapes(load.shape), bench.queue
    source, out, kernel = bench.holding(load, host), bench.empty(load), bench.program.scale
    of, plain_out = bench.plain.holding(load, host).memory, bench.plain.empty(load)
    plain_kernel = _plain_scale(bench)

    def ours() -> Any:
        (count,) = sizes.next()
        kernel(count, source, out, float(count), count)
        return out

    def plain() -> Any:
        (count,) = sizes.next()
        rounded = -(-count // _GROUP) * _GROUP
        plain_kernel(queue, (rounded,), (_GROUP,), of, plain_out.memory, float(count), count)
        return plain_out

    def written(array: Any) -> Any:
        return array.numpy()[: sizes.latest[0]]

    return Contest(
        lambda: host[: sizes.latest[0]] * sizes.latest[0],
        Way(ours, written),
        Way(plain, written),
        batch=8,
    )


def upload_launch_download(bench: Workbench, load: Load) -> Contest:
    host, manager, queue, pool = bench.data(load), bench.manager, bench.queue, bench.plain.pool
    kernel, plain_kernel = bench.program.scale, _plain_scale(bench)
    shape, dtype, count = host.shape, host.dtype, host.size

    def ours() -> Any:
        out = manager.empty(shape, dtype)
        kernel(shape, manager.asarray(host), out, 2.0, count)
        return out.numpy()

    def plain() -> Any:
        out = cl.array.empty(queue, shape, dtype, allocator=pool)
        source = cl.array.to_device(queue, host, allocator=pool)
        plain_kernel(queue, shape, None, source.data, out.data, 2.0, count)
        return out.get()

    return Contest(
        host * 2,
        Way(ours),
        Way(plain),
        peer=lambda peer: Way(lambda: peer.numpy(peer.upload(host) * 2.0)),
    )


def among_live_tensors(launches: bool, bench: Workbench, load: Load) -> Contest:
    """Each call writes the next of many tensors, all of which a kernel has used before."""
    (live, count), queue = load.shape, bench.queue
    each = load.with_shape((count,))
    host = bench.data(each)

    def ours(manager: MemoryManager, live: int) -> Way:
        kernel, source = manager.compile(kernel_source()).scale, manager.asarray(host)
        tensors = [manager.empty(count) for _ in range(live)]
        for tensor in tensors:
            kernel(count, source, tensor, 2.0, count)
        if launches:
            return _in_turn(tensors, lambda out: kernel(count, source, out, 1.0, count))
        return _in_turn(tensors, lambda out: copy(out, source))

    of, plain_kernel = bench.plain.holding(each, host).memory, _plain_scale(bench)

    def plain_launch(out: PlainBuffer) -> None:
        plain_kernel(queue, (count,), None, of, out.memory, 1.0, count)

    def plain_copy(out: PlainBuffer) -> None:
        cl.enqueue_copy(queue, out.memory, of, byte_count=host.nbytes)

    buffers = [bench.plain.empty(each) for _ in range(live)]
    for buffer in buffers:
        plain_kernel(queue, (count,), None, of, buffer.memory, 2.0, count)
    return Contest(
        host,
        ours(bench.manager, live),
        _in_turn(buffers, plain_launch if launches else plain_copy),
        ours(bench.second_manager(), 1),
    )


def _in_turn(outputs: list[Any], write: Callable[[Any], object]) -> Way:
    series = Series(outputs)
    return Way(lambda: write(series.next()), lambda _: series.latest)


ROWS = [
    *family(
        "launch",
        launch,
        dict.fromkeys([vector(64), vector(64 * MIB), rgba(4 * KIB), rgba(64 * MIB)], ()),
    ),
    Row("launch/buffer/new-sizes", launch_unseen, vector(128 * KIB)),
    Row(
        "launch/asarray-kernel-numpy/4KiB",
        upload_launch_download,
        vector(4 * KIB),
        (faster(3, CPU),),
    ),
    *(
        Row(
            f"live/{job}/{_CROWD.shape[0]}",
            functools.partial(among_live_tensors, launches),
            _CROWD,
            (FLAT,),
        )
        for job, launches in (("copy", False), ("launch", True))
    ),
]
