"""Totals by the user's line, each with the library calls below it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from memruntime.allocators.history import History, tally
from memruntime.allocators.lifetimes import Ints
from memruntime.allocators.stacks import Site

Entry = dict[str, Any]

TOP = 10


def lines(sites: Sequence[Site], counts: Iterable[int], sizes: Iterable[int]) -> list[Entry]:
    """Most bytes first. Each line has its `stacks`, in the same order."""
    stacks = defaultdict(list)
    for site, count, size in zip(sites, counts, sizes, strict=True):
        if count:
            stacks[site.line].append((int(size), int(count), site))
    entries = []
    for line, found in stacks.items():
        found.sort(key=lambda each: -each[0])
        entries.append(
            {
                "site": line,
                "code": found[0][2].code,
                "count": sum(count for _, count, _ in found),
                "bytes": sum(size for size, _, _ in found),
                "stacks": [_stack(*each) for each in found],
            }
        )
    return sorted(entries, key=_most_bytes)


def _most_bytes(entry: Entry) -> int:
    return -int(entry["bytes"])


def _stack(size: int, count: int, site: Site) -> Entry:
    frames = {"caller": site.caller, "above": list(site.above), "below": list(site.below)}
    return {"kind": site.kind, "count": count, "bytes": size} | frames


def live_by_site(history: History, time: int) -> tuple[Ints, Ints]:
    rows = history.live_at(time)
    return tally(history.site[rows], history.held()[rows], len(history.sites))


def holders(history: History, time: int) -> list[Entry]:
    """The lines whose blocks were live."""
    known = any(site.line for site in history.sites)
    return lines(history.sites, *live_by_site(history, time)) if known else []


def totals(history: History, peak: int, field: str) -> list[Entry]:
    """Over the whole run, for each "line" or each "kind" of site."""
    counts, sizes = tally(history.site, history.held(), len(history.sites))
    if history.earlier is not None:
        counts = counts + history.earlier.dropped.site_allocations
        sizes = sizes + history.earlier.dropped.site_bytes
    at_peak, at_end = (live_by_site(history, time)[1] for time in (peak, history.end - 1))
    sums: defaultdict[str, Ints] = defaultdict(lambda: np.zeros(4, np.int64))
    for site, row in zip(history.sites, np.stack([counts, sizes, at_peak, at_end], 1), strict=True):
        sums[getattr(site, field)] += row
    code = {site.line: site.code for site in history.sites}
    columns = "allocations", "bytes", "bytes_at_peak", "bytes_at_end"
    entries = (
        ({"site": name, "code": code[name]} if field == "line" else {field: name})
        | dict(zip(columns, row.tolist(), strict=True))
        for name, row in sums.items()
        if name and row[0]
    )
    return sorted(entries, key=_most_bytes)
