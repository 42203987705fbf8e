"""A report as plain text, which is the same in a terminal, a file and a notebook."""

import contextlib
import html
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import takewhile

from memruntime.allocators.stats import format_bytes
from memruntime.reports.blame import TOP
from memruntime.reports.findings import PARTS, PYOPENCL, Report

Row = Sequence[str]

_PART_NAMES = {
    "requested": "live, as requested",
    "mirror": "mirrors and scratch",
    "fragmented": "fragmentation",
    "idle": "idle cache",
}
_MOMENTS = {"peak_live": "at peak live", "peak_reserved": "at peak reserved", "end": "at the end"}
_BAR_CELLS = 30
_CODE_CELLS = 60
_PATHS = 3  # through libraries, below each line
_OUTER, _INNER = 3, 2  # the frames shown at the ends of a long one
_CALLERS = 2


class Text(str):
    """As the value of a cell, it shows as it prints."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        """In `pre`, no notebook takes dollar signs for mathematics."""
        return f'<pre style="white-space: pre; overflow-x: auto">{html.escape(self)}</pre>'


def render(report: Report) -> Text:
    sections = [printable(heading(report)), _table((), _summary(report)), *_sections(report)]
    return Text("\n\n".join(sections + [printable(note) for note in report["notes"]]))


def heading(report: Report) -> str:
    kind, source = report["allocator"], report["source"]
    subject = "all OpenCL memory" if kind == PYOPENCL else f"the {kind} allocator"
    where = f" on {report['device']}" if report["device"] else ", replayed"
    return f"{source}: " * bool(source) + subject + where


def printable(text: str) -> str:
    """The text with escapes for what would steer a terminal, or could not be encoded."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def short(site: str) -> str:
    """Relative to the current folder, if it lies inside."""
    with contextlib.suppress(OSError):  # the folder was removed
        return site.removeprefix(os.path.join(os.getcwd(), ""))
    return site


def ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def _table(headers: Row, rows: Iterable[Row], right: Collection[int] = ()) -> str:
    """`right` numbers the columns of figures."""
    cells = [[printable(cell) for cell in row] for row in (headers, *rows) if row]
    widths = [
        max(len(row[index]) for row in cells if index < len(row))
        for index in range(max(map(len, cells)))
    ]
    lines = [
        "   ".join(
            cell.rjust(widths[index]) if index in right else cell.ljust(widths[index])
            for index, cell in enumerate(row)
        ).rstrip()
        for row in cells
    ]
    if headers:
        lines.insert(1, "-" * min(max(map(len, lines)), 100))
    return "\n".join(lines)


def _summary(report: Report) -> Iterator[tuple[str, str]]:
    stats, traffic = report["stats"], report["traffic"]
    over = f" ({ratio(stats['ratio'])} x)" if stats["ratio"] else ""
    yield "peak live", format_bytes(stats["peak_requested_bytes"])
    yield "peak reserved", format_bytes(stats["peak_reserved_bytes"]) + over
    if report["limit"] is not None:
        yield "limit", format_bytes(report["limit"])
    yield (
        "allocations",
        f"{stats['allocations']:,}, {stats['driver_allocations']:,} from the driver",
    )
    ours = report["allocator"] != PYOPENCL
    if ours or stats["hit_rate"]:
        yield "hit rate", f"{stats['hit_rate']:.1%}"
    if ours or stats["moves"]:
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
    if ours or stats["host_bytes"]:
        yield "host cache", format_bytes(stats["host_bytes"])
    yield "host -> device", format_bytes(traffic.get("uploaded_bytes", 0))
    yield "device -> host", format_bytes(traffic.get("downloaded_bytes", 0))
    yield "device -> device", format_bytes(traffic.get("copied_bytes", 0))
    if not ours and not traffic.get("synced_bytes"):
        return
    yield (
        "hidden syncs",
        f"{traffic.get('syncs_to_image', 0):,} to images and {traffic.get('syncs_to_buffer', 0):,} "
        f"to buffers, {format_bytes(traffic.get('synced_bytes', 0))}",
    )


def _sections(report: Report) -> Iterator[str]:
    peak, end = report["peak_live"], report["end"]
    usual = f"{report['allocator']} allocator"
    if peak and peak["lines"]:
        yield _lines(("held at peak live", "blocks"), peak["lines"], usual)
    if end["lines"]:
        yield _lines(("still live", "blocks"), end["lines"], usual)
    elif report["device"] and not end["block_count"]:
        yield "Nothing is still live."
    if report["transfers"]:
        yield _lines(("bytes moved", "copies"), report["transfers"])
    if report["sites"]:
        yield _totals("top allocating lines", report["sites"])
    if report["allocator"] == PYOPENCL and report["kinds"]:
        yield _totals("kind", report["kinds"])
    moments = {label: report[key] for key, label in _MOMENTS.items() if report[key]}
    rows = [
        [_PART_NAMES.get(part, part), *(format_bytes(m[f"{part}_bytes"]) for m in moments.values())]
        for part in PARTS
    ]
    yield _table(("memory", *moments), rows, right=(1, 2, 3))
    if report["sizes"]:
        yield _sizes(report["sizes"], "allocations" if peak else "live blocks")
    # With a history, idle slabs at the end say nothing that the peak does not.
    for key in ("peak_reserved", "end") if report["allocator"] != PYOPENCL else ():
        if report[key] and report[key]["block_count" if peak else "slab_count"]:
            yield _slabs(_MOMENTS[key], report[key])
    for title, moment in (("at peak live", peak), ("still live", end)):
        blocks = moment["largest_blocks"] if moment else ()
        if blocks and (not moment["lines"] or any(block["name"] for block in blocks)):
            yield _blocks(title, moment)


def _lines(headers: Row, entries: list[Report], usual: str = "") -> str:
    """The `usual` kind goes without saying."""
    rows: list[Row] = []
    for entry in entries[:TOP]:
        rows += [(*_figures([entry]), _place(entry)), *_paths(entry["stacks"], usual)]
        callers = [
            short(each) for each in dict.fromkeys(s["caller"] for s in entry["stacks"]) if each
        ]
        if callers:
            more = f" and {len(callers) - _CALLERS:,} more" * (len(callers) > _CALLERS)
            rows.append(("", "", f"  called from {', '.join(callers[:_CALLERS])}{more}"))
    if rest := entries[TOP:]:
        rows.append((*_figures(rest), f"{len(rest):,} more lines"))
    return _table((*headers, "line"), rows, right=(0, 1))


def _paths(stacks: list[Report], usual: str) -> Iterator[Row]:
    """The ways through libraries. Frames that they all begin with are shown once."""
    groups = defaultdict(list)
    for stack in stacks:
        groups[_ends(stack["below"]), stack["kind"]].append(stack)
    paths = [(frames, kind, alike) for (frames, kind), alike in groups.items()]
    paths.sort(key=lambda path: -_bytes(path[2]))
    least = _bytes(stacks) / 100
    shown = paths[:1] + [path for path in paths[1:_PATHS] if _bytes(path[2]) >= least]
    rest = [stack for *_, alike in paths[len(shown) :] for stack in alike]
    levels = zip(*(frames for frames, _, _ in shown), strict=False) if len(shown) > 1 else ()
    common = [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]
    for frame in common:
        yield "", "", f"  {frame}"
    for frames, kind, alike in shown:
        texts = list(frames[len(common) :])
        if kind and texts:
            texts[-1] += f" ({kind})"
        elif kind and (len(paths) > 1 or kind != usual):
            texts = [kind]
        for index, text in enumerate(texts):
            split = len(paths) > 1
            figures = _figures(alike) if split and not index else ("", "")
            yield *figures, "  " + ("  " if index else "- ") * split + text
    if rest:
        yield *_figures(rest), "  - other calls"


def _ends(frames: Sequence[str]) -> tuple[str, ...]:
    if (between := len(frames) - _OUTER - _INNER) <= 1:
        return tuple(frames)
    return *frames[:_OUTER], f"... {between} more frames", *frames[-_INNER:]


def _bytes(entries: list[Report]) -> int:
    return sum(entry["bytes"] for entry in entries)


def _figures(entries: list[Report]) -> tuple[str, str]:
    return format_bytes(_bytes(entries)), f"{sum(entry['count'] for entry in entries):,}"


def _place(entry: Report) -> str:
    code = entry["code"]
    code = code if len(code) <= _CODE_CELLS else f"{code[: _CODE_CELLS - 3]}..."
    return f"{short(entry['site']) or 'no line'}  {code}"


def _sizes(classes: list[Report], counted: str) -> str:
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
    return _table(("size up to", counted, "in all", ""), rows, right=(0, 1, 2))


def _totals(title: str, entries: list[Report]) -> str:
    rows = [
        (
            entry.get("kind") or short(entry["site"]),
            f"{entry['allocations']:,}",
            *(format_bytes(entry[key]) for key in ("bytes", "bytes_at_peak", "bytes_at_end")),
        )
        for entry in entries
    ]
    headers = title, "allocations", "in all", _MOMENTS["peak_live"], _MOMENTS["end"]
    return _table(headers, rows, right=range(1, 5))


def _slabs(label: str, moment: Report) -> str:
    rows = [
        [
            "image " * slab["image"] + format_bytes(slab["bytes"]),
            f"{slab['blocks']:,}",
            slab["map"],
        ]
        for slab in moment["largest_slabs"]
    ]
    headers = f"slabs {label}", "blocks", "# in use, + partly, . free"
    return _table(headers, _with_the_rest(rows, moment["slab_count"]), right=(0, 1))


def _blocks(title: str, moment: Report) -> str:
    rows = [
        [format_bytes(block["bytes"]), block["name"], short(block["site"])]
        for block in moment["largest_blocks"]
    ]
    headers = title, "name", "line" * any(row[2] for row in rows)
    return _table(headers, _with_the_rest(rows, moment["block_count"]), right=(0,))


def _with_the_rest(rows: list[list[str]], count: int) -> list[list[str]]:
    return rows + [[f"and {count - len(rows):,} more"]] * (count > len(rows))
