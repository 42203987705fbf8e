"""Ways out to the driver's objects. Each keeps its memory alive, and its Storage in step with it."""

from __future__ import annotations  # some name what is imported late

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pyopencl as cl

from memruntime.allocators.blocks import FIXED, WHOLE, Request
from memruntime.device import driver
from memruntime.device.device import join_queues, own_reference
from memruntime.errors import ArgumentError, ExportError
from memruntime.interop import array_queues, hooks
from memruntime.interop.exposure import StandIn, expose
from memruntime.interop.leases import Lease, release_unmapped, still_mapped
from memruntime.layout.dtypes import BYTE
from memruntime.layout.layout import Layout, layout_of
from memruntime.layout.scopes import GLOBAL
from memruntime.locking import locked
from memruntime.storage.commands import AS_IMAGE, READ
from memruntime.storage.heap import Heap
from memruntime.storage.replicas import Replicas
from memruntime.storage.shortage import host_array
from memruntime.storage.spill import host_block
from memruntime.storage.storage import Bytes, View
from memruntime.transfer.bounds import image_in_place

if TYPE_CHECKING:
    import pyopencl.array


def new_buffer(heap: Heap, nbytes: int) -> Any:
    """For pyopencl's `allocator=`. Where sub-buffers have faults, the caller must get none."""
    array_queues.watch()
    if still_mapped:
        release_unmapped()
    runtime, key = heap.runtime, _request(nbytes, heap.device.memory.sub_buffers.may_be_lent)
    if runtime.recorders or runtime.stranded or heap.device.refusal:
        runtime.perform(bool)  # which refuses, or makes ready
    block: Any = heap.take(key)
    lease = Lease(Bytes(heap, nbytes, block), block)
    runtime.drained, block.slab.after = False, None
    try:
        if key.placement is WHOLE:
            return lease.wrap(block.slab.buffer)
        return lease.wrap(locked(runtime.lock, block.slab.lend, block, 0, nbytes, lease))
    except cl.Error as error:
        raise driver.translate(error) from error


@functools.lru_cache(maxsize=1024)
def _request(nbytes: int, as_part: bool) -> Request:
    hooks.hook_buffers()
    return Request(nbytes, nbytes, None, FIXED if as_part else WHOLE)


def other_queue(heap: Heap, queue: Any) -> cl.CommandQueue | None:
    """`queue` if it is another queue of the context, and None if it is the manager's."""
    device = heap.device
    if queue is None or (isinstance(queue, cl.CommandQueue) and queue == device.queue):
        return None
    if not isinstance(queue, cl.CommandQueue) or queue.context != device.context:
        raise ArgumentError("the queue must be a cl.CommandQueue on manager.context")
    return own_reference(queue)


def every_byte(view: View) -> View:
    return View(view.storage, layout_of(view.storage.nbytes, BYTE))


def lease_of(replicas: Replicas, block: Any, start: int = 0) -> Lease:
    return Lease(Bytes(replicas.home, replicas.nbytes, None, replicas), block, start)


@contextlib.contextmanager
def raw_handle(view: View, queue: cl.CommandQueue | None) -> Iterator[Any]:
    heap, layout = view.storage.allocator, view.layout
    runtime, other = heap.runtime, other_queue(heap, queue)
    view.storage.check_usable()
    if not layout.size:
        raise ExportError("an empty tensor has no buffer or image; check .size first")
    if layout.scope != GLOBAL:
        heap.device.images.of(layout.form)
    stand_ins: list[StandIn] = []
    leases: list[Lease] = []

    def begin(replicas: Replicas) -> Any:
        handle = _exported(replicas, layout, leases)
        if handle is None:
            dense = _stand_in_for(heap, layout)
            own = View(Bytes(heap, replicas.nbytes, None, replicas), layout)
            stand_ins.append(StandIn(replicas, own, dense))
            handle = _exported(dense.storage.replicated(), dense.layout, leases)
        if other is not None:
            leases[0].use_on(other)
        return handle

    def end() -> None:
        for stand_in in stand_ins:
            stand_in.end()
        for lease in leases:
            for each in lease.queues.values():
                join_queues(heap.device.queue, each)
            lease.exposures.pop().end(lease.storage.replicas)  # type: ignore[arg-type]

    try:
        yield runtime.using(view, False, begin)
    finally:
        if not heap.device.refusal:
            runtime.unrecorded(end)
        del stand_ins[:], leases[:]


def to_pyopencl(view: View) -> pyopencl.array.Array:
    array_queues.watch()
    layout, heap = view.layout, view.storage.allocator
    view.storage.check_usable()

    def export(part: View) -> Any:
        return heap.runtime.using(
            part, False, lambda replicas: _exported(replicas, part.layout, [])
        )

    data, offset = None, 0
    if layout.size and layout.contiguous and layout.start:  # some libraries take no offset
        data = export(View(view.storage, layout_of(layout.nbytes, BYTE, offset=layout.start)))
    if layout.size and data is None:
        data, offset = export(every_byte(view)), layout.offset
    device = heap.device
    array: pyopencl.array.Array = driver.array_over(
        device.public_queue, device.context, data, layout.form, offset, heap
    )
    return array


def _exported(replicas: Replicas, layout: Layout, leases: list[Lease]) -> Any:
    """A handle of exactly this view, or None if it can have none. Its lease is added to `leases`."""
    heap: Any = replicas.home
    if not layout.contiguous:
        return None
    if layout.scope == GLOBAL:
        if layout.start % heap.device.memory.alignment:
            return None
        if not heap.device.memory.sub_buffers.may_overlap:
            replicas.stand_alone(_to_host)
        hooks.hook_buffers()
    block: Any = replicas.ready(layout, READ | AS_IMAGE * (layout.scope != GLOBAL))
    lease = lease_of(replicas, block, layout.start)  # pinned from here on
    if layout.scope == GLOBAL:
        handle = block.slab.lend(block, layout.start, layout.nbytes, lease)
    else:
        handle = image_in_place(block, layout, heap.device.images.of(layout.form))
    if handle is None:
        return None
    lease.exposures.append(expose(replicas, block, layout.start, layout.stop))
    leases.append(lease)
    wrapped = lease.wrap(handle)
    lease.register()
    return wrapped


def _stand_in_for(heap: Heap, layout: Layout) -> View:
    dense = layout_of(layout.shape, layout.dtype, layout.scope, 0, layout.normalized)
    lone = not heap.device.memory.sub_buffers.may_overlap
    request = Request(0, layout.nbytes, placement=WHOLE if lone else FIXED)
    if layout.scope != GLOBAL:
        shape = heap.device.images.of(dense.form)
        request = Request(0, shape.stored_bytes, shape)
    return View(Bytes(heap, layout.nbytes, heap.take_inside(request)), dense)


def _to_host(replicas: Replicas) -> None:
    if replicas.host is None:
        heap: Any = replicas.home
        replicas.host = host_block(host_array(heap.runtime, (replicas.nbytes,), BYTE, False))
    replicas.fetch(replicas.host, 0, replicas.nbytes)
