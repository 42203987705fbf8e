"""Host arrays of any strides, to and from a strided region of a buffer.

NumPy is quick only along long runs of bytes. So data crosses the link as it lies, and a kernel
rearranges it on the device, unless there is too little of it to pay for a launch.
"""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

import numpy as np

from memruntime.allocators.blocks import Block
from memruntime.errors import OutOfMemoryError
from memruntime.host.workers import copy_host
from memruntime.layout.dtypes import BYTE, Array
from memruntime.layout.layout import Layout
from memruntime.layout.strides import merged_axes, reach
from memruntime.transfer.strided import copy_regions

if TYPE_CHECKING:
    from memruntime.storage.allocator import Allocator

_LONG_RUN = 128  # bytes


def write_region(allocator: Allocator, block: Block, layout: Layout, array: Array) -> None:
    """`array` has the layout's shape, and a raw dtype of its size."""
    link, device = allocator.runtime.link, allocator.device
    if layout.contiguous and (
        array.flags.c_contiguous or layout.nbytes <= device.paths.small_bytes
    ):
        link.write(block, layout.offset, array)
        return
    array, layout = _in_memory_order(array, layout)
    direct = _suits_numpy(allocator, layout, array)
    if direct and block.slab.memory.host is not None:
        device.finish()
        copy_host(_over_shared(block, layout, array), array, device.paths.large_bytes)
        return
    if direct and layout.contiguous:
        link.write(block, layout.offset, array)
        return
    sent, lying = _as_it_lies(array, layout)
    with allocator.scratch(sent.nbytes) as scratch:
        link.write(scratch, 0, sent)
        copy_regions(device, block, layout, scratch, lying)


def read_region(allocator: Allocator, block: Block, layout: Layout, array: Array) -> None:
    """Needs no device memory if none is left."""
    link, device = allocator.runtime.link, allocator.device
    small = layout.stop - layout.start <= device.paths.small_bytes
    if layout.contiguous and (array.flags.c_contiguous or small):
        link.read(block, layout.offset, array)
        return
    array, layout = _in_memory_order(array, layout)
    if layout.contiguous:
        link.read(block, layout.offset, array)
        return
    shared = block.slab.memory.host is not None
    if not (small or (shared and _suits_numpy(allocator, layout, array))):
        with contextlib.suppress(OutOfMemoryError), allocator.scratch(layout.nbytes) as scratch:
            copy_regions(device, scratch, layout.dense(), block, layout)
            link.read(scratch, 0, array)
            return
    if shared:
        device.finish()
        copy_host(array, _over_shared(block, layout, array), device.paths.large_bytes)
    else:
        span = np.empty(layout.stop - layout.start, BYTE)
        link.read(block, layout.start, span)
        array[...] = over_bytes(span, layout, array, -layout.start)


def over_bytes(data: Array, layout: Layout, like: Array, shift: int = 0) -> Array:
    return np.ndarray(layout.shape, like.dtype, data, layout.offset + shift, layout.strides)


def _over_shared(block: Block, layout: Layout, like: Array) -> Array:
    return over_bytes(block.slab.memory.host, layout, like, block.offset)


def _in_memory_order(array: Array, layout: Layout) -> tuple[Array, Layout]:
    """Flip and permute both alike, so that the array's addresses rise in C order."""
    strides = array.strides
    if min(strides, default=0) < 0:
        flips = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in strides)
        array, layout = array[flips], layout[flips]
    order = sorted(range(array.ndim), key=lambda axis: -(abs(strides[axis]) or 1 << 62))
    if order != sorted(order):
        array, layout = array.transpose(order), layout.transpose(order)
    return array, layout


def _suits_numpy(allocator: Allocator, layout: Layout, array: Array) -> bool:
    if layout.nbytes <= allocator.device.paths.small_bytes:
        return True
    axes = merged_axes(layout.shape, layout.strides, array.strides)
    if not axes:
        return True
    length, device_step, host_step = axes[-1]
    repeats = any(axis[2] == 0 for axis in axes)
    size = array.itemsize
    return device_step == host_step == size and length * size >= _LONG_RUN and not repeats


def _as_it_lies(array: Array, layout: Layout) -> tuple[Array, Layout]:
    """What to send, and where the elements then are. `array` has no negative strides."""
    distinct = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    span = reach(array.shape, array.strides)[1] + array.itemsize
    if span > 2 * distinct.nbytes:
        return distinct, layout.dense(distinct.shape).broadcast_to(layout.shape)
    first = array[(*(slice(1),) * array.ndim, None)].reshape(1).view(BYTE)
    sent = np.lib.stride_tricks.as_strided(first, (span,), (1,), writeable=False)
    return sent, layout.derive(layout.shape, array.strides, 0)
