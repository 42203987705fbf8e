"""Whether views share bytes, and how to cut them into parts that can be handled one at a time."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

import numpy as np

from memruntime.layout.dtypes import BYTE
from memruntime.layout.layout import Layout

Key = tuple[slice, ...]


def share_bytes(first: Layout, second: Layout) -> bool:
    """Whether two views of one Storage have a byte in common. True if that is too hard to tell."""
    if first.start >= second.stop or second.start >= first.stop or not first.size * second.size:
        return False
    if first.contiguous and second.contiguous:
        return True
    try:
        solve: Any = np.shares_memory
        return bool(solve(_Phantom(first), _Phantom(second), max_work=100_000))
    except np.exceptions.TooHardError:
        return True


def cut(layout: Layout, fits: Callable[[Layout], bool], key: Key | None = None) -> Iterator[Key]:
    """Slices of every axis that cover the view, each part fitting or being one element.

    It is halved along its longest stride, so each part is as compact in memory as can be.
    """
    key = tuple(slice(0, length) for length in layout.shape) if key is None else key
    part = layout[key]
    if part.size <= 1 or fits(part):
        yield key
        return
    axis = max(range(part.ndim), key=lambda k: (part.shape[k] > 1, abs(part.strides[k])))
    start, stop = key[axis].start, key[axis].stop
    for half in slice(start, (start + stop) // 2), slice((start + stop) // 2, stop):
        yield from cut(layout, fits, (*key[:axis], half, *key[axis + 1 :]))


def safe_order(written: Layout, read: Layout, most_elements: int) -> list[Key] | None:
    """Parts of two views of one shape, ordered so that none writes what a later one reads.

    There is such an order where one view is the other shifted, as `memmove` knows.
    """
    keys = sorted(cut(read, lambda part: part.size <= most_elements), key=lambda k: read[k].start)
    reads, writes = [read[key] for key in keys], [written[key] for key in keys]
    if all(part.stop <= later.start for part, later in zip(writes, reads[1:], strict=False)):
        return keys
    earlier = accumulate((part.stop for part in reads), max)
    if all(stop <= part.start for stop, part in zip(earlier, writes[1:], strict=False)):
        return keys[::-1]
    return None


class _Phantom:
    """Shows NumPy a layout at a made-up address, which is never read."""

    def __init__(self, layout: Layout) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (4096 + layout.offset, True),
            "shape": (*layout.shape, layout.dtype.itemsize),
            "strides": (*layout.strides, 1),
            "typestr": BYTE.str,
        }
