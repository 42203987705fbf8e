"""Pooled OpenCL memory with buffer and texture views that agree."""

import importlib
from typing import TYPE_CHECKING, Any

from memruntime.allocator import Allocator
from memruntime.allocators.stats import Stats
from memruntime.device.discovery import devices
from memruntime.errors import (
    ArgumentError,
    ArgumentTypeError,
    AxisError,
    BuildError,
    CaptureError,
    CorruptionError,
    DeviceError,
    DTypeError,
    Error,
    ExportError,
    FileError,
    IndexingError,
    KernelNameError,
    OutOfMemoryError,
    OutOfRangeError,
    ScopeError,
    StateError,
)
from memruntime.layout.layout import Layout
from memruntime.layout.scopes import SCOPES, TEXTURE_SCOPES
from memruntime.manager import LeakWarning, MemoryManager, default_manager
from memruntime.tensor import BufferView, Storage, Tensor, TextureView
from memruntime.transfer.copying import copy

if TYPE_CHECKING:
    from memruntime.dropin.installation import Installation, install
    from memruntime.kernels.batch import Batch
    from memruntime.kernels.checker import check_kernel
    from memruntime.kernels.context import KernelContext
    from memruntime.kernels.graph.compiled import CompiledGraph, PendingRun
    from memruntime.kernels.graph.graph import Graph
    from memruntime.kernels.ops.cast import cast
    from memruntime.kernels.ops.concat import concat
    from memruntime.kernels.ops.packing import pack, unpack
    from memruntime.kernels.ops.resize import resize
    from memruntime.kernels.protocol import Kernel, Requirements
    from memruntime.launch.program import Program
    from memruntime.tiles.mapping import map_tiles
    from memruntime.transfer.asynchronous import copy_async
    from memruntime.transfer.handle import Transfer

# Loaded at first use, to keep the import quick.
_LAZY = {
    "Batch": "memruntime.kernels.batch",
    "CompiledGraph": "memruntime.kernels.graph.compiled",
    "Graph": "memruntime.kernels.graph.graph",
    "Installation": "memruntime.dropin.installation",
    "Kernel": "memruntime.kernels.protocol",
    "KernelContext": "memruntime.kernels.context",
    "PendingRun": "memruntime.kernels.graph.compiled",
    "Program": "memruntime.launch.program",
    "Requirements": "memruntime.kernels.protocol",
    "Transfer": "memruntime.transfer.handle",
    "cast": "memruntime.kernels.ops.cast",
    "check_kernel": "memruntime.kernels.checker",
    "concat": "memruntime.kernels.ops.concat",
    "install": "memruntime.dropin.installation",
    "map_tiles": "memruntime.tiles.mapping",
    "copy_async": "memruntime.transfer.asynchronous",
    "pack": "memruntime.kernels.ops.packing",
    "resize": "memruntime.kernels.ops.resize",
    "unpack": "memruntime.kernels.ops.packing",
}

__all__ = [
    "SCOPES",
    "TEXTURE_SCOPES",
    "Allocator",
    "ArgumentError",
    "ArgumentTypeError",
    "AxisError",
    "Batch",
    "BufferView",
    "BuildError",
    "CaptureError",
    "CompiledGraph",
    "CorruptionError",
    "DTypeError",
    "DeviceError",
    "Error",
    "ExportError",
    "FileError",
    "Graph",
    "IndexingError",
    "Installation",
    "Kernel",
    "KernelContext",
    "KernelNameError",
    "Layout",
    "LeakWarning",
    "MemoryManager",
    "OutOfMemoryError",
    "OutOfRangeError",
    "PendingRun",
    "Program",
    "Requirements",
    "ScopeError",
    "StateError",
    "Stats",
    "Storage",
    "Tensor",
    "TextureView",
    "Transfer",
    "cast",
    "check_kernel",
    "concat",
    "copy",
    "copy_async",
    "default_manager",
    "devices",
    "install",
    "map_tiles",
    "pack",
    "resize",
    "unpack",
]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name not in _LAZY:
        raise AttributeError(f"module 'memruntime' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_LAZY[name]), name)
    return value
