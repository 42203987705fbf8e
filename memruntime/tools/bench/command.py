"""`memruntime bench`: every operation timed beside plain pyopencl, and beside the limit."""

import contextlib
import gc
import math
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import click
import numpy as np
import pyopencl as cl

from memruntime.device.discovery import describe
from memruntime.host.workers import usable_threads
from memruntime.manager import MemoryManager
from memruntime.tools import console
from memruntime.tools.bench import pages, report, waste
from memruntime.tools.bench.catalog import select_rows, within_size
from memruntime.tools.bench.loads import GIB, KIB, MIB, SMALLEST_CAP, size_label
from memruntime.tools.bench.rows import Row
from memruntime.tools.bench.runner import Result, run_row
from memruntime.tools.bench.workbench import Workbench

_UNITS = {"": 1, "k": KIB, "m": MIB, "g": GIB}


def _parse_size(context: click.Context, parameter: click.Parameter, text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}) ?([kmg]?)(?:i?b)?", text.lower())
    if not match or (nbytes := int(match[1]) * _UNITS[match[2]]) < SMALLEST_CAP:
        raise click.BadParameter(f"give a size such as 16MiB, from {size_label(SMALLEST_CAP)} up")
    return nbytes


@click.command("bench")
@click.option("--device", metavar="D", help="An index or part of a name.")
@click.option(
    "--only",
    multiple=True,
    metavar="PATTERN",
    help="Run the rows whose name contains this, or matches it as a glob. May be repeated.",
)
@click.option(
    "--skip", multiple=True, metavar="PATTERN", help="Leave these rows out. May be repeated."
)
@click.option("--list", "list_only", is_flag=True, help="Name the rows and run nothing.")
@click.option(
    "--max-size",
    default="16GiB",
    show_default=True,
    callback=_parse_size,
    metavar="SIZE",
    help="Shrink larger arrays to this.",
)
@click.option(
    "--seconds",
    default=0.15,
    show_default=True,
    metavar="S",
    help="Time each row for about this long. Slow rows go on until they have a few samples.",
)
@click.option("--no-peers", is_flag=True, help="Leave PyTorch and CuPy out.")
@click.option(
    "--trace",
    "traces",
    multiple=True,
    type=console.PATH,
    metavar="TRACE.csv",
    help="Also measure each allocator's waste on this trace. May be repeated.",
)
@console.json_option
@click.option("--markdown", is_flag=True, help="Print the table as Markdown.")
@click.option(
    "-o",
    "--output",
    type=click.File("w", lazy=True),
    metavar="FILE.json",
    help="Also write the JSON here.",
)
@click.option(
    "--load",
    "saved",
    multiple=True,
    type=console.PATH,
    metavar="FILE.json",
    help="Show these saved results, and run nothing. May be repeated.",
)
@click.option(
    "--fill",
    multiple=True,
    type=console.PATH,
    metavar="PAGE.md",
    help="Write the loaded results into the marked blocks of this page. May be repeated.",
)
def command(
    device: str | None,
    only: tuple[str, ...],
    skip: tuple[str, ...],
    list_only: bool,
    max_size: int,
    seconds: float,
    no_peers: bool,
    traces: tuple[Path, ...],
    as_json: bool,
    markdown: bool,
    output: IO[str] | None,
    saved: tuple[Path, ...],
    fill: tuple[Path, ...],
) -> None:
    """Time every operation beside plain pyopencl, PyTorch and CuPy.

    Each row checks its result. A wrong result or an error gives a non-zero exit; a missed target
    does not.
    """
    if not 0 <= seconds < math.inf:
        raise click.BadParameter("must be a finite number, 0 or more", param_hint="--seconds")
    if as_json and markdown:
        raise click.UsageError("give --json or --markdown; with --output you get both")
    if (fill and not saved) or (saved and (as_json or output)):
        raise click.UsageError("save results with -o FILE.json, and then give --load FILE.json")
    named = [row for path in traces for row in waste.rows_of_file(path)]
    rows = within_size([*select_rows(only, skip), *named], max_size)
    show = report.show_markdown if markdown else report.show_table
    if list_only:
        _list(rows, as_json)
        return
    if saved:
        runs = [report.load(path) for path in saved]
        pages.fill(fill, runs)
        for run in () if fill else runs:
            show(run)
        return
    results: list[Result] = []
    with MemoryManager(device) as manager, contextlib.ExitStack() as at_end:
        streams = [stream for stream in (output, sys.stdout if as_json else None) if stream]
        with contextlib.redirect_stdout(sys.stderr):  # whatever a peer prints is not the report
            bench = Workbench(manager, with_peers=not no_peers)
            setting = _setting(bench, max_size, seconds)
            writers = [at_end.enter_context(report.json_writer(s, setting)) for s in streams]
        if not as_json:
            at_end.callback(show, report.Run(setting, results))
        for result in _run(bench, rows, seconds):
            results.append(result)
            for write in writers:
                write(result)
    if failed := [result.name for result in results if result.failed]:
        raise click.ClickException(f"wrong or failed: {', '.join(failed)}")


def _list(rows: Sequence[Row], as_json: bool) -> None:
    names = [row.name for row in rows]
    if as_json:
        console.show_json(names)
    else:
        console.show(*names)


def _setting(bench: Workbench, max_size: int, seconds: float) -> dict[str, Any]:
    peers = {peer.name: str(peer.module.__version__) for peer in bench.peers}
    return {
        "device": describe(bench.manager.device),
        "kind": bench.kind,
        "cores": usable_threads(),
        "versions": {"pyopencl": cl.VERSION_TEXT, "numpy": np.__version__, **peers},
        "absent_peers": bench.absent_peers,
        "max_size": max_size,
        "seconds": seconds,
    }


def _run(bench: Workbench, rows: Sequence[Row], seconds: float) -> Iterator[Result]:
    gc.freeze()  # or the collection between rows walks through all that PyTorch imported
    try:
        bar = console.progress_bar()
        bar.live.auto_refresh = False  # its thread would disturb the timings
        with bar:
            task = bar.add_task("", total=len(rows))
            for done, row in enumerate(rows):
                bar.update(task, completed=done, description=row.name, refresh=True)
                with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
                    warnings.simplefilter("ignore", cl.CompilerWarning)  # Intel logs every build
                    result = run_row(bench, row, seconds)
                yield result
    finally:
        gc.unfreeze()
        bench.row_end.close()
        bench.run_end.close()
