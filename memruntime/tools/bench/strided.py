"""Rows for copies where one end is a crop, a channel, reversed or transposed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from memruntime.layout.scopes import GLOBAL
from memruntime.tools.bench.loads import KIB, MIB, RGB_4K, Load, rgba, square, vector
from memruntime.tools.bench.peers import Peer
from memruntime.tools.bench.plain import Plain, PlainBuffer, cl
from memruntime.tools.bench.rows import Contest, Row, Way, family
from memruntime.tools.bench.targets import CPU, DISCRETE_GPU, faster, within
from memruntime.tools.bench.workbench import Workbench
from memruntime.transfer.copying import copy

_TILE = 16  # as in the transpose kernel

View = Callable[[Any], Any]  # works on any library's array
Job = Callable[[], object]


def _middle(array: Any) -> Any:
    height, width = array.shape[:2]
    return array[height // 4 : height // 4 + height // 2, width // 4 : width // 4 + width // 2]


def _middle_of(load: Load) -> tuple[tuple[int, int], tuple[int, int], tuple[int]]:
    """The origin, region and pitch of `_middle`: in pixels for an image, and bytes for a buffer."""
    height, width = load.shape[:2]
    unit = 1 if load.is_texture else load.nbytes // (height * width)
    return (width // 4 * unit, height // 4), (width // 2 * unit, height // 2), (width * unit,)


def _plain_crop(plain: Plain, to: Any, source: PlainBuffer) -> Job:
    (origin, region, pitch), queue, of = _middle_of(source.load), plain.queue, source.memory
    where: dict[str, Any]
    if source.load.is_texture:
        where = {"origin": origin} | ({} if isinstance(to, np.ndarray) else {"offset": 0})
    elif isinstance(to, np.ndarray):
        where = {"buffer_origin": origin, "host_origin": (0, 0), "buffer_pitches": pitch}
    else:
        where = {"src_origin": origin, "dst_origin": (0, 0), "src_pitches": pitch}
    return lambda: cl.enqueue_copy(queue, to, of, region=region, **where)


def _plain_gather(plain: Plain, to: Any, of: Any, count: int, start: int, step: int) -> Job:
    kernel, queue = plain.kernel("gather", np.int32, np.int32), plain.queue
    return lambda: kernel(queue, (count,), None, of, to, start, step)


def _plain_channel(plain: Plain, to: Any, source: PlainBuffer) -> Job:
    (height, width, channels), queue, of = source.load.shape, plain.queue, source.memory
    if not source.load.is_texture:
        return _plain_gather(plain, to, of, height * width, 0, channels)
    kernel = plain.kernel("first_channel")
    return lambda: kernel(queue, (width, height), None, of, to)


def _plain_reverse(plain: Plain, to: Any, source: PlainBuffer) -> Job:
    (count,) = source.load.shape
    return _plain_gather(plain, to, source.memory, count, count - 1, -1)


def _plain_transpose(plain: Plain, to: Any, source: PlainBuffer) -> Job:
    (height, width), queue, of = source.load.shape, plain.queue, source.memory
    kernel = plain.kernel("transpose", np.int32, np.int32)
    size = -(-width // _TILE) * _TILE, -(-height // _TILE) * _TILE
    return lambda: kernel(queue, size, (_TILE, _TILE), of, to, height, width)


@dataclass(frozen=True)
class DeviceCopy:
    """From a view to a dense buffer."""

    view: View
    plain: Callable[[Plain, Any, PlainBuffer], Job]
    has_peers: bool = True

    def __call__(self, bench: Workbench, load: Load) -> Contest:
        host = bench.data(load)
        expected = self.view(host)
        dense = Load("", expected.shape, load.dtype, GLOBAL)
        source, destination = self.view(bench.holding(load, host)), bench.empty(dense)
        memory = bench.plain.empty(dense)
        plain_job = self.plain(bench.plain, memory.memory, bench.plain.holding(load, host))

        def peer_way(peer: Peer) -> Way:
            return peer.assignment(peer.blank(dense), self.view(peer.upload(host)))

        return Contest(
            expected,
            Way.into(destination, lambda: copy(destination, source)),
            Way.into(memory, plain_job),
            bench.copy_limit(dense.nbytes),
            peer_way if self.has_peers and not load.is_texture else None,
            dense.nbytes,
        )


def shift(bench: Workbench, load: Load) -> Contest:
    """An overlapping copy, which pyopencl must take through a second buffer."""
    host, tensor, memory = bench.data(load), bench.empty(load), bench.plain.empty(load)
    queue, step, nbytes = bench.queue, host.itemsize, load.nbytes - host.itemsize
    later, earlier = tensor[1:], tensor[:-1]

    def plain() -> None:
        between = bench.plain.pool.allocate(nbytes)
        cl.enqueue_copy(queue, between, memory.memory, byte_count=nbytes)
        cl.enqueue_copy(queue, memory.memory, between, byte_count=nbytes, dst_offset=step)

    return Contest(
        np.concatenate([host[:1], host[:-1]]),
        Way.into(tensor, lambda: copy(later, earlier), reset=lambda: tensor.copy_from(host)),
        Way.into(memory, plain, reset=lambda: memory.write(host)),
        bench.copy_limit(nbytes),
        moved_bytes=nbytes,
    )


def upload_view(view: View, bench: Workbench, load: Load) -> Contest:
    whole = bench.data(load)
    host = view(whole)
    dense = load.with_shape(host.shape)
    tensor, memory = bench.empty(dense), bench.plain.empty(dense)

    def rearrange() -> None:  # padding for an image rearranges too
        memory.write(host if load.is_texture else np.ascontiguousarray(host, load.dtype))

    def rectangle() -> None:
        origin, region, pitch = _middle_of(load)
        where = {"buffer_origin": (0, 0), "host_origin": origin, "host_pitches": pitch}
        cl.enqueue_copy(bench.queue, memory.memory, whole, region=region, **where)

    return Contest(
        lambda: np.asarray(host, load.dtype),
        Way(lambda: tensor.copy_from(host)),
        Way.into(memory, rectangle if view is _middle else rearrange),
        bench.link_limit(dense.nbytes, upward=True),
        moved_bytes=dense.nbytes,
    )


def download_crop(bench: Workbench, load: Load) -> Contest:
    host = bench.data(load)
    expected, source = _middle(host), _middle(bench.holding(load, host))
    out, plain_out = (np.zeros(expected.shape, load.dtype) for _ in range(2))
    return Contest(
        expected,
        Way.into(out, lambda: copy(out, source)),
        Way.into(plain_out, _plain_crop(bench.plain, plain_out, bench.plain.holding(load, host))),
        bench.link_limit(out.nbytes, upward=False),
        moved_bytes=out.nbytes,
    )


def _transposed(array: Any) -> Any:
    return array.T


def _upload_row(name: str, view: View, load: Load, *targets: Any) -> Row:
    return Row(f"upload/{name}/{load.name}", functools.partial(upload_view, view), load, targets)


_MATRIX = Load("32MiB", (2048, 4096))
_CROPPED: dict[Load, Any] = {square(64 * MIB): (), rgba(64 * MIB): ()}
_NEAR_A_COPY = (within(1 / 0.7, on=DISCRETE_GPU),)

ROWS = [
    *family("strided/crop", DeviceCopy(_middle, _plain_crop), {square(4 * KIB): (), **_CROPPED}),
    *family(
        "strided/channel",
        DeviceCopy(lambda array: array[..., 0], _plain_channel),
        {rgba(64 * MIB).in_scope(GLOBAL): (), rgba(64 * MIB): ()},
    ),
    *family(
        "strided/reversed",
        DeviceCopy(lambda array: array[::-1], _plain_reverse, has_peers=False),
        {vector(32 * MIB): ()},
    ),
    *family(
        "strided/transpose",
        DeviceCopy(_transposed, _plain_transpose),
        {Load("1003x517", (517, 1003)): (), _MATRIX: _NEAR_A_COPY},
    ),
    *family("strided/overlap", shift, {vector(32 * MIB): ()}),
    _upload_row("transposed", _transposed, _MATRIX, faster(7, CPU), faster(15, DISCRETE_GPU)),
    _upload_row("crop", _middle, square(64 * MIB)),
    _upload_row("bgr", lambda array: array[..., ::-1], RGB_4K),
    _upload_row("big-endian", lambda array: array.view(">f4"), vector(16 * MIB)),
    *family("download/crop", download_crop, _CROPPED),
]
