"""Ways out to raw memory. Each handle keeps its memory alive, and its Storage in step with it."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl

from memruntime.allocators.blocks import Request, WholeBuffer
from memruntime.device import driver
from memruntime.device.memory import fills_slab, handle_of
from memruntime.errors import ArgumentError, ExportError
from memruntime.launch.binding import dense_stand_in, handle_for, lies_in_place
from memruntime.layout.dtypes import BYTE, Array
from memruntime.layout.layout import Layout
from memruntime.layout.scopes import GLOBAL
from memruntime.storage.coherence import Exposure, Tracker
from memruntime.storage.leases import Lease, leased
from memruntime.storage.storage import BUFFER, IMAGE, READ, Access, View
from memruntime.transfer import copying
from memruntime.transfer.strided import copy_regions

if TYPE_CHECKING:
    import pyopencl.array

_DLPACK_CPU, _DLPACK_OPENCL = (1, 0), (4, 0)


class _HostLease(Lease):
    """The base of arrays over shared memory."""

    __array_interface__: dict[str, Any]


@contextlib.contextmanager
def exclusive(view: View) -> Iterator[Tracker]:
    """Brackets a change to what is exported from the view's Storage."""
    storage = view.storage
    storage._check_usable()
    try:
        with storage.allocator.device.lock:
            tracker = storage._tracked()
            tracker.begin()
            try:
                yield tracker
            finally:
                tracker.end()
    except cl.Error as error:
        raise driver.translate(error) from error


def _stand_alone(tracker: Tracker) -> None:
    """Move the bytes to a buffer of their own, so that another queue can use them.

    OpenCL leaves undefined what happens if one queue uses a sub-buffer while another uses its parent.
    """
    allocator, block = tracker.allocator, tracker.need_block()
    if (
        allocator.device.paths.lone_sub_buffers
        and tracker.owns_block
        and not (block.lent or fills_slab(block))
    ):
        size = block.length + allocator.pool.guard
        whole = allocator.take(Request(block.charged, block.length, WholeBuffer(size)))
        try:
            every_byte = Layout(block.length, BYTE)
            copy_regions(allocator.device, whole, every_byte, block, every_byte)
            whole.name, tracker.block, whole = block.name, whole, block
        finally:
            allocator.give(whole)


def check_queue(context: cl.Context, own: cl.CommandQueue, queue: Any) -> cl.CommandQueue | None:
    """`queue` if it is another queue of the context, and None if it is the manager's."""
    if queue is None or queue == own:
        return None
    if not isinstance(queue, cl.CommandQueue) or queue.context != context:
        raise ArgumentError("the queue must be a cl.CommandQueue on manager.context")
    return queue


@contextlib.contextmanager
def raw_handle(view: View, queue: cl.CommandQueue | None) -> Iterator[Any]:
    device = view.storage.allocator.device
    other = check_queue(device.context, device.queue, queue)
    view.storage._check_usable()
    if not view.layout.size:
        raise ExportError("an empty tensor has no buffer or image; check .size first")
    shown = view if lies_in_place(view, lasting=True) else dense_stand_in(view)
    layout = shown.layout
    exposure = Exposure(lambda: True, layout.start, layout.stop, None, other)
    try:
        with exclusive(shown) as tracker:
            if layout.scope == GLOBAL and other is not None:
                _stand_alone(tracker)
            with Access(shown, READ, _side(shown)) as access:
                block = None if access.mirror else access.block
                handle = leased(handle_for(access, shown), tracker, block, shown._claim)
                exposure.mirror = access.mirror
                tracker.expose(exposure)
    except BaseException:
        exposure.alive = lambda: None
        raise
    try:
        yield handle
    finally:
        exposure.alive = lambda: None
        if not (device.refusal or view.storage.released):
            with exclusive(shown):  # takes note of what was written, and forgets the exposure
                pass
            if shown is not view and not _is_read_only(view):
                copying.copy(view, shown)


def to_pyopencl(view: View) -> pyopencl.array.Array:
    import pyopencl.array

    layout, allocator = view.layout, view.storage.allocator
    handle = None
    with exclusive(view) as tracker:
        if layout.size:
            block = tracker.need_block()
            handle = leased(handle_of(block), tracker, block)
            tracker.expose(Exposure(weakref.ref(handle.memruntime_lease), 0, tracker.nbytes))
    return pyopencl.array.Array(
        allocator.device.queue,
        layout.shape,
        layout.dtype,
        allocator=allocator,
        data=handle,
        offset=layout.offset if layout.size else 0,
        strides=None if layout.contiguous else layout.strides,
    )


@contextlib.contextmanager
def mapping(view: View, mode: str) -> Iterator[Array]:
    if mode not in ("r", "w", "rw"):
        raise ArgumentError(f"unknown mode {mode!r}; use 'r', 'w' or 'rw'")
    layout, device = view.layout, view.storage.allocator.device
    exposures = view.storage._tracker.exposures if view.storage._tracker else ()
    writes, direct = mode != "r", _is_addressable(view) and layout.scope == GLOBAL
    direct = direct and not any(exposure.mirror for exposure in exposures)
    if writes and _is_read_only(view):
        raise ExportError("this adopted memory is READ_ONLY; map it with mode 'r'")
    # "w" downloads too, since the caller may write only a part.
    array = _shared_array(view)[0] if direct else copying.to_numpy(view)
    with exclusive(view) as tracker:
        if direct:
            tracker.prepare(layout.start, layout.stop, None, writes)
            device.queue.finish()
        tracker.mapped = True
    array.flags.writeable = writes
    try:
        yield array
    finally:
        array.flags.writeable = False
        tracker.mapped = False
        if writes and not device.refusal and not view.storage.released:
            if direct:
                with exclusive(view):
                    tracker.wrote(layout.start, layout.stop, None)
            else:
                copying.copy(view, array)


def dlpack_device(view: View) -> tuple[int, int]:
    return _DLPACK_CPU if _is_addressable(view) else _DLPACK_OPENCL


def to_dlpack(
    view: View,
    *,
    stream: Any = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    addressable = _is_addressable(view)
    if stream is not None or tuple(dl_device or dlpack_device(view)) != _DLPACK_CPU:
        raise ExportError(
            "DLPack export is to the CPU only, with no stream; ask for it, as in "
            "np.from_dlpack(tensor, device='cpu'), or use .to_pyopencl()"
        )
    if copy is False and not addressable:
        raise ExportError("the host cannot address this device's memory; allow a copy")
    # PyTorch aborts the process on negative strides.
    backwards = copy is None and min(view.layout.strides, default=0) < 0
    if copy or backwards or not addressable or not view.layout.size:
        array = copying.to_numpy(view)
    else:
        array, lease = _shared_array(view)
        with exclusive(view) as tracker:
            tracker.expose(Exposure(weakref.ref(lease), 0, tracker.nbytes, host=True))
    try:
        return array.__dlpack__(max_version=max_version, copy=copy)
    except BufferError as error:
        raise ExportError(f"DLPack cannot describe this tensor ({error}); use .numpy()") from error


def _side(view: View) -> int:
    return BUFFER if view.layout.scope == GLOBAL else IMAGE


def _is_read_only(view: View) -> bool:
    return view.storage._tracker is not None and view.storage._tracker.read_only


def _is_addressable(view: View) -> bool:
    tracker = view.storage._tracker
    return view.storage.allocator.device.paths.shared_memory and not (tracker and tracker.foreign)


def _shared_array(view: View) -> tuple[Array, Lease]:
    """An array over the view's own bytes, which are not yet known to be current."""
    layout = view.layout
    with exclusive(view) as tracker:
        lease = _HostLease(tracker)
        if not layout.size:
            return np.empty(layout.shape, layout.dtype), lease
        block = tracker.need_block()
    whole = block.slab.memory.host[block.offset : block.offset + block.length]
    lease.__array_interface__ = whole.__array_interface__
    data = np.asarray(lease, BYTE)
    return np.ndarray(layout.shape, layout.dtype, data, layout.offset, layout.strides), lease
