"""How the built-in kernels reach the device.

Each is `kernel void name(source, target, const Plan plan)`, where a Plan opens with two byte offsets.
A work item takes `RUN` items in a row: many on a CPU, and one on a GPU.
"""

import contextlib
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from memruntime.device.device import Device
from memruntime.device.kernels import Bound, KernelStock
from memruntime.errors import DTypeError
from memruntime.layout.dtypes import DType
from memruntime.layout.layout import Layout, is_dense
from memruntime.storage.heap import Heap
from memruntime.transfer.actions import copy_blocks

_STARTS = struct.Struct("2q")
_C_TYPES = {"i1": "char", "i2": "short", "i4": "int", "i8": "long"}
_C_TYPES |= {f"u{code[1]}": f"u{name}" for code, name in _C_TYPES.items()}
_C_TYPES |= {"f2": "half", "f4": "float", "f8": "double"}

Region = tuple[Any, Layout]  # a block, and a view of it


class Function(NamedTuple):
    kernels: KernelStock
    group: int
    run: int

    @classmethod
    def of(cls, device: Device, file: str, name: str, options: str, cpu_run: int) -> Function:
        run = 1 if device.group else cpu_run
        kernels = device.builtins.get(file, name, f"{options} -DRUN={run}")
        return cls(kernels, device.group_for(kernels) if device.group else 1, run)

    def bind(self, items: int, target: Region, source: Region, plan: bytes) -> Bound:
        """The target is a dense buffer."""
        kernels, group, run = self
        (into, to), (out_of, of) = target, source
        buffer, base = into.slab.place(into)
        if out_of.slab.image is None:
            memory, start = out_of.slab.place(out_of)
        else:
            memory, start = out_of.slab.handle, 0
        grid = (-(-items // (run * group)) * group,), (group,), None
        starts = _STARTS.pack(start + of.offset, base + to.offset)
        return kernels.bind(grid, (memory, buffer), starts + plan)


def c_type(dtype: DType, device: Device, user: str) -> str:
    """OpenCL's name for a real number type."""
    name = _C_TYPES.get(f"{dtype.kind}{dtype.itemsize}")
    if name is None:
        raise DTypeError(
            f"{user} takes integers and floats, not {dtype}; view its bytes as one of those "
            "with .view(dtype), or convert it on the host"
        )
    if name == "double" and not device.cl.double_fp_config:
        raise DTypeError(f"{user}: {device.name} has no float64 arithmetic; use float32")
    return name


def is_dense_buffer(block: Any, layout: Layout) -> bool:
    return block.slab.image is None and is_dense(layout)


@contextlib.contextmanager
def as_dense(heap: Heap, region: Region, written: bool, always: bool = False) -> Iterator[Region]:
    """The region if it is a dense buffer, and else scratch that is copied from it or to it."""
    if is_dense_buffer(*region) and not always:
        yield region
        return
    with heap.scratch(region[1].nbytes) as block:
        dense = block, region[1].dense()
        if not written:
            copy_blocks(heap, *dense, *region)
        yield dense
        if written:
            copy_blocks(heap, *region, *dense)
