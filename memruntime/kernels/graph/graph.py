"""Recording instructions over tensor ids, to compile once and run often."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

from numpy.typing import DTypeLike

from memruntime.errors import ArgumentError, ArgumentTypeError
from memruntime.kernels.batch import Batch, Operand, Spec
from memruntime.kernels.graph.compiled import CompiledGraph
from memruntime.kernels.graph.instructions import (
    Call,
    Constant,
    Copy,
    Download,
    Instruction,
    Upload,
    frozen,
)
from memruntime.kernels.protocol import Kernel
from memruntime.layout.layout import Layout
from memruntime.layout.scopes import GLOBAL, check_scope
from memruntime.layout.strides import ShapeLike
from memruntime.manager import MemoryManager
from memruntime.tensor import Tensor

Ids = Hashable | list[Hashable]


class Graph:
    """A list of instructions, which needs no device. Each method returns the graph.

    An id is any hashable value, and a list holds several. Writing an id again gives it a new tensor.
    """

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []

    def upload(
        self,
        id: Hashable,
        shape: ShapeLike | list[ShapeLike],
        dtype: DTypeLike = "float32",
        scope: str = GLOBAL,
        normalized: bool = False,
        *,
        or_smaller: bool = False,
    ) -> Graph:
        """An input of each run. A list of shapes makes it a batch.

        With `or_smaller`, the first two axes of a photo may be shorter at any run. Only kernels that
        set `takes_any_size`, such as `resize`, can read it.
        """
        spec: Spec
        if isinstance(shape, list) and all(isinstance(each, (tuple, list)) for each in shape):
            spec = tuple(Layout(each, dtype, scope, 0, normalized) for each in shape)
        else:
            spec = Layout(shape, dtype, scope, 0, normalized)  # type: ignore[arg-type]
        if or_smaller and (isinstance(spec, tuple) or spec.ndim not in (2, 3)):
            raise ArgumentError(f"or_smaller is for one photo, (H, W) or (H, W, C), not {shape}")
        return self._record(Upload((), _ids([id]), spec, or_smaller))

    def constant(self, id: Hashable, tensor: Operand) -> Graph:
        """A tensor or batch that is on the device already. Each run reads what it then holds."""
        if not isinstance(tensor, (Tensor, Batch)):
            raise ArgumentTypeError(
                f"constant {id!r} is a {type(tensor).__name__}, not a tensor; use manager.asarray"
            )
        return self._record(Constant((), _ids([id]), tensor))

    def copy(
        self,
        source: Hashable,
        targets: Ids,
        scope: str | None = None,
        normalized: bool | None = None,
    ) -> Graph:
        """Copy to one id or to several, in the source's scope or in another."""
        if scope is not None:
            check_scope(scope)
        return self._record(Copy(_ids([source]), _ids(targets), scope, normalized))

    def call(
        self, kernel: Kernel, inputs: Ids, outputs: Ids, /, *args: Any, **kwargs: Any
    ) -> Graph:
        if not isinstance(kernel, Kernel):
            raise ArgumentTypeError(
                f"{kernel!r} is no kernel object, which a graph needs to know its outputs; pass "
                "mr.concat or the like or an instance of a mr.Kernel, or use manager.capture"
            )
        args, kwargs = tuple(map(frozen, args)), {k: frozen(v) for k, v in kwargs.items()}
        return self._record(Call(_ids(inputs), _ids(outputs), kernel, args, kwargs))

    def download(self, ids: Ids) -> Graph:
        """Results of each run, as new host arrays."""
        self.instructions += [Download((id,), (), to_host=True) for id in _ids(ids)]
        return self

    def keep(self, ids: Ids) -> Graph:
        """Results of each run, as new tensors on the device."""
        self.instructions += [Download((id,), (), to_host=False) for id in _ids(ids)]
        return self

    def include(self, piece: Graph, ids: Mapping[Hashable, Hashable]) -> Graph:
        """Append another graph, with its ids replaced by `ids`. The others become private to this use.

        Its uploads and results, and what it reads before it writes, must be among `ids`.
        """
        if not isinstance(piece, Graph) or not isinstance(ids, Mapping):
            raise ArgumentTypeError("include takes a Graph, and a dict from its ids to this one's")
        names = dict(zip(ids, _ids(list(ids.values())), strict=True))
        unused = set(ids)
        remapped = []
        for each in piece.instructions:
            for id in each.writes if isinstance(each, Upload) else each.reads:
                if id not in (names if isinstance(each, (Call, Copy)) else ids):
                    raise ArgumentError(f"the piece's `{each}` needs an id here; add {id!r} to ids")
            reads = tuple(names[id] for id in each.reads)
            writes = tuple(names.setdefault(id, _Private(id)) for id in each.writes)
            remapped.append(dataclasses.replace(each, reads=reads, writes=writes))
            unused.difference_update(each.reads, each.writes)
        if unused:
            raise ArgumentError(f"the piece has no tensor {unused.pop()!r}; take it out of ids")
        self.instructions += remapped
        return self

    def compile(self, manager: MemoryManager) -> CompiledGraph:
        """Run every `setup`, plan the memory and allocate it."""
        if not isinstance(manager, MemoryManager):
            raise ArgumentTypeError(f"compile takes a MemoryManager, not {manager!r}")
        return CompiledGraph(manager, self.instructions)

    def _record(self, instruction: Instruction) -> Graph:
        if len(set(instruction.writes)) < len(instruction.writes):
            raise ArgumentError(f"`{instruction}` writes an id twice; give each output its own")
        self.instructions.append(instruction)
        return self

    def __repr__(self) -> str:
        return "\n  ".join(["Graph:", *map(str, self.instructions)])


class _Private:
    """An id within one use of a piece. It equals no other."""

    def __init__(self, id: Hashable) -> None:
        self._id = id

    def __repr__(self) -> str:
        return f"<{self._id!r}>"


def _ids(ids: Any) -> tuple[Hashable, ...]:
    listed = tuple(ids) if isinstance(ids, list) else (ids,)
    for id in listed:
        try:
            hash({} if isinstance(id, (Tensor, Batch)) else id)
        except TypeError:
            raise ArgumentTypeError(
                f"a {type(id).__name__} is no tensor id; use a name, and give data to it with "
                "upload or constant"
            ) from None
    return listed
