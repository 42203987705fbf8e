"""What keeps memory alive, and in its place, under a handle that was given to other code."""

import contextlib
import sys
import weakref
from collections import deque
from typing import Any

import pyopencl as cl

from memruntime.device import driver
from memruntime.device.device import join_queues, own_reference
from memruntime.errors import ArgumentError
from memruntime.interop.exposure import Exposure
from memruntime.storage.replicas import follow_queues
from memruntime.storage.storage import Bytes

_MAP_COUNT = cl.mem_info.MAP_COUNT
# Taken before `install()` can wrap them.
_info: Any = cl.MemoryObjectHolder.get_info
_address: Any = vars(cl.MemoryObjectHolder)["int_ptr"].fget
_new_object: Any = cl.MemoryObject.from_int_ptr
still_mapped: deque[Lease] = deque()


class _Token:
    """Hung on each of the program's objects for one queue, since those take no weak reference."""


_tokens: weakref.WeakValueDictionary[int, _Token] = weakref.WeakValueDictionary()  # by address


class Lease:
    """Hung on an exported object, which is `block` from `start` on. The export lasts as long.

    `storage` is the lease's own, so that releasing the caller's does not end it.
    """

    __slots__ = (
        "__array_interface__",
        "__weakref__",
        "address",
        "block",
        "exposures",
        "first_use",
        "handle",
        "home_queue",
        "parent",
        "queues",
        "start",
        "storage",
    )

    __array_interface__: dict[str, Any]  # where it is the base of an array over shared memory

    def __init__(self, storage: Bytes, block: Any, start: int = 0) -> None:
        self.storage = storage
        self.home_queue = storage.allocator.device.public_queue
        self.start = start
        self.handle: Any = None  # ours for the same driver object
        self.address = 0  # of that object, once it can be found by it
        self.parent: Lease | None = None  # of the buffer that this was cut from
        self.exposures: list[Exposure] = []
        self.queues: dict[int, cl.CommandQueue] = {}  # others, on which it is used
        self.first_use: cl.Event | None = None  # on ours, and so behind the block's earlier users
        self.block = block
        block.pins += 1

    def wrap(self, handle: Any) -> Any:
        """A Python object of its own for the driver's object, so that its death can be seen."""
        self.handle = handle
        wrapped: Any = _new_object(_address(handle))
        wrapped.memruntime_lease = self
        return wrapped

    def register(self) -> None:
        """So that `from_int_ptr` cannot disguise the object as the caller's own."""
        self.address, exported = _address(self.handle), self.storage.allocator.runtime.exported
        exported.setdefault(self.address, {})[id(self)] = weakref.ref(self)

    def use_on(self, queue: cl.CommandQueue, for_good: bool = False) -> None:
        """From now on that queue may use the memory, so it follows what came before on ours.

        Unless it is named `for_good`, that ends once the program has dropped it and it is idle.
        """
        address = queue.int_ptr
        if address == self.storage.allocator.device.queue.int_ptr:
            return
        if "memruntime_token" not in vars(queue):
            vars(queue)["memruntime_token"] = _tokens.setdefault(address, _Token())
        if (own := self.queues.get(address)) is None:
            self._forget_dropped()
            own = self._begin_on(queue)
        vars(own).pop("memruntime_end", None)
        if for_good:
            vars(own)["memruntime_token"] = vars(queue)["memruntime_token"]

    def _forget_dropped(self) -> None:
        for address, own in list(self.queues.items()):
            if address in _tokens:
                continue
            if (end := vars(own).get("memruntime_end")) is None:
                end = vars(own)["memruntime_end"] = driver.marker(own)
                own.flush()
            if end.command_execution_status <= 0:
                self.queues.pop(address, None)

    def _begin_on(self, queue: cl.CommandQueue) -> cl.CommandQueue:
        device = self.storage.allocator.device
        if queue.context != device.context:
            raise ArgumentError("this memory is of another context; use a queue on manager.context")
        lent = weakref.ref(self.parent or self), self.block, self.queues
        self.storage.allocator.runtime.on_other_queues.setdefault(id(self.queues), lent)
        self.queues[queue.int_ptr] = own = own_reference(queue)
        if self.storage.replicas is not None:
            join_queues(own, device.queue)
            self.storage.replicas.share_with(self.queues, id(self.queues))
        elif self.first_use is None:
            join_queues(own, device.queue)
        elif self.first_use.command_execution_status > 0:
            device.queue.flush()
            driver.barrier(own, [self.first_use])
        return own

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        try:
            block, storage = self.block, self.storage
        except AttributeError:  # interrupted in __init__
            return
        if is_finalizing():
            return
        if self.address and (known := storage.allocator.runtime.exported.get(self.address)):
            known.pop(id(self), None)
            if not known:
                storage.allocator.runtime.exported.pop(self.address, None)
        # An array from `map_to_host` holds the driver's object, but not the one that has the lease.
        if self.handle is not None and _info(self.handle, _MAP_COUNT):
            heir = Lease(storage, block, self.start)
            heir.handle, heir.exposures, heir.queues = self.handle, self.exposures, self.queues
            still_mapped.append(heir)
        else:
            if self.queues:
                follow_queues(storage.allocator.device, self.queues)
                if self.parent is None:
                    storage.allocator.runtime.on_other_queues.pop(id(self.queues), None)
                    if storage.replicas is not None:
                        storage.replicas.sharers.pop(id(self.queues), None)
            for exposure in self.exposures:
                exposure.end(storage.replicas)  # type: ignore[arg-type]
        block.slab.after, storage.allocator.runtime.drained = None, False
        block.pins -= 1


def release_unmapped() -> None:
    """Each lease that is dropped looks again whether its memory is mapped."""
    for _ in range(len(still_mapped)):
        with contextlib.suppress(IndexError):  # another thread took it
            still_mapped.popleft()
