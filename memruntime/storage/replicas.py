"""The copies of a Storage's bytes, and how they are kept in step.

A replica is a block: the buffer, an image of some dense range, or host memory after a spill. The
buffer and the host hold any bytes, and an image whole rows. Data moves only when a command needs a
replica that lacks it, and between two images always by way of the buffer.

Every step leaves the books true, so an interrupt or a failure may strike anywhere: at worst, bytes
that were being written keep their old value. All of this runs under the manager's lock.
"""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import pyopencl as cl
from numpy.lib.array_utils import byte_bounds

from memruntime.allocators.blocks import WHOLE, Block, Key, Request
from memruntime.device import driver
from memruntime.device.device import Device, join_queues
from memruntime.device.images import ImageShape
from memruntime.device.slabs import image_alignment
from memruntime.errors import OutOfMemoryError, StateError
from memruntime.host import forking
from memruntime.layout.dtypes import Array
from memruntime.layout.layout import Layout, is_dense
from memruntime.layout.scopes import GLOBAL
from memruntime.layout.spans import Spans
from memruntime.storage.commands import AS_IMAGE, OR_HOST, REPLACE
from memruntime.storage.holders import Holders

_MIRRORS_KEPT = 2  # times the Storage's size, beyond those that a view was made for


class Home(Protocol):
    """What replicas need of their allocator."""

    device: Device
    in_use: list[Any]  # the replicas of the commands under way, and their blocks

    @property
    def give(self) -> Callable[[Block], None]: ...

    def detach(self, block: Block) -> bool: ...

    def take_inside(self, key: Key) -> Block: ...

    def sync(self, target: Any, source: Any, start: int, stop: int) -> None: ...

    def has_mirrors(self, replicas: Replicas) -> None: ...


class Watcher(Protocol):
    """Is told before and after each use of bytes near its own: an export, or a transfer."""

    in_place: bool  # it submits no commands, and `before` takes its bytes to be current

    @property
    def start(self) -> int: ...

    @property
    def stop(self) -> int: ...

    def before(self, replicas: Replicas, layout: Layout) -> None: ...

    def after(self, replicas: Replicas, layout: Layout, wrote: bool) -> None: ...


class Replicas:
    """Owns the memory of a Storage that is more than one block. Exports and transfers keep it alive."""

    __slots__ = (
        "__weakref__",
        "_row_bytes",
        "_until_pruning",
        "buffer",
        "charged",
        "dead",
        "ended",
        "first",
        "foreign",
        "holders",
        "home",
        "host",
        "host_memory",
        "images",
        "mapped",
        "name",
        "nbytes",
        "overlaps",
        "queues",
        "read_only",
        "sharers",
        "viewers",
        "watchers",
    )

    def __init__(self, home: Home, nbytes: int, block: Any) -> None:
        self.dead = True  # until it has taken over the block
        self.home = home
        self.nbytes = nbytes
        self.charged, self.name = block.charged, block.name
        self.first: ImageShape | None = block.slab.image  # the image that the Storage began as
        self.buffer: Any = None if self.first else block
        self.images: dict[tuple[int, ImageShape], Any] = (
            {(0, self.first): block} if self.first else {}
        )
        self.host: Any = None
        self.holders = Holders(nbytes, block)
        self.viewers: dict[Block, weakref.WeakSet[Any]] = {}
        self.watchers: Spans[Watcher] = Spans()
        self.ended: deque[Watcher] = deque()  # a finaliser leaves them here
        self.queues: dict[int, cl.CommandQueue] = {}  # others, on which outside code uses it
        self.sharers: dict[int, dict[int, cl.CommandQueue]] = {}  # those by who uses them
        self.foreign: dict[int, Any] = {}  # the caller's own objects, if it began as one of those
        self.host_memory: tuple[int, int] | None = (
            None  # addresses, if the caller may have an array
        )
        self.mapped = self.read_only = False
        self.overlaps = False  # transfers on other queues want to know its last use
        self._row_bytes = self.first.row_bytes if self.first else 0
        self._until_pruning = _MIRRORS_KEPT * nbytes

    def __del__(self) -> None:
        if getattr(self, "dead", True):
            return
        self.dead = True  # in a cycle, another finaliser may still come to use us
        if self.foreign:
            self.leave_queues()
            if self.host_memory is not None:  # queued commands may use the caller's host memory
                self.home.device.memory.releases.hold(self.foreign)
        for block in (self.buffer, *self.images.values()):
            if block is not None:
                self._give(block)

    @property
    def is_spilled(self) -> bool:
        """Whether the host is its only replica."""
        return self.host is not None and self.buffer is None and not self.images

    # One use of a view: `open`, `ready`, for a write `begin_write` and `end_write`, and `close`.

    def open(self, layout: Layout, write: int) -> None:
        if self.mapped:
            raise StateError("this Storage is mapped to the host; use it after that `with` block")
        if write and self.read_only:
            raise StateError("this adopted memory is READ_ONLY; write to a .copy() of it")
        if self.watchers.classes:
            self.forget_ended()
            for queue in self.queues.values():
                join_queues(self.home.device.queue, queue)
            for watcher in self._watching(layout):
                watcher.before(self, layout)

    def ready(self, layout: Layout, intent: int) -> Block:
        """The replica for this use, up to date unless the use replaces all of that."""
        block = self.buffer
        if block is not None and not self.images and self.host is None and not intent & AS_IMAGE:
            return block  # type: ignore[no-any-return]
        start, stop = layout.start, layout.stop
        replace = intent & REPLACE and stop - start == layout.nbytes
        block = self._choose(layout, intent, bool(replace))
        if not replace or _rows(block, start, stop) != (start, stop):
            self.fetch(block, start, stop)
        return block  # type: ignore[no-any-return]

    def begin_write(self, block: Block, layout: Layout) -> bool:
        """Others give up what `block` holds of the view. True if there is more, for `end_write`."""
        runs = self.holders.runs
        if len(runs) == 1 and len(runs[0][2]) == 1 and block in runs[0][2]:
            return False
        start, stop = _rows(block, layout.start, layout.stop)
        held = self.holders.ranges(start, stop, block, True)
        if held == [(start, stop)]:
            self.claim(block, start, stop)
            return False
        self._free_edges(block, start, stop)
        for each in held:
            self.claim(block, *each)
        return True

    def end_write(self, block: Block, layout: Layout) -> None:
        alone = frozenset((block,))
        self.holders.change(layout.start, layout.stop, lambda group: alone)

    def refresh_exports(self, layout: Layout) -> None:
        """After a write, and before any `close`: another watcher's command would undo it."""
        for watcher in self._watching(layout):
            if watcher.in_place:
                watcher.after(self, layout, True)

    def close(self, layout: Layout, wrote: int) -> None:
        queue = self.home.device.queue
        if self.watchers.classes:
            for watcher in self._watching(layout):
                watcher.after(self, layout, bool(wrote))
            for other in self.queues.values():
                join_queues(other, queue)
        elif self.overlaps and self.buffer is not None and self.buffer.has_slab:
            self.buffer.slab.after = [driver.marker(queue)]

    # Moving bytes between replicas.

    def fetch(self, block: Any, start: int, stop: int) -> None:
        """Make `block` hold the bytes, or for an image their rows."""
        runs = self.holders.runs
        if len(runs) == 1 and block in runs[0][2]:
            return
        for low, high in self.holders.ranges(*_rows(block, start, stop), block, False):
            if block.slab.image is None:
                self._gather(block, low, high)
                continue
            source = self.host
            if source is None or self.holders.ranges(low, high, source, False):
                source = self.need_buffer()
                self.fetch(source, low, high)
            self._copy(block, source, low, high)

    def claim(self, block: Block, start: int, stop: int) -> None:
        """Make `block` the only holder of bytes that it has, or whose value no longer matters."""
        if start or stop != self.nbytes:
            self._free_edges(block, start, stop)
        alone = frozenset((block,))
        self.holders.change(start, stop, lambda group: alone)

    def _gather(self, block: Block, start: int, stop: int) -> None:
        while start < stop:
            group = self.holders.within(start, start + 1)[0][2]
            source = next((each for each in (self.buffer, self.host) if each in group), None)
            source = block if block in group else source or next(iter(group))
            end = self.holders.reach(start, stop, source)
            if source is not block:
                self._copy(block, source, *_rows(source, start, end))
            start = end

    def _copy(self, target: Block, source: Block, start: int, stop: int) -> None:
        self.home.sync(target, source, start, stop)
        self.holders.change(start, stop, lambda group: group | {target})

    def _free_edges(self, block: Block, start: int, stop: int) -> None:
        """Another image loses each row that an edge cuts, so the rest of that row is saved first."""
        for edge in start, stop:
            if 0 < edge < self.nbytes:
                for other in self.holders.within(edge, edge + 1)[0][2]:
                    low, high = _rows(other, edge, edge)
                    if other is not block and low < high:
                        self.fetch(self.need_buffer(), low, high)
                        self.holders.change(low, high, lambda group: group - {other})  # noqa: B023

    # Choosing, making and dropping replicas.

    def _choose(self, layout: Layout, intent: int, replace: bool) -> Any:
        start, stop, buffer = layout.start, layout.stop, self.buffer
        if intent & OR_HOST and self.host is not None:
            if self.is_spilled:
                return self.host
            if all(group == {self.host} for *_, group in self.holders.within(start, stop)):
                return self.host
        if layout.scope == GLOBAL:
            return buffer or self.need_buffer()
        shape = self.home.device.images.find(layout.form) if is_dense(layout) else None
        exact = shape and self.images.get((start, shape))
        if exact and (intent & AS_IMAGE or replace):  # what is replaced whole is next an image
            return exact
        if buffer is None and self.first is not None:
            return self.image(0, self.first)
        if intent & AS_IMAGE:
            return (shape and self.mirror(start, shape)) or self.need_buffer()
        groups = [group for *_, group in self.holders.within(start, stop)]
        common = groups[0].intersection(*groups[1:]) - {self.host}
        return next(iter(common)) if common and buffer not in common else self.need_buffer()

    def need_buffer(self) -> Any:
        if self.buffer is None:
            block = self._take(Request(0 if self.first else self.charged, self.nbytes))
            if self.buffer is None:
                self.buffer = block
            else:  # a finaliser inside the allocation got there first
                self.home.give(block)
        return self.buffer

    def mirror(self, start: int, shape: ImageShape) -> Any:
        """The image for a texture view, or None if that will lie over the buffer."""
        if (start, shape) not in self.images:
            alignment = image_alignment(self.home.device.memory, shape)
            buffer = self.need_buffer()
            if alignment and not buffer.slab.foreign and not (buffer.offset + start) % alignment:
                return None
            if self._until_pruning < shape.nbytes:
                self.prune()
            self._until_pruning -= shape.nbytes
            self.home.has_mirrors(self)
        return self.image(start, shape)

    def image(self, start: int, shape: ImageShape) -> Any:
        if (start, shape) not in self.images:
            is_first = not start and shape == self.first
            block: Any = self._take(Request(self.charged * is_first, shape.stored_bytes, shape))
            block.slab.start = start
            self._row_bytes = max(self._row_bytes, shape.row_bytes)
            if self.images.setdefault((start, shape), block) is not block:
                self._give(block)
        return self.images[start, shape]

    def prune(self) -> None:
        """Return the images that no view was made for, and that nothing else needs."""
        in_use = self.home.in_use
        for key, block in list(self.images.items()):
            if key == (0, self.first) or block.pins or block in in_use or self.viewers.get(block):
                continue
            for each in self.holders.ranges(key[0], key[0] + key[1].nbytes, block, True):
                self.fetch(self.need_buffer(), *each)
            self.drop(block)
        kept = sum(shape.nbytes for _, shape in self.images)
        self._until_pruning = _MIRRORS_KEPT * self.nbytes + kept

    def drop(self, block: Any) -> None:
        """Forget a replica whose bytes others hold too."""
        shape, start = block.slab.image, getattr(block.slab, "start", 0)
        stop = start + shape.nbytes if shape else self.nbytes
        self.holders.change(start, stop, lambda group: group - {block})
        if block is self.host:
            self.host = None
            return
        if shape:
            del self.images[start, shape]
            self.viewers.pop(block, None)
        else:
            self.buffer = None
        self._give(block)

    def stand_alone(self, to_host: Callable[[Replicas], None]) -> None:
        """Move the buffer's bytes to a driver buffer of their own."""
        old = self.need_buffer()
        if old.has_slab or old.pins or self.home.detach(old):
            return
        request = Request(old.charged, self.nbytes, placement=WHOLE)
        try:
            new = self._take(request)
        except OutOfMemoryError:  # there is no room for both
            to_host(self)
            self.drop(old)
            self.buffer = self._take(request)
            self.fetch(self.buffer, 0, self.nbytes)
            self.drop(self.host)
            return
        try:
            self.home.sync(new, old, 0, self.nbytes)
            runs = [(a, b, g - {old} | {new} if old in g else g) for a, b, g in self.holders.runs]
            self.holders.runs, self.buffer, new = runs, new, old
        finally:
            self.home.give(new)

    def _take(self, request: Request) -> Block:
        block = self.home.take_inside(request)
        block.name = self.name if request.charged else None
        return block

    def _give(self, block: Any) -> None:
        if block.slab.image is not None:
            block.slab.start = 0
        if block.slab.address or block.slab.host is not None:  # or else it is the caller's own
            self.home.give(block)

    # Outside users.

    def may_hold(self, array: Array) -> bool:
        """Whether the array may be these very bytes."""
        if self.host_memory is None:
            return False
        start, stop = byte_bounds(array)
        return start < self.host_memory[1] and self.host_memory[0] < stop

    def share_with(self, queues: dict[int, cl.CommandQueue], sharer: int) -> None:
        self.sharers[sharer] = queues
        self.queues = {**self.queues, **queues}

    def forget_ended(self) -> None:
        while self.ended:
            self.watchers.discard(self.ended[0])
            self.ended.popleft()
        if not self.watchers.classes:
            self.queues, self.sharers = {}, {}
        elif self.queues:
            sharers = list(self.sharers.values())
            self.queues = {key: queue for each in sharers for key, queue in each.copy().items()}

    def leave_queues(self) -> None:
        """Whatever reuses the memory must come after the other queues' work. This never waits."""
        follow_queues(self.home.device, self.queues)

    def _watching(self, layout: Layout) -> list[Watcher]:
        """A sync can reach a row beyond the view's own bytes."""
        margin = self._row_bytes
        return self.watchers.overlapping(layout.start - margin, layout.stop + margin)


def follow_queues(device: Device, queues: dict[int, cl.CommandQueue]) -> None:
    for queue in () if forking.inherited() else list(queues.values()):
        try:
            join_queues(device.queue, queue)
        except cl.Error:
            queue.finish()


def _rows(block: Any, start: int, stop: int) -> tuple[int, int]:
    """The range as it is, or for an image widened to whole rows."""
    slab = block.slab
    if slab.image is None:
        return start, stop
    row = slab.image.row_bytes
    return start - (start - slab.start) % row, stop + (slab.start - stop) % row
