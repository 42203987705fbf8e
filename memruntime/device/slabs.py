"""The driver's objects behind a pool's slabs, and the handles through which commands reach a block.

Blocks move, so ask for a handle just before the driver call that takes it, after any allocation.
"""

import weakref
from typing import Any, Protocol

import pyopencl as cl

from memruntime.allocators.blocks import WHOLE, Block, Slab
from memruntime.device import driver
from memruntime.device.images import ImageShape, create_image
from memruntime.device.paths import Paths
from memruntime.device.releases import Releases
from memruntime.device.subbuffers import Ranges, SubBuffers
from memruntime.layout.dtypes import Array

OVER_HOST = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
_FEW_HANDLES = 8  # every sub-buffer that lives makes commands on its parent slower
_SHARED_IMAGE_ALIGNMENT = 16
_BYTES_PER_IMAGE_KEPT = 4096


class Maker(Protocol):
    context: cl.Context
    paths: Paths
    alignment: int
    releases: Releases
    sub_buffers: SubBuffers


class Holder(Protocol):
    def drop_handles(self) -> None: ...


class DeviceSlab(Slab):
    """`after` has the events that end all use of it so far, or is None where they are not known."""

    __slots__ = ("after", "holders")

    host: Array | None = None  # its bytes, if the host can address them

    def __init__(self, size: int, image: ImageShape | None = None) -> None:
        super().__init__(size, image)
        self.after: list[cl.Event] | None = []
        self.holders: weakref.WeakSet[Holder] | None = None  # keep handles beyond one command

    def held_by(self, holder: Holder) -> None:
        if self.holders is None:
            self.holders = weakref.WeakSet()
        self.holders.add(holder)

    def recall_handles(self) -> None:
        holders, self.holders = self.holders, None
        for holder in list(holders or ()):
            holder.drop_handles()

    def discard(self) -> None:
        """Drop the driver's objects, and any shared memory, whose users no driver counts."""
        self.recall_handles()


class HostSlab(DeviceSlab):
    """Bytes that have left the device for now."""

    __slots__ = ("host",)

    def __init__(self, host: Array) -> None:
        super().__init__(host.nbytes)
        self.host = host


class ImageSlab(DeviceSlab):
    """An image, which holds the bytes of a Storage from `start` on."""

    __slots__ = ("handle", "start")

    image: ImageShape

    def __init__(self, shape: ImageShape, handle: Any) -> None:
        super().__init__(shape.stored_bytes, shape)
        self.handle = handle
        self.start = 0
        self.after = None

    def discard(self) -> None:
        super().discard()
        self.handle = None


class BufferSlab(DeviceSlab):
    """A buffer. A `foreign` one is the caller's own, who may have sub-buffers of it."""

    __slots__ = (
        "_blocks",
        "_images",
        "_maker",
        "_parts",
        "buffer",
        "foreign",
        "host",
        "in_parts",
        "lent",
    )

    def __init__(
        self, maker: Maker, size: int, buffer: Any, host: Array | None = None, foreign: bool = False
    ) -> None:
        super().__init__(size)
        self._maker = maker
        self.buffer = buffer
        self.host = host
        self.foreign = foreign
        # Commands take each block's own buffer: the slab has many, or another queue may use one.
        self.in_parts = self.lent = False
        self._forget()

    def place(self, block: Block) -> tuple[Any, int]:
        """A buffer for the library's own commands, and the block's offset in it."""
        self.after = None
        if self.in_parts and (own := self.handle(block, 0, block.length)) is not None:
            return own, 0
        return self.buffer, block.offset

    def span(self, start: int, nbytes: int) -> tuple[Any, int]:
        """The same for bytes that are no block's yet, or that include a guard."""
        self.after = None
        if self.in_parts and self._maker.sub_buffers.may_overlap:
            return self.new_range(start, nbytes), 0
        return self.buffer, start

    def handle(self, block: Block, offset: int, nbytes: int) -> Any:
        """A buffer that starts `offset` bytes into the block, or None if there can be none."""
        self.after = None
        start = block.offset + offset
        ranges = self._blocks if nbytes == block.length else self._parts
        known = ranges.known.get(start)
        if known is not None and known[0] == nbytes:
            return known[1]
        del known  # it must not outlive its eviction
        if nbytes == block.length and (block.size == self.size or self.placement == WHOLE):
            return self.buffer
        maker = self._maker
        lone = not maker.sub_buffers.may_overlap
        if start % maker.alignment or (lone and self.foreign):
            return None
        if len(self._blocks.known) >= _FEW_HANDLES:
            self.use_in_parts()
        return ranges.add(start, nbytes, self.new_range, self.recall_handles if lone else _nothing)

    def lend(self, block: Block, offset: int, nbytes: int, borrower: object) -> Any:
        """As `handle`, for outside code, which may use it on any queue while `borrower` lives."""
        handle = self.handle(block, offset, nbytes)
        if handle is self.buffer and nbytes != self.size and self._maker.sub_buffers.may_overlap:
            handle = self.new_range(0, nbytes)  # of exactly the size that was asked for
        if handle is not None and handle is not self.buffer:
            self.use_in_parts()
            self.lent = self.in_parts
            if not self._maker.sub_buffers.may_overlap:
                self._parts.lend(block.offset + offset, borrower)
        return handle

    def use_in_parts(self) -> None:
        self.in_parts = not (self.host is not None and self._maker.paths.shared_ranges)

    def new_range(self, start: int, nbytes: int) -> Any:
        maker = self._maker
        if self.host is not None and maker.paths.shared_ranges:
            return driver.create_buffer(
                maker.context, OVER_HOST, 0, self.host[start : start + nbytes]
            )
        return maker.sub_buffers.create(self.buffer, start, nbytes)

    def image_over(self, block: Block, offset: int, shape: ImageShape, pitch: int = 0) -> Any:
        """An image that is these very bytes, or None if the driver cannot make one here.

        Its rows are dense, or else `pitch` is their `padded_row_bytes`.
        """
        self.after = None
        start, maker = block.offset + offset, self._maker
        image = self._images.get((start, shape, pitch))
        if image is not None:
            return image
        alignment = image_alignment(maker, shape, bool(pitch))
        if self.foreign or not alignment or start % alignment:
            return None
        if self.host is not None and maker.paths.shared_images:
            image = create_image(maker.context, OVER_HOST, shape, self.host[start:][: shape.nbytes])
        elif self.host is None or self.host.ctypes.data % alignment == 0:
            under = self.new_range(start, pitch * shape.whole.height or shape.nbytes)
            image = create_image(maker.context, cl.mem_flags.READ_WRITE, shape, None, under, pitch)
            image.under = under  # OpenCL 1.2 does not promise to retain it
            self.use_in_parts()  # or else a kernel could get it together with its parent
        else:
            return None
        if len(self._images) > min(4096, 64 + self.size // _BYTES_PER_IMAGE_KEPT):
            del self._images[next(iter(self._images))]
        self._images[start, shape, pitch] = image
        return image

    def padded_row_bytes(self, shape: ImageShape) -> int:
        return padded_row_bytes(self._maker, shape)

    def discard(self) -> None:
        super().discard()
        self._forget()
        self.buffer = self.host = None

    def __del__(self) -> None:
        """Its pool went without releasing it."""
        if getattr(self, "host", None) is not None:
            self._maker.releases.hold(self.host)

    def _forget(self) -> None:
        self._blocks = Ranges()
        self._parts = Ranges() if self._maker.sub_buffers.may_overlap else self._blocks
        self._images: dict[tuple[int, ImageShape, int], Any] = {}


def image_alignment(maker: Maker, shape: ImageShape, padded_rows: bool = False) -> int:
    """At which offsets in a slab such an image can be the slab's own bytes; 0 for none."""
    paths, format = maker.paths, shape.format
    if format.padded:
        return 0
    if paths.shared_images:
        return _SHARED_IMAGE_ALIGNMENT
    pitch = paths.image_pitch_texels
    if not pitch or len(shape.extent) > 2 or (shape.extent[0] % pitch and not padded_rows):
        return 0
    return max(maker.alignment, paths.image_base_texels * format.texel_bytes)


def padded_row_bytes(maker: Maker, shape: ImageShape) -> int:
    """The least pitch with which an image can lie over a slab; 0 if it needs none or none helps."""
    if shape.whole.height < 2 or image_alignment(maker, shape):
        return 0
    if not image_alignment(maker, shape, padded_rows=True):
        return 0
    unit = maker.paths.image_pitch_texels * shape.format.texel_bytes
    return shape.row_bytes + -shape.row_bytes % unit


def _nothing() -> None:
    pass
