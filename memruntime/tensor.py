"""Tensors: the views of a Storage that users hold."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl
from numpy.typing import DTypeLike

from memruntime.errors import ArgumentError, ArgumentTypeError, Error
from memruntime.interop import exports
from memruntime.layout.dtypes import Array, DType, as_bytes
from memruntime.layout.layout import Layout
from memruntime.layout.scopes import GLOBAL
from memruntime.layout.strides import Shape
from memruntime.storage.mirrors import Claim
from memruntime.storage.storage import Storage, View
from memruntime.transfer import copying

if TYPE_CHECKING:
    import pyopencl.array

    from memruntime.manager import MemoryManager


class Tensor(View):
    """A view of a Storage. Indexing, `reshape`, `transpose` and `view` give others of the same bytes."""

    __slots__ = ()

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def strides(self) -> Shape:
        """In bytes."""
        return self.layout.strides

    @property
    def offset(self) -> int:
        """Bytes from the start of the Storage to the first element."""
        return self.layout.offset

    @property
    def ndim(self) -> int:
        return len(self.layout.shape)

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes

    @property
    def scope(self) -> str:
        return self.layout.scope

    @property
    def normalized(self) -> bool:
        return self.layout.normalized

    @property
    def extent(self) -> tuple[int, int]:
        """(width, height); a buffer is (size, 1)."""
        return self.layout.extent

    @property
    def manager(self) -> MemoryManager:
        from memruntime.manager import MemoryManager

        return MemoryManager._of(self.storage.allocator.runtime)

    def copy_from(self, source: Any, *, flat: bool = False) -> Tensor:
        """Copy a host array or a tensor into this view, as `copy` does, and return the view."""
        if not (type(source) is np.ndarray and copying.moved_plainly(self, source, True)):
            copying.copy(self, source, flat=flat)
        return self

    def numpy(self) -> Array:
        """A new C-ordered array with this view's elements."""
        return copying.to_numpy(self)

    def copy(self, scope: str | None = None) -> Tensor:
        """A dense copy on the device, in a new Storage. It is a buffer if it is no legal texture."""
        scope = self._standalone_scope() if scope is None else scope
        layout = Layout(self.shape, self.dtype, scope, 0, self.normalized and scope != GLOBAL)
        return self.storage.allocator.empty(layout).copy_from(self)

    def fill(self, value: Any) -> Tensor:
        copying.assign(self, value)
        return self

    def __getitem__(self, key: Any) -> Tensor:
        return self._derive(self.layout[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        copying.assign(self if key is ... else self[key], value)

    def reshape(self, *shape: Any) -> Tensor:
        """A view; raises where NumPy would copy."""
        return self._derive(self.layout.reshape(*shape))

    def transpose(self, *axes: Any) -> Tensor:
        return self._derive(self.layout.transpose(*axes))

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def view(self, dtype: DTypeLike) -> Tensor:
        """The same bytes as another dtype."""
        return self._derive(self.layout.view(dtype))

    def flat_index(self, coord: Any) -> Any:
        return self.layout.flat_index(coord)

    def coord(self, flat: Any) -> Any:
        return self.layout.coord(flat)

    def storage_index(self, coord: Any) -> Any:
        return self.layout.storage_index(coord)

    def texel(self, coord: Any) -> Any:
        return self.layout.texel(coord)

    def map(self, mode: str = "rw") -> AbstractContextManager[Array]:
        """The elements as a host array for the length of a `with`. `mode` is "r", "w" or "rw"."""
        return exports.mapping(self, mode)

    def handle(self, queue: cl.CommandQueue | None = None) -> AbstractContextManager[Any]:
        """A `cl.Buffer` or `cl.Image` of exactly this view, for the length of a `with`."""
        return exports.raw_handle(self, queue)

    def to_pyopencl(self) -> pyopencl.array.Array:
        """A pyopencl array of the same memory. While it lives, the Storage syncs eagerly."""
        return exports.to_pyopencl(self)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ArgumentError("np.asarray(tensor) always copies; use `with tensor.map()`")
        array = self.numpy()
        return array if dtype is None else array.astype(dtype, copy=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return exports.dlpack_device(self)

    def __dlpack__(self, **request: Any) -> Any:
        return exports.to_dlpack(self, **request)

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentTypeError("a 0-d tensor has no length; use .numpy()")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __contains__(self, value: object) -> bool:
        return value in self.numpy()

    def __bool__(self) -> bool:
        raise ArgumentError("a tensor has no truth value; use `is None`, .size or .numpy()")

    def __copy__(self) -> Tensor:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        from memruntime.manager import restore_tensor

        scope = self._standalone_scope()
        data = as_bytes(self.numpy())  # as bytes, since NumPy's pickle drops the padding of structs
        return restore_tensor, (
            data,
            self.shape,
            self.dtype,
            scope,
            self.normalized and scope != GLOBAL,
        )

    def __repr__(self) -> str:
        extras = ", normalized" * self.normalized + ", released" * self.storage.released
        return (
            f"Tensor(shape={self.shape}, dtype={self.dtype}, scope={self.scope!r}, "
            f"device={self.storage.allocator.device.name!r}{extras})"
        )

    def _derive(self, layout: Layout) -> Tensor:
        self.storage._check_usable()
        return type(self)(self.storage, layout, self._claim)

    def _standalone_scope(self) -> str:
        """A derived view need not be a legal texture; a copy of such a one is a buffer."""
        try:
            if self.scope != GLOBAL:
                self.storage.allocator.device.check_extent(self.layout)
        except Error:
            return GLOBAL
        return self.scope


class BufferView(Tensor):
    """A tensor that kernels take as `global T*`."""

    __slots__ = ()


class TextureView(Tensor):
    """A tensor that kernels take as `image2d_t`."""

    __slots__ = ()


def make_view(storage: Storage, layout: Layout, claim: Claim | None) -> Tensor:
    return (BufferView if layout.scope == GLOBAL else TextureView)(storage, layout, claim)
