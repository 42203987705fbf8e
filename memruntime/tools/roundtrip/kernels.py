"""Reading and writing views with the kernels of kernels.cl."""

from pathlib import Path
from typing import Any

import numpy as np

import memruntime as mr
from memruntime.layout.dtypes import BYTE, Array

_SOURCE = Path(__file__).with_suffix(".cl")
_TEXEL_DTYPES = {"f": "float32", "i": "int32", "ui": "uint32"}
_IMAGE_KINDS = {"global.texture-3d": "volume", "global.texture-array": "layers"}
_BYTES_PER_ITEM = 64


def texel_shape(texture: mr.Tensor | mr.Layout) -> tuple[int, int, int, int]:
    """Depth, height, width and channels. A 2D texture is one plane deep."""
    width, height, depth, *_ = *texture.extent, 1
    return depth, height, width, texture.shape[-1] if texture.ndim > len(texture.extent) else 1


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

    def __init__(self, manager: mr.MemoryManager) -> None:
        self._manager = manager
        self._writes_volumes = "cl_khr_3d_image_writes" in manager.device.extensions.split()
        options = ["-DWRITE_VOLUMES"] * self._writes_volumes
        self._program = manager.compile(_SOURCE.read_text(encoding="utf-8"), options)
        self._side = 8 if manager.device.max_work_group_size >= 64 else 1

    def copy_bytes(self, target: mr.Tensor, source: mr.Tensor) -> None:
        """Between two dense buffer views of any dtype."""
        ends = (t.storage.view((t.nbytes,), BYTE, offset=t.offset) for t in (target, source))
        group = self._side**2
        size = _round_up(target.nbytes, group * _BYTES_PER_ITEM) // _BYTES_PER_ITEM
        self._program.copy_bytes(
            (size,), *ends, target.nbytes, _BYTES_PER_ITEM, local_size=(group,)
        )

    def sample(self, texture: mr.Tensor) -> tuple[Array, Array]:
        """The image's own (width, height, depth), and its four channels in the texture's units."""
        depth, height, width, _ = texel_shape(texture)
        out = self._manager.empty((depth * height * width + 1, 4), _TEXEL_DTYPES[_suffix(texture)])
        self._launch("sample", texture, out, depth * height)
        seen = out.numpy()
        texels = seen[:-1].reshape(depth, height, width, 4)
        if texture.normalized:
            texels = np.rint(texels * np.iinfo(texture.dtype).max)
        return seen[-1, :3], texels

    def can_draw(self, texture: mr.Tensor) -> bool:
        return self._writes_volumes or _IMAGE_KINDS.get(texture.scope) != "volume"

    def draw(self, texture: mr.Tensor, array: Array, rows: int) -> None:
        """Write the first rows of texels of an array of the texture's shape."""
        *sides, channels = texel_shape(texture)
        texels: Any = np.zeros((*sides, 4), _TEXEL_DTYPES[_suffix(texture)])
        texels[..., :channels] = array.reshape(*sides, channels)
        if texture.normalized:
            texels /= np.iinfo(texture.dtype).max
        self._launch("draw", texture, self._manager.asarray(texels), rows)

    def _launch(self, name: str, texture: mr.Tensor, texels: mr.Tensor, rows: int) -> None:
        depth, height, width, _ = texel_shape(texture)
        size = _round_up(width, self._side), _round_up(height, self._side), depth
        kind = _IMAGE_KINDS.get(texture.scope, "plane")
        kernel = getattr(self._program, f"{name}_{kind}_{_suffix(texture)}")
        group = self._side, self._side, 1
        kernel(size, texture, texels, (width, height, depth, rows), local_size=group)


def _suffix(texture: mr.Tensor) -> str:
    return "f" if texture.normalized else {"f": "f", "i": "i", "u": "ui"}[texture.dtype.kind]


def _round_up(count: int, step: int) -> int:
    return count + -count % step
