"""`map_tiles` as a Dask graph: Dask adds each chunk's halo, and a task tiles that chunk."""

import dataclasses
import os
import pickle
import threading
import uuid
from collections.abc import Sequence
from itertools import accumulate
from operator import add
from typing import Any

import cloudpickle
import dask.array as da
import numpy as np
from dask.array.overlap import ensure_minimum_chunksize, overlap
from dask.sizeof import sizeof

from memruntime.errors import ArgumentError, FileError
from memruntime.layout.dtypes import Array, DType
from memruntime.layout.strides import Shape
from memruntime.locking import locked
from memruntime.tiles import dask_plugin
from memruntime.tiles.aliasing import mapped_inode
from memruntime.tiles.boxes import Box
from memruntime.tiles.dask_workers import task_manager
from memruntime.tiles.job import Job
from memruntime.tiles.operands import Operand, is_dask, memmap_of
from memruntime.tiles.progress import ProgressBar
from memruntime.tiles.recipe import Recipe, has_channels, make_recipe
from memruntime.tiles.running import run

dask_plugin.register(sizeof)  # a checkout that is not installed has no entry point

# A process's chunks take turns, or each would size its tiles for memory that another then takes.
_device_turn = threading.RLock()


def map_chunks(
    function: Any, given: Sequence[Any], dtype: DType | None, halo: Any, tile: Any, scope: str
) -> Any:
    lazy = [each for each in given if is_dask(each)]
    if any(np.isnan(each.shape).any() for each in lazy):
        raise ArgumentError("the Dask array's shape is unknown; call its compute_chunk_sizes()")
    sources = [Operand(each) for each in given]
    recipe = make_recipe(function, sources, halo, tile, scope)
    dtype = np.dtype(given[0].dtype) if dtype is None else dtype
    shape, own_chunks = sources[0].shape, lazy[0].chunks
    if 0 in shape:
        return da.empty(shape, dtype=dtype, chunks=own_chunks)
    # Dask takes a halo from the next chunk alone.
    chunks = tuple(map(ensure_minimum_chunksize, recipe.halo, own_chunks, strict=True))
    if has_channels(shape, scope):
        chunks = (*chunks[:-1], shape[-1:])
    depth = {axis: more * (len(chunks[axis]) > 1) for axis, more in enumerate(recipe.halo)}
    arrays = [_in_chunks(source, chunks) for source in sources]
    if any(depth.values()):
        arrays = [overlap(each, depth, "none", allow_rechunk=False) for each in arrays]
    task = _ChunkTask(_Parcel(recipe), [(0, *accumulate(each)) for each in chunks], dtype)
    meta = np.empty((0,) * len(shape), dtype)
    result = da.map_blocks(task, *arrays, name=task.name, chunks=chunks, dtype=dtype, meta=meta)
    return result.rechunk(own_chunks)


def _in_chunks(source: Operand, chunks: Any) -> Any:
    if is_dask(source.data):
        return source.data.rechunk(chunks)
    return da.from_array(_Mapped(source.data) if source.mapped else source.data, chunks, name=False)


class _Mapped:
    """A memory map with no `copy` method, with which Dask would at once load it whole."""

    def __init__(self, array: Array) -> None:
        self._array, self.shape, self.dtype, self.ndim = array, array.shape, array.dtype, array.ndim

    def __getitem__(self, key: Any) -> Any:
        return self._array[key]

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process opens the file itself, if that has the same bytes."""
        array, found, inode = self._array, memmap_of(self._array), mapped_inode(self._array)
        if not (found and inode and found[0].mode != "c" and _inode(found[0].filename) == inode):
            return _Mapped, (array,)
        layout = array.shape, array.dtype, found[1], array.strides
        return _reopened, (found[0].filename, inode, *layout)


def _inode(path: Any) -> int | None:
    return os.stat(path).st_ino if os.path.exists(path) else None


def _reopened(
    path: str, inode: int, shape: Shape, dtype: DType, offset: int, strides: Shape
) -> _Mapped:
    if _inode(path) != inode:
        raise FileError(
            f"{path}: this worker does not see the file that was mapped; "
            "put it on a file system that all workers share, and leave it in place"
        )
    return _Mapped(np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides))


class _Parcel:
    """A recipe that travels unopened, so that tensors in it arrive only on a worker's device."""

    def __init__(self, content: Recipe | bytes) -> None:
        self._content = content

    def open(self) -> Recipe:
        if isinstance(self._content, bytes):
            self._content = pickle.loads(self._content)
        assert isinstance(self._content, Recipe)
        return self._content

    def __reduce__(self) -> tuple[Any, ...]:
        content = self._content
        return _Parcel, (content if isinstance(content, bytes) else cloudpickle.dumps(content),)


@dataclasses.dataclass(eq=False)
class _ChunkTask:
    parcel: _Parcel
    edges: list[Shape]  # of the chunks, on each axis
    dtype: DType
    # A function's code does not tell what it computes, so no two calls share results.
    name: str = dataclasses.field(default_factory=lambda: f"map_tiles-{uuid.uuid4().hex}")

    def __dask_tokenize__(self) -> str:
        return self.name

    def __call__(self, *parts: Array, block_id: Shape = ()) -> Array:
        return locked(_device_turn, self._run, parts, block_id)

    def _run(self, parts: Sequence[Array], block_id: Shape) -> Array:
        manager, recipe = task_manager(), self.parcel.open()
        places = list(zip(self.edges, block_id, strict=True))
        box = Box(*(tuple(edges[index + side] for edges, index in places) for side in (0, 1)))
        window = box.grown(recipe.halo, tuple(edges[-1] for edges in self.edges))
        start = tuple(each.start for each in box.within(window))
        region = Box(start, tuple(map(add, start, box.shape, strict=True)))
        sources = [Operand(np.asanyarray(part)) for part in parts]
        job = Job(recipe, sources, region, window.start, None, self.dtype, ProgressBar(0, False))
        result: Array = run(job, [manager]).data
        return result
