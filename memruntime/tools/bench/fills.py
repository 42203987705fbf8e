"""Rows for setting memory to one value."""

import numpy as np

from memruntime.layout.dtypes import Array
from memruntime.layout.scopes import GLOBAL
from memruntime.tools.bench.loads import KIB, MIB, Load, rgba, vector
from memruntime.tools.bench.peers import Peer
from memruntime.tools.bench.plain import KERNEL, Job
from memruntime.tools.bench.rows import Contest, Way, family, ways_into
from memruntime.tools.bench.workbench import Workbench

_VALUE = 7
_FILL = "enqueue_fill"


def _constant(load: Load, value: int) -> Array:
    return np.broadcast_to(np.array(value, load.dtype), load.shape)


def fill(bench: Workbench, load: Load) -> Contest:
    tensor, memory, queue = bench.empty(load), bench.plain.empty(load), bench.queue
    jobs: dict[str, Job] = {_FILL: lambda: memory.fill(_VALUE)}
    if load.is_texture:
        kernel = bench.plain.kernel("fill_image", np.float32)
        jobs[KERNEL] = lambda: kernel(queue, tensor.extent, None, memory.memory, _VALUE)
    else:
        kernel = bench.plain.kernel("scatter_value", np.float32, np.int32)
        jobs[KERNEL] = lambda: kernel(queue, load.shape, None, memory.memory, _VALUE, 1)
    return Contest(
        _constant(load, _VALUE),
        Way(lambda: tensor.fill(_VALUE)),
        ways_into(memory, jobs),
        bench.copy_limit(load.nbytes),
        None if load.is_texture else lambda peer: peer.assignment(peer.blank(load), _VALUE),
        load.nbytes,
    )


def fill_channel(bench: Workbench, load: Load) -> Contest:
    host, (height, width, channels), queue = bench.data(load), load.shape, bench.queue
    tensor, memory = bench.holding(load, host), bench.plain.holding(load, host)
    channel, kernel = tensor[..., 0], bench.plain.kernel("scatter_value", np.float32, np.int32)
    expected = host.copy()
    expected[..., 0] = _VALUE

    def plain() -> None:
        kernel(queue, (height * width,), None, memory.memory, _VALUE, channels)

    return Contest(
        expected,
        Way.into(tensor, lambda: channel.fill(_VALUE)),
        {KERNEL: Way.into(memory, plain)},
        bench.copy_limit(channel.nbytes),
        moved_bytes=channel.nbytes,
    )


def zeros(bench: Workbench, load: Load) -> Contest:
    bench.holding(load, bench.data(load))  # dropped at once, so that the pool's memory is not zero
    make, plain, shape, dtype = bench.manager.zeros, bench.plain, load.shape, load.dtype

    def peer_way(peer: Peer) -> Way:
        peer_dtype = peer.dtype(dtype)
        return Way(lambda: peer.zeros(shape, dtype=peer_dtype))

    return Contest(
        _constant(load, 0),
        Way(lambda: make(shape, dtype, load.scope)),
        {_FILL: Way(lambda: plain.empty(load).fill(0))},
        peer=None if load.is_texture else peer_way,
        moved_bytes=load.nbytes,
    )


ROWS = [
    *family(
        "fill",
        fill,
        dict.fromkeys([vector(4 * KIB), vector(256 * MIB), rgba(64 * MIB)], ()),
    ),
    *family("fill/channel", fill_channel, {rgba(64 * MIB).in_scope(GLOBAL): ()}),
    *family("zeros", zeros, dict.fromkeys([vector(4 * KIB), rgba(MIB)], ())),
]
