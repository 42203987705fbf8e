"""Python values in recordings: those that are frozen into one, and those that may change."""

import struct
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import numpy as np

from memruntime.errors import CaptureError
from memruntime.storage.commands import Late
from memruntime.storage.debug import calling_line

_THEIR_OWN_KEY = frozenset((str, type(None), bytes, type(...)))
_NUMBER_TYPES = bool, int, float, complex
_BITS = struct.Struct("2d").pack


def constant_key(value: Any) -> Hashable:
    """Equal only for values that no code could tell apart. `TypeError` if it could change."""
    kind = type(value)
    if kind is int or kind in _THEIR_OWN_KEY:
        return value  # type: ignore[no-any-return]
    if kind is tuple:
        return tuple(map(constant_key, value))
    if kind is float or kind is bool or kind is complex:  # 0.0 is not -0.0, and NaN is NaN
        return kind, _BITS(value.real, value.imag)  # type: ignore[return-value]
    if kind is range:  # two can be equal and still have other ends
        return range, value.start, value.stop, value.step
    if kind is type and (value in _NUMBER_TYPES or issubclass(value, np.generic)):
        return type, value  # another class has attributes that can change
    if isinstance(value, np.dtype):
        return np.dtype, value
    if isinstance(value, np.generic) and not isinstance(value, np.void):
        return np.generic, value.dtype, value.tobytes()
    raise TypeError(kind)


class Samples:
    """The base of `Batch`, which a recording takes as one tensor of all its bytes."""

    __slots__ = ()

    layout: tuple[Any, ...]
    as_bytes: Callable[[], Any]


class Variable(Late):
    """Stands for a number while a function is recorded. It can only be passed to kernels."""

    __slots__ = ("name", "refusal")

    def __init__(self, name: str) -> None:
        self.name = name
        self.refusal: CaptureError | None = None  # in case some code catches it

    def _refuse(self, *arguments: Any, **named: Any) -> NoReturn:
        self.refusal = CaptureError(
            f"{calling_line()}: {self.name!r} is a variable, which Python code cannot use, as it "
            "does not run again; pass it as it is to a `program.name(...)` launch, or take it out "
            "of `variables`"
        )
        raise self.refusal

    def __repr__(self) -> str:
        return f"<variable {self.name}>"


_BINARY = "add sub mul truediv floordiv mod divmod pow lshift rshift and or xor matmul"
_OTHERS = "bool int index float complex neg pos abs invert round trunc floor ceil hash format str"
for _name in (
    *_BINARY.split(),
    *(f"r{name}" for name in _BINARY.split()),
    *f"{_OTHERS} lt le eq ne gt ge array array_ufunc".split(),
):
    setattr(Variable, f"__{_name}__", Variable._refuse)
