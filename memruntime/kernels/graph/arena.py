"""Memory for a schedule: buffers in one arena by lifetime, and images shared by shape and lifetime."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from memruntime.allocators.blocks import Block
from memruntime.allocators.planner import plan
from memruntime.errors import StateError
from memruntime.kernels.batch import Batch, Operand, allocate, end_to_end, layouts
from memruntime.kernels.graph.schedule import Step, Value
from memruntime.storage.allocator import Allocator
from memruntime.storage.coherence import Tracker
from memruntime.storage.storage import Storage

Lifetimes = dict[Value, tuple[int, int]]
Handles = list[tuple[int, int, Any]]  # offset, length and handle, sorted and disjoint


class _PlotTracker(Tracker):
    """Exports hold a tracker, so it is what keeps the arena alive for them."""

    __slots__ = ("arena",)

    arena: Storage


class _LoneBlock(Block):
    """For drivers on which sub-buffers must not overlap: a new handle drops those that it would."""

    __slots__ = ("_handles",)

    def __init__(self, handles: Handles, *fields: Any) -> None:
        self._handles = handles
        super().__init__(*fields)
        self.in_parts = True

    @property
    def handle(self) -> Any:
        handles, index = self._handles, bisect_left(self._handles, (self.offset, self.length))
        found = index < len(handles) and handles[index][:2] == (self.offset, self.length)
        return handles[index][2] if found else None

    @handle.setter
    def handle(self, handle: Any) -> None:
        handles, first = self._handles, bisect_left(self._handles, (self.offset,))
        first -= first > 0 and sum(handles[first - 1][:2]) > self.offset
        last = bisect_left(handles, (self.offset + self.length,))
        handles[first:last] = [] if handle is None else [(self.offset, self.length, handle)]


class Plot(Storage):
    """Part of the arena as a Storage of its own, so that tensors on it take every fast path."""

    __slots__ = ("_arena", "_unsettled")

    _can_stand_alone = False

    def __init__(
        self, arena: Storage, offset: int, nbytes: int, unsettled: list[Plot], handles: Handles
    ) -> None:
        whole = arena._block
        assert whole is not None
        whole.handle = None  # it may have one from its last user
        fields = nbytes, 0, nbytes, whole.slab, whole.offset + offset, nbytes
        lone = arena.allocator.device.paths.lone_sub_buffers
        block = _LoneBlock(handles, *fields) if lone else Block(*fields)
        super().__init__(arena.allocator, nbytes, block)
        self._arena = arena
        self._unsettled = unsettled

    def __del__(self) -> None:
        """The bytes go back to the pool with the arena, and no handle may outlive that."""
        if self._block is not None:
            self._block.handle = None

    def release(self) -> None:
        raise StateError("this tensor belongs to a compiled graph; close() that to free it")

    def _tracked(self) -> Tracker:
        if self._tracker is None:
            self._check_usable()
            tracker = _PlotTracker(self.allocator, self.nbytes, None)
            tracker.arena, tracker.owns_block = self._arena, False
            self._tracker, tracker.block, self._block = tracker, self._block, None
            self._unsettled.append(self)
        return self._tracker

    def settle(self) -> None:
        """Be plain bytes again, after a kernel made a texture or an export of them."""
        with self.allocator.device.lock:
            tracker = self._tracked()
            tracker.begin()
            try:
                tracker.prepare(0, self.nbytes, None, write=True)
            finally:
                tracker.end()
            self._block, self._tracker = tracker.block, None


class Arena:
    """`operands` has a tensor or batch for each value. Settle the `unsettled` after each step."""

    def __init__(self, allocator: Allocator, steps: list[Step]) -> None:
        self.unsettled: list[Plot] = []
        self.operands: dict[Value, Operand] = {}
        self._allocator = allocator
        self._handles: Handles = []
        lifetimes = _lifetimes(steps)
        buffers = {value: span for value, span in lifetimes.items() if value.is_buffer}
        self._share_images(
            {value: span for value, span in lifetimes.items() if not value.is_buffer}
        )
        placed = plan(
            [first for first, _ in buffers.values()],
            [last + 1 for _, last in buffers.values()],
            [end_to_end(allocator, layouts(value.spec))[1] for value in buffers],
            alignment=allocator.device.memory.block_alignment,
        )
        self.storage = allocator.alloc(placed.height, name="graph arena")
        offsets = dict(zip(buffers, placed.offsets.tolist(), strict=True))
        for step in steps:
            for value in (*step.reads, *step.writes, *step.scratch):
                if value.constant is not None:
                    self.operands[value] = value.constant
                elif value not in self.operands:
                    root, offset = _root(value)
                    self.operands[value] = self._at(offsets[root] + offset, value)

    def _at(self, offset: int, value: Value) -> Operand:
        placed, nbytes = end_to_end(self._allocator, layouts(value.spec))
        if not nbytes or self._allocator.runtime.debug:
            return allocate(self._allocator, value.spec)
        plot = Plot(self.storage, offset, nbytes, self.unsettled, self._handles)
        return Batch(plot, placed) if isinstance(value.spec, tuple) else plot.view_as(value.spec)

    def _share_images(self, lifetimes: Lifetimes) -> None:
        busy_until: dict[Hashable, dict[Value, int]] = defaultdict(dict)
        for value, (first, last) in lifetimes.items():
            alike = busy_until[value.spec]
            owner = next((other for other, time in alike.items() if time < first), value)
            alike[owner] = last
            self.operands[value] = (
                allocate(self._allocator, value.spec) if owner is value else self.operands[owner]
            )


def _root(value: Value) -> tuple[Value, int]:
    total = 0
    while value.inside is not None:
        value, offset = value.inside
        total += offset
    return value, total


def _lifetimes(steps: list[Step]) -> Lifetimes:
    """The first and last step of each value that needs memory of its own, in order of the first."""
    lifetimes: Lifetimes = {}
    for time, step in enumerate(steps):
        for value in (*step.reads, *step.writes, *step.scratch):
            if value.constant is None:
                root = _root(value)[0]
                lifetimes[root] = lifetimes.get(root, (time,))[0], time
    return lifetimes
