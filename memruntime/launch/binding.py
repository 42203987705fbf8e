"""Showing a view to OpenCL code, as a buffer or an image of exactly its elements."""

from __future__ import annotations

from typing import Any

from memruntime.allocators.blocks import Request
from memruntime.device.memory import handle_of_range
from memruntime.layout.layout import Layout
from memruntime.layout.scopes import GLOBAL
from memruntime.storage.storage import Access, Storage, View
from memruntime.transfer import copying


def lies_in_place(view: View, lasting: bool = False) -> bool:
    """Whether it can have a handle of its own: for one command, or a `lasting` one.

    Raises for a texture view that is no legal image.
    """
    layout, storage = view.layout, view.storage
    if layout.scope != GLOBAL:
        if view._own_image() is not None:
            return True
        layout.folded()
        return False
    device = storage.allocator.device
    if not layout.contiguous or layout.offset % device.memory.view_alignment:
        return False
    if not device.paths.lone_sub_buffers:
        return True
    tracker = storage._tracker
    if layout.nbytes == storage.nbytes:
        return not lasting or storage._can_stand_alone
    handles_out = tracker and (tracker.foreign or (tracker.block and tracker.block.lent))
    return not (lasting or handles_out)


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
