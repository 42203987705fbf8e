"""Taking out of a schedule what need not happen: concats, and images on a CPU."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from math import prod

from memruntime.device.device import Device
from memruntime.kernels.batch import in_scope, layouts
from memruntime.kernels.graph.instructions import Call, Download, Upload
from memruntime.kernels.graph.schedule import Step, Value, readers_of
from memruntime.kernels.ops.concat import Concat
from memruntime.kernels.ops.resize import Resize
from memruntime.layout.scopes import GLOBAL

_MOST_COPIES = 4  # beyond these, the concat's one launch is cheaper


def drop_emulated_images(device: Device, steps: list[Step]) -> None:
    """A CPU emulates its sampler slowly, so an uploaded texture that is only resized stays a buffer."""
    if device.paths.gpu_kernels:
        return
    readers = readers_of(steps)
    for step in steps:
        if not isinstance(step.instruction, Upload) or step.writes[0].is_buffer:
            continue
        (photo,) = step.writes
        calls = {
            reader: call
            for reader in readers[photo]
            if isinstance(call := reader.instruction, Call) and type(call.kernel) is Resize
        }
        if len(calls) == len(readers[photo]):
            for reader, call in calls.items():  # resize takes no texture of plain integers
                reader.instruction = dataclasses.replace(
                    call, kwargs={**call.kwargs, "normalize": True}
                )
            photo.spec, step.scratch = in_scope(photo.spec, GLOBAL), []


def without_concats(device: Device, steps: list[Step]) -> list[Step]:
    """Producers write straight into a concat's output, where each has one run of its bytes.

    If that only goes to the host, and in large parts, each part is downloaded as soon as it is
    written, and the whole is never on the device.
    """
    readers = readers_of(steps)
    writers = {value: step for step in steps for value in step.writes}
    instead = {step: [step] for step in steps}
    times = {step: time for time, step in enumerate(steps)}
    for step in steps:
        parts = list(_parts(step))
        if not parts:
            continue
        whole = step.writes[0]
        download = _only_download(readers[whole])
        if download and layouts(whole.spec)[0].nbytes >= len(parts) * device.paths.pooled_bytes:
            instead[step], instead[download] = [], []
            for value, _, key in parts:
                instead[writers[value]].append(Step(download.instruction, [value], part=key))
            continue
        homes: dict[Value, tuple[Value, int]] = {}
        copies = []
        for value, offset, key in parts:
            free = value.is_buffer and value.constant is None and value.inside is None
            if device.paths.lone_sub_buffers and times[readers[value][-1]] > times[step]:
                free = False  # one kernel might take both it and the whole, which would overlap
            if free and value not in homes and offset % device.memory.block_alignment == 0:
                homes[value] = whole, offset
            else:
                copies.append(Step(step.instruction, [value], [whole], part=key))
        if homes and len(copies) <= _MOST_COPIES:
            instead[step] = copies
            for value, home in homes.items():
                value.inside = home
    return [each for step in steps for each in instead[step]]


def _parts(step: Step) -> Iterator[tuple[Value, int, tuple[slice, ...]]]:
    """A concat's inputs that have elements, with their byte offsets and indices in its output."""
    call = step.instruction
    if not (isinstance(call, Call) and type(call.kernel) is Concat and step.writes[0].is_buffer):
        return
    (whole,) = layouts(step.writes[0].spec)
    axis = int(call.args[0] if call.args else call.kwargs.get("axis", 0)) % whole.ndim
    if prod(whole.shape[:axis]) != 1:
        return
    start = 0
    for value in step.reads:
        (layout,) = layouts(value.spec)
        stop = start + layout.shape[axis]
        if layout.size:
            yield value, start * whole.strides[axis], (*[slice(None)] * axis, slice(start, stop))
        start = stop


def _only_download(readers: list[Step]) -> Step | None:
    if len(readers) != 1:
        return None
    instruction = readers[0].instruction
    return readers[0] if isinstance(instruction, Download) and instruction.to_host else None
