"""The arrays that rows work on."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from math import isqrt, prod

import numpy as np

from memruntime.allocators.stats import format_bytes
from memruntime.layout.scopes import GLOBAL, TEXTURE_SCOPES, VOLUME
from memruntime.layout.strides import Shape

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
TEXTURE = TEXTURE_SCOPES[0]
SMALLEST_CAP = 4 * KIB  # under it some shapes would have nothing left to crop or split


@dataclass(frozen=True)
class Load:
    label: str
    shape: Shape
    dtype: str = "float32"
    scope: str = GLOBAL
    normalized: bool = False
    is_array: bool = True  # or else only an amount, of many blocks

    @cached_property
    def nbytes(self) -> int:
        return prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def is_texture(self) -> bool:
        return self.scope != GLOBAL

    @property
    def name(self) -> str:
        return f"{kind_of(self.scope)}/{self.label}"

    def in_scope(self, scope: str) -> Load:
        return dataclasses.replace(self, scope=scope)

    def as_normalized(self) -> Load:
        return dataclasses.replace(self, normalized=True)

    def with_shape(self, shape: Shape) -> Load:
        return dataclasses.replace(self, shape=shape)

    def within(self, cap: int) -> Load:
        """This load, its longest axis halved until it has at most `cap` bytes."""
        if self.nbytes <= cap:
            return self
        shape = list(self.shape)
        shape[shape.index(max(shape))] //= 2
        return self.with_shape(tuple(shape)).within(cap)


def kind_of(scope: str) -> str:
    return {GLOBAL: "buffer", VOLUME: "volume"}.get(scope, "texture")


def size_label(nbytes: int) -> str:
    return format_bytes(nbytes).replace(".0", "").replace(" ", "")


def vector(nbytes: int) -> Load:
    return Load(size_label(nbytes), (nbytes // 4,))


def square(nbytes: int) -> Load:
    side = isqrt(nbytes // 4)
    return Load(size_label(nbytes), (side, side))


def rgba(nbytes: int) -> Load:
    side = isqrt(nbytes // 16)
    return Load(f"rgba-f32/{size_label(nbytes)}", (side, side, 4), scope=TEXTURE)


def volume(side: int) -> Load:
    return Load(size_label(4 * side**3), (side, side, side), scope=VOLUME)


ODD_BYTES = Load("odd-5MB", (5_000_011,), "uint8")
RGB_4K = Load("rgb-u8/4K", (2160, 3840, 3), "uint8", TEXTURE)
GREY_ODD = Load("grey-f16/3001x2003", (2003, 3001), "float16", TEXTURE)
