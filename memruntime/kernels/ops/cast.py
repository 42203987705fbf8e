"""Converting numbers to another dtype, with a scale and a bias."""

from __future__ import annotations

import functools
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from memruntime.device.device import Device
from memruntime.errors import ArgumentError, ArgumentTypeError
from memruntime.kernels.batch import Operand, Spec, layouts, samples
from memruntime.kernels.context import KernelContext
from memruntime.kernels.ops.dispatch import Function, c_type, launch
from memruntime.kernels.ops.staging import as_buffer, filled, scratch_for
from memruntime.kernels.protocol import Kernel, Requirements, only_input
from memruntime.layout.dtypes import Array, DType, device_dtype
from memruntime.layout.layout import layout_of
from memruntime.layout.scopes import GLOBAL

_CAST = Function(Path(__file__).with_suffix(".cl"), "cast", cpu_run=3 << 11)
_LANES = 4  # these two as in cast.cl
_PERIOD = 12


class Cast(Kernel):
    """`cast(x, dtype, scale=1, bias=0)` is `x * scale + bias` for a tensor or a batch.

    `scale` and `bias` are numbers, or one for each of up to 4 channels on the last axis. The
    arithmetic is in float32, or in float64 where either dtype is that. Integers are rounded to the
    nearest even one and saturate, and NaN gives 0. Between integers, a plain cast is exact.
    """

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
            for each in layout.dtype, dtype:
                c_type(each, context._allocator.device, "cast")
            if any((length,) != layout.shape[-1:] for length in lengths):
                raise ArgumentError(
                    f"cast: a scale or bias of {' and '.join(map(str, lengths))} numbers does not "
                    f"fit shape {layout.shape}; give one number, or one for each on the last axis"
                )
        results = [layout_of(each.shape, dtype, scope, 0, normalized) for each in layouts(spec)]
        scratch = scratch_for(*layouts(spec), *results)
        return Requirements([results] if isinstance(spec, tuple) else results, scratch)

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
        device, factors = context._allocator.device, (_per_channel(scale), _per_channel(bias))
        for result, given in zip(samples(outputs[0]), samples(inputs[0]), strict=True):
            if size := result.layout.size:
                source, target = (
                    filled(as_buffer(context, given), given),
                    as_buffer(context, result),
                )
                options, plan = _prepared(
                    device, source.layout.dtype, target.layout.dtype, *factors
                )
                count = struct.pack("q", size)
                launch(context, _CAST, options, -(-size // _LANES), source, target, count + plan)
                filled(result, target)

    @staticmethod
    def reference(array: Array, dtype: DTypeLike, scale: Any = 1, bias: Any = 0) -> Array:
        wanted = device_dtype(dtype)
        values = array
        with np.errstate(all="ignore"):
            if not _is_plain(_per_channel(scale), _per_channel(bias)):
                real = _real_type(array.dtype, wanted)
                values = array.astype(real) * np.asarray(scale, real) + np.asarray(bias, real)
            if wanted.kind == "f":
                return np.asarray(values.astype(_real_type(array.dtype, wanted)), wanted)
            if values.dtype.kind == "f":
                values = np.nan_to_num(np.rint(values.astype(np.float64)))
        limits = np.iinfo(wanted)
        whole = [min(max(int(value), limits.min), limits.max) for value in values.flat]
        return np.array(whole, wanted).reshape(array.shape)


def _per_channel(value: Any) -> tuple[float, ...]:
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


def _prepared(
    device: Device, source: DType, target: DType, scale: tuple[float, ...], bias: tuple[float, ...]
) -> tuple[str, bytes]:
    names = c_type(source, device, "cast"), c_type(target, device, "cast")
    return _options_and_factors(*names, _real_type(source, target), scale, bias)


@functools.lru_cache(maxsize=256)
def _options_and_factors(
    source: str, target: str, real: type, scale: tuple[float, ...], bias: tuple[float, ...]
) -> tuple[str, bytes]:
    floats = "half", "float", "double"
    switches = {
        "DOUBLE": real is np.float64,
        "FROM_HALF": source == "half",
        "TO_HALF": target == "half",
        "TO_INTEGER": target not in floats,
        "PLAIN": _is_plain(scale, bias),
        "FROM_INTEGER": source not in floats,
    }
    options = " ".join(f"-D{name}={int(value)}" for name, value in switches.items())
    with np.errstate(over="ignore"):
        factors: Array = np.array([np.resize(scale, _PERIOD), np.resize(bias, _PERIOD)], real)
    return f"-DFROM={source} -DTO={target} {options}", factors.tobytes()


cast = Cast()
