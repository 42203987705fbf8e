"""Where a view's elements lie in a Storage. A layout is a value: it needs no device."""

from __future__ import annotations

import functools
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from memruntime.errors import ArgumentError, DTypeError, IndexingError
from memruntime.layout import strides as rules
from memruntime.layout.dtypes import (
    BYTE,
    DType,
    can_be_normalized,
    check_texture_dtype,
    device_dtype,
)
from memruntime.layout.scopes import GLOBAL, check_scope, fold
from memruntime.layout.strides import Shape, ShapeLike


class Layout:
    """A shape, dtype and scope, with strides and an offset in bytes. Treat it as immutable."""

    __slots__ = (
        "contiguous",
        "dtype",
        "nbytes",
        "normalized",
        "offset",
        "scope",
        "shape",
        "size",
        "start",
        "stop",
        "strides",
    )

    def __init__(
        self,
        shape: ShapeLike,
        dtype: DTypeLike,
        scope: str = GLOBAL,
        offset: int = 0,
        normalized: bool = False,
    ) -> None:
        shape, dtype = rules.as_shape(shape), device_dtype(dtype)
        offset = rules.integer(offset, "an offset")
        check_scope(scope)
        if offset < 0:
            raise ArgumentError(
                f"offset {offset} is negative; count bytes from the Storage's start"
            )
        if offset % dtype.itemsize:
            raise ArgumentError(
                f"offset {offset} is misaligned for {dtype}; "
                f"it counts bytes, so use a multiple of {dtype.itemsize}"
            )
        if scope != GLOBAL:
            check_texture_dtype(dtype, normalized)
            fold(shape, scope)
        elif normalized:
            raise ArgumentError("normalized=True is for textures; add scope='global.texture'")
        self.scope = scope
        self.normalized = bool(normalized)
        self._lay_out(shape, rules.dense_strides(shape, dtype.itemsize), offset, dtype, True)

    def _lay_out(
        self, shape: Shape, strides: Shape, offset: int, dtype: DType, dense: bool = False
    ) -> None:
        self.shape = shape
        self.strides = strides
        self.offset = offset
        self.dtype = dtype
        self.size = prod(shape)
        self.nbytes = self.size * dtype.itemsize
        contiguous, expected = True, dtype.itemsize
        for length, stride in () if dense else zip(shape[::-1], strides[::-1], strict=True):
            if stride != expected and length != 1:
                contiguous = False
                break
            expected *= length
        self.contiguous = contiguous or not self.size
        # Every element lies within the bytes [start, stop).
        self.start, self.stop = offset, offset + self.nbytes
        if not self.contiguous:
            below, above = rules.reach(shape, strides)
            self.start, self.stop = offset + below, offset + above + dtype.itemsize

    def derive(
        self, shape: Shape, strides: Shape, offset: int, dtype: DType | None = None
    ) -> Layout:
        """A layout of the same scope, unchecked."""
        derived = object.__new__(Layout)
        derived.scope = self.scope
        derived.normalized = self.normalized and (dtype is None or can_be_normalized(dtype))
        derived._lay_out(shape, strides, offset, self.dtype if dtype is None else dtype)
        return derived

    def dense(self, shape: Shape | None = None) -> Layout:
        """The same elements in C order from offset 0, or those of another shape."""
        shape = self.shape if shape is None else shape
        return self.derive(shape, rules.dense_strides(shape, self.dtype.itemsize), 0)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def extent(self) -> tuple[int, int]:
        """(width, height); a buffer is (size, 1)."""
        return self.folded()[:2]

    @property
    def channels(self) -> int:
        return self.folded()[2]

    def folded(self) -> tuple[int, int, int]:
        """(width, height, channels). Raises if a derived view is no legal texture."""
        if self.scope == GLOBAL:
            return self.size, 1, 1
        check_texture_dtype(self.dtype, self.normalized)
        return fold(self.shape, self.scope)

    def __getitem__(self, key: Any) -> Layout:
        shape, strides, shift = rules.index(self.shape, self.strides, key)
        return self.derive(shape, strides, self.offset + shift if all(shape) else self.offset)

    def reshape(self, *shape: Any) -> Layout:
        wanted = rules.integers(shape[0] if len(shape) == 1 else shape, "a shape")
        reshaped = self.try_reshape(rules.resolve_shape(wanted, self.size))
        if reshaped is None:
            raise ArgumentError(
                f"a view of shape {self.shape} and strides {self.strides} cannot take shape "
                f"{wanted} without a copy; call .copy() first"
            )
        return reshaped

    def try_reshape(self, shape: Shape) -> Layout | None:
        strides = (
            rules.dense_strides(shape, self.dtype.itemsize)
            if self.contiguous
            else rules.reshaped_strides(self.shape, self.strides, shape)
        )
        return None if strides is None else self.derive(shape, strides, self.offset)

    def transpose(self, *axes: Any) -> Layout:
        given = axes[0] if len(axes) == 1 else axes or None
        if given is None:
            return self.derive(self.shape[::-1], self.strides[::-1], self.offset)
        order = [rules.as_axis(axis, self.ndim) for axis in rules.integers(given, "the axes")]
        if sorted(order) != list(range(self.ndim)):
            raise ArgumentError(f"axes {given} must name each of the {self.ndim} axes once")
        shape, strides = self.shape, self.strides
        return self.derive(
            tuple(shape[axis] for axis in order),
            tuple(strides[axis] for axis in order),
            self.offset,
        )

    @property
    def T(self) -> Layout:
        return self.transpose()

    def view(self, dtype: DTypeLike) -> Layout:
        """The same bytes as another dtype. If its size differs, the last axis changes length."""
        new = device_dtype(dtype)
        old_size, new_size = self.dtype.itemsize, new.itemsize
        if new_size == old_size:
            return self.derive(self.shape, self.strides, self.offset, new)
        problem = None
        if not self.shape:
            problem = "it has no axis to resize; reshape it to (1,)"
        elif self.size and self.shape[-1] != 1 and self.strides[-1] != old_size:
            problem = "its last axis is not contiguous; call .copy() first"
        elif self.shape[-1] * old_size % new_size:
            problem = f"its last axis is not a multiple of {new_size} bytes; slice it"
        if problem:
            raise DTypeError(f"cannot view {self.dtype} of shape {self.shape} as {new}: {problem}")
        shape = (*self.shape[:-1], self.shape[-1] * old_size // new_size)
        return self.derive(shape, (*self.strides[:-1], new_size), self.offset, new)

    def broadcast_to(self, shape: Shape) -> Layout:
        strides = rules.broadcast_strides(self.shape, self.strides, shape)
        return self.derive(shape, strides, self.offset)

    def flat_index(self, coord: Any) -> Any:
        """The position of `coord` in C order. An array holds a coordinate along its last axis."""
        return self._dot(coord, rules.dense_strides(self.shape, 1), 0)

    def storage_index(self, coord: Any) -> Any:
        """The elements between the start of the Storage and `coord`."""
        position = self._dot(coord, self.strides, self.offset)
        if np.any(position % self.dtype.itemsize):
            raise ArgumentError(
                f"this view does not lie on whole {self.dtype} elements of its Storage; "
                "take the index of .view('uint8')"
            )
        return position // self.dtype.itemsize

    def coord(self, flat: Any) -> Any:
        """The inverse of `flat_index`: a tuple, or for an array one with a new last axis."""
        rest = flat = _checked_positions(flat, self.size, "flat index", "the view's size")
        parts = []
        for length in reversed(self.shape):
            rest, part = divmod(rest, length or 1)
            parts.append(part)
        return _coordinate(flat, parts[::-1])

    def texel(self, coord: Any) -> Any:
        """The (x, y, channel) at which a kernel that is given this view finds `coord`."""
        width, _, channels = self.folded()
        flat = self.flat_index(coord)
        pixel, channel = divmod(flat, channels)
        y, x = divmod(pixel, width or 1)
        return _coordinate(flat, [x, y, channel])

    def _dot(self, coord: Any, weights: Shape, total: Any) -> Any:
        if not isinstance(coord, tuple):
            array = np.atleast_1d(coord)
            coord = tuple(np.moveaxis(array, -1, 0))
            total = np.full(array.shape[:-1], total) if array.ndim > 1 else total
        if len(coord) > self.ndim:
            raise IndexingError(f"{len(coord)} coordinates are too many for shape {self.shape}")
        padded = coord + (0,) * (self.ndim - len(coord))
        for axis, (part, length) in enumerate(zip(padded, self.shape, strict=True)):
            position = _checked_positions(part, length, "coordinate", f"the length of axis {axis}")
            total = total + position * weights[axis]
        return total

    def _identity(self) -> tuple[Any, ...]:
        return self.shape, self.dtype, self.strides, self.offset, self.scope, self.normalized

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        return (
            f"Layout(shape={self.shape}, dtype={self.dtype}, scope={self.scope!r}, "
            f"strides={self.strides}, offset={self.offset}, normalized={self.normalized})"
        )


cached_layout = functools.lru_cache(maxsize=4096)(Layout)


def layout_of(shape: Any, dtype: Any, scope: str = GLOBAL, *rest: Any) -> Layout:
    """`Layout(...)`, from a cache where the arguments can be hashed."""
    try:
        return cached_layout(shape, dtype, scope, *rest)
    except TypeError:
        return Layout(shape, dtype, scope, *rest)


def is_dense(layout: Layout) -> bool:
    return layout.contiguous and layout.offset % layout.dtype.itemsize == 0


def share_bytes(first: Layout, second: Layout) -> bool:
    """Whether two views of one Storage have a byte in common. True if that is too hard to tell."""
    if first.start >= second.stop or second.start >= first.stop or not first.size * second.size:
        return False
    if first.contiguous and second.contiguous:
        return True
    try:
        solve: Any = np.shares_memory
        return bool(solve(_Phantom(first), _Phantom(second), max_work=100_000))
    except np.exceptions.TooHardError:
        return True


class _Phantom:
    """Shows NumPy a layout at a made-up address, which is never read."""

    def __init__(self, layout: Layout) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (4096 + layout.offset, True),
            "shape": (*layout.shape, layout.dtype.itemsize),
            "strides": (*layout.strides, 1),
            "typestr": BYTE.str,
        }


def _checked_positions(value: Any, bound: int, what: str, bound_name: str) -> Any:
    if isinstance(value, int | np.integer):
        positions: Any = int(value)
        wrong = [] if 0 <= value < bound else [value]
    else:
        array = np.asarray(value)
        if array.dtype.kind not in "iu" and array.size:
            raise IndexingError(f"a {what} must be an integer, not {array.dtype}")
        wrong = array[(array < 0) | (array >= bound)][:1].tolist()
        positions = array.astype(np.int64)
    if wrong:
        raise IndexingError(f"{what} {wrong[0]} is out of range: {bound_name} is {bound}")
    return positions


def _coordinate(like: Any, parts: list[Any]) -> Any:
    if isinstance(like, int):
        return tuple(parts)
    return np.stack(parts, axis=-1) if parts else np.empty((*like.shape, 0), np.int64)
