"""Every row, in the order of the table."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase

from memruntime.errors import ArgumentError
from memruntime.tools.bench import (
    allocation,
    concats,
    copies,
    fills,
    graphs,
    launches,
    operators,
    startup,
    strided,
    tiles,
    transfers,
    views,
)
from memruntime.tools.bench.rows import Row

_JOBS = (
    allocation,
    views,
    transfers,
    copies,
    strided,
    fills,
    launches,
    concats,
    operators,
    graphs,
    tiles,
    startup,
)
ROWS: list[Row] = [row for job in _JOBS for row in job.ROWS]


def select_rows(patterns: Sequence[str]) -> list[Row]:
    """Those whose name has any pattern as a part or matches it as a glob; all for no pattern."""
    for pattern in patterns:
        if not any(_matches(row.name, pattern) for row in ROWS):
            raise ArgumentError(f"no row matches {pattern!r}; see `memruntime bench --list`")
    return [row for row in ROWS if any(_matches(row.name, p) for p in patterns or ["*"])]


def _matches(name: str, pattern: str) -> bool:
    name, pattern = name.lower(), pattern.lower()
    return pattern in name or fnmatchcase(name, pattern)
