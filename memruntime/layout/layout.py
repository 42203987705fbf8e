"""Where a view's elements lie in a Storage. A layout is a value: it needs no device."""

import functools
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from memruntime.errors import ArgumentError, DTypeError, IndexingError
from memruntime.layout import strides as rules
from memruntime.layout.dtypes import DType, can_be_normalized, device_dtype
from memruntime.layout.form import Form, dense_form, form_of
from memruntime.layout.scopes import GLOBAL, scope_after_index
from memruntime.layout.strides import Shape, ShapeLike

_new = object.__new__


class Layout:
    """A shape, dtype and scope, with strides and an offset in bytes. Treat it as immutable.

    Every element lies within the bytes [start, stop).
    """

    __slots__ = (
        "contiguous",
        "dtype",
        "form",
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

    contiguous: bool
    dtype: DType
    form: Form
    nbytes: int
    normalized: bool
    offset: int
    scope: str
    shape: Shape
    size: int
    start: int
    stop: int
    strides: Shape

    def __new__(
        cls,
        shape: ShapeLike,
        dtype: DTypeLike,
        scope: str = GLOBAL,
        offset: int = 0,
        normalized: bool = False,
    ) -> Layout:
        return layout_of(shape, dtype, scope, offset, normalized)

    def derive(
        self, shape: Shape, strides: Shape, offset: int, dtype: DType | None = None
    ) -> Layout:
        """A layout of the same scope, unchecked."""
        normalized = self.normalized and (dtype is None or can_be_normalized(dtype))
        dtype = self.dtype if dtype is None else dtype
        return placed(form_of(shape, strides, dtype, self.scope, normalized), offset)

    def at(self, offset: int) -> Layout:
        return placed(self.form, offset)

    def dense(self, shape: Shape | None = None) -> Layout:
        """The same elements in C order from offset 0, or those of another shape."""
        shape = self.shape if shape is None else shape
        return self.derive(shape, rules.dense_strides(shape, self.dtype.itemsize), 0)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def extent(self) -> tuple[int, ...]:
        """(width, height), and in a scope that has one the depth; a buffer is (size, 1)."""
        return self.form.folded().extent

    @property
    def channels(self) -> int:
        return self.form.folded().channels

    def __getitem__(self, key: Any) -> Layout:
        if type(key) is int and self.size and self.shape and 0 <= key < self.shape[0]:
            return placed(_first_row(self.form), self.offset + key * self.strides[0])
        return placed(*_indexed(self.form, self.offset, key))

    def reshape(self, *shape: Any) -> Layout:
        wanted = rules.integers(shape[0] if len(shape) == 1 else shape, "a shape")
        return placed(_reshaped(self.form, wanted), self.offset)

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
        return placed(_transposed(self.form, rules.integers(given, "the axes")), self.offset)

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
        """The (x, y, channel) or (x, y, z, channel) at which a kernel finds `coord`."""
        extent, channels = self.form.folded()
        flat = self.flat_index(coord)
        rest, channel = divmod(flat, channels)
        place = []
        for length in extent:
            rest, part = divmod(rest, length or 1)
            place.append(part)
        return _coordinate(flat, [*place, channel])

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

    def __reduce__(self) -> tuple[Any, ...]:
        return placed, (self.form, self.offset)

    def __repr__(self) -> str:
        return (
            f"Layout(shape={self.shape}, dtype={self.dtype}, scope={self.scope!r}, "
            f"strides={self.strides}, offset={self.offset}, normalized={self.normalized})"
        )


def placed(form: Form, offset: int) -> Layout:
    layout = _new(Layout)
    layout.form = form
    layout.shape, layout.strides, layout.dtype = form.shape, form.strides, form.dtype
    layout.scope, layout.normalized = form.scope, form.normalized
    layout.size, layout.nbytes, layout.contiguous = form.size, form.nbytes, form.contiguous
    layout.offset, layout.start, layout.stop = offset, offset + form.below, offset + form.above
    return layout


def layout_of(
    shape: Any, dtype: Any, scope: str = GLOBAL, offset: int = 0, normalized: bool = False
) -> Layout:
    """`Layout(...)`. Only integers reach the cache, as it would take 5.0 for 5."""
    try:
        if type(sum(shape, offset) if type(shape) is tuple else shape + offset) is int:
            return _cached_layout(shape, dtype, scope, offset, normalized)
    except TypeError, OverflowError:
        pass
    return _checked_layout(shape, dtype, scope, offset, normalized)


def _checked_layout(shape: Any, dtype: Any, scope: str, offset: int, normalized: bool) -> Layout:
    form, offset = dense_form(shape, dtype, scope, normalized), rules.integer(offset, "an offset")
    if offset < 0:
        raise ArgumentError(f"offset {offset} is negative; count bytes from the Storage's start")
    if offset % form.dtype.itemsize:
        raise ArgumentError(
            f"offset {offset} is misaligned for {form.dtype}; "
            f"it counts bytes, so use a multiple of {form.dtype.itemsize}"
        )
    return placed(form, offset)


_cached_layout = functools.lru_cache(maxsize=4096)(_checked_layout)


def _indexed(form: Form, offset: int, key: Any) -> tuple[Form, int]:
    shape, strides, shift, dropped = rules.index(form.shape, form.strides, key)
    scope = scope_after_index(form.scope, len(form.shape), dropped) if dropped else form.scope
    derived = form_of(shape, strides, form.dtype, scope, form.normalized)
    return derived, offset + shift if derived.size else offset


@functools.lru_cache(maxsize=1024)
def _first_row(form: Form) -> Form:
    return _indexed(form, 0, 0)[0]


@functools.lru_cache(maxsize=1024)
def _reshaped(form: Form, wanted: Shape) -> Form:
    reshaped = placed(form, 0).try_reshape(rules.resolve_shape(wanted, form.size))
    if reshaped is None:
        raise ArgumentError(
            f"a view of shape {form.shape} and strides {form.strides} cannot take shape "
            f"{wanted} without a copy; call .copy() first"
        )
    return reshaped.form


@functools.lru_cache(maxsize=1024)
def _transposed(form: Form, axes: Shape) -> Form:
    rank = len(form.shape)
    order = [rules.as_axis(axis, rank) for axis in axes]
    if sorted(order) != list(range(rank)):
        raise ArgumentError(f"axes {axes} must name each of the {rank} axes once")
    shape, strides = (tuple(each[axis] for axis in order) for each in (form.shape, form.strides))
    return form_of(shape, strides, form.dtype, form.scope, form.normalized)


def is_dense(layout: Layout) -> bool:
    return layout.contiguous and layout.offset % layout.dtype.itemsize == 0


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
