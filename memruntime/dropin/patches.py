"""Changes to pyopencl's classes and modules that can be undone, in any order."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

_WORD = ctypes.sizeof(ctypes.c_void_p)
_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []

    def wrap(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        """Put `make(what is there)` in its place. Whoever keeps that may call it after `undo`."""
        own, inner = vars(owner).get(name, _ABSENT), getattr(owner, name)
        outer = functools.wraps(inner)(make(inner))
        placed = staticmethod(outer) if isinstance(own, staticmethod) else outer

        def undo() -> None:
            if vars(owner).get(name) is not placed:  # wrapped again since, so it must stay
                return
            if own is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, own)

        self._undo.append(undo)
        setattr(owner, name, placed)
        if name == "__init__" and (shortcut := _call_shortcut(owner)) and (was := shortcut.value):
            self._undo.append(lambda: setattr(shortcut, "value", was))
            shortcut.value = None

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


def _call_shortcut(cls: type) -> ctypes.c_void_p | None:
    """The class's vectorcall pointer (PEP 590), by which nanobind skips a replaced `__init__`.

    With none there, Python calls the class in the ordinary way. A stand-in class would not be the
    type of its instances, and would miss each `from pyopencl import Buffer` that came before it.
    """
    if sys.implementation.name != "cpython":
        return None
    meta: Any = type(cls)
    # A type begins: header, ob_size, name, basicsize, itemsize, dealloc, vectorcall_offset.
    fields = (ctypes.c_ssize_t * 6).from_address(id(meta) + object.__basicsize__)
    as_expected = (fields[2], fields[3]) == (meta.__basicsize__, meta.__itemsize__)
    if not as_expected or not 0 < fields[5] <= meta.__basicsize__ - _WORD:
        return None
    return ctypes.c_void_p.from_address(id(cls) + fields[5])
