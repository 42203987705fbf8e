"""Copies between a rectangle of an image and dense bytes, hiding any padding channels."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyopencl as cl

from memruntime.allocators.blocks import MOVABLE, WHOLE, Request
from memruntime.allocators.pool import round_up
from memruntime.device import driver
from memruntime.device.device import Device
from memruntime.device.images import ImageShape, Rect
from memruntime.device.slabs import ImageSlab
from memruntime.errors import OutOfMemoryError
from memruntime.host.copies import copy_host
from memruntime.layout.dtypes import BYTE, Array, as_bytes
from memruntime.storage.heap import Heap, Scratch
from memruntime.storage.runtime import Runtime
from memruntime.storage.shortage import host_array
from memruntime.transfer import imagekernels, link
from memruntime.transfer.imagekernels import Planes


def with_buffer(
    heap: Heap, image: ImageSlab, rect: Rect, block: Any, offset: int, inward: bool
) -> None:
    """To the image if `inward`, and else from it. `offset` is a multiple of the item size."""
    if _in_one_step(heap.device, image, rect, block, offset, inward):
        return
    with contextlib.ExitStack() as stack:
        try:
            wide = stack.enter_context(_scratch_band(heap, image.image, rect, stored=True))
        except OutOfMemoryError:  # views must still agree at the limit
            wide = None
        _in_bands(heap, image, rect, block, offset, wide, inward)


def _in_bands(
    heap: Heap, image: ImageSlab, rect: Rect, block: Any, offset: int, wide: Any, inward: bool
) -> None:
    for at, band in _bands(image.image, rect, heap.device.paths.band_bytes):
        if wide is not None:
            _by_way_of(heap.device, image, band, block, offset + at, wide, inward)
            continue
        data = np.empty(_dense_bytes(image.image, band), BYTE)
        if inward:
            link.exchange(heap.runtime, block, offset + at, data, False)
        _converted_on_host(heap.runtime, image, band, data, inward)
        if not inward:
            link.exchange(heap.runtime, block, offset + at, data, True)


def with_planes(
    device: Device,
    image: ImageSlab,
    rect: Rect,
    planes: Planes,
    block: Any,
    offset: int,
    inward: bool,
) -> bool:
    """Part or join the channels on the way. False, with nothing done, if no kernel can."""
    name, shape = "store" if inward else "load", image.image
    if offset % shape.format.dtype.itemsize or not imagekernels.suit(device, name, shape, rect):
        return False
    buffer, start = block.slab.place(block)
    ends = (buffer, image.handle) if inward else (image.handle, buffer)
    imagekernels.launch(device, name, shape, ends, rect, start + offset, None, planes)
    return True


def with_host(heap: Heap, image: ImageSlab, rect: Rect, data: Array, inward: bool) -> None:
    """`data` is the bytes of exactly the rectangle."""
    if image.image.format.padded and data.nbytes > heap.device.paths.small_bytes:
        with contextlib.suppress(OutOfMemoryError):
            _padded_on_device(heap, image, rect, data, inward)
            return
    _converted_on_host(heap.runtime, image, rect, data, inward)


def start_upload(heap: Heap, image: ImageSlab, rect: Rect, data: Array) -> list[cl.Event]:
    """As `with_host`, but it only enqueues. The events keep `data` alive."""
    format, events = image.image.format, []
    if not format.padded:
        return _start(heap.device, image, rect, data, True)
    with (
        contextlib.suppress(OutOfMemoryError),
        _scratch_band(heap, image.image, rect, False) as band,
    ):
        for at, rows in _bands(image.image, rect, heap.device.paths.band_bytes):
            part = data[at : at + _dense_bytes(image.image, rows)]
            events += link.start(heap.device, band, 0, part, True)
            with_buffer(heap, image, rows, band, 0, True)
        return events
    _converted_on_host(heap.runtime, image, rect, data, True)
    return events


def between(device: Device, target: ImageSlab, to: Rect, source: ImageSlab, of: Rect) -> bool:
    """Copy in flat order between two images. False if that takes a buffer in between."""
    shape, other = target.image, source.image
    if shape.format is not other.format or target is source:
        return False
    if imagekernels.suit(device, "transfer", shape, to) and (
        other.kind == shape.kind or imagekernels.suit(device, "transfer", other, to)
    ):
        ends = source.handle, target.handle
        imagekernels.launch(device, "transfer", shape, ends, to, 0, (other, of))
        return True
    theres, heres = shape.boxes(to), other.boxes(of)
    if shape.kind != other.kind or [box[2] for box in theres] != [box[2] for box in heres]:
        return False
    for (_, there, region), (_, here, _) in zip(theres, heres, strict=True):
        driver.copy_image(device.queue, source.handle, target.handle, here, there, region)
    return True


def fill(device: Device, image: ImageSlab, rect: Rect, value: Array) -> bool:
    """Give every channel one value. False if the driver's conversion might change its bits."""
    format, number = image.image.format, value.item()
    if format.dtype.kind == "f":
        is_normal = np.finfo(format.dtype).tiny <= abs(number) < np.inf
        if not is_normal and value.view(f"u{value.itemsize}"):
            return False
    elif format.normalized:
        if number not in (0, format.one):
            return False
        number /= format.one
    color = [*[number] * format.channels, 0, 0, 0][:3]
    color.append(number if format.channels == 4 else 1)
    packed = np.array(color, {"f": np.float32, "i": np.int32, "ui": np.uint32}[format.access])
    for _, origin, region in image.image.boxes(rect):
        driver.fill_image(device.queue, image.handle, packed, origin, region)
    return True


def _in_one_step(
    device: Device, image: ImageSlab, rect: Rect, block: Any, offset: int, inward: bool
) -> bool:
    """By a kernel or by the driver's copy. False, with nothing done, if neither is to be trusted."""
    shape, paths, name = image.image, device.paths, "store" if inward else "load"
    if paths.image_kernels and imagekernels.suit(device, name, shape, rect, offset):
        buffer, start = block.slab.place(block)
        ends = (buffer, image.handle) if inward else (image.handle, buffer)
        imagekernels.launch(device, name, shape, ends, rect, start + offset)
        return True
    far = paths.short_offsets and block.offset + block.length > driver.SAFE_BYTES
    if shape.format.padded or far or not paths.offset_image_copies:
        return False
    _by_driver(device, image, rect, block, offset, inward)
    return True


def _by_driver(
    device: Device, image: ImageSlab, rect: Rect, block: Any, offset: int, inward: bool
) -> None:
    buffer, start = block.slab.place(block)
    if not device.paths.sub_buffer_image_copies:
        buffer, start = block.slab.buffer, block.offset
    row_bytes = rect.width * image.image.format.stored_texel_bytes
    for done, origin, region in image.image.boxes(rect):
        at = start + offset + done * row_bytes
        if inward:
            driver.buffer_to_image(device.queue, buffer, image.handle, at, origin, region)
        else:
            driver.image_to_buffer(device.queue, image.handle, buffer, origin, region, at)


def _by_way_of(
    device: Device, image: ImageSlab, band: Rect, block: Any, offset: int, wide: Any, inward: bool
) -> None:
    """Through `wide`, which has the texels as the image stores them."""
    format, (buffer, start) = image.image.format, block.slab.place(block)
    ends = (buffer, start + offset), wide.slab.place(wide)
    source: imagekernels.Place
    target: imagekernels.Place
    source, target = ends if inward else ends[::-1]
    if not inward:
        _by_driver(device, image, band, wide, 0, inward)
    if format.padded:
        imagekernels.repack(device, "pad" if inward else "unpad", format, band, source, target)
    else:
        nbytes = _dense_bytes(image.image, band)
        device.streamer.copy_buffer(target[0], target[1], source[0], source[1], nbytes)
    if inward:
        _by_driver(device, image, band, wide, 0, inward)


def _scratch_band(heap: Heap, shape: ImageShape, rect: Rect, stored: bool) -> Scratch:
    """Few distinct sizes, so that a stream of photos does not keep growing the pool."""
    paths, format = heap.device.paths, shape.format
    row_bytes = rect.width * format.texel_bytes
    texels = min(rect.height, max(1, paths.band_bytes // row_bytes)) * rect.width
    nbytes = texels * (format.stored_texel_bytes if stored else format.texel_bytes)
    step = max(1, paths.band_bytes // 3)
    nbytes = nbytes if nbytes < step else round_up(nbytes, step)
    at_zero = stored and (paths.short_offsets or not paths.offset_image_copies)
    return Scratch(heap, Request(0, nbytes, placement=WHOLE if at_zero else MOVABLE), nbytes)


def _padded_on_device(heap: Heap, image: ImageSlab, rect: Rect, data: Array, inward: bool) -> None:
    """Only the caller's channels cross the link, a band at a time through one scratch block."""
    device, shape, rows = heap.device, image.image, data.reshape(rect.height, -1)
    row_bytes = rows.shape[1]
    limit = max(1, device.paths.band_bytes // row_bytes) * row_bytes
    name = "store" if inward else "load"
    with contextlib.ExitStack() as stack:
        block = stack.enter_context(_scratch_band(heap, shape, rect, stored=False))
        by_kernel = imagekernels.suit(device, name, shape, rect)
        wide = by_kernel or stack.enter_context(_scratch_band(heap, shape, rect, stored=True))
        buffer, start = block.slab.place(block)
        ends = (buffer, image.handle) if inward else (image.handle, buffer)

        def move(at: int, part: Array) -> list[cl.Event]:
            whole = _rows(rect, at // row_bytes, part.nbytes // row_bytes)
            if inward:
                event = driver.write_buffer(device.queue, buffer, part, start, None, False)
            if by_kernel:
                imagekernels.launch(device, name, shape, ends, whole, start)
            for done, band in () if by_kernel else _bands(shape, whole, limit):
                _by_way_of(device, image, band, block, done, wide, inward)
            if not inward:
                event = driver.read_buffer(device.queue, buffer, part, start, None, False)
            return [event]

        link.in_parts(heap.runtime, rows, move, inward, limit)


def _converted_on_host(
    runtime: Runtime, image: ImageSlab, rect: Rect, data: Array, inward: bool
) -> None:
    format = image.image.format
    if not format.padded:
        _as_stored(runtime, image, rect, data, inward)
        return
    for at, band in _bands(image.image, rect, runtime.device.paths.band_bytes):
        part = data[at : at + _dense_bytes(image.image, band)]
        if inward:
            _as_stored(runtime, image, band, as_bytes(format.pad(part)), inward)
        else:
            wide = host_array(runtime, (part.size // format.channels * format.stored,), BYTE, False)
            _as_stored(runtime, image, band, wide, inward)
            format.unpad(part, wide)


def _as_stored(runtime: Runtime, image: ImageSlab, rect: Rect, data: Array, inward: bool) -> None:
    queue, paths, shape = runtime.device.queue, runtime.device.paths, image.image
    enqueue = driver.write_image if inward else driver.read_image
    row_bytes = data.nbytes // rect.height
    if data.nbytes < paths.large_bytes:
        # pyopencl holds the GIL through a blocking image transfer, so drain the queue first.
        # NVIDIA takes three times as long over a small one that does not block.
        queue.finish()
        for done, origin, region in shape.boxes(rect):
            enqueue(queue, image.handle, origin, region, data[done * row_bytes :] if done else data)
        return
    if paths.mapped_images:
        for done, origin, region in shape.boxes(rect):
            _mapped(runtime, image, origin, region, data[done * row_bytes :], inward)
        return

    def move(at: int, part: Array) -> list[cl.Event]:
        rows = _rows(rect, at // row_bytes, part.nbytes // row_bytes)
        return _start(runtime.device, image, rows, part, inward)

    plane = shape.extent[1]
    by_planes = (
        not (rect.y % plane or rect.height % plane) and plane * row_bytes <= paths.chunk_bytes
    )
    link.in_parts(runtime, data.reshape(-1, row_bytes * (plane if by_planes else 1)), move, inward)


def _start(
    device: Device, image: ImageSlab, rect: Rect, data: Array, inward: bool
) -> list[cl.Event]:
    enqueue = driver.write_image if inward else driver.read_image
    queue, row_bytes = device.queue, data.nbytes // rect.height
    return [
        enqueue(queue, image.handle, origin, region, data[done * row_bytes :], 0, 0, None, False)
        for done, origin, region in image.image.boxes(rect)
    ]


def _mapped(
    runtime: Runtime, image: ImageSlab, origin: Any, region: Any, data: Array, inward: bool
) -> None:
    queue = runtime.device.queue
    flags = link.map_flags(inward)
    first, event, pitch, plane_pitch = driver.map_image(
        queue, image.handle, flags, origin, region, (1,), BYTE, "C", None, None, False
    )
    try:
        event.wait()
        width, height, depth = (*region, 1)[:3]
        shape = depth, height, width * image.image.format.stored_texel_bytes
        mapped = np.lib.stride_tricks.as_strided(first, shape, (plane_pitch, pitch, 1))
        dense = data[: mapped.size].reshape(shape)
        target, source = (mapped, dense) if inward else (dense, mapped)
        copy_host(target, source, runtime.device.paths.large_bytes)
    finally:
        first.base.release(queue)


def _dense_bytes(shape: ImageShape, rect: Rect) -> int:
    return rect.width * rect.height * shape.format.texel_bytes


def _rows(rect: Rect, first: int, count: int) -> Rect:
    return Rect(rect.x, rect.y + first, rect.width, count)


def _bands(shape: ImageShape, rect: Rect, limit: int) -> Iterator[tuple[int, Rect]]:
    """Single boxes of at most `limit` dense bytes or one row, each with its byte offset."""
    row_bytes, plane = rect.width * shape.format.texel_bytes, shape.extent[1]
    most, done = max(1, limit // row_bytes), 0
    while done < rect.height:
        count = min(most, rect.height - done)
        if (rect.y + done) % plane or count < plane:
            count = min(count, plane - (rect.y + done) % plane)
        else:
            count -= count % plane
        yield done * row_bytes, _rows(rect, done, count)
        done += count
