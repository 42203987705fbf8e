"""Ways out to host arrays: `map` and DLPack. On a shared-memory device they are the memory itself."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np

from memruntime.errors import ArgumentError, ExportError
from memruntime.host import in_flight
from memruntime.interop.exports import every_byte, lease_of
from memruntime.interop.exposure import Exposure, end_overdue, expose
from memruntime.interop.leases import Lease
from memruntime.layout.dtypes import BYTE, Array, as_bytes
from memruntime.layout.layout import Layout
from memruntime.storage.replicas import Replicas
from memruntime.storage.storage import View
from memruntime.transfer import copying

_DLPACK_CPU, _DLPACK_OPENCL = (1, 0), (4, 0)
_is_capsule, _capsule_pointer = (
    ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)((name, ctypes.pythonapi))
    for name, result in (
        ("PyCapsule_IsValid", ctypes.c_int),
        ("PyCapsule_GetPointer", ctypes.c_void_p),
    )
)


@contextlib.contextmanager
def mapping(view: View, mode: str) -> Iterator[Array]:
    if mode not in ("r", "w", "rw"):
        raise ArgumentError(f"unknown mode {mode!r}; use 'r', 'w' or 'rw'")
    layout, storage, writes = view.layout, view.storage, mode != "r"
    runtime = storage.allocator.runtime
    if not layout.size:
        yield copying.to_numpy(view)
        return
    mapped: list[Replicas] = []

    def begin(replicas: Replicas) -> tuple[Array, bool, Array | None]:
        if writes and replicas.read_only:
            raise ExportError("this adopted memory is READ_ONLY; map it with mode 'r'")
        mapped.append(replicas)
        exports = replicas.watchers.overlapping(layout.start, layout.stop)
        in_buffer = all(isinstance(e, Exposure) and e.block is replicas.buffer for e in exports)
        if _is_addressable(view) and in_buffer and replicas.first is None:
            array, lease = _shared_array(replicas, layout)
            replicas.fetch(lease.block, layout.start, layout.stop)
            if writes:
                replicas.claim(lease.block, layout.start, layout.stop)
            runtime.drain()
            return array, False, None
        array = runtime.at_rest(copying.to_numpy, view)  # "w" too, as it may write only a part
        return array, writes, as_bytes(array).copy() if writes and exports else None

    try:
        array, write_back, before = runtime.using(every_byte(view), False, begin)
        mapped[0].mapped, array.flags.writeable = True, writes
        try:
            yield array
        finally:
            mapped[0].mapped = array.flags.writeable = False
            if in_flight.writers.classes or in_flight.readers.classes:
                in_flight.wait_for(array, write=True)
            if write_back and not runtime.device.refusal and not storage.released:
                copying.copy(view, array if before is None else _merged(view, array, before))
    finally:
        for replicas in mapped:
            replicas.mapped = False
        if runtime.stand_ins and not runtime.device.refusal:
            runtime.unrecorded(lambda: end_overdue(runtime))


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
    addressable, layout = _is_addressable(view), view.layout
    if stream is not None or tuple(dl_device or dlpack_device(view)) != _DLPACK_CPU:
        raise ExportError(
            "DLPack export is to the CPU only, with no stream; ask for it, as in "
            "np.from_dlpack(tensor, device='cpu'), or use .to_pyopencl()"
        )
    if copy is False and not addressable:
        raise ExportError("the host cannot address this device's memory; allow a copy")

    def export(replicas: Replicas) -> Array:
        array, lease = _shared_array(replicas, layout)
        lease.exposures.append(expose(replicas, lease.block, 0, replicas.nbytes, host=True))
        return array

    # PyTorch aborts the process on negative strides.
    backwards = copy is None and min(layout.strides, default=0) < 0
    copied = bool(copy or backwards or not addressable or (not layout.size and copy is None))
    if copied or not layout.size:
        array = copying.to_numpy(view)
    else:
        array = view.storage.allocator.runtime.using(every_byte(view), False, export)
    try:
        capsule = array.__dlpack__(max_version=max_version, copy=False)
    except BufferError as error:
        raise ExportError(f"DLPack cannot describe this tensor ({error}); use .numpy()") from error
    if copied:
        _mark_as_copied(capsule)
    return capsule


def _mark_as_copied(capsule: Any) -> None:
    """NumPy sets that flag only on a copy of its own, which would be a second one."""
    name = b"dltensor_versioned"
    if _is_capsule(capsule, name):
        tensor = _capsule_pointer(capsule, name)
        # DLManagedTensorVersioned: two 32-bit versions, a context and a deleter, then the flags.
        ctypes.c_uint64.from_address(tensor + 8 + 2 * ctypes.sizeof(ctypes.c_void_p)).value |= 2


def _merged(view: View, mapped: Array, before: Array) -> Array:
    """A raw handle may have written meanwhile, so only the bytes that were changed go back."""
    now = copying.to_numpy(view)
    np.copyto(as_bytes(now), as_bytes(mapped), where=as_bytes(mapped) != before)
    return now


def _is_addressable(view: View) -> bool:
    replicas = view.storage.replicas
    return view.storage.allocator.device.paths.shared_memory and not (replicas and replicas.foreign)


def _shared_array(replicas: Replicas, layout: Layout) -> tuple[Array, Lease]:
    """An array over the view's own bytes, which are not yet known to be current."""
    block = replicas.need_buffer()
    lease = lease_of(replicas, block)
    whole = block.slab.host[block.offset : block.offset + block.length]
    lease.__array_interface__ = whole.__array_interface__
    address = lease.__array_interface__["data"][0]
    replicas.host_memory = address, address + block.length
    data = np.asarray(lease, BYTE)
    return np.ndarray(layout.shape, layout.dtype, data, layout.offset, layout.strides), lease
