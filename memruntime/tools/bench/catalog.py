"""Every row, in the order of the table."""

import dataclasses
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from memruntime.errors import ArgumentError
from memruntime.tools.bench import (
    allocation,
    captured,
    concats,
    copies,
    fills,
    graphs,
    installed,
    launches,
    operators,
    overlap,
    startup,
    strided,
    tiles,
    transfers,
    views,
    waste,
)
from memruntime.tools.bench.loads import size_label
from memruntime.tools.bench.rows import Row

_JOBS = (
    allocation,
    views,
    transfers,
    overlap,
    copies,
    strided,
    fills,
    launches,
    concats,
    operators,
    graphs,
    tiles,
    captured,
    installed,
    startup,
    waste,
)
ROWS: list[Row] = [row for job in _JOBS for row in job.ROWS]


def select_rows(patterns: Sequence[str], skipped: Sequence[str] = ()) -> list[Row]:
    """Those whose name has any pattern as a part or matches it as a glob; all for no pattern."""
    for pattern in (*patterns, *skipped):
        if not any(_matches(row.name, pattern) for row in ROWS):
            raise ArgumentError(f"no row matches {pattern!r}; see `memruntime bench --list`")
    chosen = [row for row in ROWS if any(_matches(row.name, p) for p in patterns or ["*"])]
    return [row for row in chosen if not any(_matches(row.name, p) for p in skipped)]


def within_size(rows: Sequence[Row], cap: int) -> list[Row]:
    """A larger row is shrunk, renamed and freed of its targets, or dropped if that name is taken."""
    taken, kept = {row.name for row in rows if row.load.nbytes <= cap}, []
    for row in rows:
        load = row.load.within(cap)
        name = re.sub(r"/[^/]*\d[^/]*$", "", row.name) + f"/{size_label(load.nbytes)}"
        if load == row.load:
            kept.append(row)
        elif name not in taken:
            taken.add(name)
            kept.append(dataclasses.replace(row, name=name, load=load, targets=(), shrunk=True))
    return kept


def _matches(name: str, pattern: str) -> bool:
    name, pattern = name.lower(), pattern.lower()
    return pattern in name or fnmatchcase(name, pattern)
