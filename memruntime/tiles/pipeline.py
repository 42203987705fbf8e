"""One manager's side of a call: upload, function and download, tile after tile.

A discrete GPU uploads the next tile and downloads the last ones while it runs this one's kernels.
Where the device's memory is the host's, a copy uses the same cores, so they take turns.
"""

import contextlib
from collections import deque
from dataclasses import dataclass, field
from operator import add

import pyopencl as cl

from memruntime.errors import Error
from memruntime.layout.strides import Shape
from memruntime.manager import MemoryManager
from memruntime.tensor import Tensor
from memruntime.tiles.boxes import Box
from memruntime.tiles.job import Backlog, Block, Job
from memruntime.tiles.operands import view
from memruntime.tiles.sizing import Sizer
from memruntime.transfer.asynchronous import copy_async
from memruntime.transfer.copying import copy
from memruntime.transfer.handle import Transfer

_DOWNLOADS_BEHIND = 2


@dataclass
class _Tile:
    block: Block
    box: Box
    window: Box  # with the halo
    tensors: list[Tensor] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)

    def wait(self) -> None:
        while self.transfers:
            self.transfers[-1].wait()
            self.transfers.pop()


class Pipeline:
    """With no `sizer`, the tile's shape is the caller's and never changes."""

    def __init__(self, job: Job, manager: MemoryManager, tile: Shape, sizer: Sizer | None) -> None:
        self._job, self._manager, self._shape, self._sizer = job, manager, tile, sizer
        self._overlaps = manager.paths.side_queues
        self._backlog = Backlog()
        job.backlogs.append(self._backlog)
        self._uploading: deque[_Tile] = deque()
        self._downloading: deque[_Tile] = deque()

    def take_work(self) -> bool:
        work = self._job.take()
        if work is not None:
            self._backlog.add([work], self._shape)
        return work is not None

    def run(self) -> None:
        try:
            self._run_to_the_end()
        except BaseException as error:
            self._job.crew.failures.append(error)  # first, so that the others stop meanwhile
            self._abandon()

    def _run_to_the_end(self) -> None:
        while self._step():
            pass
        self._retire(0)

    def _step(self) -> bool:
        while len(self._uploading) <= self._overlaps and (tile := self._next_tile()):
            self._uploading.append(tile)
        if not self._uploading:
            return False
        self._job.crew.check()
        try:
            self._process()
        except MemoryError, cl.MemoryError:
            if not self._lower_demand():
                raise
        else:
            self._downloading.append(self._uploading.popleft())
            self._retire(_DOWNLOADS_BEHIND * self._overlaps)
        return True

    def _next_tile(self) -> _Tile | None:
        while (waiting := self._backlog.draw()) is None:
            if not self.take_work():
                return None
        block, box = waiting
        return _Tile(block, box, box.grown(self._job.recipe.halo, self._job.sources[0].shape))

    def _process(self) -> None:
        for tile in self._uploading:
            if not tile.tensors:
                self._upload(tile)
        job, tile = self._job, self._uploading[0]
        result = job.recipe.apply(
            tile.tensors, tuple(map(add, tile.window.start, job.origin, strict=True))
        )
        tile.tensors.clear()
        target = job.target(tile.block, tile.box, result.dtype, self._manager)
        self._copy(tile, target, view(result, tile.box.within(tile.window)))

    def _upload(self, tile: _Tile) -> None:
        key, scope = tile.window.within(tile.block.window), self._job.recipe.scope
        for source, part in zip(self._job.sources, tile.block.parts, strict=True):
            tile.tensors.append(self._manager.empty(tile.window.shape, source.dtype, scope))
            self._copy(tile, tile.tensors[-1], view(part, key))

    def _copy(self, tile: _Tile, target: object, source: object) -> None:
        if self._overlaps:
            tile.transfers.append(copy_async(target, source))
        else:
            copy(target, source)

    def _retire(self, kept: int) -> None:
        while len(self._downloading) > kept:
            self._downloading[0].wait()
            tile = self._downloading.popleft()
            self._job.arrived(tile.block, tile.box)

    def _lower_demand(self) -> bool:
        """After running out of memory: smaller tiles, or else one at a time. False if neither helps."""
        failed = self._uploading[0].box.shape
        smaller = self._sizer.smaller(self._manager, failed) if self._sizer else None
        if smaller is None and not self._overlaps:
            return False
        self._retire(0)
        for tile in self._uploading:
            tile.wait()
            tile.tensors.clear()  # the function may have written to them
        if smaller is None:
            self._overlaps = False
        else:
            self._shape = smaller
        self._backlog.add([(tile.block, tile.box) for tile in self._uploading], self._shape)
        self._uploading.clear()
        return True

    def _abandon(self) -> None:
        """Nothing may touch the caller's arrays after the call, or hold the manager's memory."""
        for tile in (*self._uploading, *self._downloading):
            tile.tensors.clear()
            while tile.transfers:
                with contextlib.suppress(Error):
                    tile.transfers.pop().wait()
        with contextlib.suppress(Error):
            self._manager.finish()  # for a copy whose handle an interrupt has lost
