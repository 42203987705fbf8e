"""What a kernel's `setup` and `run` get from the runtime: compiled source, and their scratch."""

from collections import defaultdict
from collections.abc import Sequence

from numpy.typing import DTypeLike

from memruntime.allocator import Allocator
from memruntime.allocators.pool import round_up
from memruntime.errors import ArgumentError
from memruntime.launch.program import Program
from memruntime.layout.layout import Layout, layout_of
from memruntime.layout.scopes import GLOBAL
from memruntime.layout.strides import ShapeLike
from memruntime.manager import MemoryManager
from memruntime.tensor import Tensor

_PROGRAMS_KEPT = 1024


class KernelContext:
    __slots__ = ("_scratch", "_taken", "_unused", "allocator")

    def __init__(self, allocator: Allocator, scratch: Sequence[Tensor] = ()) -> None:
        self.allocator = allocator
        self._scratch = scratch
        self._taken: dict[int, int] = {}  # the bytes that this run has from each piece
        self._unused: dict[Layout, list[int]] | None = None

    @property
    def manager(self) -> MemoryManager:
        runtime = self.allocator.runtime
        manager: MemoryManager = runtime.services.manager(runtime)
        return manager

    def compile(
        self,
        source: str,
        options: str | Sequence[str] = (),
        *,
        larger_images: bool = False,
        any_alignment: bool = False,
    ) -> Program:
        """As `manager.compile`, but each source is built only once."""
        programs = self.allocator.programs
        key = (
            source,
            options if isinstance(options, str) else tuple(options),
            larger_images,
            any_alignment,
        )
        try:
            program: Program = programs[key]
        except KeyError, TypeError:
            program = self.manager.compile(
                source, options, larger_images=larger_images, any_alignment=any_alignment
            )
            if len(programs) >= _PROGRAMS_KEPT:
                programs.clear()
            programs[key] = program
        return program

    def scratch(
        self,
        shape: ShapeLike,
        dtype: DTypeLike = "uint8",
        scope: str = GLOBAL,
        normalized: bool = False,
    ) -> Tensor:
        """A tensor that lasts until `run` returns: one that was declared, or part of a buffer."""
        wanted, taken = layout_of(shape, dtype, scope, 0, normalized), self._taken
        if self._unused is None:
            self._unused = defaultdict(list)
            for index in reversed(range(len(self._scratch))):
                self._unused[self._scratch[index].layout].append(index)
        while self._unused[wanted]:
            if (index := self._unused[wanted].pop()) not in taken:
                taken[index] = wanted.nbytes
                return self._scratch[index]
        if not wanted.size:
            return self.allocator.empty(wanted)  # type: ignore[no-any-return]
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
