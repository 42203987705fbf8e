"""Reading and writing views with the kernels of roundtrip.cl."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from memruntime.allocators.pool import round_up
from memruntime.layout.dtypes import BYTE, Array
from memruntime.manager import MemoryManager
from memruntime.tensor import Tensor

_SOURCE = Path(__file__).with_suffix(".cl")
_TEXEL_DTYPES = {"f": "float32", "i": "int32", "ui": "uint32"}
_BYTES_PER_ITEM = 64


def kernel_safe(array: Array, normalized: bool) -> Array:
    """The array without the values that OpenCL lets `read_imagef` and `write_imagef` change."""
    if normalized:  # both of the two lowest signed values mean -1
        return np.maximum(array, max(np.iinfo(array.dtype).min, -np.iinfo(array.dtype).max))
    if array.dtype.kind != "f":
        return array
    with np.errstate(invalid="ignore"):
        normal = np.isfinite(array) & (abs(array) >= np.finfo(array.dtype).tiny)
    return np.where(normal, array, 0)


class Kernels:
    """One program and one local size, since PoCL compiles anew for each."""

    def __init__(self, manager: MemoryManager) -> None:
        self._manager = manager
        self._program = manager.compile(_SOURCE.read_text(encoding="utf-8"))
        self._side = 8 if manager.device.max_work_group_size >= 64 else 1

    def copy_bytes(self, target: Tensor, source: Tensor) -> None:
        """Between two dense buffer views of any dtype."""
        ends = (t.storage.view((t.nbytes,), BYTE, offset=t.offset) for t in (target, source))
        group = self._side**2
        size = round_up(target.nbytes, group * _BYTES_PER_ITEM) // _BYTES_PER_ITEM
        self._program.copy_bytes(
            (size,), *ends, target.nbytes, _BYTES_PER_ITEM, local_size=(group,)
        )

    def sample(self, texture: Tensor) -> tuple[Array, Array]:
        """The image's own (width, height), and its four channels in the texture's units."""
        width, height = texture.extent
        out = self._manager.empty((width * height + 1, 4), _TEXEL_DTYPES[_suffix(texture)])
        self._launch("sample", texture, out, height)
        seen = out.numpy()
        texels = seen[:-1].reshape(height, width, 4)
        if texture.normalized:
            texels = np.rint(texels * np.iinfo(texture.dtype).max)
        return seen[-1, :2], texels

    def draw(self, texture: Tensor, array: Array, rows: int) -> None:
        """Write the first rows of texels of an array of the texture's shape."""
        width, height, channels = texture.layout.folded()
        texels: Any = np.zeros((height, width, 4), _TEXEL_DTYPES[_suffix(texture)])
        texels[..., :channels] = array.reshape(height, width, channels)
        if texture.normalized:
            texels /= np.iinfo(texture.dtype).max
        self._launch("draw", texture, self._manager.asarray(texels), rows)

    def _launch(self, name: str, texture: Tensor, texels: Tensor, rows: int) -> None:
        extent = texture.extent[0], rows
        size = tuple(round_up(length, self._side) for length in extent)
        kernel = getattr(self._program, f"{name}_{_suffix(texture)}")
        kernel(size, texture, texels, extent, local_size=(self._side, self._side))


def _suffix(texture: Tensor) -> str:
    return texture.storage.allocator.texture_format(texture.layout).access
