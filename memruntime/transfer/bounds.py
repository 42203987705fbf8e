"""The smallest rectangle of an image that holds a view of its bytes."""

import functools
from typing import Any, NamedTuple

from memruntime.device.images import ImageShape, Rect
from memruntime.device.slabs import ImageSlab
from memruntime.layout.form import Form
from memruntime.layout.layout import Layout, placed
from memruntime.layout.strides import merged_axes, reach


class Bounds(NamedTuple):
    rect: Rect
    nbytes: int  # of the rectangle, without padding
    layout: Layout  # the view, within a dense copy of the rectangle
    covered: bool  # the view has all of its bytes
    exact: bool  # and in the same order


def bounds_of(slab: ImageSlab, layout: Layout) -> Bounds:
    return _bounds(slab.image, layout.form, layout.offset - slab.start)


def exact_rect(slab: ImageSlab, layout: Layout) -> Rect | None:
    """The rectangle, if the view is its bytes in their order."""
    if layout.contiguous and layout.nbytes == slab.image.nbytes:
        return slab.image.whole
    bounds = bounds_of(slab, layout)
    return bounds.rect if bounds.exact else None


def image_in_place(block: Any, layout: Layout, shape: ImageShape, or_larger: bool = False) -> Any:
    """An image of exactly this texture view with no copy, or None. A larger one has it at 0, 0."""
    slab = block.slab
    if slab.image is None:
        if layout.contiguous:
            return slab.image_over(block, layout.offset, shape)
        pitch, size = slab.padded_row_bytes(shape), layout.dtype.itemsize
        rows = [(shape.whole.height, pitch, pitch), (shape.row_bytes // size, size, size)]
        fits = pitch and layout.offset + shape.whole.height * pitch <= block.length
        if fits and merged_axes(layout.shape, layout.strides, layout.strides) == rows:
            return slab.image_over(block, layout.offset, shape, pitch)
        return None
    if slab.image == shape and layout.contiguous and layout.offset == slab.start:
        return slab.handle
    rect = rect_of_texels(slab, layout, shape) if slab.image.kind == shape.kind else None
    if rect is None or rect[:2] != (0, 0):
        return None
    flat = len(shape.extent) == 2
    return slab.handle if slab.image.extent == shape.extent or (or_larger and flat) else None


def rect_of_texels(slab: ImageSlab, layout: Layout, shape: ImageShape) -> Rect | None:
    """The rectangle, if a kernel finds in it what it would in an image of that shape."""
    alike = shape.format is slab.image.format or _same_texels(shape, slab.image)
    rect = exact_rect(slab, layout) if alike else None
    return rect if rect and rect[2:] == shape.whole[2:] else None


def single_channel(slab: ImageSlab, bounds: Bounds) -> int | None:
    """The channel, if the view is one channel of every texel of its rectangle, in their order."""
    layout, format = bounds.layout, slab.image.format
    texels, size = bounds.rect.width * bounds.rect.height, format.dtype.itemsize
    run = [(texels, format.texel_bytes, format.texel_bytes)]
    fits = layout.dtype.itemsize == size and layout.offset % size == 0
    in_order = merged_axes(layout.shape, layout.strides, layout.strides) == run
    return layout.offset // size if fits and in_order else None


def _same_texels(first: ImageShape, second: ImageShape) -> bool:
    """An adopted image has a format of its own, which may be narrower than ours would be."""
    a, b = first.format, second.format
    return (a.dtype, a.normalized, a.channels) == (b.dtype, b.normalized, b.channels)


@functools.lru_cache(maxsize=1024)
def _bounds(shape: ImageShape, form: Form, offset: int) -> Bounds:
    layout, row_bytes, texel = placed(form, offset), shape.row_bytes, shape.format.texel_bytes
    top, bottom = layout.start // row_bytes, -(-layout.stop // row_bytes)
    if layout.contiguous and not (offset % row_bytes or layout.nbytes % row_bytes):
        rows = Rect(0, top, shape.whole.width, bottom - top)
        return Bounds(rows, layout.nbytes, placed(form, 0), True, True)
    row, column = divmod(offset, row_bytes)
    # Split each stride into whole rows and a rest. If the rests never leave a row, crop the columns.
    downs = [
        stride // row_bytes if stride >= 0 else -(-stride // row_bytes) for stride in layout.strides
    ]
    rests = tuple(s - down * row_bytes for s, down in zip(layout.strides, downs, strict=True))
    below, above = reach(layout.shape, rests)
    first, last = column + below, column + above + layout.dtype.itemsize
    left, right = (first // texel, -(-last // texel))
    if first < 0 or last > row_bytes:
        left, right = 0, shape.whole.width
    pitch = (right - left) * texel
    inside = layout.derive(
        layout.shape,
        tuple(down * pitch + rest for down, rest in zip(downs, rests, strict=True)),
        (row - top) * pitch + column - left * texel,
    )
    nbytes = (bottom - top) * pitch
    covered = layout.nbytes == nbytes
    rect = Rect(left, top, right - left, bottom - top)
    return Bounds(rect, nbytes, inside, covered, covered and inside.contiguous)
