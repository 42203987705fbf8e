"""Joining tensors along an axis, on the device."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

import numpy as np

from memruntime.allocators.blocks import Block
from memruntime.errors import ArgumentError, ArgumentTypeError, DTypeError
from memruntime.host.arrays import as_raw
from memruntime.kernels.context import KernelContext
from memruntime.kernels.ops.gather import gather
from memruntime.kernels.protocol import Kernel, Requirements
from memruntime.kernels.shortcuts import Repeat
from memruntime.layout.dtypes import Array, can_be_normalized
from memruntime.layout.layout import Layout, layout_of
from memruntime.layout.scopes import GLOBAL
from memruntime.layout.strides import as_axis
from memruntime.tensor import Tensor
from memruntime.transfer.strided import copy_regions

_FEW = 4  # inputs, up to which each is copied straight to its part of a texture
_SMALL_BYTES = 256 << 10


class Concat(Kernel):
    def __call__(  # type: ignore[override]
        self,
        tensors: Iterable[Tensor],
        axis: int = 0,
        scope: str = GLOBAL,
        out: Tensor | None = None,
    ) -> Tensor:
        """As `np.concatenate`, but dtypes must be equal. With `out`, the scope is that of `out`."""
        if type(tensors) is not list:
            if not isinstance(tensors, Iterable):
                raise ArgumentTypeError(f"concat takes a list of tensors, not {tensors!r}")
            tensors = list(tensors)
        normalized = None
        if isinstance(out, Tensor) and scope in (GLOBAL, out.scope):
            scope, normalized = out.scope, out.normalized
        result: Tensor = Kernel.__call__(self, tensors, axis, scope, normalized, out=out)
        return result

    def setup(
        self,
        context: KernelContext,
        inputs: list[Any],
        axis: int = 0,
        scope: str = GLOBAL,
        normalized: bool | None = None,
    ) -> Requirements:
        if not inputs:
            raise ArgumentError("concat got no tensors; pass at least one")
        first = checked = inputs[0]
        if not (isinstance(first, Layout) and first.shape):
            _check_input(0, first, first, 0)
        axis = as_axis(axis, len(first.shape))
        before, after, total = first.shape[:axis], first.shape[axis + 1 :], 0
        for index, layout in enumerate(inputs):
            if layout is not checked:
                if not (
                    isinstance(layout, Layout)
                    and layout.dtype is first.dtype
                    and len(layout.shape) > axis
                    and layout.shape[:axis] == before
                    and layout.shape[axis + 1 :] == after
                ):
                    _check_input(index, layout, first, axis)
                checked = layout
            total += layout.shape[axis]
        shape = *before, total, *after
        dense = layout_of(shape, first.dtype)
        if scope == GLOBAL:
            return Requirements(dense)
        if normalized is None:
            normalized = can_be_normalized(first.dtype) and any(each.normalized for each in inputs)
        texture = layout_of(shape, first.dtype, scope, 0, normalized)
        return Requirements(texture, () if _goes_straight(texture, inputs, axis) else dense)

    def run(
        self,
        context: KernelContext,
        outputs: list[Tensor],
        inputs: list[Tensor],
        axis: int = 0,
        scope: str = GLOBAL,
        normalized: bool | None = None,
    ) -> None:
        target = result = outputs[0]
        layout = result.layout
        if not layout.size:
            return
        axis = int(axis) % len(layout.shape)
        if scope != GLOBAL and not _goes_straight(layout, inputs, axis):
            target = context.scratch(layout.shape, layout.dtype)
        if context._operands and scope == GLOBAL and layout.nbytes <= _SMALL_BYTES:
            context._repeat = _by_copies(context, layout, inputs, axis)
        with context._allocator.device.lock:
            left = gather(context, target, inputs, axis)
        for start, source in left:
            context._recorded = None
            part = (slice(None),) * axis + (slice(start, start + source.shape[axis]),)
            target[part].copy_from(source)
        if target is not result:
            result.copy_from(target)

    @staticmethod
    def reference(arrays: Sequence[Array], axis: int = 0) -> Array:
        return np.concatenate([as_raw(array) for array in arrays], axis).view(arrays[0].dtype)


def _by_copies(
    context: KernelContext, whole: Layout, inputs: list[Tensor], axis: int
) -> Repeat | None:
    """For a few small buffers, a copy of each takes less Python than the table of one launch."""
    if any(each.scope != GLOBAL for each in inputs):
        return None
    device, parts, start = context._allocator.device, [], 0
    for index, each in enumerate(inputs):
        part = whole[(slice(None),) * axis + (slice(start, start := start + each.shape[axis]),)]
        if each.size:
            parts.append((index, part, each.layout))

    def repeat(output: Block, sources: list[Block]) -> None:
        for index, to, of in parts:
            copy_regions(device, output, to, sources[index], of)
        device.traffic.copied_bytes += whole.nbytes

    return repeat


def _goes_straight(texture: Layout, inputs: Sequence[object], axis: int) -> bool:
    """Whether each of a few inputs is a rectangle of the texture: whole rows, or whole columns."""
    is_channels = axis == texture.ndim - 1 > 1
    above = prod(texture.shape[:axis])
    return len(inputs) <= _FEW and (above == 1 or (above == texture.extent[1] and not is_channels))


def _check_input(index: int, layout: object, first: Layout, axis: int) -> None:
    if not isinstance(layout, Layout):
        raise ArgumentTypeError(f"concat: input {index} is a batch; pass its samples")
    if not layout.shape:
        raise ArgumentError(f"concat: input {index} is 0-d and has no axis; reshape it to (1,)")
    if layout.dtype != first.dtype:
        raise DTypeError(
            f"concat: input {index} has dtype {layout.dtype} and input 0 has {first.dtype}; "
            "convert one with mr.cast"
        )
    shapes = f"input {index} has shape {layout.shape} and input 0 has {first.shape}"
    if layout.ndim != first.ndim:
        raise ArgumentError(f"concat: {shapes}, so their ranks differ; reshape one")
    for other, (found, wanted) in enumerate(zip(layout.shape, first.shape, strict=True)):
        if found != wanted and other != axis:
            raise ArgumentError(
                f"concat: {shapes}, which differ on axis {other}; only axis {axis} may differ"
            )


concat = Concat()
