"""Whether a kernel's methods give the same commands whenever they get the same layouts.

Then they can be recorded. That holds if the class promises it with `repeatable`, or if their code
plainly reads nothing else but constants. Whatever is not plain counts against it, which only means
that Python runs each time. The constants are looked at again before each replay.
"""

import builtins
import dis
import inspect
import math
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import pairwise
from operator import attrgetter
from typing import Any

import numpy as np

from memruntime.capture.values import constant_key
from memruntime.launch.launcher import Launcher
from memruntime.launch.program import Program
from memruntime.tensor import Tensor

# How to get each value, given the kernel, and what it was.
Guards = list[tuple[Callable[[Any], Any], Any]]

_MISSING = object()
_EFFECTS = frozenset(
    ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "DELETE_DEREF", "IMPORT_NAME")
) | {"LOAD_BUILD_CLASS", "MATCH_CLASS"}
_TAKING = "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"
_LOOKUPS = {"__getattr__", "__getattribute__"}
_CONSTANTS = "LOAD_CONST", "LOAD_COMMON_CONSTANT"
_CALLABLES = (
    *(abs, all, any, bool, dict, divmod, enumerate, float, int, isinstance, len, list, map, max),
    *(min, range, reversed, round, slice, sorted, str, sum, super, tuple, zip, np.dtype, np.prod),
    *(AssertionError, NotImplementedError, RuntimeError, TypeError, ValueError),
)
_OURS = ["Layout", "Requirements", "cast", "concat", "copy", "pack", "resize", "unpack"]
_OURS += ["ArgumentError", "ArgumentTypeError", "DTypeError"]
# These tell one call's tensors from another's, or lead out of the library.
_TELLING = {"allocator", "manager", "offset", "start", "stop", "storage", "storage_index"}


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
    try:
        for get, value in guards:
            now = get(kernel)
            if now is not value and not _equal_constants(now, value):
                return False
    except AttributeError, KeyError:
        return False
    return True


def reads_data(guards: Guards) -> bool:
    """Whether the methods depend on more than code."""
    code = types.CodeType, types.ModuleType
    return not all(callable(value) or isinstance(value, code) for _, value in guards)


def _equal_constants(first: Any, second: Any) -> bool:
    try:
        return constant_key(first) == constant_key(second)
    except TypeError:
        return False


class _Reader:
    """`self` may only have attributes taken from it, so those are all that is seen of the kernel."""

    def __init__(self, kernel: Any) -> None:
        self.guards: Guards = []
        self._kernel = kernel
        self._seen: set[object] = set()

    def attribute(self, name: str) -> None:
        kernel, kind = self._kernel, type(self._kernel)
        if not self._is_new(name):
            return
        if any(_LOOKUPS & vars(each).keys() for each in kind.__mro__[:-1]):
            raise _Impure
        found = inspect.getattr_static(kernel, name, _MISSING)
        if isinstance(found, types.FunctionType) and name not in vars(kernel):
            self.guards.append((attrgetter(f"{name}.__func__"), found))
            self._method(found, name)
        elif type(found) is property:
            self.guards.append((lambda kernel: getattr(type(kernel), name), found))
            self._method(found.fget, name)
        elif type(found) is staticmethod:
            self._watch(name, attrgetter(name), found.__func__)
        else:
            self._watch(name, attrgetter(name), found)

    def _inherited(self, name: str) -> None:
        """What `super()` can reach."""
        for kind in type(self._kernel).__mro__[1:]:
            if name in vars(kind):
                self.guards.append((partial(_item, vars(kind), name), vars(kind)[name]))
                self._method(vars(kind)[name], name)

    def _method(self, function: Any, name: str) -> None:
        if not isinstance(function, types.FunctionType) or not function.__code__.co_argcount:
            raise _Impure
        this = function.__code__.co_varnames[0]
        owners = [vars(kind) for kind in type(self._kernel).__mro__]
        if not any(each.get("repeatable") and each.get(name) is function for each in owners):
            self._function(function, this)
            return
        for code, steps in _code_in(function.__code__):
            for step, following in pairwise(steps):
                if _loads(code, step)[-1:] == (this,) and following.opname in _TAKING[:2]:
                    self.attribute(following.argval)
        for own in list(vars(self._kernel)):
            self.attribute(own)

    def _is_new(self, key: object) -> bool:
        count = len(self._seen)
        self._seen.add(key)
        return len(self._seen) > count

    def _watch(self, key: object, get: Any, value: Any, taken: str | None = None) -> None:
        if self._is_new((key,)):
            self.guards.append((get, value))
        self._value(value, taken)

    def _value(self, value: Any, taken: str | None = None) -> None:
        """`taken` is the attribute that the code takes from it at once."""
        if isinstance(value, types.FunctionType) and not _is_ours(value):
            self._function(value)
        elif isinstance(value, types.ModuleType):
            known = value is math or value is np or value is sys.modules["memruntime"]
            if not (known and taken and _is_harmless(getattr(value, taken, _MISSING))):
                raise _Impure
        elif not _is_harmless(value):
            raise _Impure

    def _function(self, function: types.FunctionType, this: str | None = None) -> None:
        """`this` is its name for the kernel."""
        if not self._is_new((function, this)):
            return
        if vars(function):
            raise _Impure
        defaults, named = function.__defaults__, function.__kwdefaults__

        def code_now(kernel: Any) -> object:  # reloaders swap all three
            unchanged = function.__defaults__ is defaults and function.__kwdefaults__ is named
            return unchanged and function.__code__

        self.guards.append((code_now, function.__code__))
        for default in (*(defaults or ()), *(named or {}).values()):
            self._value(default)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        cells.pop("__class__", None)
        namespace = function.__globals__
        for code, steps in _code_in(function.__code__):
            for before, step, following in zip([steps[0], *steps], steps, steps[1:], strict=False):
                operation, name, loads = step.opname, step.argval, _loads(code, step)
                taken = following.argval if following.opname in _TAKING else None
                if operation in _EFFECTS or (operation == "STORE_DEREF" and name in cells):
                    raise _Impure
                if operation == "LOAD_DEREF" and name == "__class__" and before.argval != "super":
                    raise _Impure
                if operation == "IS_OP" and before.opname not in _CONSTANTS:
                    raise _Impure  # two inputs may be one tensor at the next call
                if this in loads[:-1] or (this in loads and not taken):
                    raise _Impure
                if operation in _TAKING:
                    if name in _TELLING or name.startswith("__"):
                        raise _Impure
                    if this in _loads(code, before):
                        self.attribute(name)
                    if "super" in code.co_names:
                        self._inherited(name)
                elif operation == "LOAD_GLOBAL" and name not in namespace:
                    self._value(getattr(builtins, name, _MISSING))
                elif operation == "LOAD_GLOBAL":
                    get = partial(_item, namespace, name)
                    self._watch((id(namespace), name), get, namespace[name], taken)
                elif operation == "LOAD_DEREF" and name in cells:
                    cell = cells[name]
                    self._watch(id(cell), partial(_content, cell), _content(cell, None), taken)


def _code_in(code: types.CodeType) -> Iterator[tuple[types.CodeType, list[dis.Instruction]]]:
    yield code, [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _code_in(each)


def _loads(code: types.CodeType, step: dis.Instruction) -> tuple[str, ...]:
    """The variables whose values it pushes. A fast load of a cell is only for a closure."""
    if step.opname == "LOAD_DEREF":
        return (step.argval,)
    if "LOAD_FAST" not in step.opname:
        return ()
    names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    return tuple(name for name in names if name not in code.co_cellvars + code.co_freevars)


def _item(mapping: Mapping[str, Any], name: str, kernel: Any) -> Any:
    return mapping[name]


def _content(cell: types.CellType, kernel: Any) -> Any:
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
        return is_number or in_math or any(value is each for each in _CALLABLES)
    if type(value) is tuple:
        return all(map(_is_harmless, value))
    return _equal_constants(value, value)
