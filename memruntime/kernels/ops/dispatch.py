"""How the built-in kernels reach the device."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from operator import is_
from pathlib import Path
from typing import Any, NamedTuple

import pyopencl as cl

from memruntime.allocators.blocks import Block
from memruntime.device import driver
from memruntime.device.compiler import Kernels
from memruntime.device.device import Device, gpu_group
from memruntime.device.memory import locate
from memruntime.errors import DTypeError
from memruntime.kernels.context import KernelContext
from memruntime.layout.dtypes import DType
from memruntime.storage.storage import BUFFER, IMAGE, READ, REPLACE, Access, View

_STARTS = struct.Struct("2q")
_C_TYPES = {"i1": "char", "i2": "short", "i4": "int", "i8": "long"}
_C_TYPES |= {f"u{code[1]}": f"u{name}" for code, name in _C_TYPES.items()}
_C_TYPES |= {"f2": "half", "f4": "float", "f8": "double"}


class _Translated:
    """`with translated:` turns the driver's errors into the library's."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, cl.Error):
            raise driver.translate(error) from error


translated = _Translated()


class Function(NamedTuple):
    """`kernel void name(source, target, const Plan plan)`, where a Plan opens with two byte offsets.

    A work item takes `RUN` items in a row: `cpu_run` on a CPU, and one on a GPU.
    """

    file: Path
    name: str
    cpu_run: int


def c_type(dtype: DType, device: Device, user: str) -> str:
    """OpenCL's name for a real number type."""
    name = _C_TYPES.get(f"{dtype.kind}{dtype.itemsize}")
    if name is None:
        raise DTypeError(f"{user} takes integers and floats, not {dtype}; convert it on the host")
    if name == "double" and not device.cl.double_fp_config:
        raise DTypeError(f"{user}: {device.name} has no float64 arithmetic; use float32")
    return name


def launch(
    context: KernelContext,
    function: Function,
    options: str,
    items: int,
    source: View,
    target: View,
    plan: bytes,
    as_image: bool = False,
) -> None:
    """`target` is a dense buffer, and is written whole. Neither view is empty."""
    device = target.storage.allocator.device
    group = gpu_group(device)
    run, group = (1, group) if group else (function.cpu_run, 1)
    with (
        translated,
        Access(source, READ, IMAGE if as_image else BUFFER) as read,
        Access(target, REPLACE, BUFFER) as written,
    ):
        kernels = device.builtins.get(function.file, function.name, f"{options} -DRUN={run}")
        memory, start = locate(read.block) if read.mirror is None else (read.mirror.image, 0)
        buffer, base = locate(written.block)
        starts = _STARTS.pack(start + source.layout.offset, base + target.layout.offset)
        size = -(-items // (run * group)) * group
        enqueue(context, kernels, size, group, (memory, buffer), starts + plan)
    is_whole_run = context._operands is not None and all(
        map(is_, context._operands, (source, target))
    )
    if is_whole_run and (not as_image or source._own_image()):
        queue, offset, grid = device.queue, source.layout.offset, ((size,), (group,))

        def repeat(output: Block, inputs: list[Any]) -> None:
            memory, start = (inputs[0].image, 0) if as_image else locate(inputs[0])
            buffer, base = locate(output)
            kernels.launch(
                queue, *grid, (memory, buffer), _STARTS.pack(start + offset, base) + plan
            )

        context._repeat = repeat


def enqueue(
    context: KernelContext,
    kernels: Kernels,
    size: int,
    group: int,
    memories: Sequence[Any],
    plan: bytes,
    copied_bytes: int = 0,
) -> None:
    """Launch, and if the context records, keep a kernel with these arguments to launch again."""
    device = context._allocator.device
    queue, traffic, global_size, local_size = device.queue, device.traffic, (size,), (group,)
    if context._recorded is not None:
        kernels = Kernels(kernels._program, kernels._name)
    kernels.launch(queue, global_size, local_size, memories, plan)
    traffic.copied_bytes += copied_bytes
    if context._recorded is not None:
        kernel = kernels.borrow()

        def again(keep_alive: object = memories) -> None:
            driver.launch(queue, kernel, global_size, local_size)
            traffic.copied_bytes += copied_bytes

        context._recorded.append(again)
