"""Rows for running the caller's own kernels."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from memruntime.kernels.context import KernelContext
from memruntime.kernels.protocol import Kernel, Requirements
from memruntime.manager import MemoryManager
from memruntime.tools.bench.loads import KIB, MIB, Load, rgba, vector
from memruntime.tools.bench.peers import Peer
from memruntime.tools.bench.plain import KERNEL, PlainBuffer, cl, kernel_source
from memruntime.tools.bench.rows import Contest, Row, Way, family
from memruntime.tools.bench.targets import CPU, FLAT, faster, near, within
from memruntime.tools.bench.workbench import Series, Workbench, unseen_shapes

_GROUP = 64
_PLANES = 5
_PARTS = "launch and empty"
_SOURCE = kernel_source()
_CROWD = Load("", (5000, 16))


def _plain_scale(bench: Workbench) -> Any:
    return bench.plain.kernel("scale", np.float32, np.int32)


def launch(bench: Workbench, load: Load) -> Contest:
    host, queue = bench.data(load), bench.queue
    source, out = bench.holding(load, host), bench.empty(load)
    plain_source, plain_out = bench.plain.holding(load, host), bench.plain.empty(load)
    of, to, size, count = plain_source.memory, plain_out.memory, out.extent, host.size
    if load.is_texture:
        kernel, plain = bench.program.scale_image, bench.plain.kernel("scale_image", np.float32)
        ours = Way.into(out, lambda: kernel(size, source, out, 2.0))
    else:
        kernel, plain, size = bench.program.scale, _plain_scale(bench), host.shape
        ours = Way.into(out, lambda: kernel(size, source, out, 2.0, count))

    def plain_way(group: Any) -> Way:
        if load.is_texture:
            return Way.into(plain_out, lambda: plain(queue, size, group, of, to, 2.0))
        return Way.into(plain_out, lambda: plain(queue, size, group, of, to, 2.0, count))

    group = (min(_GROUP, size[0]), 1)[: len(size)]

    def peer_way(peer: Peer) -> Way:
        array, result, multiply = peer.upload(host), peer.blank(load), peer.module.multiply
        return Way(lambda: multiply(array, 2.0, out=result))

    return Contest(
        host * 2,
        ours,
        {KERNEL: plain_way(None), "grouped kernel": plain_way(group)},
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
        {KERNEL: Way(plain, written)},
        batch=8,
    )


class _Twice(Kernel):
    def setup(self, context: KernelContext, inputs: Any) -> Requirements:
        return Requirements(inputs[0])

    def run(self, context: KernelContext, outputs: Any, inputs: Any) -> None:
        context.compile(_SOURCE).twice(inputs[0].size, inputs[0], outputs[0])


def _planes(bench: Workbench, load: Load, skew: int) -> tuple[Any, Series[int], Any, Way]:
    """A stack whose planes start `skew` floats late, and pyopencl's launch on each in turn."""
    (count,), plain, queue = load.shape, bench.plain, bench.queue
    whole = load.with_shape((_PLANES, count + skew))
    host, planes = bench.data(whole), Series(range(_PLANES))
    of, kernel = plain.holding(whole, host).memory, plain.kernel("twice_from", np.int32)

    def with_offset() -> Any:
        out = plain.empty(load)
        kernel(queue, load.shape, None, of, out.memory, planes.next() * (count + skew) + skew)
        return out

    stack = bench.holding(whole, host)[:, skew:]
    return stack, planes, lambda: host[planes.latest, skew:] * 2, Way(with_offset)


def kernel_class(fresh: bool, bench: Workbench, load: Load) -> Contest:
    """The caller's own class, on views that are held or made for each call."""
    stack, planes, expected, plain = _planes(bench, load, 0)
    views = stack if fresh else [stack[index] for index in range(_PLANES)]
    twice, launch, empty, shape = _Twice(), bench.program.twice, bench.manager.empty, load.shape

    def in_parts() -> Any:
        out = empty(shape)
        launch(shape, views[planes.next()], out)
        return out

    ours = Way(lambda: twice(views[planes.next()]))
    return Contest(expected, ours, {KERNEL: plain}, own={_PARTS: Way(in_parts)})


def launch_unaligned(bench: Workbench, load: Load) -> Contest:
    """By default such a view is copied first. pyopencl's kernel is rewritten to take an offset."""
    (stack, planes, expected, plain), manager = _planes(bench, load, 1), bench.manager
    views = [stack[index] for index in range(_PLANES)]

    def way(program: Any) -> Way:
        def run() -> Any:
            out = manager.empty(load.shape)
            program.twice(load.shape, views[planes.next()], out)
            return out

        return Way(run)

    return Contest(
        expected,
        way(manager.compile(_SOURCE, any_alignment=True)),
        {KERNEL: plain},
        moved_bytes=load.nbytes,
        own={"by default": way(bench.program)},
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
        {"to_device and get": Way(plain)},
        peer=lambda peer: Way(lambda: peer.numpy(peer.upload(host) * 2.0)),
    )


def among_live_tensors(bench: Workbench, load: Load) -> Contest:
    """Each call writes the next of many tensors, all of which a kernel has used before."""
    (live, count), queue = load.shape, bench.queue
    each = load.with_shape((count,))
    host = bench.data(each)

    def ours(manager: MemoryManager, live: int) -> Way:
        kernel, source = manager.compile(_SOURCE).scale, manager.asarray(host)
        tensors = [manager.empty(count) for _ in range(live)]
        for tensor in tensors:
            kernel(count, source, tensor, 2.0, count)
        return _in_turn(tensors, lambda out: kernel(count, source, out, 1.0, count))

    of, plain_kernel = bench.plain.holding(each, host).memory, _plain_scale(bench)

    def plain_launch(out: PlainBuffer) -> None:
        plain_kernel(queue, (count,), None, of, out.memory, 1.0, count)

    buffers = [bench.plain.empty(each) for _ in range(live)]
    for buffer in buffers:
        plain_kernel(queue, (count,), None, of, buffer.memory, 2.0, count)
    return Contest(
        host,
        ours(bench.manager, live),
        {KERNEL: _in_turn(buffers, plain_launch)},
        ours(bench.second_manager(), 1),
    )


def _in_turn(outputs: list[Any], write: Callable[[Any], object]) -> Way:
    series = Series(outputs)
    return Way(lambda: write(series.next()), lambda _: series.latest)


_DIRECT = (near(1.2, 1),)

ROWS = [
    *family(
        "launch", launch, {vector(4 * KIB): _DIRECT, vector(64 * MIB): (), rgba(4 * KIB): _DIRECT}
    ),
    Row("launch/buffer/new-sizes", launch_unseen, vector(128 * KIB)),
    *family("launch/unaligned", launch_unaligned, {vector(4 * KIB): (), vector(16 * MIB): ()}),
    *(
        Row(
            f"launch/class/{views}/4KiB",
            functools.partial(kernel_class, fresh),
            vector(4 * KIB),
            (within(1.5, _PARTS),),
        )
        for views, fresh in (("held", False), ("fresh-view", True))
    ),
    Row(
        "launch/asarray-kernel-numpy/4KiB",
        upload_launch_download,
        vector(4 * KIB),
        (faster(3, CPU),),
    ),
    Row(f"launch/among/{_CROWD.shape[0]}-live", among_live_tensors, _CROWD, (FLAT,)),
]
