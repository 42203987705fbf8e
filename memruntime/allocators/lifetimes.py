"""Blocks with known lifetimes, on a time axis cut down to the moments that matter."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Lifetimes:
    """Block `i` is live in sections `first[i]` to `end[i] - 1`.

    A section is a largest set of blocks that are live at once, so two blocks meet in time
    exactly when they share one. `load` is the sum of the sizes in each section.
    """

    first: Ints
    end: Ints
    size: Ints
    alignment: Ints
    load: Ints

    @classmethod
    def from_times(cls, lower: Ints, upper: Ints, size: Ints, alignment: Ints) -> Lifetimes:
        births = np.sort(lower)
        # The live set peaks at the last birth before each death.
        peaks = np.unique(births[np.searchsorted(births, upper) - 1])
        first, end = np.searchsorted(peaks, lower), np.searchsorted(peaks, upper)
        change = np.zeros(len(peaks) + 1, np.int64)
        np.add.at(change, first, size)
        np.subtract.at(change, end, size)
        return cls(first, end, size, alignment, np.cumsum(change[:-1]))

    def __len__(self) -> int:
        return len(self.size)

    @property
    def lower_bound(self) -> int:
        return int(self.load.max(initial=0))

    def height(self, offsets: Ints) -> int:
        return int((offsets + self.size).max(initial=0))

    def stretch_numbers(self) -> Ints:
        """Number the blocks by stretch of time. No block meets one of another stretch."""
        reach = np.zeros(len(self.load), np.int64)
        np.maximum.at(reach, self.first, self.end)
        is_last = np.maximum.accumulate(reach) == np.arange(1, len(reach) + 1)
        numbers: Ints = (np.cumsum(is_last) - is_last)[self.first]
        return numbers

    def subset(self, members: Ints) -> Lifetimes:
        return self.from_times(
            self.first[members], self.end[members], self.size[members], self.alignment[members]
        )
