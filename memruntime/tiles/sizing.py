"""Choosing a tile's shape.

It starts as one element, and the axis whose cuts cost most is doubled for as long as the tile fits.
A cut costs the halo that is sent twice, the chunk that is read twice, and runs of memory too short
to copy well. Small tiles overlap best and stay in a CPU's cache, so past a modest size a tile grows
only to lower a high cost.
"""

from collections.abc import Sequence
from math import lcm, prod

from memruntime.device.identity import is_cpu
from memruntime.host.limits import available_memory
from memruntime.host.workers import usable_threads
from memruntime.layout.dtypes import DType
from memruntime.layout.layout import layout_of
from memruntime.layout.scopes import GLOBAL
from memruntime.layout.strides import Shape, dense_strides
from memruntime.manager import MemoryManager
from memruntime.tiles.operands import Operand
from memruntime.tiles.recipe import Recipe, has_channels

MIB = 1 << 20
# These count a tile's sources and its result together.
_THREAD_BYTES, _GPU_BYTES = 8 * MIB, 128 * MIB  # for each of a CPU's threads, and for a GPU
_LEAST_READ_BYTES, _SMALL_BYTES, _MOST_BYTES = MIB, 16 * MIB, 1024 * MIB
_TILES_IN_ROOM = 4  # some are in flight, and the function has its temporaries
_TILES_EACH = 8  # for a manager, if there is anything to overlap or to share out
_HOST_SHARE = 16
_LEAST_ROOM_SHARE = 16  # tiles that are too large shrink, but those too small never grow
_SHORT_RUN = 512  # bytes that could be copied in the time of a jump
_STRIDED_COST, _HIGH_COST = 0.125, 0.25


class Sizer:
    def __init__(
        self,
        recipe: Recipe,
        shape: Shape,
        sources: Sequence[Operand],
        out: Operand | None,
        dtype: DType | None,
    ) -> None:
        self._recipe, self._shape = recipe, shape
        self._bounds = sources[0].shape
        self._dtypes = [source.dtype for source in sources]
        sizes = [each.itemsize for each in self._dtypes]
        self._element_bytes = sum(sizes) + (max(4, *sizes) if dtype is None else dtype.itemsize)
        operands = self._operands = [*sources, out] if out else sources
        self._chunks = [each.chunks for each in operands if each.chunks]
        self._strides = [dense_strides(self._bounds, min(sizes))]
        self._strides += [each.data.strides for each in operands if each.direct]

    def tile_for(self, manager: MemoryManager, managers: int) -> Shape:
        """For one of so many managers."""
        total, is_discrete = prod(self._shape) * self._element_bytes, manager.paths.side_queues
        share = total // (_TILES_EACH * managers)
        if managers > 1:  # a slow one must not be left with much at the end
            wanted = min(share, _GPU_BYTES if is_discrete else _SMALL_BYTES)
        elif is_discrete:
            wanted = min(max(share, _SMALL_BYTES), _GPU_BYTES)
        else:
            wanted = _THREAD_BYTES * usable_threads()
        if not all(each.direct for each in self._operands):
            wanted = min(wanted, max(share, _LEAST_READ_BYTES))
        room = _room(manager)
        if total > _SMALL_BYTES and not is_discrete:
            room = min(room, available_memory())
        most = min(room // _TILES_IN_ROOM, manager.device.max_mem_alloc_size, _MOST_BYTES)
        return self._grow(manager, self._shape, min(wanted, most), most)

    def block_for(self, tiles: dict[MemoryManager, Shape]) -> Shape:
        """What is read, handed out and written in one piece: the largest tile, or whole chunks.

        A CPU's limit bounds it too, unless the file's own library must already take more than that.
        """
        tile, decoded = max(tiles.values(), key=prod), max(a.decoded_bytes for a in self._operands)
        for first in range(len(self._chunks)):  # `out` is last, and gains most from whole chunks
            widest = map(max, tile, *self._chunks[first:], strict=True)
            block = tuple(map(min, widest, self._shape, strict=True))
            rooms = [_room(each) for each in tiles if is_cpu(each.device)]
            bounds = [room // _TILES_IN_ROOM for room in rooms if room > decoded]
            if self._bytes(block) <= min([available_memory() // _HOST_SHARE, *bounds]):
                return block
        return tile

    def smaller(self, manager: MemoryManager, tile: Shape) -> Shape | None:
        """One with at most two thirds of its bytes. None if none takes less memory."""
        less = self._bytes(tile) * 2 // 3
        smaller = self._grow(manager, tile, less, less)
        return smaller if self._bytes(smaller) < self._bytes(tile) else None

    def _grow(self, manager: MemoryManager, limit: Shape, wanted: int, most: int) -> Shape:
        if self._bytes(limit) <= wanted and self._is_legal(manager, limit):
            return limit
        ladders = [self._lengths(axis, length) for axis, length in enumerate(limit)]
        if has_channels(self._bounds, self._recipe.scope):
            ladders[-1] = [limit[-1]]
        tile = tuple(ladder.pop() for ladder in ladders)
        while axes := [axis for axis, ladder in enumerate(ladders) if ladder]:
            waste, axis = max((self._waste(axis, tile[axis]), axis) for axis in axes)
            if waste < _HIGH_COST:
                axis = max(axes, key=lambda axis: self._cost(axis, tile[axis]))
            grown = (*tile[:axis], ladders[axis].pop(), *tile[axis + 1 :])
            allowed = max(most if waste >= _HIGH_COST else wanted, self._bytes(tile))
            if self._bytes(grown) <= allowed and self._is_legal(manager, grown):
                tile = grown
            else:
                ladders[axis].clear()
        return tile

    def _lengths(self, axis: int, limit: int) -> list[int]:
        """From the longest to 1, by halves: whole chunks of all operands, then of one, then parts."""
        chunks = [each[axis] for each in self._chunks] or [1]
        lengths = [limit]
        for unit in lcm(*chunks), chunks[-1], 1:
            while lengths[-1] > unit:
                lengths.append(-(-lengths[-1] // (2 * unit)) * unit)
        return lengths

    def _waste(self, axis: int, length: int) -> float:
        """The share of the work that cuts on this axis add."""
        rereads = max((chunks[axis] / length - 1 for chunks in self._chunks), default=0)
        return 2 * self._recipe.halo[axis] / length + max(rereads, 0)

    def _cost(self, axis: int, length: int) -> float:
        run = length * min(abs(strides[axis]) or _SHORT_RUN for strides in self._strides)
        return self._waste(axis, length) + _SHORT_RUN / run + _STRIDED_COST * bool(axis)

    def _with_halo(self, tile: Shape) -> Shape:
        sides = zip(tile, self._recipe.halo, self._bounds, strict=True)
        return tuple(min(length + 2 * more, bound) for length, more, bound in sides)

    def _bytes(self, tile: Shape) -> int:
        return prod(self._with_halo(tile)) * self._element_bytes

    def _is_legal(self, manager: MemoryManager, tile: Shape) -> bool:
        scope, images = self._recipe.scope, manager.allocator().device.images
        return scope == GLOBAL or all(
            images.find(layout_of(self._with_halo(tile), dtype, scope).form)
            for dtype in self._dtypes
        )


def _room(manager: MemoryManager) -> int:
    """The bytes that it could still allocate. Some that look taken are freed in a shortage."""
    runtime = manager.allocator().runtime
    for heap in list(runtime.heaps.values()):
        heap.settle()
    whole = manager.device.global_mem_size
    whole = whole if manager.limit is None else min(whole, manager.limit)
    room: int = whole - runtime.budget.taken
    return max(room, whole // (2 if runtime.spill else _LEAST_ROOM_SHARE))
