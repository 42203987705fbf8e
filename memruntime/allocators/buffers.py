"""Which idle whole buffers to keep. One serves any request that fills two thirds of it.

New ones are rounded up a little, so that sizes that creep upwards hit too. Before the pool grows,
idle ones are evicted, oldest first, until all of them take little more than the peak of the live
ones. Each request that an evicted buffer would have served widens that headroom, up to a ceiling,
so a loop stops reaching the driver.
"""

from bisect import bisect_left, insort
from collections import OrderedDict, deque

from memruntime.allocators.blocks import Slab

HEADROOM = 1.125
LOOP_HEADROOM = 3
GRACE_BYTES = 1 << 20
REMEMBERED_SIZES = 64


def is_snug(room: int, size: int) -> bool:
    return size <= room <= size + size // 2


def roomy(size: int) -> int:
    """At most a sixteenth more."""
    return size + -size % (1 << max(size.bit_length() - 5, 0))


class BufferShelf:
    def __init__(self) -> None:
        self.idle: OrderedDict[Slab, None] = OrderedDict()
        self._by_size: dict[int, dict[Slab, None]] = {}
        self._sizes: list[int] = []
        self._live: set[Slab] = set()
        self._evicted: deque[int] = deque(maxlen=REMEMBERED_SIZES)
        self._live_bytes = self._peak_live_bytes = self._idle_bytes = self._missed_bytes = 0

    def reuse(self, size: int) -> Slab | None:
        index = bisect_left(self._sizes, size)
        if index < len(self._sizes) and is_snug(self._sizes[index], size):
            slab = next(reversed(self._by_size[self._sizes[index]]))
            self.admit(self._unshelve(slab))
            return slab
        missed = next((room for room in self._evicted if is_snug(room, size)), 0)
        if missed:
            self._evicted.remove(missed)
            self._missed_bytes += missed
        return None

    def admit(self, slab: Slab) -> None:
        self._live.add(slab)
        self._live_bytes += slab.size
        self._peak_live_bytes = max(self._peak_live_bytes, self._live_bytes)

    def put(self, slab: Slab) -> bool:
        """Shelve a buffer. False if it was never admitted."""
        if slab not in self._live:
            return False
        self._live.remove(slab)
        self._live_bytes -= slab.size
        self._idle_bytes += slab.size
        self.idle[slab] = None
        if slab.size not in self._by_size:
            insort(self._sizes, slab.size)
        self._by_size.setdefault(slab.size, {})[slab] = None
        return True

    def make_room(self, size: int) -> list[Slab]:
        """Evict what should go before the pool grows by `size` bytes of any kind."""
        peak = max(self._peak_live_bytes, self._live_bytes + size)
        budget = min(HEADROOM * peak + self._missed_bytes, LOOP_HEADROOM * peak) + GRACE_BYTES
        victims = []
        while self.idle and self._live_bytes + self._idle_bytes + size > budget:
            victims.append(self._unshelve(next(iter(self.idle))))
            self._evicted.append(victims[-1].size)
        return victims

    def clear(self) -> list[Slab]:
        self._evicted.clear()
        self._peak_live_bytes, self._missed_bytes = self._live_bytes, 0
        return [self._unshelve(slab) for slab in list(self.idle)]

    def _unshelve(self, slab: Slab) -> Slab:
        del self.idle[slab], self._by_size[slab.size][slab]
        if not self._by_size[slab.size]:
            del self._by_size[slab.size], self._sizes[bisect_left(self._sizes, slab.size)]
        self._idle_bytes -= slab.size
        return slab
