"""What is done to each tile, checked once."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from memruntime.errors import ArgumentError, ArgumentTypeError
from memruntime.introspection import signature_of
from memruntime.layout.layout import layout_of
from memruntime.layout.scopes import DEEP_SCOPES, GLOBAL
from memruntime.layout.strides import Shape, integers
from memruntime.tensor import Tensor

_MOST_CHANNELS = 4


@dataclass(frozen=True)
class Recipe:
    function: Callable[..., Any]
    takes_origin: bool
    halo: Shape
    tile: Shape | None
    scope: str

    def apply(self, tensors: Sequence[Tensor], origin: Shape) -> Tensor:
        result = self.function(*tensors, **({"origin": origin} if self.takes_origin else {}))
        if not isinstance(result, Tensor):
            raise ArgumentTypeError(
                f"the function returned a {type(result).__name__}; it must return a tensor, such as "
                "one from tile.manager.empty_like(tile) or tile.manager.asarray(...)"
            )
        if result.shape != tensors[0].shape:
            raise ArgumentError(
                f"the function returned shape {result.shape} for a tile of shape "
                f"{tensors[0].shape}; it must return the same shape, halo included"
            )
        return result


def make_recipe(function: Any, sources: Sequence[Any], halo: Any, tile: Any, scope: str) -> Recipe:
    if not callable(function):
        raise ArgumentTypeError(
            f"a {type(function).__name__} cannot be called; pass the function first, then the source"
        )
    shapes = [source.shape for source in sources]
    if len(set(shapes)) != 1:
        raise ArgumentError(f"there must be one or more sources of one shape, and not {shapes}")
    shape = shapes[0]
    for source in sources:
        layout_of(shape, source.dtype, scope)
    if tile is not None:
        is_number = not hasattr(tile, "__len__")
        tile = _for_each_axis(tile, "tile", 1, shape)
        if is_number and scope != GLOBAL and has_channels(shape, scope):
            tile = (*tile[:-1], shape[-1])
    halo = _for_each_axis(halo, "halo", 0, shape)
    return Recipe(function, _takes_origin(function), halo, tile, scope)


def has_channels(shape: Shape, scope: str) -> bool:
    """Whether the last axis is a texture's channels, or is so short that it looks like them."""
    if scope == GLOBAL:
        return len(shape) > 1 and shape[-1] <= _MOST_CHANNELS
    return len(shape) > 2 + (scope in DEEP_SCOPES)


def _for_each_axis(value: Any, name: str, least: int, shape: Shape) -> Shape:
    if isinstance(value, Mapping | Set):  # whose keys would pass for lengths
        raise ArgumentTypeError(f"{name} cannot be a {type(value).__name__}; give a tuple")
    numbers = integers(value, name)
    if min(numbers, default=least) < least:
        raise ArgumentError(f"{name}={value!r} is too small; give {least} or more on each axis")
    numbers = numbers if hasattr(value, "__len__") else numbers * len(shape)
    if len(numbers) != len(shape):
        raise ArgumentError(
            f"{name}={value!r} does not suit shape {shape}; give a number, or one for each axis"
        )
    return tuple(max(least, min(pair)) for pair in zip(numbers, shape, strict=True))


def _takes_origin(function: Any) -> bool:
    try:
        return "origin" in signature_of(function).parameters
    except TypeError, ValueError:  # it has no signature
        return False
