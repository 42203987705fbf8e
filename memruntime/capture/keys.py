"""Which arguments share a recording: only those that no code could tell apart."""

import contextlib
import types
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import repeat
from typing import Any

import numpy as np

from memruntime.capture.nests import CONTAINERS, check_only_items, slot_names
from memruntime.capture.values import Samples, Variable, constant_key
from memruntime.errors import ArgumentError, CaptureError
from memruntime.host import in_flight
from memruntime.tensor import Tensor

_NEVER_ARRAYS = (int, float, str, bytes, types.NoneType, np.generic, type, Variable)
_ARRAY_METHODS = "__array__", "__array_interface__", "__dlpack__"


class Method:
    """The base of a captured function that is bound to an object."""

    __func__: Any
    __self__: object


class Arguments:
    """Those of one call. `tensors` has the tensors among them, and the uploads of host arrays.

    `objects` has a reference to each that counts by its identity. A key holds only while they do.
    """

    __slots__ = ("_manager", "_runtime", "objects", "tensors")

    def __init__(self, manager: Any, runtime: object) -> None:
        self._manager, self._runtime = manager, runtime
        self.tensors: list[Tensor] = []
        self.objects: list[weakref.ref[Any]] = []

    def key(self, value: Any) -> Hashable:
        if isinstance(value, Tensor):
            if value.storage.allocator.runtime is not self._runtime:
                raise ArgumentError("an argument is of another manager; use manager.asarray on it")
            self.tensors.append(value)
            return value.layout.form
        if isinstance(value, CONTAINERS):
            kind: Any = type(value)
            if kind not in CONTAINERS:
                check_only_items(value)
            if isinstance(value, defaultdict):
                kind = kind, self._frozen(value.default_factory)
            if isinstance(value, dict):
                return kind, *map(self._frozen, value), *map(self.key, value.values())
            return kind, *map(self.key, value)
        if isinstance(value, Samples):
            return value.layout, self.key(value.as_bytes())
        if is_array(value):
            return "array", ..., self.key(self._manager.asarray(value))
        return self._frozen(value)

    def _frozen(self, value: Any, within: tuple[int, ...] = ()) -> Hashable:
        """For what the function gets as it is. Equal objects may hold different tensors."""
        if type(value) is Variable:
            return id(value), Variable
        try:
            return constant_key(value)
        except TypeError:
            kind: Any = type(value)
        if isinstance(value, np.void):
            in_flight.wait_for_values([value])
            return kind, value.dtype, value.tobytes()
        if isinstance(value, (types.MethodType, Method)):
            function = self._identity(value.__func__)
            try:
                return kind, function, self._frozen(value.__self__, within)
            except CaptureError:
                return kind, function, self._identity(value.__self__)
        if id(value) not in within and (parts := _parts(value)) is not None:
            with contextlib.suppress(CaptureError):  # then it counts as a whole
                return kind, *map(self._frozen, parts, repeat((*within, id(value))))
        try:
            hash(value)
        except TypeError:
            raise CaptureError(
                f"a captured function cannot take this {kind.__name__}, as a change to it would go "
                "unseen; pass tensors, arrays and plain values, alone or in tuples, lists and dicts"
            ) from None
        by_value = not kind.__weakrefoffset__ and kind.__eq__ is not object.__eq__
        if by_value and id(value) not in within:
            with contextlib.suppress(CaptureError):
                inside = _attributes(value) if slot_names(kind) else repr(value)
                return kind, value, self._frozen(inside, (*within, id(value)))
        return self._identity(value)

    def _identity(self, value: Any) -> Hashable:
        """An object has one weak reference at a time, whose id no other gets while that is kept."""
        if not type(value).__weakrefoffset__:
            return types.MethodType(id, value)  # which holds it, and compares it with `is`
        self.objects.append(weakref.ref(value))
        return id(self.objects[-1]), weakref.ref


def is_array(value: Any) -> bool:
    if isinstance(value, _NEVER_ARRAYS):
        return False
    for name in _ARRAY_METHODS:
        if hasattr(value, name):
            return True
    try:
        memoryview(value).release()
    except TypeError:
        return False
    return True


def _parts(value: Any) -> Iterable[Any] | None:
    """What it holds, if it is of a kind that is often made anew for each call."""
    kind: Any = type(value)
    if kind is dict:
        return value.items()  # type: ignore[no-any-return]
    items = value if isinstance(value, (tuple, list, frozenset)) else None
    options = getattr(kind, "__dataclass_params__", None)
    if items is None and kind is not slice and not (options and options.frozen and options.eq):
        return None
    return *(items or ()), *_attributes(value)


def _attributes(value: Any) -> list[Any]:
    kind: Any = type(value)
    return [getattr(value, name, None) for name in (*slot_names(kind), "__dict__")]
