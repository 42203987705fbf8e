"""Copying between two strided regions of buffers, as one driver copy or one launch."""

import functools
import struct
from math import gcd, prod
from typing import Any, NamedTuple

from memruntime.device.device import Device
from memruntime.device.kernels import Grid, enqueue, source_beside
from memruntime.layout.form import Form
from memruntime.layout.layout import Layout
from memruntime.layout.strides import merged_axes

SOURCE = source_beside(__file__)
UNIT_TYPES = {1: "uchar", 2: "ushort", 4: "uint", 8: "ulong", 16: "uint4"}

_STARTS = struct.Struct("2q")
_ELEMENTS_PER_ITEM = 4
_CPU_RANK = 6  # one build serves all ranks up to this
_CPU_TILE_BYTES = 64 << 10
_TURNED_TILE = 128, 128
_WORTH_A_BUILD = 1 << 20  # bytes from which a CPU copy gets a kernel of its own
_WORTH_STREAMING = 256  # bytes in a row

Axis = tuple[int, int, int]  # length, target stride, source stride


class _Plan(NamedTuple):
    target_shift: int
    source_shift: int
    unit: int = 0  # 0: both sides are one run of bytes
    options: str = ""
    grid: Grid = (), None, None
    packed: bytes = b""


def copy_regions(device: Device, target: Any, to: Layout, source: Any, of: Layout) -> None:
    """The layouts have one shape and item size, and the regions have no byte in common."""
    target_buffer, target_start = target.slab.place(target)
    source_buffer, source_start = source.slab.place(source)
    target_start += to.offset
    source_start += of.offset
    if not (to.contiguous and of.contiguous):
        alignment, group = gcd(16, target_start, source_start), device.group
        streamed = to.nbytes >= device.streamer.from_bytes
        while (plan := _plan(to.form, of.form, alignment, group, streamed)).unit:
            kernels = device.builtins.get(SOURCE, "copy", plan.options)
            if group > kernels.group_limit:
                group = device.group_for(kernels)
                continue
            starts = _STARTS.pack(
                (source_start + plan.source_shift) // plan.unit,
                (target_start + plan.target_shift) // plan.unit,
            )
            bound = kernels.bind(plan.grid, (source_buffer, target_buffer), starts + plan.packed)
            enqueue(device.queue, bound)
            return
        target_start += plan.target_shift
        source_start += plan.source_shift
    device.streamer.copy_buffer(target_buffer, target_start, source_buffer, source_start, to.nbytes)


@functools.lru_cache(maxsize=1024)
def _plan(target: Form, source: Form, alignment: int, group: int, streamed: bool) -> _Plan:
    """`group` is the work-group size on a GPU, and 0 on a CPU."""
    shape, to, of, itemsize = target.shape, target.strides, source.strides, target.dtype.itemsize
    target_shift = source_shift = 0
    forward = []
    for length, target_step, source_step in zip(shape, to, of, strict=True):
        if target_step < 0:
            target_shift += target_step * (length - 1)
            source_shift += source_step * (length - 1)
            target_step, source_step = -target_step, -source_step
        forward.append((length, target_step, source_step))
    forward.sort(key=lambda axis: -axis[1])
    # An element is itself an axis of bytes, so any dtype widens to the best unit.
    axes = merged_axes(*zip(*forward, (itemsize, 1, 1), strict=True))[::-1]
    run = axes.pop(0)[0] if axes and axes[0][1:] == (1, 1) else 1
    if not axes:
        return _Plan(target_shift, source_shift)
    unit = gcd(alignment, run, target_shift, source_shift, *(s for a in axes for s in a[1:]))
    axes = [(length, a // unit, b // unit) for length, a, b in axes]
    if run > unit:
        axes.insert(0, (run // unit, 1, 1))
    count = prod(axis[0] for axis in axes)
    options, items, tile = (_shape_for_gpu if group else _shape_for_cpu)(axes, unit, group)
    options += " -DSTREAM" * (streamed and not group and run >= _WORTH_STREAMING)
    index = "uint" if group and count < 1 << 31 else "ulong"
    lengths, target_steps, source_steps = zip(*axes, strict=True)
    fields = count, *tile, *lengths, *source_steps, *target_steps
    return _Plan(
        target_shift,
        source_shift,
        unit,
        f"-DUNIT={UNIT_TYPES[unit]} -DRANK={len(axes)} -DINDEX={index} {options}",
        ((items,), (group or 1,), None),
        struct.pack(f"{len(fields)}q", *fields),
    )


def _bring_crossing_axis_forward(axes: list[Axis], at_least: int) -> bool:
    """Make the source's fastest axis the second, if the source does not run along the first."""
    fastest = min(range(len(axes)), key=lambda k: abs(axes[k][2]) or 1 << 62)
    if not fastest or not axes[0][2] or min(axes[0][0], axes[fastest][0]) < at_least:
        return False
    axes.insert(1, axes.pop(fastest))
    return True


def _tiles(axes: list[Axis], tile: tuple[int, int]) -> int:
    return -(-axes[0][0] // tile[0]) * -(-axes[1][0] // tile[1]) * prod(a[0] for a in axes[2:])


def _shape_for_gpu(axes: list[Axis], unit: int, group: int) -> tuple[str, int, tuple[int, int]]:
    if group % 32 == 0 and _bring_crossing_axis_forward(axes, at_least=12):
        side = 64 if unit <= 4 else 32
        return f"-DSIDE={side} -DGROUP={group}", _tiles(axes, (side, side)) * group, (side, side)
    groups = -(-prod(axis[0] for axis in axes) // (group * _ELEMENTS_PER_ITEM))
    return f"-DEACH={_ELEMENTS_PER_ITEM} -DGROUP={group}", groups * group, (0, 0)


def _shape_for_cpu(axes: list[Axis], unit: int, group: int) -> tuple[str, int, tuple[int, int]]:
    crossing = _bring_crossing_axis_forward(axes, at_least=2)
    if len(axes) > 2 and axes[0][0] * axes[1][0] < 64:  # too small a tile to pay for finding it
        axes.insert(1, axes.pop(max(range(1, len(axes)), key=lambda k: axes[k][0])))
    axes += [(1, 0, 0)] * (_CPU_RANK - len(axes))
    (length0, to0, from0), (length1, to1, from1) = axes[:2]
    large = prod(axis[0] for axis in axes) * unit >= _WORTH_A_BUILD
    options = "-DTILES"
    if crossing and min(length0, length1) >= 8:
        tile = _TURNED_TILE
        if large and to0 == from1 == 1 and unit < 16:
            options += f" -DROW={UNIT_TYPES[unit]}16"
    else:
        units = _CPU_TILE_BYTES // unit // (4 if crossing or length0 < 8 else 1)
        first = max(min(length0, max(1, units // length1) if crossing else units), min(length0, 8))
        tile = first, max(1, units // first)
        if large and (to0, from0, length0 < 8) != (1, 1, False):
            fixed = {"TO0": to0, "FROM0": from0, "COUNT0": length0}
            if length0 < 8:
                fixed.update(TO1=to1, FROM1=from1)
            options += "".join(f" -D{name}={n}" for name, n in fixed.items() if abs(n) < 8)
    return options, _tiles(axes, tile), tile
