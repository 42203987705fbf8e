"""How each texture scope folds a shape into an image."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

from memruntime.errors import ArgumentError

GLOBAL = "global"
TEXTURE = "global.texture"
VOLUME = "global.texture-3d"
LAYERS = "global.texture-array"

# From the rank to the number of leading axes that multiply to the height.
_HEIGHT_AXES: dict[str, Callable[[int], int]] = {
    TEXTURE: lambda rank: rank - 2,
    "global.texture-weight": lambda rank: 1,
    "global.texture-nhwc": lambda rank: 1 if rank == 3 else 2,
}
TEXTURE_SCOPES = tuple(_HEIGHT_AXES)
DEEP_SCOPES = (VOLUME, LAYERS)
SCOPES = (GLOBAL, *TEXTURE_SCOPES, *DEEP_SCOPES)


class Fold(NamedTuple):
    extent: tuple[int, ...]  # width, height, and in a deep scope the depth
    channels: int


def check_scope(scope: str) -> None:
    if scope not in SCOPES:
        raise ArgumentError(f"unknown scope {scope!r}; use one of {', '.join(map(repr, SCOPES))}")


def fold(shape: tuple[int, ...], scope: str) -> Fold:
    deep = scope in DEEP_SCOPES
    if len(shape) < 2 + deep:
        raise ArgumentError(
            f"a texture in scope {scope!r} needs a rank of {2 + deep} or more, and shape {shape} has "
            f"{len(shape)}; reshape it to ({'depth, ' * deep}height, width), or use scope='global'"
        )
    if len(shape) == 2 + deep:
        return Fold(shape[::-1], 1)
    if not 1 <= shape[-1] <= 4:
        volume = f" or {VOLUME!r}" * (len(shape) == 3)
        raise ArgumentError(
            f"a texture's last axis is its channels, 1 to 4, and shape {shape} has {shape[-1]}; "
            f"add a last axis of 1, split it into blocks of 4, or use scope='global'{volume}"
        )
    if deep:
        return Fold((shape[-2], shape[-3], prod(shape[:-3])), shape[-1])
    split = _HEIGHT_AXES[scope](len(shape))
    return Fold((prod(shape[split:-1]), prod(shape[:split])), shape[-1])


def scope_after_index(scope: str, rank: int, dropped: list[int]) -> str:
    """A deep texture that loses all of its depth, its height or its width is a 2D one."""
    if scope not in DEEP_SCOPES:
        return scope
    height = max(rank - 3, 1)
    flat = set(range(height)) <= set(dropped) or height in dropped or height + 1 in dropped
    return TEXTURE if flat else scope
