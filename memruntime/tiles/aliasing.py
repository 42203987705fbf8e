"""Whether `out` is a source under another name: a view, a second map, or a second opening."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from memruntime.errors import ArgumentError
from memruntime.layout.dtypes import Array
from memruntime.tensor import Tensor
from memruntime.tiles.operands import Operand, library_of, owner_of

_MAPS = Path("/proc/self/maps")
_MAPPED_FILE = re.compile(rb"^(\w+)-(\w+) \S+ (\w+) (\S+ [1-9]\d*)", re.MULTILINE)
_MOST_WORK = 100_000  # for NumPy's exact test, which can take exponential time
_MEMORY = "memory"


class _Place(NamedTuple):
    home: object  # equal for two that may overlap
    extent: Array | None = None  # has its addresses in the home, and is never read
    exact: bool = True  # or else it is only known to lie somewhere in that


def check_in_place(source: Operand, out: Operand, has_halo: bool) -> bool:
    """Whether the two are the same elements. Raises for any overlap that would give wrong ones."""
    if source.data is not out.data:
        first, second = _place(source), _place(out)
        if first.home != second.home or _are_apart(first.extent, second.extent):
            return False
        if not (first.exact and second.exact and _layout(first.extent) == _layout(second.extent)):
            raise ArgumentError(
                "out overlaps a source, so tiles would read what others have written; "
                "write to another array"
            )
    if has_halo:
        raise ArgumentError(
            "out is a source too, so halos would read what other tiles have written; "
            "write to another array"
        )
    return True


def _place(operand: Operand) -> _Place:
    data, library = operand.data, library_of(operand.data)
    if isinstance(data, np.ndarray):
        return _of_array(data)
    if isinstance(data, Tensor):
        return _Place(id(data.storage.replicas or data.storage), _extent(data, data.offset))
    if library == "h5py":
        return _Place((library, data.id))
    if library == "zarr":
        return _Place((library, _zarr_home(data)))
    with contextlib.suppress(Exception):  # an unknown wrapper, which may be for writing only
        owner = np.asarray(data[(slice(0, 0),) * len(operand.shape)])
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        if owner.size:
            return _of_array(owner)._replace(exact=False)
    return _Place(id(data))


def _of_array(array: Array) -> _Place:
    address = array.ctypes.data
    if not isinstance(owner_of(array), np.ndarray):
        if _MAPS.exists():
            for start, stop, offset, file in _MAPPED_FILE.findall(_MAPS.read_bytes()):
                if int(start, 16) <= address < int(stop, 16):
                    return _Place(file, _extent(array, address - int(start, 16) + int(offset, 16)))
        base: Any = array
        while isinstance(base.base, np.ndarray):
            base = base.base
        if isinstance(base, np.memmap) and base.filename:
            offset = address - base.ctypes.data + base.offset
            return _Place(os.path.realpath(base.filename), _extent(array, offset))
    return _Place(_MEMORY, array)


def _zarr_home(array: Any) -> object:
    folder = getattr(array.store, "root", None) or getattr(array.store, "path", None)
    if isinstance(folder, str | Path):
        return os.path.realpath(Path(folder, array.path))
    return str(getattr(array, "store_path", (id(array.store), array.path)))  # Zarr 3, or else 2


def _extent(like: Array | Tensor, offset: int) -> Array:
    fields = {"shape": like.shape, "strides": like.strides, "typestr": f"|V{like.dtype.itemsize}"}
    interface = {**fields, "data": (offset + 1, True), "version": 3}  # 0 would mean no memory
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _are_apart(first: Array | None, second: Array | None) -> bool:
    try:
        known = first is not None and second is not None
        return known and not np.shares_memory(first, second, max_work=_MOST_WORK)  # type: ignore[arg-type,unused-ignore]
    except np.exceptions.TooHardError:
        return False


def _layout(extent: Array | None) -> object:
    if extent is None:
        return None
    strides = [stride for stride, n in zip(extent.strides, extent.shape, strict=True) if n > 1]
    return extent.ctypes.data, extent.itemsize, strides
