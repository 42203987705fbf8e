"""What a manager's allocators and tensors share, and the one place that submits commands.

It refers to them only weakly. With no cycles, dropping the last tensor returns the memory at once.
"""

import atexit
import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import pyopencl as cl

from memruntime.allocators.blocks import Block
from memruntime.allocators.budget import Budget
from memruntime.device import driver
from memruntime.device.device import Device
from memruntime.host import forking
from memruntime.host.limits import return_freed_memory
from memruntime.layout.layout import Layout
from memruntime.layout.overlap import share_bytes
from memruntime.locking import locked
from memruntime.storage.commands import DOWNLOADS, UPLOADS, WRITES, Action, Command
from memruntime.storage.hostpool import HostPool
from memruntime.storage.replicas import Replicas
from memruntime.storage.spill import Spill
from memruntime.storage.storage import View
from memruntime.storage.traffic import Traffic

_CLOSED = "the manager is closed; download results before close(), or make a new MemoryManager"


class Recorder(Protocol):
    """Takes one thread's commands and allocations in place of the device."""

    def add(self, command: Command) -> Any: ...

    def storage(self, allocator: Any, nbytes: int, texture: Layout | None) -> Any: ...

    def may_overlap(self, first: View, second: View) -> bool: ...

    def refuse(self, what: str) -> None: ...


class Services(Protocol):
    """What is needed here from the layers above. The manager wires it in."""

    manager: Callable[[Runtime], Any]
    sync: Callable[[Any, Any, Any, int, int], None]
    restore_tensor: Callable[..., Any]


class InFlight(Protocol):
    staged_bytes: int
    failure: BaseException | None  # until someone has been told of it

    def settle(self, wait: bool) -> bool:
        """Whether it is over, and has let go of its memory."""


class Runtime:
    def __init__(
        self,
        device: Device,
        services: Services,
        limit: int | None,
        spill: int | None,
        debug: bool,
        record: bool,
    ) -> None:
        self.device = device
        self.services = services
        self.debug = debug
        self.record = record
        # For every command and for the pools alike: a finaliser could take two locks in either order.
        self.lock = threading.RLock()
        self.budget = Budget(limit, self.lock)
        self.host = HostPool(device, self.lock)
        self.spill: Spill | None = None
        if spill is not None:
            self.spill = Spill(HostPool(device, self.lock, spill), device.memory.releases)
        self.traffic = Traffic()
        self.transfer_log: Any = None
        if record:
            from memruntime.storage.recorded_traffic import recorded_traffic

            self.traffic, self.transfer_log = recorded_traffic()
        self.heaps: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self.mirrored: weakref.WeakSet[Replicas] = weakref.WeakSet()  # may hold unviewed images
        self.yielders: weakref.WeakSet[Any] = weakref.WeakSet()  # `give_way` in a shortage
        self.adopted: weakref.WeakValueDictionary[int, Replicas] = weakref.WeakValueDictionary()
        self.exported: dict[int, dict[int, weakref.ref[Any]]] = {}  # leases, by address and `id`
        # A weak reference to each lease, its block and its queues, in case its end is interrupted.
        self.on_other_queues: dict[int, tuple[Callable[[], object], Block, Any]] = {}
        # Those of open handles, by the `id` of their copies' replicas. An interrupt may leave one.
        self.stand_ins: dict[int, weakref.ref[Any]] = {}
        self.recorders: dict[int, Recorder] = {}  # by thread
        self.watches_allocations = spill is not None  # or there is a recorder
        self.transfers: deque[InFlight] = deque()
        self.failed: deque[InFlight] = deque()
        self.depth = 0  # of commands under way. Inside one, blocks move only at its own request
        self.in_use: list[Any] = []  # their replicas and blocks, which must stay on the device
        self.drained = False  # the queue was finished, and nothing was submitted since
        self.stranded = False  # a move may have left blocks on the host
        self.programs: Any = None  # the manager's cache of them
        self.manager: Callable[[], Any] = lambda: None  # a weak reference
        forking.watchers.add(self)

    def submit(
        self, action: Action, views: Sequence[View], intents: Sequence[int], detail: Any = None
    ) -> Any:
        """Lock, bring the operands up to date, run the action, and count. No view is empty."""
        if self.recorders and (recorder := self.recorder()):
            return recorder.add(Command(action, views, intents, detail))
        lock, depth = self.lock, None
        try:  # as `locked` does
            lock.acquire()
            depth = self.depth
            self.depth, self.drained = depth + 1, False
            if self.device.refusal or self.stranded:
                self.check_ready()
            blocks = []
            for view in views:
                block = view.storage.block
                if block is None:
                    result = self._run_replicated(action, views, intents, detail)
                    break
                blocks.append(block)
            else:  # the fast path: each operand has one replica, which is therefore current
                result = action.run(blocks, views, detail)
            if not action.moves:
                return result
            if action.moves == UPLOADS:
                self.traffic.uploaded_bytes += views[0].layout.nbytes
            elif action.moves == DOWNLOADS:
                self.traffic.downloaded_bytes += views[0].layout.nbytes
            else:
                self.traffic.copied_bytes += views[0].layout.nbytes
            return result
        except cl.Error as error:
            raise driver.translate(error) from error
        finally:
            try:
                if depth is not None:
                    self.depth = depth
                lock.release()
            except RuntimeError:
                pass

    def perform[T](self, work: Callable[[], T]) -> T:
        """`work()` as a command with no operands: for changes to the books, which no one records."""
        if self.recorders and (recorder := self.recorder()):
            recorder.refuse("using a tensor's memory outside the library, or waiting for it")
        result: T = self.submit(_PERFORM, (), (), work)
        return result

    def unrecorded[T](self, work: Callable[[], T]) -> T:
        """As `perform`, for the library's own needs while a function is being recorded."""
        thread = threading.get_ident()
        recorder = self.recorders.get(thread)
        try:
            self.recorders.pop(thread, None)
            return self.perform(work)
        finally:
            if recorder is not None:
                self.recorders[thread] = recorder

    def using[T](self, view: View, write: bool, work: Callable[[Replicas], T]) -> T:
        """`work(replicas)` as a command on the view, for one that has to see them."""

        def use() -> T:
            replicas, count, opened = view.storage.replicated(), len(self.in_use), []
            try:
                self.in_use.append(replicas)
                replicas.open(view.layout, write)
                opened.append((replicas, view.layout, int(write)))
                if self.spill is not None and not replicas.foreign:
                    self.spill.touch(replicas)
                return work(replicas)
            finally:
                try:
                    _close(opened)
                finally:
                    del self.in_use[count:]

        return self.perform(use)

    def at_rest[T](self, work: Callable[..., T], *arguments: Any) -> T:
        """For a command that holds no handle just now, so that blocks may move during `work`."""
        depth = self.depth
        try:
            self.depth = depth - 1
            return work(*arguments)
        finally:
            self.depth = depth

    def recorder(self) -> Recorder | None:
        return self.recorders.get(threading.get_ident())

    def set_recorder(self, thread: int, recorder: Recorder | None) -> None:
        if recorder is None:
            self.recorders.pop(thread, None)
        else:
            self.recorders[thread] = recorder
        self.watches_allocations = bool(self.recorders) or self.spill is not None

    def may_overlap(self, first: View, second: View) -> bool:
        if first.storage.same_memory(second.storage):
            return share_bytes(first.layout, second.layout)
        recorder = self.recorder() if self.recorders else None
        return recorder is not None and recorder.may_overlap(first, second)

    def _run_replicated(
        self, action: Action, views: Sequence[View], intents: Sequence[int], detail: Any
    ) -> Any:
        in_use, count = self.in_use, len(self.in_use)
        opened: list[tuple[Replicas, Layout, int]] = []
        try:
            return self._open_and_run(action, views, intents, detail, opened)
        finally:
            try:
                _close(opened)
            finally:
                del in_use[count:]

    def _open_and_run(
        self,
        action: Action,
        views: Sequence[View],
        intents: Sequence[int],
        detail: Any,
        opened: list[tuple[Replicas, Layout, int]],
    ) -> Any:
        in_use, uses = self.in_use, []
        for view, intent in zip(views, intents, strict=True):
            storage = view.storage
            replicas = None if storage.block is not None else storage.replicated()
            uses.append((replicas, view, intent))
            if replicas is not None:
                in_use.append(replicas)
                replicas.open(view.layout, intent & WRITES)
                opened.append((replicas, view.layout, intent & WRITES))
                if self.spill is not None:
                    self.spill.touch(replicas)
        blocks: list[Block] = []
        writes: list[tuple[Replicas, Block, Layout]] = []
        for replicas, view, intent in uses:
            if replicas is None:
                blocks.append(view.storage.block or _ready_now(view, intent))
                continue
            blocks.append(block := replicas.ready(view.layout, intent))
            in_use.append(block)
            if intent & WRITES:  # images last: a strided view's span may enclose one
                writes.insert(len(writes) * block.slab.is_image, (replicas, block, view.layout))
        writes = [write for write in writes if write[0].begin_write(write[1], write[2])]
        result = action.run(blocks, views, detail)
        for replicas, block, layout in writes:
            replicas.end_write(block, layout)
        return result

    def check_ready(self) -> None:
        """Inside a command: bring back the blocks that a failed move left on the host."""
        self.device.check_open()
        for heap in list(self.heaps.values()):
            self.at_rest(heap.pool.restore)
        self.stranded = False

    def drain(self) -> None:
        """Wait for the queue, inside a command."""
        self.device.queue.finish()
        if self.device.memory.releases.held:
            self.device.memory.releases.collect()

    def settle_transfers(self, wait: bool) -> None:
        """Let go of the transfers that are over, oldest first."""
        while self.transfers:
            try:
                oldest = self.transfers[0]
                if not oldest.settle(wait):
                    return
                self.transfers.remove(oldest)
            except IndexError, ValueError:  # another thread did
                continue
            if oldest.failure is not None:
                self.failed.append(oldest)

    def finish(self) -> None:
        """Wait for all work, and raise a transfer's failure that nobody has been told of."""
        self.device.check_open()
        if self.recorders and self.recorder():
            return
        if self.transfers:
            self.settle_transfers(wait=True)
        self.wait_for_queue()
        while self.failed:
            transfer = self.failed.popleft()
            failure, transfer.failure = transfer.failure, None
            if failure is not None:
                raise failure

    @driver.translated
    def wait_for_queue(self) -> None:
        self.device.queue.finish()  # without the lock, so that other threads go on
        locked(self.lock, self._note_drained)

    def _note_drained(self) -> None:
        self.drain()
        self.drained = not self.depth and not self.in_use
        self.device.memory.sub_buffers.collect()

    def close(self) -> None:
        if self.device.refusal:
            return
        try:
            self.finish()
            self.drop_arenas()
            for heap in list(self.heaps.values()):
                heap.source.settle()
        finally:
            self.device.refusal = _CLOSED
            locked(self.lock, self.device.memory.releases.close)
            for pool in self.budget.pools:
                pool.close(_CLOSED)
            for host in self.host_pools():
                host.close()
            return_freed_memory()

    def drop_arenas(self) -> bool:
        """Whether any had memory, and could give it up."""
        holding = [arena for arena in locked(self.lock, lambda: list(self.yielders)) if arena.held]
        for arena in holding:
            arena.give_way()
        return not all(arena.held for arena in holding)

    def host_pools(self) -> list[HostPool]:
        return [self.host] if self.spill is None else [self.host, self.spill.pool]

    def before_fork(self) -> None:
        """At the child's exit, Intel's runtime would wait for ever for what was still queued."""
        with contextlib.suppress(cl.Error):
            self.settle_transfers(wait=True)
            self.device.queue.finish()

    def forked(self, child: bool) -> None:
        for host in self.host_pools():
            host.forked(child)
        if child:
            self.device.refusal = forking.REFUSAL
            self.lock = threading.RLock()  # its owner may be a thread that is gone
            forking.keep_for_ever((self, self.budget.pools))
            for pool in self.budget.pools:
                pool.freeze(forking.REFUSAL)


def _close(opened: list[tuple[Replicas, Layout, int]]) -> None:
    try:
        _close_each(opened)
    except BaseException:  # one failure must not leave an export behind
        _close_each(opened)
        raise


def _close_each(opened: list[tuple[Replicas, Layout, int]]) -> None:
    for replicas, layout, wrote in opened:
        if wrote and replicas.images and replicas.watchers.classes:
            replicas.refresh_exports(layout)
    for replicas, layout, wrote in opened:
        replicas.close(layout, wrote)


def _ready_now(view: View, intent: int) -> Block:
    """A finaliser has released this operand or given it replicas since the command began."""
    replicas: Replicas = view.storage.replicated()
    block = replicas.ready(view.layout, intent & ~WRITES)
    if intent & WRITES:
        replicas.begin_write(block, view.layout)
    return block


_PERFORM = Action("perform", lambda blocks, views, work: work())


def runtimes() -> list[Runtime]:
    return [each for each in list(forking.watchers) if isinstance(each, Runtime)]


def settle_abandoned() -> None:
    """A transfer keeps its runtime alive, and with no manager nobody would come to end it."""
    for runtime in runtimes():
        if runtime.transfers and runtime.manager() is None and not runtime.device.refusal:
            runtime.settle_transfers(wait=False)


@atexit.register
def _finish_work_in_flight() -> None:
    """A driver can crash if its library is unloaded under a running kernel."""
    for runtime in () if forking.inherited() else runtimes():
        runtime.before_fork()
        runtime.device.memory.releases.close()
