"""The findings of `memruntime stats` as tables."""

from __future__ import annotations

import os
from collections.abc import Iterator

from rich.console import RenderableType

from memruntime.allocators.stats import format_bytes
from memruntime.tools.console import facts, show, table
from memruntime.tools.stats.report import PARTS, Report

_PART_NAMES = {
    "requested": "live, as requested",
    "mirror": "mirrors and scratch",
    "fragmented": "fragmentation",
    "idle": "idle cache",
}
_MOMENTS = {"peak_live": "at peak live", "peak_reserved": "at peak reserved", "end": "at the end"}
_BAR_CELLS = 30


def heading(report: Report) -> str:
    where = f" on {report['device']}" if report["device"] else ", replayed"
    return f"{report['source']}: the {report['allocator']} allocator{where}"


def show_report(report: Report) -> None:
    show(heading(report), "", facts(_summary(report)))
    for part in _sections(report):
        show("", part)
    show("")


def show_overview(reports: list[Report], means: dict[str, float]) -> None:
    """A row for each file and policy."""
    headers = (
        "trace",
        "policy",
        "peak live",
        "peak reserved",
        "ratio",
        "driver calls",
        "hit rate",
        "moved",
    )
    rows = [
        [
            "" if index else report["source"],
            policy,
            format_bytes(figures["peak_requested_bytes"]),
            format_bytes(figures["peak_reserved_bytes"]),
            _ratio(figures["ratio"]),
            f"{figures['driver_allocations']:,}",
            f"{figures['hit_rate']:.1%}",
            format_bytes(figures["moved_bytes"]),
        ]
        for report in reports
        for index, (policy, figures) in enumerate(policies(report).items())
    ]
    if len(reports) > 1:
        for index, (policy, mean) in enumerate(means.items()):
            rows.append(["" if index else "geometric mean", policy, "", "", _ratio(mean)])
    show(table(headers, rows, right=range(2, len(headers))))


def policies(report: Report) -> dict[str, Report]:
    return report.get("compare") or {report["allocator"]: report["stats"]}


def _ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}"


def _summary(report: Report) -> Iterator[tuple[str, str]]:
    stats, traffic = report["stats"], report["traffic"]
    over = f" ({_ratio(stats['ratio'])} x)" if stats["ratio"] else ""
    yield "peak live", format_bytes(stats["peak_requested_bytes"])
    yield "peak reserved", format_bytes(stats["peak_reserved_bytes"]) + over
    if report["limit"] is not None:
        yield "limit", format_bytes(report["limit"])
    yield (
        "allocations",
        f"{stats['allocations']:,}, {stats['driver_allocations']:,} from the driver",
    )
    yield "hit rate", f"{stats['hit_rate']:.1%}"
    yield "moved", f"{format_bytes(stats['moved_bytes'])} in {stats['moves']:,} moves"
    if stats["spilled_bytes"]:
        yield "spilled", format_bytes(stats["spilled_bytes"])
    if stats["fixed_bytes"] or stats["fixed_reserved_bytes"]:
        yield (
            "fixed in place",
            f"{format_bytes(stats['fixed_bytes'])} live; "
            f"{format_bytes(stats['fixed_reserved_bytes'])} reserved for outside code",
        )
    if not traffic:
        return
    yield "host cache", format_bytes(stats["host_bytes"])
    yield "host -> device", format_bytes(traffic.get("uploaded_bytes", 0))
    yield "device -> host", format_bytes(traffic.get("downloaded_bytes", 0))
    yield "device -> device", format_bytes(traffic.get("copied_bytes", 0))
    yield (
        "hidden syncs",
        f"{traffic.get('syncs_to_image', 0):,} to images and {traffic.get('syncs_to_buffer', 0):,} "
        f"to buffers, {format_bytes(traffic.get('synced_bytes', 0))}",
    )


def _sections(report: Report) -> Iterator[RenderableType]:
    moments = {label: report[key] for key, label in _MOMENTS.items() if report[key]}
    rows = [
        [_PART_NAMES.get(part, part), *(format_bytes(m[f"{part}_bytes"]) for m in moments.values())]
        for part in PARTS
    ]
    yield table(("memory", *moments), rows, right=(1, 2, 3))
    if report["sizes"]:
        yield _sizes(report["sizes"], "allocations" if report["peak_live"] else "live blocks")
    if report["sites"]:
        yield _sites(report["sites"])
    # With a history, idle slabs at the end say nothing that the peak does not.
    for key in ("peak_reserved", "end"):
        if report[key] and report[key]["block_count" if report["peak_live"] else "slab_count"]:
            yield _slabs(_MOMENTS[key], report[key])
    for key, title in (("peak_live", "at peak live"), ("end", "still live")):
        if report[key] and report[key]["block_count"]:
            yield _blocks(title, report[key])
    if report["device"] and not report["end"]["block_count"]:
        yield "Nothing is still live."


def _sizes(classes: list[Report], counted: str) -> RenderableType:
    most = max(entry["allocations"] for entry in classes)
    rows = [
        (
            format_bytes(entry["up_to_bytes"]),
            f"{entry['allocations']:,}",
            format_bytes(entry["bytes"]),
            "#" * -(-_BAR_CELLS * entry["allocations"] // most),
        )
        for entry in classes
    ]
    return table(("size up to", counted, "in all", ""), rows, right=(0, 1, 2))


def _sites(sites: list[Report]) -> RenderableType:
    totals = "bytes", "bytes_at_peak", "bytes_at_end"
    rows = [
        (_short(site["site"]), f"{site['allocations']:,}", *(format_bytes(site[t]) for t in totals))
        for site in sites
    ]
    headers = (
        "top allocating lines",
        "allocations",
        "in all",
        _MOMENTS["peak_live"],
        _MOMENTS["end"],
    )
    return table(headers, rows, right=range(1, 5))


def _slabs(label: str, moment: Report) -> RenderableType:
    rows = [
        [
            "image " * slab["image"] + format_bytes(slab["bytes"]),
            f"{slab['blocks']:,}",
            slab["map"],
        ]
        for slab in moment["largest_slabs"]
    ]
    headers = f"slabs {label}", "blocks", "# in use, + partly, . free"
    return table(headers, _with_the_rest(rows, moment["slab_count"]), right=(0, 1))


def _blocks(title: str, moment: Report) -> RenderableType:
    rows = [
        [format_bytes(block["bytes"]), block["name"], _short(block["site"])]
        for block in moment["largest_blocks"]
    ]
    headers = title, "name", "line" * any(row[2] for row in rows)
    return table(headers, _with_the_rest(rows, moment["block_count"]), right=(0,))


def _with_the_rest(rows: list[list[str]], count: int) -> list[list[str]]:
    return rows + [[f"and {count - len(rows):,} more"]] * (count > len(rows))


def _short(site: str) -> str:
    return site.removeprefix(os.path.join(os.getcwd(), ""))
