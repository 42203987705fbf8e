"""The check of textures deep inside a slab, where drivers have mistaken offsets."""

import numpy as np

from memruntime.layout.dtypes import BYTE
from memruntime.tools.roundtrip.checks import Trial, exercise_texture, expect

# Enough to pass any bound on the sub-buffers that a slab keeps, beyond which copies take other ways.
_CROWD, _FEW = 100, 3
_BYSTANDER_BYTES = 512


def check_slab(trial: Trial, crowded: bool = False) -> None:
    """Kernels and copies reach a texture among other tensors, and only the bytes that they should.

    In a crowded slab, kernels have been given many of those tensors.
    """
    before = _Bystanders(trial, _CROWD if crowded else _FEW)
    texture, buffer = trial.tensor(trial.layout), trial.tensor(trial.buffer())
    offset = trial.offsets()[-1]
    _, view, door = trial.shared(offset, trial.layout, trial.buffer())
    _, inner = trial.shared(offset, trial.buffer())
    after = _Bystanders(trial, _FEW)
    for where, image, host_side, other in (
        ("in its own Storage", texture, texture, buffer),
        (f"at offset {offset}", view, door, inner),
    ):
        exercise_texture(trial, image, host_side, f"{where}, among other tensors")
        trial.kernels.copy_bytes(trial.tensor(trial.buffer()), other)
        for part in (
            slice(None),
            slice(image.shape[0] // 2, None),
            (slice(1, None), slice(1, None)),
        ):
            data, kept = trial.noise(), trial.noise()
            image.copy_from(kept)
            image[part].copy_from(other.copy_from(data)[part])
            kept[part] = data[part]
            expect(f"buffer -> texture {where}, part {_spell(part)}", host_side.numpy(), kept)
            data = trial.noise()
            other.copy_from(data)[part].copy_from(image.copy_from(kept)[part])
            data[part] = kept[part]
            expect(f"texture {where} -> buffer, part {_spell(part)}", other.numpy(), data)
        for bystanders in (before, after):
            bystanders.expect_intact(f"other tensors, after using a texture {where}")


class _Bystanders:
    """Small tensors from the pool, each of which a kernel has written."""

    def __init__(self, trial: Trial, count: int) -> None:
        self._data = trial.noise(count * _BYSTANDER_BYTES).reshape(count, -1)
        self._tensors = [trial.manager.empty(_BYSTANDER_BYTES, BYTE) for _ in range(count)]
        source = trial.manager.empty(_BYSTANDER_BYTES, BYTE)
        for tensor, row in zip(self._tensors, self._data, strict=True):
            trial.kernels.copy_bytes(tensor, source.copy_from(row))

    def expect_intact(self, step: str) -> None:
        expect(step, np.stack([tensor.numpy() for tensor in self._tensors]), self._data)


def _spell(part: slice | tuple[slice, ...]) -> str:
    slices = part if isinstance(part, tuple) else (part,)
    return f"[{', '.join(f'{each.start or 0}:' for each in slices)}]"
