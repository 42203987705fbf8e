"""Ordinary pyopencl, as a careful user writes it: a memory pool, and kernels that are reused."""

import functools
import warnings
from collections.abc import Callable
from importlib import resources
from typing import Any

import numpy as np
import pyopencl
import pyopencl.array
import pyopencl.tools

from memruntime.layout.dtypes import Array
from memruntime.layout.scopes import GLOBAL, fold
from memruntime.tools.bench.loads import Load

cl: Any = pyopencl  # its stubs reject many of the calls that its documentation shows

COPY, KERNEL = "enqueue_copy", "kernel"  # the names of the usual ways
FLOAT4 = 16  # bytes

Job = Callable[[], object]

_CHANNEL_TYPES = {"uint8": "UNSIGNED_INT8", "float16": "HALF_FLOAT", "float32": "FLOAT"}


def kernel_source() -> str:
    return resources.files(__package__).joinpath("jobs.cl").read_text()


class Plain:
    def __init__(self, queue: pyopencl.CommandQueue) -> None:
        self.queue = queue
        self.context = queue.context
        self.pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))
        self.reused = functools.cache(self.kernel)

    @functools.cached_property
    def _program(self) -> Any:
        return cl.Program(self.context, kernel_source()).build()

    def kernel(self, name: str, *scalar_types: Any) -> Any:
        """`scalar_types` are those of the last parameters; the others are memory."""
        kernel = cl.Kernel(self._program, name)
        memory = [None] * (kernel.num_args - len(scalar_types))
        kernel.set_scalar_arg_dtypes([*memory, *scalar_types])
        return kernel

    def deferred_pool(self, **settings: int) -> Any:
        """A pool whose buffers have no memory until they are used."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Memory pools expect non-deferred")
            return cl.tools.MemoryPool(cl.tools.DeferredAllocator(self.context), **settings)

    def array(self, host: Array) -> Any:
        return cl.array.to_device(self.queue, host, allocator=self.pool)

    def empty(self, load: Load) -> PlainBuffer:
        return (PlainImage if load.is_texture else PlainBuffer)(self, load)

    def holding(self, load: Load, host: Array) -> PlainBuffer:
        return self.empty(load).write(host)

    def ends(self, load: Load) -> dict[str, Callable[[Plain, Load], PlainBuffer]]:
        """The kinds of memory that a transfer could use, by the name of its way."""
        if load.is_texture and load.shape[2:] == (3,):
            return {"host padding": PlainImage, KERNEL: KernelPaddedImage}
        return {COPY: PlainImage if load.is_texture else PlainBuffer}

    def copies(self, destination: PlainBuffer, source: PlainBuffer) -> dict[str, Job]:
        """The driver's copy and a kernel, where each can do it."""
        queue, to, of, nbytes = self.queue, destination.memory, source.memory, source.load.nbytes
        images = [end for end in (destination, source) if isinstance(end, PlainImage)]
        jobs: dict[str, Job] = {}
        if not images:
            jobs[COPY] = lambda: cl.enqueue_copy(queue, to, of, byte_count=nbytes)
            if nbytes % FLOAT4 == 0:
                words, count = self.kernel("copy_words"), nbytes // FLOAT4
                jobs[KERNEL] = lambda: words(queue, (count,), None, of, to)
            return jobs
        image = images[0]
        extent, origin = image.extent, image.origin
        if len(images) == 2:
            move = self.kernel("move_image", np.int32, np.int32)
            return {
                COPY: lambda: cl.enqueue_copy(
                    queue, to, of, src_origin=origin, dest_origin=origin, region=extent
                ),
                KERNEL: lambda: move(queue, extent, None, of, to, 0, 0),
            }
        if not image.is_padded:
            jobs[COPY] = lambda: cl.enqueue_copy(
                queue, to, of, offset=0, origin=origin, region=extent
            )
        texels = "rgb" if image.is_padded else "volume" if len(extent) == 3 else "rgba"
        name = f"{texels}_{'to' if image is destination else 'from'}_image"
        if name in self._program.kernel_names.split(";"):  # not every device writes volumes
            kernel = self.kernel(name)
            jobs[KERNEL] = lambda: kernel(queue, extent, None, of, to)
        return jobs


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
        self.extent, channels = fold(self.load.shape, self.load.scope)
        self.origin, self.is_padded = (0,) * len(self.extent), channels == 3
        format = image_format(channels > 1, self.load.dtype, self.load.normalized)
        return cl.create_image(plain.context, cl.mem_flags.READ_WRITE, format, self.extent)

    @functools.cached_property
    def _padded(self) -> Array:
        return np.ones((*self.load.shape[:2], 4), self.load.dtype)

    def write(self, host: Array) -> PlainBuffer:
        if self.is_padded:
            host = _copy_rgb(self._padded, host)
        cl.enqueue_copy(self.queue, self.memory, host, origin=self.origin, region=self.extent)
        return self

    def read(self, host: Array) -> Array:
        landing = self._padded if self.is_padded else host
        cl.enqueue_copy(self.queue, landing, self.memory, origin=self.origin, region=self.extent)
        return _copy_rgb(host, landing) if self.is_padded else host

    def fill(self, value: int) -> PlainBuffer:
        colour = np.array([value] * 4, np.uint32 if self.load.dtype == "uint8" else np.float32)
        cl.enqueue_fill_image(self.queue, self.memory, colour, self.origin, self.extent)
        return self


class KernelPaddedImage(PlainImage):
    """RGB crosses as it is, and a kernel pads and unpads it."""

    def _allocate(self, plain: Plain) -> Any:
        self._rgb = PlainBuffer(plain, self.load.in_scope(GLOBAL))
        self._pad, self._unpad = plain.reused("rgb_to_image"), plain.reused("rgb_from_image")
        return super()._allocate(plain)

    def write(self, host: Array) -> PlainBuffer:
        self._pad(self.queue, self.extent, None, self._rgb.write(host).memory, self.memory)
        return self

    def read(self, host: Array) -> Array:
        self._unpad(self.queue, self.extent, None, self.memory, self._rgb.memory)
        return self._rgb.read(host)


@functools.cache
def image_format(has_colour: bool, dtype: str, normalized: bool = False) -> Any:
    order = cl.channel_order.RGBA if has_colour else cl.channel_order.R
    name = "UNORM_INT8" if normalized else _CHANNEL_TYPES[dtype]
    return cl.ImageFormat(order, getattr(cl.channel_type, name))


def _copy_rgb(destination: Array, source: Array) -> Array:
    for channel in range(3):  # NumPy is several times slower with the short axis innermost
        destination[..., channel] = source[..., channel]
    return destination
