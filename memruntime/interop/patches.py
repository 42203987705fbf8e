"""Changes to pyopencl's classes and modules that can be undone, in any order."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

Make = Callable[[Any], Any]  # from what is there, what takes its place

_WORD = ctypes.sizeof(ctypes.c_void_p)
_ABSENT = object()


class _Site:
    """One attribute. Its wrappers nest around the original, the first innermost."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name
        self.makers: list[Make] = []
        self._original = self._placed = vars(owner).get(name, _ABSENT)
        self._inner = getattr(owner, name)
        self._built: dict[tuple[Make, ...], Any] = {}  # so that undoing brings back the same object
        self._shortcut = _call_shortcut(owner) if name == "__init__" else None
        self._shortcut_was = self._shortcut.value if self._shortcut is not None else None

    @property
    def is_covered(self) -> bool:
        """By somebody else's patch, which still calls ours and so has to stay."""
        return vars(self.owner).get(self.name, _ABSENT) is not self._placed

    def rebuild(self) -> None:
        value, built = self._inner, {}
        for count, make in enumerate(self.makers, 1):
            nest = tuple(self.makers[:count])
            value = built[nest] = self._built.get(nest) or make(value)
            if callable(value):
                functools.update_wrapper(value, self._inner)
        kept = {nest: each for nest, each in self._built.items() if set(nest) <= set(self.makers)}
        self._built = kept | built
        if not self.makers:
            value = self._original
        elif self.name == "from_int_ptr":
            value = staticmethod(value)
        self._placed = value
        if value is _ABSENT:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, value)
        if self._shortcut is not None:
            self._shortcut.value = None if self.makers else self._shortcut_was


_sites: dict[tuple[Any, str], _Site] = {}


class Patches:
    def __init__(self) -> None:
        self._made: list[tuple[_Site, Make]] = []

    def wrap(self, owner: Any, name: str, make: Make, innermost: bool = False) -> None:
        """Whoever keeps the wrapper may still call it after `undo`."""
        site = _sites.get((owner, name))
        if site is None or not site.makers or site.is_covered:
            site = _sites[owner, name] = _Site(owner, name)
        site.makers.insert(0 if innermost else len(site.makers), make)
        self._made.append((site, make))
        site.rebuild()

    def undo(self) -> None:
        while self._made:
            site, make = self._made.pop()
            site.makers.remove(make)
            if not site.is_covered:
                site.rebuild()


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
