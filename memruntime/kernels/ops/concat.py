"""Joining tensors along an axis, on the device."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

import numpy as np

from memruntime.errors import ArgumentError, ArgumentTypeError, DTypeError
from memruntime.host.arrays import as_raw
from memruntime.kernels.context import KernelContext
from memruntime.kernels.ops.gather import GATHER, JOIN
from memruntime.kernels.protocol import Kernel, Requirements
from memruntime.layout.dtypes import Array, can_be_normalized
from memruntime.layout.layout import Layout, layout_of
from memruntime.layout.scopes import GLOBAL
from memruntime.layout.strides import as_axis
from memruntime.storage.commands import READ, REPLACE
from memruntime.tensor import Tensor


class Concat(Kernel):
    repeatable = True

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
        if scope == GLOBAL:
            return Requirements(layout_of(shape, first.dtype))
        if normalized is None:
            normalized = can_be_normalized(first.dtype) and any(each.normalized for each in inputs)
        return Requirements(layout_of(shape, first.dtype, scope, 0, normalized))

    def run(
        self,
        context: KernelContext,
        outputs: list[Tensor],
        inputs: list[Tensor],
        axis: int = 0,
        scope: str = GLOBAL,
        normalized: bool | None = None,
    ) -> None:
        shape, sources = outputs[0].shape, [each for each in inputs if each.layout.size]
        if sources:
            axis = int(axis) % len(shape)
            joins = prod(shape[:axis]) == 1 and all(each.layout.contiguous for each in sources)
            views, intents = [outputs[0], *sources], [REPLACE, *[READ] * len(sources)]
            context.allocator.runtime.submit(JOIN if joins else GATHER, views, intents, axis)

    @staticmethod
    def reference(arrays: Sequence[Array], axis: int = 0) -> Array:
        return np.concatenate([as_raw(array) for array in arrays], axis).view(arrays[0].dtype)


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
