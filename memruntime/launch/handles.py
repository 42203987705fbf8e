"""Refusing a launch in which a copy would undo what the kernel writes through a raw handle."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pyopencl as cl

from memruntime.allocators.blocks import Block
from memruntime.errors import ExportError
from memruntime.launch.signature import Parameter, overlap_remedy
from memruntime.layout.dtypes import BYTE
from memruntime.layout.layout import Layout, layout_of
from memruntime.layout.overlap import share_bytes
from memruntime.storage.foreign import lease_on, root_of
from memruntime.storage.runtime import Runtime
from memruntime.storage.storage import View


class _Write(NamedTuple):
    parameter: Parameter
    replicas: Any
    layout: Layout
    block: Any  # that the kernel sees, or None for a copy


def check_writes(
    runtime: Runtime,
    tensors: Iterable[tuple[Parameter, View, Any]],
    others: Iterable[tuple[Parameter, Any]],
) -> None:
    """Each tensor comes with the block in which the kernel sees it, or None if that is a copy."""
    writes = [
        _Write(parameter, view.storage.replicas, view.layout, block)
        for parameter, view, block in tensors
        if parameter.written and view.storage.replicas is not None
    ]
    handles = list(_through_handles(runtime, others)) if writes else []
    handles += [each for write in handles + writes for each in _stood_for(runtime, write)]
    for handle in handles:
        for write in writes:
            if _collide(handle, write):
                first, second = handle.parameter, write.parameter
                raise ExportError(
                    f"{first.label} overlaps {second.label} through a raw handle, and one is a "
                    f"copy, so a write would be lost; {overlap_remedy([first, second])}"
                )


def _collide(handle: _Write, write: _Write) -> bool:
    if write.replicas is not handle.replicas or write.block is handle.block:
        return False
    if not (write.parameter.declared_written or handle.parameter.declared_written):
        return False
    if isinstance(write.block, Block) and isinstance(handle.block, Block):
        # A replica takes over the gaps of a strided view too.
        return write.layout.start < handle.layout.stop and handle.layout.start < write.layout.stop
    return share_bytes(write.layout, handle.layout)


def _through_handles(runtime: Runtime, others: Iterable[tuple[Parameter, Any]]) -> Iterator[_Write]:
    for parameter, value in others:
        if not (parameter.written and isinstance(value, cl.MemoryObjectHolder)):
            continue
        lease = lease_on(value, runtime)
        if lease is not None and lease.storage.allocator.runtime is runtime:
            replicas, start = lease.storage.replicas, lease.start
        else:
            root, start = root_of(value)
            replicas = runtime.adopted.get(root.int_ptr)
        if replicas is not None:
            yield from _exposed(parameter, value, replicas, start)


def _exposed(parameter: Parameter, handle: Any, replicas: Any, start: int) -> Iterator[_Write]:
    """Exports of one byte all have it in one block. An image's own size may count padding."""
    for export in replicas.watchers.overlapping(start, start + 1):
        if export.in_place:
            nbytes = export.stop - start if isinstance(handle, cl.Image) else handle.size
            yield _Write(parameter, replicas, layout_of(nbytes, BYTE, offset=start), export.block)


def _stood_for(runtime: Runtime, write: _Write) -> Iterator[_Write]:
    """A write to a handle's stand-in is one to its view, which may be of another stand-in."""
    found = runtime.stand_ins.get(id(write.replicas))
    if found and (stand_in := found()):
        view = stand_in.view
        yield (write := _Write(write.parameter, view.storage.replicas, view.layout, stand_in))
        yield from _stood_for(runtime, write)
