"""The memory that all recordings of one function share, as only one replays at a time."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import Any

from memruntime.capture.planning import Need
from memruntime.storage.heap import Heap


class Arena:
    """Its Storage objects stay the same when their memory changes, so that views of them last."""

    def __init__(self, heap: Heap, name: str) -> None:
        self.lock = threading.RLock()  # taken before the manager's
        self.provided: object = None  # the needs that were met last
        self._heap = heap
        self._name = name
        self._storages: dict[Hashable, Any] = {}
        self._held: dict[Hashable, Need] = {}

    @property
    def buffer_bytes(self) -> int:
        return sum(
            need.nbytes
            for need in self._held.values()
            if getattr(need.request, "image", None) is None
        )

    @property
    def nbytes(self) -> int:
        return sum(need.nbytes for need in self._held.values())

    def storage(self, key: Hashable) -> Any:
        if key not in self._storages:
            self._storages[key] = self._heap.storage_class(self._heap, 0, None)
        return self._storages[key]

    def provide(self, needs: dict[Hashable, Need]) -> None:
        """What can serve any recording stays and grows. The rest goes back to the pool."""
        self.provided = None
        for key, held in list(self._held.items()):
            need = needs.get(key)
            serves = held.at_least and (need is None or need.nbytes <= held.nbytes)
            if not (serves or need == held) or self._storages[key].released:
                del self._held[key]
                self._storages[key].release()
        for key, need in needs.items():
            if key not in self._held:
                new, storage = self._heap.storage(need.request, need.nbytes), self.storage(key)
                new.rename(self._name)
                storage.release()
                storage.nbytes, storage.replicas = need.nbytes, new.replicas
                storage.block, new.block = new.block, None
                self._held[key] = need
        self.provided = needs

    def release(self) -> None:
        self.provided, self._held = None, {}
        for storage in self._storages.values():
            storage.release()
