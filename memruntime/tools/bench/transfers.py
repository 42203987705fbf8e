"""Rows for dense data on its way between the host and the device."""

import dataclasses
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from memruntime.layout.dtypes import Array
from memruntime.tools.bench.loads import (
    GREY_ODD,
    KIB,
    MIB,
    RGB_4K,
    TEXTURE,
    Load,
    rgba,
    vector,
    volume,
)
from memruntime.tools.bench.peers import Peer
from memruntime.tools.bench.plain import COPY, KERNEL, PlainBuffer
from memruntime.tools.bench.rows import Contest, Row, Way, family
from memruntime.tools.bench.targets import BEST, CPU, DISCRETE_GPU, Target, faster, share_of_limit
from memruntime.tools.bench.workbench import Series, Workbench, unseen_shapes
from memruntime.transfer.copying import copy

_STREAM_LENGTH = 20
_RING_LENGTH, _RING_BYTES = 64, 256 * MIB  # of the arrays that take turns
_OTHER_WORK_SECONDS = 0.003


def _transfer(
    bench: Workbench,
    load: Load,
    expected: Any,
    ours: Way,
    plain: dict[str, Way],
    peer: Callable[[Peer], Way] | None,
    upward: bool,
) -> Contest:
    limit = bench.link_limit(load.nbytes, upward)
    return Contest(expected, ours, plain, limit, None if load.is_texture else peer, load.nbytes)


def _each_end(bench: Workbench, load: Load, way: Callable[[Any], Way]) -> dict[str, Way]:
    return {name: way(end(bench.plain, load)) for name, end in bench.plain.ends(load).items()}


def upload(bench: Workbench, load: Load, skip: int = 0) -> Contest:
    """The array starts `skip` elements into one of NumPy's, which matters to some CPUs' `memcpy`."""
    whole = bench.data(load.with_shape((load.shape[0] + skip, *load.shape[1:])))
    host, tensor = whole[skip:], bench.empty(load)

    def peer_way(peer: Peer) -> Way:
        array, write = peer.blank(load), peer.write
        return Way.into(array, lambda: write(array, host))

    plain = _each_end(bench, load, lambda memory: Way(lambda: memory.write(host)))
    return _transfer(bench, load, host, Way(lambda: tensor.copy_from(host)), plain, peer_way, True)


def everyday(upward: bool, bench: Workbench, load: Load) -> Contest:
    """One transfer after other work, so threads are asleep, of an array that no cache holds."""
    ring = load.with_shape((min(_RING_LENGTH, _RING_BYTES // load.nbytes), *load.shape))
    host = bench.data(load)
    arrays = Series(bench.data(ring) if upward else np.full(ring.shape, 0, load.dtype))

    def way(memory: Any, move: Callable[[Any, Array], object]) -> Way:
        def other_work() -> None:
            move(memory, arrays.next())  # a GPU must first switch back from a peer's context
            array = arrays.next()
            if not upward:
                _spoil(array)
            done = time.perf_counter() + _OTHER_WORK_SECONDS
            while time.perf_counter() < done:
                pass

        return Way(
            lambda: move(memory, arrays.latest),
            lambda _: memory if upward else arrays.latest,
            other_work,
        )

    contest = _transfer(
        bench,
        load,
        (lambda: arrays.latest) if upward else host,
        way(bench.holding(load, host), copy if upward else lambda tensor, out: copy(out, tensor)),
        {
            COPY: way(
                bench.plain.holding(load, host), PlainBuffer.write if upward else PlainBuffer.read
            )
        },
        lambda peer: way(peer.upload(host), peer.write if upward else peer.read),
        upward,
    )
    return dataclasses.replace(contest, batch=1, patience=4)


def _spoil(array: Array) -> None:
    """So that no way can coast on what another left there."""
    array.reshape(-1)[:: 4 * KIB - 1].fill(0)


def pinned(upward: bool, bench: Workbench, load: Load) -> Contest:
    """The caller's own array under `manager.pin`, beside the driver's page-locked memory."""
    host = bench.data(load)
    tensor, memory = bench.holding(load, host), bench.plain.holding(load, host)
    own, drivers = host.copy(), bench.pinned(load.nbytes).view(load.dtype)
    bench.row_end.enter_context(bench.manager.pin(own))
    if upward:
        drivers[...] = host
        plain = Way(lambda: memory.write(drivers))
        ours = Way(lambda: tensor.copy_from(own), reset=lambda: tensor[:1].fill(0))
    else:
        ours = Way.into(own, lambda: copy(own, tensor), reset=lambda: _spoil(own))
        plain = Way(lambda: memory.read(drivers))
    return _transfer(bench, load, host, ours, {"pinned copy": plain}, None, upward)


def create_and_upload(bench: Workbench, load: Load) -> Contest:
    host, asarray, scope = bench.data(load), bench.manager.asarray, load.scope
    ours, plain = (
        Way(lambda: asarray(host, None, scope)),
        {COPY: Way(lambda: bench.plain.holding(load, host))},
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
        {"to_device": way(bench.plain.array, bench.plain.pool.free_held)},
        moved_bytes=sum(array.nbytes for array in arrays),
        batch=1,
    )


def download(bench: Workbench, load: Load) -> Contest:
    host = bench.data(load)
    tensor, out = bench.holding(load, host), np.empty_like(host)

    def way(run: Callable[[], object]) -> Way:
        return Way.into(out, run, reset=lambda: _spoil(out))

    def peer_way(peer: Peer) -> Way:
        array, read = peer.upload(host), peer.read
        return way(lambda: read(array, out))

    ours = way(lambda: copy(out, tensor))
    plain = _each_end(bench, load, lambda memory: way(partial(memory.write(host).read, out)))
    return _transfer(bench, load, host, ours, plain, peer_way, upward=False)


def to_numpy(bench: Workbench, load: Load) -> Contest:
    host = bench.data(load)
    tensor = bench.holding(load, host)

    def peer_way(peer: Peer) -> Way:
        array, numpy = peer.upload(host), peer.numpy
        return Way(lambda: numpy(array))

    ours, plain = Way(tensor.numpy), _each_end(bench, load, lambda end: Way(end.write(host).numpy))
    return _transfer(bench, load, host, ours, plain, peer_way, upward=False)


def round_trip(bench: Workbench, load: Load) -> Contest:
    host, tensor = bench.data(load), bench.empty(load)

    def peer_way(peer: Peer) -> Way:
        return Way(lambda: peer.numpy(peer.upload(host)))

    return Contest(
        host,
        Way(lambda: tensor.copy_from(host).numpy()),
        _each_end(bench, load, lambda memory: Way(lambda: memory.write(host).numpy())),
        peer=None if load.is_texture else peer_way,
        moved_bytes=2 * load.nbytes,
    )


def round_trip_unseen(bench: Workbench, load: Load) -> Contest:
    noise, shapes = bench.data(load), unseen_shapes(load.shape)

    def shaped(shape: tuple[int, ...]) -> Array:
        return np.ndarray(shape, noise.dtype, noise)

    def plain(end: Callable[..., PlainBuffer]) -> Array:
        shape = shapes.next()
        return (
            end(bench.plain, Load("", shape, load.dtype, load.scope)).write(shaped(shape)).numpy()
        )

    ways = {name: Way(partial(plain, end)) for name, end in bench.plain.ends(load).items()}
    if bench.manager.paths.fixed_local_sizes:
        ways.pop(KERNEL, None)  # the driver would compile it again for every shape
    ours = Way(lambda: bench.manager.asarray(shaped(shapes.next()), None, load.scope).numpy())
    return Contest(lambda: shaped(shapes.latest), ours, ways, batch=8)


def _on_gpu(times: float) -> tuple[Target]:
    return (faster(times, DISCRETE_GPU, BEST),)


_LARGE, _LARGE_IMAGE, _AT_THE_LINK = vector(256 * MIB), rgba(256 * MIB), (share_of_limit(95),)
_COMMON: dict[Load, Any] = dict.fromkeys(
    [vector(64), vector(MIB), _LARGE, _LARGE_IMAGE, RGB_4K], ()
)
_EVERYDAY: dict[Load, Any] = {
    vector(size * MIB): _on_gpu(2 if size >= 16 else 1.5) if size >= 4 else ()
    for size in (3, 4, 8, 16, 24)
}
_PINNED: dict[Load, Any] = {vector(MIB): (), vector(64 * MIB): _AT_THE_LINK}

ROWS = [
    *family(
        "upload",
        upload,
        _COMMON
        | {
            _LARGE: (faster(1.5, CPU), *_on_gpu(3.5)),
            _LARGE_IMAGE: _on_gpu(3.5),
            GREY_ODD: (),
            volume(16): (),
            volume(512): _on_gpu(3),
        },
    ),
    *family("upload/mid-page", partial(upload, skip=512), {_LARGE: ()}),
    *family("upload/everyday", partial(everyday, True), _EVERYDAY),
    *family("upload/pin", partial(pinned, True), _PINNED),
    *family(
        "asarray", create_and_upload, {vector(64 * KIB): (), rgba(64 * MIB): (faster(4, CPU),)}
    ),
    Row("asarray/cold-stream/1-64MiB", cold_stream, vector(64 * MIB), (faster(2, CPU),)),
    *family("download", download, _COMMON | dict.fromkeys([_LARGE, _LARGE_IMAGE], _on_gpu(2.3))),
    *family("download/everyday", partial(everyday, False), _EVERYDAY),
    *family("download/pin", partial(pinned, False), _PINNED),
    *family("numpy", to_numpy, {vector(MIB): (), _LARGE: (faster(2.5, CPU), *_AT_THE_LINK)}),
    *family(
        "roundtrip",
        round_trip,
        dict.fromkeys([vector(4 * KIB), rgba(4 * KIB)], (faster(5, CPU),)) | {rgba(MIB): ()},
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
