"""Pictures of memory. matplotlib is slow to import, so it is loaded only to draw one."""

from __future__ import annotations  # some name what is imported late

import contextlib
import io
import math
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from memruntime.allocators.stats import format_bytes
from memruntime.errors import FileError
from memruntime.files import write_whole
from memruntime.reports.text import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".svg")
# Past this, outlines hide the blocks, and an SVG of shapes is too heavy to open.
_MAX_OUTLINED_BLOCKS = 3000


def check_plot_path(path: str | os.PathLike[str]) -> None:
    """Refuse an unknown format. Commands call this before their long work."""
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise FileError(f"{os.fspath(path)}: a plot's name must end in {' or '.join(_SUFFIXES)}")


@contextlib.contextmanager
def saved_figure(path: str | os.PathLike[str], height_inches: float = 5.5) -> Iterator[Figure]:
    """Give a figure to draw on, and save it afterwards. No display is needed."""
    from matplotlib.figure import Figure

    check_plot_path(path)
    figure = Figure(figsize=(11, height_inches), dpi=120, layout="constrained")
    yield figure
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in another script
        figure.savefig(picture, format=Path(path).suffix[1:].lower())
    write_whole(path, picture.getvalue())


def set_title(axes: Axes, text: str) -> None:
    """The text may hold users' names, so it is never read as mathtext."""
    axes.set_title(printable(text), loc="left", parse_math=False)


def add_legend(axes: Axes, colors: dict[str, Any]) -> None:
    """Below the axes. The labels hold users' names and code, so they too are plain text."""
    from matplotlib.patches import Patch

    patches = [Patch(facecolor=color, edgecolor="0.2", linewidth=0.3) for color in colors.values()]
    legend = axes.legend(
        patches,
        ["."] * len(colors),  # it would leave out one that begins with an underscore
        loc="upper left",
        bbox_to_anchor=(0, -0.16),
        ncols=2,
        frameon=False,
        fontsize="small",
    )
    for text, label in zip(legend.get_texts(), colors, strict=True):
        text.set(text=printable(label), parse_math=False)


def draw_blocks(
    axes: Axes,
    lower: ArrayLike,
    upper: ArrayLike,
    address: ArrayLike,
    size: ArrayLike,
    color: Any = None,
) -> None:
    """Draw each block as a rectangle, with time across and address up.

    `color` is one for all of them, or one for each.
    """
    from matplotlib import colormaps
    from matplotlib.collections import PolyCollection

    left, right, bottom = (np.asarray(column, float) for column in (lower, upper, address))
    top = bottom + np.asarray(size, float)
    corners = np.stack([left, bottom, right, bottom, right, top, left, top], axis=1)
    outlined = len(corners) <= _MAX_OUTLINED_BLOCKS
    palette = colormaps["tab20"]
    rectangles = PolyCollection(
        list(corners.reshape(-1, 4, 2)),
        facecolors=palette(np.arange(len(corners)) % palette.N) if color is None else color,
        edgecolors="0.2",
        linewidths=0.3 if outlined else 0,
        rasterized=not outlined,
    )
    axes.add_collection(rectangles)
    axes.margins(x=0)
    axes.set(xlabel="time", ylabel="address")
    scale_to_bytes(axes, top.max(initial=0))


def scale_to_bytes(axes: Axes, peak: float) -> None:
    """Run the vertical axis from 0 to a little over `peak`, in round binary units."""
    from matplotlib.ticker import FuncFormatter, MultipleLocator

    peak = max(peak, 1)
    axes.set_ylim(0, 1.05 * peak)
    axes.yaxis.set_major_locator(MultipleLocator(2 ** max(0, int(math.log2(peak)) - 2)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda count, _: format_bytes(count)))
