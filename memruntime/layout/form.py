"""A form is all of a layout but its offset.

Equal layouts share one, however they were derived. So whatever is worked out for a form can be
cached by its identity, and a fresh view costs no more than a held one.
"""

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

_Key = tuple[Shape, Shape, DType, str, bool]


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

    def __init__(self, key: _Key, contiguous: bool) -> None:
        self.shape, self.strides, self.dtype, self.scope, self.normalized = key
        self._fold: Fold | None = None
        self.size = prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize
        self.contiguous = contiguous or not self.size
        # From the first element to the lowest byte, and to just past the highest.
        self.below, self.above = 0, self.nbytes
        if not self.contiguous:
            self.below, above = rules.reach(self.shape, self.strides)
            self.above = above + self.dtype.itemsize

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


_alive: dict[_Key, weakref.ref[Form]] = {}  # a WeakValueDictionary is slower


@functools.lru_cache(maxsize=4096)
def form_of(shape: Shape, strides: Shape, dtype: DType, scope: str, normalized: bool) -> Form:
    contiguous = rules.is_contiguous(shape, strides, dtype.itemsize)
    return _shared((shape, strides, dtype, scope, normalized), contiguous)


def _shared(key: _Key, contiguous: bool) -> Form:
    new = Form(key, contiguous)
    return _alive.setdefault(key, weakref.ref(new, functools.partial(_alive.pop, key)))() or new


def dense_form(shape: ShapeLike, dtype: DTypeLike, scope: str, normalized: bool) -> Form:
    """Checks what a caller gave."""
    shape, dtype = rules.as_shape(shape), device_dtype(dtype)
    if scope != GLOBAL:
        check_scope(scope)
    elif normalized:
        raise ArgumentError("normalized=True is for textures; add scope='global.texture'")
    strides = rules.dense_strides(shape, dtype.itemsize)
    form = _shared((shape, strides, dtype, scope, bool(normalized)), True)
    if scope != GLOBAL:
        form.folded()
    return form
