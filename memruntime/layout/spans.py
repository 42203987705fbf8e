"""Things that each cover a range of bytes, found by overlap without a look at all of them."""

from bisect import bisect_left, insort
from operator import attrgetter
from typing import Protocol

_start = attrgetter("start")


class Span(Protocol):
    @property
    def start(self) -> int: ...

    @property
    def stop(self) -> int: ...


class Spans[S: Span]:
    """They are sorted by start, in classes of like length: one long span slows no other search."""

    __slots__ = ("classes",)

    def __init__(self) -> None:
        self.classes: dict[int, list[S]] = {}  # empty exactly when there are no spans

    def add(self, span: S) -> None:
        bits = (span.stop - span.start).bit_length()
        if bits in self.classes:
            insort(self.classes[bits], span, key=_start)
        else:
            self.classes[bits] = [span]

    def discard(self, span: S) -> None:
        bits = (span.stop - span.start).bit_length()
        alike = self.classes.get(bits, [])
        for index in range(bisect_left(alike, span.start, key=_start), len(alike)):
            if alike[index] is span:
                if len(alike) == 1:
                    del self.classes[bits]
                else:
                    del alike[index]
                return
            if alike[index].start != span.start:
                return

    def overlapping(self, start: int, stop: int) -> list[S]:
        found = []
        for bits, alike in list(self.classes.items()):
            if len(alike) > 4:
                first = bisect_left(alike, start - (1 << bits), key=_start)
                alike = alike[first : bisect_left(alike, stop, key=_start)]
            for span in alike:
                if span.start < stop and start < span.stop:
                    found.append(span)
        return found
