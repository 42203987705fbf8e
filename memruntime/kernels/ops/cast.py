"""Converting numbers to another dtype, with a scale and a bias."""

import functools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from memruntime.device.device import Device
from memruntime.device.kernels import Bound, enqueue, source_beside
from memruntime.errors import ArgumentError, ArgumentTypeError, DTypeError
from memruntime.host import in_flight
from memruntime.kernels.batch import Operand, Spec, layouts, samples
from memruntime.kernels.context import KernelContext
from memruntime.kernels.ops.launching import Function, Region, as_dense, c_type, is_dense_buffer
from memruntime.kernels.protocol import Kernel, Requirements, only_input
from memruntime.layout.dtypes import Array, DType, device_dtype
from memruntime.layout.layout import layout_of
from memruntime.layout.overlap import cut, safe_order, share_bytes
from memruntime.layout.scopes import GLOBAL
from memruntime.storage.commands import READ, REPLACE, Action
from memruntime.storage.heap import Heap
from memruntime.storage.storage import View
from memruntime.tensor import Tensor

_SOURCE = source_beside(__file__)
_CPU_RUN = 3 << 11
_COUNT = struct.Struct("q")
_LANES = 4  # these two as in cast.cl
_PERIOD = 12


class Cast(Kernel):
    """`cast(x, dtype, scale=1, bias=0)` is `x * scale + bias` for a tensor or a batch.

    `scale` and `bias` are numbers, or one for each of up to 4 channels on the last axis. The
    arithmetic is in float32, or in float64 where either dtype is that. Integers are rounded to the
    nearest even one and saturate, and NaN gives 0. Between integers, a plain cast is exact.
    """

    repeatable = True

    def writes_in_place(self, output: Operand, others: list[Operand]) -> bool:
        return isinstance(output, Tensor) or super().writes_in_place(output, others)

    def setup(
        self,
        context: KernelContext,
        inputs: list[Spec],
        dtype: DTypeLike,
        scale: Any = 1,
        bias: Any = 0,
        scope: str = GLOBAL,
        normalized: bool = False,
    ) -> Requirements:
        spec, dtype = only_input(self, inputs), device_dtype(dtype)
        lengths = {len(_per_channel(scale)), len(_per_channel(bias))} - {1}
        for layout in layouts(spec):
            _c_types(context.allocator.device, layout.dtype, dtype)
            if any((length,) != layout.shape[-1:] for length in lengths):
                raise ArgumentError(
                    f"cast: a scale or bias of {' and '.join(map(str, lengths))} numbers does not "
                    f"fit shape {layout.shape}; give one number, or one for each on the last axis"
                )
        results = [layout_of(each.shape, dtype, scope, 0, normalized) for each in layouts(spec)]
        return Requirements([results] if isinstance(spec, tuple) else results)

    def run(
        self,
        context: KernelContext,
        outputs: list[Operand],
        inputs: list[Operand],
        dtype: DTypeLike,
        scale: Any = 1,
        bias: Any = 0,
        scope: str = GLOBAL,
        normalized: bool = False,
    ) -> None:
        runtime, factors = context.allocator.runtime, (_per_channel(scale), _per_channel(bias))
        for result, given in zip(samples(outputs[0]), samples(inputs[0]), strict=True):
            if result.layout.size:
                names = _c_types(runtime.device, given.dtype, result.dtype)
                real = _real_type(given.dtype, result.dtype)
                options, packed = _options_and_factors(*names, real, *factors, repr(factors))
                function = Function.of(runtime.device, _SOURCE, "cast", options, _CPU_RUN)
                runtime.submit(_CAST, (result, given), (REPLACE, READ), (function, packed))

    @staticmethod
    def reference(array: Array, dtype: DTypeLike, scale: Any = 1, bias: Any = 0) -> Array:
        wanted = device_dtype(dtype)
        values = array
        with np.errstate(all="ignore"):
            if not _is_plain(_per_channel(scale), _per_channel(bias)):
                real = _real_type(array.dtype, wanted)
                values = array.astype(real) * np.asarray(scale, real) + np.asarray(bias, real)
            if wanted.kind == "f" or _is_bfloat(wanted):
                return np.asarray(values.astype(_real_type(array.dtype, wanted)), wanted)
            if values.dtype.kind == "f" or _is_bfloat(values.dtype):
                values = np.nan_to_num(np.rint(values.astype(np.float64)))
        limits = np.iinfo(wanted)
        whole = [min(max(int(value), limits.min), limits.max) for value in values.flat]
        return np.array(whole, wanted).reshape(array.shape)


def _per_channel(value: Any) -> tuple[float, ...]:
    in_flight.wait_for_values([value])
    array = (
        np.asarray(value)
        if not isinstance(value, (list, tuple)) or all(map(_is_flat, value))
        else None
    )
    if array is None or array.dtype.kind not in "biuf" or array.ndim > 1:
        raise ArgumentTypeError(
            f"cast: a scale or bias must be numbers, one or a row for the last axis, not {value!r}"
        )
    numbers = tuple(array.astype(float).ravel().tolist())
    if not 1 <= len(numbers) <= _LANES:
        raise ArgumentError(f"cast: a scale or bias has 1 to 4 numbers, not {len(numbers)}")
    return numbers


def _is_flat(item: Any) -> bool:
    return not isinstance(item, (list, tuple)) and not getattr(item, "ndim", 0)


def _is_plain(scale: tuple[float, ...], bias: tuple[float, ...]) -> bool:
    return set(scale) == {1} and set(bias) == {0}


def _real_type(source: DType, target: DType) -> type:
    return np.float64 if np.dtype(np.float64) in (source, target) else np.float32


def _is_bfloat(dtype: DType) -> bool:
    return dtype.name == "bfloat16"


def _c_types(device: Device, source: DType, target: DType) -> tuple[str, str]:
    if target.kind == "b":
        raise DTypeError("cast reads bool but does not give it; compare in a kernel of your own")
    first, second = (
        "bfloat" if _is_bfloat(each) else c_type(each, device, "cast")
        for each in (np.dtype("u1") if source.kind == "b" else source, target)
    )
    return "truth" if source.kind == "b" else first, second


def _bound(target: Region, source: Region, detail: tuple[Function, bytes]) -> Bound:
    (function, factors), count = detail, target[1].size
    return function.bind(-(-count // _LANES), target, source, _COUNT.pack(count) + factors)


def _bind(blocks: list[Any], views: Sequence[View], detail: Any) -> Bound | None:
    (into, out_of), to, of = blocks, views[0].layout, views[1].layout
    if not (is_dense_buffer(into, to) and is_dense_buffer(out_of, of)):
        return None
    return (
        None if into is out_of and share_bytes(to, of) else _bound((into, to), (out_of, of), detail)
    )


def _run(blocks: list[Any], views: Sequence[View], detail: Any) -> None:
    heap = views[0].storage.allocator
    if (bound := _bind(blocks, views, detail)) is not None:
        enqueue(heap.device.queue, bound)
    else:
        _through_scratch(heap, blocks, views, detail)


def _through_scratch(heap: Heap, blocks: list[Any], views: Sequence[View], detail: Any) -> None:
    """For what is no dense buffer, or overlaps: a part at a time."""
    (into, out_of), to, of = blocks, views[0].layout, views[1].layout
    overlap = into is out_of and share_bytes(to, of)
    most = max(_LANES, heap.room() // max(to.dtype.itemsize, of.dtype.itemsize))
    keys = safe_order(to, of, most) if overlap else list(cut(to.dense(), lambda p: p.size <= most))
    has_channels = to.ndim and to.shape[-1] <= _LANES
    if keys is None or (has_channels and any(to[key].shape[-1] != to.shape[-1] for key in keys)):
        keys = [tuple(slice(None) for _ in to.shape)]
    for key in keys:
        with (
            as_dense(heap, (out_of, of[key]), written=False, always=overlap) as source,
            as_dense(heap, (into, to[key]), written=True) as target,
        ):
            enqueue(heap.device.queue, _bound(target, source, detail))


_CAST = Action("cast", _run, bind=_bind)


@functools.lru_cache(maxsize=256)
def _options_and_factors(
    source: str,
    target: str,
    real: type,
    scale: tuple[float, ...],
    bias: tuple[float, ...],
    text: str,
) -> tuple[str, bytes]:
    """`text` is for the cache, to which -0.0 is 0.0."""
    floats = "half", "bfloat", "float", "double"
    switches = {
        "DOUBLE": real is np.float64,
        "FROM_BOOL": source == "truth",
        "FROM_HALF": source == "half",
        "TO_HALF": target == "half",
        "FROM_BFLOAT": source == "bfloat",
        "TO_BFLOAT": target == "bfloat",
        "TO_INTEGER": target not in floats,
        "PLAIN": _is_plain(scale, bias),
        "FROM_INTEGER": source not in floats,
    }
    options = " ".join(f"-D{name}={int(value)}" for name, value in switches.items())
    with np.errstate(over="ignore"):
        factors: Array = np.array([np.resize(scale, _PERIOD), np.resize(bias, _PERIOD)], real)
    return f"-DFROM={source} -DTO={target} {options}", factors.tobytes()


cast = Cast()
