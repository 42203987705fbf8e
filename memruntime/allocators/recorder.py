"""Entering what a pool does in a ledger."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from memruntime.allocators.blocks import SLAB_SPACING, Block, Key, Source
from memruntime.allocators.ledger import RECENT, Ledger, TransferLog
from memruntime.allocators.pool import Pool
from memruntime.allocators.stacks import Site, current_site
from memruntime.locking import locked

OWN_USE = "mirrors and scratch"


class Book(NamedTuple):
    """A ledger that a pool shares with others."""

    ledger: Ledger
    first_slab: int
    reserved: Callable[[int], int]  # by all of them, given this pool's


class Recorder:
    """Wraps a pool. `site(kind)` names the line that is allocating."""

    def __init__(
        self,
        source: Source,
        pool: Pool,
        transfers: TransferLog | None = None,
        site: Callable[[str], Site] = current_site,
        recent: int | None = RECENT,
    ) -> None:
        self.ledger = Ledger(recent)
        self.shared: list[Book] = []  # at most one
        self.transfers = transfers
        self._source = source
        self._pool = pool
        self._site = site
        self._kind = f"{pool.kind} allocator"
        # Not a method: the pool must not keep its recorder, and thus itself, alive.
        pool.on_move = partial(_log_move, self.ledger, self.shared, transfers)

    def take(self, key: Key) -> Block:
        block = self._source.take(key)
        site = self._site(self._kind if block.charged or not block.size else OWN_USE)
        locked(self._pool.lock, self._log_birth, block, site)  # so that it misses no move
        return block

    def _log_birth(self, block: Block, site: Site) -> None:
        slab, held, charged, size = block.slab, self._pool.reserved, block.charged, block.size
        at, number, image = block.offset, slab.address // SLAB_SPACING, slab.image is not None
        self.ledger.born(block, site, charged, size, at, number, slab.size, image, held)
        for ledger, first, total in self.shared:
            ledger.born(
                block, site, charged, size, at, first + number, slab.size, image, total(held)
            )

    def give(self, block: Block) -> None:
        times, also = self.ledger.dying(block, block.name), None
        if self.shared:
            ledger, _, total = self.shared[0]
            also = ledger.dying(block, block.name)
        self._source.give(block)
        self.ledger.died(times, held := self._pool.reserved)
        if also:
            ledger.died(also, total(held))

    def settle(self) -> None:
        self._source.settle()


def _log_move(
    own: Ledger, shared: list[Book], transfers: TransferLog | None, block: Block, held: int
) -> None:
    slab = block.slab
    for ledger, first, reserved in (Book(own, 0, int), *shared):
        number = first + slab.address // SLAB_SPACING
        ledger.moved(block, block.offset, number, slab.size, reserved(held))
    if transfers is not None:
        transfers.add(current_site("hidden move within the pool"), block.length)
