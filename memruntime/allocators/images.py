"""Which idle images to keep. An image cannot be split, so it only serves its own shape again.

Before the pool grows, idle images are evicted, oldest first, until images and new or empty slabs
together take at most twice the peak of the live images. Evicted shapes are remembered. One that comes
back belongs to a loop, so it evicts nothing and is spared from then on, until it has been away for
twice as long as before or images pass a much higher ceiling.
"""

from collections import OrderedDict
from collections.abc import Hashable

from memruntime.allocators.blocks import Slab

HEADROOM = 2
GRACE_BYTES = 1 << 20
LOOP_HEADROOM = 32
LOOP_GRACE_BYTES = 256 << 20
REMEMBERED_SHAPES = 1024


class ImageShelf:
    def __init__(self) -> None:
        self.idle: OrderedDict[Slab, int] = OrderedDict()  # to the time it was put here
        self._by_shape: dict[Hashable, dict[Slab, None]] = {}
        self._evicted: OrderedDict[Hashable, int] = OrderedDict()  # to the time of its last use
        self._patience: dict[Slab, int] = {}
        self._live: dict[Slab, int] = {}
        self._live_bytes = self._peak_live_bytes = self._held_bytes = 0
        self._now = 0  # counts requests

    def reuse(self, shape: Hashable, wanted: int) -> Slab | None:
        self._now += 1
        if shape not in self._by_shape:
            return None
        slab = next(reversed(self._by_shape[shape]))
        away = self._now - self._unshelve(slab)
        if slab in self._patience:
            self._patience[slab] = max(self._patience[slab], 2 * away)
        self._lend(slab, wanted)
        return slab

    def admit(self, slab: Slab, wanted: int) -> None:
        """Start to track a new image, of which `wanted` bytes are not padding."""
        self._held_bytes += slab.size
        if slab.image in self._evicted:
            self._patience[slab] = 2 * (self._now - self._evicted[slab.image])
        self._lend(slab, wanted)

    def put(self, slab: Slab) -> bool:
        """Shelve an image. False if it was never admitted."""
        if slab not in self._live:
            return False
        self._live_bytes -= self._live.pop(slab)
        self.idle[slab] = self._now
        self._by_shape.setdefault(slab.image, {})[slab] = None
        return True

    def make_room(
        self, slab_bytes: int, size: int = 0, wanted: int = 0, shape: Hashable = None
    ) -> list[Slab]:
        """Evict what should go before the pool grows, by a slab or by an image of `size` bytes.

        `slab_bytes` counts new and empty slabs. They never push out the images of a loop.
        """
        peak = max(self._peak_live_bytes, self._live_bytes + wanted)
        ceiling = LOOP_HEADROOM * peak + LOOP_GRACE_BYTES
        budget = ceiling if shape in self._evicted else HEADROOM * peak + GRACE_BYTES - slab_bytes
        excess = self._held_bytes + size - budget
        victims = []
        for slab, since in self.idle.items():
            if excess <= 0:
                break
            if self._now - since >= self._patience.get(slab, 0) or excess + budget > ceiling:
                victims.append(slab)
                excess -= slab.size
        return [self._evict(slab) for slab in victims]

    def clear(self) -> list[Slab]:
        victims = [self._evict(slab) for slab in list(self.idle)]
        self._evicted.clear()
        self._peak_live_bytes = self._live_bytes
        return victims

    def _lend(self, slab: Slab, wanted: int) -> None:
        self._live[slab] = wanted
        self._live_bytes += wanted
        self._peak_live_bytes = max(self._peak_live_bytes, self._live_bytes)

    def _unshelve(self, slab: Slab) -> int:
        del self._by_shape[slab.image][slab]
        if not self._by_shape[slab.image]:
            del self._by_shape[slab.image]
        return self.idle.pop(slab)

    def _evict(self, slab: Slab) -> Slab:
        self._evicted[slab.image] = self._unshelve(slab)
        self._evicted.move_to_end(slab.image)
        if len(self._evicted) > REMEMBERED_SHAPES:
            self._evicted.popitem(last=False)
        self._patience.pop(slab, None)
        self._held_bytes -= slab.size
        return slab
