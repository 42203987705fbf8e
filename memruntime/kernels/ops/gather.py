"""Laying dense buffers side by side, with one launch for many of them.

The target is `rows` rows, and each source gives a run of bytes to every row. A launch takes whole
slabs as its arguments and a table of the sources by value, so nothing is uploaded or waited for.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from itertools import pairwise
from math import gcd, prod
from pathlib import Path
from typing import Any

from memruntime.allocators.blocks import Block
from memruntime.allocators.pool import round_up
from memruntime.device.device import gpu_group
from memruntime.kernels.context import KernelContext
from memruntime.kernels.ops.dispatch import enqueue, translated
from memruntime.layout.scopes import GLOBAL
from memruntime.storage.storage import BUFFER, UPDATE, Access
from memruntime.tensor import Tensor
from memruntime.transfer.strided import UNIT_TYPES

SOURCE = Path(__file__).with_suffix(".cl")

# As gather.cl has them. With these, the arguments fit the 1,024 bytes that every device allows.
_SLABS, _SOURCES, _SLAB_SHIFT = 16, 64, 56
_PLAN = struct.Struct(f"5q{_SOURCES}q{_SOURCES}I")
_MAX_WIDTH = (1 << 31) - 1
_CPU_TILE_BYTES = 16 << 10
_CPU_ITEM_TILES = 16
_CPU_COLUMNS = _CPU_TILE_BYTES * _CPU_ITEM_TILES
_NARROW_UNITS = 64  # in a row
_NARROW_SOURCES = 8  # more, read in step, evict each other from the cache
_GPU_SHAPES = {1: (8, 8), 2: (4, 4), 4: (4, 2), 8: (2, 4), 16: (1, 4)}  # unit: lanes, bands
_GPU_LONG_RUN = 16  # times `large_bytes`


def gather(
    context: KernelContext, target: Tensor, sources: Sequence[Tensor], axis: int
) -> list[tuple[int, Tensor]]:
    """Concatenate into a dense target. Returns the sources that are left, each with its position."""
    shape, device = target.layout.shape, target.storage.allocator.device
    rows, step = prod(shape[:axis]), prod(shape[axis + 1 :]) * target.layout.dtype.itemsize
    widest = _MAX_WIDTH
    if rows == 1 and device.paths.gpu_kernels:  # the driver's own copy is the best for a long run
        widest = device.paths.large_bytes * _GPU_LONG_RUN
    if target.layout.scope != GLOBAL:
        widest = 0
    left = []
    tables: list[tuple[int, dict[Any, int], list[int], list[int]]] = []
    slabs: dict[Any, int] = {}
    places: list[int] = []
    ends: list[int] = []
    room = column = first = 0
    for source in sources:
        layout, block = source.layout, source.storage._block
        width = layout.shape[axis] * step
        if not width:
            continue
        if block is None or width > widest or not layout.contiguous:
            left.append((column // step, source))
            room = 0
        else:
            slab = slabs.get(block.slab)
            if (
                not room
                or column + width - first > _MAX_WIDTH
                or (slab is None and len(slabs) == _SLABS)
            ):
                room, first, slab, slabs, places, ends = _SOURCES, column, None, {}, [], []
                tables.append((first, slabs, places, ends))
            if slab is None:
                slab = slabs[block.slab] = len(slabs) << _SLAB_SHIFT
            places.append(slab + block.offset + layout.offset)
            ends.append(column + width - first)
            room -= 1
        column += width
    if tables:
        with translated, Access(target, UPDATE, BUFFER) as access:
            for first, slabs, places, ends in tables:
                pointers = [each.memory.pointer for each in slabs]
                start = target.layout.offset + first
                _launch(context, access.block, start, rows, column, pointers, places, ends)
    return left


def _launch(
    context: KernelContext,
    target: Block,
    offset: int,
    rows: int,
    pitch: int,
    pointers: list[Any],
    places: list[int],
    ends: list[int],
) -> None:
    device, start, width = context._allocator.device, target.offset + offset, ends[-1]
    group, whole_rows = gpu_group(device), width == pitch or rows == 1
    if group:
        unit = gcd(16, start, pitch, *places, *ends)
        name, options, band, items = _for_gpu(rows, width, unit, start % 16 == 0 and whole_rows)
        items = round_up(items, group)
    else:
        worth_a_build = whole_rows and rows * width >= device.paths.large_bytes
        unit = gcd(8, start, *places, *ends) if worth_a_build else 0
        name, options, band, items = _for_cpu(rows, ends, unit)
        options += " -DSTREAM" * (rows * width >= device.streamer.from_bytes)
    unused = [0] * (_SOURCES - len(ends))
    plan = _PLAN.pack(start, rows, pitch, band, len(ends), *places, *unused, *ends, *unused)
    memories = [target.slab.memory.pointer, *pointers, *pointers[:1] * (_SLABS - len(pointers))]
    kernels = device.builtins.get(SOURCE, name, options)
    enqueue(context, kernels, items, group or 1, memories, plan, rows * width)


def _for_gpu(rows: int, width: int, unit: int, takes_vectors: bool) -> tuple[str, str, int, int]:
    """The kernel, its options, the rows of a band, and the work items."""
    lanes, bands = _GPU_SHAPES[unit]
    if rows < bands * lanes:  # too few for bands, so wide vectors must pay for the search
        lanes = 16 // unit
    lanes = lanes if takes_vectors else 1
    band = min(rows, round_up(-(-rows // bands), lanes))
    options = (
        f"-DUNIT={UNIT_TYPES[unit]} -DVECTOR={UNIT_TYPES[unit * lanes]} -DLANES={lanes} "
        f"-DBANDS={bands} -DINDEX={'uint' if band * width // unit < 1 << 31 else 'ulong'}"
    )
    return "gather_vectors", options, band, -(-band * width // (unit * lanes))


def _for_cpu(rows: int, ends: list[int], unit: int) -> tuple[str, str, int, int]:
    """With a `unit`, narrow rows get a kernel that is built for their widths."""
    width = ends[-1]
    band = max(1, _CPU_TILE_BYTES // width)
    items = -(-rows // (band * _CPU_ITEM_TILES)) * -(-width // _CPU_COLUMNS)
    options = f"-DTILES={_CPU_ITEM_TILES} -DCOLUMNS={_CPU_COLUMNS}"
    if len(ends) > _NARROW_SOURCES or width > min(_NARROW_UNITS * unit, 32 * len(ends)):
        return "gather_tiles", options, band, items
    widths = ",".join(str((end - begin) // unit) for begin, end in pairwise([0, *ends]))
    options += (
        f" -DUNIT={'ulong' if unit == 8 else UNIT_TYPES[unit]} -DWIDTHS={widths}"
        f" -DCOUNT={len(ends)} -DPITCH={width // unit}"
    )
    return "gather_narrow", options, band, items
