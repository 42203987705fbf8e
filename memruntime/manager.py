"""The entry point: one device, one in-order queue, and the allocators on it."""

from __future__ import annotations

import os
import threading
import warnings
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl
from numpy.typing import DTypeLike

from memruntime.device import driver
from memruntime.device.device import Device, Traffic
from memruntime.device.discovery import DeviceLike
from memruntime.device.paths import Paths
from memruntime.errors import ArgumentError, DTypeError
from memruntime.host import forking
from memruntime.host.arrays import as_source
from memruntime.interop import adoption
from memruntime.layout.dtypes import Array, DType, device_dtype
from memruntime.layout.layout import Layout, cached_layout, layout_of
from memruntime.layout.scopes import GLOBAL
from memruntime.layout.strides import Shape, ShapeLike, integer
from memruntime.storage.allocator import Allocator
from memruntime.storage.runtime import Runtime
from memruntime.storage.storage import Storage
from memruntime.tensor import BufferView, Tensor, make_view

if TYPE_CHECKING:
    from memruntime.launch.program import Program


class MemoryManager:
    """`device` is a `cl.Device`, an index or part of a name; `queue` is the caller's own.

    `limit` caps the bytes that all allocators together hold. `debug` adds poison, guards and a leak
    report; `record` keeps every allocation for a trace; `paths` forces transfer paths. These three
    default to `MEMRUNTIME_DEBUG`, `MEMRUNTIME_RECORD` and `MEMRUNTIME_PATHS`.
    """

    def __init__(
        self,
        device: DeviceLike = None,
        *,
        queue: cl.CommandQueue | None = None,
        limit: int | None = None,
        debug: bool | None = None,
        record: bool | None = None,
        paths: str | None = None,
    ) -> None:
        if limit is not None and (limit := integer(limit, "limit, in bytes,")) < 0:
            raise ArgumentError(f"limit={limit} is negative; give a number of bytes, or None")
        try:
            opened = Device(device, queue, paths)
        except cl.Error as error:
            raise driver.translate(error) from error
        self._attach(Runtime(opened, limit, _switch(debug, "DEBUG"), _switch(record, "RECORD")))

    def _attach(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._allocators = dict(runtime.allocators)
        self._pooled = self._allocator("pooled")
        self.context: cl.Context = runtime.device.context
        self.queue: cl.CommandQueue = runtime.device.queue
        self.device: cl.Device = runtime.device.cl
        runtime.manager = weakref.ref(self)

    @classmethod
    def _of(cls, runtime: Runtime) -> MemoryManager:
        """Tensors can outlive their manager object, which is then made again."""
        manager: MemoryManager | None = runtime.manager()
        if manager is None:
            manager = cls.__new__(cls)
            manager._attach(runtime)
        return manager

    @property
    def limit(self) -> int | None:
        return self._runtime.budget.limit

    @property
    def paths(self) -> Paths:
        return self._runtime.device.paths

    @property
    def traffic(self) -> Traffic:
        """Running counts of the bytes moved, and of hidden syncs between buffers and images."""
        return self._runtime.device.traffic

    def allocator(self, kind: str = "pooled") -> Allocator:
        """The "pooled" or the "naive" allocator: the same object at every call."""
        if kind not in self._allocators:
            self._runtime.device.check_open()
        return self._allocator(kind)

    def _allocator(self, kind: str) -> Allocator:
        if kind not in self._allocators:
            with self._runtime.budget.lock:
                if kind not in self._allocators:
                    allocator = Allocator(self._runtime, kind, make_view)
                    self._allocators[kind] = self._runtime.allocators[kind] = allocator
        return self._allocators[kind]

    def empty(
        self,
        shape: ShapeLike,
        dtype: DTypeLike = "float32",
        scope: str = GLOBAL,
        normalized: bool = False,
    ) -> Tensor:
        """A new tensor from the pooled allocator, with undefined contents."""
        allocator = self._pooled
        if scope != GLOBAL or normalized:
            return allocator.empty(layout_of(shape, dtype, scope, 0, normalized))
        try:
            layout = cached_layout(shape, dtype)  # type: ignore[arg-type]
        except TypeError:
            layout = Layout(shape, dtype)
        nbytes = layout.nbytes
        return BufferView(Storage(allocator, nbytes, allocator.take(nbytes)), layout)

    def zeros(
        self,
        shape: ShapeLike,
        dtype: DTypeLike = "float32",
        scope: str = GLOBAL,
        normalized: bool = False,
    ) -> Tensor:
        tensor = self.empty(shape, dtype, scope, normalized)
        return tensor.fill(np.zeros((), tensor.dtype))

    def asarray(
        self,
        data: Any,
        dtype: DTypeLike | None = None,
        scope: str | None = None,
        normalized: bool | None = None,
    ) -> Tensor:
        """A tensor with the contents of host data, of a tensor or of a pyopencl array.

        Host data is always copied, and converted first if `dtype` asks for that. What is on this
        manager already is returned as it is, unless another scope is asked for.
        """
        if type(data) is not np.ndarray or dtype is not None:
            wanted = None if dtype is None else device_dtype(dtype)
            if hasattr(data, "base_data"):
                data = self.adopt(data) if data.context == self.context else data.get()
            if isinstance(data, Tensor):
                return self._from_tensor(data, wanted, scope, normalized)
            data = as_source(data, wanted)
            if wanted is not None and device_dtype(data.dtype) != wanted:
                data = _converted(data, wanted)
        return self.empty(data.shape, data.dtype, scope or GLOBAL, bool(normalized)).copy_from(data)

    def _from_tensor(
        self, tensor: Tensor, dtype: DType | None, scope: str | None, normalized: bool | None
    ) -> Tensor:
        tensor.storage._check_usable()
        if dtype is not None and dtype != tensor.dtype:
            raise DTypeError(
                f"asarray does not cast a {tensor.dtype} tensor to {dtype}; use mr.cast"
            )
        wanted = scope or tensor.scope
        if normalized is None:
            normalized = tensor.normalized and wanted != GLOBAL
        ours = tensor.storage.allocator.runtime is self._runtime
        if ours and (wanted, normalized) == (tensor.scope, tensor.normalized):
            return tensor
        scope = scope or tensor._standalone_scope()
        return self.empty(tensor.shape, tensor.dtype, scope, normalized).copy_from(tensor)

    def from_dlpack(self, data: Any, scope: str = GLOBAL, normalized: bool = False) -> Tensor:
        """A copy of any DLPack producer's array."""
        return self.asarray(data, None, scope, normalized)

    def adopt(
        self,
        memory: Any,
        shape: ShapeLike | None = None,
        dtype: DTypeLike | None = None,
        *,
        queue: cl.CommandQueue | None = None,
    ) -> Tensor:
        """A view of the caller's own `cl.Buffer`, `cl.Image` or pyopencl array, with no copy.

        `queue` names another queue on which the caller goes on using it.
        """
        try:
            return adoption.adopt(self._pooled, memory, shape, dtype, queue)
        except cl.Error as error:
            raise driver.translate(error) from error

    def pinned_empty(self, shape: ShapeLike, dtype: DTypeLike = "float32") -> Array:
        """A host array that a discrete GPU reads and writes at full speed, with no staging."""
        self._runtime.device.check_open()
        layout = layout_of(shape, dtype)
        return self._runtime.host.empty(layout.shape, layout.dtype)

    def compile(self, source: str, options: str | Sequence[str] = ()) -> Program:
        from memruntime.launch.program import Program

        return Program(self._runtime, source, options)

    def finish(self) -> None:
        """Wait for every queued command."""
        self._runtime.finish()

    def close(self) -> None:
        """Finish the queue and return all idle memory. Later use of its tensors raises."""
        was_open = not self._runtime.device.refusal
        self._runtime.close()
        if was_open and self._runtime.debug:
            for allocator in self._allocators.values():
                if report := allocator.leak_report():
                    warnings.warn(f"at close, {report}", LeakWarning, stacklevel=2)

    def __enter__(self) -> MemoryManager:
        self._runtime.device.check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise ArgumentError("a manager cannot be pickled or copied; make one in each process")

    def __repr__(self) -> str:
        device = self._runtime.device
        return f"MemoryManager({device.name!r}{', closed' if device.refusal else ''})"


class LeakWarning(UserWarning):
    """In debug mode: allocations were still live when their manager closed."""


_default: MemoryManager | None = None
_default_lock = threading.Lock()


def default_manager() -> MemoryManager:
    """The process's own manager, on which unpickled tensors arrive."""
    global _default
    forking.starting_opencl()
    with _default_lock:
        if _default is None or _default._runtime.device.refusal:
            _default = MemoryManager()
        return _default


def restore_tensor(data: Array, shape: Shape, dtype: DType, scope: str, normalized: bool) -> Tensor:
    """Pickles name this function, so its place and its parameters are a stored format."""
    return default_manager().asarray(np.ndarray(shape, dtype, data), None, scope, normalized)


def _converted(array: Array, dtype: DType) -> Array:
    try:
        return array.astype(dtype)
    except (TypeError, ValueError) as error:
        raise DTypeError(f"cannot convert {array.dtype} to {dtype}: {error}") from error


def _switch(value: bool | None, name: str) -> bool:
    if value is None:
        return os.environ.get(f"MEMRUNTIME_{name}", "").lower() not in (
            "",
            "0",
            "false",
            "no",
            "off",
        )
    return value
