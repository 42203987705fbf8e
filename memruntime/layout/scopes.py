"""How each texture scope folds a shape into a 2D image."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

from memruntime.errors import ArgumentError

GLOBAL = "global"

# From the rank to the number of leading axes that multiply to the height.
_HEIGHT_AXES: dict[str, Callable[[int], int]] = {
    "global.texture": lambda rank: rank - 2,
    "global.texture-weight": lambda rank: 1,
    "global.texture-nhwc": lambda rank: 1 if rank == 3 else 2,
}
TEXTURE_SCOPES = tuple(_HEIGHT_AXES)
SCOPES = (GLOBAL, *TEXTURE_SCOPES)


def check_scope(scope: str) -> None:
    if scope not in SCOPES:
        raise ArgumentError(f"unknown scope {scope!r}; use one of {', '.join(map(repr, SCOPES))}")


def fold(shape: tuple[int, ...], scope: str) -> tuple[int, int, int]:
    """The width, height and channels of a texture of this shape."""
    if len(shape) < 2:
        raise ArgumentError(
            f"a texture needs a rank of 2 or more, and shape {shape} has {len(shape)}; "
            "reshape it to (height, width), or use scope='global'"
        )
    if len(shape) == 2:
        return shape[1], shape[0], 1
    if not 1 <= shape[-1] <= 4:
        raise ArgumentError(
            f"a texture's last axis is its channels, 1 to 4, and shape {shape} has {shape[-1]}; "
            "add a last axis of 1, split it into blocks of 4, or use scope='global'"
        )
    split = _HEIGHT_AXES[scope](len(shape))
    return prod(shape[split:-1]), prod(shape[:split]), shape[-1]
