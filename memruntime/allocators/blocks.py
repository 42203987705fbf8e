"""What pools deal in: requests, the slabs held from a driver, and the blocks cut from them."""

from collections.abc import Hashable
from typing import Final, Literal, NamedTuple, Protocol

Placement = Literal["movable", "fixed", "whole"]

MOVABLE: Final = "movable"
FIXED: Final = "fixed"  # outside code holds it, so it shares slabs only with its like
WHOLE: Final = "whole"  # a driver buffer of its own, in which it stays at offset 0

# Slabs lie this far apart in one address space, so that holes of different slabs never touch.
SLAB_SPACING = 1 << 64


class Request(NamedTuple):
    """A request that is more than a count of bytes."""

    charged: int  # what counts as `requested_bytes`; 0 for the library's own use
    length: int  # the bytes that are needed
    image: Hashable | None = None  # an image is reused only where this is equal
    placement: Placement = MOVABLE
    alignment: int = 0  # of the offset, on top of the pool's own; kept across moves


Key = int | Request


class Slab:
    """One driver allocation. A backing's subclass holds the driver's objects."""

    __slots__ = ("__weakref__", "address", "image", "placement", "size", "used")

    def __init__(self, size: int, image: Hashable | None = None) -> None:
        self.size = size
        self.image = image
        self.address = 0  # stays 0 in a slab that no pool reserved, such as a stand-in on the host
        self.placement: Placement = MOVABLE
        self.used = 0  # by blocks, while a heap splits it

    @property
    def is_image(self) -> bool:
        return self.image is not None


class Block:
    """`size` bytes at `offset` in a slab, of which the first `length` were asked for.

    A move changes `slab` and `offset`. While `pins` is above 0 the block does not move, and if it
    is freed, its range is neither reused nor released.
    """

    __slots__ = (
        "__weakref__",
        "charged",
        "key",
        "length",
        "name",
        "offset",
        "pins",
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
        self.pins = 0

    @property
    def has_slab(self) -> bool:
        """Whether its driver buffer is its own until it is freed."""
        return self.slab.placement == WHOLE

    @property
    def is_fixed(self) -> bool:
        return self.pins > 0 or self.slab.placement != MOVABLE

    @property
    def alignment(self) -> int:
        """What its request asked for on top of the pool's own, or 0."""
        return 0 if isinstance(self.key, int) else self.key.alignment


class Backing(Protocol):
    """The memory behind one pool. Every call comes under the pool's lock."""

    @property
    def lingering(self) -> int:
        """The bytes that were released, and that the driver does not have back yet."""

    def create(self, size: int, image: Hashable | None) -> Slab:
        """Raises `OutOfMemoryError` if the driver refuses."""

    def release(self, slab: Slab) -> None:
        """Never blocks or raises."""

    def collect(self, wait: bool) -> None:
        """Lower `lingering`: to 0 with `wait`."""

    def may_move(self) -> bool: ...

    def move(self, block: Block, slab: Slab, offset: int) -> None:
        """Copy a block's bytes from its present place, in order with all other commands.

        The two ranges never overlap. If this raises, the block stays.
        """

    def to_host(self, block: Block) -> Slab:
        """A stand-in with the block's bytes at offset 0. It is dropped, not released."""


class NoBacking:
    """No memory at all: for replays."""

    lingering = 0

    def create(self, size: int, image: Hashable | None) -> Slab:
        return Slab(size, image)

    def release(self, slab: Slab) -> None:
        pass

    def collect(self, wait: bool) -> None:
        pass

    def may_move(self) -> bool:
        return True

    def move(self, block: Block, slab: Slab, offset: int) -> None:
        pass

    def to_host(self, block: Block) -> Slab:
        return Slab(block.size)


class Source(Protocol):
    """A pool, or a wrapper that watches one."""

    def take(self, key: Key) -> Block: ...

    def give(self, block: Block) -> None:
        """Never blocks, since the garbage collector can call it anywhere."""

    def settle(self) -> None:
        """Finish the work that `give` put off."""
