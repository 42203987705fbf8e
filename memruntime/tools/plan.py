"""`memruntime plan`: offsets in one arena for the blocks of a trace."""

import math
import time
from collections.abc import Iterator
from pathlib import Path

import click

from memruntime.allocators.inputs import is_json
from memruntime.allocators.lifetimes import Ints
from memruntime.allocators.planner import Plan, plan
from memruntime.allocators.pytorch import read_snapshot_or_profiles
from memruntime.allocators.snapshot import Snapshot
from memruntime.allocators.stats import format_bytes
from memruntime.allocators.traces import Trace, TraceFile, write_trace
from memruntime.errors import ArgumentError, FileError
from memruntime.tools.console import (
    PATH,
    check_outputs,
    facts,
    json_option,
    plot_option,
    progress_bar,
    show,
    show_json,
)
from memruntime.tools.plots import check_plot_path, draw_blocks, saved_figure, set_title


@click.command("plan")
@click.argument("file", type=PATH, metavar="FILE")
@click.option("-o", "--output", type=PATH, metavar="OUT.csv", help="Write the blocks and offsets.")
@click.option(
    "--seconds",
    type=float,
    default=2.0,
    show_default=True,
    metavar="S",
    help="Search for at most this long. 0 gives the quick plan, the same at every run.",
)
@plot_option
@json_option
def command(
    file: Path, output: Path | None, seconds: float, plot: Path | None, as_json: bool
) -> None:
    """Place blocks of known lifetimes in one small arena.

    FILE is CSV with the columns id,lower,upper,size and optionally alignment. A block is live from
    lower up to, but not at, upper. Offsets already in the file are replaced. OUT.csv may be FILE
    itself, and keeps its other columns. FILE may also be a .json trace of PyTorch's profiler.
    """
    if not 0 <= seconds < math.inf:
        raise click.BadParameter("must be a finite number, 0 or more", param_hint="--seconds")
    if plot:
        check_plot_path(plot)
    check_outputs((output, plot))
    check_outputs((plot, output if is_json(file) else None), keep=[file])
    source, result, elapsed = _read_and_plan(file, seconds)
    trace = source.trace
    if output:
        source.write_plan(output, result.offsets)
    if plot:
        _draw(plot, file.name, trace, result)
    if as_json:
        summary = {
            "blocks": len(trace),
            "height": result.height,
            "lower_bound": result.lower_bound,
            "seconds": round(elapsed, 3),
        }
        show_json(summary)
    else:
        show(facts(_rows(result, elapsed)))


class _JsonFile:
    """Of several devices, the one with the highest peak."""

    def __init__(self, path: Path) -> None:
        content = read_snapshot_or_profiles(path)
        if isinstance(content, Snapshot):
            raise FileError(
                f"{path}: this is a snapshot; make a trace of it with `memruntime stats --save-trace`"
            )
        self.trace = content[0].trace
        if len(content) > 1:
            click.echo(f"Planning {content[0].device}, which has the highest peak.", err=True)

    def write_plan(self, path: Path, offsets: Ints) -> None:
        write_trace(path, self.trace, offsets)


def _read_and_plan(file: Path, seconds: float) -> tuple[TraceFile | _JsonFile, Plan, float]:
    with progress_bar() as bar:
        task = bar.add_task("reading", total=None)

        def advance(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)

        source = _JsonFile(file) if is_json(file) else TraceFile(file, advance)
        trace = source.trace
        bar.reset(task, description="planning")
        started = time.monotonic()

        def report(height: int, bound: int) -> None:
            description = f"planning: {height / bound - 1:.2%} over the bound"
            bar.update(
                task, completed=time.monotonic() - started, total=seconds, description=description
            )

        try:
            result = plan(
                trace.lower,
                trace.upper,
                trace.size,
                alignment=1 if trace.alignment is None else trace.alignment,
                seconds=seconds or None,
                progress=report,
                placing=advance,
            )
        except ArgumentError as error:
            raise FileError(f"{file}: {error}") from error
    return source, result, time.monotonic() - started


def _verdict(result: Plan) -> str:
    excess = result.height - result.lower_bound
    if not excess:
        return "optimal"
    return f"{format_bytes(excess)} ({excess / result.lower_bound:.2%}) over the lower bound"


def _rows(result: Plan, elapsed: float) -> Iterator[tuple[str, str]]:
    yield "blocks", f"{len(result.offsets):,}"
    for name, count in (("height", result.height), ("lower bound", result.lower_bound)):
        yield name, f"{count:,} bytes ({format_bytes(count)})"
    yield "result", _verdict(result)
    yield "time", f"{elapsed:.2f} s"


def _draw(path: Path, name: str, trace: Trace, result: Plan) -> None:
    with saved_figure(path) as figure:
        axes = figure.subplots()
        draw_blocks(axes, trace.lower, trace.upper, result.offsets, trace.size)
        axes.axhline(result.lower_bound, color="black", linestyle="--", label="lower bound")
        title = f"{name}: {len(trace):,} blocks in {format_bytes(result.height)}"
        set_title(axes, f"{title}, {_verdict(result)}")
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0, frameon=False)
