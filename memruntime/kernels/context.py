"""What a kernel's `setup` and `run` get from the runtime: compiled source, and their scratch."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from numpy.typing import DTypeLike

from memruntime.allocators.pool import round_up
from memruntime.errors import ArgumentError
from memruntime.layout.layout import layout_of
from memruntime.layout.scopes import GLOBAL
from memruntime.layout.strides import ShapeLike
from memruntime.manager import MemoryManager
from memruntime.storage.allocator import Allocator
from memruntime.tensor import Tensor

if TYPE_CHECKING:
    from memruntime.kernels.shortcuts import Repeat
    from memruntime.launch.program import Program

_programs: weakref.WeakKeyDictionary[Allocator, dict[object, Program]] = weakref.WeakKeyDictionary()


class KernelContext:
    __slots__ = ("_allocator", "_operands", "_recorded", "_repeat", "_scratch", "_taken")

    def __init__(self, allocator: Allocator, scratch: Sequence[Tensor] = ()) -> None:
        self._allocator = allocator
        self._scratch = scratch
        self._taken: dict[int, int] = {}  # the bytes that this run has from each piece
        # Where built-in kernels note their launches for a graph. Any other command makes it None.
        self._recorded: list[Callable[[], object]] | None = None
        # The first input and output of a direct call, and what does all of its run once more.
        self._operands: tuple[object, object] | None = None
        self._repeat: Repeat | None = None

    @property
    def manager(self) -> MemoryManager:
        return MemoryManager._of(self._allocator.runtime)

    def compile(self, source: str, options: str | Sequence[str] = ()) -> Program:
        """As `manager.compile`, but each source is built only once."""
        key = source, options if isinstance(options, str) else tuple(options)
        try:
            return _programs[self._allocator][key]
        except (KeyError, TypeError):
            program = self.manager.compile(source, options)
            return _programs.setdefault(self._allocator, {}).setdefault(key, program)

    def scratch(
        self,
        shape: ShapeLike,
        dtype: DTypeLike = "uint8",
        scope: str = GLOBAL,
        normalized: bool = False,
    ) -> Tensor:
        """A tensor that lasts until `run` returns: one that was declared, or part of a buffer."""
        wanted, taken = layout_of(shape, dtype, scope, 0, normalized), self._taken
        for index, piece in enumerate(self._scratch):
            if index not in taken and (piece.layout is wanted or piece.layout == wanted):
                taken[index] = piece.nbytes
                return piece
        if not wanted.size:
            return self._allocator.empty(wanted)
        fits = []
        for index, piece in enumerate(self._scratch):
            start = round_up(taken.get(index, 0), wanted.dtype.itemsize)
            spare = piece.nbytes - start - wanted.nbytes
            if piece.scope == scope == GLOBAL and spare >= 0:
                fits.append((spare, index, start))
        if fits:
            _, index, start = min(fits)
            taken[index] = start + wanted.nbytes
            return self._scratch[index].storage.view(wanted.shape, wanted.dtype, offset=start)
        raise ArgumentError(
            f"scratch of shape {wanted.shape}, dtype {wanted.dtype} and scope {scope!r} "
            f"({wanted.nbytes} bytes) is more than was declared: "
            f"{sum(piece.nbytes for piece in self._scratch)} bytes, of which "
            f"{sum(taken.values())} are taken, and a part is aligned to its dtype; "
            "add it to Requirements(scratch=...) in setup"
        )
