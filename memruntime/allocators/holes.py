"""Free address ranges, merged with their neighbours and found by best fit."""

from __future__ import annotations

from bisect import bisect_left, insort


class Holes:
    """Only the distinct sizes are kept sorted, so the cost does not grow with the number of holes."""

    def __init__(self) -> None:
        self.size_at: dict[int, int] = {}
        self._start_before: dict[int, int] = {}
        self._starts_by_size: dict[int, dict[int, None]] = {}
        self._sizes: list[int] = []

    def best_fit(self, size: int) -> int | None:
        """The start of the smallest hole that holds `size` bytes."""
        index = bisect_left(self._sizes, size)
        if index == len(self._sizes):
            return None
        return next(reversed(self._starts_by_size[self._sizes[index]]))

    def carve(self, start: int, size: int) -> None:
        """Use the first `size` bytes of the hole at `start`."""
        rest = self.remove(start) - size
        if rest > 0:
            self._insert(start + size, rest)

    def add(self, start: int, size: int) -> int:
        """Free a range, and return the size of the hole that it ends up in."""
        if start + size in self.size_at:
            size += self.remove(start + size)
        if start in self._start_before:
            start = self._start_before[start]
            size += self.remove(start)
        self._insert(start, size)
        return size

    def remove(self, start: int) -> int:
        size = self.size_at.pop(start)
        del self._start_before[start + size]
        starts = self._starts_by_size[size]
        if len(starts) == 1:
            del self._starts_by_size[size]
            del self._sizes[bisect_left(self._sizes, size)]
        elif next(reversed(starts)) == start:
            starts.popitem()  # unlike `del`, this leaves no gap for `reversed` to skip
        else:
            del starts[start]
        return size

    def _insert(self, start: int, size: int) -> None:
        self.size_at[start] = size
        self._start_before[start + size] = start
        if size in self._starts_by_size:
            self._starts_by_size[size][start] = None
        else:
            self._starts_by_size[size] = {start: None}
            insort(self._sizes, size)
