"""Getting slabs from the driver."""

import ctypes
import mmap
import sys
from collections.abc import Hashable
from typing import Any

import pyopencl as cl

from memruntime.device import driver
from memruntime.device.discovery import is_cpu
from memruntime.device.images import ImageShape, create_image, plain_image
from memruntime.device.paths import Paths
from memruntime.device.releases import Releases
from memruntime.device.slabs import OVER_HOST, BufferSlab, DeviceSlab, ImageSlab
from memruntime.device.subbuffers import SubBuffers
from memruntime.layout.scopes import TEXTURE

HUGE_PAGE = 2 << 20
_WIDEST_TEXEL = 16
_SVM_FLAGS = 1 | 1 << 10  # READ_WRITE and FINE_GRAIN_BUFFER, which macOS's pyopencl does not name


class Memory:
    def __init__(self, queue: cl.CommandQueue, paths: Paths) -> None:
        self.context = queue.context
        self.paths = paths
        self.alignment: int = max(each.mem_base_addr_align // 8 for each in self.context.devices)
        self.releases = Releases(queue)
        self.sub_buffers = SubBuffers(paths)
        self.own_queue = cl.CommandQueue(
            self.context, queue.device
        )  # never behind the caller's work
        # Drivers allocate lazily. This flag makes a CPU's fail at once, and a first use a GPU's.
        self.on_host = is_cpu(queue.device)
        self._flags = cl.mem_flags.READ_WRITE | self.on_host * cl.mem_flags.ALLOC_HOST_PTR

    def create(self, size: int, image: Hashable | None) -> DeviceSlab:
        """A first write commits it. Migration would too, but crashes NVIDIA among threads."""
        try:
            if isinstance(image, ImageShape):
                handle, rank = create_image(self.context, self._flags, image), len(image.extent)
                if not self.on_host:
                    texel = bytes(_WIDEST_TEXEL)
                    driver.write_image(self.own_queue, handle, (0,) * rank, (1,) * rank, texel)
                return ImageSlab(image, handle)
            if self.paths.shared_memory:
                return self._shared(size)
            flags = self._flags | self.paths.mapped_buffers * cl.mem_flags.ALLOC_HOST_PTR
            buffer = driver.create_buffer(self.context, flags, size)
            if not self.on_host:
                driver.write_buffer(self.own_queue, buffer, bytes(1), 0)
            return BufferSlab(self, size, buffer)
        except cl.Error as error:
            raise driver.translate(error, allocating=True) from None

    def image(self, order: int, type: int, width: int, height: int) -> Any:
        """A 2D image outside the pools, for a probe."""
        return plain_image(self.context, self._flags, order, type, (TEXTURE, (width, height)))

    def _shared(self, size: int) -> BufferSlab:
        allocation = driver.create_svm(self.context, size, 0, _SVM_FLAGS)
        ask_for_huge_pages(allocation.svm_ptr, size)
        host = allocation.buf
        return BufferSlab(self, size, driver.create_buffer(self.context, OVER_HOST, 0, host), host)


def ask_for_huge_pages(address: int, size: int) -> None:
    """The first touch of a large slab is several times faster with them."""
    if size >= HUGE_PAGE and sys.platform == "linux" and hasattr(mmap, "MADV_HUGEPAGE"):
        skip = -address % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(address + skip), ctypes.c_size_t(size - skip), mmap.MADV_HUGEPAGE
        )
