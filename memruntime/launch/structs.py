"""Matching a NumPy dtype with a struct as the compiler lays it out.

No declaration is parsed. Setting all of a struct's numbers to 1, and to -2, shows where each lies and
what it is, through any nesting, array, vector or attribute. Fields that have the names of members are
matched by name, and others by order. Of a union, only the first member shows.
"""

import functools
import re
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np

from memruntime.launch.probes import Prober
from memruntime.launch.sourcetext import SourceText
from memruntime.layout.dtypes import DType

# In pairs of a byte of the struct of 1 and that of the struct of -2. With -1, whose bytes are
# all alike, LLVM would fill the padding of a 3-vector too.
_NUMBER = re.compile(
    rb"(?P<i>\x01\xfe(?:\x00\xff)*|\x01\x01)|"
    rb"(?P<f>\0{12}\xf0\0\x3f\xc0|\0{4}\x80\0\x3f\xc0|\0\0\x3c\xc0)"
)
_LANE = re.compile(r"s[0-9a-fA-F]+|padding\d")  # the fields of pyopencl.cltypes
_KINDS = {1: "i", 8: "f"}  # by what __builtin_classify_type says
_REMEMBERED = 64


class _Number(NamedTuple):
    offset: int
    kind: str  # "i", "f", or "V" for bytes that could be anything
    size: int


_Placed = tuple[int, DType]  # an offset, and what lies there


class _MismatchError(Exception):
    pass


class Struct:
    def __init__(self, name: str, size: int, text: SourceText, prober: Prober) -> None:
        self._name, self._size, self._text, self._prober = name, size, text, prober
        self._fits: dict[DType, tuple[DType, bool]] = {}
        self._members: dict[tuple[str, ...], list[int] | None] = {}
        self._has_unions = text.may_declare_unions

    def fit(self, dtype: DType) -> tuple[DType, bool]:
        """The dtype that is right, and whether it has the same fields, at most moved."""
        found = self._fits.get(dtype)
        if found is None:
            if len(self._fits) >= _REMEMBERED:
                self._fits.clear()
            found = self._fits[dtype] = self._fit(dtype)
        return found

    def _fit(self, dtype: DType) -> tuple[DType, bool]:
        if dtype.itemsize == self._size and self._covers(dtype) and self._names_agree(dtype, "", 0):
            return dtype, True
        try:
            right = self._arrange(dtype, "", 0, self._size)
        except _MismatchError:
            numbers = self._numbers or [_Number(0, "V", self._size)]
            fields = {
                f"f{index}": (each.offset, np.dtype(f"{each.kind}{each.size}"))
                for index, each in enumerate(numbers)
            }
            return _record(fields, 0, self._size), False
        kinds = ([number[1:] for number in _numbers_of(each)] for each in (dtype, right))
        return right, next(kinds) == next(kinds)

    @functools.cached_property
    def _numbers(self) -> list[_Number]:
        """In order of offset; none if they cannot be had, as for a struct with a pointer."""
        size, prober = self._size, self._prober
        fits = 2 * size <= prober.device.max_constant_buffer_size
        both = prober.initialised(self._name, size, (1, -2)) if fits else None
        pairs = np.frombuffer(both or b"", np.uint8).reshape(2, -1).T.tobytes()
        return [
            _Number(match.start() // 2, match.lastgroup or "", len(match[0]) // 2)
            for match in _NUMBER.finditer(pairs)
        ]

    @functools.cached_property
    def _maybe_padding(self) -> set[int]:
        """A char3 looks like a char4, since LLVM fills its last byte like the others."""
        if not any(map(self._text.may_mention, ("char3", "uchar3"))):
            return set()
        chars = {number.offset for number in self._numbers if number.size == 1}
        return {at for at in chars if at % 4 == 3 and chars.issuperset(range(at - 3, at))}

    def _covers(self, dtype: DType) -> bool:
        """Whether every number of the struct has its like in the dtype. The rest is padding."""
        given = set(_numbers_of(dtype))
        maybe_unions = {number.offset for number in self._numbers if self._has_unions}
        loose = np.zeros(self._size, bool)  # bytes whose type is not the point
        for offset, kind, size in given:
            loose[offset : offset + size] |= kind == "V" or offset in maybe_unions
        return all(
            number in given or loose[number.offset] or number.offset in self._maybe_padding
            for number in self._numbers
        )

    def _names_agree(self, dtype: DType, path: str, start: int) -> bool:
        for name, member in self._named(dtype, path).items():
            given, field = _fields(dtype)[name]
            if start + given != member.offset or not _may_stand_for(field, member):
                return False
            if not self._names_agree(field.base, _inside(path, name, field), member.offset):
                return False
        return True

    def _named(self, dtype: DType, path: str) -> dict[str, _Number]:
        """The members that the fields name. All but plain numbers are of the kind "V"."""
        names = [] if _is_vector(dtype) else list(filter(self._text.may_mention, dtype.names or ()))
        paths = tuple(path + name for name in names)
        if paths and paths not in self._members:
            questions = [
                question
                for each in paths
                for question in (
                    f"__builtin_offsetof({self._name}, {each})",
                    f"__builtin_classify_type((({self._name} *)0)->{each})",
                    f"sizeof((({self._name} *)0)->{each})",
                )
            ]
            self._members[paths] = self._prober.numbers(questions, " ".join((self._name, *paths)))
        answer = self._members.get(paths) or []
        rows = zip(names, answer[::3], answer[1::3], answer[2::3], strict=False)
        return {name: _Number(at, _KINDS.get(kind, "V"), size) for name, at, kind, size in rows}

    def _arrange(self, dtype: DType, path: str, start: int, size: int) -> DType:
        """`dtype` with its fields moved to where the member at `path` has them."""
        members = self._named(dtype, path)
        numbers = self._numbers
        left = deque(
            numbers[bisect_left(numbers, (start,)) : bisect_left(numbers, (start + size,))]
        )
        if dtype.names and len(members) == len(dtype.names):
            fields = {}
            for name, (_, field) in _fields(dtype).items():
                member = members[name]
                fields[name] = member.offset, self._place(field, _inside(path, name, field), member)
            right = _record(fields, start, size)
            if not path and not self._covers(right):
                raise _MismatchError
            return right
        offset, right = _take(dtype, left, self._maybe_padding)
        if left or offset != start or right.itemsize > size:
            raise _MismatchError
        if right.names and not _is_vector(right):
            right = _record(_fields(right), 0, size)
        if not self._names_agree(right, path, start):
            raise _MismatchError
        return right

    def _place(self, field: DType, path: str, member: _Number) -> DType:
        """What a field must be to stand for the member that it names."""
        start, kind, size = member
        if kind != "V":
            return field if _may_stand_for(field, member) else np.dtype(f"{kind}{size}")
        if field.base.names and field.shape and not _is_vector(field.base):
            item = self._arrange(field.base, path, start, size // prod(field.shape))
            return np.dtype((item, field.shape))
        unseen = self._has_unions or not self._numbers
        if field.itemsize == size and unseen and not field.names:
            return field
        if field.itemsize == size and field.shape[-1:] == (4,):  # 3-vectors with their padding
            lanes = set(self._numbers)
            if all(each in lanes for i, each in enumerate(_numbers_of(field, start)) if i % 4 < 3):
                return field
        return self._arrange(field, path, start, size)


def _may_stand_for(field: DType, member: _Number) -> bool:
    if member.kind == "V":
        return True
    kinds = {number.kind for number in _numbers_of(field)}
    return field.itemsize == member.size and kinds <= {member.kind, "V"}


def _take(dtype: DType, numbers: deque[_Number], maybe_padding: set[int]) -> _Placed:
    """Lay a dtype over the next numbers of the struct."""
    if dtype.names and not _is_vector(dtype):
        fields = {
            name: _take(field, numbers, maybe_padding)
            for name, (_, field) in _fields(dtype).items()
        }
        start = min(offset for offset, _ in fields.values())
        stop = max(offset + field.itemsize for offset, field in fields.values())
        return start, _record(fields, start, stop - start)
    if dtype.shape and prod(dtype.shape):
        items = [_take(dtype.base, numbers, maybe_padding) for _ in range(prod(dtype.shape))]
        start, item = items[0]
        _skip_padding(dtype, start, numbers, maybe_padding)
        step = items[1][0] - start if len(items) > 1 else item.itemsize
        if items != [(start + index * step, item) for index in range(len(items))]:
            raise _MismatchError
        if step != item.itemsize:
            if not item.names:
                raise _MismatchError
            item = _record(_fields(item), 0, step)
        return start, np.dtype((item, dtype.shape))
    given = list(_numbers_of(dtype))
    if not 0 < len(given) <= len(numbers):
        raise _MismatchError
    taken = [numbers.popleft() for _ in given]
    start, kind, size = taken[0]
    _skip_padding(dtype, start, numbers, maybe_padding)
    if taken == list(_numbers_of(dtype, start)):
        return start, dtype
    if len(taken) > 1:
        raise _MismatchError
    return start, np.dtype(f"{kind}{size}")


def _skip_padding(dtype: DType, start: int, left: deque[_Number], maybe_padding: set[int]) -> None:
    is_triple = dtype.shape == (3,) or _is_vector(dtype)
    if is_triple and left and left[0].offset == start + 3 and start + 3 in maybe_padding:
        left.popleft()


def _numbers_of(dtype: DType, start: int = 0) -> Iterator[_Number]:
    if dtype.names:
        for name, (offset, field) in _fields(dtype).items():
            if not (name.startswith("padding") and _is_vector(dtype)):
                yield from _numbers_of(field, start + offset)
    elif dtype.shape:
        for index in range(prod(dtype.shape)):
            yield from _numbers_of(dtype.base, start + index * dtype.base.itemsize)
    else:
        size = {"c": dtype.itemsize // 2, "S": 1, "U": 4}.get(dtype.kind, dtype.itemsize)
        kind = {"c": "f", "f": "f", "V": "V"}.get(dtype.kind, "i")
        for offset in range(0, dtype.itemsize, size or 1):
            yield _Number(start + offset, kind, size)


def _is_vector(dtype: DType) -> bool:
    """Whether it is one of pyopencl.cltypes, whose first lane is both s0 and x."""
    fields: Any = dtype.fields or {}
    return "x" in fields and "s0" in fields and all(map(_LANE.fullmatch, dtype.names or ()))


def _inside(path: str, name: str, field: DType) -> str:
    return f"{path}{name}{'[0]' * len(field.shape)}."


def _fields(dtype: DType) -> dict[str, _Placed]:
    fields: Any = dtype.fields
    return {name: (fields[name][1], fields[name][0]) for name in dtype.names or ()}


def _record(fields: dict[str, _Placed], start: int, size: int) -> DType:
    if any(offset - start + field.itemsize > size for offset, field in fields.values()):
        raise _MismatchError
    return np.dtype(
        {
            "names": list(fields),
            "formats": [field for _, field in fields.values()],
            "offsets": [offset - start for offset, _ in fields.values()],
            "itemsize": size,
        }
    )
