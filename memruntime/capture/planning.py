"""Where each temporary of a recording lies.

As many as can share one arena, by lifetime. The others share Storages, one after another: images
where the driver cannot lay them over a buffer, and buffers where each needs one to itself.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from memruntime.allocators.blocks import MOVABLE, WHOLE, Placement, Request
from memruntime.allocators.planner import plan
from memruntime.capture.elision import is_private, note_uses
from memruntime.capture.recording import CALL, TEMPORARY, Source, Step
from memruntime.device.images import ImageShape
from memruntime.device.slabs import image_alignment, padded_row_bytes
from memruntime.layout.layout import Layout
from memruntime.layout.scopes import GLOBAL, TEXTURE
from memruntime.layout.strides import dense_strides
from memruntime.storage.commands import ANY_LARGER, AS_IMAGE
from memruntime.storage.heap import Heap

Lifetime = tuple[int, int]  # the first step, and the one after the last
ARENA = "arena"


class Need(NamedTuple):
    request: Request
    nbytes: int
    at_least: bool  # a larger Storage will do

    @classmethod
    def of_image(cls, image: ImageShape, at_least: bool) -> Need:
        return cls(Request(image.nbytes, image.stored_bytes, image), image.nbytes, at_least)

    @property
    def image(self) -> Any:
        return self.request.image

    def with_room_for(self, other: Need) -> Need:
        """One that meets both, if they allow that and it takes no more than the two."""
        if not self.at_least:
            return self
        if self.image is None:
            return other if other.nbytes >= self.nbytes else self
        extent = tuple(map(max, self.image.extent, other.image.extent, strict=True))
        both = Need.of_image(ImageShape.of(self.image.format, self.image.kind, extent), True)
        return both if both.nbytes <= self.nbytes + other.nbytes else self


class Place(NamedTuple):
    storage: Hashable  # a key of the plan's `needs`
    offset: int = 0
    row_bytes: int = 0  # its own, if it lies in the corner of an image that may be larger
    pitch: int = 0  # of its rows, if those are padded so that an image can lie over them


@dataclass(eq=False)
class _Shared:
    """A Storage, and when it is taken."""

    size: tuple[int, ...]
    taken: list[Lifetime] = field(default_factory=list)

    def is_free(self, lifetime: Lifetime) -> bool:
        index = bisect_left(self.taken, (lifetime[1],))
        return not index or self.taken[index - 1][1] <= lifetime[0]


class Plan:
    def __init__(self, heap: Heap, steps: list[Step]) -> None:
        self.needs: dict[Hashable, Need] = {}
        self.places: dict[Source, Place] = {}
        self._heap, self._steps = heap, steps
        self._lifetimes: dict[Source, Lifetime] = {}
        for source in note_uses(steps):
            whole = root(source)[0]
            if whole.kind == TEMPORARY:
                first, end = source.uses[0][0], source.uses[-1][0] + 1
                known = self._lifetimes.get(whole, (first, end))
                self._lifetimes[whole] = min(first, known[0]), max(end, known[1])
        runtime, images, private, buffers = heap.runtime, [], [], []
        for source in self._lifetimes:
            if image_of(source) is not None:
                images.append(source)
            elif runtime.debug or is_private(source, steps):
                private.append(source)
            else:
                buffers.append(source)
        unpadded = self._lay_out(private, buffers, images, {})
        pitches = {source: pitch for source in images if (pitch := self._pitch(source))}
        if pitches and self._lay_out(private, buffers, images, pitches) > unpadded:
            self._lay_out(private, buffers, images, {})

    def _lay_out(
        self,
        private: list[Source],
        buffers: list[Source],
        images: list[Source],
        pitches: dict[Source, int],
    ) -> int:
        """The bytes that it takes. Images with `pitches` lie in the arena, if there can be one."""
        self.needs, self.places = {}, {}
        self._share_buffers(private, exactly=True)
        # Buffers over an arena's ranges overlap, and only a whole Storage can spill.
        possible = self._heap.device.memory.sub_buffers.may_overlap and not self._heap.runtime.spill
        if not (possible and self._in_one_arena(buffers, pitches)):
            self._share_buffers(buffers, exactly=False)
        self._share_images([source for source in images if source not in self.places])
        return sum(need.nbytes for need in self.needs.values())

    def _pitch(self, source: Source) -> int:
        shape = image_of(source)
        if shape is None or self._heap.runtime.debug or not self._is_only_whole(source):
            return 0
        return padded_row_bytes(self._heap.device.memory, shape)

    def _in_one_arena(self, buffers: list[Source], pitches: dict[Source, int]) -> bool:
        sources = [*buffers, *pitches]
        alignments = [self._alignment(source, source in pitches) for source in sources]
        sizes = [source.nbytes for source in buffers]
        sizes += [pitch * source.texture.extent[1] for source, pitch in pitches.items()]  # type: ignore[union-attr]
        placed = plan(
            [self._lifetimes[source][0] for source in sources],
            [self._lifetimes[source][1] for source in sources],
            sizes,
            alignment=alignments,
        )
        if placed.height > self._heap.device.max_allocation:
            return False
        widest = max(alignments, default=0)
        request = Request(placed.height, placed.height, alignment=widest)
        self.needs[ARENA] = Need(request, placed.height, True)
        self.places.update(
            (source, Place(ARENA, offset, pitch=pitches.get(source, 0)))
            for source, offset in zip(sources, placed.offsets.tolist(), strict=True)
        )
        return True

    def _alignment(self, source: Source, padded: bool) -> int:
        device = self._heap.device
        shapes = (device.images.of(layout.form) for _, layout, how in source.uses if how & AS_IMAGE)
        return max(
            [device.memory.alignment, *(image_alignment(device.memory, s, padded) for s in shapes)]
        )

    def _share_buffers(self, sources: list[Source], exactly: bool) -> None:
        heap = self._heap
        placement: Placement = MOVABLE if heap.device.memory.sub_buffers.may_overlap else WHOLE
        classes: dict[Hashable, list[_Shared]] = defaultdict(list)
        for number, source in enumerate(sorted(sources, key=lambda source: -source.nbytes)):
            kind = "buffer", source.nbytes * exactly, number * heap.runtime.debug
            index, shared = self._take(classes[kind], source, (source.nbytes,), grow=False)
            request = Request(shared.size[0], shared.size[0], placement=placement)
            self.needs[kind, index] = Need(request, shared.size[0], not exactly)
            self.places[source] = Place((kind, index))

    def _share_images(self, sources: list[Source]) -> None:
        classes: dict[Hashable, list[_Shared]] = defaultdict(list)
        homes = []
        for source in sorted(sources, key=lambda source: -source.nbytes):
            shape = image_of(source)
            assert shape is not None
            grow = self._takes_larger(source, shape)
            kind = shape.format if grow else shape
            homes.append(
                (source, shape, kind, *self._take(classes[kind], source, shape.extent, grow))
            )
        for source, shape, kind, index, shared in homes:
            image = ImageShape.of(shape.format, shape.kind, shared.size)
            self.needs[kind, index] = need = Need.of_image(image, at_least=kind is not shape)
            self.places[source] = Place((kind, index), 0, shape.row_bytes * need.at_least)

    def _take(
        self, alike: list[_Shared], source: Source, size: tuple[int, ...], grow: bool
    ) -> tuple[int, _Shared]:
        """The free one that has to grow least, unless a new one costs less. Larger ones came first."""
        lifetime, best = self._lifetimes[source], (_area(size), len(alike))
        for index, shared in enumerate(alike):
            if shared.is_free(lifetime):
                growth = _area(tuple(map(max, shared.size, size, strict=True))) - _area(shared.size)
                best = min(best, (growth, index))
                if not growth:
                    break
        if best[1] == len(alike):
            alike.append(_Shared(size))
        shared = alike[best[1]]
        shared.size = tuple(map(max, shared.size, size, strict=True)) if grow else shared.size
        insort(shared.taken, lifetime)
        return best[1], shared

    def _takes_larger(self, source: Source, shape: ImageShape) -> bool:
        """Whether it is only used whole, and only by kernels that made that promise."""
        promised = all(how & ANY_LARGER or not how & AS_IMAGE for _, _, how in source.uses)
        return shape.kind == TEXTURE and promised and self._is_only_whole(source)

    def _is_only_whole(self, source: Source) -> bool:
        return all(
            layout == source.texture and self._steps[time].command.action is not CALL
            for time, layout, _ in source.uses
        )


def root(source: Source) -> tuple[Source, int]:
    """The source that has the memory, and the offset in that."""
    chain, total = [], 0
    while source.inside is not None:
        chain.append(source)
        source = source.inside[0]
    for each in reversed(chain):  # so that a long chain is walked only once
        total += each.inside[1]  # type: ignore[index]
        each.inside = source, total
    return source, total


def image_of(source: Source) -> ImageShape | None:
    """The image that it had better be, or None if it is to be plain bytes."""
    if source.texture is None or any(layout.scope == GLOBAL for _, layout, _ in source.uses):
        return None
    device = source.heap.device
    shape = device.images.of(source.texture.form)
    sampled = any(intent & AS_IMAGE for _, _, intent in source.uses)
    return shape if sampled and not image_alignment(device.memory, shape) else None


def in_corner(layout: Layout, own: int, wider: int) -> Layout:
    """A whole texture whose rows have `own` bytes, within an image whose rows are `wider`."""
    strides = dense_strides(layout.shape, layout.dtype.itemsize)
    return layout.derive(layout.shape, tuple(s // own * wider + s % own for s in strides), 0)


def _area(size: tuple[int, ...]) -> int:
    return prod(size)
