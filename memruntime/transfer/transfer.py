"""Uploads, downloads, copies and fills of whole views, whichever side holds their bytes.

Shapes and dtypes are already checked, and no view is empty. A texture view that is not a plain
rectangle goes through a dense copy of its window, where the code for buffers serves it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from memruntime.allocators.blocks import Block
from memruntime.device import driver
from memruntime.device.memory import locate
from memruntime.errors import OutOfMemoryError
from memruntime.host.arrays import as_raw
from memruntime.layout.dtypes import BYTE, Array
from memruntime.layout.layout import Layout, share_bytes
from memruntime.storage.mirrors import Mirror
from memruntime.storage.storage import READ, REPLACE, Access, View
from memruntime.transfer.imagekernels import Planes
from memruntime.transfer.regions import over_bytes, read_region, write_region
from memruntime.transfer.strided import copy_regions
from memruntime.transfer.windows import Window, single_channel, window_of

if TYPE_CHECKING:
    from memruntime.storage.allocator import Allocator


def upload(target: View, array: Array) -> None:
    allocator, layout = target.storage.allocator, target.layout
    with Access(target, REPLACE) as access:
        mirror = access.mirror
        if mirror is None:
            write_region(allocator, access.block, layout, as_raw(array))
        else:
            window = window_of(mirror, layout)
            if window.exact and array.flags.c_contiguous:
                allocator.images.from_host(mirror, window.rect, array)
            elif window.exact and layout.nbytes <= allocator.device.paths.small_bytes:
                allocator.images.from_host(mirror, window.rect, array.copy())
            else:
                with _staged(allocator, mirror, window, write=True) as scratch:
                    write_region(allocator, scratch, window.layout, as_raw(array))
    allocator.device.traffic.uploaded_bytes += layout.nbytes


def download(array: Array, source: View) -> None:
    allocator, layout = source.storage.allocator, source.layout
    with Access(source, READ) as access:
        mirror = access.mirror
        if mirror is None:
            read_region(allocator, access.block, layout, as_raw(array))
        else:
            window = window_of(mirror, layout)
            if window.exact and array.flags.c_contiguous:
                allocator.images.to_host(mirror, window.rect, array)
            else:
                _download_window(allocator, as_raw(array), mirror, window)
    allocator.device.traffic.downloaded_bytes += layout.nbytes


def _download_window(allocator: Allocator, array: Array, mirror: Mirror, window: Window) -> None:
    if window.nbytes > allocator.device.paths.small_bytes:
        with contextlib.suppress(OutOfMemoryError), _staged(allocator, mirror, window) as scratch:
            read_region(allocator, scratch, window.layout, array)
            return
    data = np.empty(window.nbytes, BYTE)
    allocator.images.to_host(mirror, window.rect, data)
    array[...] = over_bytes(data, window.layout, array)


def copy_on_device(target: View, source: View) -> None:
    """The views have one shape."""
    allocator, to, of = target.storage.allocator, target.layout, source.layout
    device = allocator.device
    with device.lock:
        into, out_of = target.storage._block, source.storage._block
        if into and out_of and into is not out_of:
            copy_regions(device, into, to, out_of, of)
        elif not _copy_whole_images(target, source):
            _copy_generally(target, source)
    device.traffic.copied_bytes += to.nbytes


def _copy_whole_images(target: View, source: View) -> bool:
    """The short way, for a lone image and either another or a dense plain buffer."""
    allocator, to, of = target.storage.allocator, target.layout, source.layout
    if not (to.contiguous and of.contiguous):
        return False
    into, out_of = target.storage._block, source.storage._block
    written = None if into else target._lone_image()
    read = None if out_of else source._lone_image()
    if (written and to is not written.own_layout) or (read and of is not read.own_layout):
        return False
    if written and read:
        return allocator.images.between(written, written.whole, read, read.whole)
    if written and out_of and not of.offset % of.dtype.itemsize:
        allocator.images.with_buffer(written, written.whole, out_of, of.offset, True)
    elif read and into and not to.offset % to.dtype.itemsize:
        allocator.images.with_buffer(read, read.whole, into, to.offset, False)
    else:
        return False
    return True


def _copy_generally(target: View, source: View) -> None:
    allocator, to, of = target.storage.allocator, target.layout, source.layout
    overlap = target.storage._shares_memory_with(source.storage) and share_bytes(to, of)
    if overlap and (to.offset, to.strides) == (of.offset, of.strides):
        target.storage._check_usable()
        return
    with Access(target, REPLACE) as into, Access(source, READ) as out_of:
        if overlap:
            with allocator.scratch(of.nbytes) as scratch:
                _store(allocator, scratch, of.dense(), out_of, of)
                _load(allocator, into, to, scratch, to.dense())
        elif out_of.mirror is None:
            _load(allocator, into, to, out_of.block, of)
        elif into.mirror is None:
            _store(allocator, into.block, to, out_of, of)
        else:
            there, here = window_of(into.mirror, to), window_of(out_of.mirror, of)
            ends = into.mirror, there.rect, out_of.mirror, here.rect
            if not (there.exact and here.exact and allocator.images.between(*ends)):
                with _staged(allocator, out_of.mirror, here) as scratch:
                    _load(allocator, into, to, scratch, here.layout)


def _load(allocator: Allocator, into: Access, to: Layout, block: Block, of: Layout) -> None:
    """From a region of a buffer into a view."""
    if into.mirror is None:
        copy_regions(allocator.device, into.block, to, block, of)
        return
    window = window_of(into.mirror, to)
    if _moves_directly(into.mirror, window, of):
        allocator.images.from_buffer(into.mirror, window.rect, block, of.offset)
    else:
        with _staged(allocator, into.mirror, window, write=True) as scratch:
            copy_regions(allocator.device, scratch, window.layout, block, of)


def _store(allocator: Allocator, block: Block, to: Layout, out_of: Access, of: Layout) -> None:
    """From a view into a region of a buffer."""
    if out_of.mirror is None:
        copy_regions(allocator.device, block, to, out_of.block, of)
        return
    window = window_of(out_of.mirror, of)
    if _moves_directly(out_of.mirror, window, to):
        allocator.images.to_buffer(out_of.mirror, window.rect, block, to.offset)
    elif (
        to.contiguous
        and allocator.images.suits_planes(out_of.mirror, window.rect, to.offset, inward=False)
        and (channel := single_channel(out_of.mirror, window)) is not None
    ):
        planes = Planes(window.rect.height, out_of.mirror.format.channels, channel, channel)
        allocator.images.with_planes(out_of.mirror, window.rect, planes, block, to.offset, False)
    else:
        with _staged(allocator, out_of.mirror, window) as scratch:
            copy_regions(allocator.device, block, to, scratch, window.layout)


def _moves_directly(mirror: Mirror, window: Window, region: Layout) -> bool:
    aligned = region.offset % mirror.format.dtype.itemsize == 0
    return window.exact and region.contiguous and aligned


def fill(target: View, value: Array) -> None:
    """`value` is 0-d, of the view's dtype."""
    allocator, layout = target.storage.allocator, target.layout
    queue, pattern = allocator.device.queue, value.tobytes()
    with Access(target, REPLACE) as access:
        if access.mirror is not None:
            window = window_of(access.mirror, layout)
            same_dtype = layout.dtype == access.mirror.format.dtype
            if (
                window.covered
                and same_dtype
                and allocator.images.fill(access.mirror, window.rect, value)
            ):
                return
        elif layout.stop - layout.start == layout.nbytes:
            buffer, start = locate(access.block)
            is_odd_zero = len(pattern) & len(pattern) - 1 and not any(pattern)  # as in a struct
            shortest = pattern[:1] if is_odd_zero else pattern
            if driver.fill_range(queue, buffer, shortest, start + layout.start, layout.nbytes):
                return
        with allocator.scratch(value.nbytes) as scratch:
            buffer, start = locate(scratch)
            # Unlike an upload, a fill does not wait for the queue.
            if not driver.fill_range(queue, buffer, pattern, start, value.nbytes):
                allocator.runtime.link.write(scratch, 0, as_raw(value))
            _load(allocator, access, layout, scratch, layout.dense(()).broadcast_to(layout.shape))


@contextlib.contextmanager
def _staged(
    allocator: Allocator, mirror: Mirror, window: Window, write: bool = False
) -> Iterator[Block]:
    """A dense copy of the window, which goes back to the image if it is written."""
    with allocator.scratch(window.nbytes) as scratch:
        if not (write and window.covered):
            allocator.images.to_buffer(mirror, window.rect, scratch, 0)
        yield scratch
        if write:
            allocator.images.from_buffer(mirror, window.rect, scratch, 0)
