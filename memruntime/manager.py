"""The entry point: one device, one in-order queue, and the allocators on it."""

from __future__ import annotations  # some name what is imported late

import os
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl
from numpy.typing import DTypeLike

from memruntime.allocator import Allocator
from memruntime.device import driver
from memruntime.device.device import Device
from memruntime.device.discovery import DeviceLike
from memruntime.device.paths import Paths
from memruntime.errors import ArgumentError, DTypeError
from memruntime.host import forking
from memruntime.host.arrays import as_source
from memruntime.host.limits import available_memory
from memruntime.interop import adoption
from memruntime.layout.dtypes import Array, DType, device_dtype
from memruntime.layout.layout import Layout, layout_of
from memruntime.layout.scopes import GLOBAL
from memruntime.layout.strides import Shape, ShapeLike
from memruntime.locking import locked
from memruntime.sizes import parse_size
from memruntime.storage.runtime import Runtime, settle_abandoned
from memruntime.storage.shortage import host_array
from memruntime.storage.traffic import Traffic
from memruntime.tensor import BufferView, Storage, Tensor, standalone_scope
from memruntime.transfer import actions, copying

if TYPE_CHECKING:
    from memruntime.launch.program import Program

_SPILL_SHARE = 0.75  # of the host memory that is available when the manager is made
_PROGRAMS_HELD = 32
_new = object.__new__


class MemoryManager:
    """`device` is a `cl.Device`, an index or part of a name; `queue` is the caller's own.

    `limit` caps the bytes that all allocators together hold, and with `spill` the rest goes to the
    host. `debug` adds poison, guards and a leak report; `record` keeps every allocation for a trace;
    `paths` forces transfer paths; `profiling` makes events time their commands.
    """

    @driver.translated
    def __init__(
        self,
        device: DeviceLike = None,
        *,
        queue: cl.CommandQueue | None = None,
        limit: int | float | str | None = None,
        spill: bool | int | float | str = False,
        debug: bool | None = None,
        record: bool | None = None,
        paths: str | None = None,
        profiling: bool = False,
    ) -> None:
        settle_abandoned()
        opened, what = Device(device, queue, paths, profiling), "limit"
        if limit is None:
            limit, what = os.environ.get("MEMRUNTIME_LIMIT") or None, "MEMRUNTIME_LIMIT"
        cap = None if limit is None else parse_size(limit, opened.cl.global_mem_size, what)
        switches = _switch(debug, "DEBUG"), _switch(record, "RECORD")
        self._attach(Runtime(opened, _Services(), cap, _spill_cap(spill), *switches))

    def _attach(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._allocators: dict[str, Allocator] = dict(runtime.heaps)
        self._pooled = self._allocator("pooled")
        self._programs: deque[Program] = deque(maxlen=_PROGRAMS_HELD)  # with their launchers
        self.context: cl.Context = runtime.device.context
        self.queue: cl.CommandQueue = runtime.device.public_queue
        self.device: cl.Device = runtime.device.cl
        runtime.manager = weakref.ref(self)

    @property
    def limit(self) -> int | None:
        return self._runtime.budget.limit

    @property
    def paths(self) -> Paths:
        return self._runtime.device.paths

    @property
    def traffic(self) -> Traffic:
        """Running counts of the bytes moved, and of hidden syncs between buffers and images."""
        return self._runtime.traffic

    def allocator(self, kind: str = "pooled") -> Allocator:
        """The "pooled" or the "naive" allocator: the same object at every call."""
        if kind not in self._allocators:
            self._runtime.device.check_open()
        return self._allocator(kind)

    def _allocator(self, kind: str) -> Allocator:
        def make() -> Allocator:
            if kind not in self._allocators:
                self._allocators[kind] = self._runtime.heaps[kind] = Allocator(self._runtime, kind)
            return self._allocators[kind]

        return self._allocators.get(kind) or locked(self._runtime.lock, make)

    def empty(
        self,
        shape: ShapeLike,
        dtype: DTypeLike = "float32",
        scope: str = GLOBAL,
        normalized: bool = False,
        *,
        name: str | None = None,
    ) -> Tensor:
        """A new tensor from the pooled allocator, with undefined contents."""
        allocator, layout = self._pooled, layout_of(shape, dtype, scope, 0, normalized)
        if scope != GLOBAL or name is not None or self._runtime.watches_allocations:
            tensor: Tensor = allocator.empty(layout)
            if name is not None:
                tensor.storage.rename(name)
            return tensor
        storage, tensor = _new(Storage), _new(BufferView)  # `__init__` would be a third of it all
        storage.allocator, storage.nbytes, storage.replicas = allocator, layout.nbytes, None
        storage.block = allocator.take(layout.nbytes)
        tensor.storage, tensor.layout = storage, layout
        return tensor

    def zeros(
        self,
        shape: ShapeLike,
        dtype: DTypeLike = "float32",
        scope: str = GLOBAL,
        normalized: bool = False,
        *,
        name: str | None = None,
    ) -> Tensor:
        tensor = self.empty(shape, dtype, scope, normalized, name=name)
        copying.fill(tensor, bytes(tensor.layout.dtype.itemsize))
        return tensor

    def empty_like(
        self,
        like: Any,
        dtype: DTypeLike | None = None,
        scope: str | None = None,
        *,
        name: str | None = None,
    ) -> Tensor:
        """A dense tensor with the shape of a tensor, array or layout, and by default all else."""
        return self.empty(*_like(like, dtype, scope), name=name)

    def zeros_like(
        self,
        like: Any,
        dtype: DTypeLike | None = None,
        scope: str | None = None,
        *,
        name: str | None = None,
    ) -> Tensor:
        return self.zeros(*_like(like, dtype, scope), name=name)

    def asarray(
        self,
        data: Any,
        dtype: DTypeLike | None = None,
        scope: str | None = None,
        normalized: bool | None = None,
        *,
        name: str | None = None,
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
                return self._from_tensor(data, wanted, scope, normalized, name)
            data = as_source(data, wanted)
            if wanted is not None and device_dtype(data.dtype) != wanted:
                data = _converted(self._runtime, data, wanted)
        tensor = self.empty(data.shape, data.dtype, scope or GLOBAL, bool(normalized), name=name)
        copying.copy(tensor, data)
        return tensor

    def _from_tensor(
        self,
        tensor: Tensor,
        dtype: DType | None,
        scope: str | None,
        normalized: bool | None,
        name: str | None,
    ) -> Tensor:
        tensor.storage.check_usable()
        from_host = tensor.storage.stands_for_array
        if dtype is not None and dtype != tensor.dtype:
            if from_host and (recorder := self._runtime.recorder()):
                recorder.refuse(f"converting a host array that was an argument to {dtype}")
            raise DTypeError(
                f"asarray does not cast a {tensor.dtype} tensor to {dtype}; use mr.cast"
            )
        wanted = scope or tensor.scope
        if normalized is None:
            normalized = tensor.normalized and wanted != GLOBAL
        ours = tensor.storage.allocator.runtime is self._runtime
        if ours and not from_host and (wanted, normalized) == (tensor.scope, tensor.normalized):
            return tensor
        scope = scope or standalone_scope(tensor)
        return self.empty(tensor.shape, tensor.dtype, scope, normalized, name=name).copy_from(
            tensor
        )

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
        tensor: Tensor = adoption.adopt(self._pooled, memory, shape, dtype, queue)
        return tensor

    def pinned_empty(self, shape: ShapeLike, dtype: DTypeLike = "float32") -> Array:
        """A host array that a discrete GPU reads and writes at full speed, with no staging."""
        self._runtime.device.check_open()
        layout = layout_of(shape, dtype)
        return host_array(self._runtime, layout.shape, layout.dtype, pooled=True)

    def pin(self, array: Any) -> AbstractContextManager[Any]:
        """Page-locks the caller's own array for the length of a `with`, where that has a use."""
        from memruntime.transfer import asynchronous

        return asynchronous.pinned(self._runtime, array)

    def compile(
        self,
        source: str,
        options: str | Sequence[str] = (),
        *,
        larger_images: bool = False,
        any_alignment: bool = False,
    ) -> Program:
        """The keywords are promises about its kernels, each of which saves copies.

        With `larger_images`, they cope with an image that exceeds the texture. With
        `any_alignment`, they cast no pointer to a wider type.
        """
        runtime = self._runtime
        if runtime.programs is None:
            from memruntime.launch.program import Programs

            runtime.programs = Programs(runtime)
        program: Program = runtime.programs.compile(source, options, larger_images, any_alignment)
        if program not in self._programs:
            self._programs.append(program)
        return program

    def capture(
        self, function: Callable[..., Any] | None = None, variables: Sequence[str] = ()
    ) -> Any:
        """A function that records `function` once for each kind of arguments, and replays that."""
        from memruntime.capture.function import Captured

        if function is None:
            return lambda decorated: Captured(self, decorated, variables)
        return Captured(self, function, variables)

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
_default_lock = threading.RLock()
device_choosers: list[Callable[[], DeviceLike]] = []  # the last picks the default manager's device


def default_manager() -> MemoryManager:
    """The process's own manager, on which unpickled tensors arrive."""

    def current() -> MemoryManager:
        global _default
        if _default is None or _default._runtime.device.refusal:
            _default = MemoryManager(device_choosers[-1]() if device_choosers else None)
        return _default

    forking.starting_opencl()
    return locked(_default_lock, current)


def restore_tensor(data: Array, shape: Shape, dtype: DType, scope: str, normalized: bool) -> Tensor:
    """Pickles name this function, so its place and its parameters are a stored format."""
    return default_manager().asarray(np.ndarray(shape, dtype, data), None, scope, normalized)


def _manager_of(runtime: Runtime) -> MemoryManager:
    """Tensors can outlive their manager object, which is then made again."""
    manager: MemoryManager | None = runtime.manager()
    if manager is None:
        manager = MemoryManager.__new__(MemoryManager)
        manager._attach(runtime)
    return manager


class _Services:
    def __init__(self) -> None:
        self.manager: Callable[[Runtime], Any] = _manager_of
        self.sync: Callable[[Any, Any, Any, int, int], None] = actions.sync
        self.restore_tensor: Callable[..., Any] = restore_tensor


def _like(like: Any, dtype: DTypeLike | None, scope: str | None) -> tuple[Shape, Any, str, bool]:
    if not isinstance(like, Tensor | Layout):
        array = like if hasattr(like, "base_data") else as_source(like, wait=False)
        return array.shape, array.dtype if dtype is None else dtype, scope or GLOBAL, False
    scope = scope or (standalone_scope(like) if isinstance(like, Tensor) else like.scope)
    same = dtype is None or device_dtype(dtype) == like.dtype
    return (
        like.shape,
        like.dtype if same else dtype,
        scope,
        like.normalized and same and scope != GLOBAL,
    )


def _spill_cap(spill: Any) -> int | None:
    if spill is None or (isinstance(spill, int | np.bool_) and spill in (0, 1)):
        return int(available_memory() * _SPILL_SHARE) if spill else None
    return parse_size(spill, available_memory(), "spill")


def _converted(runtime: Runtime, array: Array, dtype: DType) -> Array:
    converted = host_array(runtime, array.shape, dtype, pooled=False)
    try:
        np.copyto(converted, array, casting="unsafe")
        return converted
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
