"""Tensors of different shapes that lie in one Storage and cross the link together."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import DTypeLike

from memruntime.allocators.pool import round_up
from memruntime.errors import ArgumentError, ArgumentTypeError, IndexingError
from memruntime.host.arrays import as_raw, as_source
from memruntime.kernels.ops.dispatch import translated
from memruntime.layout.dtypes import BYTE, Array
from memruntime.layout.layout import Layout, layout_of
from memruntime.layout.scopes import GLOBAL
from memruntime.layout.strides import ShapeLike
from memruntime.manager import MemoryManager, default_manager
from memruntime.storage.allocator import Allocator
from memruntime.storage.storage import BUFFER, READ, REPLACE, Access, Storage
from memruntime.tensor import Tensor
from memruntime.transfer.copying import _check, _native
from memruntime.transfer.link import Link


class Batch(Sequence[Tensor]):
    """A sequence of views of `storage`. `layout` is the tuple of their layouts."""

    __slots__ = ("_samples", "layout", "storage")

    def __init__(self, storage: Storage, layouts: Iterable[Layout]) -> None:
        self.storage = storage
        self.layout = tuple(layouts)
        if (
            list(self.layout)
            != end_to_end(storage.allocator, (each.dense() for each in self.layout))[0]
        ):
            raise ArgumentError(
                "samples lie densely, end to end; use Batch.empty or Batch.from_arrays"
            )
        self._samples = tuple(map(storage.view_as, self.layout))

    @staticmethod
    def empty(
        manager: MemoryManager,
        shapes: Iterable[ShapeLike],
        dtype: DTypeLike = "float32",
        scope: str = GLOBAL,
        normalized: bool = False,
    ) -> Batch:
        layouts = [Layout(shape, dtype, scope, 0, normalized) for shape in shapes]
        return new_batch(manager.allocator(), layouts)

    @staticmethod
    def from_arrays(
        manager: MemoryManager, arrays: Iterable[Any], scope: str = GLOBAL, normalized: bool = False
    ) -> Batch:
        if not (isinstance(manager, MemoryManager) and isinstance(arrays, Iterable)):
            raise ArgumentTypeError("Batch.from_arrays takes a manager, and then a list of arrays")
        sources = [as_source(array) for array in arrays]
        layouts = [Layout(array.shape, array.dtype, scope, 0, normalized) for array in sources]
        return new_batch(manager.allocator(), layouts).copy_from(sources)

    def copy_from(self, sources: Iterable[Any]) -> Batch:
        """Take one host array or tensor for each sample. Host arrays go in one transfer."""
        checked = checked_samples(self.layout, sources)
        if all(isinstance(source, np.ndarray) for source in checked):
            self._send(self.storage.allocator.runtime.link, checked)
        else:
            checked = [self._apart(source) for source in checked]
            for sample, source in zip(self, checked, strict=True):
                sample.copy_from(source)
        return self

    def numpy(self) -> list[Array]:
        """New arrays, from one transfer."""
        return self._receive(self.storage.allocator.runtime.link)

    def _apart(self, source: Any) -> Any:
        """A source that writing the samples cannot change."""
        is_ours = isinstance(source, Tensor) and source.storage._shares_memory_with(self.storage)
        return source.copy(GLOBAL) if is_ours else source

    def _bytes(self) -> Tensor:
        return self.storage.view(max((layout.stop for layout in self.layout), default=0), BYTE)

    def _send(self, link: Link, arrays: Sequence[Array]) -> None:
        whole = self._bytes()
        if not whole.size:
            return
        with translated, Access(whole, REPLACE, BUFFER) as access:
            pairs = [pair for pair in zip(self.layout, arrays, strict=True) if pair[0].size]
            if len(pairs) == 1 or access.block.slab.memory.host is not None:
                for layout, array in pairs:
                    link.write(access.block, layout.offset, as_raw(array))
            else:
                packed = link.result(whole.shape, BYTE, whole.nbytes)
                for layout, array in pairs:
                    as_raw(_within(packed, layout))[...] = as_raw(array)
                link.write(access.block, 0, packed)
        self.storage.allocator.device.traffic.uploaded_bytes += sum(a.nbytes for a in arrays)

    def _receive(self, link: Link) -> list[Array]:
        whole = self._bytes()
        packed = link.result(whole.shape, BYTE, whole.nbytes)
        if whole.size:
            with translated, Access(whole, READ, BUFFER) as access:
                link.read(access.block, 0, packed)
        arrays = [_within(packed, layout) for layout in self.layout]
        self.storage.allocator.device.traffic.downloaded_bytes += sum(a.nbytes for a in arrays)
        return arrays

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Tensor]: ...
    def __getitem__(self, index: int | slice) -> Tensor | Sequence[Tensor]:
        try:
            return self._samples[index]
        except (IndexError, TypeError):
            raise IndexingError(f"{index!r} is no index into a batch of {len(self)}") from None

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._samples)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_batch, (self._samples,)

    def __len__(self) -> int:
        return len(self._samples)

    def __repr__(self) -> str:
        return f"Batch({', '.join(str(layout.shape) for layout in self.layout)})"


# What a kernel takes or gives, and what its `setup` sees of that.
Operand = Tensor | Batch
Spec = Layout | tuple[Layout, ...]


def samples(operand: Operand) -> Sequence[Tensor]:
    return (operand,) if isinstance(operand, Tensor) else operand


def layouts(spec: Spec) -> tuple[Layout, ...]:
    return spec if isinstance(spec, tuple) else (spec,)


def in_scope(spec: Spec, scope: str | None, normalized: bool | None = None) -> Spec:
    """Dense layouts of the same shapes and dtypes. None leaves a setting as it is."""
    if isinstance(spec, tuple):
        return tuple(_in_scope(layout, scope, normalized) for layout in spec)
    return _in_scope(spec, scope, normalized)


def _in_scope(layout: Layout, scope: str | None, normalized: bool | None) -> Layout:
    scope = scope or layout.scope
    if normalized is None:
        normalized = layout.normalized and scope != GLOBAL
    return layout_of(layout.shape, layout.dtype, scope, 0, normalized)


def end_to_end(allocator: Allocator, dense: Iterable[Layout]) -> tuple[list[Layout], int]:
    """The layouts at offsets where kernels can take them in place, and the bytes that they span."""
    placed, stop = [], 0
    for layout in dense:
        start = round_up(stop, allocator.device.memory.block_alignment)
        placed.append(layout.derive(layout.shape, layout.strides, start))
        stop = start + layout.nbytes
    return placed, stop


def new_batch(allocator: Allocator, dense: Iterable[Layout]) -> Batch:
    placed, nbytes = end_to_end(allocator, dense)
    return Batch(allocator.alloc(nbytes), placed)


def restore_batch(tensors: Sequence[Tensor]) -> Batch:
    """Pickles name this function, so its place and its parameters are a stored format."""
    manager = tensors[0].manager if tensors else default_manager()
    return new_batch(manager.allocator(), [each.layout for each in tensors]).copy_from(tensors)


def allocate(allocator: Allocator, spec: Spec) -> Operand:
    return new_batch(allocator, spec) if isinstance(spec, tuple) else allocator.empty(spec)


def checked_source(layout: Layout, source: Any) -> Any:
    """A tensor, or a host array in native byte order, that can be copied to `layout`."""
    if isinstance(source, Tensor):
        source.storage._check_usable()
        _check(layout, source.layout, flat=False)
        return source
    array = as_source(source, layout.dtype)
    _check(layout, array, flat=False)
    return _native(array, layout.dtype)


def checked_samples(wanted: Sequence[Layout], sources: Iterable[Any]) -> list[Any]:
    if not isinstance(sources, Iterable):
        raise ArgumentTypeError(f"a batch takes a list of arrays, not a {type(sources).__name__}")
    given = list(sources)
    if len(given) != len(wanted):
        raise ArgumentError(f"this batch has {len(wanted)} samples; pass as many, not {len(given)}")
    return list(map(checked_source, wanted, given))


def _within(packed: Array, layout: Layout) -> Array:
    return np.ndarray(layout.shape, layout.dtype, packed, layout.offset if layout.size else 0)
