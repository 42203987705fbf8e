"""Rows for getting memory and giving it back."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from memruntime.layout.dtypes import Array
from memruntime.tensor import Storage, Tensor
from memruntime.tools.bench.loads import KIB, MIB, RGB_4K, TEXTURE, Load, rgba, vector
from memruntime.tools.bench.peers import CUPY, Peer
from memruntime.tools.bench.plain import cl, image_format
from memruntime.tools.bench.rows import Contest, Row, Way, family
from memruntime.tools.bench.targets import DISCRETE_GPU, FLAT, PYOPENCL, faster, within
from memruntime.tools.bench.workbench import Workbench, unseen_shapes

_PROOF = Load("", (16,))  # what is written to new memory, to show that it is usable
_FEW_BLOCKS = 10
_CHURN_STEPS = 50_021


def _stored(storage: Storage, proof: Array) -> Tensor:
    return storage.view(proof.shape, proof.dtype).copy_from(proof)


def _proving(run: Callable[[], Tensor], proof: Array) -> Way:
    return Way(run, lambda tensor: _stored(tensor.storage, proof))


def block(bench: Workbench, load: Load) -> Contest:
    alloc, allocate, nbytes = (
        bench.manager.allocator().alloc,
        bench.plain.pool.allocate,
        load.nbytes,
    )
    proof = bench.data(_PROOF)
    return Contest(
        proof,
        Way(lambda: alloc(nbytes), lambda storage: _stored(storage, proof)),
        Way(lambda: allocate(nbytes), None),
    )


def naive_block(bench: Workbench, load: Load) -> Contest:
    alloc, nbytes, proof = bench.manager.allocator("naive").alloc, load.nbytes, bench.data(_PROOF)
    allocate = cl.tools.ImmediateAllocator(bench.queue)
    return Contest(
        proof,
        Way(lambda: alloc(nbytes), lambda storage: _stored(storage, proof)),
        Way(lambda: allocate(nbytes), None),
    )


def drop_in(bench: Workbench, load: Load) -> Contest:
    """pyopencl's own arrays, on our allocator and on its pool."""
    host, queue, empty = bench.data(load), bench.queue, cl.array.empty

    def filled(array: Any) -> Any:
        array.set(host)
        return array

    def way(allocator: Any) -> Way:
        return Way(lambda: empty(queue, host.shape, host.dtype, allocator=allocator), filled)

    return Contest(host, way(bench.manager.allocator()), way(bench.plain.pool))


def _plain_empty(bench: Workbench, load: Load) -> Callable[[Any], Any]:
    queue, pool, dtype, context = bench.queue, bench.plain.pool, load.dtype, bench.plain.context
    if not load.is_texture:
        return lambda shape: cl.array.empty(queue, shape, dtype, allocator=pool)
    format, flags = image_format(True, dtype), cl.mem_flags.READ_WRITE
    return lambda shape: cl.create_image(context, flags, format, shape[1::-1])


def empty(bench: Workbench, load: Load) -> Contest:
    make, plain_make, proof = bench.manager.empty, _plain_empty(bench, load), bench.data(_PROOF)
    shape, dtype, scope = load.shape, load.dtype, load.scope

    def peer_way(peer: Peer) -> Way:
        peer_make, peer_dtype = peer.empty, peer.dtype(dtype)
        return Way(lambda: peer_make(shape, dtype=peer_dtype), None)

    return Contest(
        proof,
        _proving(lambda: make(shape, dtype, scope), proof),
        Way(lambda: plain_make(shape), None),
        peer=None if load.is_texture else peer_way,
    )


def empty_unseen(bench: Workbench, load: Load) -> Contest:
    make, plain_make, proof = bench.manager.empty, _plain_empty(bench, load), bench.data(_PROOF)
    next_shape, dtype, scope = unseen_shapes(load.shape).next, load.dtype, load.scope
    return Contest(
        proof,
        _proving(lambda: make(next_shape(), dtype, scope), proof),
        Way(lambda: plain_make(next_shape()), None),
        batch=64,
    )


def _churn(allocate: Callable[[int], Any], count: int) -> Callable[[], list[Any]]:
    """Each call replaces a random one of `count` live blocks by one of 64 B to 16 KiB."""
    random = np.random.default_rng(0)
    sizes = (64 * 2 ** random.uniform(0, 8, count + _CHURN_STEPS)).astype(int).tolist()
    live = [allocate(size) for size in sizes[:count]]
    slots = random.integers(count, size=_CHURN_STEPS).tolist()
    steps = itertools.cycle(zip(slots, sizes[count:], strict=True))

    def replace_one() -> list[Any]:
        slot, size = next(steps)
        live[slot] = allocate(size)
        return live

    return replace_one


def among_live_blocks(bench: Workbench, load: Load) -> Contest:
    count, proofs = load.shape[0], bench.data(_PROOF.with_shape((_FEW_BLOCKS, *_PROOF.shape)))
    # Deferred, since only the warm pool is timed and a GPU is slow to back so many buffers.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Memory pools expect non-deferred")
        pool = cl.tools.MemoryPool(cl.tools.DeferredAllocator(bench.plain.context))

    def read(live: list[Storage]) -> Array:
        views = list(map(_stored, live, proofs))
        return np.stack([view.numpy() for view in views])

    return Contest(
        proofs,
        Way(_churn(bench.manager.allocator().alloc, count), read),
        Way(_churn(pool.allocate, count), None),
        Way(_churn(bench.second_manager().allocator().alloc, _FEW_BLOCKS), None),
    )


_BARE = (within(3, PYOPENCL),)
_EMPTY = (faster(10), faster(2, DISCRETE_GPU, CUPY))

ROWS = [
    *(
        Row(f"alloc/block/{load.label}", block, load, _BARE)
        for load in map(vector, (64, MIB, 256 * MIB))
    ),
    Row("alloc/naive/1MiB", naive_block, vector(MIB)),
    Row("alloc/pyopencl-array/4KiB", drop_in, vector(4 * KIB)),
    *family(
        "empty",
        empty,
        {vector(4 * KIB): _EMPTY, vector(64 * MIB): _EMPTY, rgba(4 * KIB): (), RGB_4K: ()},
    ),
    *family(
        "empty",
        empty_unseen,
        {
            Load("new-shapes", (64, 64, 64)): (),
            Load("new-shapes", (256, 256, 4), scope=TEXTURE): (),
        },
    ),
    *(
        Row(f"live/alloc/{count}", among_live_blocks, Load("", (count, 64), "uint8"), (FLAT,))
        for count in (_FEW_BLOCKS, 1000, 100_000)
    ),
]
