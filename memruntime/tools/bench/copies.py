"""Rows for dense copies on the device: the explicit ones, and those that keep views in step."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from memruntime.layout.scopes import GLOBAL
from memruntime.tools.bench.loads import (
    GIB,
    GREY_ODD,
    KIB,
    MIB,
    ODD_BYTES,
    RGB_4K,
    TEXTURE,
    Load,
    kind_of,
    rgba,
    vector,
)
from memruntime.tools.bench.peers import Peer
from memruntime.tools.bench.plain import Plain, PlainBuffer, PlainImage, cl
from memruntime.tools.bench.rows import Contest, Row, Way
from memruntime.tools.bench.targets import Target, gpu_rate
from memruntime.tools.bench.workbench import Series, Workbench
from memruntime.transfer.copying import copy


def plain_copy(plain: Plain, destination: PlainBuffer, source: PlainBuffer) -> Callable[[], object]:
    queue, to, of, nbytes = plain.queue, destination.memory, source.memory, source.load.nbytes
    images = [end for end in (destination, source) if isinstance(end, PlainImage)]
    if not images:
        return lambda: cl.enqueue_copy(queue, to, of, byte_count=nbytes)
    extent, origin = images[0].extent, (0, 0)
    if len(images) == 2:
        return lambda: cl.enqueue_copy(
            queue, to, of, src_origin=origin, dest_origin=origin, region=extent
        )
    if images[0].is_padded:
        kernel = plain.kernel("rgb_to_image" if images[0] is destination else "rgb_from_image")
        return lambda: kernel(queue, extent, None, of, to)
    return lambda: cl.enqueue_copy(queue, to, of, offset=0, origin=origin, region=extent)


def view_to_view(from_scope: str, to_scope: str, bench: Workbench, load: Load) -> Contest:
    host, start, end = bench.data(load), load.in_scope(from_scope), load.in_scope(to_scope)
    source, destination = bench.holding(start, host), bench.empty(end)
    memory = bench.plain.empty(end)
    plain_source = bench.plain.holding(start, host)

    def peer_way(peer: Peer) -> Way:
        return peer.assignment(peer.blank(load), peer.upload(host))

    return Contest(
        host,
        Way.into(destination, lambda: copy(destination, source)),
        Way.into(memory, plain_copy(bench.plain, memory, plain_source)),
        bench.copy_limit(load.nbytes) if load.is_texture else None,
        None if load.is_texture else peer_way,
        load.nbytes,
    )


def refold(bench: Workbench, load: Load) -> Contest:
    """Between textures of different extents, which pyopencl joins through a buffer."""
    host, (height, width, channels) = bench.data(load), load.shape
    end, plain = load.with_shape((height * 2, width // 2, channels)), bench.plain
    source, destination, memory = bench.holding(load, host), bench.empty(end), plain.empty(end)
    between = plain.empty(load.in_scope(GLOBAL))
    copy_out = plain_copy(plain, between, plain.holding(load, host))
    copy_in = plain_copy(plain, memory, between)
    return Contest(
        host.reshape(end.shape),
        Way.into(destination, lambda: copy(destination, source, flat=True)),
        Way.into(memory, lambda: (copy_out(), copy_in())),
        bench.copy_limit(load.nbytes),
        moved_bytes=load.nbytes,
    )


def sync(written_scope: str, read_scope: str, bench: Workbench, load: Load) -> Contest:
    """A kernel writes one view and the next reads the other. Both are tiny, so the sync is timed."""
    host, plain, queue = bench.data(load), bench.plain, bench.queue
    values, (height, width, _), corners = (
        Series(map(float, range(1, 999))),
        load.shape,
        Load("", (2, 4)),
    )
    names = f"mark_{kind_of(written_scope)}", f"probe_{kind_of(read_scope)}"

    storage, out = bench.manager.allocator().alloc(load.nbytes), bench.empty(corners)
    written, read = (storage.view(load.shape, load.dtype, s) for s in (written_scope, read_scope))
    written.copy_from(host)
    mark, probe = (getattr(bench.program, name) for name in names)

    def ours() -> Any:
        mark(1, written, values.next())
        probe(1, read, out, width, height)
        return out

    plain_written = plain.holding(load.in_scope(written_scope), host)
    plain_read, plain_out = plain.empty(load.in_scope(read_scope)), plain.empty(corners)
    plain_mark = plain.kernel(names[0], np.float32)
    plain_probe = plain.kernel(names[1], np.int32, np.int32)
    bring_up_to_date = plain_copy(plain, plain_read, plain_written)

    def theirs() -> Any:
        plain_mark(queue, (1,), None, plain_written.memory, values.next())
        bring_up_to_date()
        plain_probe(queue, (1,), None, plain_read.memory, plain_out.memory, width, height)
        return plain_out

    return Contest(
        lambda: np.array([[values.latest] * 4, host[-1, -1]], np.float32),
        Way(ours),
        Way(theirs),
        bench.copy_limit(load.nbytes),
        moved_bytes=load.nbytes,
    )


def _between(
    prefix: str, job: Callable[..., Contest], start: str, end: str, loads: dict[Load, Any]
) -> list[Row]:
    name, build = f"{prefix}/{kind_of(start)}-to-{kind_of(end)}", functools.partial(job, start, end)
    return [Row(f"{name}/{load.label}", build, load, targets) for load, targets in loads.items()]


def _images(large: Target) -> dict[Load, Any]:
    return {rgba(4 * KIB): (), rgba(256 * MIB): (large,), RGB_4K: (), GREY_ODD: ()}


_BUFFERS = dict.fromkeys([vector(64), ODD_BYTES, vector(256 * MIB), vector(GIB)], ())
_SYNCED = dict.fromkeys([rgba(4 * KIB), rgba(64 * MIB)], ())

ROWS = [
    *_between("copy", view_to_view, GLOBAL, GLOBAL, _BUFFERS),
    *_between("copy", view_to_view, GLOBAL, TEXTURE, _images(gpu_rate(850))),
    *_between("copy", view_to_view, TEXTURE, GLOBAL, _images(gpu_rate(1250))),
    *_between("copy", view_to_view, TEXTURE, TEXTURE, _images(gpu_rate(850))),
    Row("copy/other-extent/rgba-f32/64MiB", refold, rgba(64 * MIB)),
    *_between("sync", sync, GLOBAL, TEXTURE, _SYNCED),
    *_between("sync", sync, TEXTURE, GLOBAL, _SYNCED),
]
