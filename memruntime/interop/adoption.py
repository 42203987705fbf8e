"""Ways in from raw memory: the caller's own pyopencl arrays, buffers and images, with no copy."""

from typing import Any

import pyopencl as cl
from numpy.lib.array_utils import byte_bounds

from memruntime.allocators.blocks import Block
from memruntime.device import driver
from memruntime.device.device import join_queues
from memruntime.device.images import TYPES, ImageShape
from memruntime.device.slabs import BufferSlab, ImageSlab
from memruntime.errors import ArgumentError, ArgumentTypeError, StateError
from memruntime.interop.exports import other_queue
from memruntime.interop.exposure import expose
from memruntime.interop.leases import Lease
from memruntime.layout.dtypes import BYTE
from memruntime.layout.layout import Layout, layout_of, placed
from memruntime.layout.scopes import LAYERS, TEXTURE
from memruntime.storage.foreign import lease_on, root_of
from memruntime.storage.heap import Heap
from memruntime.storage.replicas import Replicas
from memruntime.storage.storage import View

_NO_HOST_ACCESS = (
    cl.mem_flags.HOST_NO_ACCESS | cl.mem_flags.HOST_READ_ONLY | cl.mem_flags.HOST_WRITE_ONLY
)


def adopt(heap: Heap, memory: Any, shape: Any, dtype: Any, queue: Any) -> Any:
    heap.device.check_open()
    if hasattr(raw := getattr(memory, "base_data", memory), "memruntime_released"):
        raise StateError("this buffer was released, and its memory is back in the pool")
    if isinstance(raw, cl.MemoryObjectHolder):
        lease_on(raw, heap.runtime)  # before anything looks for it
    if isinstance(memory, cl.Image):
        return _adopted(heap, memory, _image_layout(heap, memory, shape, dtype), queue)
    if isinstance(memory, cl.MemoryObjectHolder):
        dtype = "uint8" if dtype is None else dtype
        if shape is None:
            shape = _usable_size(memory) // Layout((), dtype).nbytes
        return _adopted(heap, memory, Layout(shape, dtype), queue)
    if hasattr(memory, "base_data") and shape is None and dtype is None:
        return _adopt_array(heap, memory, queue)
    raise ArgumentTypeError(
        f"cannot adopt a {type(memory).__name__}; pass a cl.Buffer, a cl.Image, or a pyopencl "
        "array with no shape or dtype. Host data goes to manager.asarray"
    )


def _adopt_array(heap: Heap, array: Any, queue: Any) -> Any:
    dense = Layout(array.shape, array.dtype)
    if not array.dtype.isnative:
        raise ArgumentError("cannot adopt a byte-swapped array; pass array.get() to asarray")
    if not dense.size:
        return heap.empty(dense)
    if not isinstance(array.base_data, cl.MemoryObjectHolder):
        raise ArgumentTypeError("cannot adopt an array in SVM; make it with a buffer allocator")
    layout = dense.derive(dense.shape, tuple(map(int, array.strides)), int(array.offset))
    tensor = _adopted(heap, array.base_data, layout, queue or array.queue)
    for event in array.events:
        if event.command_queue != heap.device.queue:
            event.wait()
    return tensor


def _usable_size(buffer: Any) -> int:
    """One of ours may be a little longer than its Storage."""
    lease = getattr(buffer, "memruntime_lease", None)
    return int(
        buffer.size if lease is None else min(buffer.size, lease.storage.nbytes - lease.start)
    )


def _image_layout(heap: Heap, image: Any, shape: Any, dtype: Any) -> Layout:
    scope = next((scope for scope, kind in TYPES.items() if kind == image.type), None)
    if scope is None:
        raise ArgumentError("only 2D and 3D images and 2D arrays can be adopted; copy it to one")
    format, extent = heap.device.formats.of_image(image), _extent(image, scope)
    lease = getattr(image, "memruntime_lease", None)
    if (
        lease is not None
        and lease.block.slab.image
        and lease.storage.allocator.device is heap.device
    ):
        format = lease.block.slab.image.format  # which knows of padding
    if shape is None:
        shape = (*extent[::-1], format.channels)[: len(extent) + (format.channels > 1)]
    layout = Layout(shape, format.dtype if dtype is None else dtype, scope, 0, format.normalized)
    if layout.form.folded() != (extent, format.channels) or layout.dtype != format.dtype:
        raise ArgumentError(
            f"shape {layout.shape} of {layout.dtype} is not this image, which is "
            f"{' x '.join(map(str, extent))} with {format.channels} channels of {format.dtype}; "
            "leave both out"
        )
    return layout


def _extent(image: Any, scope: str) -> tuple[int, ...]:
    depth = image.get_image_info(cl.image_info.ARRAY_SIZE) if scope == LAYERS else image.depth
    return (image.width, image.height, depth)[: 2 if scope == TEXTURE else 3]


@driver.translated
def _adopted(heap: Heap, memory: Any, layout: Layout, queue: Any) -> Any:
    other = _check(heap, memory, queue)
    lease: Lease | None = lease_on(memory, heap.runtime)
    if not isinstance(memory, cl.Image) and layout.stop > (size := _usable_size(memory)):
        raise ArgumentError(
            f"shape {layout.shape} of {layout.dtype} needs {layout.stop} bytes, and the buffer "
            f"has {size}; shrink the shape"
        )
    own = lease is not None and lease.storage.allocator.runtime is heap.runtime

    def join() -> Any:
        if own and lease is not None:
            replicas, start = _own(lease, memory, layout), lease.start
            if other is not None:
                lease.use_on(other, for_good=True)
        else:
            replicas, start = _foreign(heap, memory, layout)
            if other is not None and other.int_ptr not in replicas.sharers:
                replicas.share_with({other.int_ptr: other}, other.int_ptr)
                join_queues(other, heap.device.queue)
            if lease is not None:  # another manager's, which must not reuse it under our commands
                lease.use_on(heap.device.public_queue, for_good=True)
        home: Any = replicas.home
        storage = home.storage_class(home, replicas.nbytes, None, replicas)
        return home.view(storage, placed(layout.form, layout.offset + start))

    return heap.runtime.perform(join)


def _own(lease: Lease, memory: Any, layout: Layout) -> Replicas:
    """It is a view of the Storage that it came from, so overlaps with that one's views are seen."""
    replicas = lease.storage.replicated()
    if not lease.exposures:
        nbytes = layout.nbytes if isinstance(memory, cl.Image) else _usable_size(memory)
        span = View(lease.storage, layout_of(nbytes, BYTE, offset=lease.start))
        lease.exposures.append(
            lease.storage.allocator.runtime.using(
                span, False, lambda _: expose(replicas, lease.block, lease.start, span.layout.stop)
            )
        )
        replicas.share_with(lease.queues, id(lease.queues))
        lease.register()
    return replicas


def _foreign(heap: Heap, memory: Any, layout: Layout) -> tuple[Replicas, int]:
    """Parts of one buffer share their replicas. Commands go to the whole."""
    root, start = root_of(memory)
    replicas = heap.runtime.adopted.get(root.int_ptr)
    if replicas is None or replicas.dead:
        whole = cl.MemoryObject.from_int_ptr(root.int_ptr)
        if isinstance(memory, cl.Image):
            format = heap.device.formats.of_image(memory)
            shape = ImageShape.of(format, layout.scope, layout.extent)
            slab: Any = ImageSlab(shape, whole)
        else:
            slab = BufferSlab(heap.device.memory, root.size, whole, foreign=True)
        block = Block(slab.size, 0, slab.size, slab, 0, slab.size)
        block.pins = 1
        replicas = heap.runtime.adopted[root.int_ptr] = Replicas(heap, slab.size, block)
        replicas.dead = False
        expose(replicas, block, 0, slab.size)
        if root.flags & cl.mem_flags.USE_HOST_PTR:
            replicas.host_memory = byte_bounds(root.get_host_array((root.size,), BYTE))
    replicas.foreign[id(memory)] = memory  # it may hold host memory or a lease
    replicas.read_only |= bool(memory.flags & cl.mem_flags.READ_ONLY)
    return replicas, start


def _check(heap: Heap, memory: Any, queue: Any) -> cl.CommandQueue | None:
    if memory.context != heap.device.context:
        raise ArgumentError(
            "this memory belongs to another context; make the manager with "
            "MemoryManager(queue=your_queue), or copy through the host"
        )
    if memory.flags & _NO_HOST_ACCESS:
        raise ArgumentError("this memory restricts host access; make it without HOST_* flags")
    if memory.flags & cl.mem_flags.WRITE_ONLY:
        raise ArgumentError("copy kernels may not read WRITE_ONLY memory; make it READ_WRITE")
    return other_queue(heap, queue)
