"""`copy`: the rules on what may be copied to what, and the choice of a transfer."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyopencl as cl

from memruntime.device import driver
from memruntime.errors import ArgumentError, DTypeError
from memruntime.host.arrays import as_raw, as_source, as_target, assign_swapped
from memruntime.layout.dtypes import Array, DType, as_bytes
from memruntime.layout.layout import Layout
from memruntime.layout.strides import Shape, broadcast_strides
from memruntime.storage.storage import Storage, View
from memruntime.transfer import transfer


def copy(dst: Any, src: Any, *, flat: bool = False) -> None:
    """Copy between any two of host array, buffer view and texture view, bit for bit.

    The dtypes and shapes must be equal; with `flat=True`, only the dtypes and counts.
    """
    try:
        if not isinstance(dst, View):
            array = as_target(dst)
            if not (isinstance(src, View) and moved_plainly(src, array, False)):
                _into_host(array, src, flat)
        elif isinstance(src, View):
            to, of, target, source = dst.layout, src.layout, dst.storage, src.storage
            alike = to.dtype is of.dtype and to.shape == of.shape and to.size
            if (
                alike
                and target.allocator is source.allocator
                and not target.allocator.device.refusal
            ):
                transfer.copy_on_device(dst, src)  # which finds out if one is released
                return
            _check(to, of, flat)
            _between_views(dst, src)
        else:
            array = as_source(src, dst.layout.dtype)
            _check(dst.layout, array, flat)
            _upload(dst, array)
    except cl.Error as error:
        raise driver.translate(error) from error


def assign(target: View, value: Any) -> None:
    """`target[...] = value`: as `copy`, but broadcasting as NumPy does."""
    layout = target.layout
    if isinstance(value, View):
        copy(target, _relaid(value, value.layout.broadcast_to(layout.shape)))
        return
    array = as_source(value, layout.dtype)
    if array.size != 1:
        strides = broadcast_strides(array.shape, array.strides, layout.shape)
        if array.shape != layout.shape:
            repeated = np.lib.stride_tricks.as_strided(as_raw(array), layout.shape, strides)
            array = repeated.view(array.dtype)
        copy(target, array)
        return
    if array.ndim or array.dtype is not layout.dtype:
        _check_dtype(layout.dtype, array.dtype)
        array = _native(array.reshape(()), layout.dtype)
    target.storage._check_usable()
    if layout.size:
        try:
            transfer.fill(target, array)
        except cl.Error as error:
            raise driver.translate(error) from error


def to_numpy(source: View) -> Array:
    layout, storage = source.layout, source.storage
    if storage._block is None or storage.allocator.device.refusal:
        storage._check_usable()
    array = storage.allocator.runtime.link.result(layout.shape, layout.dtype, layout.nbytes)
    if layout.size and not moved_plainly(source, array, False):
        try:
            transfer.download(array, source)
        except cl.Error as error:
            raise driver.translate(error) from error
    return array


def moved_plainly(view: View, array: Array, inward: bool) -> bool:
    """The short way, between a contiguous array and a plain buffer or a lone image just like it."""
    layout, storage = view.layout, view.storage
    allocator = storage.allocator
    device = allocator.device
    if not (
        array.dtype is layout.dtype
        and array.shape == layout.shape
        and array.flags.c_contiguous
        and layout.contiguous
        and layout.size
        and layout.dtype.names is None  # NumPy would skip the padding of a struct
        and not device.refusal
    ):
        return False
    try:
        with device.lock:
            if (block := storage._block) is not None:
                link = allocator.runtime.link
                (link.write if inward else link.read)(block, layout.offset, array)
            elif (mirror := view._lone_image()) is not None and mirror.own_layout is layout:
                allocator.images.with_host(mirror, mirror.whole, as_bytes(array), inward)
            else:
                return False
    except cl.Error as error:
        raise driver.translate(error) from error
    if inward:
        device.traffic.uploaded_bytes += layout.nbytes
    else:
        device.traffic.downloaded_bytes += layout.nbytes
    return True


def _check(target: Layout | Array, source: Layout | Array, flat: bool) -> None:
    if target.dtype != source.dtype:
        _check_dtype(target.dtype, source.dtype)
    if target.shape != source.shape and not (flat and target.size == source.size):
        remedy = (
            "pass flat=True to copy in flat order"
            if target.size == source.size
            else f"they have {source.size} and {target.size} elements, so slice one of them"
        )
        raise ArgumentError(f"cannot copy shape {source.shape} into shape {target.shape}; {remedy}")


def _check_dtype(target: DType, source: DType) -> None:
    if target != source and target.newbyteorder("=") != source.newbyteorder("="):
        raise DTypeError(
            f"cannot copy dtype {source} into dtype {target}: copies never cast; "
            "convert the data first, or reinterpret it with .view(dtype)"
        )


def _relaid(view: View, layout: Layout) -> View:
    return View(view.storage, layout, view._claim)


def _native(array: Array, dtype: DType) -> Array:
    if array.dtype == dtype:
        return array
    swapped = np.empty_like(array, dtype)
    assign_swapped(swapped, array)
    return swapped


def _reshaped(array: Array, shape: Shape) -> Array:
    return array if array.shape == shape else as_raw(array).reshape(shape).view(array.dtype)


def _upload(target: View, array: Array) -> None:
    layout = target.layout
    target.storage._check_usable()
    if not layout.size:
        return
    if array.shape != layout.shape and (matching := layout.try_reshape(array.shape)):
        target, layout = _relaid(target, matching), matching
    transfer.upload(target, _reshaped(_native(array, layout.dtype), layout.shape))


def _into_host(array: Array, source: Any, flat: bool) -> None:
    if isinstance(source, View):
        _check(array, source.layout, flat)
        layout = source.layout
        matching = layout if layout.shape == array.shape else layout.try_reshape(array.shape)
        if matching is not None and array.dtype == layout.dtype and layout.size:
            transfer.download(array, _relaid(source, matching))
            return
        data = to_numpy(source)
    else:
        data = as_source(source, array.dtype)
        _check(array, data, flat)
    data = _reshaped(data, array.shape)
    if np.may_share_memory(array, data):
        data = as_raw(data).copy().view(data.dtype)
    if data.dtype == array.dtype:
        as_raw(array)[...] = as_raw(data)
    else:
        assign_swapped(array, data)


def _between_views(target: View, source: View) -> None:
    to, of, allocator = target.layout, source.layout, target.storage.allocator
    target.storage._check_usable()
    source.storage._check_usable()
    if not to.size:
        return
    if allocator.runtime is not source.storage.allocator.runtime:
        _upload(target, to_numpy(source))
    elif to.shape == of.shape:
        transfer.copy_on_device(target, source)
    elif matching := of.try_reshape(to.shape):
        transfer.copy_on_device(target, _relaid(source, matching))
    elif matching := to.try_reshape(of.shape):
        transfer.copy_on_device(_relaid(target, matching), source)
    else:
        with allocator.scratch(to.nbytes) as block:
            between = Storage(allocator, to.nbytes, block)
            try:
                transfer.copy_on_device(View(between, of.dense()), source)
                transfer.copy_on_device(target, View(between, to.dense()))
            finally:
                between._block = None  # the `with` gives it back
