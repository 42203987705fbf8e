"""From instructions over ids to steps over values, each of which is written once."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from memruntime.allocator import Allocator
from memruntime.errors import ArgumentError, Error
from memruntime.kernels.batch import Operand, Spec, in_scope
from memruntime.kernels.context import KernelContext
from memruntime.kernels.graph.instructions import (
    Call,
    Constant,
    Copy,
    Download,
    Instruction,
    Upload,
)
from memruntime.kernels.protocol import requirements_of

_TUPLE = ". A tuple is one id: put several in a list"


@dataclass(eq=False)
class Value:
    spec: Spec
    constant: Operand | None = None
    or_smaller: bool = False


@dataclass(eq=False)
class Step:
    label: str
    instruction: Instruction
    reads: list[Value]
    writes: list[Value] = field(default_factory=list)
    scratch: list[Value] = field(default_factory=list)


def schedule(allocator: Allocator, instructions: Iterable[Instruction]) -> list[Step]:
    values: dict[Hashable, Value] = {}
    boundary: set[tuple[type, Hashable]] = set()
    steps = []
    for number, instruction in enumerate(instructions):
        try:
            for id in instruction.reads:
                if id not in values:
                    raise ArgumentError(
                        f"it reads {id!r}, which nothing wrote before it; upload or compute that first"
                        + _TUPLE * isinstance(id, tuple)
                    )
            if isinstance(instruction, (Upload, Download)):
                key = type(instruction), (instruction.writes or instruction.reads)[0]
                if key in boundary:
                    raise ArgumentError("inputs and results go by id, so give this one a new id")
                boundary.add(key)
            for id in () if isinstance(instruction, Constant) else instruction.writes:
                if id in values and values[id].constant is not None:
                    raise ArgumentError(
                        f"it writes {id!r}, which would leave that constant's tensor as it is; give "
                        "the result a new id, or for state that is updated use manager.capture"
                    )
            steps.append(_step(allocator, instruction, [values[id] for id in instruction.reads]))
        except Error as error:
            raise type(error)(f"instruction {number} ({instruction}): {error}") from error
        values.update(zip(instruction.writes, steps[-1].writes, strict=True))
    return steps


def _step(allocator: Allocator, instruction: Instruction, reads: list[Value]) -> Step:
    step = Step(str(instruction), instruction, reads)
    takes_any_size = isinstance(instruction, Call) and instruction.kernel.takes_any_size
    if not takes_any_size and any(value.or_smaller for value in reads):
        raise ArgumentError("it needs a fixed size, and its input is or_smaller; resize that first")
    if isinstance(instruction, Upload):
        step.writes = [Value(instruction.spec, or_smaller=instruction.or_smaller)]
    elif isinstance(instruction, Constant):
        operand = instruction.operand
        operand.storage.check_usable()
        if operand.storage.allocator.runtime is not allocator.runtime:
            raise ArgumentError("the tensor is of another manager; use manager.asarray on it")
        step.writes = [Value(operand.layout, operand)]
    elif isinstance(instruction, Copy):
        spec = in_scope(reads[0].spec, instruction.scope, instruction.normalized)
        step.writes = [Value(spec) for _ in instruction.writes]
    elif isinstance(instruction, Call):
        kernel, specs = instruction.kernel, [value.spec for value in reads]
        context = KernelContext(allocator)
        needs = requirements_of(kernel, context, specs, instruction.args, instruction.kwargs)
        if len(needs.outputs) != len(instruction.writes):
            a_tuple = any(isinstance(id, tuple) for id in instruction.writes)
            raise ArgumentError(
                f"{kernel} has {len(needs.outputs)} outputs, and {len(instruction.writes)} ids were "
                f"given; give as many{_TUPLE * a_tuple}"
            )
        step.writes, step.scratch = list(map(Value, needs.outputs)), list(map(Value, needs.scratch))
    return step
