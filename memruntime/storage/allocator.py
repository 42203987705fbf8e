"""An allocator joins a pool's policy to a device, and hands out Storage."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pyopencl as cl
from numpy.typing import DTypeLike

from memruntime.allocators.blocks import Block, Request, Source
from memruntime.allocators.history import Recorder
from memruntime.allocators.pool import Pool
from memruntime.allocators.pooled import PooledPool
from memruntime.allocators.stats import Stats
from memruntime.device import driver
from memruntime.device.formats import Format
from memruntime.device.memory import handle_of
from memruntime.errors import ArgumentError, StateError
from memruntime.layout.layout import Layout, layout_of
from memruntime.layout.scopes import GLOBAL
from memruntime.layout.strides import ShapeLike, integer
from memruntime.storage.coherence import Tracker
from memruntime.storage.debug import GUARD_BYTES, Debugger, calling_line
from memruntime.storage.leases import leased, release_unmapped
from memruntime.storage.mirrors import Claim, Mirror, image_request
from memruntime.storage.runtime import Runtime
from memruntime.storage.storage import Storage
from memruntime.transfer.imagecopy import ImageCopier
from memruntime.transfer.imagekernels import Rect

if TYPE_CHECKING:
    from memruntime.tensor import Tensor

POOLS: dict[str, type[Pool]] = {"pooled": PooledPool, "naive": Pool}

_new = object.__new__
_PLANS_KEPT = 1024
_ImagePlan = tuple[Layout, Format, Rect, Request]  # holding the layout keeps its id unique

# Called with each new allocator. This is how `memruntime stats --run` finds a script's.
observers: list[Callable[[Allocator], None]] = []


class Scratch:
    """A block for the length of a `with`. Queue order keeps it safe for the commands inside."""

    __slots__ = ("_block", "_nbytes", "_source")

    def __init__(self, source: Source, nbytes: int) -> None:
        self._source = source
        self._nbytes = nbytes

    def __enter__(self) -> Block:
        self._block = self._source.take(Request(0, self._nbytes))
        return self._block

    def __exit__(self, *exception: object) -> None:
        block = self._block
        del self._block  # a traceback must not keep its slab from being released
        self._source.give(block)


class Allocator:
    def __init__(
        self,
        runtime: Runtime,
        kind: str,
        make_view: Callable[[Storage, Layout, Claim | None], Tensor],
    ) -> None:
        if kind not in POOLS:
            raise ArgumentError(f"unknown allocator {kind!r}; use {' or '.join(map(repr, POOLS))}")
        device = self.device = runtime.device
        self.kind = kind
        self.runtime = runtime
        self.make_view = make_view
        self.pool = POOLS[kind](
            device.memory.create,
            alignment=device.memory.block_alignment,
            max_slab=device.max_allocation,
            budget=runtime.budget,
            guard=GUARD_BYTES if runtime.debug else 0,
            rescue=runtime.rescue,
        )
        self.debugger = Debugger(self.pool, device, runtime.link) if runtime.debug else None
        source: Source = self.debugger or self.pool
        self.recorder = Recorder(source, self.pool, calling_line) if runtime.record else None
        self.source = source = self.recorder or source
        self.take, self.give = source.take, source.give
        self.scratch = functools.partial(Scratch, source)
        self.images = ImageCopier(device, runtime.link, runtime.image_kernels, self.scratch)
        self.shortcuts: dict[Any, Any] = {}  # of the built-in kernels, for calls that repeat
        self._lone_images: dict[int, _ImagePlan] = {}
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
        block = self.take(shape)
        if name is not None:
            block.name = name
        storage = _new(Storage)  # a call of `__init__` would be a tenth of a warm allocation
        storage._block, storage._tracker = block, None
        storage.allocator, storage.nbytes = self, shape
        return storage

    def __call__(self, nbytes: int) -> Any:
        """What pyopencl's `allocator=` calls: a `cl.Buffer` whose memory returns when it dies."""
        nbytes = nbytes if type(nbytes) is int else integer(nbytes, "the size in bytes")
        if not nbytes:
            return None  # as pyopencl's own allocators do
        release_unmapped()
        block = self.take(nbytes)
        storage = Storage(self, nbytes, block)
        try:
            with self.device.lock:
                return leased(handle_of(block), storage, block)
        except cl.Error as error:
            raise driver.translate(error) from error

    def empty(self, layout: Layout) -> Tensor:
        """A new tensor with a dense layout, in a Storage of its own."""
        nbytes = layout.nbytes
        if layout.scope != GLOBAL and nbytes:
            plan = self._lone_images.get(id(layout)) or self._plan_lone_image(layout)
            if plan is not None:
                tracker, mirror = Tracker(self, nbytes, None), Mirror(plan[1], 0, plan[2])
                tracker.begin_as(mirror, plan[3])
                mirror.own_layout = layout
                return self.make_view(Storage(self, nbytes, None, tracker), layout, Claim(mirror))
        return self.alloc(nbytes).view_as(layout)

    def _plan_lone_image(self, layout: Layout) -> _ImagePlan | None:
        """None if the texture had better alias a buffer."""
        format = self.texture_format(layout)
        width, height = layout.extent
        if not format.padded and self.device.memory.can_alias(width, format.texel_bytes, 0):
            return None
        if len(self._lone_images) > _PLANS_KEPT:
            self._lone_images.clear()
        request = image_request(format, width, height, layout.nbytes)
        plan = self._lone_images[id(layout)] = layout, format, Rect(0, 0, width, height), request
        return plan

    def texture_format(self, layout: Layout) -> Format:
        """Raises if this device cannot have such a texture."""
        self.device.check_open()
        try:
            format = self.device.formats.choose(layout.dtype, layout.normalized, layout.channels)
        except cl.Error as error:
            raise driver.translate(error, allocating=True) from error
        if layout.size:
            self.device.check_extent(layout)
        return format

    def stats(self) -> Stats:
        self._settle()
        return dataclasses.replace(self.pool.stats(), host_bytes=self.runtime.host.reserved)

    def trim(self) -> None:
        """Return all idle memory: empty slabs, unused images and cached host memory."""
        if not self.device.refusal:
            self.runtime.drop_unviewed_images()
            self._settle()
            self.pool.trim()
            self.runtime.host.trim()
            self.runtime.finish()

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

    def snapshot(self, path: str | os.PathLike[str] | None = None) -> dict[str, Any]:
        """The state of the pool as plain data. With a path, also saved for `memruntime stats`."""
        from memruntime.allocators import snapshot

        traffic = dataclasses.asdict(self.device.traffic)
        data = snapshot.capture(self.pool, self.stats(), self.device.name, traffic, self.recorder)
        if path is not None:
            snapshot.save(data, path)
        return data

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write every allocation so far as a trace, for `memruntime stats` and `plan`."""
        from memruntime.allocators import snapshot

        if self.recorder is None:
            raise StateError("a trace needs MemoryManager(record=True) or MEMRUNTIME_RECORD=1")
        snapshot.save_trace(self.recorder, path)

    def _settle(self) -> None:
        if not self.device.refusal:
            release_unmapped()
            self.device.parking.collect()
        self.source.settle()

    def label(self, block: Block) -> str:
        """What is known of a live block, to follow its size in a message."""
        site = self.debugger and self.debugger.sites.get(block)
        return (
            (" image" if block.slab.is_image else "")
            + (f" {block.name!r}" if block.name else "")
            + (f" from {site}" if site else "")
        )

    def __reduce__(self) -> Any:
        raise ArgumentError("an allocator cannot be pickled or copied; make one in each process")

    def __repr__(self) -> str:
        return f"Allocator({self.kind!r}, device={self.device.name!r})"
