"""Tensors of different shapes that lie in one Storage and cross the link together."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import DTypeLike

from memruntime.allocator import Allocator
from memruntime.allocators.pool import round_up
from memruntime.capture.values import Samples
from memruntime.errors import ArgumentError, ArgumentTypeError, IndexingError
from memruntime.host import arrays
from memruntime.host.arrays import as_source
from memruntime.layout.dtypes import BYTE, Array
from memruntime.layout.layout import Layout, layout_of
from memruntime.layout.scopes import GLOBAL
from memruntime.layout.strides import ShapeLike
from memruntime.manager import MemoryManager, default_manager
from memruntime.storage.shortage import host_array
from memruntime.storage.storage import View
from memruntime.tensor import Storage, Tensor
from memruntime.transfer import copying


class Batch(Samples, Sequence[Tensor]):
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
        sources = [each if isinstance(each, Tensor) else as_source(each) for each in arrays]
        layouts = [Layout(array.shape, array.dtype, scope, 0, normalized) for array in sources]
        return new_batch(manager.allocator(), layouts).copy_from(sources)

    def copy_from(self, sources: Iterable[Any]) -> Batch:
        """Take one host array or tensor for each sample. Host arrays go in one transfer."""
        checked = checked_samples(self.layout, sources)
        send(self.as_bytes(), self.layout, [self._apart(source) for source in checked])
        return self

    def numpy(self) -> list[Array]:
        """New arrays, from one transfer."""
        return unpacked(copying.to_numpy(self.as_bytes()), self.layout)

    def as_bytes(self) -> Tensor:
        """All of its Storage that the samples span."""
        return self.storage.view(max((layout.stop for layout in self.layout), default=0), BYTE)

    def _apart(self, source: Any) -> Any:
        """A source that writing the samples cannot change."""
        runtime, replicas = self.storage.allocator.runtime, self.storage.replicas
        if not isinstance(source, Tensor):
            return source.copy() if replicas is not None and replicas.may_hold(source) else source
        whole = View(self.storage, layout_of(self.storage.nbytes, BYTE))
        ours = source.storage.allocator.runtime is runtime
        overlaps = (
            runtime.may_overlap(source, whole)
            if ours
            else bool(replicas or source.storage.replicas)
        )
        return source.copy(GLOBAL) if overlaps else source

    def __contains__(self, value: object) -> bool:
        return any(value is sample for sample in self._samples)

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Tensor]: ...
    def __getitem__(self, index: int | slice) -> Tensor | Sequence[Tensor]:
        try:
            return self._samples[index]
        except IndexError, TypeError:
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
        start = round_up(stop, allocator.device.memory.alignment)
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
    """A tensor or a host array that can be copied to `layout`."""
    if isinstance(source, Tensor):
        source.storage.check_usable()
        copying.check(layout, source.layout)
        return source
    array = as_source(source, layout.dtype)
    copying.check(layout, array)
    return array


def checked_samples(wanted: Sequence[Layout], sources: Iterable[Any]) -> list[Any]:
    if not isinstance(sources, Iterable):
        raise ArgumentTypeError(f"a batch takes a list of arrays, not a {type(sources).__name__}")
    given = list(sources)
    if len(given) != len(wanted):
        raise ArgumentError(f"this batch has {len(wanted)} samples; pass as many, not {len(given)}")
    return list(map(checked_source, wanted, given, strict=True))


def send(whole: View, placed: Sequence[Layout], sources: list[Any]) -> None:
    """Copy to the samples within `whole`: packed into one transfer, unless memory is shared."""
    runtime = whole.storage.allocator.runtime
    on_host = all(isinstance(source, np.ndarray) for source in sources)
    recording = runtime.recorders and runtime.recorder()
    if on_host and len(sources) > 1 and not (runtime.device.paths.shared_memory or recording):
        copying.copy(whole, packed(whole, placed, sources))
        return
    for layout, source in zip(placed, sources, strict=True):
        offset = whole.layout.offset + layout.offset
        if layout.size:
            copying.copy(
                View(whole.storage, layout_of(layout.shape, layout.dtype).at(offset)), source
            )


def packed(whole: View, placed: Sequence[Layout], sources: list[Array]) -> Array:
    runtime, nbytes = whole.storage.allocator.runtime, whole.layout.nbytes
    data = host_array(runtime, (nbytes,), BYTE, nbytes >= runtime.device.paths.pooled_bytes)
    for sample, source in zip(unpacked(data, placed), sources, strict=True):
        arrays.assign(sample, source)
    return data


def unpacked(data: Array, placed: Sequence[Layout]) -> list[Array]:
    return [
        np.ndarray(each.shape, each.dtype, data, each.offset if each.size else 0) for each in placed
    ]
