"""What users hold: a Storage, and the tensors that are its views."""

from __future__ import annotations  # some name what is imported late

import numbers
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl
from numpy.typing import DTypeLike

from memruntime.device.slabs import image_alignment
from memruntime.errors import ArgumentError, ArgumentTypeError
from memruntime.interop import exports, hostviews
from memruntime.layout.dtypes import Array, DType, as_bytes, can_be_normalized
from memruntime.layout.layout import Layout, is_dense, layout_of
from memruntime.layout.scopes import GLOBAL
from memruntime.layout.strides import Shape, ShapeLike
from memruntime.storage.storage import Bytes, View
from memruntime.transfer import copying

if TYPE_CHECKING:
    import pyopencl.array

_VALUES = (numbers.Number, np.generic, np.ndarray, list, tuple)


class Storage(Bytes):
    """Device memory from an allocator. It returns to the pool when its last user goes."""

    __slots__ = ()

    def view(
        self,
        shape: ShapeLike,
        dtype: DTypeLike,
        scope: str = GLOBAL,
        offset: int = 0,
        normalized: bool = False,
    ) -> Tensor:
        """A dense, C-ordered view that starts `offset` bytes in."""
        return self.view_as(layout_of(shape, dtype, scope, offset, normalized))

    def view_as(self, layout: Layout) -> Tensor:
        """A view with this layout, which for a texture must be dense."""
        self.check_usable()
        if layout.stop > self.nbytes or layout.start < 0:
            raise ArgumentError(
                f"a view of shape {layout.shape} and dtype {layout.dtype} at offset {layout.offset} "
                f"needs {layout.stop} bytes, past the end of this Storage of {self.nbytes}; "
                "allocate more, or shrink the view"
            )
        block = self.block
        if layout.scope == GLOBAL:
            view: Tensor = BufferView(self, layout)
            if layout.size and (block is None or block.slab.image is not None):
                self._provide(view)
            return view
        if not is_dense(layout):
            raise ArgumentError(
                "a new texture view is dense and aligned; make one, and then slice it"
            )
        view, device = TextureView(self, layout), self.allocator.device
        alignment = image_alignment(device.memory, device.images.of(layout.form))
        in_place = block and alignment and not block.slab.image
        if layout.size and not (in_place and not (block.offset + layout.offset) % alignment):
            self._provide(view)
        return view

    def _provide(self, view: Tensor) -> None:
        """Allocate what a new view needs, so that running out of memory is raised by making it."""
        runtime, layout = self.allocator.runtime, view.layout

        def provide() -> None:
            replicas, count = self.replicated(), len(runtime.in_use)
            try:
                runtime.in_use.append(replicas)
                if replicas.is_spilled:
                    return  # it comes back when a command needs it
                if layout.scope == GLOBAL:
                    replicas.need_buffer()
                elif image := replicas.mirror(layout.offset, runtime.device.images.of(layout.form)):
                    replicas.viewers.setdefault(image, weakref.WeakSet()).add(view)
            finally:
                del runtime.in_use[count:]

        if self.block is not None or self.replicas is not None:  # or else it is being recorded
            runtime.unrecorded(provide)

    def __enter__(self) -> Storage:
        self.check_usable()
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __reduce__(self) -> Any:
        raise ArgumentError("a Storage cannot be pickled or copied; pickle a view of it")

    def __repr__(self) -> str:
        state = ", released" if self.released else ""
        return f"Storage(nbytes={self.nbytes}, device={self.allocator.device.name!r}{state})"


class Tensor(View):
    """A view of a Storage. Indexing, `reshape`, `transpose` and `view` give others of the same bytes."""

    __slots__ = ()

    storage: Storage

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
    def extent(self) -> tuple[int, ...]:
        """(width, height), and in a scope that has one the depth; a buffer is (size, 1)."""
        return self.layout.extent

    @property
    def manager(self) -> Any:
        """Its `MemoryManager`."""
        runtime = self.storage.allocator.runtime
        return runtime.services.manager(runtime)

    def copy_from(self, source: Any, *, flat: bool = False) -> Tensor:
        """Copy a host array or a tensor into this view, as `copy` does, and return the view."""
        copying.copy(self, source, flat=flat)
        return self

    def numpy(self) -> Array:
        """A new C-ordered array with this view's elements."""
        return copying.to_numpy(self)

    def copy(self, scope: str | None = None) -> Tensor:
        """A dense copy on the device, in a new Storage. It is a buffer if it is no legal texture."""
        scope = standalone_scope(self) if scope is None else scope
        layout = Layout(self.shape, self.dtype, scope, 0, self.normalized and scope != GLOBAL)
        copied: Tensor = self.storage.allocator.empty(layout)
        return copied.copy_from(self)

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

    def ravel(self) -> Tensor:
        """A buffer of the elements in one axis: as in NumPy, a view only if they are dense."""
        if not self.layout.contiguous:
            return self.copy(GLOBAL).reshape(-1)
        flat = self.reshape(self.size)
        return flat if flat.scope == GLOBAL else flat.view(scope=GLOBAL)

    def view(
        self,
        dtype: DTypeLike | None = None,
        *,
        scope: str | None = None,
        normalized: bool | None = None,
    ) -> Tensor:
        """The same bytes as another dtype, or in another scope."""
        layout = self.layout if dtype is None else self.layout.view(dtype)
        if scope is None and normalized is None:
            return self._derive(layout)
        scope = layout.scope if scope is None else scope
        if normalized is None:
            normalized = layout.normalized and scope != GLOBAL and can_be_normalized(layout.dtype)
        other = layout_of(layout.shape, layout.dtype, scope, 0, normalized)
        other = other.derive(layout.shape, layout.strides, layout.offset)
        if scope != GLOBAL and not is_dense(other):  # as a slice of a texture may be
            self.storage.check_usable()
            return TextureView(self.storage, other)
        return Storage.view_as(self.storage, other)

    def item(self) -> Any:
        """The only element, as a Python value."""
        if self.size != 1:
            raise ArgumentTypeError(
                f"a tensor of shape {self.shape} is not one number; index it, or use .numpy()"
            )
        return self.numpy().item()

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
        return hostviews.mapping(self, mode)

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
        return hostviews.dlpack_device(self)

    def __dlpack__(self, **request: Any) -> Any:
        return hostviews.to_dlpack(self, **request)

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

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else repr(self)

    def __eq__(self, other: object) -> bool:
        """One element compares by its value. Anything more is refused, and never a silent False."""
        if other is self:
            return True
        is_text = isinstance(other, str | bytes) and self.dtype.kind in "SU"
        if not (is_text or isinstance(other, (*_VALUES, Tensor))):
            return NotImplemented
        if self.ndim or isinstance(other, list | tuple) or getattr(other, "ndim", 0):
            raise ArgumentTypeError(
                "tensors have no elementwise ==; compare .numpy(), or for identity use `is`"
            )
        return bool(self.numpy() == (other.numpy() if isinstance(other, Tensor) else other))

    __hash__ = object.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        scope = standalone_scope(self)
        data = as_bytes(self.numpy())  # as bytes, since NumPy's pickle drops the padding of structs
        restore = self.storage.allocator.runtime.services.restore_tensor
        return restore, (data, self.shape, self.dtype, scope, self.normalized and scope != GLOBAL)

    def __repr__(self) -> str:
        extras = ", normalized" * self.normalized + ", released" * self.storage.released
        return (
            f"Tensor(shape={self.shape}, dtype={self.dtype}, scope={self.scope!r}, "
            f"device={self.storage.allocator.device.name!r}{extras})"
        )

    def _derive(self, layout: Layout) -> Tensor:
        storage = self.storage
        if storage.block is None or storage.allocator.device.refusal:
            storage.check_usable()
        return type(self)(storage, layout)


def standalone_scope(view: View) -> str:
    """A derived view need not be a legal texture; a copy of such a one is a buffer."""
    layout = view.layout
    legal = layout.scope != GLOBAL and view.storage.allocator.device.images.find(layout.form)
    return layout.scope if legal else GLOBAL


class BufferView(Tensor):
    """A tensor that kernels take as `global T*`."""

    __slots__ = ()


class TextureView(Tensor):
    """A tensor that kernels take as an image."""

    __slots__ = ()
