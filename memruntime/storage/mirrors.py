"""A mirror is an image of a dense range of a Storage, with the rows in which either side is ahead."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from memruntime.allocators.blocks import Block, Request
from memruntime.device.formats import Format
from memruntime.device.memory import ImageShape
from memruntime.transfer.imagekernels import Rect

Rows = tuple[int, int]


class Claim:
    """Held by the views of a mirror, which is dropped only when there are none."""

    __slots__ = ("__weakref__", "mirror")

    def __init__(self, mirror: Mirror) -> None:
        self.mirror = mirror


class Mirror:
    __slots__ = (
        "aliased",
        "block",
        "claimed",
        "dirty",
        "format",
        "image",
        "own_layout",
        "row_bytes",
        "stale",
        "start",
        "stop",
        "whole",
        "window",
    )

    def __init__(self, format: Format, start: int, whole: Rect) -> None:
        self.format = format
        self.whole = whole
        self.row_bytes = whole[2] * format.texel_bytes
        self.start = start
        self.stop = start + whole[3] * self.row_bytes
        self.image: Any = None
        self.block: Block | None = None
        self.aliased = False
        self.stale: Rows | None = None
        self.dirty: Rows | None = None
        self.own_layout: object = None  # the last that was found to be exactly this image
        self.window: Any = None  # the last layout asked about, and its window
        self.claimed: Callable[[], Claim | None] = _nobody

    def claim(self) -> Claim:
        claim = self.claimed()
        if claim is None:
            claim = Claim(self)
            self.claimed = weakref.ref(claim)
        return claim

    def widened(self, rows: Rows | None, start: int, stop: int) -> Rows:
        """`rows`, with those that the bytes [start, stop) touch."""
        if start <= self.start and self.stop <= stop:
            return 0, self.whole[3]
        first = max(0, (start - self.start) // self.row_bytes)
        last = min(self.whole.height, -((self.start - stop) // self.row_bytes))
        return (first, last) if rows is None else (min(rows[0], first), max(rows[1], last))

    def bytes_of(self, rows: Rows) -> tuple[int, int]:
        return self.start + rows[0] * self.row_bytes, self.start + rows[1] * self.row_bytes

    def rect_of(self, rows: Rows) -> Rect:
        height = rows[1] - rows[0]
        return self.whole if height == self.whole[3] else Rect(0, rows[0], self.whole[2], height)


def _nobody() -> None:
    return None


def image_request(format: Format, width: int, height: int, charged: int) -> Request:
    shape = ImageShape(format.order, format.type, width, height)
    return Request(charged, width * height * format.stored_texel_bytes, shape)
