"""What a graph records. `reads` and `writes` are tensor ids."""

import copy
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from memruntime.kernels.batch import Operand, Spec
from memruntime.kernels.protocol import Kernel


@dataclass(frozen=True, eq=False)
class Instruction:
    reads: tuple[Hashable, ...]
    writes: tuple[Hashable, ...]

    @property
    def verb(self) -> str:
        return type(self).__name__.lower()

    def __str__(self) -> str:
        reads, writes = (", ".join(map(repr, ids)) for ids in (self.reads, self.writes))
        return " ".join(filter(None, (self.verb, reads, "->" * bool(reads and writes), writes)))


@dataclass(frozen=True, eq=False)
class Upload(Instruction):
    spec: Spec
    or_smaller: bool


@dataclass(frozen=True, eq=False)
class Constant(Instruction):
    operand: Operand


@dataclass(frozen=True, eq=False)
class Copy(Instruction):
    scope: str | None
    normalized: bool | None


@dataclass(frozen=True, eq=False)
class Call(Instruction):
    kernel: Kernel
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @property
    def verb(self) -> str:
        return str(self.kernel)


@dataclass(frozen=True, eq=False)
class Download(Instruction):
    to_host: bool


def frozen(argument: Any) -> Any:
    """A later change to a list or an array must not part `run` from its `setup`."""
    return copy.copy(argument) if isinstance(argument, (list, dict, np.ndarray)) else argument
