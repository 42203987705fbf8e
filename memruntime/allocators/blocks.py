"""What pools deal in: requests, the slabs held from a driver, and the blocks cut from them."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol


class WholeBuffer(NamedTuple):
    """A buffer that shares its driver allocation with no other. It is pooled as an image is."""

    size: int


class Request(NamedTuple):
    """A request that is more than a count of bytes: scratch memory, or an image."""

    charged: int  # what counts as `requested_bytes`; 0 for the library's own use
    length: int  # the bytes that are needed
    image: Hashable | None = None  # or a WholeBuffer; reused only where this is equal


Key = int | Request


class Slab:
    """One driver allocation. It goes back to the driver when `memory` is dropped."""

    __slots__ = ("address", "image", "memory", "size", "splittable")

    def __init__(self, address: int, size: int, memory: Any, image: Hashable | None = None) -> None:
        self.address = address
        self.size = size
        self.memory = memory
        self.image = image
        self.splittable = False

    @property
    def is_image(self) -> bool:
        return self.image is not None and not isinstance(self.image, WholeBuffer)


class Block:
    """`size` bytes at `offset` in a slab, of which the first `length` were asked for."""

    __slots__ = (
        "__weakref__",
        "alias",
        "charged",
        "handle",
        "in_parts",
        "key",
        "length",
        "lent",
        "name",
        "offset",
        "size",
        "slab",
    )

    def __init__(
        self, key: Key, charged: int, length: int, slab: Slab, offset: int, size: int
    ) -> None:
        self.key = key
        self.charged = charged
        self.length = length
        self.slab = slab
        self.offset = offset
        self.size = size
        self.name: str | None = None
        # Driver objects made over this block. They are kept for its next user.
        self.handle: Any = None
        self.alias: Any = None
        self.in_parts = False  # commands must reach it through its slab, not through its handle
        self.lent = 0  # handles that other code holds; the range is not split or merged under them


class Source(Protocol):
    """A pool, or a wrapper that watches one."""

    def take(self, key: Key) -> Block: ...

    def give(self, block: Block) -> None:
        """Never blocks, since the garbage collector can call it anywhere."""

    def settle(self) -> None:
        """Finish the work that `give` put off."""
