"""The memory that all recordings of one function share, as only one replays at a time."""

import threading
from collections.abc import Hashable
from typing import Any

from memruntime.capture.planning import Need
from memruntime.errors import OutOfMemoryError
from memruntime.locking import if_free, locked
from memruntime.storage.heap import Heap


class Arena:
    """Its Storage objects stay the same when their memory changes, so that views of them last."""

    def __init__(self, heap: Heap, name: str, yields: bool = False) -> None:
        self.yields = yields  # it gives its memory up in a shortage
        self.busy = False
        self.slack = 0  # by which its own driver buffers exceed the needs
        self.lock = threading.RLock()  # taken before the manager's
        self.provided: object = None  # the needs that were met last
        self._heap = heap
        self._name = name
        self._storages: dict[Hashable, Any] = {}
        self.held: dict[Hashable, Need] = {}
        if yields:
            locked(heap.runtime.lock, heap.runtime.yielders.add, self)

    @property
    def nbytes(self) -> int:
        return sum(need.nbytes for need in self.held.values())

    def growth_for(self, needs: dict[Hashable, Need]) -> int:
        """The least that meeting them takes from the pool, which is below 0 if it could shrink."""
        if self.provided is needs:
            return 0
        wanted, held = (sum(n.request.length for n in each.values()) for each in (needs, self.held))
        return wanted - held

    def replicas(self) -> set[Any]:
        return {storage.replicas for storage in self._storages.values()}

    def storage(self, key: Hashable) -> Any:
        if key not in self._storages:
            self._storages[key] = self._heap.storage_class(self._heap, 0, None)
        return self._storages[key]

    def provide(self, needs: dict[Hashable, Need]) -> None:
        """What can serve any recording stays and grows. The rest goes back to the pool."""
        self.provided, was_busy = None, self.busy
        try:
            self.busy = True
            self._provide(dict(needs))
        except OutOfMemoryError:  # there may be room for these needs alone
            self.release()
            self._provide(needs)
        finally:
            self.busy = was_busy
        blocks = [storage.block for storage in self._storages.values() if storage.block]
        self.slack = sum(block.slab.size - block.length for block in blocks if block.has_slab)

    def _provide(self, needs: dict[Hashable, Need]) -> None:
        outgrown = False
        for key, held in list(self.held.items()):
            if key in needs:
                needs[key] = needs[key].with_room_for(held)
            serves = needs[key] == held if key in needs else held.at_least
            if not serves or self._storages[key].released:
                del self.held[key]
                self._storages[key].release()
                outgrown |= held.at_least
        if outgrown:  # or else the pool would keep every size that it has had
            self._heap.settle()
            self._heap.pool.trim(compact=False)
        for key, need in needs.items():
            if key not in self.held:
                new, storage = self._heap.storage(need.request, need.nbytes), self.storage(key)
                new.rename(self._name)
                storage.release()
                storage.nbytes, storage.replicas = need.nbytes, new.replicas
                storage.block, new.block = new.block, None
                self.held[key] = need

    def keep_only(self, keys: set[Hashable]) -> None:
        """Forget what no recording uses any more."""
        for key in self._storages.keys() - keys:
            self.held.pop(key, None)
            self._storages.pop(key).release()

    def give_way(self) -> None:
        if_free(self.lock, lambda: None if self.busy else self.release())

    def release(self) -> None:
        self.provided, self.held, self.slack = None, {}, 0
        for storage in self._storages.values():
            block = storage.block
            if block is not None and block.length:  # a bound launch would hide its loss
                locked(self._heap.runtime.lock, block.slab.recall_handles)
            storage.release()
