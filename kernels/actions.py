"""A function for each step, with its tensors bound, so that a run only calls them in turn."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from memruntime import copying
from memruntime.allocator import Allocator
from memruntime.kernels.arena import Arena
from memruntime.kernels.context import KernelContext
from memruntime.kernels.instructions import Call, Constant, Download, Upload
from memruntime.kernels.schedule import Step, Value
from memruntime.scopes import GLOBAL
from memruntime.tensor import Tensor

# Takes the run's inputs and its results, by id. A result that is there already is to be filled.
Action = Callable[[dict[Hashable, Any], dict[Hashable, Any]], object]


def bind(allocator: Allocator, arena: Arena, steps: list[Step]) -> list[tuple[str, Action]]:
    """Each action, with the instruction that it comes from."""
    actions = []
    uses: dict[Value, list[tuple[list[Any], int]]] = defaultdict(list)
    for step in steps:
        instruction = step.instruction
        reads, writes, scratch = (
            [arena.operands[value] for value in values]
            for values in (step.reads, step.writes, step.scratch)
        )
        for index, value in enumerate(step.reads):
            uses[value].append((reads, index))
        if isinstance(instruction, Constant):
            continue
        if isinstance(instruction, Upload) and instruction.or_smaller:
            action = _upload_photo(instruction.writes[0], writes[0], uses[step.writes[0]])
        elif isinstance(instruction, Upload):
            action = _upload(instruction.writes[0], writes[0])
        elif isinstance(instruction, Download):
            action = _download(instruction.reads[0], reads[0], step.part)
        elif isinstance(instruction, Call) and step.part is None:
            action = _call(instruction, allocator, reads, writes, scratch)
        else:
            action = _copy(reads[0], writes, step.part)
        actions.append((str(instruction), action))
    return actions


def _upload(id: Hashable, target: Any) -> Action:
    return lambda inputs, results: target.copy_from(inputs[id])


def _upload_photo(id: Hashable, room: Any, uses: list[tuple[list[Any], int]]) -> Action:
    """The photo goes in a corner of `room`, and its readers are given a view of that."""
    view: Tensor = room

    def upload(inputs: dict[Hashable, Any], results: dict[Hashable, Any]) -> None:
        nonlocal view
        photo = inputs[id]
        if photo.shape != view.layout.shape:
            height, width = photo.shape[:2]
            dense = room.scope == GLOBAL
            view = room.storage.view(photo.shape, room.dtype) if dense else room[:height, :width]
            for operands, index in uses:
                operands[index] = view
        view.copy_from(photo)

    return upload


def _download(id: Hashable, source: Any, part: tuple[slice, ...] | None) -> Action:
    def download(inputs: dict[Hashable, Any], results: dict[Hashable, Any]) -> None:
        target = results[id]
        if target is None:
            results[id] = source.numpy()
        elif part is None:
            target.copy_from(source)
        else:
            copying.copy(target[part], source)

    return download


def _copy(source: Any, targets: list[Any], part: tuple[slice, ...] | None) -> Action:
    views = targets if part is None else [target[part] for target in targets]
    return lambda inputs, results: [view.copy_from(source) for view in views]


def _call(
    call: Call, allocator: Allocator, reads: list[Any], writes: list[Any], scratch: list[Any]
) -> Action:
    run, args, kwargs = call.kernel.run, call.args, call.kwargs
    return lambda inputs, results: run(
        KernelContext(allocator, scratch), writes[:], reads[:], *args, **kwargs
    )
