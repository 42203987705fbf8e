"""A run in Chrome's trace format, which Perfetto opens: a process for each report."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from memruntime.allocators.history import History, coarsened
from memruntime.allocators.ledger import Transfers
from memruntime.allocators.snapshot import Snapshot
from memruntime.allocators.stacks import Site
from memruntime.reports.text import short

MAX_BLOCKS = 60_000

_MAX_POINTS = 100_000

Event = dict[str, Any]


def chrome_trace(titled: Sequence[tuple[str, Snapshot]]) -> bytes:
    begun = [int(each.history.ns_at_lower.min()) for _, each in titled if each.history]
    lines = []
    for number, (title, snapshot) in enumerate(titled, 1):
        start = min(begun, default=0)
        for ns, event in _events(title, snapshot):
            time = max(ns - start, 0) / 1000
            lines.append(json.dumps({"pid": number, "tid": number, "ts": time} | event))
    return ('{"displayTimeUnit": "ms", "traceEvents": [\n' + ",\n".join(lines) + "\n]}\n").encode()


def _events(title: str, snapshot: Snapshot) -> Iterator[tuple[int, Event]]:
    yield 0, {"ph": "M", "name": "process_name", "args": {"name": title}}
    yield 0, {"ph": "M", "name": "thread_name", "args": {"name": "transfers"}}
    timed = list(_transfers(snapshot.transfers)) if snapshot.transfers else []
    if snapshot.history:
        timed += [*_counters(snapshot.history), *_blocks(snapshot.history)]
    yield from sorted(timed, key=lambda pair: pair[0])


def _counters(history: History) -> Iterator[tuple[int, Event]]:
    outline = coarsened(history.outline(), _MAX_POINTS)
    for name, values in (("live", outline.requested), ("reserved", outline.reserved)):
        last = None
        for ns, value in zip(outline.ns.tolist(), values.tolist(), strict=True):
            if value != last:
                yield ns, {"ph": "C", "name": name, "args": {"bytes": value}}
            last = value


def _blocks(history: History) -> Iterator[tuple[int, Event]]:
    """Spans of one name share a track, so there is a track for each line."""
    rows = history.largest_rows(MAX_BLOCKS)
    described = [(short(site.line) or "blocks", _facts(site)) for site in history.sites]
    columns = history.ns_at_lower, history.ns_at_upper, history.held(), history.site, history.upper
    for row, born, died, size, site, upper in zip(
        rows.tolist(), *(column[rows].tolist() for column in columns), strict=True
    ):
        line, facts = described[site]
        span = {"cat": "memory", "name": line, "id2": {"local": f"{row:#x}"}}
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
