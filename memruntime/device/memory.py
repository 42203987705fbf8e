"""Driver memory: making slabs and images, and the handles through which commands reach a block."""

from __future__ import annotations

import ctypes
import mmap
import sys
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from memruntime.allocators.blocks import Block
from memruntime.device import driver
from memruntime.device.discovery import is_cpu, is_pocl
from memruntime.device.parking import Parking
from memruntime.device.paths import Paths
from memruntime.layout.dtypes import Array

HUGE_PAGE = 2 << 20
_WIDEST_TEXEL = 16
_FEW_HANDLES = 8  # in a slab. Every sub-buffer that lives makes commands on its parent slower
_OVER_HOST = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
_SVM_FLAGS = 1 | 1 << 10  # READ_WRITE and FINE_GRAIN_BUFFER, which macOS's pyopencl does not name


class ImageShape(NamedTuple):
    order: int
    type: int
    width: int
    height: int


class Memory:
    """A slab's bytes: in `buffer` from `origin` on, and in `host` too if they are shared.

    On PoCL a shared slab has no `buffer`, as sub-buffers crash both version 3 and version 7.
    Each range gets a buffer of its own there, over just its bytes.
    """

    __slots__ = ("buffer", "factory", "handled", "host", "origin", "pointer")

    def __init__(
        self, factory: MemoryFactory, buffer: Any, host: Array | None = None, origin: int = 0
    ) -> None:
        self.factory = factory
        self.buffer = buffer
        self.host = host
        self.origin = origin
        self.pointer = buffer if host is None else cl.SVM(host)  # the whole slab, for a kernel
        self.handled: dict[weakref.ref[Block], None] = {}  # blocks that keep a sub-buffer

    def range(self, start: int, nbytes: int) -> Any:
        if self.buffer is not None:
            return self.factory.sub_buffer(self.buffer, self.origin + start, nbytes)
        assert self.host is not None
        shared = self.host[start : start + nbytes]
        return driver.create_buffer(self.factory.context, _OVER_HOST, 0, shared)


def fills_slab(block: Block) -> bool:
    return block.size == block.slab.size


def handle_of(block: Block) -> Any:
    """A `cl.Buffer` of the block, or a little more."""
    handle = block.handle
    if handle is None:
        memory = block.slab.memory
        if memory.factory.lone_sub_buffers and fills_slab(block):
            block.handle = memory.buffer
            return memory.buffer
        handle = block.handle = memory.range(block.offset, block.length)
        if memory.host is None:
            memory.handled.setdefault(weakref.ref(block, memory.handled.pop))
    return handle


def locate(block: Block) -> tuple[Any, int]:
    """A buffer for the library's own commands, and the block's offset in it."""
    memory = block.slab.memory
    if memory.buffer is None or (
        len(memory.handled) > _FEW_HANDLES and not (block.in_parts or memory.factory.on_pocl)
    ):
        return block.handle or handle_of(block), 0
    return memory.buffer, memory.origin + block.offset


def handle_of_range(block: Block, offset: int, nbytes: int) -> Any:
    """A `cl.Buffer` of part of the block, at an aligned offset. Drop it after one command."""
    if nbytes == block.length:
        return handle_of(block)
    memory = block.slab.memory
    if memory.buffer is not None and memory.buffer is not block.handle:
        block.handle, block.in_parts = None, True  # it would overlap
    return memory.range(block.offset + offset, nbytes)


class MemoryFactory:
    def __init__(self, queue: cl.CommandQueue, paths: Paths, parking: Parking) -> None:
        self._queue = queue
        self._parking = parking
        self.context = queue.context
        self._shared = paths.shared_memory
        self.lone_sub_buffers = paths.lone_sub_buffers
        device = queue.device
        self.on_pocl = is_pocl(device)
        self._side_queue = cl.CommandQueue(self.context, device)  # never behind the caller's work
        # Drivers allocate lazily. This flag makes a CPU's fail at once, and a first use a GPU's.
        self._on_host = is_cpu(device)
        self._flags = cl.mem_flags.READ_WRITE | self._on_host * cl.mem_flags.ALLOC_HOST_PTR
        self._pitch_texels = self._base_texels = 0
        if paths.aliased_images:
            self._pitch_texels = driver.device_uint(device, cl.device_info.IMAGE_PITCH_ALIGNMENT)
            self._base_texels = driver.device_uint(
                device, cl.device_info.IMAGE_BASE_ADDRESS_ALIGNMENT
            )
        self.view_alignment = max(
            buffer_user.mem_base_addr_align // 8 for buffer_user in self.context.devices
        )
        self.block_alignment = max(self.view_alignment, self._base_texels * _WIDEST_TEXEL)

    def create(self, size: int, image: Hashable | None) -> Any:
        """What a pool calls to grow."""
        try:
            if isinstance(image, ImageShape):
                return self._committed(self.image(*image), is_image=True)
            if self._shared:
                return self._shared_memory(size)
            buffer = driver.create_buffer(self.context, self._flags, size)
            return Memory(self, self._committed(buffer, is_image=False))
        except cl.Error as error:
            raise driver.translate(error, allocating=True) from None

    def image(self, order: int, type: int, width: int, height: int, over: Any = None) -> cl.Image:
        description: Any = cl.ImageDescriptor()
        description.image_type = cl.mem_object_type.IMAGE2D
        description.shape = width, height
        description.pitches = 0, 0
        description.buffer = over
        flags = self._flags if over is None else cl.mem_flags.READ_WRITE
        image: cl.Image = driver.create_image(
            self.context, flags, cl.ImageFormat(order, type), desc=description
        )
        return image

    def can_alias(self, width: int, texel_bytes: int, offset: int) -> bool:
        """Whether a dense image can lie `offset` bytes into a pooled block."""
        return (
            self._pitch_texels > 0
            and width % self._pitch_texels == 0
            and offset % max(self.view_alignment, self._base_texels * texel_bytes) == 0
        )

    def alias(self, block: Block, offset: int, nbytes: int, shape: Hashable) -> cl.Image:
        if block.alias is None or block.alias[0] != (offset, shape):
            assert isinstance(shape, ImageShape)
            buffer = handle_of_range(block, offset, nbytes)
            image: Any = self.image(*shape, over=buffer)
            image.under = buffer  # OpenCL 1.2 does not promise to retain it
            block.alias = (offset, shape), image
        aliased: cl.Image = block.alias[1]
        return aliased

    def sub_buffer(self, parent: Any, start: int, nbytes: int) -> Any:
        handle = driver.create_sub_buffer(parent, start, nbytes)
        if self.on_pocl:
            own_reference = cl.Buffer.from_int_ptr(handle.int_ptr)
            handle.outlasting = _Outlasting(own_reference, self._parking.release_last)
        return handle

    def _committed(self, memory: Any, is_image: bool) -> Any:
        """A first write, on a queue that has no work of the caller's to wait for.

        Migration would do too, but NVIDIA crashes on it when other threads use the queue.
        """
        if self._on_host:
            return memory
        if is_image:
            driver.write_image(self._side_queue, memory, (0, 0), (1, 1), bytes(_WIDEST_TEXEL))
        else:
            driver.write_buffer(self._side_queue, memory, bytes(1), 0)
        return memory

    def _shared_memory(self, size: int) -> Memory:
        slack = self.block_alignment - self.view_alignment
        if size + slack > self._queue.device.max_mem_alloc_size:
            slack = 0
        self._parking.collect()
        allocation = driver.create_svm(self.context, size + slack, 0, _SVM_FLAGS)
        skip = -allocation.svm_ptr % self.block_alignment if slack else 0
        ask_for_huge_pages(allocation.svm_ptr + skip, size)
        base = _Outlasting(allocation, self._parking.park)  # no driver counts the users of SVM
        base.__array_interface__ = allocation.buf.__array_interface__
        whole, buffer = np.asarray(base), None
        if not self.on_pocl:
            buffer = driver.create_buffer(self.context, _OVER_HOST, 0, whole)
        return Memory(self, buffer, whole[skip : skip + size], skip)


class _Outlasting:
    """When this goes, what it holds is handed to `keep`."""

    __array_interface__: dict[str, Any]

    def __init__(self, held: Any, keep: Callable[[Any], None]) -> None:
        self._held = held
        self._keep = keep

    def __del__(self) -> None:
        self._keep(self._held)


def shares_memory_in_parts(context: cl.Context, device: cl.Device) -> bool:
    """Whether a buffer over the middle of an SVM allocation is that memory, both ways.

    OpenCL promises this only for a buffer over its start, and only PoCL is asked for more.
    """
    if not is_pocl(device):
        return True
    queue, half = cl.CommandQueue(context, device), 4096
    try:
        allocation = driver.create_svm(context, 2 * half, 0, _SVM_FLAGS)
        host, seen = allocation.buf[half:], np.zeros(half, np.uint8)
        buffer = driver.create_buffer(context, _OVER_HOST, 0, host)
        driver.fill_buffer(queue, buffer, np.uint8(1), 0, half).wait()
        host += 1
        driver.read_buffer(queue, buffer, seen)
    except cl.LogicError:
        return False
    del buffer  # it must go before the memory under it
    return bool((seen == 2).all())


def ask_for_huge_pages(address: int, size: int) -> None:
    """The first touch of a large slab is several times faster with them."""
    if sys.platform == "linux" and size >= HUGE_PAGE:
        skip = -address % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(address + skip), ctypes.c_size_t(size - skip), mmap.MADV_HUGEPAGE
        )
