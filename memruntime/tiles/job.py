"""The host's side of one call: blocks are read ahead, handed out, and written behind.

One thread reads and one writes, however many managers there are. So a source need not be safe for
threads, and two blocks that share a chunk of `out` cannot undo each other's part of it.
"""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from memruntime.errors import DTypeError
from memruntime.layout.dtypes import DType
from memruntime.layout.strides import Shape
from memruntime.locking import locked
from memruntime.manager import MemoryManager
from memruntime.tiles.boxes import Box
from memruntime.tiles.crew import Crew, Reply
from memruntime.tiles.operands import Operand, view
from memruntime.tiles.progress import ProgressBar
from memruntime.tiles.recipe import Recipe


@dataclass
class Block:
    box: Box
    window: Box  # with the halo
    parts: list[Any]  # each source's elements in the window
    left: int  # elements whose results have not arrived
    result: Any = None  # on its way to an `out` that is not direct

    def landing(self, manager: MemoryManager, dtype: DType) -> Any:
        if self.result is None:
            self.result = manager.pinned_empty(self.box.shape, dtype)
        return self.result


class Backlog:
    """The tiles that one manager has taken and not begun. Another may draw from them too."""

    def __init__(self) -> None:
        self._tiles: Iterator[tuple[Block, Box]] = iter(())
        self._lock = threading.RLock()

    def draw(self) -> tuple[Block, Box] | None:
        return locked(self._lock, lambda: next(self._tiles, None))

    def add(self, boxes: list[tuple[Block, Box]], shape: Shape) -> None:
        """These go first, and all are cut to `shape`."""

        def add() -> None:
            # Only what is really left is wrapped, or the iterators would nest ever deeper.
            first = next(self._tiles, None)
            undone = boxes if first is None else chain(boxes, [first], self._tiles)
            self._tiles = ((block, tile) for block, box in undone for tile in box.cut(shape))

        locked(self._lock, add)


class Job:
    """It covers `region` of the sources, whose first element the function knows as `origin`."""

    def __init__(
        self,
        recipe: Recipe,
        sources: Sequence[Operand],
        region: Box,
        origin: Shape,
        out: Operand | None,
        dtype: DType | None,
        progress: ProgressBar,
    ) -> None:
        self.recipe, self.sources, self.region, self.origin = recipe, sources, region, origin
        self.out, self.dtype, self.progress = out, dtype, progress
        self.crew = Crew()
        self.backlogs: list[Backlog] = []
        self._reads_ahead = any(each.mapped or not each.direct for each in sources)
        self._writer = "read"
        self._boxes: Iterator[Box] = iter(())
        self._reads: deque[Reply] = deque()
        self._writes: deque[Reply] = deque()
        self._taking, self._giving = threading.RLock(), threading.RLock()

    def begin(self, block: Shape, reads_while_writing: bool) -> None:
        self._boxes = self.region.cut(block)
        if self._reads_ahead:
            self.crew.hire("read")
            self._read_ahead()
        if self.out and not self.out.direct:
            self._writer = "write" if reads_while_writing else "read"
            self.crew.hire(self._writer)

    def take(self) -> tuple[Block, Box] | None:
        """The next block, or at the end a tile that a slower manager has not come to."""
        self.crew.check()
        if block := locked(self._taking, self._take):
            return block, block.box
        return next(filter(None, map(Backlog.draw, self.backlogs)), None)

    def target(self, block: Block, box: Box, dtype: DType, manager: MemoryManager) -> Any:
        """Where a tile's result goes."""
        out = self.out or locked(self._giving, self._new_out, dtype)
        if dtype != out.dtype:
            raise DTypeError(
                f"the function returned {dtype}, and the result is {out.dtype}; return one dtype for "
                f"every tile and name it with dtype= or out=, or convert with mr.cast"
            )
        if out.direct:
            return view(out.data, box.within(self.region))
        return view(locked(self._giving, block.landing, manager, dtype), box.within(block.box))

    def arrived(self, block: Block, box: Box) -> None:
        locked(self._giving, self._write_behind, block, box)
        self.progress.advance(box.size)

    def end(self) -> None:
        self.crew.dismiss()
        self._reads.clear()
        self.backlogs.clear()
        self.progress.close()

    def _take(self) -> Block | None:
        if not self._reads_ahead:
            return self._read_next()
        block: Block | None = self.crew.result(self._reads.popleft()) if self._reads else None
        if block is not None:
            self._read_ahead()
        return block

    def _read_ahead(self) -> None:
        self._reads.append(self.crew.submit("read", self._read_next))

    def _read_next(self) -> Block | None:
        box, bounds = next(self._boxes, None), self.sources[0].shape
        if box is None:
            return None
        window = box.grown(self.recipe.halo, bounds)
        key = window.within(Box.whole(bounds))
        return Block(box, window, [source.read(key) for source in self.sources], box.size)

    def _write_behind(self, block: Block, box: Box) -> None:
        block.left -= box.size
        if block.left or block.result is None:
            return
        assert self.out is not None
        if self._writes:
            self.crew.result(self._writes.popleft())
        write, key = self.out.data.__setitem__, block.box.within(self.region)
        self._writes.append(self.crew.submit(self._writer, write, key, block.result))
        block.result = None

    def _new_out(self, returned: DType) -> Operand:
        if self.out is None:
            dtype = returned if self.dtype is None else self.dtype
            self.out = Operand(np.empty(self.region.shape, dtype), written=True)
        return self.out
