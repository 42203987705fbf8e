"""Ways in from raw memory: the caller's own pyopencl arrays, buffers and images, with no copy."""

from __future__ import annotations

import weakref
from typing import Any

import pyopencl as cl

from memruntime.allocators.blocks import Block, Slab
from memruntime.device.memory import Memory
from memruntime.errors import ArgumentError, ArgumentTypeError
from memruntime.interop.exports import check_queue
from memruntime.layout.layout import Layout
from memruntime.layout.scopes import TEXTURE_SCOPES
from memruntime.storage.allocator import Allocator
from memruntime.storage.coherence import Exposure, Tracker
from memruntime.storage.mirrors import Mirror
from memruntime.storage.storage import Storage
from memruntime.tensor import Tensor
from memruntime.transfer.imagekernels import Rect

_NO_HOST_ACCESS = (
    cl.mem_flags.HOST_NO_ACCESS | cl.mem_flags.HOST_READ_ONLY | cl.mem_flags.HOST_WRITE_ONLY
)


def adopt(allocator: Allocator, memory: Any, shape: Any, dtype: Any, queue: Any) -> Tensor:
    allocator.device.check_open()
    with allocator.device.lock:
        if isinstance(memory, cl.Image):
            return _adopt_image(allocator, memory, shape, dtype, queue)
        if isinstance(memory, cl.MemoryObjectHolder):
            dtype = "uint8" if dtype is None else dtype
            if shape is None:
                own = _own_tracker(allocator, memory)
                shape = (own.nbytes if own else memory.size) // Layout((), dtype).nbytes
            return _adopt_buffer(allocator, memory, Layout(shape, dtype), queue)
        if hasattr(memory, "base_data") and shape is None and dtype is None:
            return _adopt_array(allocator, memory, queue)
    raise ArgumentTypeError(
        f"cannot adopt a {type(memory).__name__}; pass a cl.Buffer, a cl.Image, or a pyopencl "
        "array with no shape or dtype. Host data goes to manager.asarray"
    )


def _own_tracker(allocator: Allocator, buffer: Any) -> Tracker | None:
    """The tracker, if the buffer is a whole Storage of this manager."""
    owner = buffer.memruntime_lease.owner if hasattr(buffer, "memruntime_lease") else None
    if owner is None or owner.allocator.runtime is not allocator.runtime:
        return None
    tracker: Tracker = owner._tracked() if isinstance(owner, Storage) else owner
    return tracker if buffer.size >= tracker.nbytes else None


def _adopt_array(allocator: Allocator, array: Any, queue: Any) -> Tensor:
    dense = Layout(array.shape, array.dtype)
    if not array.dtype.isnative:
        raise ArgumentError("cannot adopt a byte-swapped array; pass array.get() to asarray")
    if not dense.size:
        return allocator.empty(dense)
    if not isinstance(array.base_data, cl.MemoryObjectHolder):
        raise ArgumentTypeError("cannot adopt an array in SVM; make it with a buffer allocator")
    layout = dense.derive(dense.shape, tuple(map(int, array.strides)), int(array.offset))
    tensor = _adopt_buffer(allocator, array.base_data, layout, queue or array.queue)
    for event in array.events:
        if event.command_queue != allocator.device.queue:
            event.wait()
    return tensor


def _adopt_buffer(allocator: Allocator, buffer: Any, layout: Layout, queue: Any) -> Tensor:
    other = _check(allocator, buffer, queue)
    if layout.stop > buffer.size:
        raise ArgumentError(
            f"shape {layout.shape} of {layout.dtype} needs {layout.stop} bytes, and the buffer "
            f"has {buffer.size}; shrink the shape"
        )
    tracker, start = _own_tracker(allocator, buffer), 0
    if tracker is not None:
        alive: Any = weakref.ref(buffer.memruntime_lease)
    else:
        # Commands go to the parent: PoCL 3 crashes on copies between images and sub-buffers.
        parent = buffer.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
        start, root = (0, buffer) if parent is None else (buffer.offset, parent)
        tracker = allocator.runtime.adopted.get(root.int_ptr)
        if tracker is None:
            whole = cl.Buffer.from_int_ptr(root.int_ptr)
            slab = Slab(0, root.size, Memory(allocator.device.memory, whole))
            block = Block(root.size, 0, root.size, slab, 0, root.size)
            block.handle = whole
            tracker = allocator.runtime.adopted[root.int_ptr] = Tracker(allocator, root.size, block)
            tracker.owns_block = False
        alive = _keep(tracker, buffer)
    _expose(tracker, Exposure(alive, 0, tracker.nbytes, None, other))
    storage = Storage(tracker.allocator, tracker.nbytes, None, tracker)
    return storage.view_as(layout.derive(layout.shape, layout.strides, layout.offset + start))


def _adopt_image(allocator: Allocator, image: Any, shape: Any, dtype: Any, queue: Any) -> Tensor:
    other = _check(allocator, image, queue)
    if image.type != cl.mem_object_type.IMAGE2D:
        raise ArgumentError("only 2D images can be adopted; copy a layer to one first")
    format = allocator.device.formats.of_image(image)
    extent = image.width, image.height
    if shape is None:
        shape = (image.height, image.width, format.channels)[: 2 if format.channels == 1 else 3]
    dtype = format.dtype if dtype is None else dtype
    layout = Layout(shape, dtype, TEXTURE_SCOPES[0], 0, format.normalized)
    if layout.folded() != (*extent, format.channels) or layout.dtype != format.dtype:
        raise ArgumentError(
            f"shape {layout.shape} of {layout.dtype} is not this image, which is {image.width} x "
            f"{image.height} with {format.channels} channels of {format.dtype}; leave both out"
        )
    tracker = allocator.runtime.adopted.get(image.int_ptr)
    if tracker is None:
        tracker = allocator.runtime.adopted[image.int_ptr] = Tracker(allocator, layout.nbytes, None)
        mirror = Mirror(format, 0, Rect(0, 0, *extent))
        mirror.image = cl.Image.from_int_ptr(image.int_ptr)
        tracker.begin_as(mirror)
    assert tracker.home is not None
    _expose(tracker, Exposure(_keep(tracker, image), 0, layout.nbytes, tracker.home, other))
    storage = Storage(tracker.allocator, layout.nbytes, None, tracker)
    return allocator.make_view(storage, layout, tracker.home.claim())


def _check(allocator: Allocator, memory: Any, queue: Any) -> cl.CommandQueue | None:
    device = allocator.device
    if memory.context != device.context:
        raise ArgumentError(
            "this memory belongs to another context; make the manager with "
            "MemoryManager(queue=your_queue), or copy through the host"
        )
    if memory.flags & _NO_HOST_ACCESS:
        raise ArgumentError("this memory restricts host access; make it without HOST_* flags")
    if memory.flags & cl.mem_flags.WRITE_ONLY:
        raise ArgumentError("copy kernels may not read WRITE_ONLY memory; make it READ_WRITE")
    return check_queue(device.context, device.queue, queue)


def _keep(tracker: Tracker, memory: Any) -> Any:
    """The caller's object may hold host memory or a lease, and can be used for as long as we live."""
    if not any(kept is memory for kept in tracker.foreign):
        tracker.foreign.append(memory)
    tracker.read_only |= bool(memory.flags & cl.mem_flags.READ_ONLY)
    return _for_ever


def _for_ever() -> bool:
    return True


def _expose(tracker: Tracker, exposure: Exposure) -> None:
    if any(e.alive == exposure.alive and e.queue == exposure.queue for e in tracker.exposures):
        return
    tracker.begin()
    try:
        tracker.expose(exposure)
    finally:
        tracker.end()
