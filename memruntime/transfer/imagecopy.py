"""Copies between a rectangle of an image and dense bytes, hiding any padding channels."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import pyopencl as cl

from memruntime.allocators.blocks import Block
from memruntime.allocators.pool import round_up
from memruntime.device import driver
from memruntime.device.device import Device
from memruntime.device.formats import Format
from memruntime.device.memory import locate
from memruntime.errors import OutOfMemoryError
from memruntime.host.workers import copy_host
from memruntime.layout.dtypes import BYTE, Array, as_bytes
from memruntime.transfer.imagekernels import ImageKernels, Planes, Rect
from memruntime.transfer.link import Link

Scratch = Callable[[int], contextlib.AbstractContextManager[Block]]


class Picture(Protocol):
    image: Any
    format: Format


class ImageCopier:
    def __init__(self, device: Device, link: Link, kernels: ImageKernels, scratch: Scratch) -> None:
        self._paths = device.paths
        self._queue = device.queue
        self._finish = device.finish
        self._link = link
        self._kernels = kernels
        self._scratch = scratch

    def from_buffer(self, picture: Picture, rect: Rect, block: Block, offset: int) -> None:
        self.with_buffer(picture, rect, block, offset, inward=True)

    def to_buffer(self, picture: Picture, rect: Rect, block: Block, offset: int) -> None:
        self.with_buffer(picture, rect, block, offset, inward=False)

    def suits_planes(self, picture: Picture, rect: Rect, offset: int, inward: bool) -> bool:
        format = picture.format
        nbytes = rect.width * rect.height * format.texel_bytes
        aligned = offset % format.dtype.itemsize == 0
        return aligned and self._kernels.suit("store" if inward else "load", format, nbytes)

    def with_planes(
        self, picture: Picture, rect: Rect, planes: Planes, block: Block, offset: int, inward: bool
    ) -> None:
        """Part or join the channels on the way, where `suits_planes` allows."""
        buffer, start = locate(block)
        name, *ends = (
            ("store", buffer, picture.image) if inward else ("load", picture.image, buffer)
        )
        self._kernels.launch(
            name, picture.format, ends[0], ends[1], rect, start + offset, None, planes
        )

    def from_host(self, picture: Picture, rect: Rect, array: Array) -> None:
        """`array` is C-contiguous and holds exactly the rectangle."""
        self.with_host(picture, rect, as_bytes(array), inward=True)

    def to_host(self, picture: Picture, rect: Rect, array: Array) -> None:
        self.with_host(picture, rect, as_bytes(array), inward=False)

    def between(self, target: Picture, to: Rect, source: Picture, of: Rect) -> bool:
        """Copy in flat order between two images. False if that takes a buffer in between."""
        format = target.format
        if format is not source.format or target is source:
            return False
        nbytes = to.width * to.height * format.texel_bytes
        if self._kernels.suit("transfer", format, nbytes):
            self._kernels.launch("transfer", format, source.image, target.image, to, 0, of)
        elif to.width == of.width:
            driver.copy_image(self._queue, source.image, target.image, of[:2], to[:2], to[2:])
        else:
            return False
        return True

    def fill(self, picture: Picture, rect: Rect, value: Array) -> bool:
        """Give every channel one value. False if the driver's conversion might change its bits."""
        format = picture.format
        number = value.item()
        if format.dtype.kind == "f":
            if value.view(f"u{value.itemsize}") and not (
                np.finfo(format.dtype).tiny <= abs(number) < np.inf
            ):
                return False
        elif format.normalized:
            if number not in (0, format.one):
                return False
            number /= format.one
        color = [*[number] * format.channels, 0, 0, 0][:3]
        color.append(number if format.channels == 4 else 1)
        kind = {"f": np.float32, "i": np.int32, "ui": np.uint32}[format.access]
        driver.fill_image(self._queue, picture.image, np.array(color, kind), rect[:2], rect[2:])
        return True

    def with_buffer(
        self, picture: Picture, rect: Rect, block: Block, offset: int, inward: bool
    ) -> None:
        format = picture.format
        buffer, start = locate(block)
        if not format.padded:
            if self._paths.image_kernels:
                self._move(picture, rect, (buffer, start + offset), None, inward)
            else:
                self._by_driver(picture, rect, buffer, start + offset, inward)
            return
        nbytes = rect.width * rect.height * format.texel_bytes
        try:
            with self._widening(picture, rect, start + offset, inward) as wide:
                for done, band in _bands(rect, format, self._paths.band_bytes if wide else nbytes):
                    self._move(picture, band, (buffer, start + offset + done), wide, inward)
        except OutOfMemoryError:
            # Views must still agree at the limit, so go by way of the host.
            data = np.empty(nbytes, BYTE)
            if inward:
                self._link.read(block, offset, data)
            self._padded_on_host(picture, rect, data, inward)
            if not inward:
                self._link.write(block, offset, data)

    @contextlib.contextmanager
    def _widening(
        self, picture: Picture, rect: Rect, start: int, inward: bool
    ) -> Iterator[Block | None]:
        """Scratch for one padded band, if this move needs it."""
        format = picture.format
        band = next(_bands(rect, format, self._paths.band_bytes))[1]
        texels = band.width * band.height
        name = "store" if inward else "load"
        if self._kernels.suit(name, format, texels * format.texel_bytes, start):
            yield None
        else:
            with self._scratch(self._scratch_size(texels * format.stored_texel_bytes)) as wide:
                yield wide

    def _scratch_size(self, nbytes: int) -> int:
        """Few distinct sizes, so that a stream of photos does not keep growing the pool."""
        step = max(1, self._paths.band_bytes // 3)
        return nbytes if nbytes < step else round_up(nbytes, step)

    def _move(
        self, picture: Picture, rect: Rect, dense: tuple[Any, int], wide: Block | None, inward: bool
    ) -> None:
        format, image, kernels = picture.format, picture.image, self._kernels
        if wide is None:
            name = "store" if inward else "load"
            nbytes = rect.width * rect.height * format.texel_bytes
            if format.padded or kernels.suit(name, format, nbytes, dense[1]):
                ends = (dense[0], image) if inward else (image, dense[0])
                kernels.launch(name, format, *ends, rect, dense[1])
                return
        stored = dense if wide is None else locate(wide)
        if inward and wide is not None:
            kernels.repack("pad", format, rect, dense, stored)
        self._by_driver(picture, rect, *stored, inward)
        if not inward and wide is not None:
            kernels.repack("unpad", format, rect, stored, dense)

    def _by_driver(
        self, picture: Picture, rect: Rect, buffer: Any, start: int, inward: bool
    ) -> None:
        x, y, width, height = rect
        row_bytes = width * picture.format.stored_texel_bytes
        if start + row_bytes * height > driver.SAFE_BYTES and self._paths.short_offsets:
            self._by_detour(picture, rect, buffer, start, inward)
        elif inward:
            driver.buffer_to_image(
                self._queue, buffer, picture.image, start, (x, y), (width, height)
            )
        else:
            driver.image_to_buffer(
                self._queue, picture.image, buffer, (x, y), (width, height), start
            )

    def _by_detour(
        self, picture: Picture, rect: Rect, buffer: Any, start: int, inward: bool
    ) -> None:
        """Through a small buffer of its own, since pooled scratch could lie just as far in."""
        queue, row_bytes = self._queue, rect.width * picture.format.stored_texel_bytes
        step = min(rect.height, max(1, driver.SAFE_BYTES // 128 // row_bytes)) * row_bytes
        near = driver.create_buffer(queue.context, cl.mem_flags.READ_WRITE, step)
        for done in range(0, row_bytes * rect.height, step):
            nbytes = min(step, row_bytes * rect.height - done)
            if inward:
                driver.copy_buffer(queue, buffer, near, nbytes, start + done, 0)
            self._by_driver(picture, _band(rect, row_bytes, done, nbytes), near, 0, inward)
            if not inward:
                driver.copy_buffer(queue, near, buffer, nbytes, 0, start + done)

    def with_host(self, picture: Picture, rect: Rect, data: Array, inward: bool) -> None:
        if not picture.format.padded:
            self._unpadded(picture.image, rect, data, inward)
            return
        if data.nbytes > self._paths.small_bytes:
            with contextlib.suppress(OutOfMemoryError):
                self._padded_on_device(picture, rect, data, inward)
                return
        self._padded_on_host(picture, rect, data, inward)

    def _unpadded(self, image: Any, rect: Rect, data: Array, inward: bool) -> None:
        queue, paths = self._queue, self._paths
        enqueue = driver.write_image if inward else driver.read_image
        if data.nbytes < paths.large_bytes:
            # pyopencl holds the GIL through a blocking image transfer, so drain the queue first.
            # NVIDIA takes three times as long over a small one that does not block.
            self._finish()
            enqueue(queue, image, rect[:2], rect[2:], data)
            return
        rows = data.reshape(rect.height, -1)
        if paths.mapped_images:
            self._mapped(image, rect, rows, inward)
            return

        def move(at: int, part: Array) -> Any:
            band = _band(rect, rows.shape[1], at, part.nbytes)
            return enqueue(queue, image, band[:2], band[2:], part, 0, 0, None, False)

        (self._link.send if inward else self._link.receive)(rows, move)

    def _mapped(self, image: Any, rect: Rect, rows: Array, inward: bool) -> None:
        flags = cl.map_flags.WRITE_INVALIDATE_REGION if inward else cl.map_flags.READ
        first, event, pitch, _ = driver.map_image(
            self._queue, image, flags, rect[:2], rect[2:], (1,), BYTE, "C", None, None, False
        )
        try:
            event.wait()
            mapped = np.lib.stride_tricks.as_strided(first, rows.shape, (pitch, 1))
            target, source = (mapped, rows) if inward else (rows, mapped)
            copy_host(target, source, self._paths.large_bytes)
        finally:
            first.base.release(self._queue)

    def _padded_on_host(self, picture: Picture, rect: Rect, data: Array, inward: bool) -> None:
        format = picture.format
        if inward:
            self._unpadded(picture.image, rect, as_bytes(format.pad(data)), inward)
        else:
            wide = np.empty(data.nbytes // format.channels * format.stored, BYTE)
            self._unpadded(picture.image, rect, wide, inward)
            format.unpad(data, wide)

    def _padded_on_device(self, picture: Picture, rect: Rect, data: Array, inward: bool) -> None:
        """Only the caller's channels cross the link, a band at a time through one scratch block."""
        rows, queue = data.reshape(rect.height, -1), self._queue
        row_bytes = rows.shape[1]
        limit = next(_bands(rect, picture.format, self._paths.band_bytes))[1].height * row_bytes
        with (
            self._scratch(self._scratch_size(limit)) as block,
            self._widening(picture, rect, 0, inward) as wide,
        ):
            buffer, start = dense = locate(block)

            def move(at: int, part: Array) -> Any:
                band = _band(rect, row_bytes, at, part.nbytes)
                if inward:
                    event = driver.write_buffer(queue, buffer, part, start, None, False)
                self._move(picture, band, dense, wide, inward)
                if not inward:
                    event = driver.read_buffer(queue, buffer, part, start, None, False)
                return event

            (self._link.send if inward else self._link.receive)(rows, move, limit)


def _band(rect: Rect, row_bytes: int, at: int, nbytes: int) -> Rect:
    return Rect(rect.x, rect.y + at // row_bytes, rect.width, nbytes // row_bytes)


def _bands(rect: Rect, format: Format, limit: int) -> Iterator[tuple[int, Rect]]:
    """Runs of whole rows, of at most `limit` dense bytes or one row, each with its byte offset."""
    row_bytes = rect.width * format.texel_bytes
    total, step = rect.height * row_bytes, max(1, limit // row_bytes) * row_bytes
    for at in range(0, total, step):
        yield at, _band(rect, row_bytes, at, min(step, total - at))
