"""The cases of `memruntime roundtrip`: the conformance matrix, or those of the caller's arrays."""

from __future__ import annotations

import functools
import itertools
import tokenize
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from memruntime.errors import ArgumentError, FileError
from memruntime.layout.dtypes import TEXTURE_DTYPES, Array, DType, can_be_normalized, device_dtype
from memruntime.layout.layout import Layout
from memruntime.layout.scopes import GLOBAL, SCOPES, TEXTURE_SCOPES
from memruntime.manager import MemoryManager
from memruntime.tools.roundtrip.checks import CHECKS, Trial, check_scenario

NO_IMAGES = "this device has no images, so it has no textures"

_TEXTURE, _WEIGHT, _NHWC = TEXTURE_SCOPES
_BUFFER_DTYPES = (*TEXTURE_DTYPES, *map(np.dtype, ("float64", "int64", "complex64", "bool")))
# Each scope folds these differently. The second's widths are multiples of 64, which can alias.
_AXES = (3, 5, 3, 7), (2, 3, 3, 64)
_GREY = 13, 37
_THIN = (1, 1, 4), (1, 131, 3), (131, 1, 2)
# Over 4 MiB, where threads, pinned staging and the image kernels take over.
_LARGE = (
    Layout((1201, 2003), "float32"),
    Layout((521, 1031, 4), "float32", _TEXTURE),
    Layout((1201, 1203, 3), "uint8", _WEIGHT, normalized=True),
    Layout((1, 523, 1024, 4), "float16", _NHWC),
)
_TVM_A, _TVM_B = (1, 16, 16, 8, 4), (1, 8, 16, 16, 4)
_TVM_SCENARIOS = (
    (((16, 16, 4), _TEXTURE), ((16, 16, 4), GLOBAL)),
    ((_TVM_A[:-1], GLOBAL), (_TVM_B[:-1], GLOBAL)),
    ((_TVM_A, GLOBAL), (_TVM_B, _TEXTURE)),
    ((_TVM_A, _TEXTURE), (_TVM_B, GLOBAL)),
    ((_TVM_A, _TEXTURE), (_TVM_B, _TEXTURE)),
)


@dataclass(frozen=True, eq=False)
class Case:
    group: str  # a scope, or "tvm"
    subject: str
    check: str
    run: Callable[[Trial], None]
    layout: Layout
    skip: str | None = None  # why it cannot run
    file: Path | None = None
    given: Array | None = None

    @property
    def name(self) -> str:
        return f"{self.group}/{self.subject}/{self.check}"


def conformance_cases(manager: MemoryManager) -> Iterator[Case]:
    def skip(*layouts: Layout) -> str | None:
        needs_images = any(layout.scope != GLOBAL for layout in layouts)
        return NO_IMAGES if needs_images and not manager.paths.images else None

    for layout in (*_matrix(), *_LARGE):
        subject = f"{_dtype_name(layout)}/{'x'.join(map(str, layout.shape))}"
        for check, run in CHECKS.items():
            yield Case(layout.scope, subject, check, run, layout, skip(layout))
    for number, views in enumerate(_TVM_SCENARIOS, 1):
        layouts = tuple(Layout(shape, "float32", scope) for shape, scope in views)
        run = functools.partial(check_scenario, layouts)
        yield Case("tvm", str(number), "views", run, layouts[0], skip(*layouts))


def _matrix() -> Iterator[Layout]:
    shapes = [(*axes, channels) for axes in _AXES for channels in (1, 2, 3, 4)] + [_GREY]
    for scope in SCOPES:
        for dtype in _BUFFER_DTYPES if scope == GLOBAL else TEXTURE_DTYPES:
            for normalized, shape in itertools.product(_normalizations(dtype, scope), shapes):
                yield Layout(shape, dtype, scope, 0, normalized)
        yield from (Layout(thin, "float32", scope) for thin in _THIN)


def _normalizations(dtype: DType, scope: str) -> tuple[bool, ...]:
    return (False, True) if scope != GLOBAL and can_be_normalized(dtype) else (False,)


def _dtype_name(layout: Layout) -> str:
    return layout.dtype.name + "-normalized" * layout.normalized


def file_cases(manager: MemoryManager, file: Path, array: Array) -> Iterator[Case]:
    """Every check in every scope. Those that the array does not suit are skipped, with the reason."""
    for scope in SCOPES:
        for normalized in _normalizations(array.dtype, scope):
            layout, unfit = Layout(array.shape, array.dtype), None
            try:
                layout = Layout(array.shape, array.dtype, scope, 0, normalized)
                if scope != GLOBAL and manager.paths.images:
                    manager.allocator().texture_format(layout)
                elif scope != GLOBAL:
                    unfit = NO_IMAGES
            except ArgumentError as error:
                unfit = f"{file}: {error}"
            for check, run in CHECKS.items():
                empty = check == "kernels" and not array.size
                skip = unfit or (
                    f"{file}: an empty array gives a kernel no work" if empty else None
                )
                subject = f"{file}/{_dtype_name(layout)}"
                yield Case(scope, subject, check, run, layout, skip, file, array)


def load_array(file: Path) -> Array:
    try:
        with file.open("rb") as stream:
            array: Array = np.lib.format.read_array(stream, allow_pickle=False)
        device_dtype(array.dtype)
    except OSError as error:
        raise FileError(f"{file}: cannot read: {error.strerror or error}") from error
    except (
        ValueError,
        TypeError,
        OverflowError,
        MemoryError,
        SyntaxError,
        tokenize.TokenError,
    ) as error:
        cause = str(error).partition("\n")[0]
        raise FileError(
            f"{file}: not a usable .npy file ({cause}); save one array of numbers with numpy.save"
        ) from error
    return array
