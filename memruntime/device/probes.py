"""Experiments that tell whether a driver does what a fast path needs. Ask through `Rig.passes`.

Each works in the first part of a much larger allocation and compares all of it, so a command that
lands in the wrong place is seen, and harms nothing. No two sub-buffers overlap: NVIDIA crashes then.
"""

import itertools
import random
from collections.abc import Iterator
from math import lcm, prod
from typing import Any

import numpy as np
import pyopencl as cl

from memruntime.device import driver
from memruntime.device.rig import Rig
from memruntime.layout.dtypes import Array

_ROOM = 64  # rusticl multiplies offsets by the texel size, and applies some twice
_READ_WRITE = cl.mem_flags.READ_WRITE
_OVER_HOST = _READ_WRITE | cl.mem_flags.USE_HOST_PTR
_FINE_GRAINED = 1 | 1 << 10  # READ_WRITE and FINE_GRAIN_BUFFER, which some wheels do not name
_FLAT = cl.mem_object_type.IMAGE2D
_KINDS = {_FLAT: 2, cl.mem_object_type.IMAGE3D: 3, cl.mem_object_type.IMAGE2D_ARRAY: 3}  # ranks
_BY_TEXEL_BYTES = {
    4: (cl.channel_order.RGBA, cl.channel_type.UNSIGNED_INT8),
    16: (cl.channel_order.RGBA, cl.channel_type.UNSIGNED_INT32),
}


def shares_memory(rig: Rig, by_pointer: bool) -> bool:
    """Whether a range of fine-grained SVM is one memory for the host, commands and kernels.

    The range is a buffer over an inner pointer, or else a sub-buffer of a buffer over all of it.
    """
    start, length = 3 * _alignment(rig), 200
    host = _shared(rig, _ROOM * (start + length))
    part = slice(start, start + length)
    buffer = cl.Buffer(rig.context, _OVER_HOST, hostbuf=host[part] if by_pointer else host)
    ranged = buffer if by_pointer else buffer.get_sub_region(start, length)
    for expected in _rounds(host.size):
        host[:] = expected
        if (rig.read(ranged) != expected[part]).any():
            return False
        cl.enqueue_fill_buffer(rig.queue, ranged, np.array([7], np.uint8), 16, 32).wait()
        rig.copy(ranged, ranged, byte_count=40, src_offset=8, dst_offset=101)
        rig.run("ADD=1", (length,), ranged)
        rig.run("ADD=1", (start + 1,), cl.SVM(host))
        expected[part][16:48] = 7
        expected[part][101:141] = expected[part][8:48]
        expected[part] += 1
        expected[: start + 1] += 1
        if (host != expected).any():
            return False
    return True


def shares_images(rig: Rig) -> bool:
    """Whether an image of any kind over part of fine-grained SVM is that memory."""
    for (texel_bytes, format), width in itertools.product(_BY_TEXEL_BYTES.items(), (5, 64)):
        extent = width, 3, 2
        step = (prod(extent) * texel_bytes // 128 + 1) * 128
        host = _shared(rig, _ROOM * step)
        images, parts = [], []
        for index, kind in enumerate(kind for kind in _KINDS for _ in ("source", "target")):
            shape, start = extent[: _KINDS[kind]], index * step + 16
            parts.append(slice(start, start + prod(shape) * texel_bytes))
            images.append(_image(rig, format, kind, shape, host=host[parts[-1]]))
        for expected in _rounds(host.size):
            host[:] = expected
            if (_read_image(rig, images[0], extent[:2], texel_bytes) != host[parts[0]]).any():
                return False
            rig.run("KINDS", extent, *images)
            for source, target in zip(parts[::2], parts[1::2], strict=True):
                expected[target] = expected[source]
            if (host != expected).any():
                return False
    return True


def aliases_images(rig: Rig, pitch_texels: int, base_texels: int) -> bool:
    """Whether an image over a sub-buffer is that memory, wherever the device allows one."""
    widths = pitch_texels, -(-pitch_texels // 2)  # the second has padded rows
    for (texel_bytes, format), width in itertools.product(_BY_TEXEL_BYTES.items(), widths):
        extent, pitch = (width, 3), pitch_texels * texel_bytes
        length, row = 3 * pitch, width * texel_bytes
        unit = lcm(_alignment(rig), base_texels * texel_bytes)
        starts = unit, (2 + length // unit) * unit
        parent = rig.buffer(np.zeros(_ROOM * (starts[1] + length), np.uint8))
        ranges = [parent.get_sub_region(start, length) for start in starts]
        source, target = (
            _image(rig, format, _FLAT, extent, None, each, pitch * (row < pitch)) for each in ranges
        )
        seen = rig.buffer(np.zeros((prod(extent), 4), np.float32))
        for expected in _rounds(parent.size):
            rig.copy(parent, expected)
            texels, written = (expected[at:][:length].reshape(3, -1)[:, :row] for at in starts)
            if (_read_image(rig, source, extent, texel_bytes) != texels.ravel()).any():
                return False
            rig.run("TEXELS", extent, source, target, seen, b"u")
            written[...] = texels
            if (rig.read(parent) != expected).any():
                return False
        del source, target  # OpenCL 1.2 does not promise that they retain their buffers
    return True


def copies_images(rig: Rig, on_sub_buffer: bool) -> bool:
    """Whether copies between buffers and images of any kind honour offsets and origins."""
    start = _alignment(rig) * on_sub_buffer
    for (texel_bytes, format), (kind, rank) in itertools.product(
        _BY_TEXEL_BYTES.items(), _KINDS.items()
    ):
        extent, origin, region = (7, 5, 3)[:rank], (1, 2, 1)[:rank], (5, 3, 2)[:rank]
        offset, length = 3 * texel_bytes, prod(region) * texel_bytes
        window = tuple(slice(at, at + n) for at, n in zip(origin, region, strict=True))[::-1]
        data, other = _rounds(_ROOM * (start + offset + length))
        parent, image = rig.buffer(data), _image(rig, format, kind, extent)
        buffer = parent.get_sub_region(start, parent.size - start) if start else parent
        texels = other[-prod(extent) * texel_bytes :].reshape(*extent[::-1], texel_bytes).copy()
        rig.copy(image, texels, origin=(0,) * rank, region=extent)

        rig.copy(image, buffer, offset=offset, origin=origin, region=region)
        moved = data[start + offset :][:length]
        texels[window] = moved.reshape(*region[::-1], texel_bytes)
        if (_read_image(rig, image, extent, texel_bytes) != texels.ravel()).any():
            return False

        rig.copy(parent, other)
        rig.copy(buffer, image, offset=offset, origin=origin, region=region)
        other[start + offset :][:length] = moved
        if (rig.read(parent) != other).any():
            return False
    return True


def kernels_use_format(
    rig: Rig, format: tuple[int, int], dtype: str, normalized: bool, channels: int
) -> bool:
    """Whether kernels read and write an image rightly, and find 0 and 1 in channels that it lacks."""
    extent = 5, 3
    stored = np.arange(1, 1 + prod(extent) * channels).astype(dtype).reshape(-1, channels)
    if stored.dtype.kind != "u":
        stored[::2] *= -1
    expected = np.tile(np.array([0, 0, 0, 1], np.float32), (len(stored), 1))
    expected[:, :channels] = stored / np.iinfo(dtype).max if normalized else stored
    # Spare rows, for a driver that takes the texels to be wider than they are.
    source, target = (_image(rig, format, _FLAT, (extent[0], 16 * extent[1])) for _ in range(2))
    seen = rig.buffer(np.zeros_like(expected))
    rig.copy(source, stored, origin=(0, 0), region=extent)
    rig.copy(target, np.zeros_like(stored), origin=(0, 0), region=extent)
    access = "f" if normalized else stored.dtype.kind
    rig.run("TEXELS", extent, source, target, seen, access.encode())
    written = _read_image(rig, target, extent, stored[0].nbytes)
    return written.tobytes() == stored.tobytes() and np.allclose(
        rig.read(seen).view(np.float32), expected.ravel(), rtol=1e-3, atol=0
    )


def _alignment(rig: Rig) -> int:
    return rig.device.mem_base_addr_align // 8


def _rounds(nbytes: int) -> Iterator[Array]:
    """Two lots of noise, since a driver that keeps a copy of its own gets the first one right."""
    for seed in range(2):
        yield np.frombuffer(random.Random(seed).randbytes(nbytes), np.uint8).copy()


def _shared(rig: Rig, nbytes: int) -> Array:
    host: Array = driver.create_svm(rig.context, nbytes, 0, _FINE_GRAINED).buf
    return host


def _image(
    rig: Rig,
    format: tuple[int, int],
    kind: int,
    extent: tuple[int, ...],
    host: Array | None = None,
    over: cl.Buffer | None = None,
    pitch: int = 0,
) -> Any:
    description: Any = cl.ImageDescriptor()
    description.image_type, description.pitches, description.buffer = kind, (pitch, 0), over
    if kind == cl.mem_object_type.IMAGE2D_ARRAY:
        description.shape, description.array_size = extent[:2], extent[2]
    else:
        description.shape = extent
    flags = _READ_WRITE if host is None else _OVER_HOST
    create: Any = cl.Image
    return create(rig.context, flags, cl.ImageFormat(*format), desc=description, hostbuf=host)


def _read_image(rig: Rig, image: Any, extent: tuple[int, ...], texel_bytes: int) -> Array:
    data = np.zeros(prod(extent) * texel_bytes, np.uint8)
    rig.copy(data, image, origin=(0,) * len(extent), region=extent)
    return data
