"""`map_tiles`: checks its arguments, and runs the work or gives it to Dask."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from memruntime.errors import ArgumentError, ArgumentTypeError, DTypeError
from memruntime.layout.dtypes import DType, device_dtype
from memruntime.layout.scopes import GLOBAL
from memruntime.layout.strides import ShapeLike
from memruntime.manager import MemoryManager, default_manager
from memruntime.tensor import Tensor
from memruntime.tiles.aliasing import check_in_place
from memruntime.tiles.boxes import Box
from memruntime.tiles.job import Job
from memruntime.tiles.operands import Operand, is_dask, is_from
from memruntime.tiles.progress import ProgressBar
from memruntime.tiles.recipe import make_recipe
from memruntime.tiles.running import run


def map_tiles(
    function: Callable[..., Tensor],
    source: Any,
    *,
    out: Any = None,
    dtype: DTypeLike | None = None,
    halo: ShapeLike = 0,
    tile: ShapeLike | None = None,
    managers: MemoryManager | Iterable[MemoryManager] | None = None,
    scope: str = GLOBAL,
) -> Any:
    """`function` applied to an array of any size, a tile at a time. Gives `out`, or a new array.

    The function takes a tensor for each source, with `halo` more elements on each side, and returns
    one of that shape. Given a Dask array, this gives a lazy one.
    """
    given = source if isinstance(source, tuple) else (source,)
    if dtype is not None:
        device_dtype(dtype)
    wanted = None if dtype is None else np.dtype(dtype)
    if any(map(is_dask, given)):
        _refuse_for_dask(out, managers)
        from memruntime.tiles.dask_arrays import map_chunks

        return map_chunks(function, given, wanted, halo, tile, scope)
    sources = [Operand(each) for each in given]
    recipe = make_recipe(function, sources, halo, tile, scope)
    whole, target, apart = Box.whole(sources[0].shape), None, True
    if out is not None:
        target = _checked_out(out, whole, wanted)
        wanted = target.dtype
        in_place = [check_in_place(each, target, any(recipe.halo)) for each in sources]
        apart = not any(in_place) and not is_from("netCDF4", out)  # which is unsafe for threads
    job = Job(recipe, sources, whole, whole.start, target, wanted, ProgressBar(whole.size, True))
    result = run(job, _checked_managers(managers), apart)
    return result.data if out is None else out


def _refuse_for_dask(out: Any, managers: Any) -> None:
    if out is not None:
        raise ArgumentError(
            "with a Dask array the result is lazy, so there is no out=; "
            "write it with result.to_zarr(...), or to an array or a memory map with "
            "result.store(out, scheduler='threads'), as other processes would write to a copy"
        )
    if managers is not None:
        raise ArgumentError(
            "with a Dask array each worker has its own manager, so there is no managers=; for several "
            "devices, start a distributed.Client with a worker process for each"
        )


def _checked_out(out: Any, whole: Box, dtype: DType | None) -> Operand:
    if is_dask(out):
        raise ArgumentTypeError("out cannot be a Dask array; for a lazy result pass one as source")
    target = Operand(out, written=True)
    if target.shape != whole.shape:
        raise ArgumentError(f"out has shape {target.shape}; give it the source's, {whole.shape}")
    if dtype is not None and device_dtype(dtype) != target.dtype:
        raise DTypeError(f"dtype={dtype} is not that of out, {target.dtype}; leave dtype out")
    return target


def _checked_managers(managers: Any) -> list[MemoryManager]:
    if managers is None:
        return [default_manager()]
    listed = list(managers) if isinstance(managers, Iterable) else [managers]
    if not all(isinstance(each, MemoryManager) for each in listed):
        raise ArgumentTypeError(
            f"managers must be MemoryManagers, not {managers!r}; make one for each device"
        )
    if not listed:
        raise ArgumentError("managers is empty; pass one or more, or leave it out")
    for manager in listed:
        manager.allocator().device.check_open()
    return list(dict.fromkeys(listed))
