"""Which dtypes a tensor can hold."""

import functools
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from memruntime.errors import DTypeError

DType = np.dtype[Any]
Array = NDArray[Any]

BYTE: DType = np.dtype(np.uint8)
TEXTURE_DTYPES: tuple[DType, ...] = tuple(
    np.dtype(name)
    for name in ("float32", "float16", "int8", "uint8", "int16", "uint16", "int32", "uint32")
)


def device_dtype(dtype: DTypeLike) -> DType:
    """`dtype` in the native byte order, which is the one that kernels read."""
    try:
        result = np.dtype(dtype)
    except (TypeError, ValueError) as error:
        remedy = (
            "import ml_dtypes first" if "bfloat" in str(dtype) else "pass one such as 'float32'"
        )
        raise DTypeError(f"{dtype!r} is not a dtype; {remedy}") from error
    if result.hasobject:
        raise DTypeError(
            f"dtype {result} holds Python objects, which cannot go to a device; "
            "convert the data to a fixed-size dtype"
        )
    if result.itemsize == 0:
        raise DTypeError(f"dtype {result} has no size; give it one, as in 'S8'")
    if result.subdtype is not None:
        raise DTypeError(f"dtype {result} is a subarray; put its axes in the shape")
    return result if result.isnative else result.newbyteorder("=")


def check_texture_dtype(dtype: DType, normalized: bool) -> None:
    if dtype not in TEXTURE_DTYPES:
        what = f"the struct dtype {dtype}" if dtype.names else str(dtype)
        raise DTypeError(
            f"a texture cannot hold {what}; use float16, float32 or an 8, 16 or 32-bit integer, "
            "or scope='global'"
        )
    if normalized and not can_be_normalized(dtype):
        raise DTypeError(f"normalized=True needs 8 or 16-bit integers, not {dtype}; leave it out")


def can_be_normalized(dtype: DType) -> bool:
    return dtype.kind in "iu" and dtype.itemsize <= 2


@functools.lru_cache(maxsize=256)
def raw_dtype(itemsize: int) -> DType:
    """A dtype that NumPy copies bit for bit, padding included."""
    return np.dtype(f"u{itemsize}" if itemsize in (1, 2, 4, 8) else f"V{itemsize}")


def as_bytes(array: Array) -> Array:
    """The bytes of a C-contiguous array, as a view."""
    return array.ravel().view(BYTE)
