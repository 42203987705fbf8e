"""Noticing that a program repeats itself, from the requests that find no hole."""

from memruntime.allocators.slabset import SlabSet

NOTABLE_SHARE = 256  # less than this share of the peak is no news
SHORTEST_LAP = 64  # requests; the layers of one pass repeat faster, and the next pass may differ
REMEMBERED = 1 << 14


class LoopWatch:
    """`laps` is how often one request has missed again, since the last new size or higher peak."""

    def __init__(self) -> None:
        self.laps = self.lap_length = 0
        self.sizes: set[int] = set()
        self._misses: dict[tuple[int, int], tuple[int, int]] = {}  # to a count and its time
        self._peak = self._news = 0

    def new_size(self, size: int, now: int) -> None:
        if len(self.sizes) > REMEMBERED:
            self.sizes.clear()
        self.sizes.add(size)
        self._start_over(now)

    def missed(self, heap: SlabSet, size: int, now: int) -> bool:
        """Whether this request has missed before, with about the same bytes live."""
        grain = heap.peak_used // NOTABLE_SHARE + 1
        if heap.used + size > self._peak + grain or len(self._misses) > REMEMBERED:
            self._peak = max(heap.peak_used, heap.used + size)
            self._start_over(now)
        if heap.used + size > heap.peak_used:
            return False
        situation = size, heap.used >> grain.bit_length() - 1
        repeats, when = self._misses.get(situation, (-1, -SHORTEST_LAP))
        if now - when >= min(SHORTEST_LAP, self._news // 2):  # a young pool may be a short loop
            repeats += 1
            self._misses[situation] = repeats, now
        if repeats > self.laps:
            self.laps, self.lap_length = repeats, now - when
        return repeats > 0

    def _start_over(self, now: int) -> None:
        self._news = now
        self.laps = 0
        self._misses.clear()
