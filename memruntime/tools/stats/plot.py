"""The picture of `memruntime stats`: bytes over time, and blocks by address."""

from __future__ import annotations  # some name what is imported late

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from memruntime.allocators.history import History, coarsened
from memruntime.allocators.lifetimes import Ints
from memruntime.allocators.planner import plan
from memruntime.allocators.snapshot import SlabState, Snapshot
from memruntime.allocators.stats import format_bytes
from memruntime.reports.findings import largest_slabs
from memruntime.reports.text import short
from memruntime.tools.plots import add_legend, draw_blocks, saved_figure, scale_to_bytes, set_title

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_PANELS = 8

_MAX_POINTS = 4000
_MAX_BLOCKS = 60_000
_MAX_SLAB_ROWS = 24
_LEAST_WIDTH = 1 / 400  # of the axis: about three pixels
_TIME = "time, in allocations, frees and moves"
_SLAB_COLOR = "0.88"
_OTHER_COLOR = "0.45"
_LINE_COLORS = [f"C{index}" for index in (0, 1, 2, 3, 4, 5, 6, 8, 9)]  # C7 is grey
_PLACE_CELLS, _LABEL_CELLS = 40, 68


def draw(path: Path, titled: Sequence[tuple[str, Snapshot]]) -> None:
    """A panel for each snapshot."""
    with saved_figure(path, 8 * len(titled)) as figure:
        panels = figure.subfigures(len(titled), squeeze=False)[:, 0]
        for panel, (title, snapshot) in zip(panels, titled, strict=True):
            if history := snapshot.history:
                start = _first_drawn(history)
                top, bottom = panel.subplots(2, sharex=not start, height_ratios=(2, 3))
                _draw_totals(top, history)
                _draw_addresses(bottom, history, start)
                if start:
                    top.axvspan(start, history.end, color="C0", alpha=0.3, linewidth=0)
                    top.set_xlim(0, history.end)
            else:
                top = panel.subplots()
                _draw_slabs(top, snapshot.slabs)
            set_title(top, title)


def _first_drawn(history: History) -> int:
    """Of a very long run, only the end still has the blocks to fill a picture."""
    until = history.earlier.until if history.earlier else 0
    return until if until > 0.7 * history.end else 0


def _draw_totals(axes: Axes, history: History) -> None:
    times, _, requested, reserved = coarsened(history.outline(), _MAX_POINTS)
    edges = np.append(times, history.end)
    for label, values, color in (("reserved", reserved, "0.75"), ("live", requested, "0.35")):
        legend = f"{label}, peak {format_bytes(int(values.max()))}"
        axes.stairs(values, edges, fill=True, fc=color, ec=color, linewidth=1, label=legend)
    if len(moves := history.moves.row):
        ticks = np.unique(edges[np.searchsorted(edges, history.moves.time, "right") - 1])
        legend = f"{len(moves):,} moves, {format_bytes(int(history.size[moves].sum()))}"
        legend = "the latest moves" if history.earlier else legend
        axes.plot(ticks, 0 * ticks, "|", color="tab:red", markersize=12, label=legend)
    scale_to_bytes(axes, 1.2 * reserved.max())
    axes.set_ylabel("bytes")
    axes.legend(loc="upper left", ncols=3, frameon=False)


def _draw_addresses(axes: Axes, history: History, start: int) -> None:
    """Drivers do not say where a slab lies, so the planner stacks them."""
    stays = history.stays()
    area = (stays.upper - np.maximum(stays.lower, start)) * history.size[stays.row].astype(float)
    rows = np.argsort(-area, kind="stable")[:_MAX_BLOCKS]
    rows = rows[stays.upper[rows] >= start]
    rows = rows[np.argsort(stays.lower[rows])]
    lower, upper, sizes = stays.lower[rows], stays.upper[rows], history.size[stays.row[rows]]
    _, first, slab = np.unique(stays.slab[rows], return_index=True, return_inverse=True)
    born, size = lower[first], stays.slab_size[rows][first]
    died: Ints = np.zeros_like(born)
    np.maximum.at(died, slab, upper)
    stack = plan(born, died, size)
    draw_blocks(axes, *_widened(born, died, start, history.end), stack.offsets, size, _SLAB_COLOR)
    colors, legend = _colors(history, history.site[stays.row[rows]], area[rows])
    addresses = stack.offsets[slab] + stays.offset[rows]
    draw_blocks(axes, *_widened(lower, upper, start, history.end), addresses, sizes, colors)
    if start:
        axes.set_xlim(start, history.end)
        axes.set_title("in the stretch shaded above", loc="right", fontsize="small")
    elif history.earlier:
        axes.axvline(history.earlier.until, color="black", linestyle=":")
        axes.set_title("before the dots, only the largest", loc="right", fontsize="small")
    if legend:
        add_legend(axes, legend)
    scale_to_bytes(axes, stack.height)
    count = len(np.unique(stays.row[rows]))
    dropped = history.earlier.dropped.site_allocations.sum() if history.earlier else 0
    shown = f" ({count:,} of {len(history) + dropped:,})" * bool(count < len(history) + dropped)
    axes.set_xlabel(_TIME)
    cut = " by address, on their slabs (pale)"
    set_title(axes, f"blocks{shown}{cut if (size[slab] > sizes).any() else ', stacked'}")


def _widened(lower: Ints, upper: Ints, start: int, end: int) -> tuple[Any, Any]:
    """The block that makes a peak may be the briefest of all."""
    least = _LEAST_WIDTH * (end - start)
    left = np.minimum(lower, end - least)
    return left, np.maximum(upper, left + least)


def _colors(history: History, sites: Ints, area: Any) -> tuple[Any, dict[str, str]]:
    """Each block's, and the legend. The lines that cover the most get a colour of their own."""
    covered: Counter[str] = Counter()
    for site, total in zip(history.sites, np.bincount(sites, area), strict=False):
        covered[site.line] += total
    lines = [line for line, total in covered.most_common() if line and total]
    if not lines:
        return None, {}
    colors = dict(zip(lines, _LINE_COLORS, strict=False))
    code = {site.line: site.code for site in history.sites}
    legend = {_label(line, code[line]): color for line, color in colors.items()}
    of_sites = [colors.get(site.line, _OTHER_COLOR) for site in history.sites]
    of_blocks = [of_sites[site] for site in sites.tolist()]
    return of_blocks, legend | ({"other lines": _OTHER_COLOR} if _OTHER_COLOR in of_blocks else {})


def _label(line: str, code: str) -> str:
    place = short(line)
    place = place if len(place) <= _PLACE_CELLS else f"...{place[3 - _PLACE_CELLS :]}"
    label = f"{place}  {code}".rstrip()
    return label if len(label) <= _LABEL_CELLS else f"{label[: _LABEL_CELLS - 3]}..."


def _draw_slabs(axes: Axes, slabs: list[SlabState]) -> None:
    """With no history there is only one moment to show."""
    shown = largest_slabs(slabs, _MAX_SLAB_ROWS)
    for row, slab in enumerate(shown):
        spans = [
            (100 * b.offset / slab.size, 100 * b.size / slab.size) for b in slab.blocks if b.size
        ]
        axes.broken_barh([(0, 100)], (row - 0.4, 0.8), color=_SLAB_COLOR)
        axes.broken_barh(spans, (row - 0.4, 0.8), edgecolor="white", linewidth=0.3)
    labels = ["image " * slab.image + format_bytes(slab.size) for slab in shown]
    axes.set_yticks(range(len(shown)), labels)
    axes.set(xlim=(0, 100), xlabel="address, in % of the slab; free space is grey")
    axes.set_ylabel(f"the {len(shown)} largest of {len(slabs):,} slabs")
    axes.invert_yaxis()
