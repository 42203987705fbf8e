"""Rectangular parts of an array."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from memruntime.layout.strides import Shape


class Box(NamedTuple):
    start: Shape
    stop: Shape

    @classmethod
    def whole(cls, shape: Shape) -> Box:
        return cls((0,) * len(shape), shape)

    @property
    def shape(self) -> Shape:
        return tuple(stop - start for start, stop in zip(*self, strict=True))

    @property
    def size(self) -> int:
        return prod(self.shape)

    def grown(self, halo: Shape, bounds: Shape) -> Box:
        """With its halo, which is cut off at the array's edges."""
        return Box(
            tuple(max(0, at - more) for at, more in zip(self.start, halo, strict=True)),
            tuple(min(n, at + more) for at, more, n in zip(self.stop, halo, bounds, strict=True)),
        )

    def within(self, outer: Box) -> tuple[slice, ...]:
        """Its index in an array that holds `outer`."""
        sides = zip(*self, outer.start, strict=True)
        return tuple(slice(start - first, stop - first) for start, stop, first in sides)

    def cut(self, tile: Shape) -> Iterator[Box]:
        """In C order, and one at a time, since there may be very many."""
        if not tile:
            yield self
            return
        first, last = self.start[0], self.stop[0]
        for at in range(first, last, tile[0]):
            for rest in Box(self.start[1:], self.stop[1:]).cut(tile[1:]):
                yield Box((at, *rest.start), (min(at + tile[0], last), *rest.stop))
