"""A pool joined to a device: blocks for Storages, and scratch for commands."""

from __future__ import annotations  # some name what is imported late

from functools import partial
from typing import TYPE_CHECKING, Any

from memruntime.allocators.blocks import Block, Key, Request, Source
from memruntime.allocators.pool import Pool
from memruntime.allocators.pooled import PooledPool
from memruntime.device.images import ImageShape
from memruntime.device.slabs import image_alignment
from memruntime.errors import ArgumentError, OutOfMemoryError
from memruntime.layout.form import Form
from memruntime.layout.layout import Layout
from memruntime.layout.scopes import GLOBAL
from memruntime.locking import locked
from memruntime.storage.backing import DeviceBacking
from memruntime.storage.debug import GUARD_BYTES, Debugger
from memruntime.storage.replicas import Replicas
from memruntime.storage.runtime import Runtime
from memruntime.storage.shortage import rescue
from memruntime.storage.spill import Spill
from memruntime.storage.storage import Bytes, View

if TYPE_CHECKING:
    from memruntime.allocators.recorder import Recorder

POOLS: dict[str, type[Pool]] = {"pooled": PooledPool, "naive": Pool}

_REQUESTS_KEPT = 4096
_LEAST_SCRATCH, _SCRATCH_WHEN_FULL = 4096, 512 << 10
_SCRATCHES = 3  # that a command may hold at once
_GPU_SCRATCH_CHUNKS = 16


class Heap:
    """The public allocator sets the three classes that it makes."""

    storage_class: type[Bytes] = Bytes
    buffer_class: type[View] = View
    texture_class: type[View] = View

    def __init__(self, runtime: Runtime, kind: str) -> None:
        if kind not in POOLS:
            raise ArgumentError(f"unknown allocator {kind!r}; use {' or '.join(map(repr, POOLS))}")
        device = self.device = runtime.device
        self.kind = kind
        self.runtime = runtime
        self.in_use = runtime.in_use
        self.pool = POOLS[kind](
            DeviceBacking(runtime),
            alignment=device.memory.alignment,
            max_slab=device.max_allocation,
            budget=runtime.budget,
            guard=GUARD_BYTES if runtime.debug else 0,
            rescue=partial(rescue, runtime),
        )
        self.debugger = Debugger(self.pool, runtime) if runtime.debug else None
        source: Source = self.debugger or self.pool
        self.recorder: Recorder | None = None
        if runtime.record:
            from memruntime.allocators import recorder

            self.recorder = recorder.Recorder(source, self.pool, runtime.transfer_log)
        self.source = source = self.recorder or source
        self.take, self.give, self.detach = source.take, source.give, self.pool.detach
        # The most that a command takes where it can work in parts. A CPU's fits its cache.
        paths = device.paths
        self.most_scratch = paths.chunk_bytes * (_GPU_SCRATCH_CHUNKS if paths.gpu_kernels else 1)
        self._requests: dict[Form, Key] = {}

    def storage(self, key: Key, nbytes: int, texture: Layout | None = None) -> Any:
        """A new Storage. While a function is being recorded, it is one with no memory."""
        runtime = self.runtime
        if runtime.recorders and (recorder := runtime.recorder()):
            return recorder.storage(self, nbytes, texture)
        storage = self.storage_class(self, nbytes, self.take(key))
        if runtime.spill is not None and nbytes:
            locked(runtime.lock, _watch, runtime.spill, storage)
        return storage

    def empty(self, layout: Layout) -> Any:
        """A new tensor with a dense layout at offset 0, in a Storage of its own."""
        nbytes = layout.nbytes
        if layout.scope == GLOBAL:
            return self.buffer_class(self.storage(nbytes, nbytes), layout)
        key = self._requests.get(layout.form) or self._request(layout)
        return self.texture_class(self.storage(key, nbytes, layout), layout)

    def view(self, storage: Bytes, layout: Layout) -> Any:
        return (self.buffer_class if layout.scope == GLOBAL else self.texture_class)(
            storage, layout
        )

    def _request(self, layout: Layout) -> Key:
        self.device.check_open()
        if len(self._requests) > _REQUESTS_KEPT:
            self._requests.clear()
        shape = self.device.images.of(layout.form)
        key = self._requests[layout.form] = self.texture_request(shape, layout.nbytes)
        return key

    def texture_request(self, shape: ImageShape, charged: int) -> Key:
        """An ordinary block wherever an image can lie over one, and else an image."""
        alignment = image_alignment(self.device.memory, shape)
        if shape.nbytes and not alignment:
            return Request(charged, shape.stored_bytes, shape)
        if alignment > self.pool.alignment:
            return Request(charged, shape.nbytes, alignment=alignment)
        return charged if charged == shape.nbytes else Request(charged, shape.nbytes)

    def take_inside(self, key: Key) -> Block:
        """For a command itself, which holds no handle just now. So blocks may move meanwhile."""
        block = self.runtime.at_rest(self.take, key)
        if self.runtime.stranded:
            self.runtime.check_ready()
        return block

    def scratch(self, nbytes: int) -> Scratch:
        return Scratch(self, Request(0, nbytes), nbytes)

    def some_scratch(self, wanted: int, least: int = 1) -> Scratch:
        """For work that can go in parts: as much as is useful and fits, but `least` at least."""
        least = min(wanted, max(least, min(_LEAST_SCRATCH, self.most_scratch)))
        return Scratch(self, Request(0, max(least, min(wanted, self.room()))), least)

    def room(self) -> int:
        """How much scratch to ask for at most."""
        budget = self.runtime.budget
        if budget.limit is None or budget.spare >= _SCRATCHES * self.most_scratch:
            return self.most_scratch
        for pool in budget.pools:
            pool.settle()
        return min(self.most_scratch, max(budget.spare // _SCRATCHES, self.least_room))

    @property
    def least_room(self) -> int:
        """Even at the limit, since spilling or pruning can free that much."""
        return max(1, min((self.runtime.budget.limit or 0) // 64, _SCRATCH_WHEN_FULL))

    def sync(self, target: Any, source: Any, start: int, stop: int) -> None:
        """Copy bytes between two replicas."""
        self.runtime.services.sync(self, target, source, start, stop)

    def has_mirrors(self, replicas: Replicas) -> None:
        self.runtime.mirrored.add(replicas)

    def settle(self) -> None:
        """Finish the bookkeeping that frees put off."""
        self.source.settle()

    def label(self, block: Block) -> str:
        """What is known of a live block, to follow its size in a message."""
        site = self.debugger and self.debugger.sites.get(block)
        return (
            (" image" if block.slab.is_image else "")
            + (f" {block.name!r}" if block.name else "")
            + (f" from {site}" if site else "")
        )


def _watch(spill: Spill, storage: Bytes) -> None:
    spill.touch(storage.replicated())


class Scratch:
    """A block for the length of a `with`, inside a command. Queue order keeps it safe after that."""

    __slots__ = ("_block", "_heap", "_least", "_request")

    def __init__(self, heap: Heap, request: Request, least: int) -> None:
        self._heap = heap
        self._request = request
        self._least = least

    def __enter__(self) -> Any:
        request = self._request
        while True:
            try:
                self._block = self._heap.take_inside(request)
                return self._block
            except OutOfMemoryError:
                if request.length <= self._least:
                    raise
            request = Request(0, max(self._least, request.length // 16))

    def __exit__(self, *exception: object) -> None:
        self._heap.give(self._block)
