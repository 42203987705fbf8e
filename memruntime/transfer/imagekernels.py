"""Launching the kernels of images.cl, and finding out for which formats they are bit-exact."""

import functools
import struct
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from memruntime.device import driver, verdicts
from memruntime.device.device import Device
from memruntime.device.formats import Format
from memruntime.device.images import ImageShape, Rect, create_image
from memruntime.device.kernels import enqueue, source_beside
from memruntime.errors import BuildError
from memruntime.layout.dtypes import Array, as_bytes, raw_dtype
from memruntime.layout.scopes import LAYERS, TEXTURE, VOLUME
from memruntime.transfer.buffers import UNIT_TYPES

SOURCE = source_beside(__file__, "images.cl")

_MOVE = struct.Struct("2q14i")
_CPU_RUN = 8192
_PROBE_SIDE = 256  # room for every 16-bit pattern in one channel
_KINDS = {TEXTURE: "2", VOLUME: "3", LAYERS: "ARRAY"}
_MOST_GROUP_ROWS = 1 << 15  # NVIDIA allows 65,535 groups along the second axis

Place = tuple[Any, int]  # a buffer, and an offset in it


class Planes(NamedTuple):
    """A buffer that holds each channel as a plane: see PLANAR in images.cl."""

    height: int
    in_group: int
    first: int
    last: int


def repack(
    device: Device, name: str, format: Format, rect: Rect, source: Place, target: Place
) -> None:
    """`pad` or `unpad` from one buffer to another."""
    unit, run = format.dtype.itemsize, 1 if device.group else _CPU_RUN
    kernels = device.builtins.get(SOURCE, name, f"{_channel_options(format)} -DRUN={run}")
    group = device.group_for(kernels) if device.group else 1
    groups = -(-rect.width * rect.height // (run * group))
    move = _MOVE.pack(source[1] // unit, target[1] // unit, *rect[2:], *[0] * 12)
    grid = (groups * group,), (group,), None
    enqueue(device.queue, kernels.bind(grid, (source[0], target[0]), move))


def suit(device: Device, name: str, shape: ImageShape, rect: Rect, offset: int = 0) -> bool:
    """Whether `store`, `load` or `transfer` is exact here, and faster than the driver's copy."""
    paths, format = device.paths, shape.format
    if not paths.image_kernels:
        return False
    worthwhile = paths.small_bytes if format.padded else paths.large_bytes
    alignment = format.dtype.itemsize if format.channels == 3 else format.texel_bytes
    if rect.width * rect.height * format.texel_bytes < worthwhile or offset % alignment:
        return False
    if (format, shape.kind) not in device.exact_kernels:
        device.exact_kernels[format, shape.kind] = _exact_kernels(device, format, shape.kind)
    return name in device.exact_kernels[format, shape.kind]


def launch(
    device: Device,
    name: str,
    shape: ImageShape,
    ends: tuple[Any, Any],
    rect: Rect,
    offset: int = 0,
    source: tuple[ImageShape, Rect] | None = None,
    planes: Planes | None = None,
    queue: cl.CommandQueue | None = None,
) -> None:
    """`ends` are the source and the target. `offset` is the buffer's, whichever side it is on."""
    format, (other, other_rect) = shape.format, source or (shape, rect)
    options = _options(format, other.kind, shape.kind, planes is not None)
    kernels = device.builtins.get(SOURCE, name, options)
    each, group = _texels_per_item(format), device.group_for(kernels)
    # Images are stored in tiles, so squarish groups beat rows by a factor of two.
    rows = min(16, 1 << (rect.height - 1).bit_length(), group)
    columns, down = group // rows, -(-rect.height // rows)
    deep = -(-down // _MOST_GROUP_ROWS)
    size = -(-rect.width // (columns * each)) * columns, -(-down // deep) * rows, deep
    start = offset // format.dtype.itemsize
    others = *other_rect[:3], *(planes or (0, 0, 0, 0)), shape.extent[1], other.extent[1], 0
    move = _MOVE.pack(start, start, *rect[2:], *rect[:2], *others)
    enqueue(queue or device.queue, kernels.bind((size, (columns, rows, 1), None), ends, move))


def _exact_kernels(device: Device, format: Format, kind: str) -> frozenset[str]:
    if kind == VOLUME and "cl_khr_3d_image_writes" not in device.cl.extensions:
        return frozenset()
    version = zlib.crc32(Path(SOURCE).read_bytes())
    try:
        return frozenset(
            name
            for name in ("store", "transfer", "load")
            if verdicts.remembered(
                device.cl,
                f"{name} {_options(format, kind, kind, False)}",
                functools.partial(_reproduces, device, name, format, kind),
                version=version,
            )
        )
    except BuildError:
        return frozenset()


def _reproduces(device: Device, name: str, format: Format, kind: str) -> bool:
    """Run the kernel on every troublesome bit pattern, against the driver's own copies."""
    extent = (_PROBE_SIDE, _PROBE_SIDE) if kind == TEXTURE else (_PROBE_SIDE, _PROBE_SIDE // 4, 4)
    shape, queue, origin = ImageShape.of(format, kind, extent), device.new_queue(), (0, 0, 0)
    dense = as_bytes(np.repeat(_patterns(format.dtype.itemsize), format.channels))
    stored = as_bytes(format.pad(dense)) if format.padded else dense
    flags = cl.mem_flags.READ_WRITE

    def filled(is_image: bool, data: Array) -> Any:
        if not is_image:
            return driver.create_buffer(device.context, flags | cl.mem_flags.COPY_HOST_PTR, 0, data)
        image = create_image(device.context, flags, shape)
        driver.write_image(queue, image, origin, extent, data)
        return image

    wanted = dense if name == "load" else stored
    seen = ~wanted
    source = filled(name != "store", dense if name == "store" else stored)
    target = filled(name != "load", seen)
    launch(device, name, shape, (source, target), shape.whole, queue=queue)
    if name == "load":
        driver.read_buffer(queue, target, seen)
    else:
        driver.read_image(queue, target, origin, extent, seen)
    return bool((seen == wanted).all())


def _patterns(itemsize: int) -> Array:
    """All patterns of 8 and 16 bits. Of 32, each upper half: so all kinds of NaN and denormal."""
    counting = np.arange(_PROBE_SIDE**2, dtype=np.uint32)
    if itemsize == 4:
        counting = counting << 16 | (counting * 40503 & 0xFFFF) * (counting & 0x7F != 0)
    return counting.astype(raw_dtype(itemsize))


def _texels_per_item(format: Format) -> int:
    return min(4, 16 // format.stored_texel_bytes)


@functools.lru_cache(maxsize=256)
def _channel_options(format: Format) -> str:
    return (
        f"-DT={UNIT_TYPES[format.dtype.itemsize]} -DCHANNELS={format.channels} "
        f"-DSTORED={format.stored} -DONE={format.one}"
    )


@functools.lru_cache(maxsize=256)
def _options(format: Format, source: str, target: str, planar: bool) -> str:
    dtype = format.dtype
    number = UNIT_TYPES[dtype.itemsize].removeprefix("u" if dtype.kind == "i" else "")
    if dtype.kind == "f":
        kind = f"-D{dtype.name.upper()}"
    elif format.normalized:
        kind = f"-DNUMBER={number} -DSCALE={format.one}.0f"
    else:
        kind = f"-DNUMBER={number} -DWHOLE={'int' if dtype.kind == 'i' else 'uint'}"
    return (
        f"{_channel_options(format)} {kind} -DACCESS={format.access} -DEACH={_texels_per_item(format)}"
        f" -DSOURCE={_KINDS[source]} -DTARGET={_KINDS[target]}{' -DPLANAR' * planar}"
    )
