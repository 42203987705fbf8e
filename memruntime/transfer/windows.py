"""The smallest rectangle of an image that holds a view derived from it."""

from __future__ import annotations

from typing import NamedTuple

from memruntime.layout.layout import Layout
from memruntime.layout.strides import merged_axes, reach
from memruntime.storage.mirrors import Mirror
from memruntime.transfer.imagekernels import Rect


class Window(NamedTuple):
    rect: Rect
    nbytes: int  # of the rectangle, without padding
    layout: Layout  # the view, within a dense copy of the rectangle
    covered: bool  # the view has all of its bytes
    exact: bool  # and in the same order


def window_of(mirror: Mirror, layout: Layout) -> Window:
    known: tuple[Layout, Window] | None = mirror.window
    if known is None or known[0] is not layout:
        known = mirror.window = layout, _find_window(mirror, layout)
    return known[1]


def single_channel(mirror: Mirror, window: Window) -> int | None:
    """The channel, if the view is one channel of every texel of its window, in their order."""
    layout, format = window.layout, mirror.format
    texels, size = window.rect.width * window.rect.height, format.dtype.itemsize
    run = [(texels, format.texel_bytes, format.texel_bytes)]
    fits = layout.dtype.itemsize == size and layout.offset % size == 0
    in_order = merged_axes(layout.shape, layout.strides, layout.strides) == run
    return layout.offset // size if fits and in_order else None


def _find_window(mirror: Mirror, layout: Layout) -> Window:
    row_bytes, texel = mirror.row_bytes, mirror.format.texel_bytes
    if layout.contiguous and layout.nbytes == mirror.stop - mirror.start:
        at_zero = layout.dense() if layout.offset else layout
        return Window(mirror.whole, layout.nbytes, at_zero, True, True)
    top = (layout.start - mirror.start) // row_bytes
    bottom = -((mirror.start - layout.stop) // row_bytes)
    row, column = divmod(layout.offset - mirror.start, row_bytes)
    # Split each stride into whole rows and a rest. If the rests never leave a row, crop the columns.
    downs = [
        stride // row_bytes if stride >= 0 else -(-stride // row_bytes) for stride in layout.strides
    ]
    rests = tuple(s - down * row_bytes for s, down in zip(layout.strides, downs, strict=True))
    below, above = reach(layout.shape, rests)
    first, last = column + below, column + above + layout.dtype.itemsize
    left, right = (first // texel, -(-last // texel))
    if first < 0 or last > row_bytes:
        left, right = 0, mirror.whole.width
    pitch = (right - left) * texel
    inside = layout.derive(
        layout.shape,
        tuple(down * pitch + rest for down, rest in zip(downs, rests, strict=True)),
        (row - top) * pitch + column - left * texel,
    )
    nbytes = (bottom - top) * pitch
    covered = layout.nbytes == nbytes
    rect = Rect(left, top, right - left, bottom - top)
    return Window(rect, nbytes, inside, covered, covered and inside.contiguous)
