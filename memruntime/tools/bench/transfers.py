"""Rows for dense data on its way between the host and the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from memruntime.layout.dtypes import Array
from memruntime.tools.bench.loads import (
    GIB,
    GREY_ODD,
    KIB,
    MIB,
    ODD_BYTES,
    RGB_4K,
    RGB_SMALL,
    TEXTURE,
    Load,
    rgba,
    vector,
)
from memruntime.tools.bench.peers import Peer
from memruntime.tools.bench.rows import Contest, Row, Way, family
from memruntime.tools.bench.targets import CPU, DISCRETE_GPU, faster, gpu_rate
from memruntime.tools.bench.workbench import Workbench, unseen_shapes
from memruntime.transfer.copying import copy

_STREAM_LENGTH = 20


def _transfer(
    bench: Workbench,
    load: Load,
    host: Array,
    ours: Way,
    plain: Way,
    peer: Callable[[Peer], Way] | None,
    upward: bool,
) -> Contest:
    limit = bench.link_limit(load.nbytes, upward)
    return Contest(host, ours, plain, limit, None if load.is_texture else peer, load.nbytes)


def upload(bench: Workbench, load: Load) -> Contest:
    host, tensor, memory = bench.data(load), bench.empty(load), bench.plain.empty(load)

    def peer_way(peer: Peer) -> Way:
        array, write = peer.blank(load), peer.write
        return Way.into(array, lambda: write(array, host))

    ours, plain = Way(lambda: tensor.copy_from(host)), Way(lambda: memory.write(host))
    return _transfer(bench, load, host, ours, plain, peer_way, upward=True)


def upload_pinned(bench: Workbench, load: Load) -> Contest:
    host, tensor, memory = bench.data(load), bench.empty(load), bench.plain.empty(load)
    pinned = bench.manager.pinned_empty(load.shape, load.dtype)
    plain_pinned = bench.pinned(load.nbytes).view(load.dtype)
    pinned[...] = plain_pinned[...] = host
    ours, plain = Way(lambda: tensor.copy_from(pinned)), Way(lambda: memory.write(plain_pinned))
    return _transfer(bench, load, host, ours, plain, None, upward=True)


def create_and_upload(bench: Workbench, load: Load) -> Contest:
    host, asarray, scope = bench.data(load), bench.manager.asarray, load.scope
    ours, plain = (
        Way(lambda: asarray(host, None, scope)),
        Way(lambda: bench.plain.holding(load, host)),
    )
    return _transfer(bench, load, host, ours, plain, _peer_upload(host), upward=True)


def _peer_upload(host: Array) -> Callable[[Peer], Way]:
    return lambda peer: Way(lambda: peer.upload(host))


def cold_stream(bench: Workbench, load: Load) -> Contest:
    """Arrays that all differ in size, each dropped in its turn, into pools that start empty."""
    host = bench.data(load)
    lengths = np.linspace(host.size // 64, host.size, _STREAM_LENGTH, dtype=int)
    arrays = [host[:length] for length in np.random.default_rng(0).permutation(lengths)]

    def way(send: Callable[[Array], Any], trim: Callable[[], object]) -> Way:
        def run() -> Any:
            for array in arrays[:-1]:
                send(array)
            return send(arrays[-1])

        return Way(run, reset=trim)

    return Contest(
        arrays[-1],
        way(bench.manager.asarray, bench.manager.allocator().trim),
        way(bench.plain.array, bench.plain.pool.free_held),
        moved_bytes=sum(array.nbytes for array in arrays),
        batch=1,
    )


def download(bench: Workbench, load: Load) -> Contest:
    host = bench.data(load)
    tensor, memory = bench.holding(load, host), bench.plain.holding(load, host)
    out = np.empty_like(host)

    def way(run: Callable[[], object]) -> Way:
        """One destination serves all ways. It is spoiled between them, so that none can coast."""
        return Way.into(out, run, reset=lambda: out.reshape(-1)[:: 4 * KIB - 1].fill(0))

    def peer_way(peer: Peer) -> Way:
        array, read = peer.upload(host), peer.read
        return way(lambda: read(array, out))

    ours, plain = way(lambda: copy(out, tensor)), way(lambda: memory.read(out))
    return _transfer(bench, load, host, ours, plain, peer_way, upward=False)


def to_numpy(bench: Workbench, load: Load) -> Contest:
    host = bench.data(load)
    tensor, memory = bench.holding(load, host), bench.plain.holding(load, host)

    def peer_way(peer: Peer) -> Way:
        array, numpy = peer.upload(host), peer.numpy
        return Way(lambda: numpy(array))

    ours, plain = Way(lambda: tensor.numpy()), Way(lambda: memory.numpy())
    return _transfer(bench, load, host, ours, plain, peer_way, upward=False)


def round_trip(bench: Workbench, load: Load) -> Contest:
    host, tensor, memory = bench.data(load), bench.empty(load), bench.plain.empty(load)

    def peer_way(peer: Peer) -> Way:
        return Way(lambda: peer.numpy(peer.upload(host)))

    return Contest(
        host,
        Way(lambda: tensor.copy_from(host).numpy()),
        Way(lambda: memory.write(host).numpy()),
        peer=None if load.is_texture else peer_way,
        moved_bytes=2 * load.nbytes,
    )


def round_trip_unseen(bench: Workbench, load: Load) -> Contest:
    noise, shapes = bench.data(load), unseen_shapes(load.shape)

    def shaped(shape: tuple[int, ...]) -> Array:
        return np.ndarray(shape, noise.dtype, noise)

    def plain() -> Array:
        shape = shapes.next()
        return bench.plain.holding(Load("", shape, load.dtype, load.scope), shaped(shape)).numpy()

    ours = Way(lambda: bench.manager.asarray(shaped(shapes.next()), None, load.scope).numpy())
    return Contest(lambda: shaped(shapes.latest), ours, Way(plain), batch=8)


_BUFFERS = vector(64), vector(MIB), ODD_BYTES, vector(16 * MIB), vector(256 * MIB), vector(GIB)
_TEXTURES = rgba(4 * KIB), rgba(256 * MIB), RGB_4K, GREY_ODD
_COMMON: dict[Load, Any] = dict.fromkeys(_BUFFERS + _TEXTURES, ())

ROWS = [
    *family(
        "upload",
        upload,
        _COMMON
        | {
            vector(16 * MIB): (gpu_rate(26),),
            vector(256 * MIB): (faster(1.5, CPU), gpu_rate(45)),
            rgba(256 * MIB): (gpu_rate(35),),
            RGB_4K: (faster(5, DISCRETE_GPU),),
        },
    ),
    Row("upload/pinned/64MiB", upload_pinned, vector(64 * MIB)),
    *family(
        "asarray", create_and_upload, {vector(64 * KIB): (), rgba(64 * MIB): (faster(4, CPU),)}
    ),
    Row("asarray/cold-stream/1-64MiB", cold_stream, vector(64 * MIB), (faster(2, CPU),)),
    *family("download", download, _COMMON | {vector(256 * MIB): (gpu_rate(40),)}),
    *family(
        "numpy",
        to_numpy,
        {
            vector(4 * KIB): (),
            vector(MIB): (),
            vector(16 * MIB): (),
            vector(256 * MIB): (faster(2.5, CPU), gpu_rate(50)),
            rgba(256 * MIB): (gpu_rate(45),),
            RGB_4K: (),
        },
    ),
    *family(
        "roundtrip",
        round_trip,
        {vector(4 * KIB): (faster(5, CPU),), rgba(MIB): (), RGB_SMALL: ()},
    ),
    *family(
        "roundtrip",
        round_trip_unseen,
        {
            Load("new-shapes", (128, 128)): (),
            Load("rgb-u8/new-shapes", (384, 512, 3), "uint8", TEXTURE): (),
        },
    ),
]
