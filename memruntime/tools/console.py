"""What the commands share: options, tables, progress and JSON."""

import contextlib
import io
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import click
from rich import box
from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from memruntime.errors import FileError
from memruntime.reports.text import printable

# Files are opened by code that reports a fault in one line, so click checks nothing.
PATH = click.Path(path_type=Path, readable=False)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
plot_option = click.option("--plot", type=PATH, metavar="FILE", help="Draw a .png or .svg picture.")

_PIPE_WIDTH = 100_000


def table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], right: Iterable[int] = ()
) -> Table:
    """A table of plain text. `right` numbers the columns of figures."""
    titled, figures = any(headers), set(right)
    made = Table(
        box=box.SIMPLE_HEAD if titled else None, show_header=titled, show_edge=False, pad_edge=False
    )
    for index, header in enumerate(headers):
        justify = "right" if index in figures else "left"
        made.add_column(printable(header), justify=justify, overflow="fold")  # type: ignore[arg-type]
    for row in rows:
        made.add_row(*map(printable, row))
    return made


def facts(rows: Iterable[Sequence[str]]) -> Table:
    """Names and their values."""
    return table(("", ""), rows)


def show(*parts: RenderableType) -> None:
    """Print tables and lines. Text is never markup, and a pipe has no width to fit."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale cannot spell
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    for part in parts:
        if isinstance(part, str):
            console.print(printable(part), soft_wrap=True)  # a command must stay one line
        else:
            console.print(part)


def show_json(data: object) -> None:
    click.echo(json.dumps(data, indent=2))


def progress_bar() -> Progress:
    """On a terminal's standard error, and gone when the work is done."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


@contextlib.contextmanager
def stages(subject: str) -> Iterator[Callable[[str], Callable[[float, float], None]]]:
    """One bar for work in stages. `stage(name)` begins one, and gives its `progress(done, total)`."""
    with progress_bar() as bar:
        task = bar.add_task("", total=None)

        def stage(name: str) -> Callable[[float, float], None]:
            bar.reset(task, description=printable(f"{subject}: {name}"))
            return lambda done, total: bar.update(task, completed=done, total=total)

        yield stage


def check_outputs(outputs: Iterable[Path | None], keep: Sequence[Path] = ()) -> None:
    """Commands call this before their long work. No output may replace a file in `keep`."""
    taken = {os.path.realpath(kept): "an input" for kept in keep}
    for path in filter(None, outputs):
        if not os.path.isdir(path.parent):
            raise FileError(f"{path}: cannot write: there is no folder {path.parent}")
        real = os.path.realpath(path)
        if clash := "a folder" if os.path.isdir(path) else taken.get(real):
            raise FileError(f"{path}: this is {clash}; choose another name for the output")
        taken[real] = "another output too"
