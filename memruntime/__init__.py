"""Pooled OpenCL memory with buffer and texture views that agree."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from memruntime.allocator import Allocator
from memruntime.allocators.stats import Stats
from memruntime.copying import copy
from memruntime.discovery import devices
from memruntime.errors import (
    ArgumentError,
    ArgumentTypeError,
    AxisError,
    BuildError,
    CorruptionError,
    DeviceError,
    DTypeError,
    Error,
    ExportError,
    FileError,
    IndexingError,
    KernelNameError,
    OutOfMemoryError,
    StateError,
)
from memruntime.layout import Layout
from memruntime.manager import LeakWarning, MemoryManager, default_manager
from memruntime.scopes import SCOPES, TEXTURE_SCOPES
from memruntime.storage import Storage
from memruntime.tensor import BufferView, Tensor, TextureView

if TYPE_CHECKING:
    from memruntime.kernels.batch import Batch
    from memruntime.kernels.cast import cast
    from memruntime.kernels.checker import check_kernel
    from memruntime.kernels.compiled import CompiledGraph
    from memruntime.kernels.concat import concat
    from memruntime.kernels.context import KernelContext
    from memruntime.kernels.graph import Graph
    from memruntime.kernels.packing import pack, unpack
    from memruntime.kernels.pending import PendingRun
    from memruntime.kernels.protocol import Kernel, Requirements
    from memruntime.kernels.resize import resize
    from memruntime.program import Program

# Loaded at first use, to keep the import quick.
_LAZY = {
    "Batch": "memruntime.kernels.batch",
    "CompiledGraph": "memruntime.kernels.compiled",
    "Graph": "memruntime.kernels.graph",
    "Kernel": "memruntime.kernels.protocol",
    "KernelContext": "memruntime.kernels.context",
    "PendingRun": "memruntime.kernels.pending",
    "Program": "memruntime.program",
    "Requirements": "memruntime.kernels.protocol",
    "cast": "memruntime.kernels.cast",
    "check_kernel": "memruntime.kernels.checker",
    "concat": "memruntime.kernels.concat",
    "pack": "memruntime.kernels.packing",
    "resize": "memruntime.kernels.resize",
    "unpack": "memruntime.kernels.packing",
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
    "CompiledGraph",
    "CorruptionError",
    "DTypeError",
    "DeviceError",
    "Error",
    "ExportError",
    "FileError",
    "Graph",
    "IndexingError",
    "Kernel",
    "KernelContext",
    "KernelNameError",
    "Layout",
    "LeakWarning",
    "MemoryManager",
    "OutOfMemoryError",
    "PendingRun",
    "Program",
    "Requirements",
    "StateError",
    "Stats",
    "Storage",
    "Tensor",
    "TextureView",
    "cast",
    "check_kernel",
    "concat",
    "copy",
    "default_manager",
    "devices",
    "pack",
    "resize",
    "unpack",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'memruntime' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_LAZY[name]), name)
    return value
