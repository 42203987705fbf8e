"""Entering what a pool does in a ledger."""

from __future__ import annotations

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
    """A ledger, which a pool may share with others."""

    ledger: Ledger
    first_slab: int = 0
    reserved: Callable[[int], int] = int  # by all of them, given this pool's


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
        self.books = [Book(self.ledger)]
        self.transfers = transfers
        self._source = source
        self._pool = pool
        self._site = site
        self._kind = f"{pool.kind} allocator"
        # Not a method: the pool must not keep its recorder, and thus itself, alive.
        pool.on_move = partial(_log_move, self.books, transfers)

    def take(self, key: Key) -> Block:
        block = self._source.take(key)
        site = self._site(self._kind if block.charged or not block.size else OWN_USE)
        locked(self._pool.lock, self._log_birth, block, site)  # so that it misses no move
        return block

    def _log_birth(self, block: Block, site: Site) -> None:
        slab, held = block.slab, self._pool.reserved
        number, image = slab.address // SLAB_SPACING, slab.image is not None
        for ledger, first, reserved in self.books:
            place = block.offset, first + number, slab.size, image
            ledger.born(block, site, block.charged, block.size, *place, reserved(held))

    def give(self, block: Block) -> None:
        dying = []
        for book in self.books:
            dying.append((book, book.ledger.dying(block, block.name)))
        self._source.give(block)
        held = self._pool.reserved
        for (ledger, _, reserved), times in dying:
            ledger.died(times, reserved(held))

    def settle(self) -> None:
        self._source.settle()


def _log_move(books: list[Book], transfers: TransferLog | None, block: Block, held: int) -> None:
    slab = block.slab
    for ledger, first, reserved in books:
        number = first + slab.address // SLAB_SPACING
        ledger.moved(block, block.offset, number, slab.size, reserved(held))
    if transfers is not None:
        transfers.add(current_site("hidden move within the pool"), block.length)
