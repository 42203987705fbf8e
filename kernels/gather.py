"""Laying dense buffers side by side, with one launch for many of them.

The target is `rows` rows, and each source gives a run of bytes to every row. A launch takes whole
slabs as its arguments and a table of the sources by value, so nothing is uploaded or waited for.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from math import gcd, prod
from pathlib import Path
from typing import Any

from memruntime.allocators.blocks import Block
from memruntime.allocators.pool import round_up
from memruntime.device import Device
from memruntime.kernels.dispatch import gpu_group, translated
from memruntime.scopes import GLOBAL
from memruntime.storage import BUFFER, UPDATE, Access
from memruntime.strided import UNIT_TYPES
from memruntime.tensor import Tensor

SOURCE = Path(__file__).with_suffix(".cl")

# As gather.cl has them. With these, the arguments fit the 1,024 bytes that every device allows.
_SLABS, _SOURCES, _SLAB_SHIFT = 16, 64, 56
_PLAN = struct.Struct(f"5q{_SOURCES}q{_SOURCES}I")
_MAX_WIDTH = (1 << 31) - 1
_CPU_TILE_BYTES = 16 << 10
_CPU_ITEM_TILES = 16
_NARROW_UNITS = 16
_GPU_BANDS = 4


def gather(target: Tensor, sources: Sequence[Tensor], axis: int) -> list[tuple[int, Tensor]]:
    """Concatenate into a dense target. Returns the sources that are left, each with its position."""
    shape, device = target.layout.shape, target.storage.allocator.device
    rows, step = prod(shape[:axis]), prod(shape[axis + 1 :]) * target.layout.dtype.itemsize
    # The driver's own copy is the best for a long run, and needs nothing compiled.
    widest = _MAX_WIDTH if rows > 1 else device.paths.large_bytes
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
                _launch(device, access.block, start, rows, column, pointers, places, ends)
    return left


def _launch(
    device: Device,
    target: Block,
    offset: int,
    rows: int,
    pitch: int,
    pointers: list[Any],
    places: list[int],
    ends: list[int],
) -> None:
    start, width, group = target.offset + offset, ends[-1], gpu_group(device)
    whole_rows = width == pitch or rows == 1
    if group:
        unit = gcd(16, start, pitch, *places, *ends)
        lanes = 16 // unit if whole_rows and start % 16 == 0 else 1
        band = min(rows, round_up(-(-rows // _GPU_BANDS), lanes))
        index = "uint" if band * width // unit < 1 << 31 else "ulong"
        name, items = "gather_vectors", round_up(-(-band * width // (unit * lanes)), group)
        options = f"-DUNIT={UNIT_TYPES[unit]} -DLANES={lanes} -DBANDS={_GPU_BANDS} -DINDEX={index}"
    else:
        band = max(1, _CPU_TILE_BYTES // width)
        items = -(-rows // (band * _CPU_ITEM_TILES)) * -(
            -width // (_CPU_TILE_BYTES * _CPU_ITEM_TILES)
        )
        name, options = "gather_tiles", ""
        if whole_rows and rows * width >= device.paths.large_bytes:  # worth a build of its own
            unit = gcd(8, start, *places, *ends)
            if width <= _NARROW_UNITS * unit:
                widths = ",".join(
                    str((b - a) // unit) for a, b in zip([0, *ends], ends, strict=False)
                )
                scalar = "ulong" if unit == 8 else UNIT_TYPES[unit]
                name = "gather_narrow"
                options = (
                    f"-DUNIT={scalar} -DWIDTHS={widths} -DCOUNT={len(ends)} -DPITCH={width // unit}"
                )
        options += f" -DTILES={_CPU_ITEM_TILES} -DCOLUMNS={_CPU_TILE_BYTES * _CPU_ITEM_TILES}"
    unused = [0] * (_SOURCES - len(ends))
    plan = _PLAN.pack(start, rows, pitch, band, len(ends), *places, *unused, *ends, *unused)
    memories = [target.slab.memory.pointer, *pointers, *pointers[:1] * (_SLABS - len(pointers))]
    kernels = device.builtins.get(SOURCE, name, options)
    kernels.launch(device.queue, (items,), (group or 1,), memories, plan)
    device.traffic.copied_bytes += rows * width
