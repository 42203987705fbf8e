"""The only place that names pyopencl's private entry points, and where its errors become ours.

`cl.enqueue_copy` spends microseconds choosing among these, which is most of a small transfer. Call
them as `driver.name(...)`, so that a test can make any of them fail.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from math import gcd
from typing import Any

import pyopencl as cl

from memruntime.errors import DeviceError, Error, OutOfMemoryError
from memruntime.host.workers import sheltered
from memruntime.layout.strides import dense_strides

_cl: Any = cl._cl

create_buffer: Any = cl.Buffer
create_image: Any = cl.Image
create_svm: Any = getattr(cl, "SVMAllocation", None)
create_program = _cl._Program
create_sub_buffer: Any = cl.Buffer.get_sub_region

read_buffer = _cl._enqueue_read_buffer
write_buffer = _cl._enqueue_write_buffer
read_rect = _cl._enqueue_read_buffer_rect
write_rect = _cl._enqueue_write_buffer_rect
copy_buffer = _cl._enqueue_copy_buffer
fill_buffer = _cl._enqueue_fill_buffer
map_buffer = _cl.enqueue_map_buffer
read_image = _cl._enqueue_read_image
write_image = _cl._enqueue_write_image
copy_image = _cl._enqueue_copy_image
fill_image = _cl.enqueue_fill_image
map_image = _cl.enqueue_map_image
image_to_buffer = _cl._enqueue_copy_image_to_buffer
buffer_to_image = _cl._enqueue_copy_buffer_to_image
migrate = _cl.enqueue_migrate_mem_objects
marker = _cl._enqueue_marker_with_wait_list
barrier = _cl._enqueue_barrier_with_wait_list
launch = _cl.enqueue_nd_range_kernel

# `Kernel.set_arg` finds out that it holds bytes by catching four C++ exceptions, which takes 10 µs.
# This takes a flat tuple: an index, its bytes, the next index, and so on.
set_bytes = _cl.Kernel._set_arg_buf_multi

# NVIDIA keeps positions in a fill, and the buffer offset of an image copy, in 32 bits.
SAFE_BYTES = 1 << 30

_PATTERN_SIZES = frozenset((1, 2, 4, 8, 16, 32, 64, 128))
_SHORT_FILL = 4096
_LONG_PATTERN = 16
_MEMORY_CODES = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_HOST_MEMORY,
)


def code_of(error: cl.Error) -> int | None:
    return getattr(error, "code", None)  # it has none if it was made from a plain message


def translate(error: cl.Error, allocating: bool = False) -> Error:
    """OUT_OF_RESOURCES means no memory from an allocation, and usually a kernel's fault elsewhere."""
    code = code_of(error)
    refusals = (cl.status_code.OUT_OF_RESOURCES, cl.status_code.INVALID_BUFFER_SIZE)
    if (
        isinstance(error, cl.MemoryError)
        or code in _MEMORY_CODES
        or (allocating and code in refusals)
    ):
        return OutOfMemoryError(f"the driver refused ({error})")
    return DeviceError(f"the OpenCL driver failed: {error}")


def translated[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """For the few driver calls that are no commands: set-up, queries and waits."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except cl.Error as error:
            raise translate(error) from error

    return call


def create_kernel(program: Any, name: str) -> Any:
    """pyopencl looks up how to call it on disk, under a lock of its own and Python's import lock."""
    return sheltered(functools.partial(cl.Kernel, program, name))


def stop_caching() -> None:
    """As `PYOPENCL_NO_CACHE` does, which pyopencl has read by now."""
    vars(cl)["_PYOPENCL_NO_CACHE"] = True


def array_over(queue: Any, context: Any, data: Any, form: Any, offset: int, allocator: Any) -> Any:
    """A pyopencl array. Its constructor would check the shape again, which takes most of its time."""
    import pyopencl.array

    strides = dense_strides(form.shape, form.dtype.itemsize) if form.contiguous else form.strides
    known = {"_fast": True, "_size": form.size, "_context": context, "_queue": queue}
    array: Any = pyopencl.array.Array
    return array(None, form.shape, form.dtype, "C", allocator, data, offset, strides, **known)


def parent_of(buffer: Any) -> Any:
    """The buffer that this is a sub-buffer of, or None."""
    return buffer.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)


def group_limit(kernel: Any, device: cl.Device) -> int:
    return int(kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device))


def fill_range(
    queue: cl.CommandQueue, buffer: Any, pattern: bytes, start: int, nbytes: int
) -> bool:
    """Repeat `pattern` over the range. False, with nothing done, if a driver cannot be trusted to."""
    if len(pattern) not in _PATTERN_SIZES or start % len(pattern):
        return False
    if nbytes > _SHORT_FILL:  # drivers write one pattern at a time, so a longer one is faster
        pattern *= max(1, gcd(_LONG_PATTERN, start, nbytes) // len(pattern))
    if start + nbytes > SAFE_BYTES * min(len(pattern), _LONG_PATTERN):
        return False
    fill_buffer(queue, buffer, pattern, start, nbytes)
    return True


def move_row(queue: Any, buffer: Any, data: Any, start: int, inward: bool, after: Any) -> cl.Event:
    """For host bytes that may be the buffer's own first, with which PoCL skips a plain transfer."""
    enqueue, region = write_rect if inward else read_rect, (len(data), 1, 1)
    event: cl.Event = enqueue(
        queue, buffer, data, (start, 0, 0), (0, 0, 0), region, None, None, after, False
    )
    return event


def build(program: Any, options: str, device: cl.Device) -> None:
    """Skips pyopencl's cache of binaries, from which kernels come without their signatures."""
    program._build(options.encode(), [device])


def device_uint(device: cl.Device, query: int) -> int:
    """An integer property that pyopencl's `get_info` does not know; 0 if it cannot be had."""
    value = ctypes.c_uint(0)
    try:
        library = ctypes.CDLL("OpenCL.dll" if sys.platform == "win32" else _cl.__file__)
        status = library.clGetDeviceInfo(
            ctypes.c_void_p(device.int_ptr), query, ctypes.c_size_t(4), ctypes.byref(value), None
        )
    except OSError, AttributeError:
        return 0
    return value.value if status == 0 else 0
