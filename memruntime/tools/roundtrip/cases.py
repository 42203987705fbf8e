"""The cases of `memruntime roundtrip`: the conformance matrix, or those of the caller's arrays."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from memruntime import SCOPES, TEXTURE_SCOPES, ArgumentError, Layout, MemoryManager
from memruntime.layout.dtypes import TEXTURE_DTYPES, Array, DType, can_be_normalized
from memruntime.layout.scopes import GLOBAL
from memruntime.tools.roundtrip.checks import CHECKS, Trial, check_scenario
from memruntime.tools.roundtrip.graphs import check_graph, check_resize
from memruntime.tools.roundtrip.slabs import check_slab

ALL_CHECKS = (*CHECKS, "slab", "graph")
ONE_MEMORY, TRACKED = "one memory", "tracked"
NO_IMAGES = "this device has no images, so it has no textures"

_TEXTURE, _WEIGHT, _NHWC = TEXTURE_SCOPES
_DEEP_SCOPES = tuple(scope for scope in SCOPES if scope not in (GLOBAL, *TEXTURE_SCOPES))
_BUFFER_DTYPES = (*TEXTURE_DTYPES, *map(np.dtype, ("float64", "int64", "complex64", "bool")))
# Each scope folds these differently. The second's widths are multiples of 64, which can alias.
_AXES = (3, 5, 3, 7), (2, 3, 3, 64)
_GREY = 5, 13, 37  # without the depth, for a 2D texture
_THIN = (1, 1, 4), (1, 131, 3), (131, 1, 2)
# Over 4 MiB, where threads, pinned staging and the image kernels take over.
_LARGE = (
    Layout((1201, 2003), "float32"),
    Layout((521, 1031, 4), "float32", _TEXTURE),
    Layout((1201, 1203, 3), "uint8", _WEIGHT, normalized=True),
    Layout((1, 523, 1024, 4), "float16", _NHWC),
    *(Layout((33, 129, 255), "float32", scope) for scope in _DEEP_SCOPES),
)
_RESIZED = (("int8", True), ("uint8", True), ("float32", False))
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
    textures: bool  # it has any
    quick: bool = True  # it runs without --full
    skip: str | None = None  # why it cannot run
    file: Path | None = None
    given: Array | None = None
    second_pass: bool = False  # it is repeated with tracked textures, on a device of one memory
    ending: str = ""  # tells the two passes apart

    @property
    def name(self) -> str:
        return f"{self.group}/{self.subject}/{self.check}{self.ending}"


def for_device(manager: MemoryManager, cases: Iterable[Case]) -> list[Case]:
    """Textures are skipped without images, and run a second time where they are one memory."""
    first, second = [], []
    for case in cases:
        if case.textures and not manager.paths.images:
            case = dataclasses.replace(case, skip=NO_IMAGES)
        if case.textures and manager.paths.shared_images and not case.skip:
            second.append(dataclasses.replace(case, second_pass=True, ending="/tracked"))
            case = dataclasses.replace(case, ending="/one-memory")
        first.append(case)
    return first + second


def conformance_cases() -> Iterator[Case]:
    for layout, quick in (*_matrix(), *((layout, True) for layout in _LARGE)):
        for check, run in CHECKS.items():
            yield _case(layout, check, run, quick)
    for scope in SCOPES:
        for axes in _AXES:
            layout = Layout((*axes, 4), "float32", scope)
            yield _case(layout, "graph", check_graph)
            if scope != GLOBAL:
                crowded = functools.partial(check_slab, crowded=True)
                yield _case(layout, "slab", crowded, scope in (_TEXTURE, *_DEEP_SCOPES), "-crowded")
    for layout, quick in _matrix():
        if layout.scope != GLOBAL:
            yield _case(layout, "slab", check_slab, quick)
    for dtype, normalized in _RESIZED:
        layout = Layout((12, 18, 4), dtype, _TEXTURE, 0, normalized)
        yield _case(layout, "graph", check_resize, dtype == "int8", "-resized")
    for number, views in enumerate(_TVM_SCENARIOS, 1):
        layouts = tuple(Layout(shape, "float32", scope) for shape, scope in views)
        run = functools.partial(check_scenario, layouts)
        textures = any(layout.scope != GLOBAL for layout in layouts)
        yield Case("tvm", str(number), "views", run, layouts[0], textures)


def _case(
    layout: Layout, check: str, run: Callable[[Trial], None], quick: bool = True, variant: str = ""
) -> Case:
    subject = f"{_dtype_name(layout)}/{'x'.join(map(str, layout.shape))}{variant}"
    return Case(layout.scope, subject, check, run, layout, layout.scope != GLOBAL, quick)


def _matrix() -> Iterator[tuple[Layout, bool]]:
    """Each layout, and whether the quick run has it.

    That has every image format in "global.texture", on odd and aliasing widths by turns. The other
    scopes have each dtype once, with the shapes by turns.
    """
    for scope in SCOPES:
        grey = _GREY if scope in _DEEP_SCOPES else _GREY[1:]
        shapes = [*((*axes, channels) for channels in (1, 2, 3, 4) for axes in _AXES), grey]
        dtypes = _BUFFER_DTYPES if scope == GLOBAL else TEXTURE_DTYPES
        kinds = [(dtype, each) for dtype in dtypes for each in _normalizations(dtype, scope)]
        for (turn, (dtype, normalized)), (index, shape) in itertools.product(
            enumerate(kinds), enumerate(shapes)
        ):
            if scope == _TEXTURE:
                quick = index % 2 == (turn + index // 2) % 2
            else:
                quick = index == (-turn - 1) % len(shapes)
            yield Layout(shape, dtype, scope, 0, normalized), quick
        yield from ((Layout(thin, "float32", scope), True) for thin in _THIN)


def _normalizations(dtype: DType, scope: str) -> tuple[bool, ...]:
    return (False, True) if scope != GLOBAL and can_be_normalized(dtype) else (False,)


def _dtype_name(layout: Layout) -> str:
    return layout.dtype.name + "-normalized" * layout.normalized


def file_cases(manager: MemoryManager, file: Path, name: str, array: Array) -> Iterator[Case]:
    """Every check in every scope. Those that the array does not suit are skipped, with the reason."""
    for scope in SCOPES:
        for normalized in _normalizations(array.dtype, scope):
            layout, unfit = Layout(array.shape, array.dtype), None
            try:
                layout = Layout(array.shape, array.dtype, scope, 0, normalized)
                if scope != GLOBAL and manager.paths.images:
                    manager.empty(array.shape, array.dtype, scope, normalized)
            except ArgumentError as error:
                unfit = f"{name}: {error}"
            for check, run in CHECKS.items():
                empty = check == "kernels" and not array.size
                skip = unfit or (
                    f"{name}: an empty array gives a kernel no work" if empty else None
                )
                subject = f"{name}/{_dtype_name(layout)}"
                yield Case(
                    scope, subject, check, run, layout, scope != GLOBAL, True, skip, file, array
                )
