"""Which image stands behind a texture.

The library sees every image as a stack of rows, plane after plane. Only `boxes` knows of depth.
"""

from math import prod
from operator import le
from typing import Any, NamedTuple

import pyopencl as cl

from memruntime.device import driver
from memruntime.device.formats import Format, Formats
from memruntime.errors import ArgumentError, DeviceError, Error
from memruntime.layout.form import Form
from memruntime.layout.scopes import LAYERS, SCOPES, TEXTURE, TEXTURE_SCOPES, VOLUME, fold

TYPES = {
    TEXTURE: cl.mem_object_type.IMAGE2D,
    VOLUME: cl.mem_object_type.IMAGE3D,
    LAYERS: cl.mem_object_type.IMAGE2D_ARRAY,
}
_SHAPES_KEPT = 4096

Coordinates = tuple[int, ...]


class Rect(NamedTuple):
    """`y` counts the rows of all planes."""

    x: int
    y: int
    width: int
    height: int


class ImageShape(NamedTuple):
    format: Format
    kind: str  # a key of TYPES
    extent: tuple[int, ...]
    whole: Rect
    row_bytes: int  # these two without padding channels
    nbytes: int

    @classmethod
    def of(cls, format: Format, kind: str, extent: tuple[int, ...]) -> ImageShape:
        whole, row_bytes = Rect(0, 0, extent[0], prod(extent[1:])), extent[0] * format.texel_bytes
        return cls(format, kind, extent, whole, row_bytes, row_bytes * whole.height)

    @property
    def stored_bytes(self) -> int:
        return prod(self.extent) * self.format.stored_texel_bytes

    def boxes(self, rect: Rect) -> list[tuple[int, Coordinates, Coordinates]]:
        """The driver's origins and regions for a rectangle, each after so many of its rows."""
        if len(self.extent) == 2:
            return [(0, rect[:2], rect[2:])]
        boxes: list[tuple[int, Coordinates, Coordinates]] = []
        plane, done = self.extent[1], 0
        while done < rect.height:
            (z, y), left = divmod(rect.y + done, plane), rect.height - done
            height, depth = (
                (min(plane - y, left), 1) if y or left < plane else (plane, left // plane)
            )
            boxes.append((done, (rect.x, y, z), (rect.width, height, depth)))
            done += height * depth
        return boxes


def create_image(
    context: cl.Context,
    flags: int,
    shape: ImageShape,
    host: Any = None,
    over: Any = None,
    pitch: int = 0,
) -> Any:
    format = shape.format
    return plain_image(context, flags, format.order, format.type, shape[1:3], host, over, pitch)


def plain_image(
    context: cl.Context,
    flags: int,
    order: int,
    type: int,
    kind_and_extent: tuple[str, tuple[int, ...]],
    host: Any = None,
    over: Any = None,
    pitch: int = 0,
) -> Any:
    kind, extent = kind_and_extent
    description: Any = cl.ImageDescriptor()
    description.image_type = TYPES[kind]
    description.shape = extent[:2] if kind == LAYERS else extent
    description.array_size = extent[2] if kind == LAYERS else 0
    description.pitches = pitch, 0
    description.buffer = over
    format = cl.ImageFormat(order, type)
    return driver.create_image(context, flags, format, desc=description, hostbuf=host)


class ImageShapes:
    """The image of each form, within one device's limits."""

    def __init__(self, device: cl.Device, formats: Formats) -> None:
        self.known: dict[Form, ImageShape] = {}
        self._formats = formats
        flat = device.image2d_max_width, device.image2d_max_height
        self._limits = {
            TEXTURE: flat,
            VOLUME: (device.image3d_max_width, device.image3d_max_height, device.image3d_max_depth),
            LAYERS: (*flat, device.image_max_array_size),
        }

    def of(self, form: Form) -> ImageShape:
        """Raises if this device cannot have such a texture."""
        shape = self.known.get(form)
        if shape is None:
            extent, channels = form.folded()
            format = self._formats.choose(form.dtype, form.normalized, channels)
            if form.size and not self._holds(form.scope, extent):
                raise self._too_large(form, extent)
            if len(self.known) > _SHAPES_KEPT:
                self.known.clear()
            shape = self.known[form] = ImageShape.of(format, _kind(form.scope), extent)
        return shape

    def find(self, form: Form) -> ImageShape | None:
        """None for a derived view that is no legal texture."""
        try:
            return self.known.get(form) or self.of(form)
        except Error as error:
            if isinstance(error, ValueError) or error.__cause__ is None:
                return None
            raise

    def _holds(self, scope: str, extent: tuple[int, ...]) -> bool:
        return all(map(le, extent, self._limits[_kind(scope)], strict=False))

    def _too_large(self, form: Form, extent: tuple[int, ...]) -> Error:
        limit = self._limits[_kind(form.scope)]
        if not all(limit):
            return DeviceError(f"this device has no images of scope {form.scope!r}; use another")
        remedy = "reshape it, or use scope='global'"
        for scope in SCOPES[:0:-1]:
            try:
                if self._holds(scope, fold(form.shape, scope).extent):
                    remedy = f"scope={scope!r} would fit"
            except ArgumentError:
                continue
        return ArgumentError(
            f"shape {form.shape} is an image of {' x '.join(map(str, extent))} in scope "
            f"{form.scope!r}, over this device's limit of {' x '.join(map(str, limit))}; {remedy}"
        )


def _kind(scope: str) -> str:
    return TEXTURE if scope in TEXTURE_SCOPES else scope
