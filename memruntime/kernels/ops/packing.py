"""To and from (N, ceil(C / 4), H, W, 4), the blocked layout that texture kernels use."""

from __future__ import annotations

import struct
from pathlib import Path

import numpy as np

from memruntime.device.device import gpu_group
from memruntime.errors import ArgumentError, DTypeError
from memruntime.kernels.batch import Spec
from memruntime.kernels.context import KernelContext
from memruntime.kernels.ops.dispatch import Function, launch, translated
from memruntime.kernels.ops.staging import as_buffer, filled, scratch_for
from memruntime.kernels.protocol import Kernel, Requirements, only_input
from memruntime.layout.dtypes import Array
from memruntime.layout.layout import Layout, layout_of
from memruntime.layout.scopes import GLOBAL
from memruntime.layout.strides import Shape, integer
from memruntime.storage.storage import BUFFER, IMAGE, READ, REPLACE, Access
from memruntime.tensor import Tensor
from memruntime.transfer.imagekernels import Planes

_SOURCE = Path(__file__).with_suffix(".cl")
_PACK, _UNPACK = (Function(_SOURCE, name, cpu_run=16) for name in ("pack", "unpack"))
_PLAN = struct.Struct("5q")
_BITS = {1: "uchar", 2: "ushort", 4: "uint", 8: "ulong"}
_CPU_TILES = {"NCHW": 4096, "NHWC": 128}
_GPU_TILES = {"NCHW": 32, "NHWC": 8}
_TEXTURE = "global.texture"


class Pack(Kernel):
    """`pack(x, order="NCHW")` blocks a rank-4 tensor, and fills the spare channels with zeros."""

    def setup(
        self,
        context: KernelContext,
        inputs: list[Spec],
        order: str = "NCHW",
        scope: str = _TEXTURE,
        normalized: bool = False,
    ) -> Requirements:
        source = _checked_input(self, inputs, order, rank=4)
        count, channels, height, width = _reordered(source.shape, order, "NCHW")
        shape = count, -(-channels // 4), height, width, 4
        result = layout_of(shape, source.dtype, scope, 0, normalized)
        return Requirements(result, scratch_for(source, result))

    def run(
        self,
        context: KernelContext,
        outputs: list[Tensor],
        inputs: list[Tensor],
        order: str = "NCHW",
        scope: str = _TEXTURE,
        normalized: bool = False,
    ) -> None:
        _move(_PACK, context, outputs[0], inputs[0], inputs[0].shape, order)

    @staticmethod
    def reference(array: Array, order: str = "NCHW") -> Array:
        planar = array.transpose([order.index(axis) for axis in "NCHW"])
        count, channels, height, width = planar.shape
        padded = np.pad(planar, [(0, 0), (0, -channels % 4), (0, 0), (0, 0)])
        return np.moveaxis(padded.reshape(count, -(-channels // 4), 4, height, width), 2, -1).copy()


class Unpack(Kernel):
    """`unpack(x, channels, order="NCHW")` undoes `pack`."""

    def setup(
        self,
        context: KernelContext,
        inputs: list[Spec],
        channels: int,
        order: str = "NCHW",
        scope: str = GLOBAL,
    ) -> Requirements:
        source = _checked_input(self, inputs, order, rank=5)
        count, blocks, height, width, lanes = source.shape
        if lanes != 4 or -(-integer(channels, "channels") // 4) != blocks:
            raise ArgumentError(
                f"unpack: shape {source.shape} does not hold {channels} channels; "
                f"they pack to (N, {-(-channels // 4)}, H, W, 4)"
            )
        shape = _reordered((count, channels, height, width), "NCHW", order)
        result = layout_of(shape, source.dtype, scope)
        return Requirements(result, scratch_for(source, result))

    def run(
        self,
        context: KernelContext,
        outputs: list[Tensor],
        inputs: list[Tensor],
        channels: int,
        order: str = "NCHW",
        scope: str = GLOBAL,
    ) -> None:
        _move(_UNPACK, context, outputs[0], inputs[0], outputs[0].shape, order)

    @staticmethod
    def reference(array: Array, channels: int, order: str = "NCHW") -> Array:
        count, blocks, height, width, _ = array.shape
        planar = np.moveaxis(array, -1, 2).reshape(count, 4 * blocks, height, width)[:, :channels]
        return planar.transpose(["NCHW".index(axis) for axis in order]).copy()


def _reordered(shape: Shape, order: str, wanted: str) -> Shape:
    return tuple(shape[order.index(axis)] for axis in wanted)


def _checked_input(kernel: Kernel, inputs: list[Spec], order: str, rank: int) -> Layout:
    source = only_input(kernel, inputs)
    if order not in ("NCHW", "NHWC"):
        raise ArgumentError(f"{kernel}: unknown order {order!r}; use 'NCHW' or 'NHWC'")
    if isinstance(source, tuple) or source.ndim != rank:
        found = "a batch" if isinstance(source, tuple) else f"shape {source.shape}"
        raise ArgumentError(f"{kernel} takes a tensor of rank {rank}, not {found}; reshape it")
    if source.dtype.itemsize not in _BITS:
        raise DTypeError(f"{kernel} takes items of 1, 2, 4 or 8 bytes, not {source.dtype}")
    return source


def _move(
    function: Function,
    context: KernelContext,
    result: Tensor,
    given: Tensor,
    shape: Shape,
    order: str,
) -> None:
    """`shape` is that of the side that is not blocked."""
    if not result.size:
        return
    count, channels, height, width = _reordered(shape, order, "NCHW")
    plain, blocked = (given, result) if function is _PACK else (result, given)
    if order == "NCHW" and _move_through_image(plain, blocked, inward=function is _PACK):
        return
    source, target = filled(as_buffer(context, given), given), as_buffer(context, result)
    on_gpu, itemsize = gpu_group(context._allocator.device), result.dtype.itemsize
    tile, sharers = (_GPU_TILES[order],) * 2 if on_gpu else (_CPU_TILES[order], 1)
    blocks, tiles = -(-channels // 4), -(-height * width // tile)
    items = count * tiles * blocks * sharers
    aligned = (target if function is _PACK else source).offset % (4 * itemsize) == 0
    options = (
        f"-DT={_BITS[itemsize]} -D{order} -DTILE={tile} -DSHARERS={sharers} "
        f"-DVECTORS={int(on_gpu and aligned)} -DINDEX={'uint' if items < 1 << 31 else 'ulong'}"
    )
    plan = _PLAN.pack(items, height * width, channels, blocks, tiles)
    launch(context, function, options, items, source, target, plan)
    filled(result, target)


def _move_through_image(planar: Tensor, blocked: Tensor, inward: bool) -> bool:
    """A GPU's image kernels do it in one pass, with no buffer in between."""
    images, layout = blocked.storage.allocator.images, planar.layout
    if blocked.scope != _TEXTURE or layout.scope != GLOBAL or not layout.contiguous:
        return False
    mirror = blocked._own_image()
    if mirror is None or mirror.aliased:
        return False
    _, channels, height, _ = layout.shape
    intents = (READ, REPLACE) if inward else (REPLACE, READ)
    with translated:
        if not images.suits_planes(mirror, mirror.whole, layout.offset, inward):
            return False
        with Access(planar, intents[0], BUFFER) as access, Access(blocked, intents[1], IMAGE):
            planes = Planes(height, channels, 0, channels - 1)
            images.with_planes(mirror, mirror.whole, planes, access.block, layout.offset, inward)
    return True


pack, unpack = Pack(), Unpack()
