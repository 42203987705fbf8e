"""A function for each step, with its tensors bound, so that a run only calls them in turn."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from memruntime.kernels.context import KernelContext
from memruntime.kernels.graph.arena import Arena, Plot
from memruntime.kernels.graph.instructions import Call, Constant, Download, Upload
from memruntime.kernels.graph.schedule import Step, Value
from memruntime.kernels.graph.transit import Transit
from memruntime.kernels.ops.cast import Cast
from memruntime.kernels.ops.concat import Concat
from memruntime.kernels.ops.packing import Pack, Unpack
from memruntime.kernels.ops.resize import Resize
from memruntime.layout.scopes import GLOBAL
from memruntime.storage.allocator import Allocator
from memruntime.tensor import Tensor

Action = Callable[[Transit], object]

# On the arena's buffers these do nothing but launch, so their launches can be replayed.
_REPLAYABLE = (Cast, Concat, Pack, Resize, Unpack)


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
        if isinstance(instruction, Upload):
            action = _upload(instruction.writes[0], writes[0], scratch, uses[step.writes[0]])
        elif isinstance(instruction, Download):
            action = _download(instruction.reads[0], reads[0], step.part)
        elif not isinstance(instruction, Call) or step.part is not None:
            action = _copy(reads[0], writes, step.part)
        else:
            replayable = (
                type(instruction.kernel) in _REPLAYABLE
                and not any(value.or_smaller for value in step.reads)
                and all(type(each.storage) is Plot for each in reads + writes)
            )
            action = _call(instruction, allocator, reads, writes, scratch, replayable)
        actions.append((str(instruction), action))
    return actions


def _upload(
    id: Hashable, room: Any, scratch: list[Any], uses: list[tuple[list[Any], int]]
) -> Action:
    """A photo that is smaller than `room` goes in its corner, and readers are given that."""
    if not isinstance(room, Tensor):
        return lambda transit: room.copy_from(transit.inputs[id])
    views = [room, *scratch]

    def upload(transit: Transit) -> None:
        given = transit.inputs[id]
        if given.shape != views[0].layout.shape:
            views[:] = [_corner(each, given.shape) for each in (room, *scratch)]
            for operands, index in uses:
                operands[index] = views[0]
        transit.upload(views[0], given, *views[1:])

    return upload


def _corner(room: Tensor, shape: tuple[int, ...]) -> Tensor:
    if room.scope == GLOBAL:
        return room.storage.view(shape, room.dtype)
    return room[: shape[0], : shape[1]]


def _download(id: Hashable, source: Any, part: tuple[slice, ...] | None) -> Action:
    def download(transit: Transit) -> None:
        target = transit.results[id]
        if target is None:
            transit.results[id] = source.numpy()
        elif part is None:
            target.copy_from(source)
        else:
            transit.download(target[part], source)

    return download


def _copy(source: Any, targets: list[Any], part: tuple[slice, ...] | None) -> Action:
    views = targets if part is None else [target[part] for target in targets]
    return lambda transit: [view.copy_from(source) for view in views]


def _call(
    call: Call,
    allocator: Allocator,
    reads: list[Any],
    writes: list[Any],
    scratch: list[Any],
    replayable: bool,
) -> Action:
    run, args, kwargs = call.kernel.run, call.args, call.kwargs
    recorded = None

    def run_or_replay(transit: Transit) -> None:
        nonlocal recorded
        if recorded is not None:
            for launch in recorded:
                launch()
            return
        context = KernelContext(allocator, scratch)
        context._recorded = [] if replayable else None
        run(context, writes[:], reads[:], *args, **kwargs)
        recorded = context._recorded

    return run_or_replay
