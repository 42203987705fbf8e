"""Host arrays of any strides, to and from a strided region of a buffer.

NumPy is quick only along long runs of bytes. So data crosses the link as it lies, and a kernel
rearranges it on the device, unless there is too little of it to pay for a launch.
"""

import contextlib
from typing import Any

import numpy as np

from memruntime.errors import OutOfMemoryError
from memruntime.host.arrays import span_of
from memruntime.host.copies import copy_host, pieces
from memruntime.layout.dtypes import BYTE, Array
from memruntime.layout.layout import Layout
from memruntime.layout.overlap import cut
from memruntime.layout.strides import merged_axes
from memruntime.storage.heap import Heap
from memruntime.transfer import link
from memruntime.transfer.buffers import copy_regions

_LONG_RUN = 128  # bytes


def write_region(heap: Heap, block: Any, layout: Layout, array: Array) -> None:
    """`array` has the layout's shape, and a raw dtype of its size."""
    runtime, paths = heap.runtime, heap.device.paths
    if layout.nbytes > paths.small_bytes or not layout.contiguous:
        array, layout = in_memory_order(array, layout)
    direct = _suits_numpy(heap, layout, array)
    if layout.contiguous and (direct or array.flags.c_contiguous):
        link.exchange(runtime, block, layout.offset, array, True)
        return
    if direct and block.slab.host is not None:
        runtime.drain()
        copy_host(_over_shared(block, layout, array), array, paths.large_bytes)
        return
    with heap.some_scratch(_as_it_lies(array, layout)[0].nbytes, array.itemsize) as scratch:
        for key in pieces(array.shape, array.itemsize, _fitting(array, layout, scratch.length)):
            sent, lying = _as_it_lies(array[key], layout[key], scratch.length)
            link.exchange(runtime, scratch, 0, sent, True)
            copy_regions(heap.device, block, layout[key], scratch, lying)


def read_region(heap: Heap, block: Any, layout: Layout, array: Array) -> None:
    """Needs no device memory if none is left."""
    runtime, paths = heap.runtime, heap.device.paths
    if layout.nbytes > paths.small_bytes or not layout.contiguous:
        array, layout = in_memory_order(array, layout)
    if layout.contiguous:
        link.exchange(runtime, block, layout.offset, array, False)
        return
    shared, small = block.slab.host is not None, layout.stop - layout.start <= paths.small_bytes
    if not (small or (shared and (_suits_numpy(heap, layout, array) or not block.slab.address))):
        with (
            contextlib.suppress(OutOfMemoryError),
            heap.some_scratch(layout.nbytes, array.itemsize) as scratch,
        ):
            for key in pieces(array.shape, array.itemsize, scratch.length):
                part = layout[key]
                copy_regions(heap.device, scratch, part.dense(), block, part)
                link.exchange(runtime, scratch, 0, array[key], False)
            return
    if shared:
        runtime.drain()
        copy_host(array, _over_shared(block, layout, array), paths.large_bytes)
        return
    most = max(paths.small_bytes, heap.most_scratch)
    for key in [(...,)] if small else cut(layout, lambda part: part.stop - part.start <= most):
        part = layout[key]
        span = np.empty(part.stop - part.start, BYTE)
        link.exchange(runtime, block, part.start, span, False)
        array[key] = over_bytes(span, part, array, -part.start)


def over_bytes(data: Array, layout: Layout, like: Array, shift: int = 0) -> Array:
    return np.ndarray(layout.shape, like.dtype, data, layout.offset + shift, layout.strides)


def in_memory_order(array: Array, layout: Layout) -> tuple[Array, Layout]:
    """Flip and permute both alike, so that the array's addresses rise in C order."""
    if array.flags.c_contiguous:
        return array, layout
    strides = array.strides
    if min(strides) < 0:
        flips = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in strides)
        array, layout = array[flips], layout[flips]
    order = sorted(range(array.ndim), key=lambda axis: -(abs(strides[axis]) or 1 << 62))
    if order != sorted(order):
        array, layout = array.transpose(order), layout.transpose(order)
    return array, layout


def _over_shared(block: Any, layout: Layout, like: Array) -> Array:
    return over_bytes(block.slab.host, layout, like, block.offset)


def _suits_numpy(heap: Heap, layout: Layout, array: Array) -> bool:
    if layout.nbytes <= heap.device.paths.small_bytes:
        return True
    axes = merged_axes(layout.shape, layout.strides, array.strides)
    if not axes:
        return True
    length, device_step, host_step = axes[-1]
    repeats = any(axis[2] == 0 for axis in axes)
    size = array.itemsize
    return device_step == host_step == size and length * size >= _LONG_RUN and not repeats


def _fitting(array: Array, layout: Layout, room: int) -> int:
    """The bytes of elements in a part whose bytes as they lie take about `room`."""
    lying = _as_it_lies(array, layout)[0].nbytes
    return array.nbytes if lying <= room else min(room, room * array.nbytes // lying)


def _as_it_lies(array: Array, layout: Layout, room: int = 1 << 62) -> tuple[Array, Layout]:
    """What to send, and where the elements then are. `array` has no negative strides."""
    distinct = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    span = span_of(array)
    if span.nbytes > min(2 * distinct.nbytes, room):
        return distinct, layout.dense(distinct.shape).broadcast_to(layout.shape)
    return span, layout.derive(layout.shape, array.strides, 0)
