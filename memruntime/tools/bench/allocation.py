"""Rows for getting memory and giving it back."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from memruntime.layout.dtypes import Array
from memruntime.tensor import Storage, Tensor
from memruntime.tools.bench.loads import KIB, MIB, TEXTURE, Load, rgba, vector
from memruntime.tools.bench.peers import CUPY, Peer
from memruntime.tools.bench.plain import cl, image_format
from memruntime.tools.bench.rows import Contest, Row, Way, family
from memruntime.tools.bench.targets import DISCRETE_GPU, FLAT, PYOPENCL, at_most, faster, within
from memruntime.tools.bench.workbench import Workbench, unseen_shapes

_PROOF = Load("", (16,))  # what is written to new memory, to show that it is usable
_POOL = "MemoryPool"
_FEW_BLOCKS = 10
_CHURN_STEPS = 50_021


def _stored(storage: Storage, proof: Array) -> Tensor:
    return storage.view(proof.shape, proof.dtype).copy_from(proof)


def _proving(run: Callable[[], Tensor], proof: Array) -> Way:
    return Way(run, lambda tensor: _stored(tensor.storage, proof))


def block(kind: str, bench: Workbench, load: Load) -> Contest:
    alloc, nbytes, proof = bench.manager.allocator(kind).alloc, load.nbytes, bench.data(_PROOF)
    name, allocate = _POOL, bench.plain.pool.allocate
    if kind == "naive":
        name, allocate = "ImmediateAllocator", cl.tools.ImmediateAllocator(bench.queue)
    return Contest(
        proof,
        Way(lambda: alloc(nbytes), lambda storage: _stored(storage, proof)),
        {name: Way(lambda: allocate(nbytes), None)},
    )


def drop_in(bench: Workbench, load: Load) -> Contest:
    """pyopencl's own arrays, on our allocator and on its pool."""
    host, queue, empty = bench.data(load), bench.queue, cl.array.empty

    def filled(array: Any) -> Any:
        array.set(host)
        return array

    def way(allocator: Any) -> Way:
        return Way(lambda: empty(queue, host.shape, host.dtype, allocator=allocator), filled)

    return Contest(host, way(bench.manager.allocator()), {_POOL: way(bench.plain.pool)})


def _plain_empty(bench: Workbench, load: Load) -> Callable[[Any], Any]:
    queue, pool, dtype, context = bench.queue, bench.plain.pool, load.dtype, bench.plain.context
    if not load.is_texture:
        return lambda shape: cl.array.empty(queue, shape, dtype, allocator=pool)
    format, flags = image_format(True, dtype), cl.mem_flags.READ_WRITE
    return lambda shape: cl.create_image(context, flags, format, shape[1::-1])


def _plain_name(load: Load) -> str:
    return "create_image" if load.is_texture else "array.empty"


def empty(bench: Workbench, load: Load) -> Contest:
    make, plain_make, proof = bench.manager.empty, _plain_empty(bench, load), bench.data(_PROOF)
    shape, dtype, scope = load.shape, load.dtype, load.scope

    def peer_way(peer: Peer) -> Way:
        peer_make, peer_dtype = peer.empty, peer.dtype(dtype)
        return Way(lambda: peer_make(shape, dtype=peer_dtype), None)

    return Contest(
        proof,
        _proving(lambda: make(shape, dtype, scope), proof),
        {_plain_name(load): Way(lambda: plain_make(shape), None)},
        peer=None if load.is_texture else peer_way,
    )


def empty_unseen(bench: Workbench, load: Load) -> Contest:
    make, plain_make, proof = bench.manager.empty, _plain_empty(bench, load), bench.data(_PROOF)
    next_shape, dtype, scope = unseen_shapes(load.shape).next, load.dtype, load.scope
    return Contest(
        proof,
        _proving(lambda: make(next_shape(), dtype, scope), proof),
        {_plain_name(load): Way(lambda: plain_make(next_shape()), None)},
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
    pool = (
        bench.plain.deferred_pool()
    )  # only the warm pool is timed, and a GPU is slow to back so many

    def read(live: list[Storage]) -> Array:
        views = list(map(_stored, live, proofs, strict=False))
        return np.stack([view.numpy() for view in views])

    return Contest(
        proofs,
        Way(_churn(bench.manager.allocator().alloc, count), read),
        {_POOL: Way(_churn(pool.allocate, count), None)},
        Way(_churn(bench.second_manager().allocator().alloc, _FEW_BLOCKS), None),
    )


_EMPTY = (faster(10), faster(2, DISCRETE_GPU, CUPY))

ROWS = [
    Row(
        "alloc/block/1MiB", functools.partial(block, "pooled"), vector(MIB), (within(3, PYOPENCL),)
    ),
    Row("alloc/naive/1MiB", functools.partial(block, "naive"), vector(MIB)),
    Row("alloc/pyopencl-array/4KiB", drop_in, vector(4 * KIB)),
    *family(
        "empty",
        empty,
        {vector(4 * KIB): _EMPTY, vector(64 * MIB): _EMPTY, rgba(4 * KIB): ()},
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
        Row(
            f"alloc/changing/{count}-live", among_live_blocks, Load("", (count, 64), "uint8"), goals
        )
        for count, goals in ((1000, (at_most(0.004),)), (100_000, (FLAT,)))
    ),
]
