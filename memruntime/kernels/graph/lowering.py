"""Recording a schedule: each step is done as eager code would do it, on tensors with no memory.

Transfers, and kernels whose Python must run each time, become calls that get the `Run`.
"""

import functools
from collections.abc import Hashable
from typing import Any

import numpy as np

from memruntime.allocator import Allocator
from memruntime.capture import recording as capture
from memruntime.capture.recording import Recording, Source
from memruntime.capture.segment import labelled
from memruntime.capture.values import constant_key
from memruntime.errors import Error
from memruntime.kernels import purity
from memruntime.kernels.batch import Batch, Operand, Spec, allocate, in_scope
from memruntime.kernels.context import KernelContext
from memruntime.kernels.graph.instructions import Call, Constant, Download, Upload, frozen
from memruntime.kernels.graph.schedule import Step, Value
from memruntime.kernels.graph.traffic import Run
from memruntime.kernels.protocol import Kernel, run_checked
from memruntime.layout.layout import Layout
from memruntime.layout.scopes import GLOBAL
from memruntime.storage.commands import AS_IMAGE, READ, REPLACE, UPDATE, WRITES
from memruntime.tensor import Tensor


class Lowered:
    """`kept` has the source of each kept result, and `placed` the layouts of every result."""

    def __init__(self, allocator: Allocator, steps: list[Step], changeable: set[int]) -> None:
        self.recording = Recording(allocator)
        self.kept: dict[Hashable, Source] = {}
        self.placed: dict[Hashable, Any] = {}
        self.guards: dict[int, tuple[Kernel, purity.Guards]] = {}  # of the recorded kernels, by id
        self._allocator = allocator
        self._changeable = changeable  # the ids of kernels whose constants have changed before
        self._python_has_run = False  # an earlier kernel's runs each time
        self._operands: dict[Value, Operand] = {}
        self._input_ids: dict[Value, Hashable] = {}  # of the values that may be smaller
        with self.recording.active():
            for number, step in enumerate(steps):
                self.recording.label = step.label
                try:
                    self._lower(step)
                except Error as error:
                    raise labelled(error, f"instruction {number} ({step.label})") from error

    def _lower(self, step: Step) -> None:
        instruction, operands = step.instruction, self._operands
        for value in (*step.writes, *step.scratch):
            constant = value.constant
            operands[value] = (
                allocate(self._allocator, value.spec) if constant is None else constant
            )
        reads, writes = ([operands[value] for value in each] for each in (step.reads, step.writes))
        if isinstance(instruction, Upload):
            id = instruction.writes[0]
            if instruction.or_smaller:
                self._input_ids[step.writes[0]] = id
            upload = functools.partial(_upload, id, writes[0].layout)
            self._call(capture.Call(upload), writes, [REPLACE])
        elif isinstance(instruction, Download):
            self._result(instruction.reads[0], reads[0], instruction.to_host)
        elif isinstance(instruction, Call):
            self._kernel(step, instruction, reads, writes)
        elif not isinstance(instruction, Constant):
            for target in writes:
                target.copy_from(reads[0])

    def _result(self, id: Hashable, operand: Operand, to_host: bool) -> None:
        if not to_host:
            operand = allocate(self._allocator, in_scope(operand.layout, None)).copy_from(operand)
            self.kept[id] = self.recording.source_of(operand.storage)
        self.placed[id] = operand.layout
        if to_host:
            whole = _as_tensor(operand).layout

            def download(start: int | None = None) -> capture.Call:
                return capture.Call(lambda run, view: run.download(id, view, whole, start))

            in_parts = download if whole.contiguous else None
            self._call(download()._replace(for_part=in_parts), [operand], [READ])

    def _kernel(self, step: Step, call: Call, reads: list[Any], writes: list[Any]) -> None:
        kernel, recording = call.kernel, self.recording
        scratch: list[Any] = [self._operands[value] for value in step.scratch]
        operands, first = [*writes, *reads, *scratch], len(recording.steps)
        guards = self._record_run(call, KernelContext(self._allocator, scratch), writes, reads)
        self._python_has_run |= guards is None
        smaller = {
            len(writes) + at: self._input_ids[v] for at, v in enumerate(step.reads) if v.or_smaller
        }
        if guards is not None:
            self.guards[id(kernel)] = kernel, guards
            if not smaller:
                return
        # It runs each time. What it does with its tensors is known only if it was just recorded.
        seen: dict[Source, int] = {}
        for command in (each.command for each in recording.steps[first:]):
            for view, intent in zip(command.views, command.intents, strict=True):
                seen[view.storage] = seen.get(view.storage, READ) | intent & (AS_IMAGE | WRITES)
        del recording.steps[first:]
        private = (
            guards is None or bool(scratch) or any(isinstance(each, Batch) for each in operands)
        )
        intents = [
            UPDATE | AS_IMAGE * (_as_tensor(each).scope != GLOBAL)
            if private
            else seen.get(recording.source_of(each.storage), READ)
            for each in operands
        ]
        specs = [each.layout for each in operands]
        run = functools.partial(
            _run, self._allocator, call, specs, (len(writes), len(reads)), smaller
        )
        recording.call(capture.Call(run, private), [_as_tensor(each) for each in operands], intents)

    def _record_run(
        self, call: Call, context: KernelContext, writes: list[Any], reads: list[Any]
    ) -> purity.Guards | None:
        """None if its Python must run each time. It has then had no effect but on the steps."""
        guards = purity.guards_of(call.kernel, ["run"])
        if guards is None or id(call.kernel) in self._changeable:
            return None
        if self._python_has_run and purity.reads_data(guards):  # that could change it in mid-run
            return None
        args, kwargs = list(map(frozen, call.args)), {k: frozen(v) for k, v in call.kwargs.items()}
        try:
            before = list(map(_state_of, (*args, *kwargs.values())))
            run_checked(call.kernel, context, writes, reads, args, kwargs)
            same = before == list(map(_state_of, (*args, *kwargs.values())))
        except Exception:  # it needs the host, or else it will fail again when it runs
            same = False
        refusal, self.recording.refusal = self.recording.refusal, None
        return guards if same and refusal is None else None

    def _call(self, call: capture.Call, operands: list[Operand], intents: list[int]) -> None:
        self.recording.call(call, [_as_tensor(each) for each in operands], intents)


def _state_of(argument: Any) -> Hashable:
    """`TypeError` if the caller could change it: only the outermost list, dict or array is a copy."""
    if type(argument) is np.ndarray and not argument.dtype.hasobject:
        return argument.shape, argument.tobytes()
    if type(argument) in (list, tuple, dict):
        inside = [*argument, *argument.values()] if type(argument) is dict else argument
        return tuple(
            id(each) if isinstance(each, Tensor) else constant_key(each) for each in inside
        )
    return id(argument) if isinstance(argument, Tensor) else constant_key(argument)


def _as_tensor(operand: Operand) -> Tensor:
    return operand.as_bytes() if isinstance(operand, Batch) else operand


def _corner(room: Any, shape: tuple[int, ...]) -> Any:
    """Where a photo that may be smaller lies: in an image's corner, or at the start of plain bytes."""
    storage = room.storage
    if shape == room.shape:
        return room
    if storage.block.slab.image if storage.block else storage.replicas.first:
        return room[: shape[0], : shape[1]]
    return type(room)(storage, room.layout.dense(shape).at(room.offset))


def _upload(id: Hashable, spec: Spec, run: Run, room: Tensor) -> None:
    if room.layout.size:
        run.upload(
            id, _corner(room, run.inputs[id].shape) if isinstance(spec, Layout) else room, spec
        )


def _run(
    allocator: Allocator,
    call: Call,
    specs: list[Spec],
    counts: tuple[int, int],
    smaller: dict[int, Hashable],
    run: Run,
    *tensors: Any,
) -> None:
    operands = [
        Batch(tensor.storage, spec) if isinstance(spec, tuple) else tensor
        for tensor, spec in zip(tensors, specs, strict=True)
    ]
    for index, id in smaller.items():
        operands[index] = _corner(operands[index], run.inputs[id].shape)
    outputs, inputs = operands[: counts[0]], operands[counts[0] : sum(counts)]
    context = KernelContext(allocator, operands[sum(counts) :])  # type: ignore[arg-type]
    run_checked(call.kernel, context, outputs, inputs, call.args, call.kwargs)
