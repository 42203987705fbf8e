"""Serving strided views and textures with kernels that know only dense buffers."""

from __future__ import annotations

from memruntime.kernels.context import KernelContext
from memruntime.layout.layout import Layout, is_dense, layout_of
from memruntime.layout.scopes import GLOBAL
from memruntime.tensor import Tensor


def scratch_for(*layouts: Layout) -> list[Layout]:
    """What `as_buffer` will ask for, given tensors of these layouts."""
    return [layout_of(each.shape, each.dtype) for each in layouts if not _is_buffer(each)]


def as_buffer(context: KernelContext, tensor: Tensor) -> Tensor:
    """The tensor if it is a dense buffer, and else scratch of its shape."""
    layout = tensor.layout
    return tensor if _is_buffer(layout) else context.scratch(layout.shape, layout.dtype)


def filled(target: Tensor, source: Tensor) -> Tensor:
    return target if target is source else target.copy_from(source)


def _is_buffer(layout: Layout) -> bool:
    return layout.scope == GLOBAL and is_dense(layout)
