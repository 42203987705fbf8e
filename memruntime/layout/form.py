"""A form is all of a layout but its offset.

Equal layouts share one, however they were derived. So whatever is worked out for a form can be
cached by its identity, and a fresh view costs no more than a held one.
"""

from __future__ import annotations

import functools
import weakref
from math import prod
from typing import Any

from numpy.typing import DTypeLike

from memruntime.errors import ArgumentError
from memruntime.layout import strides as rules
from memruntime.layout.dtypes import DType, check_texture_dtype, device_dtype
from memruntime.layout.scopes import GLOBAL, Fold, check_scope, fold
from memruntime.layout.strides import Shape, ShapeLike


class Form:
    __slots__ = (
        "__weakref__",
        "_fold",
        "above",
        "below",
        "contiguous",
        "dtype",
        "nbytes",
        "normalized",
        "scope",
        "shape",
        "size",
        "strides",
    )

    def __init__(
        self, shape: Shape, strides: Shape, dtype: DType, scope: str, normalized: bool
    ) -> None:
        self.shape = shape
        self.strides = strides
        self.dtype = dtype
        self.scope = scope
        self.normalized = normalized
        self._fold: Fold | None = None
        self.size = prod(shape)
        self.nbytes = self.size * dtype.itemsize
        self.contiguous = not self.size or rules.is_contiguous(shape, strides, dtype.itemsize)
        # From the first element to the lowest byte, and to just past the highest.
        self.below, self.above = 0, self.nbytes
        if not self.contiguous:
            self.below, above = rules.reach(shape, strides)
            self.above = above + dtype.itemsize

    def folded(self) -> Fold:
        """Raises if a derived view is no legal texture."""
        if self.scope == GLOBAL:
            return Fold((self.size, 1), 1)
        if self._fold is None:
            check_texture_dtype(self.dtype, self.normalized)
            self._fold = fold(self.shape, self.scope)
        return self._fold

    def __reduce__(self) -> tuple[Any, ...]:
        return form_of, (self.shape, self.strides, self.dtype, self.scope, self.normalized)


_alive: dict[tuple[Any, ...], weakref.ref[Form]] = {}  # a WeakValueDictionary is slower


@functools.lru_cache(maxsize=4096)
def form_of(shape: Shape, strides: Shape, dtype: DType, scope: str, normalized: bool) -> Form:
    key = shape, strides, dtype, scope, normalized
    new = Form(*key)
    return _alive.setdefault(key, weakref.ref(new, functools.partial(_alive.pop, key)))() or new


def dense_form(shape: ShapeLike, dtype: DTypeLike, scope: str, normalized: bool) -> Form:
    """Checks what a caller gave."""
    shape, dtype = rules.as_shape(shape), device_dtype(dtype)
    if scope != GLOBAL:
        check_scope(scope)
    elif normalized:
        raise ArgumentError("normalized=True is for textures; add scope='global.texture'")
    form = form_of(
        shape, rules.dense_strides(shape, dtype.itemsize), dtype, scope, bool(normalized)
    )
    if scope != GLOBAL:
        form.folded()
    return form
