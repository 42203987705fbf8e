"""One array of bytes, and a layout over it. The public classes add their methods to these."""

from typing import Any

from memruntime.errors import ArgumentTypeError, StateError
from memruntime.layout.layout import Layout
from memruntime.storage.replicas import Replicas


class Bytes:
    """A plain one is just its `block`, a buffer's or an image's. Any other has `replicas`."""

    __slots__ = ("allocator", "block", "nbytes", "replicas")

    def __init__(
        self, allocator: Any, nbytes: int, block: Any, replicas: Replicas | None = None
    ) -> None:
        self.block = block
        self.allocator = allocator
        self.replicas = replicas
        self.nbytes = nbytes

    def __del__(self) -> None:
        try:
            block, self.block = self.block, None  # another finaliser may still come to use us
            if block is not None:
                self.allocator.give(block)
        except AttributeError:  # interrupted in __init__
            pass

    def release(self) -> None:
        """Give the memory back now, or when the last exported handle goes. Later use raises."""
        block, self.block, self.replicas = self.block, None, None
        if block is not None:
            self.allocator.give(block)

    @property
    def released(self) -> bool:
        return self.block is None and (self.replicas is None or self.replicas.dead)

    @property
    def stands_for_array(self) -> bool:
        """Whether it is what a function that is being recorded gets for a host array."""
        return False

    def check_usable(self) -> None:
        self.allocator.device.check_open()
        if self.block is None and self.released:
            raise StateError(
                "this Storage was released; allocate a new one, or release it after its last use"
            )

    def replicated(self) -> Replicas:
        """Its replicas, made now if it was plain. Call with the lock held."""
        replicas = self.replicas
        if replicas is None or replicas.dead:
            block = self.block
            if block is None:
                Bytes.check_usable(self)
                raise StateError("this tensor has no memory outside the function that made it")
            replicas = Replicas(self.allocator, self.nbytes, block)
            if self.block is not block:  # a finaliser or another thread came between
                return self.replicated()
            self.block, self.replicas, replicas.dead = None, replicas, False
        return replicas

    def rename(self, name: str | None) -> None:
        """For reports."""
        if not isinstance(name, str | None):
            raise ArgumentTypeError(f"a name is a str, not {name!r}")
        replicas = self.replicas
        if replicas is not None:
            replicas.name = name
        for block in (
            [self.block] if replicas is None else [replicas.buffer, *replicas.images.values()]
        ):
            if block is not None and block.charged == self.nbytes:
                block.name = name

    def same_memory(self, other: Bytes) -> bool:
        """Adopting one `cl.Buffer` twice gives two Storages of the same bytes."""
        return self is other or (self.replicas is not None and self.replicas is other.replicas)


class View:
    __slots__ = ("__weakref__", "layout", "storage")

    def __init__(self, storage: Any, layout: Layout) -> None:
        self.storage = storage
        self.layout = layout
