"""A limit on the bytes that several pools hold together."""

import threading
import weakref
from typing import Any

from memruntime.errors import OutOfMemoryError
from memruntime.locking import locked

Pool = Any  # the pools know their budget, so it cannot import them


class Budget:
    def __init__(self, limit: int | None = None, lock: threading.RLock | None = None) -> None:
        self.limit = limit
        self.lock = lock or threading.RLock()  # all its pools work under this one
        self._pools: list[weakref.ref[Pool]] = []

    def join(self, pool: Pool) -> None:
        def add() -> None:
            self._pools = [weakref.ref(member) for member in (*self.pools, pool)]

        locked(self.lock, add)

    @property
    def pools(self) -> list[Pool]:
        return [pool for ref in self._pools if (pool := ref()) is not None]

    @property
    def reserved(self) -> int:
        """With the bytes that linger."""
        return sum(pool.reserved for pool in self.pools)

    @property
    def taken(self) -> int:
        """By the live blocks, and those whose free is not yet settled."""
        return sum(pool.requested + pool.uncharged for pool in self.pools)

    @property
    def spare(self) -> int:
        return (self.limit or 0) - self.taken

    def allows(self, size: int) -> bool:
        """Whether `size` more bytes fit, once the driver has back all that was released."""
        return self.limit is None or sum(pool.held for pool in self.pools) + size <= self.limit

    def collect(self, wait: bool) -> bool:
        """Let the driver have back what was released. False if nothing lingered."""
        backings = [pool.backing for pool in self.pools if pool.backing.lingering]
        for backing in backings:
            backing.collect(wait)
        return bool(backings)

    def clear_for(self, size: int) -> None:
        """Return when `size` more bytes are within the limit, or raise if waiting is no use."""
        if not self.allows(size):
            raise OutOfMemoryError("the limit is reached")
        for wait in (False, True):
            if self.limit is not None and self.reserved + size > self.limit:
                self.collect(wait)
