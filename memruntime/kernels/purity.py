"""Whether a kernel's methods give the same commands whenever they get the same layouts.

Then they can be recorded. That holds if the class promises it with `repeatable`, or if their code
plainly reads nothing else but constants. Whatever is not plain counts against it, which only means
that Python runs each time. The constants are looked at again before each replay.
"""

from __future__ import annotations

import builtins
import dis
import inspect
import math
import sys
import types
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import numpy as np

from memruntime.capture.values import constant_key
from memruntime.launch.launcher import Launcher
from memruntime.launch.program import Program
from memruntime.tensor import Tensor

Guards = list[
    tuple[Callable[[Any], Any], Any]
]  # how to get a value given the kernel, and what it was

_MISSING = object()
_EFFECTS = ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "IMPORT_NAME")
_BUILTINS = (
    *(
        abs,
        all,
        any,
        bool,
        dict,
        divmod,
        enumerate,
        float,
        int,
        isinstance,
        len,
        list,
        map,
        max,
        min,
    ),
    *(range, reversed, round, slice, sorted, str, sum, super, tuple, zip, TypeError, ValueError),
)
_OURS = ["Layout", "Requirements", "cast", "concat", "copy", "pack", "resize", "unpack"]
# These tell one call's tensors from another's, or lead out of the library.
_TELLING = frozenset(("manager", "offset", "start", "stop", "storage", "storage_index"))


class _Impure(Exception):
    pass


def guards_of(kernel: Any, methods: Iterable[str]) -> Guards | None:
    """None if the methods must run each time."""
    reader = _Reader(kernel)
    try:
        for name in methods:
            reader.attribute(name)
    except _Impure:
        return None
    return reader.guards


def hold(guards: Guards, kernel: Any) -> bool:
    for get, value in guards:
        now = get(kernel)
        if now is not value and not _equal_constants(now, value):
            return False
    return True


def _equal_constants(first: Any, second: Any) -> bool:
    try:
        return constant_key(first) == constant_key(second)
    except TypeError:
        return False


class _Reader:
    def __init__(self, kernel: Any) -> None:
        self.guards: Guards = []
        self._kernel = kernel
        self._seen: set[object] = set()

    def attribute(self, name: str) -> None:
        """A name that the code may use on `self`."""
        kernel, classes = self._kernel, type(self._kernel).__mro__
        if name in self._seen:
            return
        self._seen.add(name)
        if hasattr(type(kernel), "__getattr__") or name.startswith("__"):
            raise _Impure
        found = inspect.getattr_static(kernel, name, _MISSING)
        if found is _MISSING:
            return
        if not isinstance(found, types.FunctionType) or name in getattr(kernel, "__dict__", ()):
            self._watch(lambda kernel: getattr(kernel, name, _MISSING), found)
            return
        for kind in classes:  # `super()` can reach each of them
            if name in vars(kind) and vars(kind).get("repeatable"):
                for own in list(getattr(kernel, "__dict__", ())):
                    self.attribute(own)
                return
            if name in vars(kind):
                self._value(vars(kind)[name])

    def _watch(self, get: Callable[[Any], Any], value: Any, names: Iterable[str] = ()) -> None:
        self.guards.append((get, value))
        self._value(value, names)

    def _value(self, value: Any, names: Iterable[str] = ()) -> None:
        """`names` are the attributes that the code takes from it."""
        if isinstance(value, types.FunctionType) and not _is_ours(value):
            self._function(value)
        elif isinstance(value, types.ModuleType):
            known = value is math or value is np or value is sys.modules["memruntime"]
            if not (
                known and names and all(_is_harmless(getattr(value, n, _MISSING)) for n in names)
            ):
                raise _Impure
        elif not _is_harmless(value):
            raise _Impure

    def _function(self, function: types.FunctionType) -> None:
        if function in self._seen:
            return
        self._seen.add(function)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._value(default)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        cells.pop("__class__", None)
        codes, namespace = [function.__code__], function.__globals__
        for code in codes:
            codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
            steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
            for step, following in pairwise(steps):
                name, takes = step.argval, following.opname in ("LOAD_ATTR", "LOAD_METHOD")
                taken = [following.argval] * takes
                if step.opname in _EFFECTS or (step.opname == "STORE_DEREF" and name in cells):
                    raise _Impure
                if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
                    if name in _TELLING:
                        raise _Impure
                    self.attribute(name)
                elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name not in namespace:
                    self._value(getattr(builtins, name, _MISSING))
                elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                    self._watch(lambda _, name=name: namespace.get(name), namespace[name], taken)  # type: ignore[misc]
                elif step.opname == "LOAD_DEREF" and name in cells:
                    self._watch(lambda _, c=cells[name]: _content(c), _content(cells[name]), taken)  # type: ignore[misc]


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _is_ours(value: Any) -> bool:
    package = sys.modules["memruntime"]
    return any(value is getattr(package, name) for name in _OURS)


def _is_harmless(value: Any) -> bool:
    """It never changes, and calling it gives the same each time."""
    if isinstance(value, Program | Launcher | Tensor) or _is_ours(value):
        return True
    if isinstance(value, type) or callable(value):
        is_number = isinstance(value, type) and issubclass(value, np.number)
        in_math = getattr(value, "__module__", None) == "math"
        return (
            is_number or in_math or any(value is each for each in (*_BUILTINS, np.dtype, np.prod))
        )
    if type(value) is tuple:
        return all(map(_is_harmless, value))
    return _equal_constants(value, value)
