"""Whether `out` is a source under another name: a view, a second map, or a second opening."""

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
from memruntime.tiles.operands import Operand, is_from, memmap_of, owner_of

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
        written = {place.home: place for place in _places(out)}
        pairs = [(place, written[place.home]) for place in _places(source) if place.home in written]
        met = [(a, b) for a, b in pairs if not _are_apart(a.extent, b.extent)]
        if not met:
            return False
        if not any(a.exact and b.exact and _layout(a.extent) == _layout(b.extent) for a, b in met):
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


def _places(operand: Operand) -> list[_Place]:
    """Where it lies, under each name that another operand might have for that."""
    data = operand.data
    if isinstance(data, np.ndarray):
        return _of_array(data)
    if isinstance(data, Tensor):
        return [_Place(id(data.storage.replicas or data.storage), _extent(data, data.offset))]
    if is_from("h5py", data):
        return _of_dataset(getattr(data, "_dset", data))  # `astype` and `fields` wrap one
    if is_from("zarr", data):
        return [_Place(("zarr", _zarr_home(data)))]
    with contextlib.suppress(Exception):  # an unknown wrapper, which may be for writing only
        owner = np.asarray(data[(slice(0, 0),) * len(operand.shape)])
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        if owner.size:
            return [place._replace(exact=False) for place in _of_array(owner)]
    return [_Place(id(data))]


def _of_array(array: Array) -> list[_Place]:
    address, places = array.ctypes.data, []
    if not isinstance(owner_of(array), np.ndarray):
        if mapped := _mapped_file(address):
            places.append(_Place(mapped[0], _extent(array, mapped[1])))
        if found := memmap_of(array):
            places.append(
                _Place(os.path.realpath(str(found[0].filename)), _extent(array, found[1]))
            )
    return places or [_Place(_MEMORY, array)]


def mapped_inode(array: Array) -> int | None:
    """Of the file that it really maps, which another may have replaced. Only Linux tells."""
    mapped = _mapped_file(array.ctypes.data)
    return int(mapped[0].split()[1]) if mapped else None


def _mapped_file(address: int) -> tuple[bytes, int] | None:
    """Its device and inode, and the offset in it."""
    maps = _MAPS.read_bytes() if _MAPS.exists() else b""
    for start, stop, offset, file in _MAPPED_FILE.findall(maps):
        if int(start, 16) <= address < int(stop, 16):
            return file, address - int(start, 16) + int(offset, 16)
    return None


def _of_dataset(dataset: Any) -> list[_Place]:
    """HDF5's. It may also be mapped, or be a member of a virtual one."""
    path = Path(dataset.file.filename)
    places = [_Place(("h5py", dataset.id))]
    if (offset := dataset.id.get_offset()) is not None:
        places.append(_Place(os.path.realpath(path), _extent(dataset, offset), exact=False))
    members = {(path, dataset.name)} if dataset.name else set()
    for _, file, name, _ in dataset.virtual_sources() if dataset.is_virtual else ():
        files = [path] if file == "." else [path.parent / file, Path(file)]
        members.update((each, name) for each in files)
    homes = {(os.path.realpath(file), name.lstrip("/")) for file, name in members}
    return places + [_Place(home, exact=False) for home in homes]


def _zarr_home(array: Any) -> object:
    folder = getattr(array.store, "root", None) or getattr(array.store, "path", None)
    if isinstance(folder, str | Path):
        return os.path.realpath(Path(folder, array.path))
    return str(getattr(array, "store_path", (id(array.store), array.path)))  # Zarr 3, or else 2


def _extent(like: Any, offset: int) -> Array:
    strides = getattr(like, "strides", None)  # or else it is dense
    fields = {"shape": like.shape, "strides": strides, "typestr": f"|V{like.dtype.itemsize}"}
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
