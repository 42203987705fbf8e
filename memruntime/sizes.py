"""Amounts of memory as people write them."""

import math
import numbers
import re
from typing import Any

from memruntime.errors import ArgumentError, ArgumentTypeError

_SIZE = r"\s*(\d{1,30}\.?\d{0,30}(?:e\d{1,2})?|\.\d{1,30})\s*(%|([kmgtp]?)(i?)b?)\s*"


def parse_size(size: Any, whole: int, what: str) -> int:
    """Bytes from a number, a size such as "2GiB" or "500 MB", or a percentage of `whole`."""
    forms = 'a number of bytes, a size such as "2GiB", or a share such as "80%"'
    if isinstance(size, bool) or not isinstance(size, str | numbers.Real):
        raise ArgumentTypeError(f"{what} must be {forms}, not {size!r}")
    if not isinstance(size, str):
        number: Any = size
        if number < 0:
            raise ArgumentError(f"{what}={size} is negative; give {forms}")
        if not math.isfinite(number) or 0 < number < 1:
            raise ArgumentError(f"{what}={size} is no number of bytes; give {forms}")
        return int(number)
    from fractions import Fraction

    match = re.fullmatch(_SIZE, size, re.I)
    if match is None or (match[4] and not match[3]):
        raise ArgumentError(f"{what}={size!r} is no size; give {forms}")
    amount = Fraction(match[1])
    if match[2] == "%":
        if amount > 100:
            raise ArgumentError(f"{what}={size!r} is more than all there is; give 100% at most")
        return int(amount * whole / 100)
    # A bare letter, as in "2G", is binary for the tools that take it.
    base = 1000 if match[2][-1:] in "bB" and not match[4] else 1024
    amount *= base ** " kmgtp".index(match[3].lower() or " ")
    if 0 < amount < 1:
        raise ArgumentError(f"{what}={size!r} is no number of bytes; give {forms}")
    return int(amount)
