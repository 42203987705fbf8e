"""The memory that a replay needs beside its arena, which cannot give way once a step has run."""

from collections.abc import Iterable, Sequence
from typing import Any

from memruntime.capture.planning import image_of
from memruntime.capture.recording import ARGUMENT, RESULT, STATE, TEMPORARY, Source, Step
from memruntime.device.slabs import image_alignment
from memruntime.layout.layout import Layout, is_dense
from memruntime.layout.scopes import GLOBAL
from memruntime.storage.commands import AS_IMAGE, WRITES
from memruntime.storage.heap import Heap
from memruntime.storage.storage import View

Use = tuple[Source, Layout]


class Room:
    """For the copies that one step makes of its views, and for the replicas that last.

    What the arguments and the state need is known only at the call. `most` holds for any.
    """

    def __init__(
        self, steps: list[Step], arguments: list[Source], results: Iterable[Source]
    ) -> None:
        self._arguments = arguments
        self.results = sum(_stored(s.heap, s.texture) if s.texture else s.nbytes for s in results)
        self._steps = {
            (_densified(step), tuple((view.storage, view.layout) for view in step.command.views))
            for step in steps
        }
        uses = {use for _, step in self._steps for use in step}
        self._outside = [use for use in uses if use[0].kind in (ARGUMENT, STATE)]
        self._state = {source.storage for source, _ in self._outside if source.kind == STATE}
        self._mirrors = sum(_stored(s.heap, layout) for s, layout in uses if _may_mirror(s, layout))
        self._copies = {use: _stored(use[0].heap, use[1]) * _may_copy(*use) for use in uses}
        self._by_copied: dict[tuple[bool, ...], int] = {}
        self.most = self._scratch((True,) * len(self._outside))

    def scratch(self, arguments: Sequence[View]) -> int:
        given = dict(zip(self._arguments, arguments, strict=True))
        copied = []
        for source, layout in self._outside:
            view = given.get(source)
            shift = 0 if view is None else view.layout.offset - source.offset
            storage = source.storage if view is None else view.storage
            copied.append(not _is_in_place(storage, layout, layout.offset + shift))
        if (key := tuple(copied)) not in self._by_copied:
            if len(self._by_copied) > len(key):
                self._by_copied.clear()
            self._by_copied[key] = self._scratch(key)
        return self._by_copied[key]

    def outside(self, arguments: Sequence[View]) -> set[Any]:
        """The replicas of the arguments and the state."""
        storages: set[Any] = self._state.union(view.storage for view in arguments)
        return {storage.replicas for storage in storages} - {None}

    def _scratch(self, copied: tuple[bool, ...]) -> int:
        copies = self._copies | {
            use: 0 for use, may in zip(self._outside, copied, strict=True) if not may
        }
        each = (dense + sum(map(copies.__getitem__, uses)) for dense, uses in self._steps)
        return self._mirrors + max(each, default=0)


def _densified(step: Step) -> int:
    """The bytes of the images that a built-in kernel may take as buffers: an input's, in parts."""
    action, views, intents, _ = step.command
    total = 0
    for view, intent in zip(views, intents, strict=True) if action.bind else ():
        heap, layout = view.storage.heap, view.layout
        if not (intent & AS_IMAGE or layout.scope == GLOBAL or heap.device.paths.shared_images):
            total += layout.nbytes if intent & WRITES else min(layout.nbytes, heap.least_room)
    return total


def _stored(heap: Heap, layout: Layout) -> int:
    """With the channels that an image may add."""
    shape = layout.scope != GLOBAL and heap.device.images.find(layout.form)
    return shape.stored_bytes if shape else layout.nbytes


def _may_mirror(source: Source, layout: Layout) -> bool:
    """Whether it is a texture view of the function's own bytes, which no image can lie over."""
    if layout.scope == GLOBAL or source.kind not in (TEMPORARY, RESULT) or image_of(source):
        return False
    device = source.heap.device
    shape = device.images.find(layout.form)
    return not (device.paths.shared_images and shape and not shape.format.padded)


def _may_copy(source: Source, layout: Layout) -> bool:
    if source.kind in (ARGUMENT, STATE):
        return True
    if layout.scope != GLOBAL:
        return layout != source.texture
    return not layout.contiguous or layout.offset % source.heap.device.memory.alignment > 0


def _is_in_place(storage: Any, layout: Layout, offset: int) -> bool:
    device, block, replicas = storage.allocator.device, storage.block, storage.replicas
    buffer: Any = replicas.buffer if replicas else block and not block.slab.image and block
    if layout.scope == GLOBAL:
        return bool(buffer) and layout.contiguous and not offset % device.memory.alignment
    if not (is_dense(layout) and (shape := device.images.find(layout.form))):
        return False
    if (offset, shape) in (replicas.images if replicas else [(0, block and block.slab.image)]):
        return True
    alignment = image_alignment(device.memory, shape)
    return bool(buffer and alignment) and not (buffer.offset + offset) % alignment
