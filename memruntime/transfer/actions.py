"""Uploads, downloads, copies and fills between blocks, each a buffer's or an image's.

Shapes and dtypes are already checked, and no view is empty. A view of an image that is no plain
rectangle goes through a dense copy of its bounds, where the code for buffers serves it.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from memruntime.device import driver
from memruntime.device.device import Device, join_queues
from memruntime.device.images import Rect
from memruntime.device.slabs import HostSlab
from memruntime.errors import OutOfMemoryError
from memruntime.host import in_flight
from memruntime.host.arrays import as_raw, assign
from memruntime.host.copies import copy_host, pieces
from memruntime.host.limits import compiler_has_room
from memruntime.layout.dtypes import BYTE, Array, as_bytes
from memruntime.layout.layout import Layout, layout_of
from memruntime.layout.overlap import Key, cut, safe_order, share_bytes
from memruntime.layout.scopes import VOLUME
from memruntime.storage.commands import COPIES, DOWNLOADS, UPLOADS, Action
from memruntime.storage.heap import Heap
from memruntime.storage.shortage import host_array
from memruntime.storage.storage import View
from memruntime.transfer import images, link
from memruntime.transfer.bounds import Bounds, bounds_of, exact_rect, single_channel
from memruntime.transfer.buffers import copy_regions
from memruntime.transfer.imagekernels import Planes
from memruntime.transfer.rearranging import in_memory_order, over_bytes, read_region, write_region


def exchange(heap: Heap, block: Any, layout: Layout, array: Array, inward: bool) -> None:
    """An upload if `inward`, and else a download. The array is in native byte order."""
    slab = block.slab
    if slab.image is None:
        if layout.contiguous and array.flags.c_contiguous and array.dtype.names is None:
            link.exchange(heap.runtime, block, layout.offset, array, inward)
        else:  # NumPy would skip the padding of a struct
            (write_region if inward else read_region)(heap, block, layout, as_raw(array))
        return
    rect = exact_rect(slab, layout)
    if rect is not None and array.flags.c_contiguous:
        images.with_host(heap, slab, rect, as_bytes(array), inward)
        return
    array, small = as_raw(array), heap.device.paths.small_bytes
    if inward and rect is not None and layout.nbytes <= small:
        images.with_host(heap, slab, rect, as_bytes(array.copy()), inward)
    elif inward:
        for key, scratch, inside in _staged(heap, block, layout, write=True):
            write_region(heap, scratch, inside, array[key])
    else:
        if bounds_of(slab, layout).nbytes > small:
            with contextlib.suppress(OutOfMemoryError):
                for key, scratch, inside in _staged(heap, block, layout):
                    read_region(heap, scratch, inside, array[key])
                return
        for key, bounds in _parts(block, layout, max(small, heap.most_scratch)):
            data = np.empty(bounds.nbytes, BYTE)
            images.with_host(heap, slab, bounds.rect, data, inward)
            array[key] = over_bytes(data, bounds.layout, array)


def copy_blocks(heap: Heap, into: Any, to: Layout, out_of: Any, of: Layout) -> None:
    """The views have one shape, and overlap as they like."""
    if into is out_of and share_bytes(to, of):
        _copy_overlapping(heap, into, to, of)
    elif out_of.slab.image is None:
        if into.slab.image is None:
            copy_regions(heap.device, into, to, out_of, of)
        elif (rect := _direct_rect(into, to, of)) is not None:
            images.with_buffer(heap, into.slab, rect, out_of, of.offset, True)
        else:
            for key, scratch, inside in _staged(heap, into, to, write=True):
                copy_regions(heap.device, scratch, inside, out_of, of[key])
    elif not _out_of_image(heap, into, to, out_of, of):
        for key, scratch, inside in _staged(heap, out_of, of):
            copy_blocks(heap, into, to[key], scratch, inside)


def sync(heap: Heap, target: Any, source: Any, start: int, stop: int) -> None:
    """Between two replicas of a Storage: a buffer and an image, or either and the host."""
    traffic, nbytes = heap.runtime.traffic, stop - start
    host = source if type(source.slab) is HostSlab else None
    host = target if type(target.slab) is HostSlab else host
    image = target if target.slab.image else source
    if host is None and image.slab.image:
        slab, inward = image.slab, image is target
        first, rows = (start - slab.start) // slab.image.row_bytes, nbytes // slab.image.row_bytes
        rect = Rect(0, first, slab.image.whole.width, rows)
        images.with_buffer(heap, slab, rect, source if inward else target, start, inward)
        traffic.syncs_to_image += inward
        traffic.syncs_to_buffer += not inward
        traffic.synced_bytes += nbytes
        return
    span = layout_of(nbytes, BYTE, offset=start)
    if host is None:
        copy_regions(heap.device, target, span, source, span)
    elif host is source:
        _restore(heap, target, span, host.slab.host[start:stop])
        traffic.add_hidden("uploaded_bytes", nbytes)
    else:
        if in_flight.readers.classes:  # a copy that was to read them while they were spilled
            in_flight.wait_for(host.slab.host[start:stop], write=True)
        exchange(heap, source, span, host.slab.host[start:stop], False)
        traffic.add_hidden("downloaded_bytes", nbytes)


def _restore(heap: Heap, block: Any, span: Layout, data: Array) -> None:
    """Spilled bytes come back in queue order. Only a download, which waits, changes them."""
    slab, releases, events = block.slab, heap.device.memory.releases, []
    releases.collect()
    try:
        if slab.image is None:
            events = link.start(heap.device, block, span.offset, data, True)
        else:
            events = images.start_upload(heap, slab, bounds_of(slab, span).rect, data)
    finally:
        releases.hold((data, events))  # dropping an event would wait for the queue


def _direct_rect(image: Any, layout: Layout, region: Layout) -> Rect | None:
    aligned = region.offset % image.slab.image.format.dtype.itemsize == 0
    return exact_rect(image.slab, layout) if aligned and region.contiguous else None


def _out_of_image(heap: Heap, into: Any, to: Layout, out_of: Any, of: Layout) -> bool:
    """In one step, if there is a way."""
    device, slab = heap.device, out_of.slab
    if into.slab.image is not None:
        there, here = exact_rect(into.slab, to), exact_rect(slab, of)
        return bool(there and here and images.between(device, into.slab, there, slab, here))
    if (rect := _direct_rect(out_of, of, to)) is not None:
        images.with_buffer(heap, slab, rect, into, to.offset, False)
        return True
    bounds = bounds_of(slab, of)
    channel = single_channel(slab, bounds) if to.contiguous and device.paths.image_kernels else None
    if channel is None:
        return False
    planes = Planes(bounds.rect.height, slab.image.format.channels, channel, channel)
    return images.with_planes(device, slab, bounds.rect, planes, into, to.offset, False)


def _copy_overlapping(heap: Heap, block: Any, to: Layout, of: Layout) -> None:
    """Through scratch: in parts where some order of them is safe, and through the host if need be."""
    if (to.offset, to.strides) == (of.offset, of.strides):
        return
    distinct = of[tuple(slice(None if stride else 1) for stride in of.strides)]
    size, room = of.dtype.itemsize, heap.room()
    keys = safe_order(to, of, room // size) if distinct.nbytes > room else None
    parts = [(to[key], of[key]) for key in keys] if keys else [(to, distinct)]
    with contextlib.ExitStack() as stack:
        try:
            scratch = stack.enter_context(heap.scratch(max(part.nbytes for _, part in parts)))
        except OutOfMemoryError:
            scratch = None
        for there, here in parts:
            if scratch is None:
                data = host_array(heap.runtime, here.shape, here.dtype, False)
                exchange(heap, block, here, data, False)
                exchange(heap, block, there, np.broadcast_to(as_raw(data), there.shape), True)
            else:
                copy_blocks(heap, scratch, here.dense(), block, here)
                copy_blocks(heap, block, there, scratch, here.dense().broadcast_to(there.shape))


def _parts(image: Any, layout: Layout, room: int) -> Iterator[tuple[Any, Bounds]]:
    """Parts of the view whose bounds take at most `room` bytes."""
    slab = image.slab
    if (whole := bounds_of(slab, layout)).nbytes <= room:
        yield (...,), whole
        return
    key: Key
    for key in cut(layout, lambda part: bounds_of(slab, part).nbytes <= room):
        yield key, bounds_of(slab, layout[key])


def _staged(
    heap: Heap, image: Any, layout: Layout, write: bool = False
) -> Iterator[tuple[Any, Any, Layout]]:
    """Each part of the view in a dense copy of its bounds, which goes back if it is written."""
    slab = image.slab
    one_element = 2 * slab.image.row_bytes + layout.dtype.itemsize
    with heap.some_scratch(bounds_of(slab, layout).nbytes, one_element) as scratch:
        for key, bounds in _parts(image, layout, scratch.length):
            yield from _staged_part(heap, slab, key, bounds, scratch, write)


def _staged_part(
    heap: Heap, slab: Any, key: Any, bounds: Bounds, scratch: Any, write: bool
) -> Iterator[tuple[Any, Any, Layout]]:
    if not (write and bounds.covered):
        images.with_buffer(heap, slab, bounds.rect, scratch, 0, False)
    yield key, scratch, bounds.layout
    if write:
        images.with_buffer(heap, slab, bounds.rect, scratch, 0, True)


def _upload(blocks: list[Any], views: Sequence[View], array: Array) -> None:
    layout, storage = views[0].layout, views[0].storage
    if storage.replicas is not None and storage.replicas.may_hold(array):
        array = as_raw(array).copy().view(array.dtype)
    if array.dtype is layout.dtype or array.dtype == layout.dtype:
        exchange(storage.allocator, blocks[0], layout, array, True)
        return
    heap, (array, layout) = storage.allocator, in_memory_order(array, layout)
    paths = heap.device.paths  # the other byte order: a part at a time
    for key in pieces(array.shape, array.itemsize, min(heap.most_scratch, 4 * paths.chunk_bytes)):
        part = array[key]
        native = host_array(
            heap.runtime, part.shape, layout.dtype, part.nbytes >= paths.pooled_bytes
        )
        if part.dtype.names:
            assign(native, part)
        else:
            copy_host(native, part, paths.large_bytes // 2)
        exchange(heap, blocks[0], layout[key], native, True)


def _download(blocks: list[Any], views: Sequence[View], array: Array) -> None:
    layout, storage = views[0].layout, views[0].storage
    if storage.replicas is None or not storage.replicas.may_hold(array):
        exchange(storage.allocator, blocks[0], layout, array, False)
        return
    apart = host_array(storage.allocator.runtime, array.shape, array.dtype, False)
    exchange(storage.allocator, blocks[0], layout, apart, False)
    assign(array, apart)


def _copy(blocks: list[Any], views: Sequence[View], detail: None) -> None:
    target = views[0]
    copy_blocks(target.storage.allocator, blocks[0], target.layout, blocks[1], views[1].layout)


def _copy_from_peer(blocks: list[Any], views: Sequence[View], detail: Any) -> None:
    """The detail is another manager's dense block, and the queue that fills it."""
    heap, layout = views[0].storage.allocator, views[0].layout
    join_queues(heap.device.queue, detail[1])
    copy_blocks(heap, blocks[0], layout, detail[0], layout.dense())


def _takes_every_core(device: Device, layout: Layout) -> bool:
    """A CPU driver's own fill runs on one."""
    streamer, nbytes = device.streamer, layout.nbytes
    return nbytes >= streamer.from_bytes and streamer.takes(nbytes) and compiler_has_room()


def _fill(blocks: list[Any], views: Sequence[View], pattern: bytes) -> None:
    block, layout, heap = blocks[0], views[0].layout, views[0].storage.allocator
    slab, device = block.slab, heap.device
    if slab.image is not None:
        bounds, value = bounds_of(slab, layout), np.frombuffer(pattern, layout.dtype)
        if slab.image.kind == VOLUME and device.paths.volume_fills_wait:
            with contextlib.suppress(OutOfMemoryError):
                return _fill_by_copy(heap, block, layout, pattern)
        alike = bounds.covered and layout.dtype == slab.image.format.dtype
        if alike and images.fill(device, slab, bounds.rect, value):
            return
    elif layout.stop - layout.start == layout.nbytes and not _takes_every_core(device, layout):
        buffer, start = slab.place(block)
        is_odd_zero = len(pattern) & len(pattern) - 1 and not any(pattern)  # as in a struct
        shortest = pattern[:1] if is_odd_zero else pattern
        if driver.fill_range(device.queue, buffer, shortest, start + layout.start, layout.nbytes):
            return
    _fill_by_copy(heap, block, layout, pattern)


def _fill_by_copy(heap: Heap, block: Any, layout: Layout, pattern: bytes) -> None:
    device = heap.device
    with heap.scratch(len(pattern)) as scratch:
        buffer, start = scratch.slab.place(scratch)
        if not driver.fill_range(device.queue, buffer, pattern, start, len(pattern)):
            event = driver.write_buffer(device.queue, buffer, pattern, start, None, False)
            device.memory.releases.hold(event)  # dropping it would wait for the queue
            device.memory.releases.collect()
        copy_blocks(heap, block, layout, scratch, layout.dense(()).broadcast_to(layout.shape))


UPLOAD = Action("upload", _upload, UPLOADS)
DOWNLOAD = Action("download", _download, DOWNLOADS)
COPY = Action("copy", _copy, COPIES)
COPY_FROM_PEER = Action("copy", _copy_from_peer, COPIES)
FILL = Action("fill", _fill)
