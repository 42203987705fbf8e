"""Which replicas have the current value of each byte of a Storage."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from operator import itemgetter

from memruntime.allocators.blocks import Block

Group = frozenset[Block]
Run = tuple[int, int, Group]  # start, stop, and who holds those bytes

_start = itemgetter(0)


class Holders:
    """Runs of bytes. Each change is one assignment, so an interrupt cannot leave half of it."""

    __slots__ = ("runs",)

    def __init__(self, nbytes: int, first: Block) -> None:
        self.runs: list[Run] = [(0, nbytes, frozenset((first,)))]

    def within(self, start: int, stop: int) -> list[Run]:
        runs = self.runs
        if len(runs) == 1:
            return [(start, stop, runs[0][2])]
        first = bisect_right(runs, start, key=_start) - 1
        found = runs[first : bisect_left(runs, stop, first, key=_start)]
        return [(max(a, start), min(b, stop), group) for a, b, group in found]

    def ranges(self, start: int, stop: int, block: Block, held: bool) -> list[tuple[int, int]]:
        """The longest ranges that `block` holds, or that it does not."""
        if len(runs := self.runs) == 1:
            return [(start, stop)] if (block in runs[0][2]) == held else []
        found: list[tuple[int, int]] = []
        for a, b, group in self.within(start, stop):
            if (block in group) == held:
                found.append((found.pop()[0] if found and found[-1][1] == a else a, b))
        return found

    def reach(self, start: int, stop: int, block: Block) -> int:
        """How far from `start` on `block` holds every byte, up to `stop`."""
        runs = self.runs
        index = bisect_right(runs, start, key=_start) - 1
        while runs[index][1] < stop and block in runs[index + 1][2]:
            index += 1
        return min(stop, runs[index][1])

    def change(self, start: int, stop: int, change: Callable[[Group], Group]) -> None:
        runs = self.runs
        if len(runs) == 1 and not start and stop == runs[0][1]:
            runs[0] = 0, stop, change(runs[0][2])
            return
        # With a neighbour on each side, which the new runs may join.
        first = max(bisect_right(runs, start, key=_start) - 2, 0)
        last = bisect_left(runs, stop, first, key=_start) + 1
        new: list[Run] = []
        for a, b, group in runs[first:last]:
            low, high = min(max(a, start), b), max(min(b, stop), a)
            for run in (a, low, group), (low, high, low < high and change(group)), (high, b, group):
                if run[0] < run[1]:
                    joined = new.pop()[0] if new and new[-1][2] == run[2] else run[0]
                    new.append((joined, run[1], run[2]))  # type: ignore[arg-type]
        runs[first:last] = new
