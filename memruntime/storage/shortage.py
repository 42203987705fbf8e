"""What happens when memory runs out, on the device or on the host."""

import contextlib
import gc
from collections.abc import Callable
from math import prod

import numpy as np

from memruntime.allocators.blocks import Block
from memruntime.allocators.stats import format_bytes
from memruntime.errors import OutOfMemoryError
from memruntime.layout.dtypes import Array, DType
from memruntime.locking import if_free, locked
from memruntime.storage.replicas import follow_queues
from memruntime.storage.runtime import Runtime, runtimes

_HOLDERS_SHOWN = 5


def rescue(runtime: Runtime, retry: Callable[[], Block], nbytes: int) -> Block:
    """Free memory by ever costlier means, and retry after each. Raises with the numbers."""
    cause, limit = "", runtime.budget.limit
    steps = [_drop_caches, _drop_arenas, _collect_garbage, _drop_others_caches]
    if runtime.spill is not None and nbytes <= (nbytes if limit is None else limit):
        steps = [_spill, *steps, _spill]
    for step in steps:
        again = True
        while again:
            try:
                again = step(runtime, nbytes)
            except OutOfMemoryError as error:
                cause, again = _full_host(runtime, error), False
            try:
                return retry()
            except OutOfMemoryError as error:
                cause = cause if "spill" in cause else str(error)
    raise OutOfMemoryError(_explain(runtime, nbytes, cause))


def prune_mirrors(runtime: Runtime) -> None:
    def prune() -> None:
        for replicas in list(runtime.mirrored):
            if not (replicas.mapped or replicas.dead or replicas in runtime.in_use):
                count = len(runtime.in_use)
                try:
                    runtime.in_use.append(replicas)  # a sync that runs out must not come back here
                    replicas.prune()
                finally:
                    del runtime.in_use[count:]

    runtime.unrecorded(prune)


def recover_lost(runtime: Runtime) -> None:
    """Take back the blocks that an interrupt has left with no owner."""
    lent = runtime.on_other_queues
    for key, queues in [(key, each[2]) for key, each in lent.copy().items() if not each[0]()]:
        follow_queues(runtime.device, queues)
        lent.pop(key, None)
    for heap in list(runtime.heaps.values()):
        heap.pool.recover_lost()
    for host in runtime.host_pools():
        host.recover_lost()


def host_array(runtime: Runtime, shape: tuple[int, ...], dtype: DType, pooled: bool) -> Array:
    """A new array, from the pool if that has room. If the host has none, our idle memory goes."""
    if pooled and (nbytes := prod(shape) * dtype.itemsize):
        with contextlib.suppress(OutOfMemoryError):
            return runtime.host.take(nbytes, shape, dtype)
    try:
        return np.empty(shape, dtype)
    except MemoryError:
        pass
    if not runtime.device.refusal:
        locked(runtime.lock, _drop_caches, runtime, 0)
    _drop_others_caches(runtime, 0)
    return np.empty(shape, dtype)


def _spill(runtime: Runtime, nbytes: int) -> bool:
    """True while there is more that could go."""

    def evict() -> bool:
        assert runtime.spill is not None
        freed = 0
        while freed < nbytes:
            size = runtime.spill.evict_one(runtime.in_use)
            if size is None:
                return False
            freed += size
        return True

    if runtime.yielders and runtime.drop_arenas():  # an idle one holds nothing worth saving
        return True
    # Inside a finaliser, the interrupted command may have operands that are not yet known.
    return not runtime.depth and runtime.unrecorded(evict)


def _full_host(runtime: Runtime, error: OutOfMemoryError) -> str:
    cap = format_bytes(runtime.spill.pool.cap or 0) if runtime.spill else ""
    return f"nothing more can spill to the host, where spill= allows {cap} ({error})"


def _drop_caches(runtime: Runtime, nbytes: int, wait: bool = True) -> bool:
    if not runtime.depth:
        runtime.settle_transfers(wait)
    for heap in list(runtime.heaps.values()):
        heap.settle()
        heap.pool.trim(compact=False)
    if runtime.spill is not None and not nbytes:
        runtime.spill.drop_spare_copies(runtime.in_use)
    for host in runtime.host_pools():
        host.trim()
    if wait:  # a driver frees memory only after the commands that use it
        runtime.unrecorded(runtime.drain)
    else:
        runtime.device.memory.releases.wait_if_idle()
        runtime.device.memory.sub_buffers.collect()
    return False


def _drop_arenas(runtime: Runtime, nbytes: int) -> bool:
    runtime.drop_arenas()
    return False


def _drop_others_caches(runtime: Runtime, nbytes: int) -> bool:
    """Unless the limit is what is short. Neither their locks nor their queues are waited for."""
    for each in runtimes() if runtime.budget.allows(nbytes) else ():
        if each is not runtime and not each.device.refusal:
            if_free(each.lock, _drop_caches, each, 0, False)
    return False


def _collect_garbage(runtime: Runtime, nbytes: int) -> bool:
    gc.collect()
    recover_lost(runtime)
    prune_mirrors(runtime)
    return _drop_caches(runtime, nbytes)


def _explain(runtime: Runtime, nbytes: int, cause: str) -> str:
    held = [
        (block, heap.label(block))
        for heap in list(runtime.heaps.values())
        for block in heap.pool.contents()[1]
    ]
    held.sort(key=lambda each: -each[0].length)
    largest = ", ".join(f"{format_bytes(b.length)}{label}" for b, label in held[:_HOLDERS_SHOWN])
    live, own, fixed = (
        format_bytes(sum(block.length for block, _ in held if counts(block)))
        for counts in (lambda b: True, lambda b: not b.charged, lambda b: b.is_fixed)
    )
    limit = runtime.budget.limit
    bound = runtime.device.cl.global_mem_size if limit is None else limit
    remedies = ", raise limit=" * (limit is not None)
    remedies += ", raise spill=" if runtime.spill else ", pass spill=True"
    return (
        f"cannot allocate {nbytes} bytes ({format_bytes(nbytes)}): {cause}. "
        f"{live} is live in {len(held)} block{'s' * (len(held) != 1)}, of which {fixed} is "
        f"fixed in place and {own} is the library's own scratch and mirrors. "
        f"{format_bytes(runtime.budget.reserved)} is reserved, of "
        f"{'a device' if limit is None else 'a limit'} of {format_bytes(bound)}. "
        f"Largest holders: {largest or 'none'}. Release tensors{remedies} or work in smaller pieces"
    )
