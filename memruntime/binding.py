"""Showing a view to OpenCL code, as a buffer or an image of exactly its elements."""

from __future__ import annotations

from typing import Any

from memruntime import copying
from memruntime.allocators.blocks import Request
from memruntime.layout import Layout
from memruntime.memory import handle_of_range
from memruntime.scopes import GLOBAL
from memruntime.storage import Access, Storage, View


def lies_in_place(view: View) -> bool:
    """Whether it has a handle of its own. Raises for a texture view that is no legal image."""
    layout = view.layout
    if layout.scope != GLOBAL:
        layout.folded()
        return view._own_image() is not None
    return (
        layout.contiguous
        and layout.offset % view.storage.allocator.device.memory.view_alignment == 0
    )


def dense_stand_in(view: View) -> View:
    """A copy that does have one. Whoever writes it must copy it back."""
    allocator, layout = view.storage.allocator, view.layout
    dense = Layout(layout.shape, layout.dtype, layout.scope, 0, layout.normalized)
    if layout.scope == GLOBAL:
        stand_in = View(
            Storage(allocator, dense.nbytes, allocator.take(Request(0, dense.nbytes))), dense
        )
    else:
        stand_in = allocator.empty(dense)
    copying.copy(stand_in, view)
    return stand_in


def handle_for(access: Access, view: View) -> Any:
    """The handle of a view that lies in place, inside an access to the side that its scope names."""
    if access.mirror is not None:
        return access.mirror.image
    return handle_of_range(access.block, view.layout.offset, view.layout.nbytes)
