"""A limit on the bytes that several pools hold together."""

from __future__ import annotations

import threading
import weakref
from typing import TYPE_CHECKING

from memruntime.errors import OutOfMemoryError

if TYPE_CHECKING:
    from memruntime.allocators.pool import Pool


class Budget:
    def __init__(self, limit: int | None = None, lock: threading.RLock | None = None) -> None:
        self.limit = limit
        self.lock = lock or threading.RLock()  # all its pools work under this one
        self._pools: list[weakref.ref[Pool]] = []

    def join(self, pool: Pool) -> None:
        with self.lock:
            self._pools = [weakref.ref(member) for member in (*self.pools, pool)]

    @property
    def pools(self) -> list[Pool]:
        return [pool for ref in self._pools if (pool := ref()) is not None]

    @property
    def reserved(self) -> int:
        return sum(pool.reserved for pool in self.pools)

    def allows(self, size: int) -> bool:
        return self.limit is None or self.reserved + size <= self.limit

    def check(self, size: int) -> None:
        if not self.allows(size):
            raise OutOfMemoryError("the limit is reached")
