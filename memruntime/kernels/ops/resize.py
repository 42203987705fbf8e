"""Bilinear resizing of photos."""

from __future__ import annotations

import struct
from math import prod
from pathlib import Path

import numpy as np

from memruntime.errors import ArgumentError, DTypeError
from memruntime.kernels.batch import Operand, Spec, layouts
from memruntime.kernels.context import KernelContext
from memruntime.kernels.ops.dispatch import Function, c_type, launch
from memruntime.kernels.ops.staging import as_buffer, filled, scratch_for
from memruntime.kernels.protocol import Kernel, Requirements, only_input
from memruntime.layout.dtypes import Array
from memruntime.layout.layout import Layout, layout_of
from memruntime.layout.scopes import GLOBAL
from memruntime.layout.strides import Shape, ShapeLike, integers
from memruntime.tensor import Tensor
from memruntime.transfer.imagekernels import Rect
from memruntime.transfer.windows import window_of

_RESIZE = Function(Path(__file__).with_suffix(".cl"), "resize", cpu_run=2048)
_PLAN = struct.Struct("5q6i2f")
_MAX_SIDE = 1 << 23  # beyond it, float32 cannot name the centre of a pixel


class Resize(Kernel):
    """`resize(x, (height, width))` gives float32, with pixel centres at halves and edges repeated.

    `x` is (H, W), (H, W, C) or (N, H, W, C) with up to 4 channels, or a batch of photos, which gives
    one stacked tensor. A texture is read through the sampler, so a normalized one gives 0 to 1.
    `normalize=True` reads a buffer of integers in the same way.
    """

    takes_any_size = True

    def setup(
        self,
        context: KernelContext,
        inputs: list[Spec],
        size: ShapeLike,
        scope: str = GLOBAL,
        *,
        normalize: bool = False,
    ) -> Requirements:
        spec, sides = only_input(self, inputs), integers(size, "resize: the size")
        if len(sides) != 2 or not 0 < min(sides) <= max(sides) <= _MAX_SIDE:
            raise ArgumentError(
                f"resize: the size is (height, width), 1 to {_MAX_SIDE}, not {size}"
            )
        for photo in layouts(spec):
            _check_photo(context, photo)
        if isinstance(spec, Layout):
            stack, _, channels = _split(spec.shape)
        else:
            kinds = {photo.shape[2:] for photo in spec}
            if len(kinds) != 1 or spec[0].ndim > 3:
                raise ArgumentError(
                    "resize: a batch needs one or more single photos with the same channels, "
                    f"not shapes {[photo.shape for photo in spec]}"
                )
            stack, channels = (len(spec),), kinds.pop()
        result = layout_of((*stack, *sides, *channels), np.float32, scope)
        return Requirements(result, scratch_for(result))

    def run(
        self,
        context: KernelContext,
        outputs: list[Tensor],
        inputs: list[Operand],
        size: ShapeLike,
        scope: str = GLOBAL,
        *,
        normalize: bool = False,
    ) -> None:
        source, target = inputs[0], as_buffer(context, outputs[0])
        if isinstance(source, Tensor):
            _resize(context, target, source, normalize)
        else:
            for part, photo in zip(target, source, strict=True):
                _resize(context, part, photo, normalize)
        filled(outputs[0], target)

    @staticmethod
    def reference(array: Array, size: tuple[int, int], normalized: bool = False) -> Array:
        values, first = array, len(_split(array.shape)[0])
        for axis, length in enumerate(size, first):
            old = values.shape[axis]
            centres = np.clip((np.arange(length) + 0.5) * old / length - 0.5, 0, old - 1)
            low = centres.astype(int)
            weights = (centres - low).reshape(-1, *[1] * (values.ndim - axis - 1))
            taps = [values.take(at, axis) for at in (low, np.minimum(low + 1, old - 1))]
            if normalized and axis == first:
                taps = [np.maximum(tap / np.iinfo(array.dtype).max, -1) for tap in taps]
            with np.errstate(invalid="ignore"):
                values = np.where(weights, taps[0] * (1 - weights) + taps[1] * weights, taps[0])
        return values.astype(np.float32)


def _split(axes: Shape) -> tuple[Shape, Shape, Shape]:
    """What belongs to the stack, to the height and width, and to the channels."""
    first = len(axes) == 4
    return axes[:first], axes[first : first + 2], axes[first + 2 :]


def _check_photo(context: KernelContext, photo: Layout) -> None:
    _, sides, channels = _split(photo.shape)
    if not (
        2 <= photo.ndim <= 4
        and 0 < prod(channels) <= 4
        and 0 < min(sides) <= max(sides) <= _MAX_SIDE
    ):
        raise ArgumentError(
            "resize takes (H, W), (H, W, C) or (N, H, W, C) with at least one pixel and 1 to 4 "
            f"channels, not shape {photo.shape}; reshape or transpose it"
        )
    c_type(photo.dtype, context._allocator.device, "resize")
    if photo.scope != GLOBAL and photo.dtype.kind != "f" and not photo.normalized:
        raise DTypeError(
            f"resize: the sampler cannot filter a plain {photo.dtype} texture; "
            "make it with normalized=True, or use scope='global'"
        )


def _resize(context: KernelContext, target: Tensor, source: Tensor, normalize: bool) -> None:
    layout = source.layout
    if not layout.size:
        return
    stack, (height, width), rest = _split(layout.shape)
    count, channels, (rows, columns) = prod(stack), prod(rest), _split(target.layout.shape)[1]
    corner, steps = (0, 0), [0, 0, 0, 0]
    if layout.scope == GLOBAL:
        if any(step % layout.dtype.itemsize for step in (layout.offset, *layout.strides)):
            return _resize(context, target, source.copy(), normalize)
        name = c_type(layout.dtype, source.storage.allocator.device, "resize")
        options = f"-DFROM={name} -DFROM_{name.upper()}"
        if normalize and layout.dtype.kind != "f":
            options += f" -DONE={np.iinfo(layout.dtype).max}.0f"
        strides = (0,) * (not stack) + layout.strides + (0,) * (not rest)
        steps = [step // layout.dtype.itemsize for step in strides]
    else:
        rect = _rectangle(source, width, count * height, channels)
        if rect is None:
            return _resize(context, target, source.copy("global.texture"), normalize)
        # A filter gives the texels beyond a photo no weight, but a NaN there would still spread.
        alone = count == 1 and source._own_image() is not None
        corner, options = rect[:2], "-DFILTER" * (alone or layout.normalized)
    pixels = count * rows * columns
    sizes = width, height, columns, rows, *corner, width / columns, height / rows
    options = f"{options} -DCHANNELS={channels}"
    plan = _PLAN.pack(pixels, *steps, *sizes)
    launch(context, _RESIZE, options, pixels, source, target, plan, as_image=layout.scope != GLOBAL)


def _rectangle(texture: Tensor, width: int, height: int, channels: int) -> Rect | None:
    """Where the view lies in the image that it was derived from, if its pixels are texels there."""
    if texture._claim is None:
        return None
    mirror, layout = texture._claim.mirror, texture.layout
    window, format = window_of(mirror, layout), mirror.format
    found = *window.rect[2:], format.channels, format.dtype, format.normalized
    fits = window.exact and found == (width, height, channels, layout.dtype, layout.normalized)
    return window.rect if fits else None


resize = Resize()
