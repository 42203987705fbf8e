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
    from memruntime.kernels.checker import check_kernel
    from memruntime.kernels.concat import concat
    from memruntime.kernels.context import KernelContext
    from memruntime.kernels.protocol import Kernel, Requirements
    from memruntime.program import Program

# Loaded at first use, to keep the import quick.
_LAZY = {
    "Batch": "memruntime.kernels.batch",
    "Kernel": "memruntime.kernels.protocol",
    "KernelContext": "memruntime.kernels.context",
    "Program": "memruntime.program",
    "Requirements": "memruntime.kernels.protocol",
    "check_kernel": "memruntime.kernels.checker",
    "concat": "memruntime.kernels.concat",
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
    "CorruptionError",
    "DTypeError",
    "DeviceError",
    "Error",
    "ExportError",
    "FileError",
    "IndexingError",
    "Kernel",
    "KernelContext",
    "KernelNameError",
    "Layout",
    "LeakWarning",
    "MemoryManager",
    "OutOfMemoryError",
    "Program",
    "Requirements",
    "StateError",
    "Stats",
    "Storage",
    "Tensor",
    "TextureView",
    "check_kernel",
    "concat",
    "copy",
    "default_manager",
    "devices",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'memruntime' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_LAZY[name]), name)
    return value
