"""Laying dense buffers side by side, with one launch for many of them.

The target is `rows` rows, and each source gives a run of bytes to every row. A launch takes whole
slabs as its arguments and a table of the sources by value, so nothing is uploaded or waited for.
"""

import functools
import struct
from collections.abc import Sequence
from itertools import pairwise
from math import gcd, prod
from typing import Any, NamedTuple

from memruntime.allocators.pool import round_up
from memruntime.device.device import Device
from memruntime.device.kernels import Bound, enqueue, source_beside
from memruntime.kernels.ops.launching import Region, as_dense
from memruntime.layout.layout import Layout
from memruntime.storage.commands import COPIES, Action
from memruntime.storage.heap import Heap
from memruntime.storage.storage import View
from memruntime.transfer.actions import copy_blocks
from memruntime.transfer.buffers import UNIT_TYPES

SOURCE = source_beside(__file__)

# As gather.cl has them. With these, the arguments fit the 1,024 bytes that every device allows.
_SLABS, _SOURCES, _SLAB_SHIFT = 16, 64, 56
_FEW_SLABS = 4  # each argument costs its launch time, used or not
_MAX_WIDTH = (1 << 31) - 1
_CPU_TILE_BYTES = 16 << 10
_CPU_ITEM_TILES = 16
_CPU_COLUMNS = _CPU_TILE_BYTES * _CPU_ITEM_TILES
_NARROW_UNITS = 64  # in a row
_NARROW_SOURCES = 8  # more, read in step, evict each other from the cache
_GPU_SHAPES = {1: (8, 8), 2: (4, 4), 4: (4, 2), 8: (2, 4), 16: (1, 4)}  # unit: lanes, bands
_GPU_LONG_RUN = 16  # times `large_bytes`
_FEW = 4  # inputs, up to which each is copied straight to its part of an image
_PLANS = [  # by the number of sources
    struct.Struct(f"5q{n}q{8 * (_SOURCES - n)}x{n}I{4 * (_SOURCES - n)}x")
    for n in range(_SOURCES + 1)
]


class _Table(NamedTuple):
    """The sources of one launch, which begin at byte `first` of each row."""

    first: int
    buffers: list[Any]
    places: list[int]
    ends: list[int]


def _bind(blocks: list[Any], views: Sequence[View], axis: int) -> Bound | None:
    device, target = views[0].storage.allocator.device, (blocks[0], views[0].layout)
    if blocks[0].slab.image is not None or not target[1].contiguous:
        return None
    tables, left = _tables(device, target[1], blocks[1:], views[1:], axis)
    return None if left or len(tables) > 1 else _bound(device, target, axis, tables[0])


def _run(blocks: list[Any], views: Sequence[View], axis: int) -> None:
    heap, block, layout = views[0].storage.allocator, blocks[0], views[0].layout
    if block.slab.image is None and layout.contiguous:
        _gather(heap, (block, layout), blocks[1:], views[1:], axis)
    elif len(views) <= 1 + _FEW and _are_rectangles(block, layout, axis):
        start = 0
        for source, view in zip(blocks[1:], views[1:], strict=True):
            _copy(heap, (block, layout), axis, start, (source, view.layout))
            start += view.layout.shape[axis]
    else:
        with as_dense(heap, (block, layout), written=True) as target:
            _gather(heap, target, blocks[1:], views[1:], axis)


def _gather(
    heap: Heap, target: Region, blocks: list[Any], views: Sequence[View], axis: int
) -> None:
    tables, left = _tables(heap.device, target[1], blocks, views, axis)
    while tables:
        enqueue(heap.device.queue, _bound(heap.device, target, axis, tables.pop()))
    for start, source in left:
        _copy(heap, target, axis, start, source)


def _copy(heap: Heap, target: Region, axis: int, start: int, source: Region) -> None:
    part = (slice(None),) * axis + (slice(start, start + source[1].shape[axis]),)
    copy_blocks(heap, target[0], target[1][part], *source)


def _are_rectangles(block: Any, layout: Layout, axis: int) -> bool:
    """Whether each input is whole rows or whole columns of the image."""
    above, is_channels = prod(layout.shape[:axis]), axis == layout.ndim - 1 > 1
    rows = layout.nbytes // block.slab.image.row_bytes if block.slab.image else above
    return above == 1 or (above == rows and not is_channels)


def _reach(block: Any) -> tuple[Any, int]:
    """The whole slab, which then serves all its blocks, unless another queue may use a part."""
    slab = block.slab
    slab.after = None
    return slab.place(block) if slab.lent else (slab.buffer, block.offset)


def _tables(
    device: Device, whole: Layout, blocks: list[Any], views: Sequence[View], axis: int
) -> tuple[list[_Table], list[tuple[int, Region]]]:
    """Also the sources that no launch can take, each with its position on the axis."""
    step, widest = prod(whole.shape[axis + 1 :]) * whole.dtype.itemsize, _MAX_WIDTH
    if device.group and prod(whole.shape[:axis]) == 1:  # the driver's copy is best for a long run
        widest = device.paths.large_bytes * _GPU_LONG_RUN
    tables, left = [], []
    numbers: dict[int, int] = {}  # of the last table's buffers
    room = column = first = 0
    for block, view in zip(blocks, views):  # noqa: B905 - it is faster
        layout = view.layout
        width = layout.shape[axis] * step
        if block.slab.image is not None or width > widest or not layout.contiguous:
            left.append((column // step, (block, layout)))
            room = 0
        else:
            buffer, start = _reach(block)
            number = numbers.get(id(buffer))
            is_full = not room or (number is None and len(numbers) == _SLABS)
            if is_full or column + width - first > _MAX_WIDTH:
                room, first, number, numbers = _SOURCES, column, None, {}
                tables.append(table := _Table(first, [], [], []))
                _, buffers, places, ends = table
            if number is None:
                number = numbers[id(buffer)] = len(numbers) << _SLAB_SHIFT
                buffers.append(buffer)
            places.append(number + start + layout.offset)
            ends.append(column + width - first)
            room -= 1
        column += width
    return tables, left


def _bound(device: Device, target: Region, axis: int, table: _Table) -> Bound:
    (block, layout), (first, buffers, places, ends) = target, table
    buffer, start = _reach(block)
    rows, start, width = prod(layout.shape[:axis]), start + layout.offset + first, ends[-1]
    pitch = layout.nbytes // rows
    whole_rows = width == pitch or rows == 1
    if device.group:
        unit = gcd(16, start, pitch, *places, *ends)
        name, options, band, items = _for_gpu(rows, width, unit, start % 16 == 0 and whole_rows)
    else:
        worth_a_build = whole_rows and rows * width >= device.paths.large_bytes
        unit = gcd(8, start, *places, *ends) if worth_a_build else 0
        name, options, band, items = _for_cpu(rows, tuple(ends), unit)
        options += " -DSTREAM" * (rows * width >= device.streamer.from_bytes)
    plan = _PLANS[len(ends)].pack(start, rows, pitch, band, len(ends), *places, *ends)
    slabs = _FEW_SLABS if len(buffers) <= _FEW_SLABS else _SLABS
    kernels = device.builtins.get(SOURCE, name, f"{options} -DSLABS={slabs}")
    group = device.group_for(kernels) if device.group else 1
    memories = [buffer, *buffers, *buffers[:1] * (slabs - len(buffers))]
    return kernels.bind(((round_up(items, group),), (group,), None), memories, plan)


GATHER = Action("concat", _run, COPIES, _bind)
JOIN = Action("concat", _run, COPIES, _bind, joins=True)


@functools.lru_cache(maxsize=256)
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


@functools.lru_cache(maxsize=256)
def _for_cpu(rows: int, ends: tuple[int, ...], unit: int) -> tuple[str, str, int, int]:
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
