"""Bilinear resizing of photos."""

import contextlib
import functools
import struct
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from memruntime.device.device import Device
from memruntime.device.kernels import Bound, enqueue, source_beside
from memruntime.errors import ArgumentError, DTypeError
from memruntime.kernels.batch import Operand, Spec, layouts
from memruntime.kernels.context import KernelContext
from memruntime.kernels.ops.launching import Function, Region, as_dense, c_type, is_dense_buffer
from memruntime.kernels.protocol import Kernel, Requirements, only_input
from memruntime.layout.dtypes import Array
from memruntime.layout.form import Form
from memruntime.layout.layout import Layout, layout_of
from memruntime.layout.scopes import GLOBAL, TEXTURE
from memruntime.layout.strides import Shape, ShapeLike, integers
from memruntime.storage.commands import READ, REPLACE, Action
from memruntime.storage.storage import View
from memruntime.tensor import Tensor
from memruntime.transfer.bounds import exact_rect

_SOURCE = source_beside(__file__)
_CPU_RUN = 2048
_PLAN = struct.Struct("5q6i2f")
_MAX_SIDE = 1 << 23  # beyond it, float32 cannot name the centre of a pixel


class Resize(Kernel):
    """`resize(x, (height, width))` gives float32, with pixel centres at halves and edges repeated.

    `x` is (H, W), (H, W, C) or (N, H, W, C) with up to 4 channels, or a batch of photos, which gives
    one stacked tensor. A normalized texture gives 0 to 1.
    `normalize=True` reads a buffer of integers in the same way.
    """

    takes_any_size = repeatable = True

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
        return Requirements(result)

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
        source, target, runtime = inputs[0], outputs[0], context.allocator.runtime
        pairs = (
            [(target, source)] if isinstance(source, Tensor) else zip(target, source, strict=True)
        )
        for part, photo in pairs:
            if photo.size:
                runtime.submit(
                    _RESIZE, (part, photo), (REPLACE, READ), normalize or photo.normalized
                )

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
    c_type(photo.dtype, context.allocator.device, "resize")
    if photo.scope != GLOBAL and photo.dtype.kind != "f" and not photo.normalized:
        raise DTypeError(
            f"resize: a plain {photo.dtype} texture has no values to blend; "
            "make it with normalized=True, or use scope='global'"
        )


def _corner(source: Region) -> tuple[int, ...] | None:
    """Where the view lies in an image whose texels are its pixels; () in a buffer; else None."""
    slab, layout = source[0].slab, source[1]
    if slab.image is None:
        aligned = not any(step % layout.dtype.itemsize for step in (layout.offset, *layout.strides))
        return () if aligned else None
    stack, (height, width), channels = _split(layout.shape)
    rect, format = exact_rect(slab, layout), slab.image.format
    found = rect and (*rect[2:], format.channels, format.dtype, format.normalized, slab.image.kind)
    wanted = width, prod(stack) * height, prod(channels), layout.dtype, layout.normalized, TEXTURE
    return rect[:2] if rect and found == wanted else None


@functools.lru_cache(maxsize=1024)
def _plan(
    result: Form, photo: Form, corner: tuple[int, ...], normalize: bool
) -> tuple[str, int, bytes]:
    """The options but for the C type, the pixels, and the plan."""
    stack, (height, width), rest = _split(photo.shape)
    rows, columns = _split(result.shape)[1]
    strides = (0,) * (not stack) + photo.strides + (0,) * (not rest)
    steps = [step // photo.dtype.itemsize for step in strides]
    options, pixels = f"-DCHANNELS={prod(rest)}", prod(stack) * rows * columns
    if normalize and photo.dtype.kind != "f":
        options += f" -DONE={np.iinfo(photo.dtype).max}.0f"
    sizes = width, height, columns, rows, *(corner or (0, 0)), width / columns, height / rows
    return options, pixels, _PLAN.pack(pixels, *steps, *sizes)


def _bound(device: Device, target: Region, source: Region, normalize: bool) -> Bound | None:
    corner = _corner(source)
    if corner is None or not is_dense_buffer(*target):
        return None
    options, pixels, plan = _plan(target[1].form, source[1].form, corner, normalize)
    if not corner:
        name = c_type(source[1].dtype, device, "resize")
        options += f" -DFROM={name} -DFROM_{name.upper()}"
    function = Function.of(device, _SOURCE, "resize", options, _CPU_RUN)
    return function.bind(pixels, target, source, plan)


def _bind(blocks: list[Any], views: Sequence[View], normalize: bool) -> Bound | None:
    target, source = ((block, view.layout) for block, view in zip(blocks, views, strict=True))
    return _bound(views[0].storage.allocator.device, target, source, normalize)


def _run(blocks: list[Any], views: Sequence[View], normalize: bool) -> None:
    heap, source = views[0].storage.allocator, (blocks[1], views[1].layout)
    if (bound := _bind(blocks, views, normalize)) is not None:
        enqueue(heap.device.queue, bound)
        return
    readable = _corner(source) is not None
    with (
        contextlib.nullcontext(source) if readable else as_dense(heap, source, False) as source,
        as_dense(heap, (blocks[0], views[0].layout), written=True) as target,
    ):
        enqueue(heap.device.queue, _bound(heap.device, target, source, normalize))  # type: ignore[arg-type]


_RESIZE = Action("resize", _run, bind=_bind)
resize = Resize()
