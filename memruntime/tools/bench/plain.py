"""Ordinary pyopencl, as a careful user writes it: a memory pool, and kernels that are reused."""

from __future__ import annotations

import functools
from importlib import resources
from typing import Any

import numpy as np
import pyopencl
import pyopencl.array
import pyopencl.tools

from memruntime.layout.dtypes import Array
from memruntime.tools.bench.loads import Load

cl: Any = pyopencl  # its stubs reject many of the calls that its documentation shows

_CHANNEL_TYPES = {"uint8": "UNSIGNED_INT8", "float16": "HALF_FLOAT", "float32": "FLOAT"}


def kernel_source() -> str:
    return resources.files(__package__).joinpath("jobs.cl").read_text()


class Plain:
    def __init__(self, queue: pyopencl.CommandQueue) -> None:
        self.queue = queue
        self.context = queue.context
        self.pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))

    @functools.cached_property
    def _program(self) -> Any:
        return cl.Program(self.context, kernel_source()).build()

    def kernel(self, name: str, *scalar_types: Any) -> Any:
        """`scalar_types` are those of the last parameters; the others are memory."""
        kernel = cl.Kernel(self._program, name)
        memory = [None] * (kernel.num_args - len(scalar_types))
        kernel.set_scalar_arg_dtypes([*memory, *scalar_types])
        return kernel

    def array(self, host: Array) -> Any:
        return cl.array.to_device(self.queue, host, allocator=self.pool)

    def empty(self, load: Load) -> PlainBuffer:
        return (PlainImage if load.is_texture else PlainBuffer)(self, load)

    def holding(self, load: Load, host: Array) -> PlainBuffer:
        return self.empty(load).write(host)


class PlainBuffer:
    def __init__(self, plain: Plain, load: Load) -> None:
        self.queue = plain.queue
        self.load = load
        self.memory = self._allocate(plain)

    def _allocate(self, plain: Plain) -> Any:
        return plain.pool.allocate(self.load.nbytes)

    def write(self, host: Array) -> PlainBuffer:
        cl.enqueue_copy(self.queue, self.memory, host)
        return self

    def read(self, host: Array) -> Array:
        cl.enqueue_copy(self.queue, host, self.memory)
        return host

    def fill(self, value: int) -> PlainBuffer:
        pattern = np.array(value, self.load.dtype)
        cl.enqueue_fill_buffer(self.queue, self.memory, pattern, 0, self.load.nbytes)
        return self

    def numpy(self) -> Array:
        return self.read(np.empty(self.load.shape, self.load.dtype))


class PlainImage(PlainBuffer):
    """Drivers have no RGB images, so the host pads and unpads those."""

    def _allocate(self, plain: Plain) -> Any:
        height, width, *channels = self.load.shape
        self.extent = width, height
        self.is_padded = channels == [3]
        format = image_format(bool(channels), self.load.dtype, self.load.normalized)
        return cl.create_image(plain.context, cl.mem_flags.READ_WRITE, format, self.extent)

    @functools.cached_property
    def _padded(self) -> Array:
        return np.ones((*self.load.shape[:2], 4), self.load.dtype)

    def write(self, host: Array) -> PlainBuffer:
        if self.is_padded:
            host = _copy_rgb(self._padded, host)
        cl.enqueue_copy(self.queue, self.memory, host, origin=(0, 0), region=self.extent)
        return self

    def read(self, host: Array) -> Array:
        landing = self._padded if self.is_padded else host
        cl.enqueue_copy(self.queue, landing, self.memory, origin=(0, 0), region=self.extent)
        return _copy_rgb(host, landing) if self.is_padded else host

    def fill(self, value: int) -> PlainBuffer:
        colour = np.array([value] * 4, np.uint32 if self.load.dtype == "uint8" else np.float32)
        cl.enqueue_fill_image(self.queue, self.memory, colour, (0, 0), self.extent)
        return self


@functools.cache
def image_format(has_colour: bool, dtype: str, normalized: bool = False) -> Any:
    order = cl.channel_order.RGBA if has_colour else cl.channel_order.R
    name = "UNORM_INT8" if normalized else _CHANNEL_TYPES[dtype]
    return cl.ImageFormat(order, getattr(cl.channel_type, name))


def _copy_rgb(destination: Array, source: Array) -> Array:
    for channel in range(3):  # NumPy is several times slower with the short axis innermost
        destination[..., channel] = source[..., channel]
    return destination
