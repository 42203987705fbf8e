"""The arrays that tiles are read from and written to."""

import contextlib
import mmap
import sys
from math import prod
from typing import Any

import numpy as np

from memruntime.errors import ArgumentError, ArgumentTypeError
from memruntime.host.arrays import as_raw, as_source, as_target
from memruntime.layout.dtypes import Array, DType, device_dtype
from memruntime.layout.strides import Shape, as_shape, integers
from memruntime.tensor import Tensor


def is_dask(data: Any) -> bool:
    return "dask.array" in sys.modules and isinstance(data, sys.modules["dask.array"].Array)


def is_from(library: str, data: Any) -> bool:
    """Whether its class is that library's, or is derived from one that is."""
    return any(each.__module__.partition(".")[0] == library for each in type(data).__mro__)


def owner_of(array: Array) -> Any:
    """The object whose memory it views."""
    owner: Any = array
    while getattr(owner, "base", None) is not None:
        owner = owner.base
    return owner.obj if isinstance(owner, memoryview) else owner


def memmap_of(array: Array) -> tuple[np.memmap[Any, Any], int] | None:
    """The map of a named file that it views, and the place of its first element in that file."""
    base: Any = array
    while isinstance(base.base, np.ndarray):
        base = base.base
    if isinstance(base, np.memmap) and base.filename:
        return base, array.ctypes.data - base.ctypes.data + base.offset
    return None


class Operand:
    """If it is `direct`, a slice of it is a view that `copy` takes. Otherwise slicing is I/O."""

    def __init__(self, data: Any, written: bool = False) -> None:
        if isinstance(data, np.ndarray) or is_from("torch", data):
            data = as_target(data) if written else as_source(data)
        access = "__setitem__" if written else "__getitem__"
        if not all(hasattr(data, name) for name in ("shape", "dtype", access)):
            raise ArgumentTypeError(
                f"{'out' if written else 'a source'} must have a shape and a dtype and slice like "
                f"a NumPy array, which a {type(data).__name__} does not; pass an array"
            )
        self.data = data
        self.shape: Shape = as_shape(data.shape)
        self.dtype: DType = device_dtype(data.dtype)
        self.direct = isinstance(data, np.ndarray | Tensor)
        owner = owner_of(data) if isinstance(data, np.ndarray) else None
        self.mapped = type(owner) is mmap.mmap  # the pool's pages are a subclass
        self.chunks = _chunks(data, len(self.shape), written)
        decodes = is_from("zarr", data) or getattr(data, "compression", None)
        # What its library holds in memory to reach any one element.
        self.decoded_bytes = prod(self.chunks or ()) * self.dtype.itemsize if decodes else 0

    def read(self, key: tuple[slice, ...]) -> Any:
        if self.direct:
            part = view(self.data, key)
            if self.mapped:
                _page_in(part)
            return part
        part = self.data[key]
        if getattr(part, "mask", None) is np.False_:  # netCDF's, with nothing masked
            part = part.data
        array, shape = as_source(part), tuple(each.stop - each.start for each in key)
        if array.shape != shape:
            raise ArgumentError(
                f"a slice of shape {shape} of this {type(self.data).__name__} came with shape "
                f"{array.shape}; pass a source that slices like a NumPy array"
            )
        return array


def view(data: Any, key: tuple[slice, ...]) -> Any:
    """A view even at rank 0, where NumPy's `()` would give a scalar."""
    return data[key] if key else data


def _page_in(array: Array) -> None:
    """Read an element of each page, so that the copy to the device need not wait for the disk."""
    raw = as_raw(array)
    raw = raw.reshape(-1) if raw.flags.c_contiguous else raw
    steps = (max(1, mmap.PAGESIZE // (abs(stride) or 1)) for stride in raw.strides)
    raw[tuple(slice(None, None, step) for step in steps)].copy()


def _chunks(data: Any, rank: int, written: bool) -> Shape | None:
    """The shape that it stores in one piece. Zarr reads a shard in chunks, but writes it whole."""
    for name in ("shards", "chunks") if written else ("chunks",):
        with contextlib.suppress(AttributeError, NotImplementedError, ArgumentTypeError):
            chunks = integers(getattr(data, name), name)
            if len(chunks) == rank and min(chunks, default=0) > 0:
                return chunks
    return None
