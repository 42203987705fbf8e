"""`copy`: the rules on what may be copied to what, and the command that each copy lowers to."""

from typing import Any

import numpy as np

from memruntime.allocators.blocks import WHOLE, Request
from memruntime.device.device import join_queues
from memruntime.errors import ArgumentError, DTypeError, OutOfMemoryError
from memruntime.host import arrays
from memruntime.host.arrays import as_raw, as_source, as_target
from memruntime.layout.dtypes import Array, DType
from memruntime.layout.layout import Layout
from memruntime.layout.strides import Shape, broadcast_strides
from memruntime.storage.commands import OR_HOST, READ, REPLACE
from memruntime.storage.shortage import host_array
from memruntime.storage.storage import Bytes, View
from memruntime.transfer.actions import COPY, COPY_FROM_PEER, DOWNLOAD, FILL, UPLOAD

_WRITTEN, _READ, _COPIED = (REPLACE,), (READ | OR_HOST,), (REPLACE, READ)


def copy(dst: Any, src: Any, *, flat: bool = False) -> None:
    """Copy between any two of host array, buffer view and texture view, bit for bit.

    The dtypes and shapes must be equal; with `flat=True`, only the dtypes and counts.
    """
    if not isinstance(dst, View):
        array = as_target(dst)
        if isinstance(src, View):
            _download(array, src, flat)
        else:
            check(array, src := as_source(src, array.dtype), flat)
            copy_arrays(array, src)
        return
    to, runtime = dst.layout, dst.storage.allocator.runtime
    if isinstance(src, View):
        of = src.layout
        alike = to.dtype is of.dtype and to.shape == of.shape and to.size
        if alike and src.storage.allocator.runtime is runtime:
            runtime.submit(COPY, (dst, src), _COPIED)
        else:
            check(to, of, flat)
            _between_unlike(dst, src)
        return
    array = as_source(src, to.dtype)
    if not (array.dtype is to.dtype and array.shape == to.shape and to.size):
        check(to, array, flat)
        dst.storage.check_usable()
        if not to.size:
            return
        dst, array = matched(dst, array) or (dst, reshaped(array, to.shape))
    runtime.submit(UPLOAD, (dst,), _WRITTEN, array)


def assign(target: View, value: Any) -> None:
    """`target[...] = value`: as `copy`, but broadcasting as NumPy does."""
    layout = target.layout
    if isinstance(value, View):
        copy(target, View(value.storage, value.layout.broadcast_to(layout.shape)))
        return
    array = as_source(value, layout.dtype)
    if array.size != 1:
        strides = broadcast_strides(array.shape, array.strides, layout.shape)
        if array.shape != layout.shape:
            repeated = np.lib.stride_tricks.as_strided(as_raw(array), layout.shape, strides)
            array = repeated.view(array.dtype)
        copy(target, array)
        return
    if array.dtype is not layout.dtype:
        _check_dtype(layout.dtype, array.dtype)
        array = arrays.native(array, layout.dtype)
    fill(target, array.tobytes() if array.dtype.names is None else as_raw(array).tobytes())


def fill(target: View, pattern: bytes) -> None:
    if target.layout.size:
        target.storage.allocator.runtime.submit(FILL, (target,), _WRITTEN, pattern)
    else:
        target.storage.check_usable()


def to_numpy(source: View) -> Array:
    layout, runtime = source.layout, source.storage.allocator.runtime
    if layout.nbytes < runtime.device.paths.pooled_bytes and layout.size:
        array = np.empty(layout.shape, layout.dtype)
    else:
        source.storage.check_usable()
        array = host_array(runtime, layout.shape, layout.dtype, True)
    if layout.size:
        runtime.submit(DOWNLOAD, (source,), _READ, array)
    return array


def check(target: Layout | Array, source: Layout | Array, flat: bool = False) -> None:
    """Raise unless the one can be copied to the other."""
    if target.dtype != source.dtype:
        _check_dtype(target.dtype, source.dtype)
    if target.shape != source.shape and not (flat and target.size == source.size):
        remedy = (
            "pass flat=True to copy in flat order"
            if target.size == source.size
            else f"they have {source.size} and {target.size} elements, so slice one of them"
        )
        raise ArgumentError(f"cannot copy shape {source.shape} into shape {target.shape}; {remedy}")


def matched(view: View, array: Array) -> tuple[View, Array] | None:
    """The two with one shape, if either can take the other's without a copy."""
    if view.layout.shape == array.shape:
        return view, array
    if layout := view.layout.try_reshape(array.shape):
        return View(view.storage, layout), array
    return (view, reshaped(array, view.layout.shape)) if array.flags.c_contiguous else None


def reshaped(array: Array, shape: Shape) -> Array:
    return array if array.shape == shape else as_raw(array).reshape(shape).view(array.dtype)


def temporary(like: View, layout: Layout) -> View:
    """A dense buffer of the library's own, from the allocator of `like`."""
    nbytes = layout.nbytes
    return View(like.storage.allocator.storage(Request(0, nbytes), nbytes), layout)


def _check_dtype(target: DType, source: DType) -> None:
    if target != source and target.newbyteorder("=") != source.newbyteorder("="):
        raise DTypeError(
            f"cannot copy dtype {source} into dtype {target}: copies never cast; "
            "convert the data first, or reinterpret it with .view(dtype)"
        )


def _download(array: Array, source: View, flat: bool) -> None:
    layout, runtime = source.layout, source.storage.allocator.runtime
    if array.dtype is layout.dtype and array.shape == layout.shape and layout.size:
        runtime.submit(DOWNLOAD, (source,), _READ, array)
        return
    check(array, layout, flat)
    swapped = array.dtype != layout.dtype
    pair = matched(source, array) if layout.size and not (swapped and layout.dtype.names) else None
    if pair is None:
        arrays.assign(array, reshaped(to_numpy(source), array.shape))
        return
    runtime.submit(DOWNLOAD, pair[:1], _READ, pair[1].view(layout.dtype))
    if swapped:
        array.byteswap(inplace=True)


def copy_arrays(target: Array, source: Array) -> None:
    """Of one dtype and count."""
    source = reshaped(source, target.shape)
    if np.may_share_memory(target, source):
        source = as_raw(source).copy().view(source.dtype)
    arrays.assign(target, source)


def _between_unlike(target: View, source: View) -> None:
    to, of, runtime = target.layout, source.layout, target.storage.allocator.runtime
    target.storage.check_usable()
    source.storage.check_usable()
    if not to.size:
        return
    if runtime is not source.storage.allocator.runtime:
        if runtime.recorders and (recorder := runtime.recorder()):
            recorder.refuse("copying from another manager")
        if not _within_context(target, source):
            copy(target, to_numpy(source), flat=True)
    elif matching := of if of.shape == to.shape else of.try_reshape(to.shape):
        runtime.submit(COPY, (target, View(source.storage, matching)), _COPIED)
    elif matching := to.try_reshape(of.shape):
        runtime.submit(COPY, (View(target.storage, matching), source), _COPIED)
    else:
        between = temporary(target, Layout(of.shape, of.dtype))
        copy(between, source)
        copy(target, between, flat=True)


def _within_context(target: View, source: View) -> bool:
    """Through a buffer to itself, which no other command uses, with one manager's lock at a time."""
    heap, layout = source.storage.allocator, source.layout
    ours, theirs = target.storage.allocator.runtime, heap.runtime
    if ours.device.context != theirs.device.context or theirs.recorder():
        return False
    try:
        block = heap.take(Request(0, layout.nbytes, placement=WHOLE))
    except OutOfMemoryError:
        return False
    between = Bytes(heap, layout.nbytes, block)
    copy(View(between, Layout(layout.shape, layout.dtype)), source)
    try:
        ours.submit(COPY_FROM_PEER, (target,), _WRITTEN, (block, theirs.device.queue))
    finally:
        theirs.perform(lambda: join_queues(theirs.device.queue, ours.device.queue))
    return True
