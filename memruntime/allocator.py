"""An allocator hands out Storage from one pool, and reports on it."""

from __future__ import annotations  # some name what is imported late

import dataclasses
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from memruntime.allocators.stats import Stats
from memruntime.errors import ArgumentError, StateError
from memruntime.host.limits import return_freed_memory
from memruntime.interop import exports
from memruntime.interop.leases import release_unmapped
from memruntime.layout.layout import layout_of
from memruntime.layout.strides import ShapeLike, integer
from memruntime.locking import locked
from memruntime.storage.heap import Heap
from memruntime.storage.runtime import Runtime, settle_abandoned
from memruntime.storage.shortage import prune_mirrors, recover_lost
from memruntime.tensor import BufferView, Storage, TextureView

if TYPE_CHECKING:
    from memruntime.allocators.snapshot import Snapshot

_new = object.__new__

# Called with each new allocator. This is how `memruntime stats --run` finds a script's.
observers: list[Callable[[Allocator], None]] = []


class Allocator(Heap):
    storage_class, buffer_class, texture_class = Storage, BufferView, TextureView

    def __init__(self, runtime: Runtime, kind: str) -> None:
        super().__init__(runtime, kind)
        self.programs: dict[Any, Any] = {}  # that kernel classes have asked for
        self.known_calls: dict[Any, Any] = {}  # of kernel classes
        for observer in observers:
            observer(self)

    def alloc(
        self, shape: ShapeLike, dtype: DTypeLike | None = None, name: str | None = None
    ) -> Storage:
        """Storage for a shape and dtype, or for a number of bytes. `name` shows in reports."""
        if dtype is not None:
            shape = layout_of(shape, dtype).nbytes
        elif type(shape) is not int:
            shape = integer(shape, "without a dtype, the size in bytes")
        if name is not None or self.runtime.watches_allocations:
            storage: Storage = self.storage(shape, shape)
            storage.rename(name)
            return storage
        storage = _new(Storage)  # a call of `__init__` would be a tenth of a warm allocation
        storage.block, storage.replicas = self.take(shape), None
        storage.allocator, storage.nbytes = self, shape
        return storage

    def __call__(self, nbytes: int) -> Any:
        """What pyopencl's `allocator=` calls: a `cl.Buffer` whose memory returns when it dies."""
        nbytes = nbytes if type(nbytes) is int else integer(nbytes, "the size in bytes")
        return exports.new_buffer(self, nbytes) if nbytes else None  # as pyopencl's allocators do

    def stats(self) -> Stats:
        runtime = self.runtime
        self._settle()
        return dataclasses.replace(
            self.pool.stats(),
            host_bytes=sum(pool.reserved for pool in runtime.host_pools()),
            spilled_bytes=locked(runtime.lock, runtime.spill.spilled_bytes, self)
            if runtime.spill
            else 0,
        )

    def trim(self) -> None:
        """Return all memory that can be: empty slabs, unused images, holes and cached host memory."""
        runtime = self.runtime
        if not self.device.refusal:
            runtime.settle_transfers(wait=True)
            settle_abandoned()
            recover_lost(runtime)
            prune_mirrors(runtime)
            self._settle()
            self.pool.trim()
            if runtime.spill is not None:
                locked(runtime.lock, runtime.spill.drop_spare_copies, runtime.in_use)
            for pool in runtime.host_pools():
                pool.trim()
            runtime.wait_for_queue()
            return_freed_memory()

    def reset_peaks(self) -> None:
        self._settle()
        self.pool.reset_peaks()

    def validate(self) -> None:
        """Check the pool's invariants, and in debug mode every guard. Raises `CorruptionError`."""
        self._settle()
        self.pool.validate()
        if self.debugger is not None and not self.device.refusal:
            for block in list(self.debugger.sites):
                self.debugger.check(block, "a command")

    def leak_report(self) -> str:
        """What is live and the line that allocated it; empty if nothing is. Needs debug mode."""
        if self.debugger is None:
            raise StateError("a leak report needs MemoryManager(debug=True) or MEMRUNTIME_DEBUG=1")
        return self.debugger.leak_report()

    def report(self) -> str:
        """What `memruntime stats` would say of it now. Lines need `record=True`."""
        from memruntime.reports import findings, text

        return text.render(findings.build_report("", self._observe()))

    def snapshot(self, path: str | os.PathLike[str] | None = None) -> dict[str, Any]:
        """The state of the pool as plain data. With a path, also saved for `memruntime stats`."""
        from memruntime.allocators import snapshot

        data = snapshot.as_data(self._observe())
        if path is not None:
            snapshot.save(data, path)
        return data

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write every allocation so far as a trace, for `memruntime stats` and `plan`."""
        from memruntime.allocators.traces import write_trace

        if self.recorder is None:
            raise StateError("a trace needs MemoryManager(record=True) or MEMRUNTIME_RECORD=1")
        trace = self.recorder.ledger.whole_trace()
        if trace is None:
            raise StateError(
                "the run is too long for a trace of every allocation; snapshot(path) saves its "
                "peaks, its totals and its latest allocations"
            )
        write_trace(path, trace)

    def _observe(self) -> Snapshot:
        from memruntime.allocators.snapshot import observe

        traffic = dataclasses.asdict(self.runtime.traffic)
        return observe(self.pool, self.stats(), self.device.name, traffic, self.recorder)

    def _settle(self) -> None:
        if not self.device.refusal:
            release_unmapped()
            self.runtime.settle_transfers(wait=False)
        self.settle()

    def __reduce__(self) -> Any:
        raise ArgumentError("an allocator cannot be pickled or copied; make one in each process")

    def __repr__(self) -> str:
        return f"Allocator({self.kind!r}, device={self.device.name!r})"
