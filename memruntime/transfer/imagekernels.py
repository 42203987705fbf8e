"""Launching the kernels of images.cl, and finding out for which formats they are bit-exact."""

from __future__ import annotations

import functools
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from memruntime.device import driver
from memruntime.device.device import Device
from memruntime.device.formats import Format
from memruntime.errors import BuildError
from memruntime.layout.dtypes import Array, as_bytes, raw_dtype
from memruntime.transfer.strided import UNIT_TYPES

SOURCE = Path(__file__).with_name("images.cl")

_MOVE = struct.Struct("2q12i")
_CPU_RUN = 8192
_PROBE_SIDE = 256  # room for every 16-bit pattern in one channel


class Rect(NamedTuple):
    x: int
    y: int
    width: int
    height: int


class Planes(NamedTuple):
    """A buffer that holds each channel as a plane: see PLANAR in images.cl."""

    height: int
    in_group: int
    first: int
    last: int


class ImageKernels:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._group = min(256, device.max_group)
        self._exact: dict[Format, frozenset[str]] = {}

    def repack(
        self,
        name: str,
        format: Format,
        rect: Rect,
        source: tuple[Any, int],
        target: tuple[Any, int],
    ) -> cl.Event:
        """`pad` or `unpad` from one (buffer, offset) to another."""
        device, unit = self._device, format.dtype.itemsize
        run, group = (1, self._group) if device.paths.gpu_kernels else (_CPU_RUN, 1)
        groups = -(-rect.width * rect.height // (run * group))
        move = _MOVE.pack(source[1] // unit, target[1] // unit, *rect[2:], *[0] * 10)
        kernels = device.builtins.get(SOURCE, name, f"{_channel_options(format)} -DRUN={run}")
        return kernels.launch(
            device.queue, (groups * group,), (group,), (source[0], target[0]), move
        )

    def suit(self, name: str, format: Format, nbytes: int, offset: int = 0) -> bool:
        """Whether `store`, `load` or `transfer` is exact here, and faster than the driver's copy."""
        paths = self._device.paths
        worthwhile = paths.small_bytes if format.padded else paths.large_bytes
        alignment = format.dtype.itemsize if format.channels == 3 else format.texel_bytes
        if not paths.image_kernels or nbytes < worthwhile or offset % alignment:
            return False
        if format not in self._exact:
            self._exact[format] = self._probe(format)
        return name in self._exact[format]

    def launch(
        self,
        name: str,
        format: Format,
        source: Any,
        target: Any,
        rect: Rect,
        offset: int = 0,
        source_rect: Rect | None = None,
        planes: Planes | None = None,
    ) -> cl.Event:
        """`offset` is that of the buffer, whichever side it is on."""
        each = _texels_per_item(format)
        # Images are stored in tiles, so squarish groups beat rows by a factor of two.
        rows = min(16, 1 << (rect.height - 1).bit_length(), self._group)
        columns = self._group // rows
        size = -(-rect.width // (columns * each)) * columns, -(-rect.height // rows) * rows
        start = offset // format.dtype.itemsize
        others = *(source_rect or rect)[:3], *(planes or (0, 0, 0, 0)), 0
        move = _MOVE.pack(start, start, *rect[2:], *rect[:2], *others)
        options = _image_options(format) + " -DPLANAR" * (planes is not None)
        kernels = self._device.builtins.get(SOURCE, name, options)
        return kernels.launch(self._device.queue, size, (columns, rows), (source, target), move)

    def _probe(self, format: Format) -> frozenset[str]:
        """Run each kernel on every troublesome bit pattern, against the driver's own copies."""
        device, queue = self._device, self._device.queue
        rect = Rect(0, 0, _PROBE_SIDE, _PROBE_SIDE)
        dense = as_bytes(np.repeat(_patterns(format.dtype.itemsize), format.channels))
        stored = as_bytes(format.pad(dense)) if format.padded else dense
        shape = format.order, format.type, *rect[2:]
        full, blank = device.memory.image(*shape), device.memory.image(*shape)
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        buffer = driver.create_buffer(device.context, flags, 0, dense)
        driver.write_image(queue, full, (0, 0), rect[2:], stored)

        def reproduces(name: str, source: Any, target: Any) -> bool:
            seen = ~(stored if target is blank else dense)
            if target is blank:
                driver.write_image(queue, blank, (0, 0), rect[2:], seen)
                self.launch(name, format, source, target, rect)
                driver.read_image(queue, blank, (0, 0), rect[2:], seen)
                return bool((seen == stored).all())
            driver.write_buffer(queue, buffer, seen)
            self.launch(name, format, source, target, rect)
            driver.read_buffer(queue, buffer, seen)
            return bool((seen == dense).all())

        trials = ("store", buffer, blank), ("transfer", full, blank), ("load", full, buffer)
        try:
            return frozenset(trial[0] for trial in trials if reproduces(*trial))
        except BuildError:
            return frozenset()


def _patterns(itemsize: int) -> Array:
    """All patterns of 8 and 16 bits. Of 32, each upper half: so all kinds of NaN and denormal."""
    counting = np.arange(_PROBE_SIDE**2, dtype=np.uint32)
    if itemsize == 4:
        counting = counting << 16 | (counting * 40503 & 0xFFFF) * (counting & 0x7F != 0)
    return counting.astype(raw_dtype(itemsize))


def _texels_per_item(format: Format) -> int:
    return min(4, 16 // format.stored_texel_bytes)


@functools.cache
def _channel_options(format: Format) -> str:
    return (
        f"-DT={UNIT_TYPES[format.dtype.itemsize]} -DCHANNELS={format.channels} "
        f"-DSTORED={format.stored} -DONE={format.one}"
    )


@functools.cache
def _image_options(format: Format) -> str:
    dtype = format.dtype
    number = UNIT_TYPES[dtype.itemsize].removeprefix("u" if dtype.kind == "i" else "")
    if dtype.kind == "f":
        kind = f"-D{dtype.name.upper()}"
    elif format.normalized:
        kind = f"-DNUMBER={number} -DSCALE={format.one}.0f"
    else:
        kind = f"-DNUMBER={number} -DWHOLE={'int' if dtype.kind == 'i' else 'uint'}"
    each = _texels_per_item(format)
    return f"{_channel_options(format)} {kind} -DACCESS={format.access} -DEACH={each}"
