"""Work sizes of a launch.

PoCL compiles a kernel again for each work-group size, and left to itself picks a new one for almost
every shape. So groups come from a short list, and a width that none divides is launched in two parts.
"""

import functools
from math import prod
from typing import Any

from memruntime.device.kernels import Grid
from memruntime.errors import ArgumentError
from memruntime.layout.strides import Shape, integers

_WIDTHS = (8, 64, 1024)
_WORTH_SPLITTING = 4096  # work items


def plan_grid(global_size: Any, local_size: Any, group_limit: int, splittable: bool) -> list[Grid]:
    """No parts if the range is empty. A `group_limit` of 0 leaves the choice to the driver."""
    # Checked before the cache is asked, to which 5.0 is 5.
    size = _lengths(global_size, "the global size")
    local = None if local_size is None else _lengths(local_size, "the local size")
    return _plan(size, local, group_limit, splittable)


def is_plain(size: Any) -> bool:
    """Whether it is an int or a tuple of them, which cannot change."""
    if type(size) is not tuple:
        return type(size) is int
    for length in size:  # noqa: SIM110 - it is faster
        if type(length) is not int:
            return False
    return True


def _lengths(given: Any, what: str) -> Shape:
    return given if type(given) is tuple and is_plain(given) else integers(given, what)


@functools.lru_cache(maxsize=1024)
def _plan(size: Shape, local: Shape | None, group_limit: int, splittable: bool) -> list[Grid]:
    if not 1 <= len(size) <= 3 or min(size) < 0 or prod(size) >= 1 << 62:
        raise ArgumentError(f"the global size is 1 to 3 lengths of 0 or more, not {size}")
    if not all(size):
        return []
    if local is not None:
        if len(local) != len(size) or any(
            b < 1 or a % b for a, b in zip(size, local, strict=False)
        ):
            raise ArgumentError(
                f"local size {local} must divide global size {size}, which is never rounded up; "
                "round it yourself and check bounds in the kernel, or leave local_size out"
            )
        return [(size, local, None)]
    if not group_limit:
        return [(size, None, None)]
    width, rest = size[0], size[1:]
    ones, dividing, wide = (1,) * len(rest), 1, 1
    for candidate in _WIDTHS:
        if candidate <= group_limit:
            dividing = dividing if width % candidate else candidate
            wide = candidate if width >= 16 * candidate else wide
    if not splittable or dividing >= wide or prod(size) < _WORTH_SPLITTING:
        return [(size, (dividing, *ones), None)]
    main = width - width % wide
    return [
        ((main, *rest), (wide, *ones), None),
        ((width - main, *rest), (1, *ones), (main, *(0,) * len(rest))),
    ]
