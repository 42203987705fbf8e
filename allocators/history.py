"""A record of every allocation of a pool, for traces and reports."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from memruntime.allocators.blocks import Block, Key, Source
from memruntime.allocators.pool import Pool


@dataclass(slots=True)
class Lifetime:
    """One block. Time counts allocations and frees; `upper` is None while it is live."""

    lower: int
    upper: int | None
    charged: int
    length: int
    slab: int  # its address
    offset: int
    image: bool
    site: str
    reserved: int  # by the pool, just after the allocation


class Recorder:
    """Wraps a pool. `site()` names the line that is allocating."""

    def __init__(self, source: Source, pool: Pool, site: Callable[[], str]) -> None:
        self.lifetimes: list[Lifetime] = []
        self.live: dict[Block, Lifetime] = {}
        self._source = source
        self._pool = pool
        self._site = site
        self._clock = itertools.count()

    def take(self, key: Key) -> Block:
        block = self._source.take(key)
        self.live[block] = lifetime = Lifetime(
            lower=next(self._clock),
            upper=None,
            charged=block.charged,
            length=block.length,
            slab=block.slab.address,
            offset=block.offset,
            image=block.slab.image is not None,
            site=self._site(),
            reserved=self._pool.reserved,
        )
        self.lifetimes.append(lifetime)
        return block

    def give(self, block: Block) -> None:
        self.live.pop(block).upper = next(self._clock)
        self._source.give(block)

    def settle(self) -> None:
        self._source.settle()
