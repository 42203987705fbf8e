"""To and from (N, ceil(C / 4), H, W, 4), the blocked layout that texture kernels use."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from memruntime.device.device import Device
from memruntime.device.kernels import Bound, enqueue, source_beside
from memruntime.errors import ArgumentError, DTypeError
from memruntime.kernels.batch import Spec
from memruntime.kernels.context import KernelContext
from memruntime.kernels.ops.launching import Function, Region, as_dense, is_dense_buffer
from memruntime.kernels.protocol import Kernel, Requirements, only_input
from memruntime.layout.dtypes import Array
from memruntime.layout.layout import Layout, layout_of
from memruntime.layout.scopes import GLOBAL
from memruntime.layout.strides import Shape, integer
from memruntime.storage.commands import READ, REPLACE, Action
from memruntime.storage.storage import View
from memruntime.tensor import Tensor
from memruntime.transfer import images
from memruntime.transfer.bounds import exact_rect
from memruntime.transfer.imagekernels import Planes

_SOURCE = source_beside(__file__)
_CPU_RUN = 16
_PLAN = struct.Struct("5q")
_BITS = {1: "uchar", 2: "ushort", 4: "uint", 8: "ulong"}
_CPU_TILES = {"NCHW": 4096, "NHWC": 128}
_GPU_TILES = {"NCHW": 32, "NHWC": 8}
_TEXTURE = "global.texture"


class Pack(Kernel):
    """`pack(x, order="NCHW")` blocks a rank-4 tensor, and fills the spare channels with zeros."""

    repeatable = True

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
        return Requirements(result)

    def run(
        self,
        context: KernelContext,
        outputs: list[Tensor],
        inputs: list[Tensor],
        order: str = "NCHW",
        scope: str = _TEXTURE,
        normalized: bool = False,
    ) -> None:
        _submit(outputs[0], inputs[0], "pack", order)

    @staticmethod
    def reference(array: Array, order: str = "NCHW") -> Array:
        planar = array.transpose([order.index(axis) for axis in "NCHW"])
        count, channels, height, width = planar.shape
        padded = np.pad(planar, [(0, 0), (0, -channels % 4), (0, 0), (0, 0)])
        return np.moveaxis(padded.reshape(count, -(-channels // 4), 4, height, width), 2, -1).copy()


class Unpack(Kernel):
    """`unpack(x, channels, order="NCHW")` undoes `pack`."""

    repeatable = True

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
        return Requirements(result)

    def run(
        self,
        context: KernelContext,
        outputs: list[Tensor],
        inputs: list[Tensor],
        channels: int,
        order: str = "NCHW",
        scope: str = GLOBAL,
    ) -> None:
        _submit(outputs[0], inputs[0], "unpack", order)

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


def _submit(result: Tensor, given: Tensor, name: str, order: str) -> None:
    if result.size:
        runtime = result.storage.allocator.runtime
        runtime.submit(_ACTIONS[name], (result, given), (REPLACE, READ), (name, order))


def _bound(device: Device, target: Region, source: Region, name: str, order: str) -> Bound:
    plain, blocked = (source[1], target[1]) if name == "pack" else (target[1], source[1])
    count, channels, height, width = _reordered(plain.shape, order, "NCHW")
    on_gpu, itemsize = bool(device.group), plain.dtype.itemsize
    tile, sharers = (_GPU_TILES[order],) * 2 if on_gpu else (_CPU_TILES[order], 1)
    blocks, tiles = -(-channels // 4), -(-height * width // tile)
    items, aligned = count * tiles * blocks * sharers, blocked.offset % (4 * itemsize) == 0
    options = (
        f"-DT={_BITS[itemsize]} -D{order} -DTILE={tile} -DSHARERS={sharers} "
        f"-DVECTORS={int(on_gpu and aligned)} -DINDEX={'uint' if items < 1 << 31 else 'ulong'}"
    )
    plan = _PLAN.pack(items, height * width, channels, blocks, tiles)
    return Function.of(device, _SOURCE, name, options, _CPU_RUN).bind(items, target, source, plan)


def _bind(blocks: list[Any], views: Sequence[View], detail: Any) -> Bound | None:
    target, source = ((block, view.layout) for block, view in zip(blocks, views, strict=True))
    dense = is_dense_buffer(*target) and is_dense_buffer(*source)
    return _bound(views[0].storage.allocator.device, target, source, *detail) if dense else None


def _run(blocks: list[Any], views: Sequence[View], detail: Any) -> None:
    heap, (name, order) = views[0].storage.allocator, detail
    target, source = ((block, view.layout) for block, view in zip(blocks, views, strict=True))
    ends = (source, target) if name == "pack" else (target, source)
    if not (order == "NCHW" and _through_image(heap.device, *ends, inward=name == "pack")):
        with as_dense(heap, source, False) as source, as_dense(heap, target, True) as target:
            enqueue(heap.device.queue, _bound(heap.device, target, source, name, order))


def _through_image(device: Device, planar: Region, blocked: Region, inward: bool) -> bool:
    """A GPU's image kernels do it in one pass, with no buffer in between."""
    slab, (_, channels, height, width) = blocked[0].slab, planar[1].shape
    if slab.image is None or not is_dense_buffer(*planar):
        return False
    whole, format = slab.image.whole, slab.image.format
    alike = (whole.width, format.channels, format.dtype) == (width, 4, blocked[1].dtype)
    if not alike or exact_rect(slab, blocked[1]) != whole:
        return False
    planes = Planes(height, channels, 0, channels - 1)
    return images.with_planes(device, slab, whole, planes, planar[0], planar[1].offset, inward)


_ACTIONS = {name: Action(name, _run, bind=_bind) for name in ("pack", "unpack")}
pack, unpack = Pack(), Unpack()
