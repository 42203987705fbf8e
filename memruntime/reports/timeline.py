"""A run in Chrome's trace format, which Perfetto opens: two processes for each report."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from memruntime.allocators.history import SIZE_CLASSES, History, coarsened
from memruntime.allocators.ledger import Transfers
from memruntime.allocators.snapshot import Snapshot
from memruntime.allocators.stacks import Site
from memruntime.allocators.stats import format_bytes
from memruntime.reports.text import short

MAX_BLOCKS = 60_000

_MAX_POINTS = 100_000
_MAX_SIZES = 8  # of one line that get a track each

Event = dict[str, Any]


def chrome_trace(titled: Sequence[tuple[str, Snapshot]]) -> bytes:
    begun = [int(each.history.ns_at_lower.min()) for _, each in titled if each.history]
    start, lines = min(begun, default=0), []
    # Blocks can fill many screens, so the counters have a process of their own.
    processes = [(f"bytes: {title}", _totals(each)) for title, each in titled]
    processes += [
        (f"lines: {title}", _blocks(each.history)) for title, each in titled if each.history
    ]
    for number, (title, events) in enumerate(processes, 1):
        named = {"ph": "M", "name": "process_name", "args": {"name": title}}
        for ns, event in [(0, named), *sorted(events, key=lambda pair: pair[0])]:
            time = max(ns - start, 0) / 1000
            lines.append(json.dumps({"pid": number, "tid": number, "ts": time} | event))
    return ('{"displayTimeUnit": "ms", "traceEvents": [\n' + ",\n".join(lines) + "\n]}\n").encode()


def _totals(snapshot: Snapshot) -> Iterator[tuple[int, Event]]:
    yield 0, {"ph": "M", "name": "thread_name", "args": {"name": "events"}}
    if snapshot.transfers:
        yield from _transfers(snapshot.transfers)
    if history := snapshot.history:
        yield from _counters(history)
        # Perfetto lists processes by their number of slices, then by name: these put this one first.
        for ns in history.ns_at_lower[history.largest_rows(MAX_BLOCKS)].tolist():
            yield ns, {"ph": "i", "s": "t", "cat": "memory", "name": "allocation"}


def _counters(history: History) -> Iterator[tuple[int, Event]]:
    outline = coarsened(history.outline(), _MAX_POINTS)
    for name, values in (("live", outline.requested), ("reserved", outline.reserved)):
        last = None
        for ns, value in zip(outline.ns.tolist(), values.tolist(), strict=True):
            if value != last:
                yield ns, {"ph": "C", "name": name, "args": {"bytes": value}}
            last = value


def _blocks(history: History) -> Iterator[tuple[int, Event]]:
    """Spans of one name share a track, so a line with many sizes shows only their classes."""
    rows = history.largest_rows(MAX_BLOCKS)
    described = [(short(site.line) or "blocks", _facts(site)) for site in history.sites]
    sizes = defaultdict(set)
    for site, size in zip(history.site[rows].tolist(), history.held()[rows].tolist(), strict=True):
        sizes[described[site][0]].add(size)
    columns = history.ns_at_lower, history.ns_at_upper, history.held(), history.site, history.upper
    for row, born, died, size, site, upper in zip(
        rows.tolist(), *(column[rows].tolist() for column in columns), strict=True
    ):
        line, facts = described[site]
        if len(sizes[line]) <= _MAX_SIZES:
            name = f"{line}, {format_bytes(size)}"
        else:
            name = f"{line}, up to {format_bytes(SIZE_CLASSES[SIZE_CLASSES.searchsorted(size)])}"
        span = {"cat": "memory", "name": name, "id2": {"local": f"{row:#x}"}}
        own = {"bytes": size, "name": history.names[row], "still live": upper == history.end}
        yield born, span | {"ph": "b", "args": own | facts}
        yield died, span | {"ph": "e"}


def _transfers(transfers: Transfers) -> Iterator[tuple[int, Event]]:
    described = [(site.kind, _facts(site)) for site in transfers.sites]
    for ns, site, size in transfers.recent:
        kind, facts = described[site]
        event = {"ph": "i", "s": "t", "cat": "transfer", "name": kind}
        yield ns, event | {"args": {"bytes": size} | facts}


def _facts(site: Site) -> Event:
    stack = "\n".join(map(short, (*site.above, site.line, *site.below)))
    facts = {"kind": site.kind, "line": site.line, "code": site.code, "stack": stack}
    return {name: text for name, text in facts.items() if text}
