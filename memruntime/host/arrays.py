"""Whatever the caller has on the host, as a NumPy array."""

import sys
from typing import Any

import numpy as np

from memruntime.errors import ArgumentError, ArgumentTypeError, DTypeError, OutOfRangeError
from memruntime.host import in_flight
from memruntime.layout.dtypes import BYTE, Array, DType, device_dtype, raw_dtype
from memruntime.layout.strides import reach

_PYTHON_VALUES = (int, float, complex, str, bytes, list, tuple, range)


def as_source(data: Any, dtype: DType | None = None, wait: bool = True) -> Array:
    """No copy is made of an array. Only Python scalars, alone or in lists, are cast to `dtype`.

    With `wait`, no transfer is still writing it.
    """
    if type(data) is np.ndarray:
        array = data
    elif isinstance(data, bytes) and (dtype is None or dtype.kind not in "SV"):
        array = np.frombuffer(data, BYTE)
    elif isinstance(data, _PYTHON_VALUES):
        array = _from_python(data, dtype)
    else:
        array = _from_array_like(data)
    if array.dtype.hasobject:
        device_dtype(array.dtype)
    if wait and in_flight.writers.classes:
        in_flight.wait_for(array, write=False)
    return array


def as_own_memory(data: Any, use: str = "pin") -> Array:
    """An array over the caller's own memory."""
    array = data if type(data) is np.ndarray else None
    if array is None and not isinstance(data, (*_PYTHON_VALUES, np.generic)) and _is_on_host(data):
        array = _from_array_like(data)
        if array is not data and array.base is None:  # it gave a copy
            array = None
    if array is None:
        raise ArgumentTypeError(
            f"cannot {use} a {type(data).__name__}, which has no memory of its own on the host; "
            f"pass a {'tensor or a writable ' * (use != 'pin')}host array"
        )
    return array


def as_target(data: Any, wait: bool = True) -> Array:
    """A writable array over the caller's own memory. With `wait`, no transfer is still using it."""
    array = data if type(data) is np.ndarray else as_own_memory(data, "copy into")
    if not array.flags.writeable:
        raise ArgumentError("the destination array is read-only; pass a writable one")
    if wait and (in_flight.writers.classes or in_flight.readers.classes):
        in_flight.wait_for(array, write=True)
    return array


def as_raw(array: Array) -> Array:
    return array.view(raw_dtype(array.itemsize))


def assign(target: Array, source: Array) -> None:
    """Copy between arrays of one dtype in any byte orders, keeping the padding of structs."""
    same = target.dtype == source.dtype
    if same or source.dtype.names:
        as_raw(target)[...] = as_raw(source)
    if not same:
        target[...] = source


def native(array: Array, dtype: DType) -> Array:
    """`array` in the byte order of `dtype`: itself, or a copy."""
    if array.dtype == dtype:
        return array
    swapped = np.empty_like(array, dtype)
    assign(swapped, array)
    return swapped


def span_of(array: Array) -> Array:
    """The bytes from the array's lowest to its highest, as a view."""
    flips: Any = (*(slice(None, None, -1 if stride < 0 else 1) for stride in array.strides), ...)
    rising = array[flips]
    first = as_raw(rising)[(*(slice(1),) * array.ndim, None)].reshape(1).view(BYTE)
    length = reach(rising.shape, rising.strides)[1] + array.itemsize
    return np.lib.stride_tricks.as_strided(first, (length,), (1,))


def _from_python(data: Any, dtype: DType | None) -> Array:
    if isinstance(data, (list, tuple)):
        in_flight.wait_for_values(data)
        if not (dtype and dtype.names) and _holds_arrays(data):
            dtype = None
    try:
        return np.asarray(data, dtype)
    except OverflowError as error:
        raise OutOfRangeError(f"{error}; use a wider dtype") from error
    except (TypeError, ValueError) as error:
        raise DTypeError(
            f"cannot make an array of {dtype or 'numbers'} from this: {error}"
        ) from error


def _holds_arrays(nested: Any) -> bool:
    """Whether any item, at any depth, has a dtype of its own."""
    kinds = set(map(type, nested))
    if any(issubclass(kind, np.ndarray) for kind in kinds):
        for item in nested:
            if isinstance(item, np.ndarray):
                as_source(item, wait=False)  # refuses a masked one
    if not all(issubclass(kind, _PYTHON_VALUES) for kind in kinds):
        return True
    has_lists = any(issubclass(kind, (list, tuple)) for kind in kinds)
    return has_lists and any(_holds_arrays(i) for i in nested if isinstance(i, (list, tuple)))


def _is_on_host(data: Any) -> bool:
    return not hasattr(data, "__dlpack_device__") or data.__dlpack_device__()[0] in (1, 3)


def _from_array_like(data: Any) -> Array:
    if isinstance(data, np.ndarray):
        if "numpy.ma" in sys.modules and isinstance(data, np.ma.MaskedArray):
            raise DTypeError("a masked array would lose its mask; pass .filled(value) or .data")
        return np.asarray(data)
    module = type(data).__module__.partition(".")[0]
    if module == "pyopencl":
        raise ArgumentTypeError(
            f"a pyopencl {type(data).__name__} is not host data; wrap it with manager.adopt(...)"
        )
    try:
        if "torch" in sys.modules and isinstance(data, sys.modules["torch"].Tensor):
            return _from_torch(data.detach().cpu())
        if hasattr(data, "__dlpack__") and not (hasattr(data, "__array__") and _is_on_host(data)):
            return np.from_dlpack(data, device=None if _is_on_host(data) else "cpu")
        array = np.asarray(data)
        # Pillow's true pixels are 255, which kernels would see.
        return array.view(BYTE) != 0 if module == "PIL" and array.dtype == bool else array
    except (TypeError, ValueError, BufferError, RuntimeError, ImportError) as error:
        raise ArgumentTypeError(
            f"cannot read a {type(data).__name__} as an array ({error}); convert it to NumPy first"
        ) from error


def _from_torch(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    if tensor.dtype != torch.bfloat16:
        return np.asarray(tensor.numpy())
    import ml_dtypes

    return np.asarray(tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16))
