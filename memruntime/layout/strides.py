"""NumPy's rules for shapes and strides, on plain tuples."""

import operator
import sys
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from memruntime.errors import ArgumentError, ArgumentTypeError, AxisError, IndexingError

Shape = tuple[int, ...]
ShapeLike = int | Sequence[int]

MAX_RANK = 64  # NumPy's


def integer(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{what} must be an integer, not {value!r}") from None


def integers(values: Any, what: str) -> Shape:
    """One integer or a sequence of them, as a tuple."""
    if type(values) is int:
        return (values,)
    try:
        listed = values if type(values) is tuple or np.iterable(values) else (values,)
        return tuple(map(operator.index, listed))
    except TypeError:
        raise ArgumentTypeError(f"{what} must be made of integers, not {values!r}") from None


def as_shape(shape: ShapeLike) -> Shape:
    result = integers(shape, "a shape")
    if len(result) > MAX_RANK:
        raise ArgumentError(f"a shape has at most {MAX_RANK} axes, not {len(result)}")
    for length in result:
        if length < 0:
            raise ArgumentError(f"shape {result} has a negative length; lengths are 0 or more")
        if length > sys.maxsize:
            raise ArgumentError(f"shape {result} has a length over {sys.maxsize}; shrink it")
    return result


def as_axis(axis: int, rank: int) -> int:
    if not -rank <= integer(axis, "an axis") < rank:
        raise AxisError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return int(axis) % rank


def dense_strides(shape: Shape, itemsize: int) -> Shape:
    strides: Shape = ()
    for length in shape[::-1]:
        strides = (itemsize,) + strides  # noqa: RUF005 - it is faster
        itemsize *= length or 1
    return strides


def is_contiguous(shape: Shape, strides: Shape, itemsize: int) -> bool:
    axis = len(shape)
    while axis:
        axis -= 1
        length = shape[axis]
        if strides[axis] != itemsize and length != 1:
            return False
        itemsize *= length
    return True


def reach(shape: Shape, strides: Shape) -> tuple[int, int]:
    """How far below and above the first element the others start."""
    below = above = 0
    for length, stride in zip(shape, strides, strict=True):
        if stride < 0:
            below += stride * (length - 1)
        else:
            above += stride * (length - 1)
    return below, above


def index(shape: Shape, strides: Shape, key: Any) -> tuple[Shape, Shape, int, list[int]]:
    """The shape, strides and change of offset that basic indexing gives, and the axes it drops."""
    items = key if isinstance(key, tuple) else (key,)
    ellipses, used = 0, len(items)
    for item in items:
        if item is ... or item is None:
            ellipses, used = ellipses + (item is ...), used - 1
    if ellipses > 1:
        raise IndexingError("an index can hold only one '...'")
    if used > len(shape):
        raise IndexingError(f"too many indices: {used} for a tensor of rank {len(shape)}")
    dropped = []
    new_shape: Shape = ()
    new_strides: Shape = ()
    axis = shift = 0
    for item in items:
        if type(item) is slice:
            try:
                start, stop, step = item.indices(shape[axis])
            except ValueError:
                raise ArgumentError("a slice's step cannot be 0") from None
            except TypeError:
                message = f"a slice's bounds must be integers or None: {item}"
                raise ArgumentTypeError(message) from None
            count, stride = -((start - stop) // step), strides[axis]
            if count > 0:
                shift += stride * start
            new_shape += (count if count > 0 else 0,)
            new_strides += (stride * step if count > 1 else stride,)
            axis += 1
        elif item is None:
            new_shape += (1,)
            new_strides += (0,)
        elif item is ...:
            end = axis + len(shape) - used
            new_shape += shape[axis:end]
            new_strides += strides[axis:end]
            axis = end
        else:
            shift += strides[axis] * _position(item, shape[axis], axis)
            dropped.append(axis)
            axis += 1
    return new_shape + shape[axis:], new_strides + strides[axis:], shift, dropped


def _position(item: Any, length: int, axis: int) -> int:
    try:
        if isinstance(item, bool):
            raise TypeError
        position = operator.index(item)
    except TypeError:
        raise IndexingError(
            f"cannot index with a {type(item).__name__}: index arrays and masks give no view. "
            "Use integers, slices, ... and None, or index the result of .numpy()"
        ) from None
    if not -length <= position < length:
        raise IndexingError(f"index {position} is out of range for axis {axis} of length {length}")
    return position % length


def resolve_shape(shape: Shape, size: int) -> Shape:
    """`shape` with its -1 filled in."""
    known = prod(length for length in shape if length != -1)
    resolved = shape
    if shape.count(-1) == 1 and known > 0:
        resolved = tuple(size // known if length == -1 else length for length in shape)
    if prod(resolved) != size or min(resolved, default=0) < 0:
        raise ArgumentError(f"cannot reshape {size} elements to {shape}; the counts must be equal")
    return as_shape(resolved)


def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """Strides that walk the same elements in the same order, or None if there are none."""
    runs = [(n, stride) for n, stride, _ in merged_axes(shape, strides, strides)]
    result = []
    left, stride = 1, 0
    for length in reversed(new_shape):
        if left == 1 and runs:
            left, stride = runs.pop()
        if left % length:
            return None
        result.append(stride)
        left //= length
        stride *= length
    return tuple(result[::-1])


def merged_axes(
    shape: Sequence[int], first: Sequence[int], second: Sequence[int]
) -> list[tuple[int, int, int]]:
    """(length, stride, stride) with length-1 axes dropped, and neighbours joined where both allow."""
    axes: list[tuple[int, int, int]] = []
    for length, a, b in zip(shape, first, second, strict=True):
        if length == 1:
            continue
        if axes and axes[-1][1] == a * length and axes[-1][2] == b * length:
            length *= axes.pop()[0]
        axes.append((length, a, b))
    return axes


def broadcast_strides(shape: Shape, strides: Shape, target: Shape) -> Shape:
    """Strides that repeat `shape` over `target`, as in NumPy's assignment."""
    extra = len(shape) - len(target)
    padded = [(1, 0)] * -extra + list(zip(shape, strides, strict=True))
    pairs = list(zip(padded, (1,) * extra + target, strict=True))
    if any(length not in (1, wanted) for (length, _), wanted in pairs):
        raise ArgumentError(f"cannot broadcast shape {shape} to {target}; reshape the source")
    return tuple(0 if length == 1 else stride for (length, stride), _ in pairs[max(extra, 0) :])
