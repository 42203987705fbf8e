"""Copies that do not wait.

The driver moves a contiguous array by itself. Any other, or one that is worth page-locking, is
copied through a temporary array in the background.

On the device, the commands go on the manager's queue, in order with all others. A discrete GPU has
a faster way: a queue for each direction, which waits only for the last use of the memory. That
memory must be a driver buffer to itself, so it is the whole Storage or else a staging buffer.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl

from memruntime.allocators.blocks import WHOLE, Request
from memruntime.device import driver
from memruntime.device.pinning import pin_pages
from memruntime.device.slabs import HostSlab
from memruntime.errors import OutOfMemoryError
from memruntime.host import arrays, in_flight
from memruntime.host.arrays import as_source, as_target, span_of
from memruntime.host.background import Background
from memruntime.host.copies import pieces
from memruntime.host.workers import usable_threads
from memruntime.layout.dtypes import BYTE, Array, as_bytes
from memruntime.layout.layout import layout_of
from memruntime.locking import locked
from memruntime.storage.commands import DOWNLOADS, OR_HOST, READ, REPLACE, UPLOADS, Action
from memruntime.storage.hostpool import Pinned
from memruntime.storage.replicas import Replicas
from memruntime.storage.runtime import Runtime
from memruntime.storage.shortage import host_array
from memruntime.storage.storage import Bytes, View
from memruntime.transfer import copying, link
from memruntime.transfer.actions import copy_blocks
from memruntime.transfer.handle import Landing, Stage, Transfer
from memruntime.transfer.rearranging import in_memory_order
from memruntime.transfer.staging import wait

_MOST_STAGED = 8  # times the most scratch, for all the copies in flight
_BACKLOG = 4  # transfers in flight, from which the caller is clearly ahead of the device
_MOST_IN_FLIGHT = 64  # beyond these, nothing more is staged


def copy_async(dst: Any, src: Any, *, flat: bool = False) -> Transfer:
    """Start `copy(dst, src)`. Leave the host arrays alone until the result is `done`."""
    if isinstance(dst, View) and isinstance(src, View):
        return Transfer(dst, *_between_tensors(dst, src, flat))
    if isinstance(dst, View):
        array = as_source(src, dst.layout.dtype, wait=False)
        copying.check(dst.layout, array, flat)
        return Transfer(dst, *start(dst, array, inward=True))
    array = as_target(dst, wait=False)
    if isinstance(src, View):
        copying.check(array, src.layout, flat)
        return Transfer(dst, *start(src, array, inward=False))
    source = as_source(src, array.dtype, wait=False)
    copying.check(array, source, flat)
    return Transfer(dst, *_between_arrays(array, source))


def start(view: View, array: Array, inward: bool, overlap: bool | None = None) -> list[Stage]:
    """An upload or a download of checked operands. Only one that overlaps takes a staging buffer."""
    runtime: Runtime = view.storage.allocator.runtime
    view.storage.check_usable()
    if runtime.recorders and (recorder := runtime.recorder()):
        recorder.refuse("copy_async with a host array")
    replicas = view.storage.replicas
    runtime.settle_transfers(wait=False)
    spilled = not inward and replicas and replicas.is_spilled
    at_once = spilled and not in_flight.conflicts(in_flight.Use(None, array, True))
    if at_once or not array.size or (replicas and replicas.may_hold(array)):
        copying.copy(*((view, array) if inward else (array, view)), flat=True)
        return []
    if spilled and (source := runtime.submit(_FIND, (view,), (READ | OR_HOST,))) is not None:
        return _between_arrays(array, source, runtime)
    if pair := copying.matched(view, array):
        array, layout = in_memory_order(pair[1], pair[0].layout)
        view = View(view.storage, layout)
    crossing = _Crossing(runtime, view, array, inward)
    try:
        crossing.begin(_overlap_pays(runtime, array.nbytes) if overlap is None else overlap)
    except BaseException:  # what was enqueued must not touch the array after this
        crossing.stage.settle(wait=True)
        raise
    return [crossing.stage]


def _overlap_pays(runtime: Runtime, nbytes: int) -> bool:
    """Ordering another queue takes the host longer than a small transfer takes the link."""
    return 2 * nbytes >= runtime.device.paths.large_bytes or len(runtime.transfers) >= _BACKLOG


@contextlib.contextmanager
def pinned(runtime: Runtime, data: Any) -> Iterator[Any]:
    runtime.device.check_open()
    array = as_source(arrays.as_own_memory(data), wait=False)
    device, span = runtime.device, None
    try:
        if device.paths.pinned_staging and array.size and not runtime.host.is_pinned(array):
            pages = span_of(array)
            lock = driver.translated(pin_pages)(device.new_queue(), device.paths, pages)
            span = Pinned(pages.ctypes.data, pages.ctypes.data + pages.nbytes, lock)
            locked(runtime.lock, runtime.host.pinned.add, span)
        yield data
    finally:
        if span is not None:
            in_flight.wait_for_addresses(span.start, span.stop, write=True)
            locked(runtime.lock, runtime.host.pinned.discard, span)


class _Crossing:
    """Sets up one `Stage`. `dense` is what the driver sees of the array: itself, or a temporary."""

    def __init__(self, runtime: Runtime, view: View, array: Array, inward: bool) -> None:
        self.runtime, self.view, self.array, self.inward = runtime, view, array, inward
        self.stage = Stage(runtime, inward)
        self.use = in_flight.Use(self.stage, array, not inward)
        self.conflicts = in_flight.conflicts(self.use)
        earlier: list[Any] = [use.user for use in self.conflicts if not use.user.has_left_array]
        # The driver can wait for its own commands, but not for a thread or another context.
        direct = all(each.background is None and each.runtime is runtime for each in earlier)
        direct = direct and array.flags.c_contiguous and array.dtype == view.layout.dtype
        direct = direct and not (inward and earlier and self._is_read_early(array))
        self.staged = not direct or (link.wants_pinning(runtime, array) and self._may_stage())
        self.dense, self.gates = array, [event for each in earlier for event in each.events[-1:]]
        self.keys: list[Any] = [(...,)]
        self.threads = 1
        relay = earlier[0].relay if inward and len(earlier) == 1 else None
        if relay and earlier[0].runtime is runtime and self._may_relay(*relay):
            self.staged, self.dense = False, relay[1]  # so no kernel waits for the host's copy
        elif self.staged:
            paths = runtime.device.paths  # a download's may be relayed, if it is pinned
            pooled = array.nbytes >= paths.pooled_bytes or (paths.pinned_staging and not inward)
            self.dense, self.gates = host_array(runtime, array.shape, view.layout.dtype, pooled), []
            self.stage.earlier, self.stage.staged_bytes = earlier, array.nbytes
            self.threads = _threads_for(array.nbytes // paths.chunk_bytes)
            chunk = min(paths.chunk_bytes, -(-array.nbytes // self.threads))
            self.keys = pieces(array.shape, array.itemsize, chunk)
            self.stage.relay = None if inward else (array, self.dense)

    def _is_read_early(self, array: Array) -> bool:
        runtime = self.runtime
        return runtime.device.paths.early_reads and not runtime.host.is_surely_pinned(array)

    def _may_relay(self, downloaded: Array, staged: Array) -> bool:
        same = downloaded.__array_interface__ == self.array.__array_interface__
        return same and not self._is_read_early(staged)

    def begin(self, overlap: bool) -> None:
        runtime, stage, paths = self.runtime, self.stage, self.runtime.device.paths
        aside = overlap and paths.side_queues and self.array.nbytes >= paths.pooled_bytes
        if aside or (self.inward and self.staged):
            runtime.using(self.view, self.inward, lambda replicas: self._watched(replicas, aside))
        else:
            self._in_order(self.view)
        runtime.device.queue.flush()
        stage.uses.append(self.use)
        in_flight.begin(self.use, self.conflicts)
        runtime.transfers.append(stage)

    def _watched(self, replicas: Replicas, aside: bool) -> None:
        """The ways that leave something to do before the next use of the bytes."""
        runtime, layout, heap = self.runtime, self.view.layout, self.view.storage.allocator
        view = View(Bytes(heap, replicas.nbytes, None, replicas), layout)  # outlives a release
        # Commands that we do not see, on an export, must find it on the manager's queue.
        exported = replicas.queues or replicas.watchers.overlapping(layout.start, layout.stop)
        whole = layout.contiguous and layout.nbytes == replicas.nbytes
        aside = aside and not exported
        whole = whole and not (replicas.images or replicas.first)
        if aside and whole and heap.detach(replicas.need_buffer()):
            Landing(self.stage, replicas, 0, replicas.nbytes, self._aside(replicas))
            return
        staging = self._staging_buffer() if aside else None
        if staging is not None and not self.inward:
            runtime.at_rest(copying.copy, staging, view)
            self._aside(staging.storage.replicas)
        elif staging is not None:
            join = self._aside(staging.storage.replicas)
            land = partial(_unstage, self.stage, join, view, staging)
            Landing(self.stage, replicas, layout.start, layout.stop, land)
        elif self.inward and self.staged:
            self._copy_in_background()
            land = partial(self._in_order, view)
            landing = Landing(self.stage, replicas, layout.start, layout.stop, land)
            if exported:
                landing.before(replicas, layout)
        else:
            runtime.at_rest(self._in_order, view)

    def _in_order(self, view: View) -> None:
        if self.stage.error is None:
            action, intent = (_SEND, REPLACE) if self.inward else (_RECEIVE, READ)
            detail = copying.reshaped(self.dense, view.layout.shape), self.gates, self.stage.events
            self.runtime.submit(action, (view,), (intent,), detail)
        if self.staged and not self.inward:
            self._copy_in_background(self.stage.events[-1:] * len(self.keys))

    def _aside(self, replicas: Replicas) -> Callable[[], None]:
        """All of the Storage, on this direction's queue. The result joins that to the manager's."""
        device, inward, nbytes = self.runtime.device, self.inward, replicas.nbytes
        block: Any = replicas.ready(layout_of(nbytes, BYTE), REPLACE if inward else READ)
        if inward:
            replicas.claim(block, 0, nbytes)
        slab, queue, turn = block.slab, device.side_queues[inward], threading.RLock()
        after = [driver.marker(device.queue)] if slab.after is None else slab.after
        after, buffer, events = [*after, *self.gates], slab.buffer, self.stage.events
        device.queue.flush()
        replicas.overlaps, slab.after = True, None
        self.stage.kept.append(replicas)
        self.runtime.traffic.uploaded_bytes += nbytes * inward
        self.runtime.traffic.downloaded_bytes += nbytes * (not inward)
        enqueue, dense = driver.write_buffer if inward else driver.read_buffer, self.dense

        def move(part: Array) -> None:
            at = 0 if part.size == dense.size else part.ctypes.data - dense.ctypes.data
            events.append(enqueue(queue, buffer, as_bytes(part), at, after, False))
            queue.flush()

        def join() -> None:
            if events and events[-1].command_execution_status > 0:
                driver.barrier(device.queue, events[-1:])
            elif events:
                slab.after = []

        if self.staged and inward:
            self._copy_in_background(send=partial(locked, turn, move))
            return join
        for key in self.keys:
            move(self.dense[key])
        if self.staged:
            self._copy_in_background(list(events))
        return join

    def _copy_in_background(self, arrivals: Sequence[cl.Event] = (), send: Any = None) -> None:
        """A download waits for each part's arrival. An upload can `send` each part at once."""
        stage, array, dense, keys = self.stage, self.array, self.dense, self.keys

        def step(index: int) -> None:
            own, staged = array[keys[index]], dense[keys[index]]
            if arrivals:
                arrivals[index].wait()
                arrays.assign(own, staged)
                return
            arrays.assign(staged, own)
            if send is not None:
                send(staged)

        def wait_until_ready() -> None:
            stage.wait_for_earlier()
            wait(list(arrivals[:1]))

        ready = wait_until_ready if arrivals or stage.earlier else None
        stage.background = Background(step, list(range(len(keys))), self.threads, ready)
        stage.background.start()

    def _staging_buffer(self) -> View | None:
        heap, layout = self.view.storage.allocator, self.view.layout
        if layout.nbytes > heap.room() or not self._may_stage():
            return None
        try:
            block = heap.take_inside(Request(0, layout.nbytes, placement=WHOLE))
        except OutOfMemoryError:
            return None
        storage = Bytes(heap, layout.nbytes, block)
        storage.replicated().overlaps = True
        self.stage.staged_bytes += layout.nbytes
        return View(storage, layout_of(layout.shape, layout.dtype))

    def _may_stage(self) -> bool:
        if len(self.runtime.transfers) >= _MOST_IN_FLIGHT:
            return False
        staged = sum(stage.staged_bytes for stage in self.runtime.transfers.copy())
        most: int = _MOST_STAGED * self.view.storage.allocator.most_scratch
        return staged + self.array.nbytes <= most


def _threads_for(chunks: int) -> int:
    """Each takes the GIL from the caller a few times for every part."""
    return min(usable_threads(), max(4, min(2 * chunks, 7 + chunks // 3))) if chunks else 1


def _unstage(stage: Stage, join: Callable[[], None], view: View, staging: View) -> None:
    join()
    if stage.error is None:
        copying.copy(view, staging)
    if stage.kept:  # the manager's queue now orders its reuse
        stage.kept, stage.staged_bytes = [], stage.staged_bytes - staging.layout.nbytes


def _without_waiting(blocks: list[Any], views: Sequence[View], detail: Any, inward: bool) -> None:
    (array, gates, events), block, layout = detail, blocks[0], views[0].layout
    heap = views[0].storage.allocator
    if block.slab.image is None and layout.contiguous:
        events += link.start(heap.device, block, layout.offset, array, inward, gates)
        return
    with heap.some_scratch(layout.nbytes, array.itemsize) as scratch:
        for key in pieces(array.shape, array.itemsize, scratch.length):
            part = layout[key]
            if inward:
                events += link.start(heap.device, scratch, 0, array[key], inward, gates)
                copy_blocks(heap, block, part, scratch, part.dense())
            else:
                copy_blocks(heap, scratch, part.dense(), block, part)
                events += link.start(heap.device, scratch, 0, array[key], inward, gates)


def _spilled_elements(blocks: list[Any], views: Sequence[View], detail: None) -> Array | None:
    slab, layout = blocks[0].slab, views[0].layout
    if type(slab) is not HostSlab:
        return None
    return np.ndarray(layout.shape, layout.dtype, slab.host, layout.offset, layout.strides)


_FIND = Action("find on the host", _spilled_elements)
_SEND = Action("start upload", partial(_without_waiting, inward=True), UPLOADS)
_RECEIVE = Action("start download", partial(_without_waiting, inward=False), DOWNLOADS)


def _between_tensors(target: View, source: View, flat: bool) -> list[Stage]:
    runtime: Runtime = target.storage.allocator.runtime
    if runtime.device.context != source.storage.allocator.device.context:
        copying.check(target.layout, source.layout, flat)
        target.storage.check_usable()
        between = host_array(runtime, source.layout.shape, source.layout.dtype, False)
        return start(source, between, inward=False) + start(target, between, inward=True)
    copying.copy(target, source, flat=flat)
    return [] if runtime.recorders and runtime.recorder() else [marked(runtime)]


def marked(runtime: Runtime) -> Stage:
    """Is over when all that is on the manager's queue now has run."""
    stage, queue = Stage(runtime, inward=True), runtime.device.queue
    stage.events.append(runtime.perform(lambda: driver.marker(queue)))
    queue.flush()
    return stage


def _between_arrays(target: Array, source: Array, runtime: Runtime | None = None) -> list[Stage]:
    """Done at once, unless that would mean waiting for a queue."""
    uses = [in_flight.Use(None, target, True), in_flight.Use(None, source, False)]
    conflicts = list(map(in_flight.conflicts, uses))
    earlier: list[Any] = [use.user for use in conflicts[0] + conflicts[1]]
    if not earlier:
        copying.copy_arrays(target, source)
        return []
    stage = Stage(runtime or earlier[0].runtime, inward=False)
    stage.earlier = earlier
    step = partial(copying.copy_arrays, target)
    stage.background = background = Background(step, [source], 1, stage.wait_for_earlier)
    stage.uses = uses
    for use, after in zip(uses, conflicts, strict=True):
        use.user = stage
        in_flight.begin(use, after)
    stage.runtime.transfers.append(stage)
    background.start()  # another thread may have settled the stage already
    return [stage]
