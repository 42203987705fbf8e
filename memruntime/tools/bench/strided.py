"""Rows for copies where one end is a crop, a channel or transposed."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from memruntime.layout.scopes import GLOBAL
from memruntime.tools.bench.loads import KIB, MIB, Load, rgba, square, vector
from memruntime.tools.bench.peers import Peer
from memruntime.tools.bench.plain import COPY, KERNEL, Job, Plain, PlainBuffer, cl
from memruntime.tools.bench.rows import Contest, Row, Way, family, ways_into
from memruntime.tools.bench.targets import share_of_limit
from memruntime.tools.bench.workbench import Workbench
from memruntime.transfer.copying import copy

_TILE = 16  # as in the transpose kernel

View = Callable[[Any], Any]  # works on any library's array
Jobs = dict[str, Job]


def _middle(array: Any) -> Any:
    height, width = array.shape[:2]
    return array[height // 4 : height // 4 + height // 2, width // 4 : width // 4 + width // 2]


def _middle_of(load: Load) -> tuple[tuple[int, int], tuple[int, int], tuple[int]]:
    """The origin, region and pitch of `_middle` in a matrix of floats, with widths in bytes."""
    height, width = load.shape
    return (width // 4 * 4, height // 4), (width // 2 * 4, height // 2), (width * 4,)


def _plain_crop(plain: Plain, to: Any, source: PlainBuffer) -> Jobs:
    (origin, region, pitch), queue, of = _middle_of(source.load), plain.queue, source.memory
    if isinstance(to, np.ndarray):
        where = {"buffer_origin": origin, "host_origin": (0, 0), "buffer_pitches": pitch}
        return {COPY: lambda: cl.enqueue_copy(queue, to, of, region=region, **where)}
    where = {"src_origin": origin, "dst_origin": (0, 0), "src_pitches": pitch}
    kernel, (height, width) = plain.kernel("crop", np.int32, np.int32), source.load.shape
    size, start = (width // 2, height // 2), height // 4 * width + width // 4
    return {
        COPY: lambda: cl.enqueue_copy(queue, to, of, region=region, **where),
        KERNEL: lambda: kernel(queue, size, None, of, to, start, width),
    }


def _plain_gather(plain: Plain, to: Any, of: Any, count: int, start: int, step: int) -> Jobs:
    kernel, queue = plain.kernel("gather", np.int32, np.int32), plain.queue
    return {KERNEL: lambda: kernel(queue, (count,), None, of, to, start, step)}


def _plain_channel(plain: Plain, to: Any, source: PlainBuffer) -> Jobs:
    (height, width, channels), queue, of = source.load.shape, plain.queue, source.memory
    if not source.load.is_texture:
        return _plain_gather(plain, to, of, height * width, 0, channels)
    kernel = plain.kernel("first_channel")
    return {KERNEL: lambda: kernel(queue, (width, height), None, of, to)}


def _plain_transpose(plain: Plain, to: Any, source: PlainBuffer) -> Jobs:
    (height, width), queue, of = source.load.shape, plain.queue, source.memory
    kernel = plain.kernel("transpose", np.int32, np.int32)
    size = -(-width // _TILE) * _TILE, -(-height // _TILE) * _TILE
    return {KERNEL: lambda: kernel(queue, size, (_TILE, _TILE), of, to, height, width)}


@dataclass(frozen=True)
class DeviceCopy:
    """From a view to a dense buffer."""

    view: View
    plain: Callable[[Plain, Any, PlainBuffer], Jobs]

    def __call__(self, bench: Workbench, load: Load) -> Contest:
        host = bench.data(load)
        expected = self.view(host)
        dense = Load("", expected.shape, load.dtype, GLOBAL)
        source, destination = self.view(bench.holding(load, host)), bench.empty(dense)
        memory = bench.plain.empty(dense)
        jobs = self.plain(bench.plain, memory.memory, bench.plain.holding(load, host))

        def peer_way(peer: Peer) -> Way:
            return peer.assignment(peer.blank(dense), self.view(peer.upload(host)))

        return Contest(
            expected,
            Way.into(destination, lambda: copy(destination, source)),
            ways_into(memory, jobs),
            bench.copy_limit(dense.nbytes),
            None if load.is_texture else peer_way,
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
        {COPY: Way.into(memory, plain, reset=lambda: memory.write(host))},
        bench.copy_limit(nbytes),
        moved_bytes=nbytes,
    )


def upload_view(view: View, bench: Workbench, load: Load) -> Contest:
    whole = bench.data(load)
    host = view(whole)
    dense = load.with_shape(host.shape)
    tensor, memory = bench.empty(dense), bench.plain.empty(dense)

    def rectangle() -> None:
        origin, region, pitch = _middle_of(load)
        where = {"buffer_origin": (0, 0), "host_origin": origin, "host_pitches": pitch}
        cl.enqueue_copy(bench.queue, memory.memory, whole, region=region, **where)

    jobs: Jobs = {COPY: rectangle}
    if view is _transposed:
        as_it_lies = bench.plain.empty(load)
        transpose = _plain_transpose(bench.plain, memory.memory, as_it_lies)[KERNEL]
        jobs = {KERNEL: lambda: (as_it_lies.write(whole), transpose())}
    return Contest(
        host,
        Way(lambda: tensor.copy_from(host)),
        ways_into(memory, jobs),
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
        ways_into(plain_out, _plain_crop(bench.plain, plain_out, bench.plain.holding(load, host))),
        bench.link_limit(out.nbytes, upward=False),
        moved_bytes=out.nbytes,
    )


def _transposed(array: Any) -> Any:
    return array.T


def _upload_row(name: str, view: View, load: Load) -> Row:
    return Row(f"upload/{name}/{load.name}", functools.partial(upload_view, view), load)


_MATRIX = Load("32MiB", (2048, 4096))
_CROPPED: dict[Load, Any] = {square(64 * MIB): ()}
_NEAR_A_COPY = (share_of_limit(70),)

ROWS = [
    *family("strided/crop", DeviceCopy(_middle, _plain_crop), {square(4 * KIB): (), **_CROPPED}),
    *family(
        "strided/channel",
        DeviceCopy(lambda array: array[..., 0], _plain_channel),
        {rgba(64 * MIB).in_scope(GLOBAL): (), rgba(64 * MIB): ()},
    ),
    *family(
        "strided/transpose",
        DeviceCopy(_transposed, _plain_transpose),
        {Load("1003x517", (517, 1003)): (), _MATRIX: _NEAR_A_COPY},
    ),
    *family("strided/overlap", shift, {vector(32 * MIB): ()}),
    _upload_row("transposed", _transposed, _MATRIX),
    _upload_row("crop", _middle, square(64 * MIB)),
    *family("download/crop", download_crop, _CROPPED),
]
