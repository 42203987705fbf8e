"""The image format that stands behind each texture dtype and channel count."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyopencl as cl

from memruntime.device import driver, probes
from memruntime.device.identity import describe
from memruntime.device.rig import Rig
from memruntime.errors import DeviceError, DTypeError
from memruntime.layout.dtypes import Array, DType, raw_dtype

_TYPES = {
    ("float32", False): cl.channel_type.FLOAT,
    ("float16", False): cl.channel_type.HALF_FLOAT,
    ("int8", False): cl.channel_type.SIGNED_INT8,
    ("int16", False): cl.channel_type.SIGNED_INT16,
    ("int32", False): cl.channel_type.SIGNED_INT32,
    ("uint8", False): cl.channel_type.UNSIGNED_INT8,
    ("uint16", False): cl.channel_type.UNSIGNED_INT16,
    ("uint32", False): cl.channel_type.UNSIGNED_INT32,
    ("int8", True): cl.channel_type.SNORM_INT8,
    ("int16", True): cl.channel_type.SNORM_INT16,
    ("uint8", True): cl.channel_type.UNORM_INT8,
    ("uint16", True): cl.channel_type.UNORM_INT16,
}
# CL_RGB exists only for packed types, so three channels are always padded.
_ORDERS = {1: cl.channel_order.R, 2: cl.channel_order.RG, 4: cl.channel_order.RGBA}


def access_suffix(dtype: DType, normalized: bool) -> str:
    """The suffix of the `read_image` and `write_image` calls that fit."""
    return "f" if normalized or dtype.kind == "f" else "i" if dtype.kind == "i" else "ui"


@dataclass(frozen=True, eq=False)
class Format:
    """`channels` are what the caller sees, and `stored` what the image has."""

    dtype: DType
    normalized: bool
    channels: int
    stored: int
    order: int
    type: int
    texel_bytes: int
    stored_texel_bytes: int
    padded: bool
    one: int  # the bits that a kernel reads as 1, for a missing alpha
    access: str  # see `access_suffix`

    @classmethod
    def of(cls, dtype: DType, normalized: bool, channels: int, stored: int) -> Format:
        one = np.array(np.iinfo(dtype).max if normalized else 1, dtype)
        return cls(
            dtype=dtype,
            normalized=normalized,
            channels=channels,
            stored=stored,
            order=_ORDERS[stored],
            type=_TYPES[dtype.name, normalized],
            texel_bytes=channels * dtype.itemsize,
            stored_texel_bytes=stored * dtype.itemsize,
            padded=stored != channels,
            one=int(one.view(raw_dtype(dtype.itemsize))),
            access=access_suffix(dtype, normalized),
        )

    def pad(self, data: Array) -> Array:
        """From the bytes of whole texels to the bytes that the image stores."""
        texels = data.view(raw_dtype(self.dtype.itemsize)).reshape(-1, self.channels)
        wide = np.zeros((len(texels), self.stored), texels.dtype)
        for channel in range(self.channels):
            wide[:, channel] = texels[:, channel]
        if self.stored == 4:
            wide[:, 3] = self.one
        return wide

    def unpad(self, data: Array, wide: Array) -> None:
        raw = raw_dtype(self.dtype.itemsize)
        texels, stored = data.view(raw).reshape(-1, self.channels), wide.view(raw)
        for channel in range(self.channels):
            texels[:, channel] = stored[channel :: self.stored]


class Formats:
    """Picks the narrowest format that works when tried."""

    def __init__(
        self,
        queue: cl.CommandQueue,
        enabled: bool,
        create: Callable[[int, int, int, int], cl.Image],
    ) -> None:
        self._queue = queue
        self._enabled = enabled
        self._create = create
        self._rig = Rig(queue.device, queue.context)
        self._chosen: dict[tuple[DType, bool, int], Format] = {}

    def choose(self, dtype: DType, normalized: bool, channels: int) -> Format:
        key = dtype, normalized, channels
        if key not in self._chosen:
            self._chosen.setdefault(key, self._search(*key))
        return self._chosen[key]

    def of_image(self, image: cl.Image) -> Format:
        types: dict[int, tuple[str, bool]] = {number: key for key, number in _TYPES.items()}
        orders: dict[int, int] = {number: channels for channels, number in _ORDERS.items()}
        found = image.format
        if found.channel_order not in orders or found.channel_data_type not in types:
            raise DTypeError(
                f"cannot adopt an image of {found!r}; textures are R, RG or RGBA, of float16, "
                "float32 or 8, 16 and 32-bit integers"
            )
        name, normalized = types[found.channel_data_type]
        channels = orders[found.channel_order]
        return Format.of(np.dtype(name), normalized, channels, channels)

    @driver.translated
    def _search(self, dtype: DType, normalized: bool, channels: int) -> Format:
        device = self._queue.device
        what = "images"
        if self._enabled:
            what = f"working image format for {channels}-channel {dtype}"
            candidates = [
                Format.of(dtype, normalized, channels, n) for n in _ORDERS if n >= channels
            ]
            # Unlisted formats come last: NVIDIA leaves out RGBA SNORM_INT8, which works.
            for candidate in sorted(candidates, key=self._is_unlisted):
                if self._holds_a_texel(candidate) and self._suits_kernels(candidate):
                    return candidate
        raise DeviceError(
            f"textures are not available: {describe(device)} has no {what}; use scope='global'"
        )

    def _is_unlisted(self, candidate: Format) -> bool:
        listed = cl.get_supported_image_formats(
            self._queue.context, cl.mem_flags.READ_WRITE, cl.mem_object_type.IMAGE2D
        )
        return cl.ImageFormat(candidate.order, candidate.type) not in listed

    def _holds_a_texel(self, candidate: Format) -> bool:
        sent = np.arange(1, 1 + candidate.stored_texel_bytes, dtype=np.uint8)
        received = np.zeros_like(sent)
        queue = self._rig.queue  # so that the test does not wait for the caller's work
        try:
            image = self._create(candidate.order, candidate.type, 1, 1)
            driver.write_image(queue, image, (0, 0), (1, 1), sent)
            driver.read_image(queue, image, (0, 0), (1, 1), received)
        except cl.Error as error:
            unsupported = driver.code_of(error) == cl.status_code.IMAGE_FORMAT_NOT_SUPPORTED
            if unsupported or isinstance(error, cl.LogicError):
                return False
            raise
        return bool((sent == received).all())

    def _suits_kernels(self, candidate: Format) -> bool:
        """RGBA has no wider format to fall back on, so it is not worth a build."""
        return candidate.stored == 4 or self._rig.passes(
            probes.kernels_use_format,
            (candidate.order, candidate.type),
            candidate.dtype.name,
            candidate.normalized,
            candidate.stored,
        )
